"""Strings against two references: plain globs over paths, and Python's own indexing."""

import contextlib
import fnmatch
import re
import warnings

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.models import container
from torch import nn

from freezable import FreezableError, FreezableWarning, select


def numbered(count, make=nn.PReLU):
    return nn.ModuleList(make() for _ in range(count))


ODD = ["conv", "conv1", "conv2", "a", "b", "a,b", " a", "a[0]", "re:a", "class:PReLU", "optional:a"]
MODEL = nn.ModuleDict({name: numbered(2) for name in ODD} | {"layers": numbered(12)})
PARAMETERS = [name for name, _ in MODEL.named_parameters()]
PATHS = [name for name, _ in MODEL.named_modules()] + PARAMETERS


def picked_in_0_1(selector):
    """A real path, else a glob or an expression over whole paths; each with all that is in it."""
    if isinstance(selector, re.Pattern):
        hits = [path for path in PATHS if selector.fullmatch(path)]
    elif selector in PATHS:
        hits = [selector]
    else:
        dot = "." if selector.startswith("*.") else ""
        hits = [path for path in PATHS if fnmatch.fnmatchcase(dot + path, selector)]
    prefixes = tuple(hit and hit + "." for hit in hits)
    return [name for name in PARAMETERS if (name + ".").startswith(prefixes)]


SETS = ["[01]", "[0,1]", "[0-5]", "[0-35-7]", "[!0]", "[10]", "[1]", "[0,2,4]"]
MISREAD = ["[0-11]", "[0:6]", "[8,9,10]", "[-1]", "[10-11]"]


@st.composite
def blurred_paths(draw):
    """A real path with parts of it turned into wildcards and sets, so that most of them match."""
    parts = []
    for part in draw(st.sampled_from(PATHS)).split("."):
        at = draw(st.integers(0, max(len(part) - 1, 0)))
        blur = draw(st.sampled_from(["?", "*", "[{}]", "[{},2]", "[{}:]", "[-{}]", "[!z]"]))
        blurred = part[:at] + blur.format(part[at : at + 1]) + part[at + 1 :]
        sets = SETS + MISREAD if part.isdecimal() else []
        parts.append(draw(st.sampled_from([part, part, blurred, blurred, "*", *sets])))
    return draw(st.sampled_from(["", "", "*."])) + ".".join(parts)


def attempt(source, text):
    """The names that it picks or else the refusal, and whether it warned."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", FreezableWarning)
        warnings.simplefilter("ignore", FutureWarning)  # from `re`, of a user's own `[[`
        try:
            return list(select(source, text)), bool(caught)
        except FreezableError as error:
            return str(error), bool(caught)


@settings(max_examples=500)
@given(blurred_paths())
def test_a_string_picks_what_it_did_in_0_1(text):
    if not (expected := picked_in_0_1(text)):
        return
    picked, warned = attempt(MODEL, text)
    if isinstance(picked, str):
        assert "set of single characters" in picked or "-0 is the start" in picked
        misread = re.search(r"(\[-\d]|\[\d:\d?])(?=[.[]|$)", text)  # as a component, or an index
        assert misread or any(f".{inside}" in text for inside in MISREAD)
    else:
        assert picked == expected
        assert not warned or re.search(r"^$|\[10]", text)


@settings(max_examples=150)
@given(st.lists(st.sampled_from([".*", r"\.", r"\d+", "conv", "layers", "a", "|"]), max_size=4))
def test_an_expression_picks_what_it_did_in_0_1(tokens):
    pattern = re.compile("".join(tokens))
    if expected := picked_in_0_1(pattern):
        assert list(select(MODEL, pattern)) == expected
    else:
        with pytest.raises(FreezableError, match="matches nothing"):
            select(MODEL, pattern)


numbers = st.integers(-14, 14)
bounds = st.none() | numbers
indexes = st.builds(slice, bounds, bounds, st.none() | numbers.filter(bool)) | st.lists(
    numbers, min_size=1, max_size=3
)


def spell(index):
    if isinstance(index, list):
        return ",".join(map(str, index))
    return ":".join("" if n is None else str(n) for n in (index.start, index.stop, index.step))


@settings(max_examples=400)
@given(
    st.sampled_from([nn.Sequential, nn.ModuleList, nn.ModuleDict, nn.ParameterList]),
    st.lists(st.sampled_from(["new", "new", "new", "shared", "none"]), max_size=13),
    indexes,
)
def test_an_index_agrees_with_pythons(kind, recipe, index):
    make = (lambda: nn.Parameter(torch.ones(1))) if kind is nn.ParameterList else nn.PReLU
    shared = make()
    children = [{"new": make(), "shared": shared, "none": None}[how] for how in recipe]
    if kind is nn.ParameterList:
        children = [child for child in children if child is not None]
    if kind is nn.ModuleDict:
        parent = kind({f"x{99 - n}": child for n, child in enumerate(children)})
    else:
        parent = kind(*children) if kind is nn.Sequential else kind(children)
    model, expected = container(layers=parent), []
    with contextlib.suppress(IndexError):
        expected = children[index] if isinstance(index, slice) else [children[n] for n in index]
    if expected := [child for child in expected if child is not None]:
        assert list(select(model, f"layers[{spell(index)}]")) == list(select(model, expected))
    else:
        with pytest.raises(FreezableError, match="matches nothing"):
            select(model, f"layers[{spell(index)}]")


TOKENS = [*"[]:,.-*?!()\\ 019", "layers", "weight", "re:", "class:", "optional:", "9" * 30, "²"]


@settings(max_examples=400)
@given(st.lists(st.sampled_from(TOKENS), max_size=8).map("".join), st.booleans())
def test_any_text_is_matched_or_refused(text, only_names):
    picked, _ = attempt(select(MODEL) if only_names else MODEL, text)
    if isinstance(picked, str):
        assert picked.endswith((".", "?"))
    else:
        assert picked or "optional:" in text
