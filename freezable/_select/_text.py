"""Strings and regular expressions, which go by the names in a model and not by its objects."""

import fnmatch
import re

from .._paths import Paths

_GLOB_SET = re.compile(r"\[!?.[^]]*]")


def match_text(paths: Paths, selector: str | re.Pattern[str]) -> tuple[list[int], int]:
    """The paths that it hits, and how many of their leading characters it spells out."""
    if not isinstance(selector, str):
        return [i for i, name in enumerate(paths.names) if selector.fullmatch(name)], 0
    if selector in paths.by_name:
        return [paths.by_name[selector]], len(selector)
    return glob(paths, selector), len(_GLOB_SET.sub("?", selector).partition("*")[0])


def glob(paths: Paths, pattern: str) -> list[int]:
    if not any(special in pattern for special in "*?["):
        return []
    matches = re.compile(fnmatch.translate(pattern)).match
    dot = "." if pattern.startswith("*.") else ""
    return [i for i, name in enumerate(paths.names) if matches(dot + name)]
