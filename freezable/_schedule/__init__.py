"""Stages, and what the callbacks for other libraries' trainers share."""

from ._driver import Driver, make_schedule, needs_extra, options_given
from ._stages import FreezeSchedule, Stages

__all__ = ["Driver", "FreezeSchedule", "Stages", "make_schedule", "needs_extra", "options_given"]
