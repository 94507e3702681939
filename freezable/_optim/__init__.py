"""Optimizers: their parameter groups."""

from ._groups import param_groups
from ._layer_decay import layer_decay

__all__ = ["layer_decay", "param_groups"]
