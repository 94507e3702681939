"""Searches of all live objects. They take tens of milliseconds, so each is a last resort."""

import gc
from types import FrameType
from typing import Any


def instances_of(cls: type) -> list[Any]:
    # `isinstance` would read `__class__`, which some proxies answer with a warning or an error.
    return [candidate for candidate in gc.get_objects() if cls in type(candidate).__mro__]


def frames_that_refer_to(target: object) -> list[FrameType]:
    return [referrer for referrer in gc.get_referrers(target) if type(referrer) is FrameType]
