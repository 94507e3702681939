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
from .rows import as_dtype, has_rows
from .shared import Folder, LocalFolder, read_shared


def folders_beside(checkpoint: str | os.PathLike[str]) -> list[Folder]:
    """The checkpoint's own folder, and the one above, since a checkpoint may be a folder itself."""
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
        #: For each shared file that was found, what `remedy` says if a tensor was not in it.
        self._faults: dict[str, str] = {}

    def fetch(self, wanted: Mapping[str, Omitted]) -> dict[Omitted, Tensor]:
        """The tensors that the files have for `wanted`, whose keys are the model's.

        If the checkpoint stores some rows of a tensor itself, the caller must still write those in.
        """
        found: dict[Omitted, Tensor] = {}
        by_file: dict[str, set[Omitted]] = {}
        for omitted in wanted.values():
            if omitted.shared is not None:
                by_file.setdefault(omitted.shared, set()).add(omitted)
        for name, entries in by_file.items():
            for folder in self._folders:
                if entries - found.keys():
                    found.update(self._from_shared(folder, name, entries))

        for base in self._bases:
            keys = [key for key, omitted in wanted.items() if omitted.base and omitted not in found]
            if not keys:
                break
            for key, candidate in candidates_in(base, self._paths, keys):
                if wanted[key] not in found:
                    found.update(_checked(wanted[key], candidate))
        return found

    def _from_shared(
        self, folder: Folder, name: str, entries: set[Omitted]
    ) -> dict[Omitted, Tensor]:
        """Those of the entries that the shared file of this name in this folder has."""
        if not folder.has(name):
            return {}
        try:
            tensors = read_shared(folder, name)
        except FreezableError as error:
            self._faults[name] = str(error)
            return {}
        # Noted in advance. It is shown only if a tensor turns out not to be there.
        self._faults[name] = f"The one in '{folder}' has other values."
        found: dict[Omitted, Tensor] = {}
        for omitted in entries:
            if omitted.hash in tensors:
                found.update(_checked(omitted, tensors[omitted.hash]))
        return found

    def remedy(self, omitted: Omitted) -> str | None:
        """What to tell the user if `fetch` has not found this, or None if no file ever held it."""
        if omitted.shared in self._faults:
            return (
                f"They were left to the file {omitted.shared!r}. {self._faults[omitted.shared]} "
                "Copy it again from the folder of the run."
            )
        if omitted.shared is not None:
            places = listing(map(str, self._folders))
            if places:
                where = f"is in none of {places}. Copy it there from the folder of the run."
            else:
                where = "lies in the folder of the run. Pass the checkpoint's path, not its dict."
            return f"They were left to the file {omitted.shared!r}, which {where}"
        if omitted.base is not None:
            looked = f" They are not in {listing(map(str, self._bases))}." if self._bases else ""
            return (
                f"They were left to the base {omitted.base!r}, which is missing or has changed."
                f"{looked} Load the original into the model first, or pass it to the callback as "
                "base=."
            )
        return None


def _checked(omitted: Omitted, candidate: Tensor) -> dict[Omitted, Tensor]:
    """`{omitted: candidate}` if the candidate has the right hash, and otherwise an empty dict.

    The candidate is first given the dtype and the number of rows that were saved.
    """
    assert omitted.shape is not None
    value = as_dtype(candidate, omitted.dtype)
    if value.dtype != omitted.dtype or value.dim() != len(omitted.shape):
        return {}
    if value.shape != omitted.shape:  # a table that was resized
        if not has_rows(value) or value.shape[1:] != omitted.shape[1:]:
            return {}
        # Cut it, or pad it with zeros. The hash skips any rows that the checkpoint stores.
        kept = value[: omitted.shape[0]]
        value = kept.new_zeros(omitted.shape)
        value[: len(kept)] = kept
    return {omitted: value} if omitted.is_in(value) else {}
