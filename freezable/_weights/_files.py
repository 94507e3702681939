"""Reading a checkpoint from disk. Its first bytes decide the format, never its extension."""

import json
import pickle
import re
import warnings
from pathlib import Path, PureWindowsPath
from typing import Any

import torch

from .._errors import FreezableError, listing

_WEIGHT_FILES = ("*.safetensors", "*.bin", "*.pt", "*.pth", "*.ckpt", "*.pt*.tar")
#: What other libraries call the weights, in folders that also hold training state.
USUAL_NAMES: list[str] = []


def read(path: Path) -> object:
    """Load a file, a shard index, or a folder with one of these. Tensors are memory-mapped."""
    try:
        return _read_file(_choose(path) if path.is_dir() else path, may_be_index=True)
    except OSError as error:
        raise FreezableError(
            f"Cannot read '{error.filename or path}': {error.strerror}. Check the path."
        ) from error


def _choose(folder: Path) -> Path:
    # Hidden files include the `._name` that macOS leaves beside each file in an archive.
    held = sorted(entry for entry in folder.iterdir() if not entry.name.startswith("."))
    found = (
        [folder / name for name in USUAL_NAMES if (folder / name).is_file()][:1]
        or [file for file in held if file.match("*.index.json")]
        or [file for file in held if any(map(file.match, _WEIGHT_FILES))]
    )
    if len(found) != 1:
        names = listing(file.name for file in found or held)
        if not found:
            names = f"no weights file by a usual name, only {names}" if held else "no weights file"
        raise FreezableError(f"The folder '{folder}' holds {names}. Pass the path of one file.")
    return found[0]


def _read_file(path: Path, *, may_be_index: bool) -> object:
    with path.open("rb") as file:
        head = file.read(64)
    if head[8:9] == b"{" and head[5:8] == bytes(3):  # a header's length, then the header
        return _read_safetensors(path)
    if head.startswith((b"PK\x03\x04", b"\x80")):
        return _read_torch(path, zipped=head.startswith(b"PK"))
    if may_be_index and path.suffix.lower() == ".json":
        return _read_shards(path)
    if head.startswith(b"version https://git-lfs"):
        raise FreezableError(f"'{path}' is a Git LFS pointer. Fetch the file with `git lfs pull`.")
    what = "is not a torch.save or safetensors file" if head else "is empty"
    raise FreezableError(f"'{path}' {what}. Check the path, or save or download the file again.")


def _damaged(path: Path, error: Exception) -> FreezableError:
    reason = str(error).strip().partition("\n")[0][:160] or type(error).__name__
    return FreezableError(
        f"'{path}' is truncated, damaged or not a checkpoint ({reason}). Save or download it again."
    )


def _read_safetensors(path: Path) -> object:
    try:
        from safetensors import SafetensorError
        from safetensors.torch import load_file
    except ImportError as error:
        raise FreezableError(
            f"'{path}' is a safetensors file. To read it, run `pip install safetensors`."
        ) from error
    try:
        return load_file(path)
    except SafetensorError as error:
        raise _damaged(path, error) from error


def _read_torch(path: Path, *, zipped: bool) -> object:
    try:
        with warnings.catch_warnings(), path.open("rb") as file:
            warnings.filterwarnings("ignore", "Detected pickle protocol")  # it loads, or we say so
            # Given a path with this suffix, torch would take it at its word.
            if zipped and path.suffix != ".safetensors":
                return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
            return torch.load(file, map_location="cpu", weights_only=True)
    except (MemoryError, PermissionError):
        raise
    except Exception as error:  # a damaged pickle can raise anything
        raise _unloadable(path, error) from error


def _unloadable(path: Path, error: Exception) -> FreezableError:
    if "TorchScript" in str(error):
        return FreezableError(
            f"'{path}' is a TorchScript archive. If you trust it, pass torch.jit.load(path) as the "
            "source."
        )
    if not isinstance(error, pickle.UnpicklingError):
        return _damaged(path, error)
    trusting = "if you trust the file, pass torch.load(path, weights_only=False) as the source."
    if unsafe := re.search(r"GLOBAL (\S+)|but got <class '(.*?)'", str(error)):
        return FreezableError(
            f"'{path}' holds a pickled {unsafe[1] or unsafe[2]}, and loading that could run any "
            f"code. Save model.state_dict() instead; or, {trusting}"
        )
    if operand := re.search(r"Unsupported operand (\d+)", str(error)):
        cause = "was saved with pickle protocol 4 or later"
        if int(operand[1]) != pickle.FRAME[0]:  # with which those protocols begin
            cause = f"is damaged, or has a pickle instruction ({operand[1]})"
        return FreezableError(
            f"'{path}' {cause}, which torch cannot read with weights_only=True. Save it with "
            f"torch.save and its default pickle_protocol; or, {trusting}"
        )
    return _damaged(path, error)


def _read_shards(index: Path) -> dict[str, Any]:
    try:
        weight_map = json.loads(index.read_bytes())["weight_map"]
        names = {name: PureWindowsPath(name) for name in weight_map.values()}  # knows both slashes
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise FreezableError(
            f"'{index}' is not a shard index: JSON with a 'weight_map' from keys to file names "
            f"({type(error).__name__}: {error}). Pass the folder or the weights file."
        ) from error
    # The check goes by name, because a cache of downloads may link its files to another folder.
    for name, parsed in names.items():
        if parsed.anchor or ".." in parsed.parts or "\0" in name:
            raise FreezableError(
                f"'{index}' points outside its folder, to {name!r}. Keep shards beside their index."
            )
    shards = {name: _read_file(index.parent / name, may_be_index=False) for name in names}
    weights = {}
    for key, name in weight_map.items():
        shard = shards[name]
        if not isinstance(shard, dict) or key not in shard:
            raise FreezableError(
                f"'{index}' lists {key!r} in {name!r}, which lacks it. Save or download the "
                "folder again."
            )
        weights[key] = shard[key]
    return weights
