"""What one selector has picked.

A path is given by its position in `Paths.names`. The paths that a selector matches itself are its
*hits*. The selector *covers* its hits and all that lies under them. So "encoder" has one hit, and
covers "encoder.0" and "encoder.0.weight" too.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from .._torch.paths import Paths


@dataclass(eq=False)  # compared by identity, so that it can be a key
class Match:
    """The result of one single selector, or of one comma-separated part of a string."""

    selector: Any
    hits: list[int]
    #: How many leading characters of a hit's path the selector gives before any `*`. It is 8 for
    #: "encoder.*.bias". `unfreeze` takes an ancestor of a hit to be named by the user if the
    #: ancestor's path has at most this many characters.
    literal_length: int = 0
    #: False if the selector matches nothing. An empty slice of a model is found, but has no hits.
    found: bool = True
    #: Whether the selector is allowed to match nothing.
    optional: bool = False
    #: The paths that lie under the hits, and that the selector nevertheless leaves out.
    left_out: Sequence[int] = ()
    #: What the selector picks of each hit, as in `parameter[index]`. None if it picks hits whole.
    index: Any = None
    #: A warning that the selector may not pick what the user meant, or ''.
    warning: str = ""


def covered_positions(paths: Paths, matches: list[Match]) -> list[int]:
    """The paths that the matches pick, each once, in model order."""
    # The matches that leave nothing out cover the whole subtree of each hit.
    roots = [hit for match in matches if not match.left_out for hit in match.hits]
    picked = subtrees(paths, roots)
    # Add the other matches one by one, since `left_out` applies only to its own match. Another
    # match may still pick the same paths.
    for match in matches:
        if match.left_out:
            left_out = set(match.left_out)
            kept = [i for i in subtrees(paths, match.hits) if i not in left_out]
            picked = sorted(dict.fromkeys(picked + kept))  # the dict drops duplicates
    return picked


def subtrees(paths: Paths, roots: list[int]) -> list[int]:
    """These paths and all that lie under them, each once, in model order."""
    found: list[int] = []
    for root in sorted(roots):
        # Positions run depth first, so a subtree is a range. `found[-1]` ends the latest range.
        is_under_earlier_root = len(found) > 0 and root <= found[-1]
        if not is_under_earlier_root:
            found += list(paths.subtree(root))
    return found
