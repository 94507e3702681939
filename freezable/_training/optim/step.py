"""The one way to run code around an optimizer's step, which all features share.

Users bring their own optimizers, and we do not wrap them. So before each step, one global hook asks
each feature's `Planner` whether it has work to do for that optimizer. If a planner has, the
optimizer is *planned*: each of its steps becomes a `Step`, to which the planners add callbacks.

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
        #: Callbacks that run after the closure and before the update, when the gradients are final.
        #: Planners add them only for torch's own optimizers, because the `step` of another
        #: optimizer may take no closure.
        self.before_update: list[Callable[[], None]] = []
        #: For each parameter that `substitute` has replaced, its pieces with their states.
        self.substitutes: dict[Tensor, dict[Tensor, State]] = {}
        #: Callbacks that run after the step, also if it raises, and before any hook of the user's.
        self.after_step: list[Callable[[], object]] = []

    def is_elementwise(self) -> bool:
        """Whether the optimizer is one of torch's that update each entry of a tensor by itself.

        Only such an optimizer can step pieces in place of a parameter. One with
        `differentiable=True` does not count: it lets autograd record the step, and our pieces are
        detached from the parameter.
        """
        has_elementwise_step = has_step_method_of(self.optimizer, *_ELEMENTWISE)
        return has_elementwise_step and not self.optimizer.defaults.get("differentiable")

    def substitute(self, param: Tensor, *, state_by_piece: dict[Tensor, State]) -> None:
        """Have the optimizer step these pieces, each with its state, in place of `param`.

        Call this from a callback in `before_update`, and only if the step `is_elementwise`.
        """
        self.substitutes[param] = state_by_piece


def has_step_method_of(optimizer: Optimizer, *classes: type[Optimizer]) -> bool:
    """Whether the optimizer is one of these, or a subclass that leaves `step` alone."""
    step = inspect.unwrap(type(optimizer).step)
    return any(step is inspect.unwrap(cls.step) for cls in classes)


class Planner(NamedTuple):
    """A feature's part in the steps of optimizers."""

    #: Whether the feature has work to do for an optimizer. It is asked before each step of every
    #: optimizer that is not planned, so it has to be quick. Its result counts as true or false.
    concerns: Callable[[Optimizer], object]
    #: Adds the feature's work to a step. Every planner's `plan` is called for a planned optimizer,
    #: even if only another planner had work to do for it.
    plan: Callable[[Step], None]
    #: Lower numbers plan first, whichever feature the program happened to use first.
    order: int = 0


_planners: list[Planner] = []


class _AskAbout:
    """Which optimizers the global hook asks the planners about."""

    #: While this is False, the hook ignores optimizers that are known to skip frozen parameters.
    every_optimizer = False


def add_planner(planner: Planner) -> None:
    """Add a planner, unless it is there already."""
    if planner not in _planners:
        bisect.insort(_planners, planner, key=lambda other: other.order)


@functools.cache
def install_step_hook() -> None:
    """Start to ask the planners about every optimizer. A feature calls this on its first use."""
    _add_frozen_entries_planner()
    _start_asking_planners(about_every_optimizer=True)


def _add_frozen_entries_planner() -> None:
    """Add the planner for partly frozen parameters, even if this process has frozen no part of one.

    An earlier run may have frozen some rows of a parameter, and saved optimizer state for only the
    other rows. A resumed run that loads the state needs this planner to add the missing rows.
    """
    from ..entries.step import FROZEN_ENTRIES_PLANNER  # here, because that file imports this one

    add_planner(FROZEN_ENTRIES_PLANNER)


def install_step_hook_for_unknown_optimizers() -> None:
    """Start to ask the planners about optimizers that are not known to skip frozen parameters.

    This is enough to keep wholly frozen parameters still. It spares torch's own optimizers the cost
    of asking the planners before each step.
    """
    _start_asking_planners(about_every_optimizer=False)


def _start_asking_planners(*, about_every_optimizer: bool) -> None:
    """Add the global hook if it is missing, and widen it to every optimizer if that is asked for.

    A later call never narrows the hook again, since an earlier feature may still rely on it.
    """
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
        # `torch.compile` must not trace the planners. `ask_untraced` keeps the compiler out, but it
        # is slower than a plain call, so only a compiled step uses it.
        if torch.compiler.is_compiling():
            ask_untraced(optimizer)
        else:
            _ask_planners(optimizer)

    unused_handle = Handle()  # it could remove the hook, but the hook stays for good
    add_global_hook("before step", unused_handle, before_step)


def stop_planning_steps(optimizer: Optimizer) -> None:
    """Let the optimizer step without our code, until a planner has work to do for it again."""
    vars(optimizer).pop(_PLANNED, None)


def _ask_planners(optimizer: Optimizer) -> None:
    """Mark the optimizer as planned if a planner has work to do for it.

    This runs in a pre-hook, and torch looks up the real `step` only after its pre-hooks. So the
    step that is about to run is planned too.
    """
    if _PLANNED in optimizer.__dict__:
        return
    for planner in _planners:
        if planner.concerns(optimizer):
            _mark_as_planned(optimizer)  # harmless to repeat if several planners have work


def _mark_as_planned(optimizer: Optimizer) -> None:
    """Mark the optimizer as planned, and have the `step` of its class look for that mark."""
    # This decorates the `step` of each class only once. It does so inside the wrapper that torch
    # puts around `step`, and returns False if it cannot find that wrapper.
    is_decorated = surround_step(type(optimizer), _with_plans)
    if not is_decorated:
        raise FreezableError(
            f"freezable cannot run around {type(optimizer).__name__}.step() in torch "
            f"{torch.__version__}, which it needs for frozen or flat parameters. Upgrade "
            "torch-freezable, or give the optimizer only ordinary parameters that train."
        )
    vars(optimizer)[_PLANNED] = True


def _with_plans(real_step: Callable[..., Any]) -> Callable[..., Any]:
    """Decorate the `step` of an optimizer class, so that a planned optimizer takes a `Step`.

    Other instances of the class step as before. If `step` calls `super().step()`, which is
    decorated too, the planners plan that inner call as a second `Step`.
    """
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
        has_bookkeeping = bool(step.before_update or step.after_step)
        if has_bookkeeping:
            _raise_if_capturing_cuda_graph()
        if step.before_update:
            return _run_with_our_closure(step, args, kwargs)
        return step.run(optimizer, *args, **kwargs)
    finally:
        for callback in step.after_step:
            callback()
        # Break the cycle between the step and its callbacks, which would keep gradients alive.
        vars(step).clear()


def _run_with_our_closure(step: Step, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Take the step with a closure that runs the user's closure and then `step.before_update`.

    Those callbacks may substitute pieces for parameters. So an elementwise optimizer is stepped
    through a stand-in, whose groups our closure fills with the pieces. That is early enough,
    because torch's optimizers call the closure before they read their groups.
    """
    users_closure = args[0] if args else kwargs.pop("closure", None)
    other_args = args[1:]

    def run_closure_and_callbacks() -> Any:
        loss = users_closure() if users_closure else None
        for callback in step.before_update:
            callback()
        return loss

    if not step.is_elementwise():
        return step.run(step.optimizer, run_closure_and_callbacks, *other_args, **kwargs)

    stand_in = _shallow_copy(step.optimizer)

    def prepare_stand_in() -> Any:
        loss = run_closure_and_callbacks()
        if step.substitutes:
            _fill_stand_in(stand_in, step)
        return loss

    return step.run(stand_in, prepare_stand_in, *other_args, **kwargs)


def _shallow_copy(optimizer: Optimizer) -> Optimizer:
    """A copy with all attributes. `copy.copy` keeps only those that `__getstate__` lists."""
    copy = object.__new__(type(optimizer))
    vars(copy).update(vars(optimizer))
    return copy


def _raise_if_capturing_cuda_graph() -> None:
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
        # Split the group in two, because fused SGD fails on a group in which some tensors have
        # state and others have none yet.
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
    """Yield each tensor that the optimizer is to step for these parameters, with its state.

    A substituted parameter yields its pieces. Any other yields itself if it has a gradient.
    """
    for param in params:
        pieces = step.substitutes.get(param)
        if pieces is not None:
            yield from pieces.items()
        elif param.grad is not None:
            yield param, step.optimizer.state[param]
