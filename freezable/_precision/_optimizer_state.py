"""Converting the state that an optimizer made before its parameter's dtype changed.

The state of a frozen parameter is converted too. Loading it would do that, and a run that is not
interrupted has to match one that is.
"""

import functools
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._model._tensors import HALF
from .._model._tree import own_parameters
from .._optim import Planner, State, Step, add_planner
from .._optim._groups import held_by
from .._torch._heap import instances_of
from ._casts import History


class _Seen(NamedTuple):
    """When an optimizer's state was last right, and its parameters' dtypes then, by `id`."""

    changes: int
    dtypes: dict[int, torch.dtype]


_seen: WeakKeyDictionary[Optimizer, _Seen] = WeakKeyDictionary()
_NEVER = _Seen(0, {})


@functools.cache
def note_existing_state() -> None:
    """Note the dtypes for which optimizers made their state, before the first cast changes them.

    Later calls do nothing, since each step notes them from then on.
    """
    for optimizer in instances_of(Optimizer):
        state = vars(optimizer).get("state", ())
        if with_state := [param for param in state if isinstance(param, Tensor)]:
            _seen[optimizer] = _Seen(0, {id(param): param.dtype for param in with_state})


def _outdated(optimizer: Optimizer) -> list[tuple[State, str, torch.dtype]]:
    seen = _seen.get(optimizer, _NEVER) if History.changes else _NEVER
    if seen.changes == History.changes:
        return []
    ours = {id(param) for owner in History.halves for param in own_parameters(owner).values()}
    params = [param for param, _ in held_by(optimizer) if id(param) in ours]
    found = [
        (state, name, param.dtype)
        for param in params
        if seen.dtypes.get(id(param)) != param.dtype and (state := optimizer.state.get(param))
        for name, value in state.items()
        if name != "step" and type(value) is Tensor
        if _is_outdated(value, param, optimizer, is_new=id(param) not in seen.dtypes)
    ]
    if not found:
        _note_dtypes(optimizer)
    return found


def _is_outdated(value: Tensor, param: Tensor, optimizer: Optimizer, is_new: bool) -> bool:
    """`is_new` says that we have not seen this state before, as after a resume."""
    if param.dtype not in HALF:
        return value.dtype in HALF and not (is_new and _chooses(optimizer, value.dtype))
    is_counter = value.dim() == 0 < param.dim()  # those are float32 for any parameter
    return value.dtype == torch.float32 and not is_counter and not _chooses(optimizer, value.dtype)


def _chooses(optimizer: Optimizer, dtype: torch.dtype) -> bool:
    """Whether an optimizer seems to keep state in this dtype on purpose.

    The signs are an option with that dtype as its value, or a `load_state_dict` of its own.
    """
    options = (value for group in optimizer.param_groups for value in group.values())
    loads_as_usual = type(optimizer).load_state_dict is Optimizer.load_state_dict
    return not loads_as_usual or any(option is dtype for option in options)


def _note_dtypes(optimizer: Optimizer) -> None:
    _seen[optimizer] = _Seen(History.changes, {id(p): p.dtype for p, _ in held_by(optimizer)})


def _convert(step: Step) -> None:
    if outdated := _outdated(step.optimizer):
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


add_planner(Planner(_outdated, _convert))
