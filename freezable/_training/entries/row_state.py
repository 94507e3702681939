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

KEY, _VERSION = "freezable", 1
_SAVED_AS, _HOOKED = "_by_rows", "_freezable_saves_rows"
#: Any other tensor in the state is someone else's, such as a wrapper's, and is left alone.
_PER_ENTRY = ("momentum_buffer", "exp_avg", "exp_avg_sq", "max_exp_avg_sq")


class _StateByRows(State):
    """A copy or a pickle of an optimizer has no hooks, so this dict converts itself."""

    def __init__(self, state: State, param: Tensor) -> None:
        super().__init__(state)
        self.param = param

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        # `torch.load` accepts this class by default, but no call of `dict`.
        return OrderedDict, (), None, None, iter(_as_saved(self, self.param).items())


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
    """Give the state these rows too, starting from zeros. Returns all the rows that it is for."""
    everything, tensors = Region.everything(param.shape), _tensors(state)
    if not tensors or KEY not in state:
        return everything if tensors else wanted
    check_version("This optimizer state was saved", state[KEY]["version"], _VERSION)
    rows = _stored_rows(state, param)
    if rows and all(tensor.shape == param.shape for tensor in tensors.values()):
        present, others = everything, ~rows
        if any(part.any() for tensor in tensors.values() for part in others.read(tensor)):
            rows = everything  # plain torch has trained the other rows since it was saved
    elif _fits(tensors, rows):
        present = rows
    else:
        raise FreezableError(
            "The optimizer's state is for some rows of a parameter, and does not fit one of shape "
            f"{tuple(param.shape)}. Build the model as the run that saved this state did."
        )
    if rows != wanted:
        rows |= wanted
    if rows != present:
        tensors = {name: _moved(tensor, present, rows, param) for name, tensor in tensors.items()}
    state.update(tensors, **{KEY: _describe(rows)})  # in one call, in case of a Ctrl-C
    for name in tensors:
        state.pop(name + _SAVED_AS, None)
    store_rows(state, rows)
    return rows


def store_rows(state: State, rows: Region) -> None:
    if _tensors(state) and ~rows:  # plain SGD keeps no state
        state[KEY] = _describe(rows)
    else:
        state.pop(KEY, None)


def _describe(rows: Region) -> dict[str, Any]:
    return {"version": _VERSION, "rows": list(rows.edges)}


def _stored_rows(state: State, param: Tensor) -> Region:
    """Empty if the parameter does not have those rows."""
    with contextlib.suppress(ValueError, LookupError, TypeError):
        return Region.from_data(param.shape, state[KEY])
    return Region(param.shape)


def _tensors(state: State) -> dict[str, Tensor]:
    """By torch's names, whichever way they were saved."""
    found = {name: state.get(name + _SAVED_AS, state.get(name)) for name in _PER_ENTRY}
    return {name: value for name, value in found.items() if isinstance(value, Tensor)}


def _fits(tensors: dict[str, Tensor], rows: Region) -> bool:
    shape = (rows.height, *rows.shape[1:])
    return bool(rows) and all(tensor.shape == shape for tensor in tensors.values())


def _moved(tensor: Tensor, old: Region, new: Region, param: Tensor) -> Tensor:
    """A tensor that has the rows `old`, as one that has the rows `new`."""
    was, will_be = old.mask().flatten(), new.mask().flatten()
    if ~new:
        moved = tensor.new_zeros(new.height, *param.shape[1:])
    else:  # a fused optimizer needs the parameter's own strides
        moved = torch.zeros_like(param, dtype=tensor.dtype, device=tensor.device)
    moved[was[will_be].to(tensor.device)] = tensor[will_be[was].to(tensor.device)]
    return moved


def _save_all(optimizer: Optimizer, saved: dict[str, Any]) -> None:
    params = {id(state): param for param, state in optimizer.state.items()}
    for key, state in saved["state"].items():
        if id(state) in params and (type(state) is _StateByRows or "rows" in state.get(KEY, ())):
            saved["state"][key] = _as_saved(state, params[id(state)])


def _as_saved(state: State, param: Tensor) -> State:
    tensors = _tensors(state)
    if KEY not in state or all(tensor.shape == param.shape for tensor in tensors.values()):
        return dict(state)
    saved = {name: value for name, value in state.items() if name not in tensors}
    rows = _stored_rows(state, param)
    if cells_of(param) or not _fits(tensors, rows):
        if "momentum_buffer" in tensors:
            saved["momentum_buffer"] = False  # without it, plain SGD would silently start anew
        return saved | {name + _SAVED_AS: tensor for name, tensor in tensors.items()}
    for name, tensor in tensors.items():
        saved.pop(name + _SAVED_AS, None)
        saved[name] = _moved(tensor, rows, Region.everything(param.shape), param)
    return saved
