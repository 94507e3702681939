"""The verbs: lasting freezes, blocks, and frozen statistics."""

from ._block import FrozenBlock, as_frozen
from ._edit import Edit, cuts_entries, parse_eval
from ._verbs import freeze, freeze_stats, train_only, unfreeze, unfreeze_stats

__all__ = [
    "Edit",
    "FrozenBlock",
    "as_frozen",
    "cuts_entries",
    "freeze",
    "freeze_stats",
    "parse_eval",
    "train_only",
    "unfreeze",
    "unfreeze_stats",
]
