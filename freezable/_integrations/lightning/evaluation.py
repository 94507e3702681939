"""After an evaluation, Lightning assigns each module the mode that it had, without `train()`.

A held module would never hear that its model trains again. And the assignment would undo the modes
that a freeze or an unfreeze has set in one of the evaluation's hooks.

Lightning keeps the modes in a `_ModuleMode`, whose `mode` maps each module's name to its `training`
flag, and whose `restore` assigns the flags. We override `restore`, for one evaluation at a time.

A *held* module is one that a freeze keeps in eval mode, whatever `train()` asks for.
Its `Hold` has `mode_after_hold`, the mode to return to afterwards, which is None if it is not held.
It also has `last_requested_mode`, which is what the latest `train()` or `eval()` asked for.
"""

from collections.abc import Callable
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from torch import nn

from ..._core.eval_mode.guard import on_eval_call
from ..._core.eval_mode.hold import Hold, hold_of
from ..._core.eval_mode.switch import set_mode_now_or_after_hold
from ..._core.listeners import Change, listener
from ..._torch.overrides import toggle_override
from ..._torch.private.stack import running_frame
from .trainer import is_lightning_imported


class _HeldMode(NamedTuple):
    """What a held module's `Hold` said before an evaluation."""

    mode_after_hold: bool
    last_requested_mode: bool


#: For the `_ModuleMode` of each running evaluation, the modules that were held before it.
_holds_before: WeakKeyDictionary[object, dict[nn.Module, _HeldMode]] = WeakKeyDictionary()


@on_eval_call.register
def _watch_evaluation() -> None:
    """If Lightning is evaluating or predicting now, have `_restore_modes` restore the modes later.

    Lightning begins an evaluation with `eval()`. This function runs at each `eval()` that we
    intercept, so it may run many times in one evaluation. Only the first time has an effect.
    """
    if not is_lightning_imported():
        return
    for loop in _running_loops():
        module_mode = getattr(loop, "_module_mode", None)  # older prediction loops restore nothing
        if module_mode is None or module_mode in _holds_before:
            continue
        _holds_before[module_mode] = _held_modes(loop.trainer.lightning_module)
        toggle_override(module_mode, "restore", _restore_modes, on=True)


def _running_loops() -> list[Any]:
    """Lightning's loops for evaluation and prediction whose `run` is on this thread's stack."""
    loops = []
    for module_name in (".loops.evaluation_loop", ".loops.prediction_loop"):
        frame = running_frame(module_name, "run")
        if frame is not None:
            loops.append(frame.f_locals["self"])
    return loops


@listener
def _watch_evaluation_after_change(change: Change) -> None:
    """Take over the restoring of modes if a hook of a running evaluation freezes or unfreezes.

    We intercept `eval()` only once a model has a freeze. So if the model's first freeze comes in a
    hook such as `on_validation_start`, we have missed the `eval()` that began the evaluation.
    """
    if change.is_freeze_or_unfreeze:
        _watch_evaluation()


def _held_modes(module: nn.Module) -> dict[nn.Module, _HeldMode]:
    """The held modules at any depth, each with the modes that its `Hold` has now."""
    found = {}
    for part in module.modules():
        hold = hold_of(part)
        if hold is not None and hold.mode_after_hold is not None:
            found[part] = _HeldMode(hold.mode_after_hold, hold.last_requested_mode)
    return found


def _restore_modes(module_mode: Any, restore: Callable[[nn.Module], None], root: nn.Module) -> None:
    """Let Lightning restore the modes after an evaluation, without undoing a freeze or unfreeze.

    A held module stays in eval mode, and a module that was unfrozen meanwhile may resume training.
    `module_mode` is Lightning's `_ModuleMode`, and `restore` is the method that this overrides.
    """
    # Remove this override. The next evaluation installs it again if it needs it.
    toggle_override(module_mode, "restore", _restore_modes, on=False)
    held_before = _holds_before.pop(module_mode)
    saved_training: dict[str, bool] = module_mode.mode
    for name, part in root.named_modules():
        hold = hold_of(part)
        before = held_before.get(part)
        if hold is not None and hold.is_held:
            # Removing the name makes `restore` skip this module. The name is missing already if the
            # module was added during the evaluation.
            was_training = saved_training.pop(name, False)
            _undo_eval_call_on_hold(part, hold, before, was_training=was_training)
        elif _should_resume_training(part, before):
            saved_training[name] = True  # or `restore` might assign False
            # The module may have a `train` method of its own, which `restore` would not call.
            set_mode_now_or_after_hold(part, mode=True)
    restore(root)


def _undo_eval_call_on_hold(
    part: nn.Module, hold: Hold, before: _HeldMode | None, *, was_training: bool
) -> None:
    """Have a module that is held now forget the `eval()` with which the evaluation began.

    `before` is None if the module was not held when the evaluation began. `was_training` is the
    `training` flag that the module had then.
    """
    # A held module is never in training mode. So if this module was training, it was not held yet.
    became_held_during_evaluation = was_training
    if became_held_during_evaluation:
        hold.last_requested_mode = True
        set_mode_now_or_after_hold(part, mode=True)  # it will train once it is unfrozen
    elif before is not None:
        # The module was held already. On a held module, `eval()` sets `last_requested_mode` but
        # never `mode_after_hold`, so there is only one value to put back.
        hold.last_requested_mode = before.last_requested_mode
    # A module that was in eval mode without being held was not changed by the `eval()`.


def _should_resume_training(part: nn.Module, before: _HeldMode | None) -> bool:
    """Whether a module that is not held has to train, even if Lightning has saved eval mode for it.

    `before` is None if the module was not held when the evaluation began.
    """
    # The evaluation began with `eval()`. So if the module is training now, a later call such as
    # `unfreeze(partial=False)` has asked for that.
    if part.training:
        return True
    # If the module was held before, then it has been unfrozen during the evaluation, and a plain
    # `unfreeze` leaves it in eval mode there. It now needs the mode that was to follow its hold.
    return before is not None and before.mode_after_hold
