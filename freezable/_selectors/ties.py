"""Warning of a tied parameter that selectors reach by only some of its names.

If a language model's head shares its weight with the embedding, then `freeze(model, "embed")`
freezes the head too, which the user may not expect.

A path is given by its position in `Paths.names`. A match *covers* the paths that its selector
matches, and all that lies under them.
"""

import re
from typing import NamedTuple

from torch import Tensor

from .._errors import listing, warn
from .._torch.paths import Paths
from .match import Match, covered_positions

_MAX_TIES_SHOWN = 8


class PartlyNamedTie(NamedTuple):
    """A tied parameter that selectors cover under some of its names, and not under others."""

    param: Tensor
    covered_name: str
    other_names: list[str]


def find_partly_named_ties(paths: Paths, matches: list[Match]) -> list[PartlyNamedTie]:
    """Find the tied parameters that `matches` cover under only some of their names.

    Only a string, a regular expression or a class can cause a warning, since a user who passes a
    module or a parameter means it under all its names. A selector of entries, such as
    "embed.weight[:2]", causes none either. But any selector can prevent the warning, by covering
    the parameter's other names.
    """
    by_name_or_class = [match for match in matches if _picks_whole_by_name_or_class(match)]
    if not by_name_or_class:
        return []
    covered_by_any = set(covered_positions(paths, matches))
    covered_by_name_or_class = covered_positions(paths, by_name_or_class)
    # If several names of one parameter are covered, the warning shows the last of those names.
    covered_name_of = {paths.objects[i]: paths.names[i] for i in covered_by_name_or_class}
    ties = []
    for module_or_tensor, covered_name in covered_name_of.items():
        if isinstance(module_or_tensor, Tensor):
            all_positions = paths.positions_of[module_or_tensor]
            other_names = [paths.names[i] for i in all_positions if i not in covered_by_any]
            if other_names:
                ties.append(PartlyNamedTie(module_or_tensor, covered_name, other_names))
    return ties


def _picks_whole_by_name_or_class(match: Match) -> bool:
    return match.index is None and isinstance(match.selector, (str, re.Pattern, type))


def warn_of_partly_named_ties(
    selected: list[PartlyNamedTie], excluded: list[PartlyNamedTie]
) -> None:
    """Give one warning for all these ties, if there are any."""
    notes = [f"{tie.covered_name!r} also selects {listing(tie.other_names)}" for tie in selected]
    notes += [f"{tie.covered_name!r} also excludes {listing(tie.other_names)}" for tie in excluded]
    if not notes:
        return
    shown = notes[:_MAX_TIES_SHOWN]
    if len(notes) > len(shown):
        shown.append(f"and {len(notes) - len(shown)} more")
    warn(
        f"Tied parameters are one parameter: {'; '.join(shown)}. "
        "If you mean that, give all the names, or pass the module or parameter itself."
    )
