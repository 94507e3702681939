"""After an evaluation, Lightning assigns each module the mode that it had, without `train()`.

A held module would never hear that its model trains again. And the assignment would undo the modes
that a freeze or an unfreeze has set in one of the evaluation's hooks.

Lightning keeps the modes in a `_ModuleMode`, whose `mode` maps each module's name to its `training`
flag, and whose `restore` assigns them. We override that method, for one evaluation at a time.

A *held* module is one that a freeze keeps in eval mode, whatever `train()` asks for.
Its `Hold` has `mode_after_hold`, the mode to return to afterwards, which is None if it is not held.
It also has `requested_mode`, which is what the latest `train()` or `eval()` asked for.
"""

from collections.abc import Callable
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from torch import nn

from ..._core.eval_mode.guard import on_eval_call
from ..._core.eval_mode.hold import hold_of
from ..._core.eval_mode.switch import set_mode_now_or_after_hold
from ..._core.listeners import Change, listener
from ..._torch.overrides import toggle_override
from ..._torch.private.stack import running_frame
from .trainer import is_imported


class _HeldMode(NamedTuple):
    """What a held module's `Hold` said before an evaluation."""

    mode_after_hold: bool
    requested_mode: bool


#: For the `_ModuleMode` of each running evaluation, the modules that were held before it.
_holds_before: WeakKeyDictionary[object, dict[nn.Module, _HeldMode]] = WeakKeyDictionary()


@on_eval_call.register
def _watch_evaluation() -> None:
    """If Lightning is evaluating or predicting now, take over how it will restore the modes."""
    if not is_imported():
        return
    for name in ("evaluation_loop", "prediction_loop"):
        frame = running_frame(f".loops.{name}", "run")
        if frame is None:
            continue
        loop = frame.f_locals["self"]
        modes = getattr(loop, "_module_mode", None)  # older prediction loops restore nothing
        if modes is not None and modes not in _holds_before:
            _holds_before[modes] = _held_modes(loop.trainer.lightning_module)
            toggle_override(modes, "restore", _restore_modes, on=True)


@listener
def _watch_evaluation_after_change(change: Change) -> None:
    """A model's first freeze may be called in a hook of an evaluation that has already begun."""
    if (
        change.is_freeze_or_unfreeze
    ):  # it is empty for `as_frozen`, and for a call that is being rolled back
        _watch_evaluation()


def _held_modes(module: nn.Module) -> dict[nn.Module, _HeldMode]:
    found = {}
    for part in module.modules():
        hold = hold_of(part)
        if hold is not None and hold.mode_after_hold is not None:
            found[part] = _HeldMode(hold.mode_after_hold, hold.requested_mode)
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
        if hold is not None and hold.mode_after_hold is not None:
            # Lightning must not assign a mode to a module that is held now.
            was_training = modes.mode.pop(name, False)
            if was_training:  # so it was frozen during the evaluation
                hold.requested_mode = True
                set_mode_now_or_after_hold(part, True)  # only sets `mode_after_hold`, as it is held
            elif before is not None:  # forget the `eval()` with which the evaluation began
                hold.requested_mode = before.requested_mode
        elif part.training or (before is not None and before.mode_after_hold):
            modes.mode[name] = True  # it was unfrozen during the evaluation
            set_mode_now_or_after_hold(part, True)
    restore(module)
