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
from ._cache._cache import cache_outputs
from ._entries._index import entries
from ._errors import FreezableError, FreezableWarning, VerificationError
from ._flat._flatten import flatten_params
from ._flat._parameter import FlatParameter
from ._freeze._block import as_frozen
from ._freeze._verbs import freeze, freeze_stats, train_only, unfreeze, unfreeze_stats
from ._inspect._count import grad_map, num_frozen, num_trainable
from ._inspect._measure import Cost, measure
from ._inspect._summary import Summary, summary
from ._inspect._verify import verify
from ._module import FreezableMeta, FreezableModule
from ._optim._groups import param_groups
from ._optim._layer_decay import layer_decay
from ._pickles import restore_old_paths
from ._precision._upcast import upcast_trainable
from ._schedule._rotation import Rotation
from ._schedule._stages import FreezeSchedule
from ._select import Selector, optional, select
from ._storage._calls import FrozenStorage, compress_frozen, offload_frozen
from ._weights._changes import changed_state_dict, fingerprint
from ._weights._freeze_state import freeze_state, load_freeze_state
from ._weights._load import LoadReport, load_weights

restore_old_paths()
del restore_old_paths

__version__ = "0.4.0"

__all__ = [
    "Cost",
    "FlatParameter",
    "FreezableError",
    "FreezableMeta",
    "FreezableModule",
    "FreezableWarning",
    "FreezeSchedule",
    "FrozenStorage",
    "LoadReport",
    "Rotation",
    "Selector",
    "Summary",
    "VerificationError",
    "as_frozen",
    "cache_outputs",
    "changed_state_dict",
    "compress_frozen",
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
    "offload_frozen",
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
