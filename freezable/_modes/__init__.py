"""Holding frozen modules in eval mode."""

from ._guard import gate, holds_of, refresh
from ._hold import Holds, hold_of, is_held, overrides
from ._known import future_ties, known, statistics_of, without_spared
from ._patches import fit_hooks, protect_flags
from ._rules import Claim, Claims, find_held_by_blocks
from ._switch import change_mode
from ._update import update_after_block, update_after_call

__all__ = [
    "Claim",
    "Claims",
    "Holds",
    "change_mode",
    "find_held_by_blocks",
    "fit_hooks",
    "future_ties",
    "gate",
    "hold_of",
    "holds_of",
    "is_held",
    "known",
    "overrides",
    "protect_flags",
    "refresh",
    "statistics_of",
    "update_after_block",
    "update_after_call",
    "without_spared",
]
