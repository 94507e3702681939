"""Saving only what fine-tuning has changed."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .._errors import FreezableError, check_type, listing, warn
from .._memory.hashes.digest import digest
from .._torch.paths import Paths
from .._torch.tensors import is_blank, is_ordinary, is_wrapper, sharing_memory
from .._torch.tree import Tree
from .compact import Writer, are_comparable, differing_rows, few_changed_rows
from .names import guess_prefix
from .quantised import scales_by_codes
from .source import Source, check_not_offloaded, never_saved, read_weights, state_of, whole


def _state(module: nn.Module) -> tuple[dict[str, Any], Paths]:
    paths = Paths.of_tree(Tree(module), buffers=True)
    check_not_offloaded(paths)
    state = state_of(module).values
    if empty := [name for name, value in state.items() if is_blank(value)]:
        raise FreezableError(
            f"{listing(empty)} have no values to compare, being lazy or on the meta device. Run a "
            "forward pass or load the weights first."
        )
    return state, paths


def fingerprint(module: nn.Module) -> dict[str, str]:
    """Hash every entry of the model's `state_dict`, as a base for `changed_state_dict`.

    >>> base = freezable.fingerprint(model)
    >>> len(base["head.weight"])
    32

    A hash covers dtype, shape and bits, and is the same on any device and in any process.
    """
    state, _ = _state(module)
    return {name: digest(whole(value)) for name, value in state.items()}


def changed_state_dict(
    module: nn.Module, base: Source, *, compact: bool = False
) -> dict[str, Tensor]:
    """Return a copy of each parameter and buffer that differs from `base` or is absent from it.

    >>> base = freezable.fingerprint(model)
    >>> _ = nn.init.ones_(model.head.bias)
    >>> list(freezable.changed_state_dict(model, base))
    ['head.bias']
    >>> changes = freezable.changed_state_dict(model, base, compact=True)
    >>> freezable.load_weights(model, changes).loaded_keys
    ['head.bias']

    It goes by values, not flags, so it includes statistics that moved and layers that were trained
    and frozen again. Apply it with `load_weights(model, changes, allow_missing="*")`.

    Args:
        module: Any module.
        base: An earlier `fingerprint`, or any source that `load_weights` reads. It must be a
            copy: `model.state_dict()` alone moves with the model.
        compact: Hold a tied tensor once, and only the changed rows of a tensor in which at most
            half have changed, which takes a base with values. The result has hashes of all that
            it leaves out. Only `load_weights` reads it, and refuses a model with another base.
    """
    check_type("compact", compact, bool)
    state, paths = _state(module)
    is_fingerprint = isinstance(base, Mapping) and all(isinstance(v, str) for v in base.values())
    old: Mapping[str, Any] = base if is_fingerprint else _values_of(base, paths)  # type: ignore[assignment]
    _check_apart(paths, old)
    if old and state and old.keys().isdisjoint(state):
        guess = guess_prefix(old, paths)
        hint = f" load_weights may read this base with rename={guess.rename!r}."
        warn(
            "The base has none of the model's names, so everything counts as changed. Take a "
            "fingerprint of this very model before it trains, after adding adapters or any other "
            f"call that renames its parts.{hint if guess.hits else ''}"
        )
    if old and not is_fingerprint:
        tables = never_saved(paths).items()
        old = {**{name: build() for name, build in tables if name not in old}, **old}

    ties = _ties(state, paths)
    changed: set[str] = set()
    digests: dict[str, str] = {}
    for name, tied in ties.items():
        # Tied names change together. The base needs only one of them.
        value, before = whole(state[name]), [old[n] for n in tied if n in old]
        if is_fingerprint:
            digests[name] = digest(value)
        same = [b == digests[name] if is_fingerprint else _is_same(b, value) for b in before]
        if not (same and all(same)):
            changed.update(tied)
    quantised: set[str] = set()
    for codes, scales in scales_by_codes(state).items():
        quantised.update([codes, *scales])
        if codes in changed or any(n in changed and n not in paths.by_name for n in scales):
            changed.update([codes, *scales])
    if not compact:
        return {name: _copy(whole(value)) for name, value in state.items() if name in changed}

    writer = Writer()
    for name, tied in ties.items():
        value, first = whole(state[name]), next((whole(old[n]) for n in tied if n in old), None)
        if changed.isdisjoint(tied):
            writer.omit(tied, value, digests.get(name))
        elif name not in quantised and (rows := few_changed_rows(first, value)) is not None:
            writer.store_rows(tied, value, rows)
        else:
            writer.store(tied, _copy(value))
    return writer.result()


def _values_of(base: Source, paths: Paths) -> dict[str, Any]:
    weights = read_weights(base, paths)
    if weights.is_compact:
        raise FreezableError(
            "The base is itself compact changes, which lack the values to compare with. Load them "
            "into a model, and pass that model or its fingerprint."
        )
    return weights.values


def _ties(state: Mapping[str, Any], paths: Paths) -> dict[str, list[str]]:
    """The first key of each distinct entry, with all the keys that it has."""
    ties: dict[object, list[str]] = {}
    for name in state:
        entry = paths.objects[paths.by_name[name]] if name in paths.by_name else name
        ties.setdefault(entry, []).append(name)
    return {names[0]: names for names in ties.values()}


def _check_apart(paths: Paths, old: Mapping[str, Any]) -> None:
    """Refuse a base that has moved with the model. What is frozen now may have trained before."""
    if shared := [
        name
        for name, tensor in paths.tensors().items()
        if any(_share(tensor, old.get(alias)) for alias in paths.names_of(tensor))
    ]:
        raise FreezableError(
            f"The base shares memory with {listing(shared)}, so it changes with the model, and no "
            "change would show. Take fingerprint(model) before training, or pass the saved file."
        )


def _share(tensor: Tensor, other: object) -> bool:
    return other is tensor or (isinstance(other, Tensor) and bool(sharing_memory([tensor, other])))


def _copy(value: Any) -> Any:
    """A copy that safetensors takes: contiguous, and in memory of its own."""
    if not isinstance(value, Tensor):
        return copy.deepcopy(value)
    options = {"memory_format": torch.contiguous_format} if is_ordinary(value) else {}
    return value.detach().clone(**options)


def _is_same(old: Any, new: Any) -> bool:
    """Whether `old` has the bits of `new`, once `load_weights` has converted it."""
    old = whole(old)
    if are_comparable(old, new):
        return len(old) == len(new) and differing_rows(old, new, 0) == []
    if isinstance(old, Tensor) and isinstance(new, Tensor) and not is_wrapper(old):
        old = old.to(new.dtype) if old.is_floating_point() and new.is_floating_point() else old
    return digest(old) == digest(new)
