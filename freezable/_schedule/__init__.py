"""Stages, and what the callbacks for other libraries' trainers share."""

from ._driver import Driver, make_schedule, needs_extra, options_given
from ._restore import restore
from ._sharded import load_all_optimizer_state
from ._stages import FreezeSchedule, Stages
from ._upcasting import begin_upcast, expect_upcast, generate_under_autocast

__all__ = [
    "Driver",
    "FreezeSchedule",
    "Stages",
    "begin_upcast",
    "expect_upcast",
    "generate_under_autocast",
    "load_all_optimizer_state",
    "make_schedule",
    "needs_extra",
    "options_given",
    "restore",
]
