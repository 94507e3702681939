"""`layer_decay`: learning rates that fall from the last layer to the first."""

import bisect
import math
from collections.abc import Mapping
from typing import Any, Literal

from torch import nn

from ..._errors import FreezableError, check_type
from ..._selectors import Selector, find_layers
from ..._torch.paths import Paths
from ..._torch.questions import Question
from ..._torch.tree import Tree
from .groups import Fallback, number


@Question
def out_of_order(module: nn.Module) -> Mapping[str, Literal["first", "last"]]:
    """By name, the children that run before or after its layers but are registered otherwise."""
    return {}


def layer_decay(
    module: nn.Module, layers: Selector, *, lr: float, decay: float
) -> list[tuple[Selector, dict[str, Any]]]:
    """Return rules for `param_groups` that give each layer `decay` times the rate of the next.

    >>> rules = freezable.layer_decay(model, "encoder", lr=1.0, decay=0.5)
    >>> [(g["param_names"][0], g["lr"]) for g in freezable.param_groups(model, rules)]
    [('encoder.0.weight', 0.25), ('encoder.1.weight', 0.5), ('head.weight', 1.0)]

    Of n layers, layer i gets `lr * decay ** (n - i)`. Parameters that come after them in the model
    get `lr`, those before them `lr * decay ** (n + 1)`, and those between two go with the later.
    That is the order of registration, corrected for the models of transformers that run in another.

    Args:
        module: Any module. The rules also serve for a model that contains it.
        layers: One module, whose children are the layers, or several, which are the layers
            themselves. A `ModuleList` among them stands for its children. Those with no parameters
            do not count.
        lr: The rate of what follows the last layer.
        decay: The factor from one layer to the one before it.
    """
    lr, decay = _checked("lr", lr), _checked("decay", decay)
    paths = Paths.of_tree(Tree(module))
    found = find_layers(paths, layers, "layer_decay()")
    # Level 0 ends where the first layer begins, and each further one where its layer ends.
    ends = [found[0], *(paths.ends[i] for i in found)]
    levels: dict[int, list[nn.Parameter]] = {}
    positions = _running_order(paths, found)
    for param in paths.tensors().values():
        position = positions[paths.by_object[param][0]]
        levels.setdefault(bisect.bisect(ends, position), []).append(param)
    top = len(ends)
    options = {
        level: (dict if 0 < level < top else Fallback)(lr=lr * decay ** (top - level))
        for level in levels
    }
    return [(params, options[level]) for level, params in levels.items()]


def _running_order(paths: Paths, layers: list[int]) -> list[int]:
    """For each path, the index at which it would stand if the model registered it as it runs."""
    around_layers: set[int] = set()
    for i in layers:
        while i > 0 and paths.parents[i] not in around_layers:
            i = paths.parents[i]
            around_layers.add(i)
    with_layers = around_layers.union(layers)

    positions = list(range(len(paths.names)))
    for parent in around_layers:
        places = out_of_order(paths.objects[parent])
        for child in paths.children(parent):
            place = places.get(paths.names[child].rpartition(".")[2])
            if place and child not in with_layers:
                for i in range(child, paths.ends[child]):
                    positions[i] = parent if place == "first" else paths.ends[parent]
    return positions


def _checked(name: str, value: float | str) -> float:
    check_type(name, value, float, int, str)
    value = number(name, value) if isinstance(value, str) else value
    if not 0 <= value < math.inf:
        raise FreezableError(f"`{name}` must be finite and not negative, but it is {value}.")
    return value
