"""Keeping frozen parameters still under an optimizer that takes a missing gradient for zeros.

`param_groups`, a `Rotation` and the callbacks give frozen parameters to the optimizer, and count on
it to skip those with no gradient. The reference implementation of Muon does not::

    if p.grad is None:
        p.grad = torch.zeros_like(p)
    p.mul_(1 - lr * weight_decay)

We cannot take frozen parameters out of the groups, because an optimizer may know its parameters by
position. So we *watch* the steps of an optimizer that is not known to skip frozen parameters, and
discard its writes to them. After a step with no such write, we stop watching the optimizer until
another of its parameters is frozen.

A `Planner` tells the global step hook which optimizers to intercept, and what to do in their steps.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from ..._torch.tree import own_parameters
from .step import (
    Planner,
    Step,
    add_planner,
    install_step_hook_for_unknown_optimizers,
    is_known_to_skip_frozen,
    stop_planning_steps,
)

#: The modules whose frozen parameters we have put in an optimizer's groups. Other modules are not
#: protected, because an optimizer may write to them on purpose, for example to average a student's
#: weights into a frozen teacher.
_protected_modules: WeakSet[nn.Module] = WeakSet()
#: For each optimizer, the `id` of the frozen parameters that a watched step did not write to.
_seen_left_alone: WeakKeyDictionary[Optimizer, set[int]] = WeakKeyDictionary()
#: The optimizers that are in a watched step. A call of `super().step()` is a part of that step.
_in_watched_step: WeakSet[Optimizer] = WeakSet()

#: How `tensor.data = ...` and `tensor.data` arrive in `__torch_function__`.
_ASSIGN_DATA = Tensor.data.__set__  # type: ignore[attr-defined]
_READ_DATA = Tensor.data.__get__  # type: ignore[attr-defined]


def install_step_guard_for_frozen(modules: Iterable[nn.Module]) -> None:
    """From now on, no optimizer moves a frozen parameter of these modules that has no gradient."""
    _protected_modules.update(modules)
    _seen_left_alone.clear()  # earlier watches did not look for writes to these modules' parameters
    # Repeated calls add the planner and install the hook only once.
    add_planner(Planner(concerns=_needs_watching, plan=_watch_step_if_needed))
    install_step_hook_for_unknown_optimizers()


def _frozen_in(optimizer: Optimizer) -> list[Tensor]:
    """The optimizer's parameters that neither train nor have a gradient.

    A parameter that the user switched off may have kept its gradient. It is not listed, and so is
    stepped as in plain torch.
    """
    params = (param for group in optimizer.param_groups for param in group["params"])
    return [param for param in params if not param.requires_grad and param.grad is None]


def _needs_watching(optimizer: Optimizer) -> bool:
    """Whether the optimizer has a frozen parameter that it has not been seen to leave alone."""
    if not _protected_modules or is_known_to_skip_frozen(optimizer):
        return False
    if optimizer in _in_watched_step:
        return False
    left_alone = _seen_left_alone.get(optimizer, set())
    return not left_alone.issuperset(map(id, _frozen_in(optimizer)))


class _DiscardWrites(TorchFunctionMode):
    """While it is on, an in-place operation on a frozen parameter acts on a copy instead."""

    def __init__(self, frozen: list[Tensor]) -> None:
        super().__init__()
        #: By `id`, the parameters and the views of them that the step has made.
        self._protected = {id(param): param for param in frozen}
        self.has_discarded = False

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        """Call `func`, but give it a copy of any protected tensor that it would write to.

        If `func` returns a view of a protected tensor, the view is protected too.

        Two kinds of call are not checked, and can still move a frozen parameter: a call that
        `torch.compile` is tracing, and a call that passes all its arguments by keyword.
        """
        kwargs = dict(kwargs or {})
        if torch.compiler.is_compiling() or not args:
            return func(*args, **kwargs)
        first, *rest = args
        if _writes_to_first_argument(func):
            first = self._copy_if_protected(first)
        if "out" in kwargs:
            kwargs["out"] = self._copy_if_protected(kwargs["out"])
        result = func(first, *rest, **kwargs)
        if id(first) in self._protected and _is_view(result, func):
            self._protected[id(result)] = result
        return result

    def _copy_if_protected(self, target: Any) -> Any:
        """A throwaway copy of `target` if it is protected, and otherwise `target` itself."""
        if type(target) in (list, tuple):  # as the `_foreach` functions and `out=` take
            return type(target)(self._copy_if_protected(tensor) for tensor in target)
        if id(target) not in self._protected:
            return target
        self.has_discarded = True
        return target.detach().clone()


def _writes_to_first_argument(func: Any) -> bool:
    """Whether `func` works in place, as `mul_`, `tensor[i] = ...` and `tensor.data = ...` do."""
    name: str = getattr(func, "__name__", "")
    if func == _ASSIGN_DATA or name == "__setitem__":
        return True
    return name.endswith("_") and not name.endswith("__")  # `-=` arrives as `sub_`


def _is_view(result: object, func: Any) -> bool:
    """Whether the result of `func` shares memory with its input."""
    if not isinstance(result, Tensor):
        return False
    # `data` and `detach()` share memory, but their results have no `_base`.
    return func in (_READ_DATA, Tensor.detach) or result._base is not None


def _watch_step_if_needed(step: Step) -> None:
    """Before an optimizer's step, have it run through `_run_watched` if it needs watching."""
    if _needs_watching(step.optimizer):
        step.run = functools.partial(_run_watched, step.run)


def _run_watched(
    real_step: Callable[..., Any], optimizer: Optimizer, /, *args: Any, **kwargs: Any
) -> Any:
    """Take a step whose writes to frozen parameters are discarded.

    If the optimizer attempted no such write, its later steps are not watched.
    """
    watch = _Watch(optimizer)
    args, kwargs = _with_closure_unwatched(watch, args, kwargs)
    try:
        _in_watched_step.add(optimizer)
        watch.start()
        result = real_step(optimizer, *args, **kwargs)
    finally:
        _in_watched_step.discard(optimizer)
        watch.stop()
    if not watch.saw_writes():
        _stop_watching(optimizer, left_alone=watch.frozen)
    return result


def _stop_watching(optimizer: Optimizer, left_alone: list[Tensor]) -> None:
    """Let the optimizer step unwatched, until it has a frozen parameter besides `left_alone`."""
    _seen_left_alone.setdefault(optimizer, set()).update(map(id, left_alone))
    stop_planning_steps(optimizer)


class _Watch:
    """Protects the frozen parameters of an optimizer between `start` and `stop`.

    It may be started several times in one step, because it pauses for the user's closure.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        #: The `id` of each parameter of the `_protected_modules`, whether it is frozen or not.
        self._protectable_ids = {
            id(param) for module in _protected_modules for param in own_parameters(module).values()
        }
        #: The clean-up that `start` registers and `stop` runs.
        self._on_stop = contextlib.ExitStack()
        #: Each call of `start` adds one. They are kept for `saw_writes`.
        self._modes: list[_DiscardWrites] = []
        #: The optimizer's frozen parameters at the latest start, whether protected or not.
        self.frozen: list[Tensor] = []

    def start(self) -> None:
        """Until `stop`, discard writes to the frozen parameters of the `_protected_modules`.

        `stop` will also remove any gradient that the optimizer has given those parameters.
        """
        self.frozen = _frozen_in(self._optimizer)
        protected = [param for param in self.frozen if id(param) in self._protectable_ids]
        for param in protected:
            had_state = param in self._optimizer.state
            self._on_stop.callback(self._drop_made_up_gradient, param, had_state=had_state)
        mode = _DiscardWrites(protected)
        self._modes.append(mode)
        self._on_stop.enter_context(mode)

    def stop(self) -> None:
        self._on_stop.close()

    def saw_writes(self) -> bool:
        return any(mode.has_discarded for mode in self._modes)

    def run_unwatched(self, closure: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Pause for the user's closure, which may write to any parameter, or unfreeze it."""
        self.stop()
        try:
            return closure(*args, **kwargs)
        finally:
            self.start()

    def _drop_made_up_gradient(self, param: Tensor, *, had_state: bool) -> None:
        """Remove the zero gradient that the optimizer has given a frozen parameter, if it has.

        State that the optimizer has just created for that gradient, such as a momentum buffer, is
        removed too. If the parameter `had_state` before this step, its state stays.
        """
        if param.grad is not None:
            param.grad = None
            if not had_state:
                self._optimizer.state.pop(param, None)


def _with_closure_unwatched(
    watch: _Watch, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The arguments of a `step`, with any closure among them wrapped so that the watch pauses."""
    if args and callable(args[0]):
        closure = functools.partial(watch.run_unwatched, args[0])
        return (closure, *args[1:]), kwargs
    if kwargs.get("closure"):
        closure = functools.partial(watch.run_unwatched, kwargs["closure"])
        return args, {**kwargs, "closure": closure}
    return args, kwargs
