"""`layer_decay`: learning rates that fall from the last layer to the first."""

import bisect
import math
from typing import Any

from torch import nn

from .._errors import FreezableError, check_type
from .._model._paths import Paths
from .._model._tree import Tree
from .._select import Selector, find_layers
from ._groups import Fallback, number


def layer_decay(
    module: nn.Module, layers: Selector, *, lr: float, decay: float
) -> list[tuple[Selector, dict[str, Any]]]:
    """Return rules for `param_groups` that give each layer `decay` times the rate of the next.

    >>> rules = freezable.layer_decay(model, "encoder", lr=1.0, decay=0.5)
    >>> [(g["param_names"][0], g["lr"]) for g in freezable.param_groups(model, rules)]
    [('encoder.0.weight', 0.25), ('encoder.1.weight', 0.5), ('head.weight', 1.0)]

    Of n layers, layer i gets `lr * decay ** (n - i)`. Parameters that come after them in the model
    get `lr`, those before them `lr * decay ** (n + 1)`, and those between two go with the later.
    Some models, such as OPT, register their last norm first. Give that a rule of its own.

    Args:
        module: Any module. The rules also serve for a model that contains it.
        layers: One module, whose children are the layers, or several, which are the layers
            themselves. Those with no parameters do not count.
        lr: The rate of what follows the last layer.
        decay: The factor from one layer to the one before it.
    """
    lr, decay = _checked("lr", lr), _checked("decay", decay)
    paths = Paths.of_tree(Tree(module))
    found = find_layers(paths, layers, "layer_decay()")
    # Level 0 ends where the first layer begins, and each further one where its layer ends.
    ends = [found[0], *(paths.ends[i] for i in found)]
    levels: dict[int, list[nn.Parameter]] = {}
    for param in paths.tensors().values():
        levels.setdefault(bisect.bisect(ends, paths.by_object[param][0]), []).append(param)
    top = len(ends)
    options = {
        level: (dict if 0 < level < top else Fallback)(lr=lr * decay ** (top - level))
        for level in levels
    }
    return [(params, options[level]) for level, params in levels.items()]


def _checked(name: str, value: float | str) -> float:
    check_type(name, value, float, int, str)
    value = number(name, value) if isinstance(value, str) else value
    if not 0 <= value < math.inf:
        raise FreezableError(f"`{name}` must be finite and not negative, but it is {value}.")
    return value
