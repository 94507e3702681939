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
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._errors import FreezableError, check_version
from .._memory.hashes.digest import digest
from .._torch.tensors import is_ordinary
from .rows import cast_if_float, hash_of_other_rows, take_rows
from .shared import is_shared_name

#: The key of the manifest. It is worded as advice, since a user who passes compact changes to
#: `load_state_dict` sees this key in the error about unexpected keys.
MANIFEST = "freezable:read_with_load_weights"
#: The versions of the format. Version 1 is written where it suffices, for older releases to read.
VERSION_WITHOUT_FILE_NAMES = 1
VERSION_WITH_FILE_NAMES = 2
_ROWS_SUFFIX = ":rows"
_HASH_LENGTH = 16
#: The most bytes that are decompressed, so that a damaged file cannot fill the memory.
_LARGEST_MANIFEST = 1 << 30


def manifest_hash(
    value: Any, *, dtype: torch.dtype | None = None, except_rows: Sequence[int] | None = None
) -> str:
    """Hash a value, and shorten the hash to the length that the manifest stores.

    With a float `dtype`, a float tensor is cast to it first. With `except_rows`, the rows that have
    those numbers are left out of the hash.
    """
    if except_rows is None:
        return digest(cast_if_float(value, dtype))[:_HASH_LENGTH]
    return hash_of_other_rows(value, except_rows, dtype)[:_HASH_LENGTH]


class Location(NamedTuple):
    """The name of the file that holds what is left out. At most one of the two is set."""

    shared_file: str | None = None
    base_file: str | None = None

    def manifest_fields(self) -> dict[str, str]:
        fields = {"shared": self.shared_file, "base": self.base_file}
        return {field: name for field, name in fields.items() if name is not None}


#: The location of omitted values that no file holds. The model that loads them must have them.
IN_NO_FILE = Location()


class CompactWriter:
    """Builds compact changes from the entries of a `state_dict`, each with all its names."""

    def __init__(self, version: int = VERSION_WITHOUT_FILE_NAMES) -> None:
        self._version = version
        self._manifest_entries: list[dict[str, Any]] = []
        self._stored: dict[str, Any] = {}

    def omit(
        self,
        names: list[str],
        value: object,
        *,
        known_hash: str | None = None,
        location: Location = IN_NO_FILE,
    ) -> None:
        """Leave a value out. Pass its hash if that is known, to save computing it again."""
        omitted_hash = (known_hash or manifest_hash(value))[:_HASH_LENGTH]
        self._add_to_manifest(names, value, omitted=omitted_hash, **location.manifest_fields())

    def store(self, names: list[str], value: object) -> None:
        """Store a value whole. A plain, dense tensor also gets a hash, by which damage shows."""
        self._stored[names[0]] = value
        if is_ordinary(value):
            self._add_to_manifest(names, value, stored=manifest_hash(value))
        else:
            # Any other value, such as a module's extra state, gets no hash. Saving and loading may
            # change its form, and so its hash, which would then look like damage.
            self._add_to_manifest(names, value)

    def store_rows(
        self,
        names: list[str],
        value: Tensor,
        rows: list[int],
        *,
        known_hash: str | None = None,
        location: Location = IN_NO_FILE,
    ) -> None:
        """Store only these rows of a tensor. `known_hash` is the hash of the rows left out."""
        row_values = take_rows(value, rows)
        self._stored[names[0] + _ROWS_SUFFIX] = row_values
        omitted_hash = (known_hash or manifest_hash(value, except_rows=rows))[:_HASH_LENGTH]
        self._add_to_manifest(
            names,
            value,
            omitted=omitted_hash,
            rows=rows,
            stored=manifest_hash(row_values),
            **location.manifest_fields(),
        )

    def _add_to_manifest(self, names: list[str], value: object, **fields: object) -> None:
        """Add an entry with these fields, and with the dtype and shape if the value has them."""
        if isinstance(value, Tensor) and not torch.nn.parameter.is_lazy(value):
            dtype = str(value.dtype).removeprefix("torch.")
            fields = {"dtype": dtype, "shape": list(value.shape), **fields}
        self._manifest_entries.append({"names": names, **fields})

    def result(self) -> dict[str, Any]:
        """The compact changes: the manifest, and all that is stored."""
        text = json.dumps(self._manifest_entries, separators=(",", ":"))
        data = bytearray([self._version]) + zlib.compress(text.encode(), level=9)
        return {MANIFEST: torch.frombuffer(data, dtype=torch.uint8).clone(), **self._stored}


@dataclass(frozen=True, eq=False)
class Omitted:
    """Stands for a value of which compact changes hold nothing, or only some rows."""

    #: The hash of what was left out.
    hash: str
    #: The dtype and shape of the whole tensor. They are None for extra state that is no tensor.
    dtype: torch.dtype | None
    shape: tuple[int, ...] | None
    #: The numbers of the rows that are stored, if any, and their values.
    stored_rows: list[int] | None = None
    stored_values: Tensor | None = None
    #: The name of the shared file or of the base that holds the rest, if the manifest has one.
    shared_file: str | None = None
    base_file: str | None = None

    def hash_matches(self, value: object) -> bool:
        """Whether a value of the right shape has what was left out. Stored rows do not count."""
        return manifest_hash(value, dtype=self.dtype, except_rows=self.stored_rows) == self.hash


def unpack(state: Mapping[str, Any], label: str) -> dict[str, Any]:
    """Decode compact changes into a dict that has each name with its value, or with an `Omitted`.

    Items that were added to `state` after it was saved are in the result too. `label` names the
    source in errors.
    """
    unread = dict(state)
    values: dict[str, Any] = {}
    try:
        for entry in _read_manifest(unread.pop(MANIFEST), label):
            names = _checked_names(entry)
            value = _pop_entry(entry, unread)
            values.update(dict.fromkeys(names, value))
    except FreezableError:  # this error is a ValueError too, but has to keep its own message
        raise
    except (ValueError, TypeError, LookupError, RecursionError, zlib.error) as error:
        raise FreezableError(
            f"{label} holds compact changes that are damaged, or were edited ({error}). Save or "
            "download them again, and store the dict as it is, without casting or filtering it."
        ) from error
    return {**values, **_added_after_saving(unread, names_in_manifest=values.keys())}


def _added_after_saving(
    unread: dict[str, Any], names_in_manifest: Container[str]
) -> dict[str, Any]:
    """The items that were put into compact changes beside those that the manifest describes.

    Such an item is loaded like any other, even in the place of an omitted value. The exception is a
    string under a name that the manifest lists. We put that string there ourselves, so that a plain
    `load_state_dict(strict=False)` raises instead of silently skipping the omitted tensor.
    """
    return {
        key: value
        for key, value in unread.items()
        if not (key in names_in_manifest and isinstance(value, str))
    }


def is_compact_with_file_names(state: Any) -> bool:
    """Whether these are compact changes that say where to find what they leave out."""
    if not isinstance(state, Mapping):
        return False
    manifest = state.get(MANIFEST)
    if not isinstance(manifest, Tensor):
        return False
    version_byte = manifest.flatten()[:1].tolist()  # a slice, as a damaged manifest may be empty
    return version_byte == [VERSION_WITH_FILE_NAMES]


def _read_manifest(manifest: object, label: str) -> Any:
    """The list of entries that the manifest's bytes encode."""
    if not (is_ordinary(manifest) and manifest.dtype is torch.uint8):
        raise ValueError(f"{MANIFEST!r} is not a tensor of bytes")
    data = bytes(manifest.tolist())
    version = data[0]
    # Refuse a newer version than we can read. The string is the beginning of the error message.
    check_version(
        f"{label} holds compact changes that were written", version, VERSION_WITH_FILE_NAMES
    )
    stream = zlib.decompressobj()
    text = stream.decompress(data[1:], _LARGEST_MANIFEST)
    is_cut_short = not stream.eof  # the data ended early, or the text exceeds the limit
    if version == 0 or is_cut_short:  # versions start at 1, so a 0 is damage too
        raise ValueError(f"{MANIFEST!r} is incomplete")
    return json.loads(text)


def _checked_names(entry: dict[str, Any]) -> list[str]:
    names = entry["names"]
    if not (isinstance(names, list) and all(isinstance(name, str) for name in names)):
        raise ValueError(f"{names!r} is not a list of names")
    return names


def _pop_entry(entry: dict[str, Any], unread: dict[str, Any]) -> object:
    """Return the value or the `Omitted` that an entry of the manifest stands for.

    If the entry has a stored value or stored rows, they are taken out of `unread`.
    """
    name = entry["names"][0]
    has_stored_rows = entry.get("rows") is not None
    stored_key = name + _ROWS_SUFFIX if has_stored_rows else name
    is_stored_whole = "omitted" not in entry
    if is_stored_whole:
        return _pop_stored(stored_key, entry, unread)
    if has_stored_rows:
        return _omitted_tensor(entry, stored_values=_pop_stored(stored_key, entry, unread))
    is_tensor = "dtype" in entry
    if is_tensor:
        return _omitted_tensor(entry, stored_values=None)
    return Omitted(entry["omitted"], dtype=None, shape=None)  # a module's extra state


def _omitted_tensor(entry: dict[str, Any], stored_values: Tensor | None) -> Omitted:
    """The `Omitted` for a tensor's entry. Raises `ValueError` if its fields make no sense."""
    dtype = vars(torch).get(entry["dtype"])  # "float32" gives `torch.float32`
    shape = tuple(entry["shape"])
    rows = entry.get("rows")
    shared_file = entry.get("shared")
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"this version of torch has no dtype {entry['dtype']!r}")
    is_shape = all(type(length) is int and length >= 0 for length in shape)
    if not is_shape or (rows is not None and not _are_rows_of(shape, dtype, rows, stored_values)):
        raise ValueError(f"the shape or the rows of {entry['names'][0]!r} make no sense")
    # The shared file will be opened, so accept only a name of the form that we write. Otherwise an
    # edited manifest could lead us to any file. The base's name is only quoted in messages.
    if shared_file is not None and not is_shared_name(shared_file):
        raise ValueError(f"{shared_file!r} is not the name of a shared file")
    return Omitted(
        entry["omitted"],
        dtype,
        shape,
        stored_rows=rows,
        stored_values=stored_values,
        shared_file=shared_file,
        base_file=entry.get("base"),
    )


def _pop_stored(key: str, entry: dict[str, Any], unread: dict[str, Any]) -> Any:
    """Take a value out of `unread`, and check it against the hash in its entry."""
    if key not in unread:
        raise ValueError(f"{key!r} is missing")
    value = unread.pop(key)
    if "stored" in entry and manifest_hash(value) != entry["stored"]:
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
