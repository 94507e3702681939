"""Converting the state that an optimizer made before its parameter's dtype changed.

The state takes the parameter's dtype, as loading it would make it do. That goes for a frozen
parameter too, so that a run gives the same results whether or not it is resumed from a checkpoint.
"""

import functools
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..._torch.extension_points import package_of
from ..._torch.tree import own_parameters
from ..._training.optim.groups import params_with_groups
from ..._training.optim.step import Planner, State, Step, add_planner, watch_steps
from .casts import History


class _Seen(NamedTuple):
    """When an optimizer's state was last right, and its parameters' dtypes then, by `id`."""

    changes: int
    dtypes: dict[int, torch.dtype]


_seen: WeakKeyDictionary[Optimizer, _Seen] = WeakKeyDictionary()
_NEVER = _Seen(0, {})


class _Outdated(NamedTuple):
    """The tensor `state[name]`, and the dtype that it should have."""

    state: State
    name: str
    dtype: torch.dtype


def _outdated(optimizer: Optimizer) -> list[_Outdated]:
    """The state that has to be converted. Returns at once if nothing was cast since last time."""
    if not History.changes:
        return []
    seen = _seen.get(optimizer, _NEVER)
    if seen.changes == History.changes:
        return []

    maybe_cast = {id(param) for owner in History.owners for param in own_parameters(owner).values()}
    found = []
    for param, _ in params_with_groups(optimizer):
        if id(param) not in maybe_cast or seen.dtypes.get(id(param)) == param.dtype:
            continue
        state = optimizer.state.get(param, {})
        for name, value in state.items():
            if (
                name != "step"
                and _is_outdated(value, param)
                and not _chooses(optimizer, value.dtype)
            ):
                found.append(_Outdated(state, name, param.dtype))
    if not found:  # otherwise `_convert` notes them, once it has converted the state
        _note_dtypes(optimizer)
    return found


def _is_outdated(value: object, param: Tensor) -> bool:
    """Whether a value in a parameter's state should have that parameter's dtype, and does not."""
    if type(value) is not Tensor or not value.is_floating_point():
        return False
    is_counter = value.dim() == 0 and param.dim() > 0 and value.dtype == torch.float32
    return value.dtype not in (param.dtype, torch.float64) and not is_counter


def _chooses(optimizer: Optimizer, dtype: torch.dtype) -> bool:
    """Whether it keeps state in this dtype on purpose, by an option or its own way of loading."""
    cls = type(optimizer)
    options = (value for group in optimizer.param_groups for value in group.values())
    # Loading casts the state to the parameter's dtype, unless another library overrides it.
    is_usual = package_of(cls.step) == "torch" or cls.load_state_dict is Optimizer.load_state_dict
    return not is_usual or any(option is dtype for option in options)


def _note_dtypes(optimizer: Optimizer) -> None:
    """Remember that this optimizer's state is right for the present dtypes."""
    dtypes = {id(param): param.dtype for param, _ in params_with_groups(optimizer)}
    _seen[optimizer] = _Seen(History.changes, dtypes)


def _convert(step: Step) -> None:
    """Convert the outdated state of an optimizer that is about to step."""
    outdated = _outdated(step.optimizer)
    if not outdated:
        return
    for state, name, dtype in outdated:
        if dtype == torch.float16:
            _forget_underflows(state, state[name])
    for state, name, dtype in outdated:
        state[name] = state[name].to(dtype)
    _note_dtypes(step.optimizer)


def _forget_underflows(state: State, value: Tensor) -> None:
    """Zero all the state of the entries in which float16 would turn this value into zero.

    Otherwise Adam would keep a first moment with no second one, and later divide it by `eps`.
    """
    if value.layout is torch.strided:
        lost = (value != 0) & (value.half() == 0)
        for name, other in state.items():
            if name != "step" and type(other) is Tensor and other.shape == value.shape:
                other.masked_fill_(lost, 0)


@functools.cache
def follow_optimizers() -> None:
    """From now on, convert outdated state before each optimizer's step."""
    add_planner(Planner(_outdated, _convert))
    watch_steps()
