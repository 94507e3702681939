"""Optimizers: their parameter groups."""

from ._groups import param_groups

__all__ = ["param_groups"]
