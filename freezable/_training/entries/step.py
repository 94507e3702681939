"""Keeping frozen entries still through an optimizer's step.

A zero gradient does not stop weight decay or momentum, so frozen entries are saved before the step
and put back after it. SGD, Adam and AdamW need little of that: they are given only the rows
that have ever trained, and so keep state for those alone.

A parameter's *cells* say which of its entries are frozen, and a `Region` is a set of entries. A
`Step` is one call of an optimizer's `step`, to which each feature's `Planner` adds its work.
*Row state* is optimizer state for only some rows of a parameter, which may outlast its cells.
"""

import functools
from typing import NamedTuple

import torch
from torch import Tensor, optim
from torch.optim import Optimizer

from ..._torch.private.fsdp import is_sharded, local_part
from ..optim.groups import model_params_behind, params_with_groups
from ..optim.step import Planner, Step, has_step_method_of
from .cells import Cells, frozen_cells_of, zero_frozen_gradient
from .region import Region
from .row_state import (
    add_rows_to_state,
    any_row_state,
    ensure_row_state_can_be_saved,
    has_row_state,
    note_rows,
)
from .watch import pass_cells_on_if_params_changed, pass_cells_to_new_params

#: These can keep row state. Their state starts from zeros, so rows can join at a later step.
_ROW_STATE_OPTIMIZERS = (optim.SGD, optim.Adam, optim.AdamW)
#: The keys of an optimizer's state under which a wrapper keeps copies of the weights. It pulls
#: the weights towards those after the step, where no hook of torch's runs.
SLOW_WEIGHT_KEYS: list[str] = []


class _Affected(NamedTuple):
    """A parameter that has frozen entries or row state."""

    param: Tensor
    #: Whether the optimizer has it only as a part of a `FlatParameter`.
    is_in_flat_vector: bool


def _screen_optimizer(optimizer: Optimizer) -> bool:
    """Catch up with replaced parameters, and return whether this optimizer needs `_plan_step`.

    This runs before each step of every ordinary optimizer, so it is a cheaper test than
    `_find_affected`. It need not look inside a flat vector, whose steps are planned in any case.
    """
    params = [param for group in optimizer.param_groups for param in group["params"]]
    pass_cells_on_if_params_changed(optimizer, params)
    return any_row_state(optimizer) or any(map(frozen_cells_of, params))


def _plan_step(step: Step) -> None:
    """Have `_protect_entries` run for this step, if possible once the gradients are final.

    torch's elementwise optimizers run the closure once and then update, so we can go in between.
    With any other, such as LBFGS, it has to run now.
    """
    pass_cells_to_new_params()
    if not _find_affected(step.optimizer):
        return
    if step.is_elementwise():
        step.when_ready.append(functools.partial(_protect_entries, step, gradients_are_final=True))
    else:
        _protect_entries(step, gradients_are_final=False)


def _find_affected(optimizer: Optimizer) -> list[_Affected]:
    """The optimizer's parameters with frozen entries or row state, also those in flat vectors."""
    uses_row_state = has_step_method_of(optimizer, *_ROW_STATE_OPTIMIZERS) and any_row_state(
        optimizer
    )
    if not Cells.any_created and not uses_row_state:
        return []  # this saves a walk over the parts of a flat vector
    affected = []
    for listed, _ in params_with_groups(optimizer):
        for param in model_params_behind(listed):
            if frozen_cells_of(param) or (uses_row_state and has_row_state(optimizer, param)):
                affected.append(_Affected(param, is_in_flat_vector=param is not listed))
    return affected


@torch.no_grad()
def _protect_entries(step: Step, gradients_are_final: bool) -> None:
    """See to it that this step moves no frozen entry."""
    optimizer = step.optimizer
    can_step_by_rows = gradients_are_final and has_step_method_of(optimizer, *_ROW_STATE_OPTIMIZERS)
    pass_cells_to_new_params()  # the closure may have replaced some
    for param, is_in_flat_vector in _find_affected(optimizer):
        if can_step_by_rows and has_row_state(optimizer, param):
            # Loading or copying an optimizer leaves its row state in a plain dict.
            ensure_row_state_can_be_saved(optimizer, param)
        if not _may_be_stepped(param, gradients_are_final):
            continue
        needs_state_for_all_rows = is_in_flat_vector or is_sharded(param)
        if can_step_by_rows and not needs_state_for_all_rows:
            _step_by_rows(step, param)
        else:
            _step_whole(step, param)
        _pin_slow_weights(optimizer, param)


def _may_be_stepped(param: Tensor, gradients_are_final: bool) -> bool:
    """Whether the parameter has a gradient, or may yet get one from the step's closure."""
    if param.grad is not None:
        return True
    return param.requires_grad and not gradients_are_final


def _step_whole(step: Step, param: Tensor) -> None:
    """Let the optimizer step all of the parameter, and put its frozen entries back afterwards."""
    cells = frozen_cells_of(param)
    if cells is None:
        return
    zero_frozen_gradient(param)  # a gradient that the user assigned has not been through our hook
    _restore_after_step(step, param, cells.local_shard(param.detach()).frozen)


def _step_by_rows(step: Step, param: Tensor) -> None:
    """Step only the rows that train or have state, and put back what is frozen in those."""
    assert param.grad is not None
    all_rows = Region.everything(param.shape)
    cells = frozen_cells_of(param)
    if cells is None:  # nothing is frozen any more, so its row state becomes ordinary state
        add_rows_to_state(step.optimizer.state[param], param, all_rows)
        return
    cells.check_shape(param)
    # A sparse gradient cannot be sliced, so then all rows are stepped.
    wanted = all_rows if param.grad.is_sparse else cells.trainable_rows
    rows_with_state = add_rows_to_state(step.optimizer.state[param], param, wanted)
    to_step = cells.rows_to_step(rows_with_state)
    if to_step.frozen:
        zero_frozen_gradient(param)
    if not to_step.rows.is_everything():
        _substitute_rows(step, param, to_step.rows)
    _restore_after_step(step, param, to_step.frozen)


def _substitute_rows(step: Step, param: Tensor, rows: Region) -> None:
    """Have the optimizer step a tensor of just these rows in place of the parameter."""
    ensure_row_state_can_be_saved(step.optimizer, param)
    state = step.optimizer.state[param]
    piece = _piece_of_rows(step, param, rows)
    step.substitutes[param] = {piece: state}  # the optimizer gets `piece`, with this as its state
    step.when_done.append(functools.partial(note_rows, state, rows))


def _piece_of_rows(step: Step, param: Tensor, rows: Region) -> Tensor:
    """These rows, with their gradient: as a view, or as a copy that the step then writes back."""
    data = param.detach()
    grad = param.grad
    assert grad is not None
    if rows.is_one_range and data.is_contiguous() and grad.is_contiguous():
        start, stop = rows.ranges[0]
        view = data[start:stop]
        view.grad = grad[start:stop]
        return view
    row_numbers = rows.row_numbers_on(data.device)
    copy = data[row_numbers].contiguous()
    step.when_done.append(lambda: data.index_put_((row_numbers,), copy))
    copy.grad = grad[row_numbers].contiguous()
    return copy


def _restore_after_step(step: Step, param: Tensor, region: Region) -> None:
    """Save the entries in `region` now, and put them back after the step.

    If the parameter is sharded, `region` refers to this rank's shard.
    """
    saved = region.copy_values_in(local_part(param))
    # `local_part` is called anew, since the step may assign new memory to the parameter's `data`.
    step.when_done.append(lambda: region.write_into(local_part(param), saved))


def _pin_slow_weights(optimizer: Optimizer, param: Tensor) -> None:
    """Write the frozen entries into the slow weights that a wrapper such as Lookahead keeps.

    The wrapper pulls the parameter towards those, which would otherwise move frozen entries.
    """
    cells = frozen_cells_of(param)
    state = optimizer.state.get(param)
    if cells is None or not isinstance(state, dict):
        return
    for key in SLOW_WEIGHT_KEYS:
        if key in state:
            slow = cells.local_shard(state[key])
            slow.frozen.write_into(slow.tensor, cells.frozen_values(param))


#: `install_step_hook` adds it. It comes last, so that it finds the gradients of a flat parameter
#: gathered and the state of an upcast one converted.
PLANNER = Planner(_screen_optimizer, _plan_step, order=1)
