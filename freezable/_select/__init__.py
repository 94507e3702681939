"""The selector language: every form of selector becomes a `Match` against a model's paths."""

from ._forms import Indexed, Selector, describe, optional, parse
from ._hits import Match, covered
from ._select import select
from ._selection import Selection, select_in_each

__all__ = [
    "Indexed",
    "Match",
    "Selection",
    "Selector",
    "covered",
    "describe",
    "optional",
    "parse",
    "select",
    "select_in_each",
]
