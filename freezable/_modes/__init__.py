"""Holding frozen modules in eval mode."""

from ._guard import gate, holds_of, refresh
from ._hold import is_held, overrides
from ._rules import Claim, holds_everything
from ._settle import deferred, settle
from ._switch import change_mode, is_latest, switch

__all__ = [
    "Claim",
    "change_mode",
    "deferred",
    "gate",
    "holds_everything",
    "holds_of",
    "is_held",
    "is_latest",
    "overrides",
    "refresh",
    "settle",
    "switch",
]
