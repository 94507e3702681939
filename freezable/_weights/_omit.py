"""A trainer's checkpoints without their base, which is what the program rebuilds at each start."""

import os
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from .._entries._cells import cells_of
from .._model._checksum import checksums
from .._model._digest import digest
from .._model._paths import Paths
from .._model._tensors import is_blank, is_ordinary
from .._model._tree import Tree
from .._select import Selection, Selector, parse
from .._state._hold import is_held
from ._compact import Writer, as_dtype, hash_of_other_rows
from ._names import owner_of, place_of

#: For each module and key: the checksums that it had when it was built, each with its digest. They
#: outlast a run, because a second one starts from trained weights, which no program rebuilds.
_as_built: WeakKeyDictionary[nn.Module, dict[str, dict[object, str]]] = WeakKeyDictionary()
#: For each module: the file that `load_weights` read each of its tensors from, or None for changes.
_sources: WeakKeyDictionary[nn.Module, dict[str, Path | None]] = WeakKeyDictionary()


def check_omit(selector: Selector | None) -> Selector | None:
    """The selector in a form that can be used again, or None if it is empty."""
    return None if selector is None else parse(selector) or None


def note_source(paths: Paths, keys: Iterable[str], path: str | None) -> None:
    """Neither changes nor a file that a checkpoint replaces can be that checkpoint's base."""
    file = Path(path).expanduser().resolve() if path else None
    for key in keys:
        owner, name = place_of(key, paths)
        _sources.setdefault(owner, {})[name] = file


class Omission:
    """Leaves the selected tensors out of checkpoints, for as long as they are as they were built.

    Args:
        module: The model, as the program has built it.
        selector: What may be left out.
        exclude: What may not.
        strict: Whether each selector must match.
        dtype: The dtype to which the trainer is going to convert the model.
        only_frozen: Whether to store what can change under the present flags even before it has.
        by_rows: Whether to leave out the frozen rows of a parameter whose other rows train.
    """

    def __init__(
        self,
        module: nn.Module,
        selector: Selector,
        *,
        exclude: Selector = (),
        strict: bool = True,
        dtype: torch.dtype | None = None,
        only_frozen: bool = False,
        by_rows: bool = False,
    ) -> None:
        paths = Paths.of_tree(Tree(module), buffers=True)
        selection = Selection(paths, [selector], exclude, strict=strict)
        known = _as_built.setdefault(module, {})
        self._whole: dict[str, dict[object, str]] = {}
        #: For a parameter with frozen rows: its other rows, and the hashes of the frozen ones.
        self._rows: dict[str, tuple[list[int], set[str]]] = {}
        self._files: dict[str, Path] = {}
        for key, value in module.state_dict().items():
            part, (owner, name) = owner_of(key, paths), place_of(key, paths)
            if part not in selection:
                continue
            sources = _sources.get(owner, {})
            if key not in known:
                # What is lazy or on the meta device gets its values later, so it is always saved.
                is_base = isinstance(value, Tensor) and not is_blank(value)
                is_base = is_base and sources.get(name, "") is not None
                forms = [value, as_dtype(value, dtype)] if dtype else [value]
                known[key] = {_checksum(form): digest(form) for form in forms if is_base}
            if file := sources.get(name):
                self._files[key] = file
            is_frozen = not part.requires_grad if isinstance(part, nn.Parameter) else is_held(owner)
            if is_frozen or not only_frozen:
                self._whole[key] = known[key]
            if by_rows and (rows := _rows_that_train(part)) and _checksum(value) in known[key]:
                dtypes = {value.dtype, torch.float32}  # it may be upcast later
                self._rows[key] = rows, {hash_of_other_rows(value, rows, d) for d in dtypes}

    def compact(
        self,
        state: Mapping[str, Any],
        replaces: str | os.PathLike[str],
        old_keys: Mapping[str, str] | None = None,
    ) -> dict[str, Any]:
        """`state` as compact changes, which share its memory.

        `replaces` is the file or folder that saving them may overwrite. `old_keys` has the model's
        own key for each one that was renamed.
        """
        place = Path(replaces).resolve()
        lost = {key for key, file in self._files.items() if file.is_relative_to(place)}
        writer = Writer()
        for names in _ties(state):
            value, key = state[names[0]], (old_keys or {}).get(names[0], names[0])
            known, (rows, hashes) = self._whole.get(key), self._rows.get(key, ([], set()))
            if key in lost:
                writer.store(names, value)
            elif known and (same := known.get(_checksum(value))):
                writer.omit(names, value, same)
            elif rows and (same := hash_of_other_rows(value, rows, None)) in hashes:
                writer.store_rows(names, value, rows, same)
            else:
                writer.store(names, value)
        return with_versions(state, writer.result())


def _checksum(value: Tensor) -> object:
    """A digest of every tensor at every save would take longer than to write them all."""
    return tuple(checksums([("", value)])[""])


def _rows_that_train(part: object) -> list[int]:
    """Empty, unless this is a parameter of which some rows are frozen and some are not."""
    if not (is_ordinary(part) and part.requires_grad and (cells := cells_of(part))):
        return []
    edges = (~cells.frozen).rows().edges
    rows = [row for start, stop in zip(edges[::2], edges[1::2]) for row in range(start, stop)]
    return rows if len(rows) < len(part) else []


def _ties(state: Mapping[str, Any]) -> Iterable[list[str]]:
    """The keys, grouped by the memory that they stand for."""
    groups: dict[object, list[str]] = {}
    for key, t in state.items():
        view = (t.device, t.data_ptr(), t.dtype, t.shape, t.stride()) if is_ordinary(t) else key
        groups.setdefault(view, []).append(key)
    return groups.values()


def with_versions(state: Any, values: dict[str, Any]) -> dict[str, Any]:
    """These values, with the modules' versions that torch keeps as an attribute of `state`."""
    result = OrderedDict(values)
    vars(result).update(getattr(state, "__dict__", {}))
    return result
