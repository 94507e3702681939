"""Finding a model's tensors in the files that it came from.

A pretrained file seldom has the names of the model that trains: that may have it as `backbone`, or
have adapters around its layers. So names only suggest where to look. A tensor counts as found once
its values have been compared, and a wrong suggestion costs nothing but time.

Here a *base* is such a file, or its folder. `paths` lists the model's modules and tensors by name.
A `@extension_point` is a function that `_integrations` may answer for another library. Its body is
the default.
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
from .compact import hash_of
from .files import file_at
from .names import bare
from .rows import are_comparable, differing_rows
from .source import read_weights


@extension_point
def pretrained_files(paths: Paths) -> list[Path]:
    """The files or folders on this machine that a library may have built the model from."""
    return []


@extension_point
def name_before_adapters(key: str) -> str:
    """A key of the model's `state_dict`, as it was before a library wrapped its layer."""
    return key


@extension_point
def converted_tensors(values: Mapping[str, Any], paths: Paths) -> Iterable[tuple[str, Any]]:
    """What a library would rename, fuse or split these saved values into, one at a time."""
    return ()


def candidates_in(base: Path, paths: Paths, keys: Iterable[str]) -> Iterator[tuple[str, Tensor]]:
    """Pair each of the model's `keys` with the tensors in `base` that may be the same one.

    Their names must be equal, apart from a prefix that only one of them has. A base that cannot be
    read gives no pairs.
    """
    by_name: dict[str, list[str]] = {}
    by_ending: dict[str, list[str]] = {}
    for key in keys:
        name = name_before_adapters(bare(key))
        by_name.setdefault(name, []).append(key)
        for ending in _endings(name):
            by_ending.setdefault(ending, []).append(key)

    for name, value in _tensors_in(base, paths):
        if not isinstance(value, Tensor) or has_no_values(value):
            continue
        name = name_before_adapters(bare(name))
        # First the model's names that end in the file's, then those that the file's ends in.
        matches = list(by_ending.get(name, ()))
        for ending in _endings(name)[1:]:
            matches += by_name.get(ending, ())
        for key in matches:
            yield key, value
        del value  # a fused tensor is freed before the next one is made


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
class Unchanged:
    """A tensor that a checkpoint may leave out, whole or but for some rows."""

    #: The model's keys for it. A tied tensor has several.
    keys: list[str]
    value: Tensor
    #: The rows that have to be stored, and a hash of the rest.
    rows: list[int] | None
    hash: str

    @property
    def identity(self) -> tuple[str, str]:
        """The first key and the hash. The key matters, since a load looks for values by name."""
        return self.keys[0], self.hash


class _Found(NamedTuple):
    """Where a tensor was found."""

    file_name: str
    #: The rows that the file lacks, and a hash of the rest.
    rows: list[int] | None
    hash: str


class BaseFiles:
    """Remembers what some files hold, so that a save need not read them again."""

    def __init__(self, bases: Iterable[Path]) -> None:
        self._bases = list(bases)
        self._stamps: list[object] = []
        #: The tensors that were looked for, and those that were found, by `Unchanged.identity`.
        self._compared: set[tuple[str, str]] = set()
        self._found: dict[tuple[str, str], _Found] = {}

    @property
    def exist(self) -> bool:
        return any(base.exists() for base in self._bases)

    def compare(self, tensors: Iterable[Unchanged], paths: Paths) -> None:
        """Search the files for these tensors, and keep the results for `lookup`.

        A tensor that was looked for before is skipped, unless the files have changed since.
        """
        stamps = [_stamp(base) for base in self._bases]
        if stamps != self._stamps:
            self._stamps = stamps
            self._compared.clear()
            self._found.clear()

        new = [tensor for tensor in tensors if tensor.identity not in self._compared]
        for base in self._bases:
            lacking = [tensor for tensor in new if tensor.identity not in self._found]
            wanted = {key: tensor for tensor in lacking for key in tensor.keys}
            if wanted:
                self._search(base, paths, wanted)
        self._compared.update(tensor.identity for tensor in new)

    def _search(self, base: Path, paths: Paths, wanted: dict[str, Unchanged]) -> None:
        """Note which of the wanted tensors this base has."""
        file_name = None
        for key, candidate in candidates_in(base, paths, wanted):
            tensor = wanted[key]
            part = None
            if tensor.identity not in self._found:
                part = _part_in(candidate, tensor)
            del candidate  # a fused tensor is freed before the next one is made
            if part is not None:
                file_name = file_name or file_at(base).name
                self._found[tensor.identity] = _Found(file_name, part.rows, part.hash)

    def lookup(self, tensor: Unchanged) -> tuple[str, Unchanged] | None:
        """The name of the file in which `compare` found `tensor`, or None if it found none.

        With the name comes a copy of `tensor`, whose `rows` include those that the file lacks.
        """
        if tensor.identity not in self._found:
            return None
        found = self._found[tensor.identity]
        return found.file_name, replace(tensor, rows=found.rows, hash=found.hash)


def _part_in(candidate: Tensor, tensor: Unchanged) -> Unchanged | None:
    """What may be left out of `tensor` because a file has `candidate`, or None if nothing may.

    If a table has grown since the file was saved, its new rows join those that have to be stored.
    """
    value = tensor.value
    if not are_comparable(candidate, value):  # not row by row, as for a scalar
        is_same = candidate.shape == value.shape and hash_of(candidate, value.dtype) == tensor.hash
        return tensor if is_same else None

    # The file may differ only in the rows that the checkpoint stores anyway.
    stored = set(tensor.rows or ())
    differing = differing_rows(candidate, value, len(stored))
    if differing is None or not stored.issuperset(differing):
        return None
    added = set(range(len(candidate), len(value))) - stored
    if not added:
        return tensor
    if len(added) > len(candidate):  # too many to repeat in each checkpoint
        return None
    rows = sorted(stored | added)
    return replace(tensor, rows=rows, hash=hash_of(value, except_rows=rows))


def _stamp(base: Path) -> object:
    """A value that changes when the base is written to, moved or deleted."""
    try:
        file = file_at(base)
        files = [file]
        if file.suffix == ".json":  # an index, whose shards are beside it
            files = sorted(entry for entry in file.parent.iterdir() if entry.is_file())
        return [(entry, entry.stat().st_size, entry.stat().st_mtime_ns) for entry in files]
    except (OSError, FreezableError):
        return None
