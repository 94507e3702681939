"""What other parts of torch need when flags change."""

from ._changed import flags_changed
from ._ddp import average_like, watch_wrappers
from ._partitions import check_whole, settled_flags, warn_of_late_change
from ._recompute import Checkpoints

__all__ = [
    "Checkpoints",
    "average_like",
    "check_whole",
    "flags_changed",
    "settled_flags",
    "warn_of_late_change",
    "watch_wrappers",
]
