"""Reading and writing checkpoints on disk.

Weights come as a `torch.save` file, a safetensors file, or shards with a JSON index, and users may
name the file or its folder. A ".json" file is taken for an index. For any other file, the first
bytes decide the format. Reading runs no code from the file, and maps the tensors into memory where
the format allows.
"""

import json
import uuid
from pathlib import Path, PureWindowsPath
from typing import Any

import torch

from .._errors import FreezableError, listing
from .._torch.extension_points import extension_point
from .._torch.tensors import is_ordinary

_WEIGHT_FILES = ("*.safetensors", "*.bin", "*.pt", "*.pth", "*.ckpt", "*.pt*.tar")


@extension_point
def library_weights_file(folder: Path) -> Path | None:
    """The file of weights in a folder that a library has saved, or None if there is none.

    Such a folder may also hold files of training state, so the weights have to be found by name.
    The integrations for transformers and peft register functions that look for their file names.
    This body runs only if none of those functions finds a file.
    """
    return None


@extension_point
def advice_for_missing_path(path: Path) -> str:
    """What to tell a user whose path does not exist.

    transformers' integration says how to download a path that looks like a model's id on the Hub.
    """
    return "Check the path."


def weights_file_at(path: Path) -> Path:
    """The path itself, or for a folder, its weights or their index."""
    if not path.is_dir():
        return path
    return library_weights_file(path) or _only_weights_in(path)


def read(path: Path) -> object:
    """Load a file, a shard index, or a folder with one of these. Tensors are memory-mapped."""
    try:
        return _read_file(weights_file_at(path), may_be_index=True)
    except OSError as error:
        remedy = "Check the file." if path.exists() else advice_for_missing_path(path)
        raise FreezableError(
            f"Cannot read '{error.filename or path}': {error.strerror}. {remedy}"
        ) from error


def write(state: dict[str, Any], file: Path) -> None:
    """Save a state dict so that the file is whole or absent, even if the process is killed."""
    partial = file.with_name(partial_name(file.name))
    try:
        torch.save(move_to_cpu_for_saving(state), partial)
        partial.replace(file)
    finally:
        partial.unlink(missing_ok=True)


def partial_name(name: str) -> str:
    """A temporary name for a file that is still being written.

    The name has a random part, since several processes may be writing the same file.
    """
    return f"{name}.{uuid.uuid4().hex[:8]}.partial"


def move_to_cpu_for_saving(state: dict[str, Any]) -> dict[str, Any]:
    """Replace each plain, dense tensor in `state` with one on the CPU, and return `state`.

    The test for a view below needs a tensor whose values lie in one plain storage. Any other value,
    such as a sparse, quantised or meta tensor, stays as it is and is saved from its own device.
    """
    for key, value in state.items():
        if is_ordinary(value):
            # Copy a view of a larger tensor, or torch would save all of the larger tensor.
            is_partial_view = value.nbytes < value.untyped_storage().nbytes()
            state[key] = value.to("cpu", copy=is_partial_view)
    return state


def _only_weights_in(folder: Path) -> Path:
    """A folder's one shard index, or else its one file of weights."""
    # Hidden files include the `._name` that macOS leaves beside each file in an archive.
    visible = sorted(entry for entry in folder.iterdir() if not entry.name.startswith("."))
    found = [file for file in visible if file.match("*.index.json")]
    if not found:
        found = [file for file in visible if any(map(file.match, _WEIGHT_FILES))]
    if len(found) != 1:
        names = listing(file.name for file in found or visible) or "nothing"
        raise FreezableError(f"The folder '{folder}' holds {names}. Pass the path of one file.")
    return found[0]


def _read_file(path: Path, *, may_be_index: bool) -> object:
    """Read one file. If the file is an index of shards, read all the shards that it lists.

    `may_be_index` is False for a shard, so that indexes which list each other cannot form a loop.
    """
    with path.open("rb") as file:
        head = file.read(64)
    if head.startswith(b"version https://git-lfs"):
        raise FreezableError(f"'{path}' is a Git LFS pointer. Fetch the file with `git lfs pull`.")
    if may_be_index and path.suffix.lower() == ".json":
        return _read_shards(path)
    try:
        return _read_tensors(path, head)
    except Exception as error:  # a damaged pickle can raise anything
        raise FreezableError(
            f"Cannot read '{path}'. It must be a whole safetensors file, or one that "
            f"torch.load(weights_only=True) takes. {type(error).__name__}: {error}"
        ) from error


def _read_tensors(path: Path, head: bytes) -> object:
    """Read a safetensors or `torch.save` file, of which `head` is the first bytes."""
    if _starts_like_safetensors(head):
        from safetensors.torch import load_file

        return load_file(path)
    # torch can map only a zip file, which starts with "PK", and needs the file's path for that. But
    # torch reads any path that ends in ".safetensors" as safetensors. So a `torch.save` file with
    # that suffix is passed as an open file, and is not mapped.
    if head.startswith(b"PK") and path.suffix != ".safetensors":
        return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    with path.open("rb") as file:
        return torch.load(file, map_location="cpu", weights_only=True)


def _starts_like_safetensors(head: bytes) -> bool:
    """Whether `head` is the first bytes of a safetensors file.

    Such a file starts with its header's length in 8 little-endian bytes, and then has JSON. No
    header is so long that the last 3 bytes of the length are needed, so they are zero.
    """
    return head[5:8] == bytes(3) and head[8:9] == b"{"


def _read_shards(index: Path) -> dict[str, Any]:
    """One state dict from all the files that an index lists."""
    file_by_key = _read_index(index)
    shards = {
        name: _read_file(index.parent / name, may_be_index=False)
        for name in dict.fromkeys(file_by_key.values())
    }
    weights = {}
    for key, name in file_by_key.items():
        shard = shards[name]
        if not isinstance(shard, dict) or key not in shard:
            raise FreezableError(
                f"'{index}' lists {key!r} in {name!r}, which lacks it. Save or download the "
                "folder again."
            )
        weights[key] = shard[key]
    return weights


def _read_index(index: Path) -> dict[str, str]:
    """The name of the shard for each key. An index that points outside its folder is refused."""
    try:
        file_by_key: dict[str, str] = json.loads(index.read_bytes())["weight_map"]
        # Parse the names as Windows paths, which split at both kinds of slash. The check below then
        # finds a drive, a root or a ".." in a name from any operating system.
        parsed_names = {name: PureWindowsPath(name) for name in file_by_key.values()}
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise FreezableError(
            f"'{index}' is not a shard index: JSON with a 'weight_map' from keys to file names "
            f"({type(error).__name__}: {error}). Pass the folder or the weights file."
        ) from error
    # Check only the names. A shard may be a symbolic link to another folder, as in a cache of
    # downloads. A name with a null character is refused too, since no file can have that name.
    for name, parsed in parsed_names.items():
        if parsed.anchor or ".." in parsed.parts or "\0" in name:
            raise FreezableError(
                f"'{index}' points outside its folder, to {name!r}. Keep shards beside their index."
            )
    return file_by_key
