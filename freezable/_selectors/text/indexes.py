"""An index in a string: "layers[-1]", "layers[2:8:2]" or "layers[0,3]".

An index after a module counts its children. An index after a parameter counts its rows.

A path is given by its position in `Paths.names`.
"""

import re
from collections.abc import Iterable
from typing import TypeAlias

from torch import Tensor, nn

from ..._errors import FreezableError
from ..._torch.paths import Paths, class_of, indexable_children, is_tensor

Index: TypeAlias = slice | list[int]

_NUMBER = r" *-?[0-9]{1,18} *"
_BOUND = rf"(?:{_NUMBER}| *)"
#: What stands between the brackets: a slice, or numbers with commas.
INDEX = rf"{_BOUND}:{_BOUND}(?::{_BOUND})?|{_NUMBER}(?:,{_NUMBER})*"
#: An index follows a name or another bracket. After it comes a dot, a bracket or the end.
INDEX_IN_PATH = re.compile(rf"(?<=[^*?.])\[(?P<index>{INDEX})](?=[.\[]|\Z)")
INDEX_AFTER_WILDCARD = re.compile(rf"(?P<wildcard>[*?])\[(?P<index>{INDEX})]")
_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)


def read_index(text: str) -> Index:
    """Parse text that matches `INDEX`."""
    has_minus_zero = re.search("-0+(?![0-9])", text)
    if has_minus_zero:
        raise FreezableError(
            f"The index [{text}] counts 0 from the end, but -0 is the start, so [-0:] would pick "
            "everything. To pick nothing, leave this piece out. To start at 0, drop the minus."
        )
    if ":" not in text:
        return [int(number) for number in text.split(",")]
    bounds = [int(bound) if bound.strip() else None for bound in text.split(":")]
    index = slice(*bounds)
    if index.step == 0:
        raise FreezableError(f"The slice [{text}] has a step of zero. Leave the step out.")
    return index


def is_slice_or_negative(text: str) -> bool:
    """Whether text that matches `INDEX` is of a kind that nobody would mean as a glob's set."""
    return ":" in text or "-" in text


def _picked_positions(index: Index, length: int) -> range | list[int]:
    """The positions that the index picks of `length` items, without those that are out of range."""
    if isinstance(index, slice):
        return range(length)[index]
    return [position for position in index if -length <= position < length]


def index_in_range(index: Index, length: int) -> bool:
    """Whether a slice picks something, or all the numbers of a list are in range."""
    picked = _picked_positions(index, length)
    if isinstance(index, slice):
        return len(picked) > 0
    return len(picked) == len(index)


def pick_children(paths: Paths, parents: list[int], index: Index) -> list[int]:
    """The children that the index picks from each parent, in one list.

    A wildcard, as in "*.layers[0,3]", may match parents of different lengths. It is enough that the
    index is in range for one of them, and a parent with two children then gives only its child 0.
    If the index is in range for no parent, the list is empty.
    """
    # A family lists one parent's children. A child that is registered as None keeps its place.
    families = [indexable_children(paths, parent) for parent in parents]
    if not any(index_in_range(index, len(family)) for family in families):
        return []
    picked = []
    for family in families:
        picked += [family[position] for position in _picked_positions(index, len(family))]
    return [child for child in picked if child is not None]


def find_module_with_only_own_weights(paths: Paths, positions: Iterable[int]) -> int | None:
    """The first module among these paths that has weights itself, and no weights in its children.

    An index on such a module is a mistake, since it cannot pick any weight. For example, fused
    experts keep each expert as a row of a weight, and not as a child that "experts[0]" could pick.
    Tensors and containers are skipped, since an index on a `ParameterList`, say, does pick weights.
    """
    for i in positions:
        if issubclass(class_of(paths, i), (Tensor, *_CONTAINERS)):
            continue
        if _own_tensors_if_no_child_has_any(paths, i):
            return i
    return None


def advice_to_index_its_weights(paths: Paths, module: int, selector: str, brackets: str) -> str:
    """Advise the user to put an index on a module's own weights, and not on the module.

    `selector` picks the module. For the selector "*.experts" and the brackets "[0]", the advice
    might be to write "*.experts.weight[0]".
    """
    weights = _own_tensors_if_no_child_has_any(paths, module)
    suggestion = ", ".join(f"{selector}.{paths.own_name(i)}{brackets}" for i in weights)
    return (
        f"An index counts a module's children, and {paths.names[module]!r} has its weights "
        f"in parameters of its own. For their rows, write {suggestion!r}."
    )


def _own_tensors_if_no_child_has_any(paths: Paths, module: int) -> list[int]:
    """The module's own tensors, or nothing if a submodule has any."""
    own = []
    for i in paths.subtree(module):
        if not is_tensor(paths, i):
            continue
        if paths.parents[i] != module:
            return []
        own.append(i)
    return own
