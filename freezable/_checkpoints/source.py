"""Turning whatever a user has saved into a flat dict of weights under the model's own names.

A source may be a module, a state dict, a training checkpoint with a state dict inside, compact
changes, or the path of any of these but the first. The code that loads and compares sees only
`Weights`.

*Compact changes* are a checkpoint that has only a hash of each tensor that training left unchanged.
`paths` lists the model's modules and tensors by name. A `@extension_point` is a function that
`_integrations` may answer for another library. Its body is the default.
"""

import os
from collections.abc import Callable, Container, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from .._errors import FreezableError, check_type
from .._torch.extension_points import extension_point
from .._torch.paths import Paths
from .._torch.private.fsdp import is_sharded
from .._torch.tree import Tree, unwrap
from .._training.distributed.sharded import check_whole
from .compact import MANIFEST, unpack
from .files import read
from .names import Names, Rename, without_wrappers
from .nested import find_weights

Source = nn.Module | Mapping[str, Any] | str | os.PathLike[str]


class Weights(NamedTuple):
    """What was read from a source."""

    values: dict[str, Any]
    #: The versions that `state_dict` notes for each module.
    metadata: dict[str, Any]
    #: The nested entry of a checkpoint that they come from.
    key: str | None = None
    #: The file that they come from, as the user has named it.
    path: str | None = None
    #: Whether they are compact changes, so that some of the values may be `Omitted`.
    is_compact: bool = False


@extension_point
def in_todays_layout(values: dict[str, Any], paths: Paths) -> dict[str, Any]:
    """Saved values, converted if a library saves in another layout than its modules have."""
    return values


@extension_point
def never_saved(paths: Paths) -> dict[str, Callable[[], object]]:
    """The tables that a library leaves out of its files, each with a function that builds it."""
    return {}


@extension_point
def check_not_offloaded(paths: Paths, selection: Container[object] | None = None) -> None:
    """Refuse tensors whose values a library keeps elsewhere."""


def whole(value: Any) -> Any:
    """A sharded tensor in full. Every rank has to ask for it."""
    return value.full_tensor() if is_sharded(value) else value


def state_of(module: nn.Module) -> Weights:
    """A module's `state_dict`, without the names of wrappers."""
    paths = Paths.of_tree(Tree(module))
    check_whole(module)  # refuses a model of which this rank has only pieces
    state = unwrap(module).state_dict()
    values = {without_wrappers(key, paths): value for key, value in state.items()}
    versions = {
        without_wrappers(path, paths): version for path, version in _metadata(state).items()
    }
    return Weights(values, versions)


def _metadata(state: Mapping[str, Any]) -> Mapping[str, Any]:
    """The modules' versions, which torch keeps as an attribute of a state dict."""
    return getattr(state, "_metadata", None) or {}


def read_weights(
    source: object,
    paths: Paths,
    key: str | None = None,
    rename: Rename | None = None,
    *,
    convert: bool = True,
) -> Weights:
    """Read a source for the model that has these paths.

    `key` picks a nested entry of a checkpoint, and `rename` maps its names to the model's. With
    `convert=False`, tensors keep a library's saved layout, so those of a file stay memory-mapped.
    """
    check_type("key", key, str, type(None))
    names = Names(paths, rename)
    if isinstance(source, nn.Module):
        if key is not None:
            raise FreezableError(
                "key= picks an entry of a checkpoint. For a part of a module, pass that part."
            )
        own = state_of(source)
        values, versions = names.translate(own.values, own.metadata)
        return Weights(values, versions)

    if isinstance(source, str | os.PathLike):
        path = os.fspath(source)
        label = f"'{path}'"
        checkpoint = _read_checkpoint(path)
    elif isinstance(source, Mapping):
        path = None
        label = "The source"
        checkpoint = source
    else:
        raise TypeError(
            f"The source must be a module, a state dict or a path, not {type(source).__name__}."
        )

    key, state = find_weights(checkpoint, key, label, names)
    if MANIFEST in state:  # compact changes have a model's own layout, so are never converted
        values, versions = names.translate(unpack(state, label), _metadata(state))
        return Weights(values, versions, key or None, path, is_compact=True)
    values, versions = names.translate(state, _metadata(state))
    if convert:
        values = in_todays_layout(values, paths)
    return Weights(values, versions, key or None, path)


def _read_checkpoint(path: str) -> Mapping[Any, Any]:
    """The dict in a file or a folder."""
    if not path:
        raise FreezableError("The path is empty. Name a file, or '.' for the current folder.")
    checkpoint = read(Path(path).expanduser())
    if not isinstance(checkpoint, Mapping):
        raise FreezableError(
            f"'{path}' holds a {type(checkpoint).__name__}, not weights by name. Save "
            "model.state_dict()."
        )
    return checkpoint
