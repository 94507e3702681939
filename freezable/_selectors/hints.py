"""The errors for a selector that is refused, each with a hint at what to write instead.

For example: "The selector 'Head' matches nothing. Did you mean 'head'?"
"""

import re
from typing import Any

from torch import Tensor, nn

from .._errors import FreezableError, closest, listing
from .._torch.paths import ROOT, Paths, class_of, has_model, indexable_children, is_tensor
from .forms import describe
from .text.indexes import (
    INDEX_AFTER_WILDCARD,
    INDEX_IN_PATH,
    advice_to_index_its_weights,
    find_module_with_only_own_weights,
    index_in_range,
    read_index,
)
from .text.resolve import resolve

#: Brackets with both a colon and a comma, such as `[:, 0]`.
_SEVERAL_DIMENSIONS = re.compile(r"\[[^]]*(:[^]]*,|,[^]]*:)")


def entries_not_allowed_error(selector: object) -> FreezableError:
    """The error for an index on a parameter, in a call that takes only whole parameters."""
    return FreezableError(
        f"The selector {describe(selector)} picks entries of a parameter, which only freeze(), "
        "unfreeze(), train_only() and FreezeSchedule take, and not in eval=. "
        "Here, select the whole parameter."
    )


def no_match_error(paths: Paths, selector: Any) -> FreezableError:
    """The error for a selector that matches nothing, with the hint that suits its form."""
    hint = _hint_for(paths, selector)
    return FreezableError(f"The selector {describe(selector)} matches nothing. {hint}")


def _hint_for(paths: Paths, selector: Any) -> str:
    if isinstance(selector, nn.Module | Tensor):
        hint = "It is not part of this model: pass the model's own object, or its path."
        if isinstance(selector, nn.Module):
            hint += " To hold several models in one block, write as_frozen([first, second])."
        return hint
    is_class_by_name = isinstance(selector, str) and selector.startswith("class:")
    if isinstance(selector, type) or is_class_by_name:
        return _hint_for_class(paths)
    if isinstance(selector, str) and not selector.startswith("re:"):
        return _hint_for_indexes(paths, selector) or _hint_for_path(paths, selector)
    # What remains is a regular expression or a function.
    names_below_root = paths.names[1:]
    return f"It is tried on whole paths, such as {listing(names_below_root, limit=4)}."


def _hint_for_class(paths: Paths) -> str:
    """A hint for a class that matches nothing, which lists the model's classes."""
    if not has_model(paths):  # the paths were made from names alone, such as a state dict's keys
        return "Names and parameters carry no classes: select from the model itself."
    classes = {class_of(paths, i) for i in range(len(paths.names))}
    names = sorted({cls.__name__ for cls in classes if issubclass(cls, nn.Module)})
    return f"The classes in this model are {listing(names, limit=20)}."


def _hint_for_indexes(paths: Paths, text: str) -> str:
    """What is wrong with the first faulty index in the text, or '' if there is none."""
    # In "layers.*[0]", say, the brackets are a glob's set of characters, and not an index.
    after_wildcard = INDEX_AFTER_WILDCARD.search(text)
    if after_wildcard:
        return (
            f"An index has to follow a name, so in {after_wildcard[0]!r} the brackets are a "
            "glob's set."
        )
    for bracket in INDEX_IN_PATH.finditer(text):
        # Find what the index applies to: the paths that match the text before the bracket.
        indexed = list(resolve(paths, text[: bracket.start()]).hits)
        hint = _hint_for_index(paths, bracket, indexed) if indexed else ""
        if hint:
            return hint
    return ""


def _hint_for_index(paths: Paths, bracket: re.Match[str], indexed: list[int]) -> str:
    """What is wrong with one index, or '' if nothing is.

    For "layers[9].fc", `bracket` has found "[9]", and `indexed` has the positions in `paths` of
    all that matches "layers".
    """
    text = bracket.string
    written = bracket.group()
    # A glob may match several paths. Blame the index only if it is out of range even for the path
    # that has the most children.
    largest = max(indexed, key=lambda i: len(indexable_children(paths, i)))
    name = paths.names[largest]
    if is_tensor(paths, largest):
        if bracket.end() < len(text):
            return f"{name!r} is a parameter, so nothing can follow its {written}."
        # The selector has matched nothing, so this final index cannot have picked a row.
        return f"{written} is empty or out of range for the rows of {name!r}."

    count = len(indexable_children(paths, largest))
    if index_in_range(read_index(bracket["index"]), count):
        return ""
    children = "1 child" if count == 1 else f"{count} children"
    fault = f"{written} is empty or out of range: {name!r} has {children}."
    # If a module has weights and its children have none, the user may have meant a row of a weight:
    # "experts[0]" for "experts.weight[0]", say.
    module = find_module_with_only_own_weights(paths, indexed)
    if module is None:
        return fault
    before_index = text[: bracket.start()]
    return f"{fault} {advice_to_index_its_weights(paths, module, before_index, written)}"


def _hint_for_path(paths: Paths, wanted: str) -> str:
    """A hint for a path or a glob that matches nothing."""
    if _SEVERAL_DIMENSIONS.search(wanted):
        return "A string indexes one dimension. For more, write entries(selector, (rows, columns))."
    guesses = _guess_paths(paths, wanted)
    if guesses:
        return f"Did you mean {' or '.join(map(repr, guesses))}?"
    return _describe_children(paths, _deepest_existing_ancestor(paths, wanted))


def _deepest_existing_ancestor(paths: Paths, wanted: str) -> int:
    """For "encoder.0.wieght", the position of "encoder.0", or else of "encoder" or the root."""
    deepest = ROOT
    for i, name in enumerate(paths.names):  # each path comes after its ancestors
        if wanted.startswith(name + "."):
            deepest = i
    return deepest


def _describe_children(paths: Paths, parent: int) -> str:
    children = listing(paths.own_name(i) for i in paths.children(parent))
    if parent == ROOT:
        if children:
            return f"The top-level names are {children}."
        return "There is nothing in it to select."
    if children:
        return f"{paths.names[parent]!r} has {children}."
    return f"Nothing lies under {paths.names[parent]!r}."


def _guess_paths(paths: Paths, wanted: str) -> list[str]:
    """Selectors that the user may have meant by `wanted`.

    It may be in the wrong case, be only the end of a path ("fc" for "head.fc"), or have a typo.
    """
    in_another_case = [name for name in paths.names if name.lower() == wanted.lower()]
    if in_another_case:
        return in_another_case
    if any(name.endswith(f".{wanted}") for name in paths.names):
        return [f"*.{wanted}"]
    return closest(wanted, paths.names)
