"""Lasting freezes: those that stay until a later call undoes them."""

from ._edit import Edit
from ._verbs import freeze, train_only, unfreeze

__all__ = ["Edit", "freeze", "train_only", "unfreeze"]
