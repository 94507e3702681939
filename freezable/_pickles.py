"""The names by which pickles refer to this package. This module never moves.

A pickle stores a class or a function as its module and its name. If those were the real ones, every
file that we moved would break the pickles that users have stored. So a pickle names only:

- a public name, as `freezable.<name>`, or a callback in its own public module;
- for anything private, its key in `STORED`, as `freezable._pickles.<key>`.

You may move or rename any of these objects, but never change a key. If a model, a schedule or a
callback comes to hold a new private class or function when it is pickled, add it to `STORED`.
"""

import functools
import sys
from collections.abc import Iterable
from importlib.machinery import ModuleSpec
from types import FunctionType, ModuleType
from typing import Any

from torch import nn

from ._core import grad_map, tokens
from ._core.eval_mode import doubt, for_call, guard, repairs
from ._inspection.summary import row
from ._integrations.peft import flags as peft_flags
from ._integrations.transformers import eval_mode as transformers_eval_mode
from ._schedules import driver
from ._selectors import forms
from ._torch import hooks, overrides
from ._training.distributed import ddp
from ._training.entries import cells, watch
from ._training.optim import groups


def _unpickle_override_from_v0_2(function: Any, module: nn.Module, name: str) -> overrides.Override:
    """Make today's `Override` for what version 0.2 pickled as `Method(function, module, name)`."""
    override = overrides.Override(module, name, function, survives_copy=True)
    # An `Override` replaces a method of one module. A shallow copy of the module would share it, so
    # the module also needs a *copier*, which gives each copy overrides of its own. We add
    # the copier here, because pickle puts the override straight into the module's `__dict__` and
    # never calls `Override.install`, which would add it.
    override.add_copier_after_load(module)
    return override


STORED: dict[str, Any] = {
    # Freezes and holds
    "restore_grad_map": grad_map.restore_grad_map,
    "Token": tokens.Token,
    "Mark": tokens.TokenLink,
    "Guard": guard.Guard,
    "Override": overrides.Override,
    "_Copier": overrides.Copier,
    "without_hooks": hooks.strip_hooks_for_script,
    # The hooks and overrides of held modules
    "put_back": for_call.restore_attributes,
    "let_cudnn_run_backward": repairs.let_cudnn_run_backward,
    "keep_attention_finite": repairs.keep_attention_finite,
    "let_gradients_pass": repairs.let_gradients_pass,
    "open_fused_kernel": repairs.choose_inference_paths,
    "close_fused_kernel": repairs.restore_inference_paths,
    "ask_first": doubt.ask_first,
    "ask_in_replica": doubt.ask_in_replica,
    "script_without_asking": doubt.script_without_asking,
    "keep_cache_off": transformers_eval_mode.keep_cache_off,
    "keep_checkpointing": transformers_eval_mode.keep_checkpointing,
    "prepare_for_backward": transformers_eval_mode.prepare_for_backward,
    "mark_audio": transformers_eval_mode.require_grad_on_audio_input,
    "under_the_freeze": peft_flags.defer_flag_writes,
    # Selectors and features
    "Difference": forms.Difference,
    "Indexed": forms.Indexed,
    "MayBeAbsent": forms.MayBeAbsent,
    "restore_cells": cells.restore_cells,
    "Watcher": watch.Watcher,
    "PassHook": ddp.PassHook,
    "Fallback": groups.OverridableOptions,
    "Driver": driver.Driver,
    "_Row": row.Row,
    "Method": _unpickle_override_from_v0_2,
}

#: Releases 0.1 to 0.4 did name the real modules. These are those modules, each with its names. Each
#: name is public or a key of `STORED`. "old:new" means that today's `new` was called `old` then.
#: This is history, so it never changes.
_OLD_MODULES = {
    "_activations._trim": "trim_activations",
    "_block": "FrozenBlock as_frozen",
    "_cache._cache": "cache_outputs",
    "_checkpoint._changes": "changed_state_dict fingerprint",
    "_checkpoint._freeze_state": "freeze_state load_freeze_state",
    "_checkpoint._load": "LoadReport load_weights",
    "_count": "grad_map num_frozen num_trainable",
    "_ddp": "Check:PassHook",
    "_distributed._ddp": "Check:PassHook PassHook",
    "_entries._cells": "restore_cells",
    "_entries._index": "entries",
    "_entries._watch": "Watcher",
    "_flat._flatten": "flatten_params",
    "_flat._parameter": "FlatParameter",
    "_freeze": "freeze train_only unfreeze",
    "_freeze._block": "FrozenBlock as_frozen",
    "_freeze._stats": "freeze_stats unfreeze_stats",
    "_freeze._verbs": "freeze freeze_stats train_only unfreeze unfreeze_stats",
    "_grad_map": "restore_grad_map",
    "_groups": "param_groups",
    "_hooks": "Handle without_hooks",
    "_hooks._forward": "without_hooks",
    "_hooks._handle": "Handle",
    "_hooks._methods": "Override _Copier",
    "_inspect._count": "grad_map num_frozen num_trainable",
    "_inspect._measure": "Cost measure",
    "_inspect._summary": "Summary _Row summary",
    "_inspect._verify": "verify",
    "_integrations._peft": "under_the_freeze",
    "_integrations._transformers": "keep_checkpointing mark_audio prepare_for_backward",
    "_modes._branch": (
        "in_training_branch:ask_first replicate:ask_in_replica without_branch:script_without_asking"
    ),
    "_modes._for_call": "put_back",
    "_modes._fused": "close_fused_kernel open_fused_kernel",
    "_modes._guard": "Guard",
    "_modes._hooks": (
        "keep_attention_finite keep_cache_off keep_checkpointing let_cudnn_run_backward put_back"
    ),
    "_modes._patches": "Method under_the_freeze without_hooks",
    "_modes._repairs": (
        "close_fused_kernel keep_attention_finite keep_checkpointing let_cudnn_run_backward "
        "let_gradients_pass open_fused_kernel prepare_for_backward put_back"
    ),
    "_optim._groups": "Fallback param_groups",
    "_optim._layer_decay": "layer_decay",
    "_overrides": "Override _Copier",
    "_precision._upcast": "upcast_trainable",
    "_schedule": "FreezeSchedule",
    "_schedule._driver": "Driver",
    "_schedule._rotation": "Rotation",
    "_schedule._stages": "FreezeSchedule",
    "_select": "select",
    "_select._forms": "Difference Indexed MayBeAbsent optional",
    "_select._select": "select",
    "_select._selection": "select",
    "_state._grad_map": "restore_grad_map",
    "_state._tokens": "Mark Token",
    "_stats": "freeze_stats unfreeze_stats",
    "_summary": "Summary _Row summary",
    "_trainers": "Driver",
    "_verify": "verify",
    "_weights._changes": "changed_state_dict fingerprint",
    "_weights._freeze_state": "freeze_state load_freeze_state",
    "_weights._load": "LoadReport load_weights",
}


def name_as_public(objects: Iterable[object]) -> None:
    """Have pickles refer to each of these as `freezable.<name>`."""
    for value in objects:
        if isinstance(value, type | FunctionType):  # `Selector` is only a type alias
            value.__module__ = "freezable"


def _name_as_stored() -> None:
    """Have pickles refer to each object in `STORED` by its key, which they find in this module."""
    for key, value in STORED.items():
        value.__module__ = __name__
        value.__qualname__ = key
    globals().update(STORED)


def _make_old_modules_importable() -> None:
    for path, names in _OLD_MODULES.items():
        old_module = _empty_module(f"freezable.{path}")
        # Names are looked up only when a pickle asks, since some features are imported on demand.
        vars(old_module)["__getattr__"] = functools.partial(_find_old_name, names)


def _find_old_name(names: str, wanted: str) -> object:
    """Return today's object for the name `wanted`. This is the `__getattr__` of an old module.

    `names` is that module's value in `_OLD_MODULES`, such as "Check:PassHook PassHook".
    """
    for name in names.split():
        old_name, _, new_name = name.partition(":")
        if old_name == wanted:
            new_name = new_name or old_name
            if new_name in STORED:
                return STORED[new_name]
            return getattr(sys.modules["freezable"], new_name)
    raise AttributeError(wanted)


def _empty_module(path: str) -> ModuleType:
    """Return `sys.modules[path]`. If it or a parent package is missing, add an empty one first."""
    if path not in sys.modules:
        _empty_module(path.rpartition(".")[0])
        module = ModuleType(path)
        module.__spec__ = ModuleSpec(path, None)  # `importlib.util.find_spec` raises without one
        sys.modules[path] = module
    return sys.modules[path]


_name_as_stored()
_make_old_modules_importable()
