"""All that we know of particular classes."""

from collections.abc import Callable

from torch import nn

from .._tree import Tree


def without_spared(
    tree: Tree, held: set[nn.Module], was_held: Callable[[nn.Module], bool]
) -> set[nn.Module]:
    """Leave out each `TransformerEncoderLayer` whose encoder is not held.

    The layer's own flag does nothing but open torch's inference fast path, which passes nested
    tensors on to layers that cannot train with them. Its children stay held.
    """
    spared = set()
    for module in held:
        if isinstance(module, nn.TransformerEncoderLayer):
            host = tree.parent(module)
            if type(host) is nn.ModuleList:
                host = tree.parent(host)
            if not (was_held(module) if host is None else host in held):
                spared.add(module)
    return {module for module in held if module not in spared} if spared else held
