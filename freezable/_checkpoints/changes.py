"""Saving only what fine-tuning has changed.

Saving the parameters that have `requires_grad` is not enough. It misses BatchNorm's statistics, and
layers that trained and were frozen again. So we compare values with those of the base, or with
their hashes, which take no memory to keep.

The *base* is the model before it trained. `paths` lists the model's modules and tensors by name.
"""

import copy
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._errors import FreezableError, check_type, listing, warn
from .._memory.hashes.digest import digest
from .._torch.paths import Paths
from .._torch.tensors import has_no_values, is_ordinary, is_wrapper_subclass, pairs_sharing_memory
from .._torch.tree import Tree
from .compact import CompactWriter
from .names import guess_prefix
from .quantised import scales_by_codes
from .rows import can_compare_by_rows, have_equal_rows, rows_worth_storing_alone
from .source import (
    Source,
    builders_of_unsaved_tensors,
    check_not_offloaded,
    gather_if_sharded,
    read_weights,
    state_without_wrappers,
)


def _comparable_state(module: nn.Module) -> tuple[dict[str, Any], Paths]:
    """The model's `state_dict` and paths. A model that lacks some of its values is refused."""
    paths = Paths.of_tree(Tree(module), buffers=True)
    check_not_offloaded(paths)  # an offloaded tensor is only a placeholder for its values
    # The keys leave out wrappers such as DDP, so that they match those of an unwrapped base.
    state = state_without_wrappers(module).values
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
    return {name: digest(gather_if_sharded(value)) for name, value in state.items()}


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
        compact: Make the result smaller and safer. It stores a tied tensor once. If at most half
            of a tensor's rows have changed, it stores only those rows, unless `base` is a
            fingerprint. It also has hashes of all that it leaves out, so `load_weights` refuses a
            model with another base. `load_state_dict` cannot read it.

    Returns:
        A copy of each parameter and buffer that differs from `base`, or is absent from it.

    Raises:
        FreezableError: If `base` shares memory with the model, or is itself compact. Also if a
            tensor of the model is lazy, offloaded or on the meta device.
    """
    check_type("compact", compact, bool)
    state, paths = _comparable_state(module)
    entries = _entries_beside_base(state, paths, base)
    changed = {key for entry in entries if _has_changed(entry) for key in entry.keys}
    # A quantised weight is stored as codes and scales, which may have to be saved together.
    scales_of = scales_by_codes(state)
    changed = _with_codes_and_scales(changed, scales_of, paths)
    if compact:
        return _compact_changes(entries, changed, scales_of)
    return {
        key: _copy_for_saving(gather_if_sharded(value))
        for key, value in state.items()
        if key in changed
    }


class _Entry(NamedTuple):
    """One distinct value of the model's `state_dict`, and what the base has for it."""

    #: A tied tensor has several keys.
    keys: list[str]
    value: Any
    #: The values that the base has under `keys`. A fingerprint has none.
    base_values: list[Any]
    #: The digests that the base has under `keys`. Only a fingerprint has any.
    base_digests: list[str]
    #: The digest of `value` if the base is a fingerprint, and otherwise None.
    digest: str | None


def _entries_beside_base(state: Mapping[str, Any], paths: Paths, base: Source) -> list[_Entry]:
    """Read and check the base, and pair each distinct value in `state` with what the base has."""
    is_fingerprint = _is_fingerprint(base)
    base_state: Mapping[str, Any]
    if is_fingerprint:
        assert isinstance(base, Mapping)
        base_state = base
    else:
        base_state = _read_base_values(base, paths)
    _refuse_shared_memory(base_state, paths)
    _warn_if_unrelated(base_state, state, paths)
    # Saved weights may lack tensors that a library computes when it builds the model, so add those.
    # A fingerprint has them already. An empty base stays empty, so that every tensor counts as new.
    if base_state and not is_fingerprint:
        base_state = _with_unsaved_tensors(base_state, paths)

    entries = []
    for keys in _group_tied_keys(state, paths):
        value = state[keys[0]]
        in_base = [base_state[key] for key in keys if key in base_state]
        if is_fingerprint:
            own_digest = digest(gather_if_sharded(value))
            entry = _Entry(keys, value, base_values=[], base_digests=in_base, digest=own_digest)
        else:
            entry = _Entry(keys, value, base_values=in_base, base_digests=[], digest=None)
        entries.append(entry)
    return entries


def _with_unsaved_tensors(base_state: Mapping[str, Any], paths: Paths) -> dict[str, Any]:
    """Add to the base's values the tensors that a library computes anew and never saves.

    A table of sinusoidal positions, say, may be in no pretrained file. Without its values in the
    base, the table would count as new and would be saved with every set of changes.
    """
    builders = builders_of_unsaved_tensors(paths)
    rebuilt = {name: build() for name, build in builders.items() if name not in base_state}
    return {**rebuilt, **base_state}


def _has_changed(entry: _Entry) -> bool:
    """Whether the base has none of the entry's keys, or has another value under any of them."""
    if entry.digest is not None:
        matches = [old_digest == entry.digest for old_digest in entry.base_digests]
    else:
        value = gather_if_sharded(entry.value)
        matches = [_is_same_once_loaded(old_value, value) for old_value in entry.base_values]
    return not matches or not all(matches)


def _with_codes_and_scales(
    changed: set[str], scales_of: Mapping[str, list[str]], paths: Paths
) -> set[str]:
    """The changed keys, and the keys of quantised weights that have to be saved with them.

    A quantised weight is stored as *codes*, small numbers that mean nothing without their scales.
    `scales_of` looks like `{"fc.weight": ["fc.weight_scale"]}`. Changed codes are saved with all
    their scales. A changed scale is saved alone if it is a parameter or a buffer. Any other scale,
    such as bitsandbytes' "fc.weight.absmax", cannot load alone, so the whole group is saved.
    """
    to_save = set(changed)
    for codes, scales in scales_of.items():
        scales_needing_codes = [scale for scale in scales if not _can_load_alone(scale, paths)]
        if codes in to_save or any(scale in to_save for scale in scales_needing_codes):
            to_save.update([codes, *scales])
    return to_save


def _can_load_alone(scale_key: str, paths: Paths) -> bool:
    """Whether a scale can be loaded without its codes, because it is a parameter or a buffer."""
    return scale_key in paths.by_name


def _compact_changes(
    entries: list[_Entry], changed: set[str], scales_of: Mapping[str, list[str]]
) -> dict[str, Tensor]:
    """Store the entries that have a `changed` key, and only a hash of each other entry.

    If few rows of a tensor differ from the base's values, only those rows are stored. A tensor is
    stored whole if the base has no values for it, as with a new layer or a fingerprint. A quantised
    weight and its scales belong together, so they are stored whole too. `scales_of` maps the key of
    each such weight to the keys of its scales.
    """
    quantised = {key for codes, scales in scales_of.items() for key in (codes, *scales)}
    writer = CompactWriter()
    for entry in entries:
        value = gather_if_sharded(entry.value)
        # For a tied tensor, the base has a value under each key. We compare rows with the first.
        old_value = gather_if_sharded(entry.base_values[0]) if entry.base_values else None
        if changed.isdisjoint(entry.keys):
            writer.omit(entry.keys, value, known_hash=entry.digest)
            continue
        may_store_rows = old_value is not None and entry.keys[0] not in quantised
        rows = rows_worth_storing_alone(old_value, value) if may_store_rows else None
        if rows is None:
            writer.store(entry.keys, _copy_for_saving(value))
        else:
            writer.store_rows(entry.keys, value, rows)
    return writer.result()


def _is_fingerprint(base: Source) -> bool:
    return isinstance(base, Mapping) and all(isinstance(value, str) for value in base.values())


def _warn_if_unrelated(
    base_state: Mapping[str, Any], state: Mapping[str, Any], paths: Paths
) -> None:
    """Warn if the base and the model have no name in common."""
    if not base_state or not state or not base_state.keys().isdisjoint(state):
        return
    # The names may differ only by a prefix, such as "net.". If so, suggest how to add or drop it.
    guess = guess_prefix(base_state, paths)
    hint = ""
    if guess.hits > 0:  # the number of tensors that would then match
        hint = f" load_weights may read this base with rename={guess.rename!r}."
    warn(
        "The base has none of the model's names, so everything counts as changed. Take a "
        "fingerprint of this very model before it trains, after adding adapters or any other "
        f"call that renames its parts.{hint}"
    )


def _read_base_values(base: Source, paths: Paths) -> dict[str, Any]:
    """The weights of a base that is no fingerprint, under the model's names."""
    weights = read_weights(base, paths)
    if weights.is_compact:
        raise FreezableError(
            "The base is itself compact changes, which lack the values to compare with. Load them "
            "into a model, and pass that model or its fingerprint."
        )
    return weights.values


def _group_tied_keys(state: Mapping[str, Any], paths: Paths) -> list[list[str]]:
    """The keys, grouped by the parameter or buffer that they name."""
    groups: dict[object, list[str]] = {}
    for key in state:
        # A key that names no parameter or buffer, such as that of extra state, is never tied.
        identity = paths.objects[paths.by_name[key]] if key in paths.by_name else key
        groups.setdefault(identity, []).append(key)
    return list(groups.values())


def _refuse_shared_memory(base_state: Mapping[str, Any], paths: Paths) -> None:
    """Refuse a base that shares memory with the model and so changes with it.

    Frozen tensors are checked too, since they may have trained before they were frozen.
    """
    shared = [
        name
        for name, tensor in paths.tensors().items()
        if any(_share_memory(tensor, base_state.get(alias)) for alias in paths.names_of(tensor))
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


def _copy_for_saving(value: Any) -> Any:
    """A copy of a value of the `state_dict`, in memory of its own.

    An ordinary tensor is made contiguous, as safetensors requires. A special tensor, such as a
    sparse or quantised one, keeps its layout.
    """
    if not isinstance(value, Tensor):
        return copy.deepcopy(value)
    if is_ordinary(value):
        return value.detach().clone(memory_format=torch.contiguous_format)
    return value.detach().clone()


def _is_same_once_loaded(old: Any, new: Any) -> bool:
    """Whether the base's value `old` would equal the model's value `new` bit for bit, once loaded.

    Loading converts a floating-point tensor to the model's dtype, so the comparison does that too.
    """
    old = gather_if_sharded(old)
    if can_compare_by_rows(old, new):  # going by rows avoids converting a large table at once
        return have_equal_rows(old, new)
    # The rest, such as scalars, quantised weights and extra state, are compared by digest.
    # Do not convert a wrapper subclass, such as a quantised tensor. It may report a float dtype,
    # but it keeps its data in inner tensors, and `digest` hashes those as they are.
    if _is_float_tensor(old) and _is_float_tensor(new) and not is_wrapper_subclass(old):
        old = old.to(new.dtype)
    return digest(old) == digest(new)


def _is_float_tensor(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()
