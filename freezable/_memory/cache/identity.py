"""What the cached modules have: tensors, plain attributes and hooks.

A stored output is stale once a weight is loaded or an attribute such as `eps` is set. `State`
collects all such values, so that they can be part of each key.
"""

from typing import Any

from torch import Tensor, nn

from ..._torch.extension_points import extension_point
from ..._torch.hooks import is_ours
from ..._torch.private.modules import BOOKKEEPING, global_forward_hooks, post_hooks, pre_hooks
from ..._torch.tree import own_buffers, own_parameters
from .batches import COMMON, PLAIN, hash_tensors
from .reasons import HOOKED, Obstacle

#: The attributes that say nothing about what a module computes.
IGNORED_ATTRIBUTES = {*BOOKKEEPING, "_buffers"}


@extension_point
def may_skip(hook: Any) -> bool:
    """Whether a forward hook has no effect but on the output, so that a hit need not run it."""
    function = getattr(hook, "func", hook)  # it may be a `partial`
    home = getattr(function, "__module__", None) or ""
    return home.startswith(("freezable.", "torch.nn.utils."))


@extension_point
def stand_in_for(tensor: Tensor) -> str | None:
    """The name of an approximation that a forward pass reads in place of the tensor's values."""
    return None


def check_hooks(modules: list[nn.Module]) -> None:
    """Raise if one of these modules has a forward hook that may have a side effect.

    A hit would leave that hook out, and a check would show it samples that the user never passed.
    """
    if not all(map(may_skip, global_forward_hooks())):
        raise Obstacle(HOOKED.format("all modules"))
    for module in modules:
        for key, hook in [*pre_hooks(module).items(), *post_hooks(module).items()]:
            if not (is_ours(key) or may_skip(hook)):
                raise Obstacle(HOOKED.format(f"a {type(module).__name__}"))


class State:
    """The tensors and plain attributes of some modules.

    Other attributes are left out. They affect a key only through the operations of a traced run.
    """

    def __init__(self, modules: list[nn.Module]) -> None:
        self.tensors: list[Tensor] = []
        # Each becomes text at once. Thousands of small lists would set off the garbage collector.
        attributes = []
        for module in modules:
            named = {**vars(module), **own_parameters(module), **own_buffers(module)}
            for name, value in named.items():
                if name in IGNORED_ATTRIBUTES:
                    continue
                described = self._describe(value)
                if described:
                    attributes.append(repr((type(module).__name__, name, described)))
        #: For each attribute that counts: the module's class, the name and a description.
        self.described = f"[{', '.join(attributes)}]".encode()

    def _describe(self, value: Any) -> list[object]:
        """The plain values in a value, or an empty list. Its tensors are added to `tensors`."""
        if type(value) in COMMON:
            return [value]
        if isinstance(value, Tensor):
            self.tensors.append(value)
            return [stand_in_for(value) or "tensor"]
        if isinstance(value, dict):
            return list(map(self._describe, value.items()))
        if isinstance(value, list | tuple):
            return list(map(self._describe, value))
        return [value] if isinstance(value, PLAIN) else []

    def equals(self, other: "State") -> bool:
        """Whether nothing was assigned in between, other than an equal value."""
        replaced = [[old, new] for old, new in zip(self.tensors, other.tensors) if old is not new]
        hashes = [hash_tensors(pair) for pair in replaced]
        return self.described == other.described and all(old == new for old, new in hashes)
