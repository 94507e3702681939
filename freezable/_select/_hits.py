"""What a selector has hit, and what that covers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from .._paths import Paths


@dataclass
class Match:
    """What one single selector, or one piece of a string, hit. A hit stands for its subtree."""

    selector: Any
    hits: list[int]
    #: How many leading characters of a hit's path the selector spells out.
    literal_length: int = 0
    #: False if it matches nothing. An empty slice of a model has no hits, and yet is found.
    found: bool = True
    #: Whether it may match nothing.
    optional: bool = False
    #: The paths in the subtrees of the hits that it leaves out.
    spared: Sequence[int] = ()
    #: What it picks of each hit, as in `parameter[index]`, if it does not pick them whole.
    index: Any = None
    #: Why it may not be what its author meant.
    warning: str = ""
    #: With an index, the pieces that it picks of each parameter, once an edit has cut them.
    pieces: Any = None


def covered(paths: Paths, matches: list[Match]) -> list[int]:
    """The paths that the matches pick, each once, in model order."""
    found = _subtrees(paths, [hit for one in matches if not one.spared for hit in one.hits])
    for one in matches:
        if one.spared:
            spared = set(one.spared)
            kept = [i for i in _subtrees(paths, one.hits) if i not in spared]
            found = sorted(dict.fromkeys(found + kept))
    return found


def _subtrees(paths: Paths, hits: list[int]) -> list[int]:
    found: list[int] = []
    for hit in sorted(hits):
        if not found or hit > found[-1]:
            found += list(range(hit, paths.ends[hit]))
    return found
