"""Getting what a checkpoint leaves out from the files that hold it.

A checkpoint has hashes and bare file names, but no paths. So a folder can move, and a checkpoint
cannot make us open a file of its choice. No value is used before its hash has been checked.

There are two kinds of file. A *base* has the weights that the model started from, as a pretrained
file does. A *shared file* is written by the run beside its checkpoints, for unchanged tensors that
no base has. An `Omitted` is a checkpoint's note of a tensor that it left out.
"""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from torch import Tensor

from .._errors import FreezableError, listing
from .._torch.paths import Paths
from .base_files import candidates_in, pretrained_files
from .compact import Omitted
from .rows import can_index_rows, cast_if_float
from .shared import Folder, LocalFolder, read_shared


def folder_and_parent_of(checkpoint: str | os.PathLike[str]) -> list[Folder]:
    """The folders that may hold a checkpoint's shared files: its own folder and the parent folder.

    The parent is needed for a checkpoint that is a folder itself, such as "run/checkpoint-500".
    """
    path = Path(os.path.abspath(os.path.expanduser(checkpoint)))
    folders: list[Folder] = []
    for place in (path, path.resolve()):  # a link may lead to the run's folder
        folder = place if place.is_dir() else place.parent
        folders += [LocalFolder(folder), LocalFolder(folder.parent)]
    return folders


class Fetcher:
    """Finds omitted tensors in files, for the model that `paths` describes.

    It looks for shared files in `folders`. It looks for the base in `bases`, and then in the
    pretrained files that a library may have built the model from.
    """

    def __init__(self, paths: Paths, folders: Iterable[Folder], bases: Iterable[Path]) -> None:
        self._paths = paths
        self._folders = list(dict.fromkeys(folders))
        self._bases = list(dict.fromkeys([*bases, *pretrained_files(paths)]))
        #: Maps the name of a shared file to a sentence for the error message. The sentence says
        #: that the file is unreadable, or that it lacks a wanted tensor.
        self._faults: dict[str, str] = {}

    def fetch(self, wanted: Mapping[str, Omitted]) -> dict[Omitted, Tensor]:
        """Look for the wanted tensors in the shared files, and then in the bases.

        `wanted` maps keys of the model's state dict to their `Omitted`. The result maps each
        `Omitted` that was found to its tensor. If the checkpoint stores some rows of a tensor
        itself, the caller must still write those rows into the tensor.
        """
        found = self._fetch_from_shared_files(wanted.values())
        left_to_base = {
            key: omitted
            for key, omitted in wanted.items()
            if omitted.base_file and omitted not in found
        }
        return {**found, **self._fetch_from_bases(left_to_base)}

    def _fetch_from_shared_files(self, wanted: Iterable[Omitted]) -> dict[Omitted, Tensor]:
        """Try each shared file that is named, in one folder after another, until all are found."""
        by_file_name: dict[str, set[Omitted]] = {}
        for omitted in wanted:
            if omitted.shared_file is not None:
                by_file_name.setdefault(omitted.shared_file, set()).add(omitted)

        found: dict[Omitted, Tensor] = {}
        for file_name, entries in by_file_name.items():
            for folder in self._folders:
                if entries.issubset(found):
                    break
                found.update(self._fetch_from_shared_file(folder, file_name, entries))
        return found

    def _fetch_from_bases(self, wanted: Mapping[str, Omitted]) -> dict[Omitted, Tensor]:
        """Try one base after another, until all that is wanted has been found."""
        found: dict[Omitted, Tensor] = {}
        for base in self._bases:
            keys = [key for key, omitted in wanted.items() if omitted not in found]
            if not keys:
                break
            # A candidate is a tensor of the base whose name is like the key, so a key may have
            # several. The hash decides which is right.
            for key, candidate in candidates_in(base, self._paths, keys):
                omitted = wanted[key]
                if omitted in found:
                    continue
                value = _verified(candidate, omitted)
                if value is not None:
                    found[omitted] = value
        return found

    def _fetch_from_shared_file(
        self, folder: Folder, name: str, entries: set[Omitted]
    ) -> dict[Omitted, Tensor]:
        """Read the tensors for `entries` from one shared file, and note a fault if it lacks any."""
        if not folder.has(name):
            return {}
        try:
            tensors_by_hash = read_shared(folder, name)
        except FreezableError as error:
            self._faults[name] = str(error)
            return {}
        found: dict[Omitted, Tensor] = {}
        for omitted in entries:
            if omitted.hash not in tensors_by_hash:
                continue
            value = _verified(tensors_by_hash[omitted.hash], omitted)
            if value is not None:
                found[omitted] = value
        if not entries.issubset(found):
            self._faults[name] = f"The one in '{folder}' has other values."
        return found

    def remedy_for_file(self, omitted: Omitted) -> str | None:
        """Advice about a tensor that `fetch` has not found, or None if no file ever held it."""
        if omitted.shared_file is not None:
            return self._remedy_for_shared_file(omitted.shared_file)
        if omitted.base_file is not None:
            return self._remedy_for_base(omitted.base_file)
        return None

    def _remedy_for_shared_file(self, name: str) -> str:
        if name in self._faults:
            return (
                f"They were left to the file {name!r}. {self._faults[name]} "
                "Copy it again from the folder of the run."
            )
        places = listing(map(str, self._folders))
        if places:
            where = f"is in none of {places}. Copy it there from the folder of the run."
        else:
            where = "lies in the folder of the run. Pass the checkpoint's path, not its dict."
        return f"They were left to the file {name!r}, which {where}"

    def _remedy_for_base(self, name: str) -> str:
        searched = f" They are not in {listing(map(str, self._bases))}." if self._bases else ""
        return (
            f"They were left to the base {name!r}, which is missing or has changed."
            f"{searched} Load the original into the model first, or pass it to the callback as "
            "base=."
        )


def _verified(candidate: Tensor, omitted: Omitted) -> Tensor | None:
    """The candidate in the dtype and shape that were saved, or None if it lacks the saved hash.

    The candidate may have another number of rows, as when an embedding table was resized for new
    tokens after it was loaded from the base.
    """
    assert omitted.shape is not None  # only extra state has no shape, and that is never fetched
    value: Tensor = cast_if_float(candidate, omitted.dtype)
    if value.dtype != omitted.dtype or value.dim() != len(omitted.shape):
        return None
    if value.shape != omitted.shape:
        is_resized_table = can_index_rows(value) and value.shape[1:] == omitted.shape[1:]
        if not is_resized_table:
            return None
        # The checkpoint itself stores any rows that the table has gained, and the hash skips them.
        # So zeros can stand in for those rows.
        value = _cut_or_padded(value, omitted.shape)
    return value if omitted.hash_matches(value) else None


def _cut_or_padded(table: Tensor, shape: tuple[int, ...]) -> Tensor:
    """A copy of the table with as many rows as `shape` has. Any added rows are zero."""
    kept_rows = table[: shape[0]]
    result = kept_rows.new_zeros(shape)
    result[: len(kept_rows)] = kept_rows
    return result
