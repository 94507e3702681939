"""`layer_decay`: learning rates that fall from the last layer to the first.

Each parameter gets a *level*: 0 before the first layer, 1 to n for the n layers, and n + 1 after
the last. Each level has `decay` times the rate of the next.

`Paths` lists the model's modules and parameters depth first. A *position* is an index in that list,
and `paths.subtree_ends[i]` is the first position after `i` and all that lies under it.
"""

import bisect
import math
from collections.abc import Mapping
from typing import Any, Literal

from torch import nn

from ..._errors import FreezableError, check_type
from ..._selectors import Selector, find_layers
from ..._torch.extension_points import extension_point
from ..._torch.paths import ROOT, Paths
from ..._torch.tree import Tree
from .groups import OverridableOptions
from .options import parse_number


@extension_point
def children_out_of_running_order(module: nn.Module) -> Mapping[str, Literal["first", "last"]]:
    """The children that a module registers in a different order from the one in which they run.

    The result maps each such child's name to "first" if it runs before the module's layers, or to
    "last" if it runs after them. For example, OPT registers its final norm before its layers, so
    the integration of transformers maps that norm to "last".
    """
    return {}


def layer_decay(
    module: nn.Module, layers: Selector, *, lr: float, decay: float
) -> list[tuple[Selector, dict[str, Any]]]:
    """Return rules for `param_groups` that give earlier layers lower learning rates.

    >>> rules = freezable.layer_decay(model, "encoder", lr=1.0, decay=0.5)
    >>> [(g["param_names"][0], g["lr"]) for g in freezable.param_groups(model, rules)]
    [('encoder.0.weight', 0.25), ('encoder.1.weight', 0.5), ('head.weight', 1.0)]

    Of n layers, counted from 0, layer i gets `lr * decay ** (n - i)`. Parameters that come after
    the layers get `lr`, and those before them get `lr * decay ** (n + 1)`. Those between two layers
    go with the later one. The order is that in which the model registers its modules. For models of
    transformers that are known to run their modules in another order, the running order counts.

    Args:
        module: Any module. The rules also serve for a model that contains it.
        layers: One module, whose children are the layers, or several, which are the layers
            themselves. A `ModuleList` among them stands for its children. A module with no
            parameters does not count as a layer.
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
    layer_positions = find_layers(paths, layers, "layer_decay()")
    top_level = len(layer_positions) + 1
    rules: list[tuple[Selector, dict[str, Any]]] = []
    for level, params in _params_by_level(paths, layer_positions).items():
        rate = lr * decay ** (top_level - level)
        is_layer = 0 < level < top_level
        if is_layer:
            rules.append((params, {"lr": rate}))
        else:
            # An earlier rule of the user's may give the whole head a rate, so that this rule has no
            # effect. `param_groups` refuses such a rule unless its dict is an `OverridableOptions`.
            rules.append((params, OverridableOptions(lr=rate)))
    return rules


def _params_by_level(paths: Paths, layer_positions: list[int]) -> dict[int, list[nn.Parameter]]:
    """The parameters of each level that has some."""
    # Level 0 ends where the first layer begins, and each further level ends where its layer ends. A
    # parameter's level is the number of those ends that lie at or before its position.
    level_ends = [layer_positions[0]] + [paths.subtree_ends[layer] for layer in layer_positions]
    running_positions = _positions_in_running_order(paths, layer_positions)
    params_by_level: dict[int, list[nn.Parameter]] = {}
    for param in paths.tensors().values():
        first_position = paths.positions_of[param][0]  # a tied parameter has several
        level = bisect.bisect(level_ends, running_positions[first_position])
        params_by_level.setdefault(level, []).append(param)
    return params_by_level


def _positions_in_running_order(paths: Paths, layer_positions: list[int]) -> list[int]:
    """For each path, the position that it would have if modules were registered in running order.

    A child that runs out of order moves, with all below it, to the start or the end of its parent.
    The layers and their ancestors never move, since the layers' positions define the levels.
    Several paths may end up with one position. That does no harm, as a position only has to tell
    which layers come before the path.
    """
    ancestors_of_layers = _ancestors(paths, layer_positions)
    immovable = ancestors_of_layers.union(layer_positions)
    running_positions = list(range(len(paths.names)))
    # Any other module lies wholly within one level, so the order of its children does not matter.
    for parent in ancestors_of_layers:
        first_or_last_by_name = children_out_of_running_order(paths.objects[parent])
        before_all_children, after_all_children = parent, paths.subtree_ends[parent]
        for child in paths.children(parent):
            own_name = paths.names[child].rpartition(".")[2]
            first_or_last = first_or_last_by_name.get(own_name)
            if first_or_last is None or child in immovable:
                continue
            new_position = before_all_children if first_or_last == "first" else after_all_children
            for i in paths.subtree(child):
                running_positions[i] = new_position
    return running_positions


def _ancestors(paths: Paths, positions: list[int]) -> set[int]:
    """The positions of all paths above these."""
    ancestors: set[int] = set()
    for i in positions:
        while i != ROOT and paths.parents[i] not in ancestors:
            i = paths.parents[i]
            ancestors.add(i)
    return ancestors


def _checked_factor(name: str, value: float | str) -> float:
    """The argument called `name` as a number, which has to be finite and not negative."""
    check_type(name, value, float, int, str)
    if isinstance(value, str):
        value = parse_number(name, value)
    if not 0 <= value < math.inf:
        raise FreezableError(f"`{name}` must be finite and not negative, but it is {value}.")
    return value
