"""The shared file: what a run's checkpoints leave out, and no pretrained file holds.

A new pad token or a layer that started at random is in no pretrained file. If it never trains, one
copy serves all the checkpoints in a folder.

The file is a flat dict from `torch.save`. `_VERSION_KEY` has the format's version. Every other key
is the hash by which a checkpoint refers to a tensor, and has that tensor. The file's name is
`freezable-<hash of those tensors>.shared`, so runs that use one folder cannot spoil each other's
files, and no trainer takes one for a checkpoint.
"""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from torch import Tensor

from .._errors import FreezableError, check_version
from .._memory.hashes.digest import digest
from .files import read, write

_VERSION_KEY = "freezable:shared_version"
_VERSION = 1


class Folder(Protocol):
    """Where checkpoints are saved, which may be on a remote file system. `str` gives its path."""

    def has(self, name: str) -> bool: ...

    def read(self, name: str) -> object: ...

    def write(self, name: str, state: dict[str, Any]) -> None:
        """Save so that the file is whole or absent, even if the process is killed."""


@dataclass(frozen=True)
class LocalFolder:
    """A `Folder` on this machine."""

    path: Path

    def __str__(self) -> str:
        return str(self.path)

    def has(self, name: str) -> bool:
        return (self.path / name).is_file()

    def read(self, name: str) -> object:
        return read(self.path / name)

    def write(self, name: str, state: dict[str, Any]) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        write(state, self.path / name)


def is_shared_name(name: object) -> bool:
    """Whether this has the form of a shared file's name.

    Only such names are opened, so that a checkpoint cannot lead us to any other file.
    """
    return isinstance(name, str) and bool(re.fullmatch(r"freezable-[0-9a-f]{16}\.shared", name))


def read_shared(folder: Folder, name: str) -> dict[str, Tensor]:
    """A shared file's tensors by hash. The caller must check the hash of each tensor it uses."""
    state = folder.read(name)
    if not isinstance(state, dict) or not isinstance(state.get(_VERSION_KEY), int):
        raise FreezableError(f"{name!r} in '{folder}' is some other file.")
    check_version(f"{name!r} was written", state[_VERSION_KEY], _VERSION)
    return {key: value for key, value in state.items() if isinstance(value, Tensor)}


def _name_for(tensors: dict[str, Tensor]) -> str:
    """The name of the shared file for these tensors, which contains a hash of them all."""
    return f"freezable-{digest(sorted(tensors.items()))[:16]}.shared"


class SharedFiles:
    """The shared files that one model's checkpoints have used, so that each is written once."""

    def __init__(self) -> None:
        self._names: list[str] = []
        #: By folder and name, the hashes in each file that was written, or was found to be intact.
        self._contents: dict[tuple[str, str], set[str]] = {}

    def remember(self, name: str) -> None:
        """Let later checkpoints use a file of this name, where their folder has it."""
        if name not in self._names:
            self._names.append(name)

    def ensure_written(self, folder: Folder, tensors: dict[str, Tensor]) -> dict[str, str]:
        """See to it that the folder's shared files hold `tensors`, which are given by hash.

        The tensors that no known file has go into a new file. Returns a file's name for each hash.
        """
        file_by_hash: dict[str, str] = {}
        lacking = dict(tensors)
        for name in self._names:
            if not lacking:
                break
            for tensor_hash in lacking.keys() & self._hashes_in(folder, name):
                file_by_hash[tensor_hash] = name
                del lacking[tensor_hash]
        if lacking:
            new_name = self._write_file(folder, lacking)
            file_by_hash.update(dict.fromkeys(lacking, new_name))
        return file_by_hash

    def _write_file(self, folder: Folder, tensors: dict[str, Tensor]) -> str:
        """Put these tensors in a shared file of their own, and return its name."""
        name = _name_for(tensors)
        if not self._hashes_in(folder, name):  # another run may have written it already
            folder.write(name, {_VERSION_KEY: _VERSION, **tensors})
            self._contents[str(folder), name] = set(tensors)
        self.remember(name)
        return name

    def _hashes_in(self, folder: Folder, name: str) -> set[str]:
        """The hashes of the tensors in a shared file, or none if the file is absent or damaged.

        The answer is kept in `_contents`, so that an intact file is read at most once.
        """
        if not folder.has(name):
            return set()
        place = (str(folder), name)
        if place not in self._contents:
            try:
                tensors = read_shared(folder, name)
            except FreezableError:
                return set()
            # The name is a hash of the contents, so a damaged file no longer matches it.
            self._contents[place] = set(tensors) if _name_for(tensors) == name else set()
        return self._contents[place]
