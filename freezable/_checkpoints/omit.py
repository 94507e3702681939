"""A trainer's checkpoints under `omit=`, which leave out only what a file holds.

A selected tensor is left out for as long as it keeps the values that it started with. Those are
either in the base, such as the pretrained files, or else go into a shared file beside the
checkpoints. The callbacks for Lightning and transformers both save and load through `Omission`.

Such a checkpoint is in the format of *compact changes*. It has a *manifest*, which lists each
tensor, with a hash of what was left out and the name of the file that holds it.
"""

import os
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary, ref

import torch
from torch import Tensor, nn

from .._errors import FreezableError, check_type
from .._memory.hashes.checksum import checksums
from .._selectors import Selection, Selector, parse
from .._torch.paths import Paths
from .._torch.tensors import has_no_values, is_ordinary, is_quantised
from .._torch.tree import Tree, unwrap
from .._training.entries.cells import cells_of
from .base_files import BaseFiles, Unchanged
from .compact import WITH_FILES, Omitted, Writer, hash_of
from .fetch import Fetcher, folders_beside
from .names import bare, owner_of
from .rows import as_dtype
from .shared import Folder, SharedFiles
from .source import read_weights

#: The latest `Omission` of each model. Any load into that model can use its files.
_latest: WeakKeyDictionary[nn.Module, "Omission"] = WeakKeyDictionary()


def check_omit(selector: Selector | None) -> Selector | None:
    """The selector as a list, since a generator can be used only once, or None if it is empty."""
    if selector is None:
        return None
    return parse(selector) or None


def check_base(base: str | os.PathLike[str] | None, omit: Selector | None) -> str | None:
    """A callback's `base=`, as a path that does not depend on the working directory."""
    check_type("base", base, str, os.PathLike, type(None))
    if base is None:
        return None
    if omit is None:
        raise FreezableError("base= holds what omit= leaves out. Add omit='*', or drop base=.")
    if not os.fspath(base):
        raise FreezableError("base= is empty. Name a file, or '.' for the current folder.")
    return os.path.abspath(os.path.expanduser(base))


def omission_of(module: nn.Module) -> "Omission | None":
    """The latest `Omission` that was made for this model, if any."""
    return _latest.get(unwrap(module))


def fetcher_for(module: nn.Module, paths: Paths, folders: Iterable[Folder]) -> Fetcher:
    """A `Fetcher` that looks in `folders`, and then in the places that the callback knows."""
    omission = omission_of(module)
    if omission is None:
        return Fetcher(paths, folders, [])
    folders = [*folders, *omission.folders]
    if omission.base is None:
        return Fetcher(paths, folders, [])
    return Fetcher(paths, [*folders, *folders_beside(omission.base)], [omission.base])


class Omission:
    """Leaves the selected tensors out of a model's checkpoints, for as long as they are unchanged.

    Make it while all that is going to train is unfrozen, and before a checkpoint is loaded.

    Args:
        module: The model, as the program has built it.
        selector: What may be left out.
        exclude: What may not.
        strict: Whether each selector must match.
        base: The user's `base=`: the path of the weights that the model started from.
        lasting: The files or folders of weights that checkpoints may rely on, since the run will
            not delete them.
        folders: Where the run's shared files may be. Each save adds its own folder.
        dtype: The dtype to which the trainer is going to convert the model.
        skip_quantised: Whether quantised weights are left out even if no file holds them.
    """

    def __init__(
        self,
        module: nn.Module,
        selector: Selector,
        *,
        exclude: Selector = (),
        strict: bool = True,
        base: str | None = None,
        lasting: Iterable[Path] = (),
        folders: Iterable[Folder] = (),
        dtype: torch.dtype | None = None,
        skip_quantised: bool = False,
    ) -> None:
        self._module = ref(module)
        self.base = Path(base) if base else None
        self.folders = list(folders)
        self._base_files = BaseFiles(lasting)
        self._shared_files = SharedFiles()
        self._has_loaded = False
        #: For each selected key, the values that count as unchanged. Each is a quick checksum that
        #: recognises the value, mapped to the hash that the manifest stores for it.
        self._whole: dict[str, dict[object, str]] = {}
        #: For a parameter with frozen rows: its other rows, and the hashes of the frozen ones.
        self._rows: dict[str, tuple[list[int], set[str]]] = {}
        #: The quantised weights that `skip_quantised` covers.
        self._needs_no_file: set[str] = set()

        # Go on comparing with the values from before an earlier `fit`, if there was one. What has
        # trained there then stays in the checkpoints, where the user expects it.
        earlier = omission_of(module)
        started_as = earlier._whole if earlier else {}
        if earlier:
            self._shared_files = earlier._shared_files
            self.folders = list(dict.fromkeys([*self.folders, *earlier.folders]))

        paths = self._paths()
        selection = Selection(paths, [selector], exclude, strict=strict)
        for full_key, value in module.state_dict().items():
            key = bare(full_key)  # without the names of wrappers such as DDP
            part = owner_of(full_key, paths)
            # What is lazy or on the meta device gets its values later, so it is always saved.
            if part not in selection or not isinstance(value, Tensor) or has_no_values(value):
                continue
            if skip_quantised and isinstance(part, Tensor) and is_quantised(part):
                self._needs_no_file.add(key)
            rows = _rows_that_train(part)
            if rows:
                self._rows[key] = rows, set()
            elif key in started_as:
                self._whole[key] = started_as[key]
                continue
            else:
                self._whole[key] = {}
            self._note(key, value)
            if dtype is not None:
                self._note(key, as_dtype(value, dtype))
        _latest[unwrap(module)] = self

    def _paths(self) -> Paths:
        module = self._module()
        assert module is not None
        return Paths.of_tree(Tree(module), buffers=True)

    def _note(self, key: str, value: Tensor) -> None:
        """From now on, count this value of a key as unchanged."""
        if key in self._rows:
            rows, hashes = self._rows[key]
            for dtype in {value.dtype, torch.float32}:  # it may be upcast later
                hashes.add(hash_of(value, dtype, rows))
        elif key in self._whole:
            checksum = _checksum(value)
            if checksum not in self._whole[key]:
                self._whole[key][checksum] = hash_of(value)

    def note_loaded(self, saved: Mapping[str, Any], loaded: Mapping[str, Any]) -> None:
        """After a load, count as unchanged the values that the checkpoint had left out.

        Later checkpoints then leave them out too, even if this process built the model with other
        values. `saved` has the checkpoint's entries, and `loaded` the values that the model gets
        for them.
        """
        self._has_loaded = True
        for key, omitted in saved.items():
            value = loaded.get(key)
            if (
                isinstance(omitted, Omitted)
                and isinstance(value, Tensor)
                and not has_no_values(value)
            ):
                self._note(bare(key), as_dtype(value, omitted.dtype))
                if omitted.shared is not None:
                    self._shared_files.remember(omitted.shared)

    def begin(self, state: Mapping[str, Any]) -> None:
        """Compare with the base as training begins, so that the first save is as quick as any."""
        paths = self._paths()
        # Read the base only to raise if its path is wrong. A resumed run can do without the file.
        if self.base is not None and not self._has_loaded:
            read_weights(self.base, paths, convert=False)
        if self._base_files.exist:
            self._base_files.compare(self._unchanged(state, {}).values(), paths)

    def compact(
        self,
        state: Mapping[str, Any],
        folder: Folder,
        *,
        old_keys: Mapping[str, str] | None = None,
        use_base: bool = True,
    ) -> dict[str, Any]:
        """`state` as compact changes, which share its memory. Writes a shared file if need be.

        Args:
            state: The model's `state_dict`.
            folder: The folder of the checkpoints.
            old_keys: For each key of `state` that was renamed, the key that the model has.
            use_base: False if the base may be replaced by a checkpoint in that folder.
        """
        unchanged = self._unchanged(state, old_keys or {})
        if use_base:
            self._base_files.compare(unchanged.values(), self._paths())

        # For each tensor, the manifest's field that says where it is. The rest get a shared file.
        sources: dict[str, dict[str, str]] = {}
        to_share: dict[str, Tensor] = {}
        for name, tensor in unchanged.items():
            in_base = self._base_files.lookup(tensor) if use_base else None
            if in_base:
                file_name, unchanged[name] = in_base  # it may now have more rows to store
                sources[name] = {"base": file_name}
            elif tensor.keys[0] in self._needs_no_file:
                sources[name] = {}
            else:
                to_share[tensor.hash] = tensor.value
        shared_files = self._shared_files.provide(folder, to_share)
        if folder not in self.folders:
            self.folders.append(folder)

        writer = Writer(WITH_FILES)
        for names in _ties(state):
            name = names[0]
            if name not in unchanged:
                writer.store(names, state[name])
                continue
            tensor = unchanged[name]
            source = sources.get(name)
            if source is None:
                source = {"shared": shared_files[tensor.hash]}
            if tensor.rows is None:
                writer.omit(names, tensor.value, tensor.hash, **source)
            else:
                writer.store_rows(names, tensor.value, tensor.rows, tensor.hash, **source)
        return with_versions(state, writer.result())

    def _unchanged(
        self, state: Mapping[str, Any], old_keys: Mapping[str, str]
    ) -> dict[str, Unchanged]:
        """What may be left out of `state`, by the first name of each tensor.

        `old_keys` is as in `compact`.
        """
        found = {}
        for names in _ties(state):
            value = state[names[0]]
            keys = [bare(old_keys.get(name, name)) for name in names]
            if keys[0] in self._rows:
                trainable_rows, hashes = self._rows[keys[0]]
                if trainable_rows[-1] >= len(value):  # the tensor has shrunk
                    continue
                frozen_hash = hash_of(value, except_rows=trainable_rows)
                if frozen_hash in hashes:
                    found[names[0]] = Unchanged(keys, value, trainable_rows, frozen_hash)
            elif keys[0] in self._whole:
                known = self._whole[keys[0]].get(_checksum(value))
                if known is not None:
                    found[names[0]] = Unchanged(keys, value, None, known)
        return found


def _checksum(value: Tensor) -> object:
    """A quick way to recognise a value. Hashing at every save would take longer than writing."""
    by_name = checksums([("value", value)])
    return tuple(by_name["value"])


def _rows_that_train(part: object) -> list[int]:
    """The trainable rows of a parameter that also has frozen rows. Otherwise an empty list."""
    if not is_ordinary(part) or not part.requires_grad:
        return []
    cells = cells_of(part)  # which of its elements are frozen, or None if all are alike
    if not cells:
        return []
    trainable = ~cells.frozen
    edges = trainable.rows().edges  # the start and the stop of each run of rows, in turn
    rows = [row for start, stop in zip(edges[::2], edges[1::2]) for row in range(start, stop)]
    return rows if len(rows) < len(part) else []


def _ties(state: Mapping[str, Any]) -> Iterable[list[str]]:
    """The keys, grouped by the memory that they stand for."""
    groups: dict[object, list[str]] = {}
    for key, value in state.items():
        identity: object = key
        if is_ordinary(value):
            identity = (value.device, value.data_ptr(), value.dtype, value.shape, value.stride())
        groups.setdefault(identity, []).append(key)
    return groups.values()


def with_versions(state: Any, values: dict[str, Any]) -> dict[str, Any]:
    """These values, with the modules' versions that torch keeps as an attribute of `state`."""
    result = OrderedDict(values)
    vars(result).update(getattr(state, "__dict__", {}))
    return result
