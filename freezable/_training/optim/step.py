"""The one way around an optimizer's step, which all features share.

A `Planner` says whether an optimizer concerns it. If one does, each step of that optimizer becomes
a `Step`, to which the planners add what has to happen before and after it. They can also replace a
parameter by pieces of it. The step then runs on a stand-in for the optimizer, which holds those
pieces, so the real optimizer is never rearranged.
"""

import functools
import inspect
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, optim
from torch.optim import Optimizer

from ..._errors import FreezableError
from ..._torch.hooks import Handle, add_global_hook
from ..._torch.private.compiler import untraced
from ..._torch.private.steps import surround_step
from ..._torch.questions import package_of

State: TypeAlias = dict[str, Any]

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
#: The packages whose optimizers all leave a parameter with no gradient alone.
SKIP_MISSING_GRADIENTS = {"torch"}
#: On an optimizer that has concerned a planner. Copies and pickles of an optimizer drop it.
_PLANNED = "_freezable_planned"


class Step:
    """One call of an optimizer's `step`, and what has to happen around it."""

    def __init__(self, optimizer: Optimizer, run: Callable[..., Any]) -> None:
        self.optimizer = optimizer
        #: The `step` of the optimizer's class. A planner may put a function around it.
        self.run = run
        #: Called after the closure, as only then is it known what has gradients. This is only for
        #: torch's own optimizers, because the `step` of another may take no closure.
        self.when_ready: list[Callable[[], None]] = []
        #: What an elementwise optimizer steps in place of a parameter, with each piece's state.
        self.pieces: dict[Tensor, dict[Tensor, State]] = {}
        #: Called after the step, also if it raises, and before any hook of the user's.
        self.when_done: list[Callable[[], object]] = []

    def is_elementwise(self) -> bool:
        optimizer = self.optimizer
        return steps_like(optimizer, *_ELEMENTWISE) and not optimizer.defaults.get("differentiable")


def steps_like(optimizer: Optimizer, *classes: type[Optimizer]) -> bool:
    """Whether the optimizer is one of these, or a subclass that leaves `step` alone."""
    step = inspect.unwrap(type(optimizer).step)
    return any(step is inspect.unwrap(cls.step) for cls in classes)


class Planner(NamedTuple):
    #: Its result counts as true or false. It is asked before each step of every other optimizer in
    #: the process, so it has to be quick.
    concerns: Callable[[Optimizer], object]
    plan: Callable[[Step], None]


_planners: list[Planner] = []


class _Watched:
    #: Whether the planners are asked about every optimizer, and not only about unknown ones.
    is_everything = False


def add_planner(planner: Planner) -> None:
    _planners.append(planner)


def watch_steps() -> None:
    """Start to ask the planners. A feature calls this when it is first used."""
    _Watched.is_everything = True
    _add_step_hook()


def watch_unknown_steps() -> None:
    """As `watch_steps`, but the optimizers that `is_unknown` rules out pay next to nothing."""
    _add_step_hook()


def is_unknown(optimizer: Optimizer) -> bool:
    """Whether it might move a parameter that has no gradient."""
    return _is_unknown_class(type(optimizer))


@functools.lru_cache(64)  # every step of every optimizer asks this
def _is_unknown_class(cls: type) -> bool:
    return package_of(cls) not in SKIP_MISSING_GRADIENTS


@functools.cache
def _add_step_hook() -> None:
    ask_untraced = untraced(_ask_planners)

    def before_step(optimizer: Optimizer, *_: object) -> None:
        if _Watched.is_everything or is_unknown(optimizer):
            (ask_untraced if torch.compiler.is_compiling() else _ask_planners)(optimizer)

    add_global_hook("before step", Handle(), before_step)


def unplan(optimizer: Optimizer) -> None:
    """Let the optimizer step by itself again, unless it still concerns a planner."""
    vars(optimizer).pop(_PLANNED, None)


def _ask_planners(optimizer: Optimizer) -> None:
    for planner in () if _PLANNED in optimizer.__dict__ else _planners:
        if planner.concerns(optimizer):
            if not surround_step(type(optimizer), _with_plans):
                raise FreezableError(
                    f"freezable cannot run around {type(optimizer).__name__}.step() in torch "
                    f"{torch.__version__}, which it needs for frozen or flat parameters. Upgrade "
                    "torch-freezable, or give the optimizer only ordinary parameters that train."
                )
            vars(optimizer)[_PLANNED] = True


def _with_plans(real_step: Callable[..., Any]) -> Callable[..., Any]:
    run_planned = untraced(_run_planned)

    def step(optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> Any:
        if _PLANNED in optimizer.__dict__:
            return run_planned(real_step, optimizer, args, kwargs)
        return real_step(optimizer, *args, **kwargs)

    return step


def _run_planned(
    real_step: Callable[..., Any], optimizer: Optimizer, args: tuple[Any, ...], kwargs: Any
) -> Any:
    step = Step(optimizer, real_step)
    try:
        for planner in _planners:
            planner.plan(step)
        if step.when_ready or step.when_done:
            _check_not_captured()
        if not step.when_ready:
            return step.run(optimizer, *args, **kwargs)
        stand_in, closure = optimizer, args[0] if args else kwargs.pop("closure", None)
        if step.is_elementwise():
            stand_in = object.__new__(type(optimizer))
            vars(stand_in).update(vars(optimizer))
        closure = functools.partial(_run_closure, closure, step, stand_in)
        return step.run(stand_in, closure, *args[1:], **kwargs)
    finally:
        for callback in step.when_done:
            callback()
        vars(step).clear()  # callbacks that refer to it would keep gradients from being freed


def _check_not_captured() -> None:
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():  # type: ignore[no-untyped-call]
        raise FreezableError(
            "A CUDA graph cannot capture a step over a flat parameter or frozen entries, since its "
            "replays would skip the bookkeeping around that step. Train without the graph, or "
            "give the optimizer ordinary parameters that are frozen whole or not at all."
        )


def _run_closure(closure: Callable[[], Any] | None, step: Step, stand_in: Optimizer) -> Any:
    loss = closure() if closure else None
    for callback in step.when_ready:
        callback()
    if step.pieces:
        _fill(stand_in, step)
    return loss


def _fill(stand_in: Optimizer, step: Step) -> None:
    stand_in.param_groups, stand_in.state = [], defaultdict(dict)
    for group in step.optimizer.param_groups:
        # Tensors on their first step get a group of their own, as fused SGD fails on a mix.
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
