"""The stored format of compact changes: a flat dict of tensors, one of which lists the others.

*Compact changes* store only what differs from the *base*, which is the model before it trained.

The tensor under `MANIFEST` holds bytes. The first is the format's version, and the rest is JSON,
compressed with zlib. That is a list with an object for each distinct entry of the `state_dict`:

- `names`: its keys. A tied tensor has several.
- `dtype` and `shape`: those of the whole tensor. A module's extra state may have neither.
- `omitted`: a hash of what was left out. It is absent if the entry is stored whole, under its
  first name.
- `rows`: present if only these rows are stored, under the first name followed by `:rows`.
- `stored`: a hash of the tensor that is stored, by which damage shows.

Version 2, which the trainers' callbacks write, also says which file holds what was left out:

- `shared`: the name of a file that the run's checkpoints share. It has the tensor under the hash
  in `omitted`.
- `base`: the name that the base's file had. It is only quoted in messages.

A string may stand under the name of a tensor that is left out, to stop a loader that does not mind
missing keys. It is ignored here.
"""

import json
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._errors import FreezableError, check_version
from .._memory.hashes.digest import digest
from .._torch.tensors import is_ordinary
from .rows import as_dtype, hash_of_other_rows, take_rows
from .shared import is_shared_name

#: `load_state_dict` reports this key as unexpected, so the key itself says what to do.
MANIFEST = "freezable:read_with_load_weights"
#: The versions of the format. The first is written where it suffices, for older releases to read.
WITHOUT_FILES = 1
WITH_FILES = 2
_ROWS = ":rows"
_HASH_LENGTH = 16
#: In bytes, once decompressed. A damaged file must not be able to fill the memory.
_LARGEST_MANIFEST = 1 << 30


def hash_of(
    value: Any, dtype: torch.dtype | None = None, except_rows: Sequence[int] | None = None
) -> str:
    """The manifest's hash of a value as it would be in `dtype`, without `except_rows`."""
    if except_rows is None:
        return digest(as_dtype(value, dtype))[:_HASH_LENGTH]
    return hash_of_other_rows(value, except_rows, dtype)[:_HASH_LENGTH]


class Writer:
    """Builds compact changes from the entries of a `state_dict`, each with all its names.

    A method's `**source` is `shared=` or `base=`, with the name of the file that holds what is left
    out. It becomes that field of the manifest.
    """

    def __init__(self, version: int = WITHOUT_FILES) -> None:
        self._version = version
        self._entries: list[dict[str, Any]] = []
        self._stored: dict[str, Any] = {}

    def omit(
        self, names: list[str], value: object, known_digest: str | None = None, **source: str
    ) -> None:
        """Leave a value out. Pass its hash if that is known, to save computing it again."""
        omitted = known_digest or hash_of(value)
        self._add(names, value, omitted=omitted[:_HASH_LENGTH], **source)

    def store(self, names: list[str], value: object) -> None:
        """Store a value whole."""
        self._stored[names[0]] = value
        if is_ordinary(value):
            self._add(names, value, stored=hash_of(value))
        else:  # no hash, as it may come back from a file in another form that means the same
            self._add(names, value)

    def store_rows(
        self,
        names: list[str],
        value: Tensor,
        rows: list[int],
        known_hash: str | None = None,
        **source: str,
    ) -> None:
        """Store these rows, and leave out the others. `known_hash` is the hash of the others."""
        taken = take_rows(value, rows)
        self._stored[names[0] + _ROWS] = taken
        omitted = (known_hash or hash_of(value, None, rows))[:_HASH_LENGTH]
        self._add(names, value, omitted=omitted, rows=rows, stored=hash_of(taken), **source)

    def _add(self, names: list[str], value: object, **fields: object) -> None:
        """Add an entry to the manifest."""
        if isinstance(value, Tensor) and not torch.nn.parameter.is_lazy(value):
            dtype = str(value.dtype).removeprefix("torch.")
            fields = {"dtype": dtype, "shape": list(value.shape), **fields}
        self._entries.append({"names": names, **fields})

    def result(self) -> dict[str, Any]:
        """The compact changes: the manifest, and all that is stored."""
        text = json.dumps(self._entries, separators=(",", ":"))
        data = bytearray([self._version]) + zlib.compress(text.encode(), 9)
        return {MANIFEST: torch.frombuffer(data, dtype=torch.uint8).clone(), **self._stored}


@dataclass(frozen=True, eq=False)
class Omitted:
    """Stands for a value of which compact changes hold nothing, or only some rows."""

    hash: str
    dtype: torch.dtype | None
    shape: tuple[int, ...] | None
    #: The rows that are stored, and their values.
    rows: list[int] | None = None
    values: Tensor | None = None
    #: The name of the shared file or of the base that holds the rest, if the manifest has one.
    shared: str | None = None
    base: str | None = None

    def is_in(self, value: object) -> bool:
        """Whether a value of the right shape has what was left out."""
        return hash_of(value, self.dtype, self.rows) == self.hash


def unpack(state: Mapping[str, Any], label: str) -> dict[str, Any]:
    """Each name with its value, or with an `Omitted`. `label` names the source in errors."""
    rest = dict(state)
    values: dict[str, Any] = {}
    try:
        for entry in _read_manifest(rest.pop(MANIFEST), label):
            names = entry["names"]
            if not (isinstance(names, list) and all(isinstance(name, str) for name in names)):
                raise ValueError(f"{names!r} is not a list of names")
            values.update(dict.fromkeys(names, _read_entry(entry, rest)))
    except FreezableError:  # it is a ValueError too, but has its own message
        raise
    except (ValueError, TypeError, LookupError, RecursionError, zlib.error) as error:
        raise FreezableError(
            f"{label} holds compact changes that are damaged, or were edited ({error}). Save or "
            "download them again, and store the dict as it is, without casting or filtering it."
        ) from error
    for key, value in rest.items():  # what the manifest does not account for
        is_placeholder = key in values and isinstance(value, str)
        if not is_placeholder:
            values[key] = value
    return values


def names_its_files(state: Any) -> bool:
    """Whether these are compact changes that say where to find what they leave out."""
    if not isinstance(state, Mapping):
        return False
    manifest = state.get(MANIFEST)
    if not isinstance(manifest, Tensor):
        return False
    return manifest.flatten()[:1].tolist() == [WITH_FILES]  # the first byte is the version


def _read_manifest(manifest: object, label: str) -> Any:
    """The list of entries that the manifest's bytes encode."""
    if not (is_ordinary(manifest) and manifest.dtype is torch.uint8):
        raise ValueError(f"{MANIFEST!r} is not a tensor of bytes")
    data = bytes(manifest.tolist())
    version = data[0]
    check_version(f"{label} holds compact changes that were written", version, WITH_FILES)
    stream = zlib.decompressobj()
    text = stream.decompress(data[1:], _LARGEST_MANIFEST)
    if version == 0 or not stream.eof:  # versions start at 1
        raise ValueError(f"{MANIFEST!r} is incomplete")
    return json.loads(text)


def _read_entry(entry: dict[str, Any], rest: dict[str, Any]) -> object:
    """What one entry of the manifest stands for. Its tensor is taken out of `rest`."""
    name = entry["names"][0]
    rows = entry.get("rows")
    # An entry is stored whole, or in some rows with the rest omitted, or is omitted whole.
    value = None
    if rows is not None:
        value = _take_stored(name + _ROWS, entry, rest)
    elif "omitted" not in entry:
        value = _take_stored(name, entry, rest)
    if "omitted" not in entry:
        return value
    if rows is None and "dtype" not in entry:  # a module's extra state
        return Omitted(entry["omitted"], None, None)

    dtype = vars(torch).get(entry["dtype"])
    shape = tuple(entry["shape"])
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"this version of torch has no dtype {entry['dtype']!r}")
    is_valid = all(type(length) is int and length >= 0 for length in shape)
    if is_valid and rows is not None:
        is_valid = _are_rows_of(shape, dtype, rows, value)
    if not is_valid:
        raise ValueError(f"the shape or the rows of {name!r} make no sense")
    shared = entry.get("shared")
    if shared is not None and not is_shared_name(shared):
        raise ValueError(f"{shared!r} is not the name of a shared file")
    return Omitted(entry["omitted"], dtype, shape, rows, value, shared, entry.get("base"))


def _take_stored(key: str, entry: dict[str, Any], rest: dict[str, Any]) -> Any:
    """Take a value out of `rest`, and check it against the hash in its entry."""
    if key not in rest:
        raise ValueError(f"{key!r} is missing")
    value = rest.pop(key)
    if "stored" in entry and hash_of(value) != entry["stored"]:
        raise ValueError(f"{key!r} has other values than were saved")
    return value


def _are_rows_of(shape: tuple[int, ...], dtype: torch.dtype, rows: Any, values: object) -> bool:
    """Whether `tensor[rows] = values` makes sense for a tensor of this shape and dtype."""
    return (
        isinstance(values, Tensor)
        and values.shape == (len(rows), *shape[1:])
        and values.dtype == dtype
        and all(type(row) is int and 0 <= row < shape[0] for row in rows)
    )
