"""`layer_decay`: learning rates that fall from the last layer to the first.

Each parameter gets a *level*: 0 before the first layer, 1 to n for the n layers, and n + 1 after
the last. Each level has `decay` times the rate of the next.

A path is given by its position in `Paths.names`.
"""

import bisect
import math
from collections.abc import Mapping
from typing import Any, Literal

from torch import nn

from ..._errors import FreezableError, check_type
from ..._selectors import Selector, find_layers
from ..._torch.extension_points import extension_point
from ..._torch.paths import Paths
from ..._torch.tree import Tree
from .groups import Fallback
from .options import parse_number


@extension_point
def out_of_order(module: nn.Module) -> Mapping[str, Literal["first", "last"]]:
    """The children of a module that run before or after its layers, but are registered otherwise.

    Each one's name maps to "first" or "last". By default there are none, and `_integrations`
    registers answers for other libraries' models.
    """
    return {}


def layer_decay(
    module: nn.Module, layers: Selector, *, lr: float, decay: float
) -> list[tuple[Selector, dict[str, Any]]]:
    """Return rules for `param_groups` that give earlier layers lower learning rates.

    >>> rules = freezable.layer_decay(model, "encoder", lr=1.0, decay=0.5)
    >>> [(g["param_names"][0], g["lr"]) for g in freezable.param_groups(model, rules)]
    [('encoder.0.weight', 0.25), ('encoder.1.weight', 0.5), ('head.weight', 1.0)]

    Of n layers, layer i gets `lr * decay ** (n - i)`. Parameters that come after the layers get
    `lr`, and those before them get `lr * decay ** (n + 1)`. Those between two layers go with the
    later one. The order is that in which the model registers its modules, corrected for the models
    of transformers that run them in another.

    Args:
        module: Any module. The rules also serve for a model that contains it.
        layers: One module, whose children are the layers, or several, which are the layers
            themselves. A `ModuleList` among them stands for its children. Those with no parameters
            do not count.
        lr: The rate of what follows the last layer.
        decay: The factor from one layer to the one before it.

    Returns:
        A list of rules, each of which is some parameters with their `lr`.

    Raises:
        FreezableError: If `lr` or `decay` is negative or not finite.
    """
    lr = _checked_factor("lr", lr)
    decay = _checked_factor("decay", decay)
    paths = Paths.of_tree(Tree(module))
    found = find_layers(paths, layers, "layer_decay()")
    # Level 0 ends where the first layer begins, and each further one where its layer ends.
    ends = [found[0], *(paths.ends[i] for i in found)]
    levels: dict[int, list[nn.Parameter]] = {}
    positions = _running_order(paths, found)
    for param in paths.tensors().values():
        # A tied parameter has several paths, and goes by the first.
        position = positions[paths.by_object[param][0]]
        levels.setdefault(bisect.bisect(ends, position), []).append(param)

    top = len(ends)
    rules: list[tuple[Selector, dict[str, Any]]] = []
    for level, params in levels.items():
        rate = lr * decay ** (top - level)
        is_layer = 0 < level < top
        # A `Fallback` is not refused if earlier rules have set the rate of all its parameters.
        rules.append((params, {"lr": rate} if is_layer else Fallback(lr=rate)))
    return rules


def _running_order(paths: Paths, layers: list[int]) -> list[int]:
    """For each path, the position that it would have if modules were registered in running order.

    `layers` are the positions of the layers.
    """
    around_layers = _ancestors(paths, layers)
    with_layers = around_layers.union(layers)

    positions = list(range(len(paths.names)))
    for parent in around_layers:
        places = out_of_order(paths.objects[parent])
        for child in paths.children(parent):
            own_name = paths.names[child].rpartition(".")[2]
            place = places.get(own_name)
            if place and child not in with_layers:
                # Move the child, with all below it, to the start or the end of its parent.
                position = parent if place == "first" else paths.ends[parent]
                for i in range(child, paths.ends[child]):
                    positions[i] = position
    return positions


def _ancestors(paths: Paths, indices: list[int]) -> set[int]:
    """The indices of all paths above these. The root has index 0."""
    ancestors: set[int] = set()
    for i in indices:
        while i > 0 and paths.parents[i] not in ancestors:
            i = paths.parents[i]
            ancestors.add(i)
    return ancestors


def _checked_factor(name: str, value: float | str) -> float:
    check_type(name, value, float, int, str)
    if isinstance(value, str):
        value = parse_number(name, value)
    if not 0 <= value < math.inf:
        raise FreezableError(f"`{name}` must be finite and not negative, but it is {value}.")
    return value
