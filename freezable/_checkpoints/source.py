"""Turning whatever a user has saved into a flat dict of weights under the model's own names.

A source may be a module, a state dict, a training checkpoint with a state dict inside, compact
changes, or the path of a file or folder that holds such a dict. The code that loads and compares
sees only `Weights`.

*Compact changes* are a checkpoint that has only a hash of each tensor that training left unchanged.
`paths` lists the model's modules and tensors by name.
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
from .._training.distributed.sharded import refuse_partitioned_params
from .compact import MANIFEST, unpack
from .files import read
from .names import KeyTranslator, Rename, strip_wrappers_not_in_model
from .nested import find_weights

Source = nn.Module | Mapping[str, Any] | str | os.PathLike[str]


class Weights(NamedTuple):
    """What was read from a source."""

    values: dict[str, Any]
    #: The versions that `state_dict` notes for each module.
    metadata: dict[str, Any]
    #: The nested entry of a checkpoint that the values come from.
    key: str | None = None
    #: The file that the values come from, as the user has named it.
    path: str | None = None
    #: Whether the source is compact changes, so that some of the values may be `Omitted`.
    is_compact: bool = False


@extension_point
def in_todays_layout(values: dict[str, Any], paths: Paths) -> dict[str, Any]:
    """Convert the saved values to the names and shapes that the model's tensors have.

    `read_weights` calls this, because a library's files may not match its current modules. By
    default nothing changes. transformers' integration renames, fuses and splits the values as
    `from_pretrained` would.
    """
    return values


@extension_point
def builders_of_unsaved_tensors(paths: Paths) -> dict[str, Callable[[], object]]:
    """The tensors that a library computes when it builds a model, and leaves out of its files.

    The result maps each such tensor's key in the `state_dict` to a function that returns its value.
    A load does not report those keys as missing, and `changed_state_dict` compares with those
    values. By default there are none. transformers' integration lists some tables of positions, for
    example.
    """
    return {}


@extension_point
def check_not_offloaded(paths: Paths, selection: Container[object] | None = None) -> None:
    """Raise an error if a library keeps the values of any selected tensor outside the model.

    Such a tensor is only a placeholder, so we call this before we load into a model or compare its
    values. Without a `selection`, every tensor is checked. By default nothing is refused.
    accelerate's integration refuses the tensors that accelerate has offloaded.
    """


def gather_if_sharded(value: Any) -> Any:
    """A sharded tensor in full, and any other value as it is. Every rank has to make this call."""
    return value.full_tensor() if is_sharded(value) else value


def state_without_wrappers(module: nn.Module) -> Weights:
    """A module's `state_dict`, under the keys that it would have without wrappers such as DDP.

    For example, the key "encoder._orig_mod.bias" of a compiled encoder becomes "encoder.bias".
    """
    paths = Paths.of_tree(Tree(module))
    refuse_partitioned_params(module)  # refuses a model of which this rank has only pieces
    state = unwrap(module).state_dict()
    # `unwrap` skips only the outer wrappers, so the names of inner ones are still in the keys. Drop
    # those names, but keep a part such as "module" where it is the name of a real submodule.
    values = {strip_wrappers_not_in_model(key, paths): value for key, value in state.items()}
    versions = {
        strip_wrappers_not_in_model(path, paths): version
        for path, version in _metadata(state).items()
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

    `key` picks a nested entry of a checkpoint, and `rename` maps the saved names to the model's.
    `convert=False` skips `in_todays_layout`, which may read a memory-mapped file into memory.
    """
    check_type("key", key, str, type(None))
    # This turns saved names into the model's names: it applies `rename` and drops wrappers' names.
    translator = KeyTranslator(paths, rename)
    if isinstance(source, nn.Module):
        return _weights_of_module(source, key, translator)

    checkpoint = _open_checkpoint(source)
    # Without a `key`, this searches for the dict of weights. `found_key` is "" for the top level.
    found_key, state = find_weights(checkpoint.contents, key, checkpoint.label, translator)
    is_compact = MANIFEST in state  # only compact changes have this key; `unpack` decodes them
    saved_values = unpack(state, checkpoint.label) if is_compact else state
    values, versions = translator.translate(saved_values, _metadata(state))
    if convert and not is_compact:  # compact changes have a model's own layout already
        values = in_todays_layout(values, paths)
    return Weights(
        values, versions, key=found_key or None, path=checkpoint.path, is_compact=is_compact
    )


def check_readable(path: Path, paths: Paths) -> None:
    """Raise a `FreezableError` unless weights can be read from this file or folder."""
    read_weights(path, paths, convert=False)


def _weights_of_module(module: nn.Module, key: str | None, translator: KeyTranslator) -> Weights:
    if key is not None:
        raise FreezableError(
            "key= picks an entry of a checkpoint. For a part of a module, pass that part."
        )
    state = state_without_wrappers(module)
    values, versions = translator.translate(state.values, state.metadata)
    return Weights(values, versions)


class _Checkpoint(NamedTuple):
    contents: Mapping[Any, Any]
    #: What to call the checkpoint in messages.
    label: str
    #: The file that the checkpoint comes from, if any.
    path: str | None


def _open_checkpoint(source: object) -> _Checkpoint:
    """The checkpoint that a path or a dict stands for."""
    if isinstance(source, str | os.PathLike):
        path = os.fspath(source)
        return _Checkpoint(_read_dict(path), label=f"'{path}'", path=path)
    if isinstance(source, Mapping):
        return _Checkpoint(source, label="The source", path=None)
    raise TypeError(
        f"The source must be a module, a state dict or a path, not {type(source).__name__}."
    )


def _read_dict(path: str) -> Mapping[Any, Any]:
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
