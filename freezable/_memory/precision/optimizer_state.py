"""Converting the state that an optimizer made before its parameter's dtype changed.

The state takes the parameter's dtype, just as it would in the optimizer's `load_state_dict`. The
state of a frozen parameter is converted too, so that a run gives the same results whether or not it
is resumed from a checkpoint.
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
from ..._training.optim.step import Planner, State, Step, add_planner, install_step_hook
from .casts import CastLog


class _UpToDate(NamedTuple):
    """A moment at which an optimizer's state had the right dtypes."""

    #: How many casts there had been in this process.
    cast_count: int
    #: The dtype that each of its parameters had, by the parameter's `id`.
    dtypes: dict[int, torch.dtype]


_last_up_to_date: WeakKeyDictionary[Optimizer, _UpToDate] = WeakKeyDictionary()
_BEFORE_ANY_CAST = _UpToDate(cast_count=0, dtypes={})


class _Outdated(NamedTuple):
    """The tensor `state[name]`, and the dtype that it should have."""

    state: State
    name: str
    dtype: torch.dtype


def _scan_once_per_cast(optimizer: Optimizer) -> list[_Outdated]:
    """Return the optimizer's state that has to be converted.

    This runs before each step of every optimizer, so it has to be quick. If it finds nothing, it
    marks the optimizer as up to date, and does not scan that optimizer again until the next cast.
    """
    if not CastLog.count:
        return []
    last = _last_up_to_date.get(optimizer, _BEFORE_ANY_CAST)
    if last.cast_count == CastLog.count:
        return []
    outdated = _find_outdated(optimizer, _params_maybe_cast(optimizer, since=last))
    if not outdated:
        _note_up_to_date(optimizer)
    return outdated


def _params_maybe_cast(optimizer: Optimizer, since: _UpToDate) -> list[Tensor]:
    """The optimizer's parameters that we may have cast after the moment `since`.

    `CastLog` lists only the modules in which we have ever cast a tensor. A parameter of such a
    module counts if its dtype has changed since that moment, or if its dtype then is not known.
    """
    ids_in_cast_modules = {
        id(param) for module in CastLog.modules for param in own_parameters(module).values()
    }
    return [
        param
        for param, _ in params_with_groups(optimizer)
        if id(param) in ids_in_cast_modules and since.dtypes.get(id(param)) != param.dtype
    ]


def _find_outdated(optimizer: Optimizer, params: list[Tensor]) -> list[_Outdated]:
    """The tensors in the state of these parameters that should take their parameter's dtype."""
    found = []
    for param in params:
        state = optimizer.state.get(param, {})
        for name, value in state.items():
            if not _follows_param_dtype(name, value, param) or value.dtype == param.dtype:
                continue
            if not _keeps_dtype_on_purpose(optimizer, value.dtype):
                found.append(_Outdated(state, name, param.dtype))
    return found


def _follows_param_dtype(name: str, value: object, param: Tensor) -> bool:
    """Whether this item of state should have its parameter's dtype, as Adam's moments should."""
    # A subclass of `Tensor`, such as torchao's 8-bit state, may store its values in its own format.
    if type(value) is not Tensor or not value.is_floating_point():
        return False
    if value.dtype == torch.float64:  # we never cast from float64, so no cast has outdated this
        return False
    # torch keeps bookkeeping, such as `step` and NAdam's `mu_product`, in float32 scalars, whatever
    # the parameter's dtype is. But the moments of a scalar parameter are scalars too, so for such a
    # parameter only the name "step" counts as bookkeeping.
    is_float32_scalar = value.dim() == 0 and value.dtype == torch.float32
    is_bookkeeping = name == "step" or (is_float32_scalar and param.dim() > 0)
    return not is_bookkeeping


def _keeps_dtype_on_purpose(optimizer: Optimizer, dtype: torch.dtype) -> bool:
    """Whether the optimizer seems to want state in this dtype, whatever its parameters' dtype."""
    # An optimizer may be told the dtype in an option, such as `momentum_dtype=torch.bfloat16`.
    options = (value for group in optimizer.param_groups for value in group.values())
    has_dtype_as_option = any(option is dtype for option in options)
    return has_dtype_as_option or _manages_own_state_dtypes(type(optimizer))


def _manages_own_state_dtypes(cls: type[Optimizer]) -> bool:
    """Guess whether this class of optimizer chooses the dtypes of its state itself.

    Such a class needs a `step` that is not torch's, since `step` makes the state. It also has to
    override `load_state_dict`, since torch's version casts the state to its parameter's dtype.
    """
    if package_of(cls.step) == "torch":
        return False
    return cls.load_state_dict is not Optimizer.load_state_dict


def _note_up_to_date(optimizer: Optimizer) -> None:
    """Remember that this optimizer's state is right for the present dtypes."""
    dtypes = {id(param): param.dtype for param, _ in params_with_groups(optimizer)}
    _last_up_to_date[optimizer] = _UpToDate(CastLog.count, dtypes)


def _convert_state(step: Step) -> None:
    """Convert the outdated state of an optimizer that is about to step."""
    outdated = _scan_once_per_cast(step.optimizer)
    if not outdated:
        return
    # Look for underflows before converting anything, since converting turns them into plain zeros.
    for state, name, dtype in outdated:
        if dtype == torch.float16:
            _zero_underflows(state, state[name])
    for state, name, dtype in outdated:
        state[name] = state[name].to(dtype)
    _note_up_to_date(step.optimizer)


def _zero_underflows(state: State, value: Tensor) -> None:
    """Find the elements of `value` that underflow in float16, and zero them in all of `state`.

    Adam's second moment may underflow where its first moment does not. Adam would then divide the
    first moment by `eps` alone, and take a huge step.
    """
    # Sparse state goes without this protection, since it does not support the operations below.
    # Adam's moments are dense, even in `SparseAdam`.
    if value.layout is not torch.strided:
        return
    underflows = (value != 0) & (value.half() == 0)
    for name, other in state.items():
        is_per_element = name != "step" and type(other) is Tensor and other.shape == value.shape
        if is_per_element:
            other.masked_fill_(underflows, 0)


@functools.cache  # so that only the first call does anything
def convert_state_before_steps() -> None:
    """From now on, convert outdated state before each optimizer's step."""
    # Before a step, `plan` is called if `concerns` returns anything, here a non-empty list.
    add_planner(Planner(concerns=_scan_once_per_cast, plan=_convert_state))
    install_step_hook()
