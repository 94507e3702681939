"""Keeping frozen parameters still under an optimizer that takes a missing gradient for zeros.

`param_groups`, a `Rotation` and the callbacks give frozen parameters to the optimizer, and count on
it to skip those with no gradient. The reference implementation of Muon does not::

    if p.grad is None:
        p.grad = torch.zeros_like(p)
    p.mul_(1 - lr * weight_decay)

We cannot take them out of its groups, because an optimizer may know its parameters by position.
So an optimizer that is not known to skip them is watched for one step, in which its writes to them
are discarded. If it made none, it is left alone until it meets another frozen parameter.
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
from .step import Planner, Step, add_planner, is_unknown, unplan, watch_unknown_steps

#: The modules whose frozen parameters we have put in an optimizer's groups. In other modules, a
#: write without a gradient may be on purpose, as it is in an optimizer that averages into a
#: teacher.
_owners: WeakSet[nn.Module] = WeakSet()
#: For each optimizer, the `id` of the frozen parameters that need no more watching under it.
_cleared: WeakKeyDictionary[Optimizer, set[int]] = WeakKeyDictionary()
#: The optimizers that are in a watched step. A call of `super().step()` is a part of that step.
_in_step: WeakSet[Optimizer] = WeakSet()

#: How `tensor.data = ...` and `tensor.data` arrive in `__torch_function__`.
_ASSIGN_DATA = Tensor.data.__set__  # type: ignore[attr-defined]
_READ_DATA = Tensor.data.__get__  # type: ignore[attr-defined]


def keep_frozen_still(modules: Iterable[nn.Module]) -> None:
    """From now on, no optimizer moves a frozen parameter of these modules that has no gradient."""
    _owners.update(modules)
    _cleared.clear()  # earlier watches did not look for writes to these modules' parameters
    add_planner(Planner(_needs_watching, _plan))
    watch_unknown_steps()


def _frozen_in(optimizer: Optimizer) -> list[Tensor]:
    """The optimizer's parameters that neither train nor have a gradient.

    One that was switched off by hand may have kept its gradient, and is stepped as in plain torch.
    """
    params = (param for group in optimizer.param_groups for param in group["params"])
    return [param for param in params if not param.requires_grad and param.grad is None]


def _needs_watching(optimizer: Optimizer) -> bool:
    """Whether the optimizer has a frozen parameter that it has not been seen to leave alone."""
    if not _owners or not is_unknown(optimizer) or optimizer in _in_step:
        return False
    cleared = _cleared.get(optimizer, set())
    return not cleared.issuperset(map(id, _frozen_in(optimizer)))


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
        """What an operation may write to in place of `target`."""
        if type(target) in (list, tuple):  # as the `_foreach` functions and `out=` take
            return type(target)(self._copy_if_protected(tensor) for tensor in target)
        if id(target) not in self._protected:
            return target
        self.has_discarded = True
        return target.detach().clone()


def _writes_to_first_argument(func: Any) -> bool:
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


def _plan(step: Step) -> None:
    """Before an optimizer's step, have it run through `_run_watched` if it needs watching."""
    if _needs_watching(step.optimizer):
        step.run = functools.partial(_run_watched, step.run)


def _run_watched(
    real_step: Callable[..., Any], optimizer: Optimizer, /, *args: Any, **kwargs: Any
) -> Any:
    """Take a step that cannot write to frozen parameters. If it did not try to, stop watching."""
    watch = _Watch(optimizer)
    if args and callable(args[0]):
        args = (functools.partial(watch.run_closure, args[0]), *args[1:])
    elif kwargs.get("closure"):
        kwargs["closure"] = functools.partial(watch.run_closure, kwargs["closure"])
    try:
        _in_step.add(optimizer)
        watch.start()
        result = real_step(optimizer, *args, **kwargs)
    finally:
        _in_step.discard(optimizer)
        watch.stop()
    if not watch.saw_writes():
        _cleared.setdefault(optimizer, set()).update(map(id, watch.frozen))
        unplan(optimizer)
    return result


class _Watch:
    """Protects the frozen parameters of an optimizer between `start` and `stop`."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._ours = {id(param) for owner in _owners for param in own_parameters(owner).values()}
        self._exits = contextlib.ExitStack()
        self._modes: list[_DiscardWrites] = []
        self.frozen: list[Tensor] = []

    def start(self) -> None:
        """Discard writes to the frozen parameters of `_owners`, and arrange what `stop` undoes."""
        self.frozen = _frozen_in(self._optimizer)
        protected = [param for param in self.frozen if id(param) in self._ours]
        for param in protected:
            had_state = param in self._optimizer.state
            self._exits.callback(self._drop_gradient, param, had_state)
        mode = _DiscardWrites(protected)
        self._modes.append(mode)
        self._exits.enter_context(mode)

    def stop(self) -> None:
        self._exits.close()

    def saw_writes(self) -> bool:
        return any(mode.has_discarded for mode in self._modes)

    def run_closure(self, closure: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Pause for the user's closure, which may write to any parameter, or unfreeze it."""
        self.stop()
        try:
            return closure(*args, **kwargs)
        finally:
            self.start()

    def _drop_gradient(self, param: Tensor, had_state: bool) -> None:
        """Drop a zero gradient that the step has made up, and the state that it began for that.

        `had_state` says whether the optimizer had state for the parameter before, which is kept.
        """
        if param.grad is not None:
            param.grad = None
            if not had_state:
                self._optimizer.state.pop(param, None)
