"""The one way to run code around an optimizer's step, which all features share.

Users bring their own optimizers, and we do not wrap them. So before each step, one global hook asks
each `Planner` whether that optimizer concerns it. If one says so, the optimizer is *planned*: each
of its steps becomes a `Step`, to which the planners add what has to happen before and after it.

A planner can also replace a parameter by pieces of it, such as the rows that train. The step then
runs on a *stand-in*, a shallow copy of the optimizer whose groups have those pieces. So the real
optimizer is never rearranged.

On its first use, a feature calls::

    add_planner(Planner(concerns=..., plan=...))
    install_step_hook()
"""

import bisect
import functools
import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, optim
from torch.optim import Optimizer

from ..._errors import FreezableError
from ..._torch.extension_points import package_of
from ..._torch.hooks import Handle, add_global_hook
from ..._torch.private.compiler import untraced
from ..._torch.private.steps import surround_step

State: TypeAlias = dict[str, Any]

#: These update each entry of a tensor by itself, so they treat a piece as they do the whole.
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
PACKAGES_KNOWN_TO_SKIP_FROZEN = {"torch"}
#: The attribute that marks a planned optimizer. Copies and pickles of an optimizer drop it.
_PLANNED = "_freezable_planned"


class Step:
    """One call of an optimizer's `step`, and what has to happen around it."""

    def __init__(self, optimizer: Optimizer, run: Callable[..., Any]) -> None:
        self.optimizer = optimizer
        #: The `step` of the optimizer's class. A planner may put a function around it.
        self.run = run
        #: Called before the update but after the closure, when it is known what has gradients. This
        #: is only for torch's own optimizers, because the `step` of another may take no closure.
        self.when_ready: list[Callable[[], None]] = []
        #: What an elementwise optimizer steps in place of a parameter, with each piece's state.
        self.substitutes: dict[Tensor, dict[Tensor, State]] = {}
        #: Called after the step, also if it raises, and before any hook of the user's.
        self.when_done: list[Callable[[], object]] = []

    def is_elementwise(self) -> bool:
        """Whether the optimizer can be given `substitutes`."""
        optimizer = self.optimizer
        return has_step_method_of(optimizer, *_ELEMENTWISE) and not optimizer.defaults.get(
            "differentiable"
        )


def has_step_method_of(optimizer: Optimizer, *classes: type[Optimizer]) -> bool:
    """Whether the optimizer is one of these, or a subclass that leaves `step` alone."""
    step = inspect.unwrap(type(optimizer).step)
    return any(step is inspect.unwrap(cls.step) for cls in classes)


class Planner(NamedTuple):
    """A feature's part in the steps of optimizers."""

    #: Whether the feature has work to do for an optimizer. It is asked before each step of every
    #: optimizer that is not planned, so it has to be quick. Its result counts as true or false.
    concerns: Callable[[Optimizer], object]
    #: Adds that work to a step. It is also called if the optimizer concerns only another planner.
    plan: Callable[[Step], None]
    #: Lower numbers plan first, whichever feature the program happened to use first.
    order: int = 0


_planners: list[Planner] = []


class _AskAbout:
    """Which optimizers the global hook asks the planners about."""

    #: While this is False, it passes over those that are known to skip frozen parameters.
    every_optimizer = False


def add_planner(planner: Planner) -> None:
    """Add a planner, unless it is there already."""
    if planner not in _planners:
        bisect.insort(_planners, planner, key=lambda other: other.order)


@functools.cache
def install_step_hook() -> None:
    """Start to ask the planners about every optimizer. A feature calls this when it is first used.

    That always includes the planner of frozen entries. A resumed optimizer may have loaded state
    for only some rows of a parameter, though no entry is frozen any more.
    """
    from ..entries.step import PLANNER  # here, because that file imports this one

    add_planner(PLANNER)
    _start_asking_planners(about_every_optimizer=True)


def install_step_hook_for_unknown_optimizers() -> None:
    """Start to ask the planners about optimizers that are not known to skip frozen parameters."""
    _start_asking_planners(about_every_optimizer=False)


def _start_asking_planners(*, about_every_optimizer: bool) -> None:
    """Add the global hook if it is missing. A later call can widen its scope, but not narrow it."""
    if about_every_optimizer:
        _AskAbout.every_optimizer = True
    _add_step_hook()


def is_known_to_skip_frozen(optimizer: Optimizer) -> bool:
    """Whether the optimizer is from a package that never moves a parameter with no gradient."""
    cls: type = type(optimizer)  # mypy does not take `type[Optimizer]` for hashable
    return _class_is_known_to_skip_frozen(cls)


@functools.lru_cache(maxsize=64)  # every step of every optimizer asks this
def _class_is_known_to_skip_frozen(cls: type) -> bool:
    return package_of(cls) in PACKAGES_KNOWN_TO_SKIP_FROZEN


@functools.cache
def _add_step_hook() -> None:
    """Add the global hook that asks the planners, once."""
    ask_untraced = untraced(_ask_planners)

    def before_step(optimizer: Optimizer, *_: object) -> None:
        should_ask = _AskAbout.every_optimizer or not is_known_to_skip_frozen(optimizer)
        if not should_ask:
            return
        # In a compiled step, the planners still have to run as plain Python.
        if torch.compiler.is_compiling():
            ask_untraced(optimizer)
        else:
            _ask_planners(optimizer)

    add_global_hook("before step", Handle(), before_step)


def ask_planners_again_at_next_step(optimizer: Optimizer) -> None:
    """Forget that the optimizer is planned. It steps by itself until it concerns a planner anew."""
    vars(optimizer).pop(_PLANNED, None)


def _ask_planners(optimizer: Optimizer) -> None:
    """Mark the optimizer as planned if it concerns a planner. That counts for this step already."""
    if _PLANNED in optimizer.__dict__:
        return
    for planner in _planners:
        if planner.concerns(optimizer):
            _mark_as_planned(optimizer)


def _mark_as_planned(optimizer: Optimizer) -> None:
    """Mark the optimizer, and decorate the `step` of its class, once, to look for that mark."""
    is_decorated = surround_step(type(optimizer), _with_plans)
    if not is_decorated:
        raise FreezableError(
            f"freezable cannot run around {type(optimizer).__name__}.step() in torch "
            f"{torch.__version__}, which it needs for frozen or flat parameters. Upgrade "
            "torch-freezable, or give the optimizer only ordinary parameters that train."
        )
    vars(optimizer)[_PLANNED] = True


def _with_plans(real_step: Callable[..., Any]) -> Callable[..., Any]:
    """Decorate the `step` of an optimizer class. Instances that are not planned step as before."""
    run_planned = untraced(_run_planned)

    def step(optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> Any:
        if _PLANNED in optimizer.__dict__:
            return run_planned(real_step, optimizer, args, kwargs)
        return real_step(optimizer, *args, **kwargs)

    return step


def _run_planned(
    real_step: Callable[..., Any], optimizer: Optimizer, args: tuple[Any, ...], kwargs: Any
) -> Any:
    """Have the planners fill in a `Step`, and carry it out."""
    step = Step(optimizer, real_step)
    try:
        for planner in _planners:
            planner.plan(step)
        if step.when_ready or step.when_done:
            _refuse_cuda_graph_capture()
        if step.when_ready:
            return _run_with_ready_callbacks(step, args, kwargs)
        return step.run(optimizer, *args, **kwargs)
    finally:
        for callback in step.when_done:
            callback()
        # The step and its callbacks refer to each other. That cycle would keep gradients alive.
        vars(step).clear()


def _run_with_ready_callbacks(step: Step, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Take the step with a closure of ours, which runs the user's closure and then `when_ready`.

    torch's optimizers call the closure before they read their groups. So an elementwise one is
    stepped through a stand-in, whose groups our closure fills once the pieces are known.
    """
    users_closure = args[0] if args else kwargs.pop("closure", None)
    other_args = args[1:]

    def get_ready() -> Any:
        loss = users_closure() if users_closure else None
        for callback in step.when_ready:
            callback()
        return loss

    if not step.is_elementwise():
        return step.run(step.optimizer, get_ready, *other_args, **kwargs)

    stand_in = _shallow_copy(step.optimizer)

    def get_ready_and_fill_stand_in() -> Any:
        loss = get_ready()
        if step.substitutes:
            _fill_stand_in(stand_in, step)
        return loss

    return step.run(stand_in, get_ready_and_fill_stand_in, *other_args, **kwargs)


def _shallow_copy(optimizer: Optimizer) -> Optimizer:
    """A copy with all attributes. `copy.copy` keeps only those that `__getstate__` lists."""
    copy = object.__new__(type(optimizer))
    vars(copy).update(vars(optimizer))
    return copy


def _refuse_cuda_graph_capture() -> None:
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():  # type: ignore[no-untyped-call]
        raise FreezableError(
            "A CUDA graph cannot capture a step over a flat parameter or frozen entries, since its "
            "replays would skip the bookkeeping around that step. Train without the graph, or "
            "give the optimizer ordinary parameters that are frozen whole or not at all."
        )


def _fill_stand_in(stand_in: Optimizer, step: Step) -> None:
    """Give the stand-in the optimizer's groups and state, with pieces in place of parameters."""
    stand_in.param_groups = []
    stand_in.state = defaultdict(dict)
    for group in step.optimizer.param_groups:
        # Tensors on their first step get a group of their own, as fused SGD fails on a mix.
        with_state: list[Tensor] = []
        without_state: list[Tensor] = []
        for tensor, state in _tensors_to_step(step, group["params"]):
            stand_in.state[tensor] = state
            if state:
                with_state.append(tensor)
            else:
                without_state.append(tensor)
        for tensors in (with_state, without_state):
            if tensors:
                stand_in.param_groups.append({**group, "params": tensors})


def _tensors_to_step(step: Step, params: list[Tensor]) -> Iterator[tuple[Tensor, State]]:
    """Each parameter's pieces, or else the parameter itself if it has a gradient, with states."""
    for param in params:
        pieces = step.substitutes.get(param)
        if pieces is not None:
            yield from pieces.items()
        elif param.grad is not None:
            yield param, step.optimizer.state[param]
