"""An index in a string: "layers[-1]", "layers[2:8:2]" or "layers[0,3]".

After a module it counts the children, and after a parameter the rows.

A path is given by its position in `Paths.names`.
"""

import itertools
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
#: An index follows a name or another bracket, and nothing but an index follows it in its component.
INDEX_IN_PATH = re.compile(rf"(?<=[^*?.])\[({INDEX})](?=[.\[]|\Z)")
INDEX_AFTER_WILDCARD = re.compile(rf"[*?]\[({INDEX})]")
_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)


def read_index(text: str) -> Index:
    """Parse text that matches `INDEX`."""
    if re.search("-0+(?![0-9])", text):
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


def positions(index: Index, length: int) -> range | list[int]:
    """The positions that the index picks of `length` items, without those that are out of range."""
    if isinstance(index, slice):
        return range(length)[index]
    return [position for position in index if -length <= position < length]


def index_in_range(index: Index, length: int) -> bool:
    """Whether a slice picks something, or all the numbers of a list are in range."""
    picked = positions(index, length)
    if isinstance(index, slice):
        return len(picked) > 0
    return len(picked) == len(index)


def pick_children(paths: Paths, parents: list[int], index: Index) -> list[int]:
    """The children at these positions. Empty if the index is in range for no parent."""
    # `items` lists a parent's children, with None where a child is registered as None.
    families = [indexable_children(paths, parent) for parent in parents]
    if not any(index_in_range(index, len(family)) for family in families):
        return []
    picked = []
    for family in families:
        picked += [family[position] for position in positions(index, len(family))]
    return [child for child in picked if child is not None]


def suggest_rows(paths: Paths, parents: Iterable[int], head: str, brackets: str) -> str:
    """A hint if an index follows a module whose weights are all its own, as fused experts' are.

    The user wrote `head`, which matched `parents`, and then `brackets`. Returns '' for no hint.
    """
    for parent in parents:
        if issubclass(class_of(paths, parent), (Tensor, *_CONTAINERS)):
            continue  # an index on these means what the user expects
        own = _tensors_if_all_own(paths, parent)
        if own:
            # After an earlier index, `head` is only the rest of a path, so use the full name.
            prefix = paths.names[parent] if head[:1] in ("", ".") else head
            rows = ", ".join(f"{prefix}.{paths.own_name(i)}{brackets}" for i in own)
            return (
                f"An index counts a module's children, and {paths.names[parent]!r} has its weights "
                f"in parameters of its own. For their rows, write {rows!r}."
            )
    return ""


def _tensors_if_all_own(paths: Paths, module: int) -> list[int]:
    """The module's own tensors, or nothing if a submodule has any."""
    below = range(module + 1, paths.ends[module])
    tensors = (i for i in below if is_tensor(paths, i))
    own = list(itertools.takewhile(lambda i: paths.parents[i] == module, tensors))
    in_submodules = below[len(own) :]  # a module's own tensors come first in model order
    if not own or any(is_tensor(paths, i) for i in in_submodules):
        return []
    return own
