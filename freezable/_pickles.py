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

from ._torch.overrides import Override

#: The old module, today's module, and the names that moved from one to the other. A name that
#: has changed is written "old:new".
MOVED = [
    ("_block", "_core.blocks.block", "FrozenBlock as_frozen"),
    ("_checkpoint._changes", "_checkpoints.changes", "changed_state_dict fingerprint"),
    ("_checkpoint._freeze_state", "_checkpoints.freeze_state", "freeze_state load_freeze_state"),
    ("_checkpoint._load", "_checkpoints.load", "LoadReport load_weights"),
    ("_count", "_core.counts", "grad_map num_frozen num_trainable"),
    ("_ddp", "_training.distributed.ddp", "Check:PassHook"),
    ("_distributed._ddp", "_training.distributed.ddp", "Check:PassHook"),
    ("_freeze", "_core.verbs", "freeze train_only unfreeze"),
    ("_freeze._stats", "_core.verbs", "freeze_stats unfreeze_stats"),
    ("_hooks._forward", "_torch.hooks", "without_hooks"),
    ("_hooks._handle", "_torch.hooks", "Handle"),
    ("_hooks._methods", "_torch.overrides", "Override _Copier"),
    (
        "_modes._branch",
        "_core.eval_mode.doubt",
        "in_training_branch:ask_first replicate:ask_in_replica",
    ),
    ("_modes._branch", "_core.eval_mode.doubt", "without_branch:script_without_asking"),
    ("_inspect._measure", "_inspection.measure.cost", "Cost"),
    ("_modes._fused", "_core.eval_mode.repairs", "close_fused_kernel open_fused_kernel"),
    ("_grad_map", "_core.grad_map", "restore_grad_map"),
    ("_groups", "_training.optim.groups", "param_groups"),
    ("_modes._hooks", "_integrations.transformers.eval_mode", "keep_cache_off keep_checkpointing"),
    (
        "_modes._hooks",
        "_core.eval_mode.repairs",
        "keep_attention_finite let_cudnn_run_backward put_back",
    ),
    (
        "_modes._repairs",
        "_integrations.transformers.eval_mode",
        "keep_checkpointing prepare_for_backward",
    ),
    ("_modes._patches", "_torch.hooks", "without_hooks"),
    ("_modes._patches", "_integrations.peft", "under_the_freeze"),
    ("_modes._patches", "_pickles", "Method"),
    ("_schedule", "_schedules.stages", "FreezeSchedule"),
    ("_select._select", "_selectors", "select"),
    ("_stats", "_core.verbs", "freeze_stats unfreeze_stats"),
    ("_summary", "_inspection.summary", "Summary _Row summary"),
    ("_trainers", "_schedules.driver", "Driver"),
    ("_verify", "_inspection.verify", "verify"),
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
