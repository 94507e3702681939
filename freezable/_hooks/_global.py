"""torch's hooks that see every module or optimizer in the process.

Importing this package registers none. A feature registers its hook when it is first used, and the
hook has to return at once for an object that the feature is not used on.
"""

import functools
import re
import warnings
from collections.abc import Callable
from typing import Any, Literal, TypeAlias

from torch.nn.modules.module import (
    register_module_forward_hook,
    register_module_forward_pre_hook,
    register_module_module_registration_hook,
    register_module_parameter_registration_hook,
)
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from ._handle import Handle, on_remove

Event: TypeAlias = Literal[
    "submodule", "parameter", "forward", "after forward", "before step", "after step"
]

_REGISTER: dict[Event, Callable[[Any], Any]] = {
    "submodule": register_module_module_registration_hook,
    "parameter": register_module_parameter_registration_hook,
    "forward": register_module_forward_pre_hook,
    "after forward": register_module_forward_hook,
    "before step": register_optimizer_step_pre_hook,
    "after step": register_optimizer_step_post_hook,
}
_COMPILERS_COMPLAINT = re.compile(r"Using `torch.compile\(module\)` when there are global")


@functools.cache
def keep_global_hook(event: Event, hook: Callable[..., Any]) -> None:
    """Register a hook for the life of the process. A second call does nothing."""
    _REGISTER[event](hook)


def add_global_hook(event: Event, handle: Handle, hook: Callable[..., Any]) -> None:
    """Register a hook until `handle.remove()`."""
    on_remove(handle, _REGISTER[event](hook).remove)
    if event in ("forward", "after forward"):
        # `warnings.catch_warnings` would also drop the filters that the user adds meanwhile.
        filters: Any = warnings.filters
        entry = ("ignore", _COMPILERS_COMPLAINT, Warning, None, 0)
        filters.insert(0, entry)
        on_remove(handle, lambda: entry in filters and filters.remove(entry))
