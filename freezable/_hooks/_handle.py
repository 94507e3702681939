"""The handle that switches a feature off again."""

import functools
import itertools
from collections.abc import Callable

from typing_extensions import Self

#: torch numbers its own hooks upwards from 0, so negative keys are ours. Those from here down
#: belong to handles, and the ones above are the constants in `_forward` and `_gradients`.
FIRST_HANDLE_KEY = -100
_keys = itertools.count(FIRST_HANDLE_KEY, -1)


class Handle:
    """Call `remove()`, or leave its `with` block, to undo the call that returned it."""

    def __init__(self) -> None:
        #: The key of this handle's hooks, in any dict of hooks.
        self._key = next(_keys)
        self._removals: list[Callable[[], object]] = []

    def remove(self) -> None:
        """Undo the call. A second `remove()` does nothing."""
        while self._removals:
            self._removals.pop()()

    def __reduce__(self) -> tuple[object, ...]:
        """A model may keep its handle. Copies lack the feature, so their handle does nothing."""
        return Handle, ()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()


def on_remove(handle: Handle, function: Callable[..., object], *args: object) -> None:
    """Have `handle.remove()` call a function. The latest one is called first."""
    handle._removals.append(functools.partial(function, *args))


def key_of(handle: Handle) -> int:
    return handle._key


def is_ours(key: int) -> bool:
    """Whether the hook under this key, in any dict of hooks, is one of this package's."""
    return key < 0
