"""Saving and loading: weights, changes to weights, and freeze states."""

from ._changes import changed_state_dict, fingerprint
from ._freeze_state import freeze_state, load_freeze_state
from ._load import LoadReport, load_weights
from ._omit import check_omit

__all__ = [
    "LoadReport",
    "changed_state_dict",
    "check_omit",
    "fingerprint",
    "freeze_state",
    "load_freeze_state",
    "load_weights",
]
