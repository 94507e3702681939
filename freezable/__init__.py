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

import importlib
from typing import TYPE_CHECKING

from . import _integrations, _pickles  # noqa: F401, as the first fills the tables
from ._checkpoints.changes import changed_state_dict, fingerprint
from ._checkpoints.freeze_state import freeze_state, load_freeze_state
from ._checkpoints.load import LoadReport, load_weights
from ._core.blocks.block import FrozenBlock, as_frozen
from ._core.counts import grad_map, num_frozen, num_trainable
from ._core.freeze import freeze
from ._core.freeze_stats import freeze_stats, unfreeze_stats
from ._core.train_only import train_only
from ._core.unfreeze import unfreeze
from ._errors import FreezableError, FreezableWarning, VerificationError
from ._memory.precision.upcast import upcast_trainable
from ._module import FreezableMeta, FreezableModule
from ._schedules.rotation import Rotation
from ._schedules.stages import FreezeSchedule
from ._selectors import Selector, optional, select
from ._torch.hooks import Handle
from ._training.entries.index import entries
from ._training.flat.flatten import flatten_params
from ._training.flat.parameter import FlatParameter
from ._training.optim.groups import param_groups
from ._training.optim.layer_decay import layer_decay

if TYPE_CHECKING:
    from ._inspection.measure.measure import Cost, measure
    from ._inspection.summary.survey import Summary, summary
    from ._inspection.verify.step import verify
    from ._memory.activations.trim import trim_activations
    from ._memory.cache.cache import OutputCache, cache_outputs
    from ._memory.storage.calls import FrozenStorage, compress_frozen, offload_frozen

#: Nothing else needs these features, so each is imported when one of its names is first used.
_ON_DEMAND = {
    "._inspection.measure.measure": ("Cost", "measure"),
    "._inspection.summary.survey": ("Summary", "summary"),
    "._inspection.verify.step": ("verify",),
    "._memory.activations.trim": ("trim_activations",),
    "._memory.cache.cache": ("OutputCache", "cache_outputs"),
    "._memory.storage.calls": ("FrozenStorage", "compress_frozen", "offload_frozen"),
}

__version__ = "0.5.0"

__all__ = [
    "Cost",
    "FlatParameter",
    "FreezableError",
    "FreezableMeta",
    "FreezableModule",
    "FreezableWarning",
    "FreezeSchedule",
    "FrozenBlock",
    "FrozenStorage",
    "Handle",
    "LoadReport",
    "OutputCache",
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

_pickles.name_as_public(value for name, value in globals().items() if name in __all__)

if not TYPE_CHECKING:  # with these, type checkers would accept any misspelt name

    def __getattr__(name):
        """Import the feature that has this public name, and keep all its names here."""
        for path, names in _ON_DEMAND.items():
            if name in names:
                module = importlib.import_module(path, __name__)
                public = {one: getattr(module, one) for one in names}
                # Have pickles say `freezable.<name>`, so that they still load if the file moves.
                _pickles.name_as_public(public.values())
                globals().update(public)  # later lookups then bypass this function
                return public[name]
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__():
        return sorted({*globals(), *__all__})
