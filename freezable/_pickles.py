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

#: The old module, today's module, and the names that moved from one to the other.
MOVED = [
    ("_block", "_freeze._block", "FrozenBlock as_frozen"),
    ("_checkpoint._changes", "_weights", "changed_state_dict fingerprint"),
    ("_checkpoint._freeze_state", "_weights", "freeze_state load_freeze_state"),
    ("_checkpoint._load", "_weights", "LoadReport load_weights"),
    ("_count", "_inspect", "grad_map num_frozen num_trainable"),
    ("_ddp", "_distributed._ddp", "Check"),
    ("_grad_map", "_state._grad_map", "restore_grad_map"),
    ("_groups", "_optim", "param_groups"),
    ("_modes._hooks", "_modes._repairs", "keep_attention_finite keep_cache_off put_back"),
    ("_modes._hooks", "_modes._repairs", "keep_checkpointing let_cudnn_run_backward"),
    ("_modes._patches", "_hooks._forward", "without_hooks"),
    ("_modes._patches", "_pickles", "Method"),
    ("_select._select", "_select", "select"),
    ("_stats", "_freeze", "freeze_stats unfreeze_stats"),
    ("_summary", "_inspect._summary", "Summary _Row summary"),
    ("_trainers", "_schedule", "Driver"),
    ("_verify", "_inspect", "verify"),
]


def Method(function: Any, module: nn.Module, name: str) -> Override:
    """What version 0.2 stored in place of an `Override`."""
    override = Override(module, name, function, stored=True)
    override.watch_copies(module)
    return override


def restore_old_paths() -> None:
    for old, new, names in MOVED:
        source = importlib.import_module(f"{__package__}.{new}")
        vars(_module_at(f"{__package__}.{old}")).update({n: vars(source)[n] for n in names.split()})


def _module_at(path: str) -> ModuleType:
    if path not in sys.modules:
        _module_at(path.rpartition(".")[0])
        sys.modules[path] = module = ModuleType(path)
        module.__spec__ = ModuleSpec(path, None)
    return sys.modules[path]
