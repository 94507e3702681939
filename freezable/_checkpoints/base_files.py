"""Finding a model's tensors in the files that it came from.

A pretrained file seldom has the names of the model that trains. That model may keep the pretrained
part under `backbone`, or have adapters around its layers. So names only suggest where to look. A
tensor counts as found once its values have been compared, and a wrong suggestion costs only time.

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
from .rows import can_compare_by_rows, common_rows_match_except
from .source import read_weights


@extension_point
def pretrained_files(paths: Paths) -> list[Path]:
    """The files or folders on this machine that a library may have built the model from.

    transformers' integration lists the places that `from_pretrained` may have read.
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
    """Convert a file's `values` as a library would on loading, and yield each name and tensor.

    A library may rename, fuse or split the saved tensors, so a search of a base has to try the
    converted tensors too. transformers' integration converts them as `from_pretrained` would.
    """
    return ()


def candidates_in(base: Path, paths: Paths, keys: Iterable[str]) -> Iterator[tuple[str, Tensor]]:
    """Pair each of the model's `keys` with every tensor in `base` that has a similar name.

    The key and the saved name must be equal, apart from a prefix that only one of them has. A base
    that cannot be read gives no pairs.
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
        #: The keys by their name, which omits what wrappers add, such as DDP's "module.".
        self._by_name: dict[str, list[str]] = {}
        #: The keys by each ending of that name. "fc.bias" is listed under "fc.bias" and "bias".
        self._by_ending: dict[str, list[str]] = {}
        for key in keys:
            name = key_without_adapter_wrappers(strip_all_wrappers(key))
            self._by_name.setdefault(name, []).append(key)
            for ending in _endings(name):
                self._by_ending.setdefault(ending, []).append(key)

    def keys_like(self, saved_name: str) -> list[str]:
        """The keys that end with the saved name, and then the keys that the saved name ends with.

        For the saved "bert.fc.bias", these may be "backbone.bert.fc.bias" and then "fc.bias".
        """
        name = key_without_adapter_wrappers(strip_all_wrappers(saved_name))
        keys = list(self._by_ending.get(name, ()))
        for shorter_name in _endings(name)[1:]:
            keys += self._by_name.get(shorter_name, ())
        return keys


def _tensors_in(base: Path, paths: Paths) -> Iterator[tuple[str, Any]]:
    """A base's values as they are saved, and then as a library would convert them.

    An error in reading ends the iteration silently, so the remaining tensors count as not found.
    """
    with contextlib.suppress(FreezableError):
        values = read_weights(base, paths, convert=False).values
        yield from values.items()
        yield from converted_tensors(values, paths)


def _endings(name: str) -> list[str]:
    """A name with ever more leading parts dropped: "a.b.c", "b.c" and "c" for "a.b.c"."""
    parts = name.split(".")
    return [".".join(parts[start:]) for start in range(len(parts))]


@dataclass(frozen=True)
class Omittable:
    """A tensor that a checkpoint may leave out, apart from any rows that it has to store."""

    #: The model's keys for the tensor. A tied tensor has several.
    keys: list[str]
    value: Tensor
    #: The rows that the checkpoint has to store, or None if it may leave out the whole tensor.
    rows_to_store: list[int] | None
    #: The hash of the tensor without `rows_to_store`, as the checkpoint's manifest lists it.
    omitted_hash: str

    @property
    def identity(self) -> tuple[str, str]:
        """The tensor's first key and its hash. `BaseFiles` remembers search results by this pair.

        The hash alone would not do. Say that "a.bias" and "b.bias" are both all zeros, and a base
        has only "a.bias". "b.bias" must not count as found, because a load searches by name.
        """
        return self.keys[0], self.omitted_hash

    def limited_to_rows_in(self, match: "BaseMatch") -> "Omittable":
        """A copy that leaves out only the rows that a base has, and stores all other rows."""
        return replace(self, rows_to_store=match.rows_to_store, omitted_hash=match.omitted_hash)


class BaseMatch(NamedTuple):
    """How much of a tensor a base has. Unlike an `Omittable`, it does not keep the tensor alive."""

    file_name: str
    #: The rows that a checkpoint has to store, which include any rows that the file lacks.
    rows_to_store: list[int] | None
    #: The hash of the tensor without `rows_to_store`.
    omitted_hash: str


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

    def search_and_remember(self, omittables: Iterable[Omittable], paths: Paths) -> None:
        """Search the files for these tensors, and keep the results for `remembered_match`.

        A tensor that was searched for before is skipped, unless the files have changed since.
        """
        self._forget_if_files_changed()
        new = [omittable for omittable in omittables if omittable.identity not in self._searched]
        for base in self._bases:
            unmatched = [omittable for omittable in new if omittable.identity not in self._matches]
            if unmatched:
                self._matches.update(_find_matches(base, paths, unmatched))
        self._searched.update(omittable.identity for omittable in new)

    def remembered_match(self, omittable: Omittable) -> BaseMatch | None:
        """Where `search_and_remember` has found this tensor, or None if it has not."""
        return self._matches.get(omittable.identity)

    def _forget_if_files_changed(self) -> None:
        stamps = [_modification_stamp(base) for base in self._bases]
        if stamps != self._stamps:
            self._stamps = stamps
            self._searched.clear()
            self._matches.clear()


def _find_matches(
    base: Path, paths: Paths, omittables: list[Omittable]
) -> dict[tuple[str, str], BaseMatch]:
    """Search one base for these tensors. Returns the matches by `Omittable.identity`."""
    by_key = {key: omittable for omittable in omittables for key in omittable.keys}
    found: dict[tuple[str, str], Omittable] = {}
    for key, saved in candidates_in(base, paths, by_key):
        omittable = by_key[key]
        if omittable.identity not in found:
            confirmed = _confirm_against_saved(omittable, saved)
            if confirmed is not None:
                found[omittable.identity] = confirmed
        del saved  # a conversion may have built this tensor, so free it before the next is built
    if not found:
        return {}
    file_name = weights_file_at(base).name
    return {
        identity: BaseMatch(file_name, confirmed.rows_to_store, confirmed.omitted_hash)
        for identity, confirmed in found.items()
    }


def _confirm_against_saved(omittable: Omittable, saved: Tensor) -> Omittable | None:
    """Check that `saved`, a tensor in a base, has the values that a checkpoint would leave out.

    Returns `omittable`, with any rows that `saved` lacks added to its `rows_to_store`. Returns None
    if `saved` has other values, or lacks too many rows.
    """
    # Where rows cannot be compared, as in a scalar, `saved` has to match the whole tensor. That
    # always fails if there are `rows_to_store`, since `omitted_hash` covers only the other rows.
    if not can_compare_by_rows(saved, omittable.value):
        return omittable if _is_same_by_hash(omittable, saved) else None
    # Compare the rows that both tensors have. Those that the checkpoint stores anyway may differ.
    if not common_rows_match_except(saved, omittable.value, set(omittable.rows_to_store or ())):
        return None
    return _with_new_rows_stored(omittable, num_saved_rows=len(saved))


def _is_same_by_hash(omittable: Omittable, saved: Tensor) -> bool:
    """Whether `saved` has the tensor's shape and hash, once it is in the tensor's dtype."""
    if saved.shape != omittable.value.shape:
        return False
    return manifest_hash(saved, dtype=omittable.value.dtype) == omittable.omitted_hash


def _with_new_rows_stored(omittable: Omittable, num_saved_rows: int) -> Omittable | None:
    """Add to `rows_to_store` the rows that a table has gained since the base was saved.

    An embedding table gains rows when tokens are added. Returns None if the new rows outnumber the
    saved rows, as they are then too many to repeat in each checkpoint.
    """
    stored_anyway = set(omittable.rows_to_store or ())
    new_rows = set(range(num_saved_rows, len(omittable.value))) - stored_anyway
    if not new_rows:
        return omittable
    if len(new_rows) > num_saved_rows:
        return None
    rows = sorted(stored_anyway | new_rows)
    omitted_hash = manifest_hash(omittable.value, except_rows=rows)
    return replace(omittable, rows_to_store=rows, omitted_hash=omitted_hash)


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
