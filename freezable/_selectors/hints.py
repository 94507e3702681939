"""The errors for a selector that is refused, each with a hint at what to write instead.

For example: "The selector 'Head' matches nothing. Did you mean 'head'?"
"""

import re
from typing import Any

from torch import Tensor, nn

from .._errors import FreezableError, closest, listing
from .._torch.paths import Paths, class_of, has_model, indexable_children, is_tensor
from .forms import describe
from .text.indexes import (
    INDEX_AFTER_WILDCARD,
    INDEX_IN_PATH,
    index_in_range,
    read_index,
    suggest_rows,
)
from .text.resolve import resolve

#: Brackets with both a colon and a comma, such as `[:, 0]`.
_SEVERAL_DIMENSIONS = re.compile(r"\[[^]]*(:[^]]*,|,[^]]*:)")


def takes_no_entries(selector: object) -> FreezableError:
    """The error for an index on a parameter, in a call that takes only whole parameters."""
    return FreezableError(
        f"The selector {describe(selector)} picks entries of a parameter, which only freeze(), "
        "unfreeze(), train_only() and FreezeSchedule take, and not in eval=. "
        "Here, select the whole parameter."
    )


def no_match(paths: Paths, selector: Any) -> FreezableError:
    """The error for a selector that matches nothing, with the hint that suits its form."""
    if isinstance(selector, nn.Module | Tensor):
        hint = "It is not part of this model: pass the model's own object, or its path."
        if isinstance(selector, nn.Module):
            hint += " To hold several models in one block, write as_frozen([first, second])."
    elif isinstance(selector, type) or (
        isinstance(selector, str) and selector.startswith("class:")
    ):
        hint = _list_classes(paths)
    elif isinstance(selector, str) and not selector.startswith("re:"):
        hint = _bad_index(paths, selector) or _suggest_path(paths, selector)
    else:  # a regular expression or a function
        hint = f"It is tried on whole paths, such as {listing(paths.names[1:], 4)}."
    return FreezableError(f"The selector {describe(selector)} matches nothing. {hint}")


def _list_classes(paths: Paths) -> str:
    if not has_model(paths):
        return "Names and parameters carry no classes: select from the model itself."
    classes = {class_of(paths, i) for i in range(len(paths.names))}
    names = sorted({cls.__name__ for cls in classes if issubclass(cls, nn.Module)})
    return f"The classes in this model are {listing(names, 20)}."


def _bad_index(paths: Paths, text: str) -> str:
    """What is wrong with the first faulty index in the text, or '' if there is none."""
    after_wildcard = INDEX_AFTER_WILDCARD.search(text)
    if after_wildcard:
        return (
            f"An index has to follow a name, so in {after_wildcard[0]!r} the brackets are a "
            "glob's set."
        )
    for bracket in INDEX_IN_PATH.finditer(text):
        head = text[: bracket.start()]
        parents = resolve(paths, head).hits
        if not parents:
            continue
        # A glob may match several parents. Report on the one with the most children to index.
        longest = max(parents, key=lambda i: len(indexable_children(paths, i)))
        name = paths.names[longest]
        if is_tensor(paths, longest):
            if bracket.end() < len(text):
                return f"{name!r} is a parameter, so nothing can follow its {bracket[0]}."
            return f"{bracket[0]} is empty or out of range for the rows of {name!r}."
        count = len(indexable_children(paths, longest))
        if not index_in_range(read_index(bracket[1]), count):
            children = "1 child" if count == 1 else f"{count} children"
            fault = f"{bracket[0]} is empty or out of range: {name!r} has {children}."
            advice = suggest_rows(paths, parents, head, bracket[0])
            return f"{fault} {advice}".strip()
    return ""


def _suggest_path(paths: Paths, wanted: str) -> str:
    """A hint for a path or a glob that matches nothing."""
    if _SEVERAL_DIMENSIONS.search(wanted):
        return "A string indexes one dimension. For more, write entries(selector, (rows, columns))."
    guesses = _guess_paths(paths, wanted)
    if guesses:
        return f"Did you mean {' or '.join(map(repr, guesses))}?"

    # Say what lies under the longest beginning of the path that exists.
    deepest = max(
        i for i, name in enumerate(paths.names) if i == 0 or wanted.startswith(name + ".")
    )
    children = listing(paths.own_name(i) for i in paths.children(deepest))
    if deepest == 0:
        if children:
            return f"The top-level names are {children}."
        return "There is nothing in it to select."
    if children:
        return f"{paths.names[deepest]!r} has {children}."
    return f"Nothing lies under {paths.names[deepest]!r}."


def _guess_paths(paths: Paths, wanted: str) -> list[str]:
    """What was meant, if the case is wrong, the start is missing, or a name is misspelt."""
    in_another_case = [name for name in paths.names if name.lower() == wanted.lower()]
    if in_another_case:
        return in_another_case
    if any(name.endswith(f".{wanted}") for name in paths.names):
        return [f"*.{wanted}"]
    return closest(wanted, paths.names)
