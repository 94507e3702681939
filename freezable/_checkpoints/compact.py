"""The stored format of compact changes: a flat dict of tensors, one of which lists the others.

The tensor under `MANIFEST` holds bytes. The first is the format's version, and the rest is JSON,
compressed with zlib. That is a list with an object for each distinct entry of the `state_dict`:

- `names`: its keys. A tied tensor has several.
- `dtype` and `shape`: those of the whole tensor. A module's extra state may have neither.
- `omitted`: a hash of what was left out. It is absent if the entry is stored whole, under its
  first name.
- `rows`: present if only these rows are stored, under the first name followed by `:rows`.
- `stored`: a hash of the tensor that is stored, by which damage shows.

Version 2, which the trainers' callbacks write, also says which file holds what was left out:

- `shared`: the name of a shared file, which has it under the hash in `omitted`.
- `base`: the name that the base's file had. It is only quoted in messages.

A string may stand under the name of a tensor that is left out, to stop a loader that does not mind
missing keys. It is ignored here.
"""

import json
import math
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._errors import FreezableError, check_version
from .._memory.hashes.digest import digest
from .._torch.tensors import is_ordinary
from .shared import is_shared_name

#: `load_state_dict` reports this key as unexpected, so the key itself says what to do.
MANIFEST = "freezable:read_with_load_weights"
#: The versions of the format. The first is written where it suffices, for older releases to read.
WITHOUT_FILES, WITH_FILES = 1, 2
_ROWS = ":rows"
_HASH_LENGTH = 16
_LARGEST_MANIFEST = 1 << 30


def hash_of(value: Any, dtype: torch.dtype | None = None, rows: Sequence[int] | None = None) -> str:
    """The manifest's hash of a value as it would be in `dtype`, apart from these rows."""
    if rows is None:
        return digest(as_dtype(value, dtype))[:_HASH_LENGTH]
    return hash_of_other_rows(value, rows, dtype)[:_HASH_LENGTH]


class Writer:
    """Collects the entries of a `state_dict`, each with all its names.

    A `source` is the manifest's field `shared` or `base`.
    """

    def __init__(self, version: int = WITHOUT_FILES) -> None:
        self._version = version
        self._entries: list[dict[str, Any]] = []
        self._stored: dict[str, Any] = {}

    def omit(
        self, names: list[str], value: object, known_digest: str | None = None, **source: str
    ) -> None:
        self._add(names, value, omitted=(known_digest or hash_of(value))[:_HASH_LENGTH], **source)

    def store(self, names: list[str], value: object) -> None:
        self._stored[names[0]] = value
        # Other values may come back from a file in another form that means the same.
        self._add(names, value, **({"stored": hash_of(value)} if is_ordinary(value) else {}))

    def store_rows(
        self,
        names: list[str],
        value: Tensor,
        rows: list[int],
        known_hash: str | None = None,
        **source: str,
    ) -> None:
        self._stored[names[0] + _ROWS] = taken = take_rows(value, rows)
        omitted = (known_hash or hash_of(value, None, rows))[:_HASH_LENGTH]
        self._add(names, value, omitted=omitted, rows=rows, stored=hash_of(taken), **source)

    def _add(self, names: list[str], value: object, **fields: object) -> None:
        if isinstance(value, Tensor) and not torch.nn.parameter.is_lazy(value):
            dtype = str(value.dtype).removeprefix("torch.")
            fields = {"dtype": dtype, "shape": list(value.shape), **fields}
        self._entries.append({"names": names, **fields})

    def result(self) -> dict[str, Any]:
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
    except FreezableError:
        raise
    except (ValueError, TypeError, LookupError, RecursionError, zlib.error) as error:
        raise FreezableError(
            f"{label} holds compact changes that are damaged, or were edited ({error}). Save or "
            "download them again, and store the dict as it is, without casting or filtering it."
        ) from error
    return {**values, **{k: v for k, v in rest.items() if not (k in values and isinstance(v, str))}}


def names_its_files(state: Any) -> bool:
    """Whether these are compact changes that say where to find what they leave out."""
    manifest = state.get(MANIFEST) if isinstance(state, Mapping) else None
    return isinstance(manifest, Tensor) and manifest.flatten()[:1].tolist() == [WITH_FILES]


def _read_manifest(manifest: object, label: str) -> Any:
    if not (is_ordinary(manifest) and manifest.dtype is torch.uint8):
        raise ValueError(f"{MANIFEST!r} is not a tensor of bytes")
    data = bytes(manifest.tolist())
    check_version(f"{label} holds compact changes that were written", data[0], WITH_FILES)
    stream = zlib.decompressobj()
    text = stream.decompress(data[1:], _LARGEST_MANIFEST)
    if not (data[0] and stream.eof):
        raise ValueError(f"{MANIFEST!r} is incomplete")
    return json.loads(text)


def _read_entry(entry: dict[str, Any], rest: dict[str, Any]) -> object:
    """What one entry of the manifest stands for. Its tensor is taken out of `rest`."""
    name, rows, value = entry["names"][0], entry.get("rows"), None
    if rows is not None or "omitted" not in entry:
        key = name if rows is None else name + _ROWS
        if key not in rest:
            raise ValueError(f"{key!r} is missing")
        value = rest.pop(key)
        if "stored" in entry and hash_of(value) != entry["stored"]:
            raise ValueError(f"{key!r} has other values than were saved")
    if "omitted" not in entry:
        return value
    if rows is None and "dtype" not in entry:
        return Omitted(entry["omitted"], None, None)
    dtype, shape = vars(torch).get(entry["dtype"]), tuple(entry["shape"])
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"this version of torch has no dtype {entry['dtype']!r}")
    if not all(type(n) is int and n >= 0 for n in shape) or not (
        rows is None
        or (
            isinstance(value, Tensor)
            and (value.dtype, value.shape) == (dtype, (len(rows), *shape[1:]))
            and all(type(row) is int and 0 <= row < shape[0] for row in rows)
        )
    ):
        raise ValueError(f"the shape or the rows of {name!r} make no sense")
    shared, base = entry.get("shared"), entry.get("base")
    if shared is not None and not is_shared_name(shared):
        raise ValueError(f"{shared!r} is not the name of a shared file")
    return Omitted(entry["omitted"], dtype, shape, rows, value, shared, base)


#: How many elements are handled at once. It decides what `hash_of_other_rows` returns, which is
#: stored, so it must not change.
_BLOCK = 1 << 20
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def has_rows(value: object) -> bool:
    return is_ordinary(value) and value.dim() > 0 and not (value.is_complex() or value.is_neg())


def bits(tensor: Tensor) -> Tensor:
    """A view as integers, in which NaN equals itself, and which torch can index in every dtype."""
    return tensor.detach().view(_INTEGERS[tensor.itemsize])


def as_dtype(value: Any, dtype: torch.dtype | None) -> Any:
    """A float tensor as loading would round it to this dtype, and anything else as it is."""
    if is_ordinary(value) and value.is_floating_point():
        return value.to(dtype) if dtype is not None and dtype.is_floating_point else value
    return value


def _blocks(tensor: Tensor, length: int) -> Iterator[slice]:
    step = max(_BLOCK // max(math.prod(tensor.shape[1:]), 1), 1)
    return (slice(start, min(start + step, length)) for start in range(0, length, step))


def are_comparable(old: object, new: object) -> bool:
    """Whether two tensors have rows of one shape, in dtypes that loading converts."""
    return (
        isinstance(old, Tensor)
        and isinstance(new, Tensor)
        and has_rows(old)
        and has_rows(new)
        and old.shape[1:] == new.shape[1:]
        and (old.dtype == new.dtype or (old.is_floating_point() and new.is_floating_point()))
    )


def differing_rows(old: Tensor, new: Tensor, limit: int) -> list[int] | None:
    """Which of the rows that both tensors have differ, or None if more than `limit` do."""
    rows: list[int] = []
    for block in _blocks(new, min(len(old), len(new))):
        before, after = bits(old.detach()[block].to(new.device, new.dtype)), bits(new[block])
        if not torch.equal(before, after):
            differ = (before != after).reshape(len(after), -1).any(1).nonzero()[:, 0]
            if len(rows) + len(differ) > limit:
                return None
            rows += (differ + block.start).tolist()
    return rows


def few_changed_rows(old: Any, new: Tensor) -> list[int] | None:
    """The rows that changed or were added, or None if the tensor is better stored whole.

    Rows that are left out must be rebuilt to load the others. A new layer usually cannot be, so
    one that has trained is stored whole even if some of its rows have never moved.
    """
    if not are_comparable(old, new):
        return None
    shared = min(len(old), len(new))
    if (rows := differing_rows(old, new, shared // 2)) is None:
        return None
    rows += range(shared, len(new))
    saved = (len(new) - len(rows)) * math.prod(new.shape[1:]) * new.itemsize
    return rows if saved > 8 * len(rows) else None


def index_of(rows: Sequence[int], tensor: Tensor) -> Tensor:
    return torch.tensor(rows, dtype=torch.int64, device=tensor.device)


def take_rows(tensor: Tensor, rows: Sequence[int]) -> Tensor:
    return bits(tensor)[index_of(rows, tensor)].contiguous().view(tensor.dtype)


def hash_of_other_rows(tensor: Tensor, rows: Sequence[int], dtype: torch.dtype | None) -> str:
    """A hash of all but these rows, as they would be in this dtype."""
    kept = torch.ones(len(tensor), dtype=torch.bool, device=tensor.device)
    kept[index_of(rows, tensor)] = False
    hashes = []
    for block in _blocks(tensor, len(tensor)):
        part = as_dtype(tensor.detach()[block], dtype)
        hashes.append(digest(bits(part) if kept[block].all() else bits(part)[kept[block]]))
    return digest(hashes)
