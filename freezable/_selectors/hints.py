"""What to tell a user whose selector is refused."""

import re
from typing import Any

from torch import Tensor, nn

from .._errors import FreezableError, closest, listing
from .._torch.paths import Paths, class_of, has_model, items
from .forms import describe
from .text import (
    INDEX_AFTER_WILDCARD,
    INDEX_IN_PATH,
    index_in_range,
    read_index,
    resolve,
    rows_instead,
)


def takes_no_entries(selector: object) -> FreezableError:
    return FreezableError(
        f"The selector {describe(selector)} picks entries of a parameter, which only freeze(), "
        "unfreeze(), train_only() and FreezeSchedule take, and not in eval=. "
        "Here, select the whole parameter."
    )


def no_match(paths: Paths, selector: Any) -> FreezableError:
    if isinstance(selector, nn.Module | Tensor):
        hint = "It is not part of this model: pass the model's own object, or its path."
        if isinstance(selector, nn.Module):
            hint += " To hold several models in one block, write as_frozen([first, second])."
    elif isinstance(selector, type) or (isinstance(selector, str) and selector[:6] == "class:"):
        hint = _list_classes(paths)
    elif isinstance(selector, str) and not selector.startswith("re:"):
        hint = _bad_index(paths, selector) or _suggest_path(paths, selector)
    else:
        hint = f"It is tried on whole paths, such as {listing(paths.names[1:], 4)}."
    return FreezableError(f"The selector {describe(selector)} matches nothing. {hint}")


def _list_classes(paths: Paths) -> str:
    if not has_model(paths):
        return "Names and parameters carry no classes: select from the model itself."
    classes = {class_of(paths, i) for i in range(len(paths.names))}
    names = sorted({cls.__name__ for cls in classes if issubclass(cls, nn.Module)})
    return f"The classes in this model are {listing(names, 20)}."


def _bad_index(paths: Paths, text: str) -> str:
    """What is wrong with the first index that does not fit what it follows, if any."""
    if wild := INDEX_AFTER_WILDCARD.search(text):
        return f"An index has to follow a name, so in {wild[0]!r} the brackets are a glob's set."
    for bracket in INDEX_IN_PATH.finditer(text):
        if parents := resolve(paths, text[: bracket.start()]).hits:
            longest = max(parents, key=lambda i: len(items(paths, i)))
            name, count = paths.names[longest], len(items(paths, longest))
            if issubclass(class_of(paths, longest), Tensor):
                if bracket.end() < len(text):
                    return f"{name!r} is a parameter, so nothing can follow its {bracket[0]}."
                return f"{bracket[0]} is empty or out of range for the rows of {name!r}."
            if not index_in_range(read_index(bracket[1]), count):
                children = "1 child" if count == 1 else f"{count} children"
                rows = rows_instead(paths, parents, text[: bracket.start()], bracket[0])
                fault = f"{bracket[0]} is empty or out of range: {name!r} has {children}."
                return f"{fault} {rows}".strip()
    return ""


def _suggest_path(paths: Paths, wanted: str) -> str:
    if re.search(r"\[[^]]*(:[^]]*,|,[^]]*:)", wanted):
        return "A string indexes one dimension. For more, write entries(selector, (rows, columns))."
    guesses = [name for name in paths.names if name.lower() == wanted.lower()]
    if not guesses and any(name.endswith(f".{wanted}") for name in paths.names):
        guesses = [f"*.{wanted}"]
    if guesses := guesses or closest(wanted, paths.names):
        return f"Did you mean {' or '.join(map(repr, guesses))}?"
    last = max(i for i, name in enumerate(paths.names) if i == 0 or wanted.startswith(name + "."))
    if not (names := listing(paths.names[i].rpartition(".")[2] for i in paths.children(last))):
        if last == 0:
            return "There is nothing in it to select."
        return f"Nothing lies under {paths.names[last]!r}."
    return f"{paths.names[last]!r} has {names}." if last else f"The top-level names are {names}."
