"""Keeping frozen entries still through an optimizer's step.

A zero gradient does not stop weight decay or momentum, so frozen entries are saved before the step
and put back after it. SGD, Adam and AdamW are spared most of that: they are given only the rows
that have ever trained, and so keep state for those alone. `optimizer.state[param]` then has

    "freezable": {"version": 1, "rows": [32000, 32100]}

with the rows at which those ranges start and stop. In a `state_dict()`, such a tensor is called
`exp_avg_by_rows` and so on, since a fused optimizer without our hook would write beyond its end.
"""

import functools
from typing import Any

import torch
from torch import Tensor, optim
from torch.optim import Optimizer

from .._errors import FreezableError, check_version
from .._model._optimizers import held_by, parts_of
from .._optim import Planner, State, Step, add_planner, steps_like
from .._torch._fsdp2 import is_sharded
from ._cells import cells_of, mask_gradient
from ._region import Region
from ._watch import record_replacements, record_replacements_in

_KEY, _VERSION = "freezable", 1
_SAVED_AS, _RENAMES = "_by_rows", "_freezable_renames"
#: Their state starts from zeros at the first step, so rows can join later.
_BY_ROWS = (optim.SGD, optim.Adam, optim.AdamW)


def _concerns(optimizer: Optimizer) -> bool:
    params = [param for param, _ in held_by(optimizer)]
    record_replacements_in(optimizer, params)
    for state in optimizer.state.values():
        if isinstance(state, dict) and _KEY in state:
            return True
    return any(map(cells_of, params))


def _plan_step(step: Step) -> None:
    record_replacements()
    if not _concerned(step):
        return
    if step.is_elementwise():
        step.when_ready.append(functools.partial(_prepare, step, True))
    else:
        _prepare(step, False)


def _concerned(step: Step) -> list[tuple[Tensor, Tensor]]:
    """Each parameter with frozen entries or state by rows, and what the optimizer holds it by."""
    states = step.optimizer.state if steps_like(step.optimizer, *_BY_ROWS) else {}
    return [
        (param, held)
        for held, _ in held_by(step.optimizer)
        for param in parts_of(held)
        if cells_of(param) or _KEY in states.get(param, ())
    ]


@torch.no_grad()
def _prepare(step: Step, gradients_are_final: bool) -> None:
    by_rows = gradients_are_final and steps_like(step.optimizer, *_BY_ROWS)
    for param, held in _concerned(step):
        if param.grad is None and (gradients_are_final or not param.requires_grad):
            continue
        if by_rows and held is param and not is_sharded(param):
            _step_by_rows(step, param)
        elif cells := cells_of(param):
            mask_gradient(param)  # a gradient that the user assigned has not been through our hook
            _keep_still(step, *cells.frozen_here(param.detach()))


def _keep_still(step: Step, region: Region, tensor: Tensor) -> None:
    saved = [values.clone() for values in region.read(tensor)]
    step.when_done.append(functools.partial(region.write, tensor, saved))


def _step_by_rows(step: Step, param: Tensor) -> None:
    frozen, state = Region(param.shape), step.optimizer.state[param]
    if cells := cells_of(param):
        cells.check_shape(param)
        frozen = cells.frozen
    assert param.grad is not None
    for name in _per_entry(state) if _KEY in state else ():
        state[name.removesuffix(_SAVED_AS)] = state.pop(name)
    before = _rows_with_state(state, param)
    rows = before | (~frozen).rows() if not param.grad.is_sparse else Region.everything(param.shape)
    if state and rows != before:
        _add_rows(state, before, rows, param)
    if exposed := frozen & rows:
        mask_gradient(param)
    if ~rows:
        _step_only(step, param, rows)
    _keep_still(step, exposed, param.detach())


def _step_only(step: Step, param: Tensor, rows: Region) -> None:
    data, grad, state = param.detach(), param.grad, step.optimizer.state[param]
    if type(state) is not _StateByRows:
        state = step.optimizer.state[param] = _StateByRows(state)
    assert grad is not None
    if len(rows.edges) == 2 and data.is_contiguous() and grad.is_contiguous():
        piece = data[slice(*rows.edges)]
        piece.grad = grad[slice(*rows.edges)]
    else:
        index = rows.mask(data.device).flatten().nonzero().flatten()
        piece = data[index].contiguous()
        step.when_done.append(lambda: data.index_put_((index,), piece))
        piece.grad = grad[index].contiguous()
    step.pieces[param] = {piece: state}
    step.when_done.append(functools.partial(_note_rows, state, rows))
    if _RENAMES not in vars(step.optimizer):
        step.optimizer.register_state_dict_post_hook(_rename_state_by_rows, prepend=True)
        vars(step.optimizer)[_RENAMES] = True


def _rename_state_by_rows(optimizer: optim.Optimizer, saved: dict[str, Any]) -> None:
    for key, state in saved["state"].items():
        if type(state) is _StateByRows or "rows" in state.get(_KEY, ()):
            saved["state"][key] = _as_saved(state)


def _as_saved(state: State) -> State:
    by_rows = _per_entry(state) if _KEY in state else []
    names = {name: name.removesuffix(_SAVED_AS) + _SAVED_AS for name in by_rows}
    return {names.get(name, name): value for name, value in state.items()}


class _StateByRows(State):
    """A copy or a pickle of an optimizer has no hooks, so this renames its tensors for it."""

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return dict, (), None, None, iter(_as_saved(self).items())


def _note_rows(state: State, rows: Region) -> None:
    if state and ~rows:  # plain SGD keeps no state
        state[_KEY] = {"version": _VERSION, "rows": list(rows.edges)}
    else:
        state.pop(_KEY, None)


def _per_entry(state: State) -> list[str]:
    return [name for name, value in state.items() if isinstance(value, Tensor) and value.dim()]


def _rows_with_state(state: State, param: Tensor) -> Region:
    if _KEY not in state:
        return Region.everything(param.shape) if state else Region(param.shape)
    check_version("This optimizer state was saved", state[_KEY]["version"], _VERSION)
    rows = Region(param.shape, state[_KEY]["rows"])
    sizes = {state[name].numel() for name in _per_entry(state)}
    if rows.edges[-1] > len(param) or sizes - {rows.size}:
        raise FreezableError(
            "The optimizer's state is for some rows of a parameter, and does not fit one of shape "
            f"{tuple(param.shape)}. Build the model as the run that saved this state did."
        )
    return rows


def _add_rows(state: State, old: Region, new: Region, param: Tensor) -> None:
    kept = old.mask().flatten()[new.mask().flatten()].to(param.device)
    for name in _per_entry(state):
        grown = param.new_zeros(len(kept), *param.shape[1:]) if ~new else torch.zeros_like(param)
        grown[kept] = state[name]
        state[name] = grown
    _note_rows(state, new)


add_planner(Planner(_concerns, _plan_step))
