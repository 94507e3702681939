"""Stages, and what the callbacks for other libraries' trainers share."""

from ._driver import (
    Driver,
    begin_upcast,
    expect_upcast,
    generate_under_autocast,
    make_schedule,
    needs_extra,
    options_given,
)
from ._restore import restore
from ._rotation import Rotation
from ._stages import FreezeSchedule, Stages

__all__ = [
    "Driver",
    "FreezeSchedule",
    "Rotation",
    "Stages",
    "begin_upcast",
    "expect_upcast",
    "generate_under_autocast",
    "make_schedule",
    "needs_extra",
    "options_given",
    "restore",
]
