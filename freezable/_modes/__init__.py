"""Holding frozen modules in eval mode."""

from ._guard import gate, holds_of, refresh
from ._known import (
    DOUBTFUL_HOLD,
    LAYERS_CHECKPOINT,
    WRAPPERS_CHECKPOINT,
    future_ties,
    is_judged,
    known,
    statistics_of,
    unread_keywords,
    when_spared,
    without_spared,
)
from ._own_train import is_gated, overrides
from ._patches import hook_while_traced, protect_flags
from ._remedy import NAMED_IN_EVAL, frozen_from, how_to_spare
from ._repairs import put_back, replace_for_call
from ._rules import Claims, find_held_by_blocks
from ._switch import change_mode
from ._update import save_modes, update_after_block, update_after_call

__all__ = [
    "DOUBTFUL_HOLD",
    "LAYERS_CHECKPOINT",
    "NAMED_IN_EVAL",
    "WRAPPERS_CHECKPOINT",
    "Claims",
    "change_mode",
    "find_held_by_blocks",
    "frozen_from",
    "future_ties",
    "gate",
    "holds_of",
    "hook_while_traced",
    "how_to_spare",
    "is_gated",
    "is_judged",
    "known",
    "overrides",
    "protect_flags",
    "put_back",
    "refresh",
    "replace_for_call",
    "save_modes",
    "statistics_of",
    "unread_keywords",
    "update_after_block",
    "update_after_call",
    "when_spared",
    "without_spared",
]
