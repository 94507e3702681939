"""The verbs: lasting freezes, blocks, and frozen statistics."""

from ._block import FrozenBlock, as_frozen
from ._edit import Edit, cuts_entries
from ._verbs import freeze_stats, unfreeze_stats
from ._edit import parse_eval
from ._verbs import freeze, train_only, unfreeze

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
