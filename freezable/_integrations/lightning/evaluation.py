"""After an evaluation, Lightning assigns each module the mode that it had, without `train()`.

A held module would never hear that its model trains again. And the assignment would undo the modes
that a freeze or an unfreeze has set in one of the evaluation's hooks.

Lightning keeps the modes in a `_ModuleMode`, whose `mode` maps each module's name to its `training`
flag, and whose `restore` assigns them. We override that method, for one evaluation at a time.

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
    """If Lightning is evaluating or predicting now, take over how it will restore the modes."""
    if not is_lightning_imported():
        return
    for loop in _running_loops():
        modes = getattr(loop, "_module_mode", None)  # older prediction loops restore nothing
        if modes is None or modes in _holds_before:
            continue
        _holds_before[modes] = _held_modes(loop.trainer.lightning_module)
        toggle_override(modes, "restore", _restore_modes, on=True)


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
    """A model's first freeze may be called in a hook of an evaluation that has already begun."""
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


def _restore_modes(modes: Any, restore: Callable[[nn.Module], None], module: nn.Module) -> None:
    """Bring the holds and Lightning's saved modes up to date, and then let it assign those.

    `modes` is Lightning's `_ModuleMode`, and `restore` is the method of it that this overrides.
    """
    toggle_override(modes, "restore", _restore_modes, on=False)
    held_before = _holds_before.pop(modes)
    for name, part in module.named_modules():
        hold = hold_of(part)
        before = held_before.get(part)
        if hold is not None and hold.is_held:
            was_training = modes.mode.pop(name, False)  # so that Lightning assigns it no mode
            _update_hold(part, hold, before, was_training=was_training)
        elif _should_resume_training(part, before):
            modes.mode[name] = True
            set_mode_now_or_after_hold(part, mode=True)
    restore(module)


def _update_hold(
    part: nn.Module, hold: Hold, before: _HeldMode | None, *, was_training: bool
) -> None:
    """Have a module that is held now forget the `eval()` with which the evaluation began.

    `before` is None if it was not held then, and `was_training` is the mode that it had.
    """
    if was_training:  # so it was frozen during the evaluation
        hold.last_requested_mode = True
        set_mode_now_or_after_hold(part, mode=True)  # it will train once it is unfrozen
    elif before is not None:
        hold.last_requested_mode = before.last_requested_mode


def _should_resume_training(part: nn.Module, before: _HeldMode | None) -> bool:
    """Whether a module that is not held has to train, even if Lightning has saved eval mode for it.

    `before` is None if it was not held when the evaluation began.
    """
    # The evaluation began with `eval()`, so a later call, such as `unfreeze`, has set this flag.
    if part.training:
        return True
    # It was unfrozen during the evaluation, and only its hold had kept it out of training mode.
    return before is not None and before.mode_after_hold
