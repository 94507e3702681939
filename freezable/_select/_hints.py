"""What to tell a user whose selector matches nothing."""

from typing import Any

from torch import Tensor, nn

from .._errors import FreezableError, closest, listing
from .._paths import Paths
from ._forms import describe
from ._text import glob


def no_match(paths: Paths, selector: Any) -> FreezableError:
    if isinstance(selector, str):
        hint = _suggest(paths, selector)
    elif isinstance(selector, nn.Module | Tensor):
        hint = "It is not part of this model: pass the model's own object, or its path."
        if isinstance(selector, nn.Module):
            hint += " To hold several models in one block, write as_frozen([first, second])."
    elif isinstance(selector, type):
        classes = {type(module).__name__ for module in paths.modules().values()}
        hint = "Names and parameters carry no classes: select from the model itself."
        if classes:
            hint = f"The classes in this model are {listing(sorted(classes), 20)}."
    else:
        hint = f"It is tried on whole paths, such as {listing(paths.names[1:], 4)}."
    return FreezableError(f"The selector {describe(selector)} matches nothing. {hint}")


def _suggest(paths: Paths, wanted: str) -> str:
    tails = [wanted.split(".", start)[-1] for start in range(1, wanted.count(".") + 1)]
    guesses = (
        [name for name in paths.names if name.lower() == wanted.lower().strip(" .")]
        or [deeper for deeper in [f"*.{wanted}"] if glob(paths, deeper)]
        or [tail for tail in tails if tail and tail in paths.by_name][:1]
        or closest(wanted, paths.names)
    )
    if guesses:
        return f"Did you mean {' or '.join(map(repr, guesses[:3]))}?"
    top = listing(paths.names[i] for i in paths.children(0))
    return f"The top-level names are {top}." if top else "There is nothing in it to select."
