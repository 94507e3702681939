"""Pickled DDP wrappers name their hook by this module."""

from ._follow._ddp import Check

__all__ = ["Check"]
