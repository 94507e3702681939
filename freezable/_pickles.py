"""Where the classes and functions that stored pickles name are today.

A pickle refers to each by the module that defined it at the time. Whoever moves or renames one that
a release could pickle adds a row here. Importing the package makes the old paths importable.
"""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from torch import nn

from ._overrides import Override

#: The old module, today's module, and the names that moved from one to the other. A name that
#: has changed is written "old:new".
MOVED = [
    ("_block", "_freeze._block", "FrozenBlock as_frozen"),
    ("_checkpoint._changes", "_weights._changes", "changed_state_dict fingerprint"),
    ("_checkpoint._freeze_state", "_weights._freeze_state", "freeze_state load_freeze_state"),
    ("_checkpoint._load", "_weights._load", "LoadReport load_weights"),
    ("_count", "_inspect._count", "grad_map num_frozen num_trainable"),
    ("_ddp", "_distributed._ddp", "Check:PassHook"),
    ("_distributed._ddp", "_distributed._ddp", "Check:PassHook"),
    ("_freeze", "_freeze._verbs", "freeze train_only unfreeze"),
    ("_freeze._stats", "_freeze._verbs", "freeze_stats unfreeze_stats"),
    ("_hooks._forward", "_hooks", "without_hooks"),
    ("_hooks._handle", "_hooks", "Handle"),
    ("_hooks._methods", "_overrides", "Override _Copier"),
    ("_modes._branch", "_modes._doubt", "in_training_branch:ask_first replicate:ask_in_replica"),
    ("_modes._branch", "_modes._doubt", "without_branch:script_without_asking"),
    ("_inspect._measure", "_inspect._cost", "Cost"),
    ("_modes._fused", "_modes._repairs", "close_fused_kernel open_fused_kernel"),
    ("_grad_map", "_state._grad_map", "restore_grad_map"),
    ("_groups", "_optim._groups", "param_groups"),
    ("_modes._hooks", "_integrations._transformers", "keep_cache_off keep_checkpointing"),
    ("_modes._hooks", "_modes._repairs", "keep_attention_finite let_cudnn_run_backward put_back"),
    ("_modes._repairs", "_integrations._transformers", "keep_checkpointing prepare_for_backward"),
    ("_modes._patches", "_hooks", "without_hooks"),
    ("_modes._patches", "_integrations._peft", "under_the_freeze"),
    ("_modes._patches", "_pickles", "Method"),
    ("_schedule", "_schedule._stages", "FreezeSchedule"),
    ("_select._select", "_select", "select"),
    ("_stats", "_freeze._verbs", "freeze_stats unfreeze_stats"),
    ("_summary", "_inspect._summary", "Summary _Row summary"),
    ("_trainers", "_schedule._driver", "Driver"),
    ("_verify", "_inspect._verify", "verify"),
]


def Method(function: Any, module: nn.Module, name: str) -> Override:
    """What version 0.2 stored in place of an `Override`."""
    override = Override(module, name, function, stored=True)
    override.watch_copies(module)
    return override


def restore_old_paths() -> None:
    for old, new, names in MOVED:
        source = importlib.import_module(f"{__package__}.{new}")
        for spellings in (name.split(":") for name in names.split()):
            vars(_module_at(f"{__package__}.{old}"))[spellings[0]] = vars(source)[spellings[-1]]


def _module_at(path: str) -> ModuleType:
    if path not in sys.modules:
        _module_at(path.rpartition(".")[0])
        sys.modules[path] = module = ModuleType(path)
        module.__spec__ = ModuleSpec(path, None)
    return sys.modules[path]
