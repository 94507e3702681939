"""Finding a model's tensors in the files that it came from.

A pretrained file seldom has the names of the model that trains: that may have it as `backbone`, or
have adapters around its layers. So names only suggest where to look. A tensor counts as found once
its values have been compared, and a wrong suggestion costs nothing but time.

Here a *base* is such a file, or its folder. `paths` lists the model's modules and tensors by name.
"""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from .._errors import FreezableError
from .._torch.extension_points import extension_point
from .._torch.paths import Paths
from .._torch.tensors import has_no_values
from .compact import manifest_hash
from .files import weights_file_at
from .names import strip_all_wrappers
from .rows import can_compare_by_rows, differ_only_in_rows
from .source import read_weights


@extension_point
def pretrained_files(paths: Paths) -> list[Path]:
    """The files or folders on this machine that a library may have built the model from.

    transformers' integration lists those that `from_pretrained` may have read.
    """
    return []


@extension_point
def key_without_adapter_wrappers(key: str) -> str:
    """A key of the model's `state_dict`, as it was before a library wrapped its layer.

    peft's integration drops the parts that peft adds, such as `.base_layer`.
    """
    return key


@extension_point
def converted_tensors(values: Mapping[str, Any], paths: Paths) -> Iterable[tuple[str, Any]]:
    """What a library would rename, fuse or split these saved values into, one at a time.

    transformers' integration converts them as `from_pretrained` would.
    """
    return ()


def candidates_in(base: Path, paths: Paths, keys: Iterable[str]) -> Iterator[tuple[str, Tensor]]:
    """Pair each of the model's `keys` with the tensors in `base` that may be the same one.

    Their names must be equal, apart from a prefix that only one of them has. A base that cannot be
    read gives no pairs.
    """
    index = _KeyIndex(keys)
    for saved_name, value in _tensors_in(base, paths):
        if not isinstance(value, Tensor) or has_no_values(value):
            continue
        for key in index.keys_like(saved_name):
            yield key, value
        del value  # `_tensors_in` may build each tensor anew, so free this one before the next


class _KeyIndex:
    """Finds the model's keys that equal a saved name, apart from a prefix that only one has."""

    def __init__(self, keys: Iterable[str]) -> None:
        self._by_name: dict[str, list[str]] = {}
        self._by_ending: dict[str, list[str]] = {}
        for key in keys:
            name = key_without_adapter_wrappers(strip_all_wrappers(key))
            self._by_name.setdefault(name, []).append(key)
            for ending in _endings(name):
                self._by_ending.setdefault(ending, []).append(key)

    def keys_like(self, saved_name: str) -> list[str]:
        """First the keys that end in the saved name, and then those that the saved name ends in."""
        name = key_without_adapter_wrappers(strip_all_wrappers(saved_name))
        keys = list(self._by_ending.get(name, ()))
        for shorter_name in _endings(name)[1:]:
            keys += self._by_name.get(shorter_name, ())
        return keys


def _tensors_in(base: Path, paths: Paths) -> Iterator[tuple[str, Any]]:
    """A base's values as they are saved, and then as a library would convert them.

    An error in reading just ends them, and the tensors that are left count as not found.
    """
    with contextlib.suppress(FreezableError):
        values = read_weights(base, paths, convert=False).values
        yield from values.items()
        yield from converted_tensors(values, paths)


def _endings(name: str) -> list[str]:
    """For "a.b.c", that is "a.b.c", "b.c" and "c"."""
    parts = name.split(".")
    return [".".join(parts[start:]) for start in range(len(parts))]


@dataclass(frozen=True)
class Omittable:
    """An unchanged tensor, which a checkpoint may leave out, whole or but for some rows."""

    #: The model's keys for it. A tied tensor has several.
    keys: list[str]
    value: Tensor
    #: The rows that the checkpoint has to store, or None if it may leave out the whole tensor.
    rows_to_store: list[int] | None
    #: The manifest's hash of what may be left out.
    hash: str

    @property
    def identity(self) -> tuple[str, str]:
        """The first key and the hash. The key matters, since a load looks for values by name."""
        return self.keys[0], self.hash


class BaseMatch(NamedTuple):
    """How much of a tensor a base has. It does not keep the tensor alive."""

    file_name: str
    #: As in `Omittable`, but with any rows that the file lacks among those to store.
    rows_to_store: list[int] | None
    hash: str


class BaseFiles:
    """Remembers which of the model's tensors some bases have, so that a save need not read them."""

    def __init__(self, bases: Iterable[Path]) -> None:
        self._bases = list(bases)
        self._stamps: list[object] = []
        #: The tensors that were searched for, and those that were found, by `Omittable.identity`.
        self._searched: set[tuple[str, str]] = set()
        self._matches: dict[tuple[str, str], BaseMatch] = {}

    def any_exists(self) -> bool:
        return any(base.exists() for base in self._bases)

    def search_and_remember(self, tensors: Iterable[Omittable], paths: Paths) -> None:
        """Search the files for these tensors, and keep the results for `remembered_match`.

        A tensor that was searched for before is skipped, unless the files have changed since.
        """
        self._forget_if_files_changed()
        new = [tensor for tensor in tensors if tensor.identity not in self._searched]
        for base in self._bases:
            unmatched = [tensor for tensor in new if tensor.identity not in self._matches]
            if unmatched:
                self._matches.update(_find_matches(base, paths, unmatched))
        self._searched.update(tensor.identity for tensor in new)

    def remembered_match(self, tensor: Omittable) -> BaseMatch | None:
        """Where `search_and_remember` has found this tensor, or None if it has not."""
        return self._matches.get(tensor.identity)

    def _forget_if_files_changed(self) -> None:
        stamps = [_modification_stamp(base) for base in self._bases]
        if stamps != self._stamps:
            self._stamps = stamps
            self._searched.clear()
            self._matches.clear()


def _find_matches(
    base: Path, paths: Paths, tensors: list[Omittable]
) -> dict[tuple[str, str], BaseMatch]:
    """Those of the tensors that this base has, by `Omittable.identity`."""
    by_key = {key: tensor for tensor in tensors for key in tensor.keys}
    found: dict[tuple[str, str], Omittable] = {}
    for key, candidate in candidates_in(base, paths, by_key):
        tensor = by_key[key]
        if tensor.identity not in found:
            narrowed = _narrowed_to_file(tensor, candidate)
            if narrowed is not None:
                found[tensor.identity] = narrowed
        del candidate  # it may have been built by conversion, so free it before the next one is
    if not found:
        return {}
    file_name = weights_file_at(base).name
    return {
        identity: BaseMatch(file_name, narrowed.rows_to_store, narrowed.hash)
        for identity, narrowed in found.items()
    }


def _narrowed_to_file(tensor: Omittable, in_file: Tensor) -> Omittable | None:
    """What may be left out of `tensor` because a file has `in_file`, or None if nothing may.

    If a table has grown since the file was saved, its new rows join those that have to be stored.
    """
    value = tensor.value
    if not can_compare_by_rows(in_file, value):  # as with scalars, which are compared by hash
        is_same = (
            in_file.shape == value.shape
            and manifest_hash(in_file, dtype=value.dtype) == tensor.hash
        )
        return tensor if is_same else None

    stored_anyway = set(tensor.rows_to_store or ())
    if not differ_only_in_rows(in_file, value, stored_anyway):
        return None
    rows_beyond_file = set(range(len(in_file), len(value))) - stored_anyway
    if not rows_beyond_file:
        return tensor
    if len(rows_beyond_file) > len(in_file):  # too many to repeat in each checkpoint
        return None
    rows = sorted(stored_anyway | rows_beyond_file)
    return replace(tensor, rows_to_store=rows, hash=manifest_hash(value, except_rows=rows))


def _modification_stamp(base: Path) -> object:
    """A value that changes when the base is written to, moved or deleted."""
    try:
        file = weights_file_at(base)
        files = [file]
        if file.suffix == ".json":  # an index, whose shards are beside it
            files = sorted(entry for entry in file.parent.iterdir() if entry.is_file())
        return [(entry, entry.stat().st_size, entry.stat().st_mtime_ns) for entry in files]
    except (OSError, FreezableError):
        return None
