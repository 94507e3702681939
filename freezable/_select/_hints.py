"""What to tell a user whose selector is refused."""

import re
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from .._errors import FreezableError, closest, listing
from .._model._paths import Paths, class_of, has_model, items
from ._forms import describe
from ._text import (
    INDEX_AFTER_WILDCARD,
    INDEX_IN_PATH,
    fits,
    match_text,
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
    elif isinstance(selector, type):
        hint = _list_classes(paths)
    elif isinstance(selector, str) and selector.startswith("class:"):
        hint = _suggest_class(paths, selector.removeprefix("class:").strip())
    elif isinstance(selector, str) and not selector.startswith("re:"):
        hint = _bad_index(paths, selector) or _suggest_path(paths, selector)
    else:
        hint = f"It is tried on whole paths, such as {listing(paths.names[1:], 4)}."
    return FreezableError(f"The selector {describe(selector)} matches nothing. {hint}")


def _did_you_mean(guesses: list[str]) -> str:
    return f"Did you mean {' or '.join(map(repr, guesses[:3]))}?"


def _class_names(paths: Paths) -> list[str]:
    classes = {class_of(paths, i) for i in range(len(paths.names))}
    return sorted({cls.__name__ for cls in classes if issubclass(cls, nn.Module)})


def _list_classes(paths: Paths) -> str:
    if not has_model(paths):
        return "Names and parameters carry no classes: select from the model itself."
    return f"The classes in this model are {listing(_class_names(paths), 20)}."


def _suggest_class(paths: Paths, wanted: str) -> str:
    names = {name.lower(): name for name in _class_names(paths)}
    bare = wanted.rpartition(".")[2].strip("*").lower()
    near = [name for name in names if name == bare] or [name for name in names if bare in name]
    guesses = [f"class:{names[name]}" for name in near or closest(bare, names)]
    return _did_you_mean(guesses) if guesses else _list_classes(paths)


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
            if not fits(read_index(bracket[1]), count):
                children = "1 child" if count == 1 else f"{count} children"
                rows = rows_instead(paths, parents, text[: bracket.start()], bracket[0])
                fault = f"{bracket[0]} is empty or out of range: {name!r} has {children}."
                return f"{fault} {rows}".strip()
    return ""


def _suggest_path(paths: Paths, wanted: str) -> str:
    if re.search(r"\[[^]]*(:[^]]*,|,[^]]*:)", wanted):
        return "A string indexes one dimension. For more, write entries(selector, (rows, columns))."
    if negated := re.fullmatch(r"(?:[!~]|not )(.+)", wanted):
        return f"To leave a part out, write exclude={negated[1].strip()!r}."
    if guesses := [name for name in paths.names if name.lower() == wanted.lower().strip(" .")]:
        return _did_you_mean(guesses)
    for guess in _respellings(paths, wanted):
        if guess and guess != wanted and _is_good(paths, guess):
            return _did_you_mean([guess])
    if guesses := closest(wanted, paths.names):
        return _did_you_mean(guesses)
    last = max(i for i, name in enumerate(paths.names) if i == 0 or wanted.startswith(name + "."))
    if not (names := listing(paths.names[i].rpartition(".")[2] for i in paths.children(last))):
        if last == 0:
            return "There is nothing in it to select."
        return f"Nothing lies under {paths.names[last]!r}."
    return f"{paths.names[last]!r} has {names}." if last else f"The top-level names are {names}."


def _respellings(paths: Paths, wanted: str) -> Iterator[str]:
    """What the text would be without each of the usual slips."""
    # Indexes: layers.-1, layers.0:6, layers.[-1], layers(3), layers[0-11], layers[0..11]
    indexed = re.sub(r"\.(-[0-9]+|[-0-9]*:[-0-9:]*|[0-9]+-[0-9]+)(?=\.|\Z)", r"[\1]", wanted)
    indexed = indexed.replace(".[", "[").translate(str.maketrans("()", "[]"))
    yield re.sub(
        r"\[([0-9]{1,9})(?:-|\.\.)([0-9]{1,9})]", lambda m: f"[{m[1]}:{int(m[2]) + 1}]", indexed
    )
    # A regular expression where a glob belongs
    glob = wanted.strip("^$").replace(".*", "*").replace("\\.", ".")
    yield re.sub(r"\A\*(?=\w)", "*.", glob)
    yield glob
    if re.search(r"[\\|(+$^]", wanted):
        yield f"re:{wanted}"
    # A list in quotes, other separators, and other prefixes
    if re.fullmatch(r"\[.*]", wanted):
        yield re.sub("['\"]", "", wanted[1:-1])
    yield wanted.replace("/", ".")
    yield re.sub(r"[\s;]+", ", ", wanted)
    if prefixed := re.fullmatch(r"\w+ *[:=] *(.+)", wanted):
        prefixes = ["class", "re", "optional"]
        for prefix in sorted(prefixes, key=lambda name: name[0] != wanted[0].lower()):
            yield f"{prefix}:{prefixed[1]}"
    # Too few components, a class, a typo, or too many components
    yield f"*.{wanted}"
    yield f"class:{wanted.removeprefix('torch.').removeprefix('nn.')}"
    yield _with_real_names(paths, wanted)
    tails = (wanted[dot.end() :] for dot in re.finditer(r"\.", wanted))
    for count, tail in enumerate(tails):
        if tail in paths.by_name or (count < 3 and tail[:1].isalpha()):
            yield tail


def _with_real_names(paths: Paths, text: str) -> str:
    """The text with its first few unknown names replaced by the closest that the model has."""
    known = {name.rpartition(".")[2] for name in paths.names}
    by_lower = {name.lower(): name for name in sorted(known)}
    parts = re.split(r"([.*?]|\[[^][]*])", text)
    unknown = [n for n in range(0, len(parts), 2) if parts[n] not in known]
    for n in [n for n in unknown if not parts[n].isdecimal()][:3]:
        if near := closest(parts[n].lower(), by_lower):
            parts[n] = by_lower[near[0]]
    return "".join(parts)


def _is_good(paths: Paths, text: str) -> bool:
    try:
        return all(one.found and not one.warning for one in match_text(paths, text))
    except FreezableError:
        return False
