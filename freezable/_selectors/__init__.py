"""The selector language: from what a user writes to the modules and parameters that it picks.

In `freeze(model, "encoder, head.bias", exclude=nn.LayerNorm)`, each argument is parsed into
*singles*, which are selectors other than lists. Each single is matched against the model's `Paths`,
the dotted names of its modules and parameters. It gives a `Match`, or for a string one for each
part between commas. A `Selection` puts all the matches of the call together.

Read in this order:

1. `forms`: what counts as a selector, and parsing.
2. `match`: what one single has picked.
3. `matching`: from singles to matches. Strings have a folder of their own, `text`.
4. `selection`: what the rest of the package uses.

`hints` words the errors, and `ties` finds the tied parameters to warn of. `select` is the public
function, and `layers` finds a model's layers.

`torch.compile` traces 1 to 4 for `as_frozen`, apart from `text`. So they keep to the Python that
torch 2.6 can trace, which docs/design.md describes.
"""

from .forms import Difference, Indexed, MayBeAbsent, Selector, describe, optional, parse
from .layers import find_layers
from .match import Match, covered_positions
from .select import select
from .selection import Pieces, Selection, select_in_each

__all__ = [
    "Difference",
    "Indexed",
    "Match",
    "MayBeAbsent",
    "Pieces",
    "Selection",
    "Selector",
    "covered_positions",
    "describe",
    "find_layers",
    "optional",
    "parse",
    "select",
    "select_in_each",
]
