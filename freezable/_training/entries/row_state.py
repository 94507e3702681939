"""The state of SGD, Adam and AdamW for just some rows of a parameter.

`optimizer.state[param]` then has

    "freezable": {"version": 1, "rows": [32000, 32100]}

This *note* says which rows the state is for, by the start and the stop of each range of rows. The
state has two saved forms:

- While the parameter has frozen entries, its tensors are called `exp_avg_by_rows` and so on, since
  a fused optimizer without our hook would write beyond their end.
- Otherwise nothing tells a resumed process that it needs our hook. So the tensors are saved whole,
  as plain torch has them, with zeros in the other rows.
"""

import contextlib
from collections import OrderedDict
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..._errors import FreezableError, check_version
from ..optim.step import State
from .cells import frozen_cells_of
from .region import Region

ROW_STATE_KEY = "freezable"
_VERSION = 1
#: Added to the name of a tensor that is saved with only some rows.
_BY_ROWS_SUFFIX = "_by_rows"
#: On an optimizer whose `state_dict` has our hook.
_HAS_SAVE_HOOK = "_freezable_saves_rows"
#: torch's tensors with a value for each entry. Any other, such as a wrapper's, is left alone.
_PER_ENTRY_NAMES = ("momentum_buffer", "exp_avg", "exp_avg_sq", "max_exp_avg_sq")
#: This value is saved as `momentum_buffer` while the real buffer is saved under another name. SGD
#: without our hook fails on the value. If the key were missing, SGD would silently start its
#: momentum anew.
_FAILS_IN_PLAIN_SGD = False


class _StateByRows(State):
    """A parameter's state for some rows, which takes its saved form when it is copied or pickled.

    The dict has to convert itself, because copying or pickling an optimizer runs no hook.
    """

    def __init__(self, state: State, param: Tensor) -> None:
        super().__init__(state)
        self.param = param

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        # By default `torch.load` accepts `OrderedDict`, but not a call of `dict`.
        saved = _as_saved(self, self.param)
        return OrderedDict, (), None, None, iter(saved.items())


def any_row_state(optimizer: Optimizer) -> bool:
    """Whether any parameter's state has our note, and so may be for only some of its rows."""
    for state in optimizer.state.values():
        if isinstance(state, dict) and ROW_STATE_KEY in state:
            return True
    return False


def has_row_state(optimizer: Optimizer, param: Tensor) -> bool:
    """Whether the optimizer's state for this parameter is for only some of its rows."""
    return ROW_STATE_KEY in optimizer.state.get(param, ())


def check_state_has_all_rows(optimizer: Optimizer, param: Tensor) -> None:
    """Refuse state for only some rows of a sharded parameter, which is always stepped whole."""
    if not has_row_state(optimizer, param):
        return
    if not _are_whole(_per_entry_tensors(optimizer.state[param]), param):
        raise FreezableError(
            "The optimizer's state is for some rows of a parameter of shape "
            f"{tuple(param.shape)}, which is now sharded and needs state for all. Resume without "
            "sharding, or let that state start anew with `del optimizer.state[param]`."
        )


def ensure_row_state_can_be_saved(optimizer: Optimizer, param: Tensor) -> None:
    """Have `state_dict()`, copies and pickles give this parameter's state in its saved form.

    This may replace the dict in `optimizer.state[param]`.
    """
    if type(optimizer.state[param]) is not _StateByRows:
        optimizer.state[param] = _StateByRows(optimizer.state[param], param)
    if _HAS_SAVE_HOOK not in vars(optimizer):
        # Our hook recognises the dicts of state by identity, so it runs before the other hooks,
        # which may replace those dicts.
        optimizer.register_state_dict_post_hook(_convert_state_dict, prepend=True)
        vars(optimizer)[_HAS_SAVE_HOOK] = True


def fit_state_to_rows(state: State, param: Tensor, wanted: Region) -> Region:
    """Make a parameter's optimizer state cover the rows `wanted`, and return the rows to step.

    The result also has the rows that trained earlier, so that freezing a row does not discard its
    state. The state is changed in place, and only if it has our note: an empty state fits any rows,
    and plain torch's state has all rows.
    """
    tensors = _per_entry_tensors(state)
    if not tensors:  # a first step, or SGD without momentum
        return wanted
    if ROW_STATE_KEY not in state:
        return Region.everything(param.shape)
    check_version("This optimizer state was saved", state[ROW_STATE_KEY]["version"], _VERSION)
    return _resize_noted_state(state, tensors, param, wanted)


def _resize_noted_state(
    state: State, tensors: dict[str, Tensor], param: Tensor, wanted: Region
) -> Region:
    """Resize the state's `tensors` to the rows that have trained or are `wanted`, and return those.

    Added rows start from zeros. A loaded state that was saved whole may shrink, since it was padded
    with rows that have never trained.
    """
    allocated, trained = _rows_of_state(state, tensors, param)
    # On most steps the two are equal, and comparing is far quicker than taking a union.
    needed = trained if trained == wanted else trained | wanted
    if needed != allocated:
        tensors = {
            name: _with_other_rows(tensor, allocated, needed, param)
            for name, tensor in tensors.items()
        }
    _store_tensors(state, tensors, needed)
    return needed


def _store_tensors(state: State, tensors: dict[str, Tensor], rows: Region) -> None:
    """Put these tensors in the state under torch's names, and note that they are for `rows`."""
    # This is one call, so that a Ctrl-C cannot leave new tensors with the old note.
    state.update({**tensors, ROW_STATE_KEY: _note_of(rows)})
    for name in tensors:  # a loaded state still has them under their saved names
        state.pop(name + _BY_ROWS_SUFFIX, None)
    if rows.is_everything():  # then it is plain torch's state, which has no note
        del state[ROW_STATE_KEY]


class _RowsOfState(NamedTuple):
    """Which rows a state is for. The two differ after loading a state that was saved whole."""

    #: The rows that its tensors have.
    allocated: Region
    #: The allocated rows that have ever trained.
    trained: Region


def _rows_of_state(state: State, tensors: dict[str, Tensor], param: Tensor) -> _RowsOfState:
    """Work out which rows the state is for. Raises if its note does not fit its `tensors`."""
    noted = _noted_rows(state, param)
    if noted and _are_whole(tensors, param):
        # The state was saved whole, with zeros outside the noted rows, and has been loaded again.
        everything = Region.everything(param.shape)
        if _any_nonzero_in(~noted, tensors):  # a run without our hook has trained those other rows
            return _RowsOfState(allocated=everything, trained=everything)
        return _RowsOfState(allocated=everything, trained=noted)
    if _have_just_rows(tensors, noted):
        return _RowsOfState(allocated=noted, trained=noted)
    raise FreezableError(
        "The optimizer's state is for some rows of a parameter, and does not fit one of shape "
        f"{tuple(param.shape)}. Build the model as the run that saved this state did."
    )


def _any_nonzero_in(region: Region, tensors: dict[str, Tensor]) -> bool:
    return any(part.any() for tensor in tensors.values() for part in region.values_in(tensor))


def mark_state_as_covering(state: State, rows: Region) -> None:
    """Note in the state which rows it is for. State for all rows is plain torch's, with no note."""
    if _per_entry_tensors(state) and not rows.is_everything():  # SGD may keep no state
        state[ROW_STATE_KEY] = _note_of(rows)
    else:
        state.pop(ROW_STATE_KEY, None)


def _note_of(rows: Region) -> dict[str, Any]:
    return {"version": _VERSION, "rows": list(rows.edges)}


def _noted_rows(state: State, param: Tensor) -> Region:
    """The rows that the state says it is for. Empty if the parameter does not have those rows."""
    with contextlib.suppress(ValueError, LookupError, TypeError):
        return Region.from_data(param.shape, state[ROW_STATE_KEY])
    return Region.empty(param.shape)


def _per_entry_tensors(state: State) -> dict[str, Tensor]:
    """The state's tensors with a value for each entry, by torch's names however they were saved."""
    tensors = {}
    for name in _PER_ENTRY_NAMES:
        value = state.get(name + _BY_ROWS_SUFFIX, state.get(name))
        if isinstance(value, Tensor):
            tensors[name] = value
    return tensors


def _are_whole(tensors: dict[str, Tensor], param: Tensor) -> bool:
    return all(tensor.shape == param.shape for tensor in tensors.values())


def _have_just_rows(tensors: dict[str, Tensor], rows: Region) -> bool:
    """Whether `rows` is not empty, and each tensor has exactly as many rows as `rows`."""
    shape = (rows.num_rows, *rows.shape[1:])
    return bool(rows) and all(tensor.shape == shape for tensor in tensors.values())


def _with_other_rows(tensor: Tensor, old: Region, new: Region, param: Tensor) -> Tensor:
    """Convert a state tensor for the rows `old` of `param` into a new one for the rows `new`.

    Rows in both regions keep their values, and added rows are zeros.
    """
    if new.is_everything():  # a fused optimizer needs the parameter's own strides
        result = torch.zeros_like(param, dtype=tensor.dtype, device=tensor.device)
    else:
        result = tensor.new_zeros(new.num_rows, *param.shape[1:])
    # These two are masks over the parameter's rows.
    is_old = old.mask().flatten()
    is_new = new.mask().flatten()
    # The rows that both have, as a mask over the rows of `tensor`, and over those of `result`.
    shared_in_tensor = is_new[is_old].to(tensor.device)
    shared_in_result = is_old[is_new].to(tensor.device)
    result[shared_in_result] = tensor[shared_in_tensor]
    return result


def _convert_state_dict(optimizer: Optimizer, saved: dict[str, Any]) -> None:
    """Convert each state that is for only some rows to its saved form.

    This is the hook after `optimizer.state_dict()`, and `saved` is the result of that call.
    """
    # `saved` has numbers in place of parameters, but the very same dicts of state.
    param_by_state_id = {id(state): param for param, state in optimizer.state.items()}
    for number, state in saved["state"].items():
        param = param_by_state_id.get(id(state))
        # A hook that was put ahead of ours may have replaced the dict. We then cannot tell which
        # parameter the state is for, so it is saved as that hook left it.
        if param is None:
            continue
        # A state that was just loaded is not yet a `_StateByRows`, so test its note too. Look for
        # "rows", since `flatten_params` keeps another kind of note under the same key.
        if type(state) is _StateByRows or "rows" in state.get(ROW_STATE_KEY, ()):
            saved["state"][number] = _as_saved(state, param)


def _as_saved(state: State, param: Tensor) -> State:
    """A copy of the state in the form in which it is saved.

    While the parameter has frozen entries, the tensors keep just their rows, and are renamed so
    that an optimizer without our hook cannot use them. Otherwise they are padded with zeros to the
    parameter's shape, so that plain torch can resume from them.
    """
    tensors = _per_entry_tensors(state)
    if ROW_STATE_KEY not in state or _are_whole(tensors, param):
        return dict(state)
    rows = _noted_rows(state, param)
    has_frozen_entries = frozen_cells_of(param) is not None
    if has_frozen_entries:
        return _saved_by_rows(state, tensors)
    if not _have_just_rows(tensors, rows):
        # The state does not fit the parameter, as when it was loaded from a model of another shape.
        # It cannot be padded, so it is saved with the rows that it has.
        return _saved_by_rows(state, tensors)
    return _saved_whole(state, tensors, rows, param)


def _saved_by_rows(state: State, tensors: dict[str, Tensor]) -> State:
    """A copy of the state in which these tensors have names that plain torch does not know."""
    saved = {name: value for name, value in state.items() if name not in tensors}
    if "momentum_buffer" in tensors:
        saved["momentum_buffer"] = _FAILS_IN_PLAIN_SGD
    for name, tensor in tensors.items():
        saved[name + _BY_ROWS_SUFFIX] = tensor
    return saved


def _saved_whole(state: State, tensors: dict[str, Tensor], rows: Region, param: Tensor) -> State:
    """A copy of the state in which these tensors, which have only `rows`, are padded with zeros."""
    saved = {name: value for name, value in state.items() if name not in tensors}
    for name, tensor in tensors.items():
        saved.pop(name + _BY_ROWS_SUFFIX, None)
        saved[name] = _with_other_rows(tensor, rows, Region.everything(param.shape), param)
    return saved
