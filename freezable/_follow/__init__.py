"""What other parts of torch need when flags change."""

from ._ddp import average_like, watch_wrappers

__all__ = ["average_like", "watch_wrappers"]
