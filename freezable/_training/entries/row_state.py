"""The state of SGD, Adam and AdamW for just some rows of a parameter.

`optimizer.state[param]` then has

    "freezable": {"version": 1, "rows": [32000, 32100]}

with the rows at which those ranges start and stop. It is saved in one of two ways:

- While the parameter has frozen entries, its tensors are called `exp_avg_by_rows` and so on, since
  a fused optimizer without our hook would write beyond their end.
- Otherwise nothing tells a resumed process that it needs our hook. So the tensors are saved whole,
  as plain torch has them, with zeros in the other rows.
"""

import contextlib
from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..._errors import FreezableError, check_version
from ..optim.step import State
from .cells import cells_of
from .region import Region

KEY = "freezable"
_VERSION = 1
#: Added to the name of a tensor that is saved with only some rows.
_SUFFIX = "_by_rows"
#: On an optimizer whose `state_dict` has our hook.
_HOOKED = "_freezable_saves_rows"
#: Any other tensor in the state is someone else's, such as a wrapper's, and is left alone.
_PER_ENTRY = ("momentum_buffer", "exp_avg", "exp_avg_sq", "max_exp_avg_sq")


class _StateByRows(State):
    """A parameter's state for some rows, which takes its saved form when it is copied or pickled.

    It has to do that itself, because a copy or a pickle of an optimizer runs none of its hooks.
    """

    def __init__(self, state: State, param: Tensor) -> None:
        super().__init__(state)
        self.param = param

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        # By default `torch.load` accepts `OrderedDict`, but not a call of `dict`.
        saved = _as_saved(self, self.param)
        return OrderedDict, (), None, None, iter(saved.items())


def prepare_saving(optimizer: Optimizer, param: Tensor) -> State:
    """Make this parameter's state safe to save and to copy, and return it."""
    if type(optimizer.state[param]) is not _StateByRows:
        optimizer.state[param] = _StateByRows(optimizer.state[param], param)
    if _HOOKED not in vars(optimizer):
        optimizer.register_state_dict_post_hook(_save_all, prepend=True)
        vars(optimizer)[_HOOKED] = True
    state: State = optimizer.state[param]
    return state


def extend_state(state: State, param: Tensor, wanted: Region) -> Region:
    """Add the rows `wanted` to a parameter's optimizer state, in place, starting from zeros.

    Returns all the rows that the state is then for.
    """
    tensors = _tensors(state)
    if not tensors:  # a first step, or plain SGD
        return wanted
    if KEY not in state:  # plain torch's state, which is for all rows
        return Region.everything(param.shape)
    check_version("This optimizer state was saved", state[KEY]["version"], _VERSION)
    present, rows = _present_and_trained_rows(state, tensors, param)
    if rows != wanted:
        rows |= wanted
    if rows != present:
        tensors = {name: _with_rows(old, present, rows, param) for name, old in tensors.items()}
    state.update(tensors, **{KEY: _describe(rows)})  # in one call, in case of a Ctrl-C
    for name in tensors:  # a loaded state still has them under their saved names
        state.pop(name + _SUFFIX, None)
    store_rows(state, rows)
    return rows


def _present_and_trained_rows(
    state: State, tensors: dict[str, Tensor], param: Tensor
) -> tuple[Region, Region]:
    """The rows that the state's tensors have, and those of them that have ever trained.

    The two differ after loading a state that was saved whole.
    """
    rows = _stored_rows(state, param)
    if rows and _are_whole(tensors, param):
        everything = Region.everything(param.shape)
        others = ~rows
        if any(part.any() for tensor in tensors.values() for part in others.read(tensor)):
            return everything, everything  # plain torch has trained the other rows since
        return everything, rows
    if _have_rows(tensors, rows):
        return rows, rows
    raise FreezableError(
        "The optimizer's state is for some rows of a parameter, and does not fit one of shape "
        f"{tuple(param.shape)}. Build the model as the run that saved this state did."
    )


def store_rows(state: State, rows: Region) -> None:
    """Note in the state which rows it is for. State for all rows is plain torch's, with no note."""
    if _tensors(state) and not rows.is_everything():  # plain SGD keeps no state
        state[KEY] = _describe(rows)
    else:
        state.pop(KEY, None)


def _describe(rows: Region) -> dict[str, Any]:
    return {"version": _VERSION, "rows": list(rows.edges)}


def _stored_rows(state: State, param: Tensor) -> Region:
    """The rows that the state says it is for. Empty if the parameter does not have those rows."""
    with contextlib.suppress(ValueError, LookupError, TypeError):
        return Region.from_data(param.shape, state[KEY])
    return Region(param.shape)


def _tensors(state: State) -> dict[str, Tensor]:
    """The state's tensors with a value for each entry, by torch's names however they were saved."""
    found = {name: state.get(name + _SUFFIX, state.get(name)) for name in _PER_ENTRY}
    return {name: value for name, value in found.items() if isinstance(value, Tensor)}


def _are_whole(tensors: dict[str, Tensor], param: Tensor) -> bool:
    return all(tensor.shape == param.shape for tensor in tensors.values())


def _have_rows(tensors: dict[str, Tensor], rows: Region) -> bool:
    """Whether there are rows, and each tensor has the shape of just those."""
    shape = (rows.height, *rows.shape[1:])
    return bool(rows) and all(tensor.shape == shape for tensor in tensors.values())


def _with_rows(tensor: Tensor, old: Region, new: Region, param: Tensor) -> Tensor:
    """A new state tensor for the rows `new` of `param`, from one that is for the rows `old`.

    Rows in both keep their values, and added rows are zeros.
    """
    if new.is_everything():  # a fused optimizer needs the parameter's own strides
        result = torch.zeros_like(param, dtype=tensor.dtype, device=tensor.device)
    else:
        result = tensor.new_zeros(new.height, *param.shape[1:])
    in_old = old.mask().flatten()
    in_new = new.mask().flatten()
    # The rows that both have, as a mask over the rows of each tensor.
    sources = in_new[in_old].to(tensor.device)
    targets = in_old[in_new].to(tensor.device)
    result[targets] = tensor[sources]
    return result


def _save_all(optimizer: Optimizer, saved: dict[str, Any]) -> None:
    """The hook after `optimizer.state_dict()`. It puts each state by rows in its saved form."""
    # `saved` has numbers in place of parameters, but the very same dicts of state.
    params = {id(state): param for param, state in optimizer.state.items()}
    for key, state in saved["state"].items():
        if id(state) not in params:
            continue
        if type(state) is _StateByRows or "rows" in state.get(KEY, ()):
            saved["state"][key] = _as_saved(state, params[id(state)])


def _as_saved(state: State, param: Tensor) -> State:
    """A copy of the state in one of the two saved forms that this file's docstring describes."""
    tensors = _tensors(state)
    if KEY not in state or _are_whole(tensors, param):
        return dict(state)
    saved = {name: value for name, value in state.items() if name not in tensors}
    rows = _stored_rows(state, param)
    # Tensors that do not fit their rows cannot be made whole, so they too are saved by rows.
    if cells_of(param) or not _have_rows(tensors, rows):
        if "momentum_buffer" in tensors:
            saved["momentum_buffer"] = False  # without it, plain SGD would silently start anew
        return saved | {name + _SUFFIX: tensor for name, tensor in tensors.items()}
    for name, tensor in tensors.items():
        saved.pop(name + _SUFFIX, None)
        saved[name] = _with_rows(tensor, rows, Region.everything(param.shape), param)
    return saved
