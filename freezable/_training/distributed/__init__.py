"""Keeping DDP and FSDP2 in step with the flags, and warning of the engines that cannot be."""
