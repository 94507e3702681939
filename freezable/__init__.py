"""Freeze PyTorch parameters: frozen means frozen, and every freeze can be undone exactly.

The examples in this package's docstrings use `torch`, `nn`, `freezable` and this model::

    class Model(freezable.FreezableModule):
        def __init__(self):
            super().__init__()
            self.encoder = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout())
            self.head = nn.Linear(8, 2)

        def forward(self, x):
            return self.head(self.encoder(x))

    model = Model()
"""

from . import _integrations  # noqa: F401, as it fills the tables
from ._activations._trim import trim_activations
from ._cache import cache_outputs
from ._entries import entries
from ._errors import FreezableError, FreezableWarning, VerificationError
from ._flat import FlatParameter, flatten_params
from ._freeze import as_frozen, freeze, freeze_stats, train_only, unfreeze, unfreeze_stats
from ._inspect import Cost, Summary, grad_map, measure, num_frozen, num_trainable, summary, verify
from ._module import FreezableMeta, FreezableModule
from ._optim import layer_decay, param_groups
from ._pickles import restore_old_paths
from ._precision import upcast_trainable
from ._schedule import FreezeSchedule, Rotation
from ._select import Selector, optional, select
from ._weights import (
    LoadReport,
    changed_state_dict,
    fingerprint,
    freeze_state,
    load_freeze_state,
    load_weights,
)

restore_old_paths()
del restore_old_paths

__version__ = "0.3.0"

__all__ = [
    "Cost",
    "FlatParameter",
    "FreezableError",
    "FreezableMeta",
    "FreezableModule",
    "FreezableWarning",
    "FreezeSchedule",
    "LoadReport",
    "Rotation",
    "Selector",
    "Summary",
    "VerificationError",
    "as_frozen",
    "cache_outputs",
    "changed_state_dict",
    "entries",
    "fingerprint",
    "flatten_params",
    "freeze",
    "freeze_state",
    "freeze_stats",
    "grad_map",
    "layer_decay",
    "load_freeze_state",
    "load_weights",
    "measure",
    "num_frozen",
    "num_trainable",
    "optional",
    "param_groups",
    "select",
    "summary",
    "train_only",
    "trim_activations",
    "unfreeze",
    "unfreeze_stats",
    "upcast_trainable",
    "verify",
]
