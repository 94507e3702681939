"""Asking the user, where it is in doubt that a frozen module should be in eval mode.

Some classes keep a loss, a straight-through gradient or checkpointing under `if self.training`,
and lose it when they are held. Others should predict, as a critic should. Only the user knows
which, and says so with `eval=`. Until then, the methods that read `training` are overridden on
the instance, and raise when a gradient is about to pass through them.

A module is *held* while it is kept in eval mode, whatever `train()` asks for, and its `Hold` has
that state. To *ask* is to raise that error, which is the *question*. A *claim* is to a module what
a freeze is to a parameter.
"""

import json
from collections.abc import Callable
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import nn

from ..._errors import FreezableError, listing
from ..._torch.overrides import Override, find_override, toggle_override
from ..._torch.paths import Paths
from ..._torch.private.compiler import constant_when_compiled
from ..._torch.private.modules import REPLICATE
from ..._torch.tree import Tree, own_parameters
from ..grad_map import record_by_owner_and_name
from ..record import Claim, Freeze
from ..tokens import module_of
from .for_call import any_input_needs_grad
from .hold import HOLD, Hold, is_held
from .source import doubtful_reads

#: With more modules in doubt than this, the remedy names their classes and not their paths.
_MOST_PATHS = 4
#: How many of the lines that read `training` the question quotes.
_MOST_LINES = 3
#: The modules that may ask, by their `id`. Compiled code can hand us a number, but not a module.
doubtful_modules: WeakValueDictionary[int, nn.Module] = WeakValueDictionary()


def sync_asking_overrides(module: nn.Module, hold: Hold) -> None:
    """Add the overrides that raise the question, or remove them if there is nothing to ask.

    They are needed if the module would be in training mode but for a freeze that has no `eval=`.
    """
    # The user's `eval()` does not clear `trains_after_hold`, so the overrides stay on. They must,
    # since Lightning calls `eval()` for a validation, and then trains on without calling `train()`.
    trains_after_hold = bool(hold.mode_after_hold)  # whether an unfreeze restores training mode
    user_wants_training = hold.last_requested_mode  # False after the user's own `eval()`
    would_train_without_hold = trains_after_hold or user_wants_training
    should_ask = would_train_without_hold and _eval_is_undecided(module, hold)
    _set_overrides(module, hold.policy.methods_needing_explicit_eval, on=should_ask)


def _eval_is_undecided(module: nn.Module, hold: Hold) -> bool:
    """Whether a freeze holds the module, though the user has never asked for eval mode."""
    # Either the module is not held, or only `as_frozen()` holds it, which defaults to `eval=True`.
    if not hold.is_lasting:
        return False
    if hold.has_frozen_stats:  # `freeze_stats` is an explicit request for eval mode
        return False
    return all(entry.eval is None for entry in _holding_entries(module, hold))


def _holding_entries(module: nn.Module, hold: Hold) -> list[Claim | Freeze]:
    """The claims on the module, and the freezes of its own parameters, that may hold it.

    Each stands for one call such as `freeze`. A call with `eval=None` holds a module as
    `eval=True` does, so only the calls with `eval=False` are left out.
    """
    entries: list[Claim | Freeze] = list(hold.claims)
    for name in own_parameters(module):  # a selector may have named only the parameters
        record = record_by_owner_and_name(module, name)
        if record is not None:
            entries += record.freezes
    return [entry for entry in entries if entry.eval is not False]


def _set_overrides(module: nn.Module, methods: tuple[str, ...], on: bool) -> None:
    """Add or remove the overrides of `methods`, and those for `DataParallel` and TorchScript."""
    for name in methods:
        toggle_override(module, name, ask_first, on)
    toggle_override(module, REPLICATE, ask_in_replica, on)
    toggle_override(module, "__prepare_scriptable__", script_without_asking, on)


def remove_asking_overrides(module: nn.Module) -> None:
    """Take off all the overrides that this file has put on the module."""
    if _asks(module):
        # This may list methods that other features override. `_set_overrides` leaves theirs on.
        overridden = [name for name, value in vars(module).items() if type(value) is Override]
        _set_overrides(module, tuple(overridden), on=False)


def ask_first(module: nn.Module, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The override of `method`: raise the error that asks for an `eval=`, or else call `method`.

    It raises if a gradient will pass through this call, and the module is in eval mode only because
    it is frozen.
    """
    hold = getattr(module, HOLD)
    wants_training = hold.last_requested_mode  # False after the user's own `eval()`
    is_inside_as_frozen = bool(hold.block_claims)  # which has chosen eval mode, so we need not ask
    only_the_hold_keeps_eval = wants_training and not is_inside_as_frozen and not module.training
    if only_the_hold_keeps_eval and any_input_needs_grad(args, kwargs):
        raise FreezableError(_question_outside_trace(hold.module_id))
    return method(*args, **kwargs)


def ask_in_replica(module: nn.Module, replicate: Callable[[], nn.Module]) -> nn.Module:
    """Make a `DataParallel` replica, and give it overrides of its own.

    Those that it copies from `module` would call `module`, and not the replica.
    """
    replica = replicate()
    methods = getattr(module, HOLD).policy.methods_needing_explicit_eval
    for name in (*methods, REPLICATE, "__prepare_scriptable__"):
        vars(replica).pop(name, None)
    _set_overrides(replica, methods, on=True)
    return replica


def script_without_asking(module: nn.Module, prepare: Callable[[], Any] | None) -> Any:
    """Take our overrides off, as TorchScript cannot compile them. `train()` restores them.

    `prepare` is the module's own `__prepare_scriptable__`, if it has one.
    """
    remove_asking_overrides(module)
    return prepare() if prepare else module


@constant_when_compiled
def _question_outside_trace(module_id: int) -> str:
    """Compose the error's text, and keep `torch.compile` from tracing the code that does so.

    The decorator makes the compiler call this function instead of tracing it. Such a call takes
    only constants. So this function takes the module's id, and looks the module up by that.
    """
    # The decorator is not enough. The `raise` in `ask_first` breaks the graph, so `ask_first` runs
    # again eagerly. The compiler then tries to compile every function that runs, unless disabled.
    compose = torch.compiler.disable(_compose_question)  # type: ignore[no-untyped-call]
    return str(compose(doubtful_modules[module_id]))


def _compose_question(module: nn.Module) -> str:
    """The error's text: what is in doubt, and each `eval=` that would answer it."""
    root = _root_of_freeze(module)
    parts = Paths.of_tree(Tree(root)).modules()  # the root and all modules under it, by path
    # Include the other modules that would raise for this root, so that one answer settles them all.
    in_doubt = {
        path: part
        for path, part in parts.items()
        if part is module or (_asks(part) and _root_of_freeze(part) is root)
    }
    lines = _describe(module, root, in_doubt)
    lines += [
        "Say which mode you mean. Add one of these to the freeze(), train_only(), FreezeSchedule, "
        "Rotation or FreezeCallback that froze it:",
        "",
        "  To predict, as a critic or a teacher does:",
        "    eval=True",
        "  To act as under a requires_grad loop, where dropout stays on and BatchNorm moves:",
        "    eval=False",
    ]
    if root not in in_doubt.values():  # excluding the root would be the same as `eval=False`
        selector = {"include": "*", "exclude": _to_exclude(in_doubt, parts)}
        lines += [
            "  To act so only in what `exclude` names, and to keep the rest in eval mode:",
            f"    eval={json.dumps(selector)}",
        ]
    return "\n".join(lines)


def _describe(module: nn.Module, root: nn.Module, in_doubt: dict[str, nn.Module]) -> list[str]:
    """The question's first lines, which name the module and quote its doubtful code."""
    own_path = next((path for path, part in in_doubt.items() if part is module), "")
    others = [path or type(root).__name__ for path, part in in_doubt.items() if part is not module]
    subject = f"a frozen {type(module).__name__}"
    if own_path:  # it is empty if the module is the root
        subject = f"{own_path!r}, {subject} in {type(root).__name__}"
    lines = [f"A gradient is about to pass through {subject}. Its code reads `training`:", ""]
    for read in list(dict.fromkeys(doubtful_reads(type(module))))[:_MOST_LINES]:
        lines.append(f'  File "{read.file}", line {read.line}')
        lines.append(f"    {read.text or '(the source of this method is not available)'}")
    lines += [
        "",
        "A frozen module is held in eval mode, where such code may lose a loss, a gradient or "
        "checkpointing.",
    ]
    if others:
        lines.append(f"The same goes for {listing(others)}, which the same call froze.")
    return lines


def _asks(module: nn.Module) -> bool:
    """Whether the module has our overrides. The one on `REPLICATE` is always among them."""
    return find_override(module, REPLICATE, ask_in_replica) is not None


def _root_of_freeze(module: nn.Module) -> nn.Module:
    """The model that was passed to the call that froze `module`, as in `freeze(model, "head")`.

    The paths in the error's text start from that model. Later calls are tried first. If no call's
    model still exists and contains `module`, the result is `module` itself.
    """
    for entry in reversed(_holding_entries(module, getattr(module, HOLD))):
        root = module_of(entry.by)  # None if that model was freed, or `module` was copied alone
        if root is not None and module in root.modules():
            return root
    return module


def _to_exclude(in_doubt: dict[str, nn.Module], parts: dict[str, nn.Module]) -> list[str]:
    """The `exclude` list that the error suggests: a few paths, or class names in place of many.

    It covers the modules `in_doubt`. It also covers other modules of the same classes that are not
    held yet, since a schedule may freeze those later, and they would then raise the same error.
    `parts` has all modules of the model. Both dicts are keyed by path.
    """
    classes = dict.fromkeys(type(part) for part in in_doubt.values())
    paths = []
    for path, part in parts.items():
        is_root = not path
        may_be_frozen_later = type(part) in classes and not is_held(part) and not is_root
        if path in in_doubt or may_be_frozen_later:
            paths.append(path)
    if len(paths) <= _MOST_PATHS:
        return paths
    return [f"class:{cls.__name__}" for cls in classes]
