"""The one pair of hooks around an optimizer's step, which flat parameters and entries share.

A step pre-hook may replace the arguments of `step`, `self` among them. Ours can pass a stand-in for
the optimizer, in which a parameter is replaced by the pieces of it that take this step. The real
optimizer is never rearranged, so a step that raises leaves it whole.
"""

import functools
import inspect
from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor, optim
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .._errors import FreezableError

State: TypeAlias = dict[str, Any]
_Arguments: TypeAlias = tuple[tuple[Any, ...], dict[str, Any]]

_ELEMENTWISE = (
    optim.SGD,
    optim.Adam,
    optim.AdamW,
    optim.Adadelta,
    optim.Adagrad,
    optim.Adamax,
    optim.ASGD,
    optim.NAdam,
    optim.RAdam,
    optim.RMSprop,
    optim.Rprop,
)
_RUNNING = "_freezable_steps"


class Step:
    """One call of an optimizer's `step`, and what has to happen around it."""

    def __init__(self, optimizer: optim.Optimizer) -> None:
        self.optimizer = optimizer
        #: Called after the closure, as only then is it known what has gradients. Only for torch's
        #: own optimizers: the `step` of another may take no closure.
        self.when_ready: list[Callable[[], None]] = []
        #: What an elementwise optimizer steps in place of a parameter, with each piece's state.
        self.pieces: dict[Tensor, dict[Tensor, State]] = {}
        #: Called after the step, before any hook of the user's.
        self.when_done: list[Callable[[], object]] = []

    def params(self) -> list[tuple[Tensor, dict[str, Any]]]:
        """Each parameter with its group."""
        return [(p, group) for group in self.optimizer.param_groups for p in group["params"]]

    def is_like(self, *classes: type[optim.Optimizer]) -> bool:
        """Whether the optimizer is one of these, or a subclass that leaves `step` alone."""
        step = inspect.unwrap(type(self.optimizer).step)
        return any(step is inspect.unwrap(cls.step) for cls in classes)

    def is_elementwise(self) -> bool:
        return self.is_like(*_ELEMENTWISE) and not self.optimizer.defaults.get("differentiable")


_planners: list[Callable[[Step], None]] = []


def watch_steps(plan: Callable[[Step], None]) -> None:
    """From now on, `plan` sees each step of each optimizer before it begins."""
    if not _planners:
        register_optimizer_step_pre_hook(_untraced(_before_step))
    if plan not in _planners:
        _planners.append(plan)


@functools.cache
def _untraced(function: Callable[..., Any]) -> Any:
    """Keeps `function` out of a compiled `step`. As a decorator, it would import the compiler."""
    return torch.compiler.disable(function)  # type: ignore[no-untyped-call]


def _before_step(
    optimizer: optim.Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> _Arguments | None:
    step = Step(optimizer)
    for plan in _planners:
        plan(step)
    if step.when_ready or step.when_done:
        _check_not_captured()
        if _RUNNING not in vars(optimizer):
            _watch_ends(optimizer)
    if _RUNNING in vars(optimizer):
        vars(optimizer)[_RUNNING].append(step)
    if not step.when_ready:
        return None

    kwargs, stand_in = dict(kwargs), optimizer
    closure = args[1] if len(args) > 1 else kwargs.pop("closure", None)
    if step.is_elementwise():
        stand_in = object.__new__(type(optimizer))
        vars(stand_in).update(vars(optimizer))
    closure = functools.partial(_untraced(_run_closure), closure, step, stand_in)
    return (stand_in, closure, *args[2:]), kwargs


def _check_not_captured() -> None:
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():  # type: ignore[no-untyped-call]
        raise FreezableError(
            "A CUDA graph cannot capture a step over a flat parameter or frozen entries, since its "
            "replays would skip the bookkeeping around that step. Train without the graph, or "
            "give the optimizer ordinary parameters that are frozen whole or not at all."
        )


def _watch_ends(optimizer: optim.Optimizer) -> None:
    # Steps nest through `super().step()`, at most once a class. Older ones have raised.
    depth = sum("step" in vars(cls) for cls in type(optimizer).__mro__)
    vars(optimizer)[_RUNNING] = deque(maxlen=max(depth - 1, 1))
    # Not global, because the optimizer's own hooks run before those.
    handle = optimizer.register_step_post_hook(_untraced(_after_step))
    hooks: Any = handle.hooks_dict_ref()
    hooks.move_to_end(handle.id, last=False)


def _run_closure(closure: Callable[[], Any] | None, step: Step, stand_in: optim.Optimizer) -> Any:
    loss = closure() if closure else None
    for callback in step.when_ready:
        callback()
    if step.pieces:
        _fill(stand_in, step)
    return loss


def _fill(stand_in: optim.Optimizer, step: Step) -> None:
    stand_in.param_groups, stand_in.state = [], defaultdict(dict)
    for group in step.optimizer.param_groups:
        # Tensors on their first step go apart: fused SGD fails on a mix of old and new.
        old: list[Tensor] = []
        new: list[Tensor] = []
        for param in group["params"]:
            pieces = step.pieces.get(param)
            if pieces is None:
                pieces = {} if param.grad is None else {param: step.optimizer.state[param]}
            for piece, state in pieces.items():
                (old if state else new).append(piece)
                stand_in.state[piece] = state
        stand_in.param_groups += [{**group, "params": params} for params in (old, new) if params]


def _after_step(optimizer: optim.Optimizer, *_: object) -> None:
    if running := vars(optimizer).get(_RUNNING):
        step = running.pop()
        for callback in step.when_done:
            callback()
        vars(step).clear()  # callbacks that refer to it would keep gradients from being freed
