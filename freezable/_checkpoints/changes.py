"""Saving only what fine-tuning has changed.

Saving the parameters that have `requires_grad` is not enough. It misses BatchNorm's statistics, and
layers that trained and were frozen again. So we compare values with those of the base, or with
their hashes, which take no memory to keep.

The *base* is the model before it trained. `paths` lists the model's modules and tensors by name.
"""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .._errors import FreezableError, check_type, listing, warn
from .._memory.hashes.digest import digest
from .._torch.paths import Paths
from .._torch.tensors import has_no_values, is_ordinary, is_wrapper_subclass, pairs_sharing_memory
from .._torch.tree import Tree
from .compact import Writer
from .names import guess_prefix
from .quantised import scales_by_codes
from .rows import are_comparable, differing_rows, few_changed_rows
from .source import Source, check_not_offloaded, never_saved, read_weights, state_of, whole


def _comparable_state(module: nn.Module) -> tuple[dict[str, Any], Paths]:
    """The model's `state_dict` and paths. A model that lacks some of its values is refused."""
    paths = Paths.of_tree(Tree(module), buffers=True)
    check_not_offloaded(paths)
    state = state_of(module).values
    empty = [name for name, value in state.items() if has_no_values(value)]
    if empty:
        raise FreezableError(
            f"{listing(empty)} have no values to compare, being lazy or on the meta device. Run a "
            "forward pass or load the weights first."
        )
    return state, paths


def fingerprint(module: nn.Module) -> dict[str, str]:
    """Hash a model's weights, so that `changed_state_dict` can later tell which have changed.

    >>> base = freezable.fingerprint(model)
    >>> len(base["head.weight"])
    32

    Call it before training. A hash covers the dtype, the shape and the exact values, and is the
    same on any device and in any process.

    Args:
        module: Any module.

    Returns:
        A hash for each key of the model's `state_dict`.

    Raises:
        FreezableError: If a tensor is lazy, offloaded or on the meta device.
    """
    state, _ = _comparable_state(module)
    return {name: digest(whole(value)) for name, value in state.items()}


def changed_state_dict(
    module: nn.Module, base: Source, *, compact: bool = False
) -> dict[str, Tensor]:
    """Return only the weights that training has changed or added, for a small checkpoint.

    >>> base = freezable.fingerprint(model)
    >>> _ = nn.init.ones_(model.head.bias)
    >>> list(freezable.changed_state_dict(model, base))
    ['head.bias']
    >>> changes = freezable.changed_state_dict(model, base, compact=True)
    >>> freezable.load_weights(model, changes).loaded_keys
    ['head.bias']

    It compares values and ignores `requires_grad`, so it includes statistics that moved and layers
    that were trained and frozen again. To apply the result, build the model as it was before
    training, and call `load_weights(model, changes, allow_missing="*")`.

    Args:
        module: Any module.
        base: The model before training: a `fingerprint`, or any source that `load_weights` reads.
            It must be a copy, since `model.state_dict()` alone changes with the model.
        compact: Make the result smaller and safer. It stores a tied tensor once. If the base has
            values, and at most half of a tensor's rows have changed, it stores only those rows.
            It also has hashes of all that it leaves out, so `load_weights` refuses a model with
            another base. `load_state_dict` cannot read it.

    Returns:
        A copy of each parameter and buffer that differs from `base`, or is absent from it.

    Raises:
        FreezableError: If `base` shares memory with the model, or is itself compact. Also if a
            tensor of the model is lazy, offloaded or on the meta device.
    """
    check_type("compact", compact, bool)
    state, paths = _comparable_state(module)
    is_fingerprint = _is_fingerprint(base)
    old: Mapping[str, Any]
    if is_fingerprint:
        assert isinstance(base, Mapping)
        old = base
    else:
        old = _values_of(base, paths)
    _check_apart(paths, old)  # the base must not share memory with the model
    _warn_if_unrelated(old, state, paths)
    if old and not is_fingerprint:
        # A library may leave tables out of its files. Rebuild them, or they would count as new.
        tables = {name: build() for name, build in never_saved(paths).items() if name not in old}
        old = {**tables, **old}

    ties = _ties(state, paths)
    changed: set[str] = set()
    digests: dict[str, str] = {}
    for name, tied in ties.items():
        # Tied names change together. The base needs only one of them.
        value = whole(state[name])
        before = [old[alias] for alias in tied if alias in old]
        if is_fingerprint:
            digests[name] = digest(value)
            same = [old_digest == digests[name] for old_digest in before]
        else:
            same = [_is_same(old_value, value) for old_value in before]
        if not before or not all(same):
            changed.update(tied)

    # A quantised weight is stored as codes, small numbers that mean nothing without their scales.
    quantised: set[str] = set()
    for codes, scales in scales_by_codes(state).items():
        quantised.update([codes, *scales])
        # A scale that is a parameter or a buffer can be loaded alone. Any other needs its codes.
        attached = [name for name in scales if name not in paths.by_name]
        if not changed.isdisjoint([codes, *attached]):
            changed.update([codes, *scales])

    if compact:
        return _compact_changes(state, old, ties, changed, quantised, digests)
    return {name: _copy(whole(value)) for name, value in state.items() if name in changed}


def _compact_changes(
    state: Mapping[str, Any],
    old: Mapping[str, Any],
    ties: dict[str, list[str]],
    changed: set[str],
    quantised: set[str],
    digests: dict[str, str],
) -> dict[str, Tensor]:
    """Leave out each entry of `state`, or store some of its rows, or store all of it.

    Args:
        state: The model's `state_dict`.
        old: The base's values, or its hashes if it is a fingerprint.
        ties: The first key of each distinct entry, with all the keys that it has.
        changed: The keys that have to be stored.
        quantised: The keys of quantised weights and their scales, which are never stored by rows.
        digests: The hashes of the model's values that are known already.
    """
    writer = Writer()
    for name, tied in ties.items():
        value = whole(state[name])
        old_value = next((whole(old[alias]) for alias in tied if alias in old), None)
        if changed.isdisjoint(tied):
            writer.omit(tied, value, digests.get(name))
            continue
        rows = None
        if name not in quantised:
            rows = few_changed_rows(old_value, value)
        if rows is None:
            writer.store(tied, _copy(value))
        else:
            writer.store_rows(tied, value, rows)
    return writer.result()


def _is_fingerprint(base: Source) -> bool:
    return isinstance(base, Mapping) and all(isinstance(value, str) for value in base.values())


def _warn_if_unrelated(old: Mapping[str, Any], state: Mapping[str, Any], paths: Paths) -> None:
    """Warn if the base and the model have no name in common."""
    if not old or not state or not old.keys().isdisjoint(state):
        return
    guess = guess_prefix(old, paths)
    hint = ""
    if guess.hits:
        hint = f" load_weights may read this base with rename={guess.rename!r}."
    warn(
        "The base has none of the model's names, so everything counts as changed. Take a "
        "fingerprint of this very model before it trains, after adding adapters or any other "
        f"call that renames its parts.{hint}"
    )


def _values_of(base: Source, paths: Paths) -> dict[str, Any]:
    """The weights of a base that is no fingerprint, under the model's names."""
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
        # A key that names no parameter or buffer, such as that of extra state, is never tied.
        entry = paths.objects[paths.by_name[name]] if name in paths.by_name else name
        ties.setdefault(entry, []).append(name)
    return {names[0]: names for names in ties.values()}


def _check_apart(paths: Paths, old: Mapping[str, Any]) -> None:
    """Refuse a base, `old`, that shares memory with the model and so changes with it.

    Frozen tensors are checked too, since they may have trained before they were frozen.
    """
    shared = [
        name
        for name, tensor in paths.tensors().items()
        if any(_share_memory(tensor, old.get(alias)) for alias in paths.names_of(tensor))
    ]
    if shared:
        raise FreezableError(
            f"The base shares memory with {listing(shared)}, so it changes with the model, and no "
            "change would show. Take fingerprint(model) before training, or pass the saved file."
        )


def _share_memory(tensor: Tensor, other: object) -> bool:
    if other is tensor:
        return True
    return isinstance(other, Tensor) and bool(pairs_sharing_memory([tensor, other]))


def _copy(value: Any) -> Any:
    """A copy that safetensors takes: contiguous, and in memory of its own."""
    if not isinstance(value, Tensor):
        return copy.deepcopy(value)
    if is_ordinary(value):
        return value.detach().clone(memory_format=torch.contiguous_format)
    return value.detach().clone()


def _is_same(old: Any, new: Any) -> bool:
    """Whether `old` has the bits of `new`, once `load_weights` has converted it."""
    old = whole(old)
    if are_comparable(old, new):  # row by row, which avoids converting a large table at once
        return len(old) == len(new) and differing_rows(old, new, 0) == []
    if isinstance(old, Tensor) and isinstance(new, Tensor) and not is_wrapper_subclass(old):
        are_floats = old.is_floating_point() and new.is_floating_point()
        if are_floats:
            old = old.to(new.dtype)
    return digest(old) == digest(new)
