"""Holding frozen modules in eval mode."""

from ._guard import gate, holds_of, refresh
from ._hold import Holds, hold_of, is_held, overrides
from ._known import future_ties, statistics_of, when_spared, without_spared
from ._patches import fit_scripting, hook_while_traced, protect_flags
from ._rules import Claim, Claims, find_held_by_blocks
from ._switch import change_mode
from ._update import update_after_block, update_after_call

__all__ = [
    "Claim",
    "Claims",
    "Holds",
    "change_mode",
    "find_held_by_blocks",
    "fit_scripting",
    "future_ties",
    "gate",
    "hold_of",
    "holds_of",
    "hook_while_traced",
    "is_held",
    "overrides",
    "protect_flags",
    "refresh",
    "statistics_of",
    "update_after_block",
    "update_after_call",
    "when_spared",
    "without_spared",
]
