"""Holding frozen modules in eval mode."""

from ._guard import gate, holds_of, refresh
from ._hold import is_held
from ._rules import Claim, find_held, spare_encoder_layers
from ._settle import settle
from ._switch import change_mode

__all__ = [
    "Claim",
    "change_mode",
    "find_held",
    "gate",
    "holds_of",
    "is_held",
    "refresh",
    "settle",
    "spare_encoder_layers",
]
