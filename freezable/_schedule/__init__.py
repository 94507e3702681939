"""Stages, and what the callbacks for other libraries' trainers share."""

from ._driver import Driver, needs_extra
from ._stages import FreezeSchedule, Stages

__all__ = ["Driver", "FreezeSchedule", "Stages", "needs_extra"]
