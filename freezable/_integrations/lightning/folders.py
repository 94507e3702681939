"""The folders of Lightning's checkpoints, which may be local or at a URL such as "s3://runs/a".

Under `omit=`, the weights that a run's checkpoints leave out are written once, to a *shared file*
in such a folder.
"""

import posixpath
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ..._checkpoints.fetch import folder_and_parent_of
from ..._checkpoints.files import move_to_cpu_for_saving, partial_name
from ..._checkpoints.shared import Folder, LocalFolder
from ..._errors import FreezableError


@dataclass(frozen=True)
class _RemoteFolder:
    """A folder at a URL, which Lightning reaches through fsspec."""

    url: str

    def __str__(self) -> str:
        return self.url

    def _locate(self, name: str) -> tuple[Any, str]:
        """The fsspec file system, and the path in it of the file with this name."""
        from fsspec.core import url_to_fs  # type: ignore[import-untyped]

        file_system, folder = url_to_fs(self.url)
        return file_system, posixpath.join(folder, name)

    def has(self, name: str) -> bool:
        file_system, path = self._locate(name)
        return bool(file_system.exists(path))

    def read(self, name: str) -> object:
        file_system, path = self._locate(name)
        try:
            with file_system.open(path, "rb") as file:
                return torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:  # a damaged pickle can raise anything
            raise FreezableError(f"Cannot read {name!r} in '{self}': {error}.") from error

    def write(self, name: str, state: dict[str, Any]) -> None:
        """Write under a temporary name and then rename, so that `name` is never half written."""
        file_system, path = self._locate(name)
        _, temporary_path = self._locate(partial_name(name))
        file_system.makedirs(posixpath.dirname(path), exist_ok=True)
        with file_system.open(temporary_path, "wb") as file:
            torch.save(move_to_cpu_for_saving(state), file)
        file_system.mv(temporary_path, path)


def _is_url(path: str | Path) -> bool:
    return "://" in str(path)


def _folder_at(path: str | Path) -> Folder:
    if _is_url(path):
        return _RemoteFolder(str(path))
    return LocalFolder(Path(path).expanduser().resolve())


def folder_of(file: str | Path) -> Folder:
    """The folder that contains this file."""
    if _is_url(file):
        return _folder_at(posixpath.dirname(file))
    return _folder_at(Path(file).parent)


def folders_with_shared_files(trainer: Any) -> list[Folder]:
    """Where shared files may be: beside the checkpoint being loaded, and where this run saves."""
    folders: list[Folder] = []
    path = trainer.ckpt_path  # the checkpoint being loaded, if any
    if path and _is_url(path):
        folders.append(folder_of(path))
    elif path:
        # A local checkpoint may itself be a folder, with the shared files in the folder above it.
        folders += folder_and_parent_of(path)
    for callback in trainer.checkpoint_callbacks:
        if getattr(callback, "dirpath", None):
            folders.append(_folder_at(callback.dirpath))
    return folders
