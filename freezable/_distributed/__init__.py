"""Keeping DDP and FSDP2 in step with the flags, and warning of the engines that cannot be."""

from ._ddp import average_like, give_up_buckets, note_new_dtypes
from ._sharded import check_whole

__all__ = ["average_like", "check_whole", "give_up_buckets", "note_new_dtypes"]
