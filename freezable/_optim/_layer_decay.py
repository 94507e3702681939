"""`layer_decay`: learning rates that fall from the last layer to the first."""

import bisect
import math
import re
from typing import Any

from torch import nn

from .._errors import FreezableError, check_type
from .._model._paths import Paths
from .._model._tree import Tree
from .._select import Selector, find_layers
from ._groups import Fallback, number

#: How the last norm of a stack is named. A plain `norm` may as well belong to the embeddings.
_FINAL = re.compile(r"final|last|(^|_)(f|post|out|output)(_|$)")


def layer_decay(
    module: nn.Module, layers: Selector, *, lr: float, decay: float
) -> list[tuple[Selector, dict[str, Any]]]:
    """Return rules for `param_groups` that give each layer `decay` times the rate of the next.

    >>> rules = freezable.layer_decay(model, "encoder", lr=1.0, decay=0.5)
    >>> [(g["param_names"][0], g["lr"]) for g in freezable.param_groups(model, rules)]
    [('encoder.0.weight', 0.25), ('encoder.1.weight', 0.5), ('head.weight', 1.0)]

    Of n layers, layer i gets `lr * decay ** (n - i)`. Parameters that come after them in the model
    get `lr`, those before them `lr * decay ** (n + 1)`, and those between two go with the later.
    If that misplaces a final norm or embeddings, `param_groups` warns and gives the rule to add.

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
    norms = [i for i in _beside(paths, found[0]) if i < ends[0] and _is_final_norm(paths, i)]
    embeddings = [i for i in _beside(paths, found[-1]) if i >= ends[-1] and _embeds(paths, i)]
    for level, misplaced in ((0, norms), (top, embeddings)):
        wrong, right = options.get(level), lr * decay**level
        if misplaced and isinstance(wrong, Fallback) and wrong["lr"] != right:
            wrong.misplaced, wrong.right_lr = [paths.objects[i] for i in misplaced], right
    return [(params, options[level]) for level, params in levels.items()]


def _beside(paths: Paths, layer: int) -> list[int]:
    """The children of the module that runs a layer. Other parts may belong to another tower."""
    parent = paths.parents[layer]
    while parent and isinstance(paths.objects[parent], nn.ModuleList | nn.Sequential):
        parent = paths.parents[parent]
    return list(paths.children(parent))


def _is_final_norm(paths: Paths, i: int) -> bool:
    name = paths.names[i].rpartition(".")[2].lower()
    return "Norm" in type(paths.objects[i]).__name__ and bool(_FINAL.search(name))


def _embeds(paths: Paths, i: int) -> bool:
    """Whether this is a table of embeddings, or is named like one and contains one."""
    is_named = "embed" in paths.names[i].rpartition(".")[2]
    inside = paths.objects[i : paths.ends[i] if is_named else i + 1]
    return any(isinstance(part, nn.Embedding) for part in inside)


def _checked(name: str, value: float | str) -> float:
    check_type(name, value, float, int, str)
    value = number(name, value) if isinstance(value, str) else value
    if not 0 <= value < math.inf:
        raise FreezableError(f"`{name}` must be finite and not negative, but it is {value}.")
    return value
