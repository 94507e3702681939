"""Keeping frozen entries still through an optimizer's step.

A zero gradient does not stop weight decay or momentum, so frozen entries are saved before the step
and put back after it. SGD, Adam and AdamW need little of that: they are given only the rows
that have ever trained, and so keep state for those alone.

A parameter's *cells* say which of its entries are frozen, and a `Region` is a set of entries. A
`Step` is one call of an optimizer's `step`, to which each feature's `Planner` adds its work.
A parameter's optimizer state has `KEY` in it if it is for only some rows.
"""

import functools

import torch
from torch import Tensor, optim
from torch.optim import Optimizer

from ..._torch.private.fsdp import is_sharded, local_part
from ..optim.groups import params_with_groups, parts_of
from ..optim.step import Planner, State, Step, steps_like
from .cells import Cells, cells_of, mask_gradient
from .region import Region
from .row_state import KEY, extend_state, prepare_saving, store_rows
from .watch import record_replacements, record_replacements_in

#: Their state starts from zeros at the first step, so rows can join later.
_BY_ROWS = (optim.SGD, optim.Adam, optim.AdamW)
#: The keys of an optimizer's state under which a wrapper keeps copies of the weights. It pulls
#: the weights towards those after the step, where no hook of torch's runs.
SLOW_WEIGHTS: list[str] = []


def _concerns(optimizer: Optimizer) -> bool:
    """Whether the optimizer has a parameter with frozen entries, or state for only some rows.

    This is asked of every optimizer, so its time must not depend on other models.
    """
    params = [param for group in optimizer.param_groups for param in group["params"]]
    record_replacements_in(optimizer, params)  # a new parameter inherits the old one's cells
    for state in optimizer.state.values():
        if isinstance(state, dict) and KEY in state:
            return True
    return any(map(cells_of, params))


def _plan_step(step: Step) -> None:
    """Have `_prepare` run for this step, if possible once the gradients are final.

    torch's elementwise optimizers run the closure once and then update, so we can go in between.
    With any other, such as LBFGS, we have to prepare now.
    """
    if not _affected(step.optimizer):
        return
    if step.is_elementwise():
        step.when_ready.append(functools.partial(_prepare, step, gradients_are_final=True))
    else:
        _prepare(step, gradients_are_final=False)


def _affected(optimizer: Optimizer) -> list[tuple[Tensor, Tensor]]:
    """Each parameter that has frozen entries or state for only some rows.

    With it comes the tensor in the optimizer's groups: the parameter itself, or its flat vector.
    """
    record_replacements()  # a new parameter inherits the old one's cells
    states = optimizer.state if steps_like(optimizer, *_BY_ROWS) else {}
    if not (Cells.in_use or any(KEY in state for state in states.values())):
        return []  # which saves a walk over the parts of a flat vector
    return [
        (param, given)
        for given, _ in params_with_groups(optimizer)
        for param in parts_of(given)
        if cells_of(param) or KEY in states.get(param, ())
    ]


@torch.no_grad()
def _prepare(step: Step, gradients_are_final: bool) -> None:
    """See to it that this step moves no frozen entry.

    Unless `gradients_are_final`, a closure may yet give any trainable parameter a gradient.
    """
    by_rows = gradients_are_final and steps_like(step.optimizer, *_BY_ROWS)
    for param, given in _affected(step.optimizer):
        cells = cells_of(param)
        state = step.optimizer.state.get(param)
        if by_rows and state and KEY in state:  # it may have been loaded or copied
            prepare_saving(step.optimizer, param)
        may_get_gradient = param.requires_grad and not gradients_are_final
        if param.grad is None and not may_get_gradient:
            continue
        # A part of a flat vector, or a sharded parameter, keeps state for all its rows.
        if by_rows and given is param and not is_sharded(param):
            _step_by_rows(step, param)
        elif cells:
            mask_gradient(param)  # a gradient that the user assigned has not been through our hook
            frozen, _ = cells.frozen_here(param.detach())
            _keep_still(step, frozen, param)
        if cells and isinstance(state, dict):
            _pin_slow_weights(state, cells, param)


def _pin_slow_weights(state: State, cells: Cells, param: Tensor) -> None:
    """Write the frozen entries into the slow weights that a wrapper such as Lookahead keeps.

    The wrapper pulls the parameter towards those, which would otherwise move frozen entries.
    """
    for key in SLOW_WEIGHTS:
        if key in state:
            region, local = cells.frozen_here(state[key])
            region.write(local, cells.frozen_values(param))


def _keep_still(step: Step, region: Region, param: Tensor) -> None:
    """Save the entries in `region` now, and put them back after the step.

    If the parameter is sharded, `region` refers to this rank's shard.
    """
    saved = region.copy(local_part(param))
    # The step may give the parameter new memory, by assigning its `data`.
    step.when_done.append(lambda: region.write(local_part(param), saved))


def _step_by_rows(step: Step, param: Tensor) -> None:
    """Step only the rows that train or have state, and keep still what is frozen in those."""
    assert param.grad is not None
    cells = cells_of(param)
    wanted = Region.everything(param.shape)
    if cells:
        cells.check_shape(param)
        # A sparse gradient cannot be sliced, so then all rows are stepped.
        if not param.grad.is_sparse:
            wanted = cells.trainable_rows
    rows = extend_state(step.optimizer.state[param], param, wanted)
    frozen = Region(param.shape)
    if cells:
        # `frozen` is what the step would move but must not, such as rows that trained earlier.
        rows, frozen = cells.stepped_rows(rows)
    if frozen:
        mask_gradient(param)
    if not rows.is_everything():
        _step_only(step, param, rows)
    _keep_still(step, frozen, param)


def _step_only(step: Step, param: Tensor, rows: Region) -> None:
    """Give the optimizer these rows in place of the parameter, as a view where that is possible."""
    data = param.detach()
    grad = param.grad
    assert grad is not None
    state = prepare_saving(step.optimizer, param)
    is_one_range = len(rows.edges) == 2
    if is_one_range and data.is_contiguous() and grad.is_contiguous():
        start, stop = rows.edges
        piece = data[start:stop]
        piece.grad = grad[start:stop]
    else:
        # This piece is a copy, so it is written back after the step.
        index = rows.row_numbers(data.device)
        piece = data[index].contiguous()
        step.when_done.append(lambda: data.index_put_((index,), piece))
        piece.grad = grad[index].contiguous()
    step.pieces[param] = {piece: state}
    step.when_done.append(functools.partial(store_rows, state, rows))


#: `watch_steps` adds it. It comes last, so that it finds the gradients of a flat parameter gathered
#: and the state of an upcast one converted.
PLANNER = Planner(_concerns, _plan_step, order=1)
