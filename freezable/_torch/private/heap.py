"""A search of all live objects. It takes tens of milliseconds, so it is a last resort."""

import gc
from typing import Any


def instances_of(cls: type) -> list[Any]:
    # `isinstance` would read `__class__`, which some proxies answer with a warning or an error.
    return [candidate for candidate in gc.get_objects() if cls in type(candidate).__mro__]
