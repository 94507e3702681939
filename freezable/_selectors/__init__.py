"""The selector language: every form of selector becomes a `Match` against a model's paths."""

from .forms import (
    Difference,
    Indexed,
    Match,
    MayBeAbsent,
    Selector,
    covered,
    describe,
    optional,
    parse,
)
from .selection import Selection, find_layers, select, select_in_each

__all__ = [
    "Difference",
    "Indexed",
    "Match",
    "MayBeAbsent",
    "Selection",
    "Selector",
    "covered",
    "describe",
    "find_layers",
    "optional",
    "parse",
    "select",
    "select_in_each",
]
