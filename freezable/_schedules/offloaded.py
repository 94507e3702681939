"""Refusing a stage that unfreezes offloaded weights, which would never train.

A library that offloads a layer makes new parameters from its own copy for each forward pass. So
the parameters that an optimizer has get no gradient.
"""

from torch import nn

from .._core.record import trains_outside_as_frozen
from .._errors import FreezableError, listing
from .._torch.paths import Paths
from .._torch.tensors import offloaded_in
from .._torch.tree import Tree


def refuse_trainable_offloaded(module: nn.Module) -> None:
    """Raise if an offloaded parameter is trainable, or will be once `as_frozen` blocks end."""
    tree = Tree(module)
    offloaded = set(offloaded_in(tree.modules))
    stuck = [
        param for param in tree.params if param in offloaded and trains_outside_as_frozen(param)
    ]
    if stuck:
        names = listing(map(Paths.of_tree(tree).name_of, stuck))
        raise FreezableError(
            f"A stage trains {names}, but they are offloaded by Accelerate, which makes them anew "
            "for each forward pass, so they would never move. Keep them on a device in the "
            "device_map, or leave them out with exclude=."
        )
