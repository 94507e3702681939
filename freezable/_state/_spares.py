"""Where a module's state waits while it says nothing.

A module on which no feature is in use has no attribute of ours, so it copies and pickles as if this
package were not installed. Building its state anew for each `as_frozen()` block would be slow, so
the empty state is kept here.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from torch import nn

T = TypeVar("T")


class Spares(dict[int, T]):
    """By the `id` of their module. A value must not keep that module alive."""

    def reference(self, module: nn.Module) -> Callable[[], Any]:
        """A weak reference for a value to keep. It drops the value when the module is freed."""
        return weakref.ref(module, functools.partial(self.pop, id(module)))
