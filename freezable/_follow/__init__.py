"""What other parts of torch need when flags change."""

from ._ddp import average_like, watch_wrappers
from ._partitions import check_whole

__all__ = ["average_like", "check_whole", "watch_wrappers"]
