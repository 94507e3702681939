"""Keeping frozen entries still through an optimizer's step.

A zero gradient does not stop weight decay or momentum, so frozen entries are saved before the step
and put back after it. SGD, Adam and AdamW are given only the rows that have ever trained. So they
keep state for those rows alone, and only the frozen entries in those rows have to be put back.

A parameter's *cells* say which of its entries are frozen, and a `Region` is a set of entries. A
`Step` is one call of an optimizer's `step`, to which each feature's `Planner` adds its work.
*Row state* is optimizer state for only some rows of a parameter, which may outlast its cells.
A *flat vector* is a `FlatParameter`, which an optimizer has in place of several parameters.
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
    any_row_state,
    check_state_has_all_rows,
    ensure_row_state_can_be_saved,
    fit_state_to_rows,
    has_row_state,
    mark_state_as_covering,
)
from .watch import copy_freezes_if_optimizer_has_new_params, copy_freezes_to_replacement_params

#: These optimizers can keep row state. Their state starts from zeros, so rows can join later.
_ROW_STATE_OPTIMIZERS = (optim.SGD, optim.Adam, optim.AdamW)
#: The keys of an optimizer's state under which a wrapper such as Lookahead keeps slow copies of the
#: weights. timm's integration adds its key. The wrapper pulls the weights towards the copies after
#: the step, where no hook of torch's runs.
SLOW_WEIGHT_KEYS: list[str] = []


class _Affected(NamedTuple):
    """A parameter that has frozen entries or row state."""

    param: Tensor
    #: Whether the optimizer has it only as a part of a `FlatParameter`.
    is_in_flat_vector: bool


def _catch_up_and_check_if_affected(optimizer: Optimizer) -> bool:
    """Return whether the optimizer has a parameter with frozen entries, or has row state.

    The global step hook asks this to decide whether the optimizer's steps need `_plan_step`. It
    asks before each step even of optimizers that have nothing frozen, so this has to be quick.
    Flat vectors need no check here, since an optimizer that has one always gets `_plan_step`.
    """
    params = [param for group in optimizer.param_groups for param in group["params"]]
    # A call such as `to_empty()` replaces parameters. A new parameter shows no frozen entries until
    # we catch up, by copying the freezes of the old one to it.
    copy_freezes_if_optimizer_has_new_params(optimizer, params)
    return any_row_state(optimizer) or any(map(frozen_cells_of, params))


def _plan_step(step: Step) -> None:
    """Have `_protect_entries` run for this step, if possible once the gradients are final."""
    copy_freezes_to_replacement_params()  # or `_find_affected` would miss a replaced parameter
    if not _find_affected(step.optimizer):
        return
    # The user's closure in `optimizer.step(closure)` may still compute gradients. To wait for it,
    # we pass a closure of our own, which runs the user's and then the `before_update` callbacks.
    # torch's elementwise optimizers, such as Adam, run our closure exactly once. Another optimizer
    # may not accept our closure, or may run it many times as LBFGS does.
    can_wait_for_closure = step.is_elementwise()
    if can_wait_for_closure:
        protect = functools.partial(_protect_entries, step, gradients_are_final=True)
        step.before_update.append(protect)
    else:
        _protect_entries(step, gradients_are_final=False)


def _find_affected(optimizer: Optimizer) -> list[_Affected]:
    """The optimizer's parameters, in flat vectors too, that have frozen entries or row state."""
    supports_row_state = has_step_method_of(optimizer, *_ROW_STATE_OPTIMIZERS)
    uses_row_state = supports_row_state and any_row_state(optimizer)
    if not Cells.any_created and not uses_row_state:
        return []  # this saves a walk over the parts of a flat vector
    affected = []
    for listed, _ in params_with_groups(optimizer):
        for param in model_params_behind(listed):  # the parts of a flat vector, or `listed` itself
            if frozen_cells_of(param) or (uses_row_state and has_row_state(optimizer, param)):
                affected.append(_Affected(param, is_in_flat_vector=param is not listed))
    return affected


@torch.no_grad()
def _protect_entries(step: Step, gradients_are_final: bool) -> None:
    """See to it that this step moves no frozen entry.

    Where possible, the optimizer is given only some rows of a parameter. Otherwise it steps the
    whole parameter. Either way, the frozen entries that it steps are put back afterwards.

    `gradients_are_final` is false if the step's closure may still compute gradients. We then cannot
    slice the rows out of a gradient, so the optimizer steps whole parameters.
    """
    optimizer = step.optimizer
    can_step_by_rows = gradients_are_final and has_step_method_of(optimizer, *_ROW_STATE_OPTIMIZERS)
    copy_freezes_to_replacement_params()  # the closure may have replaced some
    for param, is_in_flat_vector in _find_affected(optimizer):
        if can_step_by_rows:
            _keep_loaded_row_state_savable(optimizer, param)
        if not _may_be_stepped(param, gradients_are_final):
            continue
        if is_sharded(param):
            check_state_has_all_rows(optimizer, param)
        # We cannot swap a part of a flat vector for its rows, since the optimizer's groups list
        # only the vector. Nor do we slice a sharded parameter, of which this rank has only a shard.
        needs_state_for_all_rows = is_in_flat_vector or is_sharded(param)
        if can_step_by_rows and not needs_state_for_all_rows:
            _plan_step_of_rows(step, param)
        else:
            _plan_step_of_whole_param(step, param)
        _pin_slow_weights(optimizer, param)


def _keep_loaded_row_state_savable(optimizer: Optimizer, param: Tensor) -> None:
    """If the parameter has row state, see to it that the state can be saved again.

    Plain torch would misread tensors that lack some rows. So row state is kept in a subclass of
    `dict` that renames or pads its tensors when it is saved. Loading or copying an optimizer leaves
    the state in a plain dict, so each step restores the subclass.
    """
    if has_row_state(optimizer, param):
        ensure_row_state_can_be_saved(optimizer, param)


def _may_be_stepped(param: Tensor, gradients_are_final: bool) -> bool:
    """Whether the parameter has a gradient, or may yet get one from the step's closure."""
    if param.grad is not None:
        return True
    return param.requires_grad and not gradients_are_final


def _plan_step_of_whole_param(step: Step, param: Tensor) -> None:
    """Let the optimizer step all of the parameter, and put its frozen entries back afterwards."""
    cells = frozen_cells_of(param)
    if cells is None:  # it is affected only because it has row state, so nothing is put back
        return
    # We zero the frozen entries' gradient during backward, but the user may have assigned `.grad`.
    zero_frozen_gradient(param)
    # If the parameter is sharded, these are only the frozen entries in this rank's shard.
    frozen_entries = cells.local_shard(param.detach()).frozen_entries
    _restore_after_step(step, param, frozen_entries)


def _plan_step_of_rows(step: Step, param: Tensor) -> None:
    """Have the optimizer step only the rows that train or have state from earlier steps.

    Frozen entries within those rows are put back after the step.
    """
    assert param.grad is not None
    all_rows = Region.everything(param.shape)
    cells = frozen_cells_of(param)
    if cells is None:  # nothing is frozen any more, so its row state becomes ordinary state
        fit_state_to_rows(step.optimizer.state[param], param, all_rows)
        return
    cells.check_shape(param)
    # A sparse gradient cannot be sliced, so then all rows are stepped.
    rows_needed_now = all_rows if param.grad.is_sparse else cells.trainable_rows
    # Grow the optimizer's state to cover those rows, besides the rows that it has from before.
    rows_with_state = fit_state_to_rows(step.optimizer.state[param], param, rows_needed_now)
    # `rows_to_step` equals `rows_with_state`, but is cached with its indices on the device.
    rows_to_step, frozen_entries_in_rows = cells.rows_to_step(rows_with_state)
    # The user may have assigned a `.grad` that is not zero at frozen entries. That matters only
    # within these rows, since the optimizer reads no others.
    if frozen_entries_in_rows:
        zero_frozen_gradient(param)
    if not rows_to_step.is_everything():
        _substitute_rows(step, param, rows_to_step)
    _restore_after_step(step, param, frozen_entries_in_rows)


def _substitute_rows(step: Step, param: Tensor, rows: Region) -> None:
    """Have the optimizer step a tensor of just these rows in place of the parameter."""
    ensure_row_state_can_be_saved(step.optimizer, param)
    state = step.optimizer.state[param]
    piece = _piece_of_rows(step, param, rows)
    step.substitute(param, state_by_piece={piece: state})
    # Note in `state` which rows it is for. That has to wait until after the step, because Adam
    # creates its moments only if `state` is empty.
    step.after_step.append(functools.partial(mark_state_as_covering, state, rows))


def _piece_of_rows(step: Step, param: Tensor, rows: Region) -> Tensor:
    """A tensor of these rows of the parameter, with the same rows of its gradient.

    The tensor is a view if possible. Otherwise it is a copy, which is written back after the step.
    The tensor and its gradient are always contiguous, because a fused optimizer needs them to have
    the same layout as the row state.
    """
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
    step.after_step.append(lambda: data.index_put_((row_numbers,), copy))
    copy.grad = grad[row_numbers].contiguous()
    return copy


def _restore_after_step(step: Step, param: Tensor, region: Region) -> None:
    """Save the entries in `region` now, and put them back after the step.

    If the parameter is sharded, `region` refers to this rank's shard.
    """
    saved = region.copy_values_in(local_part(param))
    # `local_part` is called anew, since the step may assign new memory to the parameter's `data`.
    step.after_step.append(lambda: region.write_into(local_part(param), saved))


def _pin_slow_weights(optimizer: Optimizer, param: Tensor) -> None:
    """Write the frozen entries into the slow weights that a wrapper such as Lookahead keeps.

    The wrapper pulls the parameter towards its slow weights. A frozen entry would move if its slow
    weight had another value.
    """
    cells = frozen_cells_of(param)
    state = optimizer.state.get(param)
    if cells is None or not isinstance(state, dict):
        return
    for key in SLOW_WEIGHT_KEYS:
        if key in state:
            cells.copy_frozen_entries(source=param, into=state[key])


#: `install_step_hook` adds this planner. It runs last, after other planners have gathered the
#: gradients of flat parameters and converted the state of upcast parameters.
FROZEN_ENTRIES_PLANNER = Planner(_catch_up_and_check_if_affected, _plan_step, order=1)
