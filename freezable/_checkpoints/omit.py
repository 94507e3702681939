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
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, ref

import torch
from torch import Tensor, nn

from .._errors import FreezableError, check_type
from .._selectors import Selection, Selector, parse
from .._torch.paths import Paths
from .._torch.tensors import has_no_values, is_ordinary, is_quantised
from .._torch.tree import Tree, unwrap
from .._training.entries.cells import frozen_cells_of
from .base_files import BaseFiles, Omittable
from .compact import IN_NO_FILE, VERSION_WITH_FILE_NAMES, CompactWriter, Location, Omitted
from .fetch import Fetcher, folders_beside
from .names import strip_all_wrappers, tensor_or_module_for
from .rows import cast_if_float
from .shared import Folder, SharedFiles
from .source import check_readable
from .starting_values import StartingValues

#: The latest `Omission` of each model. Any load into that model can use its files.
_latest: WeakKeyDictionary[nn.Module, "Omission"] = WeakKeyDictionary()


def checked_omit(selector: Selector | None) -> Selector | None:
    """The selector as a list, since a generator can be used only once, or None if it is empty."""
    if selector is None:
        return None
    return parse(selector) or None


def checked_base(base: str | os.PathLike[str] | None, omit: Selector | None) -> str | None:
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


class _LeftOut(NamedTuple):
    """A tensor that a checkpoint leaves out, and the file that holds it instead."""

    omittable: Omittable
    location: Location


class Omission:
    """Leaves the selected tensors out of a model's checkpoints, for as long as they are unchanged.

    Make it while all that is going to train is unfrozen, and before a checkpoint is loaded.

    Args:
        module: The model, as the program has built it.
        selector: What may be left out.
        exclude: What may not.
        strict: Whether each selector must match.
        base: The user's `base=`: the path of the weights that the model started from.
        reliable_bases: Files or folders of weights that checkpoints may rely on, as the run will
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
        reliable_bases: Iterable[Path] = (),
        folders: Iterable[Folder] = (),
        dtype: torch.dtype | None = None,
        skip_quantised: bool = False,
    ) -> None:
        self._module = ref(module)
        self.base = Path(base) if base else None
        self.folders = list(folders)
        self._reliable_bases = BaseFiles(reliable_bases)
        self._shared_files = SharedFiles()
        self._starting_values = StartingValues()
        self._has_loaded_checkpoint = False
        earlier = omission_of(module)
        if earlier:
            self._carry_on_from(earlier)

        selection = Selection(self._paths(), [selector], exclude, strict=strict)
        selected = _selected_tensors(module, selection)
        for key, value, part in selected:
            self._starting_values.watch(key, value, _rows_that_train(part), future_dtype=dtype)
        #: The keys that are left out even if no file holds their values.
        self._keys_needing_no_file: set[str] = set()
        if skip_quantised:
            self._keys_needing_no_file = {
                key for key, _, part in selected if isinstance(part, Tensor) and is_quantised(part)
            }
        _latest[unwrap(module)] = self

    def _carry_on_from(self, earlier: "Omission") -> None:
        """Go on comparing with the values from before an earlier `fit`, and use its shared files.

        What has trained in that run then stays in the checkpoints, where the user expects it.
        """
        self._starting_values = StartingValues(earlier._starting_values)
        self._shared_files = earlier._shared_files
        self.folders = list(dict.fromkeys([*self.folders, *earlier.folders]))

    def _paths(self) -> Paths:
        module = self._module()
        assert module is not None
        return Paths.of_tree(Tree(module), buffers=True)

    def note_loaded(self, saved: Mapping[str, Any], loaded: Mapping[str, Any]) -> None:
        """After a load, count as unchanged the values that the checkpoint had left out.

        Later checkpoints then leave them out too, even if this process built the model with other
        values. `saved` has the checkpoint's entries, and `loaded` the values that the model gets
        for them.
        """
        self._has_loaded_checkpoint = True
        for key, omitted in saved.items():
            value = loaded.get(key)
            if not isinstance(omitted, Omitted) or not _is_tensor_with_values(value):
                continue
            as_saved = cast_if_float(value, omitted.dtype)
            self._starting_values.count_as_unchanged(strip_all_wrappers(key), as_saved)
            if omitted.shared_file is not None:
                self._shared_files.remember(omitted.shared_file)

    def compare_with_base(self, state: Mapping[str, Any]) -> None:
        """Compare with the base as training begins, so that the first save is as quick as any."""
        paths = self._paths()
        # A resumed run can do without the user's `base=`. For any other, a wrong path is an error.
        if self.base is not None and not self._has_loaded_checkpoint:
            check_readable(self.base, paths)
        if self._reliable_bases.any_exists():
            omittables = self._find_omittable(state, old_keys={})
            self._reliable_bases.search_and_remember(omittables.values(), paths)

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
        omittables = self._find_omittable(state, old_keys or {})
        in_base = self._leave_to_bases(omittables) if use_base else {}
        others = {name: omittables[name] for name in omittables if name not in in_base}
        left_out = {**in_base, **self._leave_to_shared_files(others, folder)}
        if folder not in self.folders:
            self.folders.append(folder)
        return with_metadata_of(state, _as_compact_changes(state, left_out))

    def _find_omittable(
        self, state: Mapping[str, Any], old_keys: Mapping[str, str]
    ) -> dict[str, Omittable]:
        """What may be left out of `state`, by the first name of each tensor.

        For each key of `state` that was renamed, `old_keys` has the key that the model has.
        """
        found = {}
        for names in _group_keys_by_memory(state):
            model_keys = [strip_all_wrappers(old_keys.get(name, name)) for name in names]
            omittable = self._starting_values.omittable_if_unchanged(model_keys, state[names[0]])
            if omittable is not None:
                found[names[0]] = omittable
        return found

    def _leave_to_bases(self, omittables: dict[str, Omittable]) -> dict[str, _LeftOut]:
        """Those of the tensors that a base has. Any rows that it lacks are to be stored."""
        self._reliable_bases.search_and_remember(omittables.values(), self._paths())
        left_out = {}
        for name, omittable in omittables.items():
            match = self._reliable_bases.remembered_match(omittable)
            if match is not None:
                narrowed = replace(omittable, rows_to_store=match.rows_to_store, hash=match.hash)
                left_out[name] = _LeftOut(narrowed, Location(base_file=match.file_name))
        return left_out

    def _leave_to_shared_files(
        self, omittables: dict[str, Omittable], folder: Folder
    ) -> dict[str, _LeftOut]:
        """Write to a shared file those of the tensors that need a file and are in none yet."""
        to_share = {
            name: omittable
            for name, omittable in omittables.items()
            if omittable.keys[0] not in self._keys_needing_no_file
        }
        values_by_hash = {omittable.hash: omittable.value for omittable in to_share.values()}
        file_by_hash = self._shared_files.ensure_written(folder, values_by_hash)
        left_out = {}
        for name, omittable in omittables.items():
            location = IN_NO_FILE
            if name in to_share:
                location = Location(shared_file=file_by_hash[omittable.hash])
            left_out[name] = _LeftOut(omittable, location)
        return left_out


class _SelectedTensor(NamedTuple):
    #: Its key in the `state_dict`, without the names of wrappers such as DDP.
    key: str
    value: Tensor
    #: The parameter or buffer itself, or for extra state, its module.
    part: object


def _selected_tensors(module: nn.Module, selection: Selection) -> list[_SelectedTensor]:
    """The selected tensors of the model's `state_dict`.

    One that is lazy or on the meta device gets its values later. It is skipped, so is always saved.
    """
    selected = []
    for key, value in module.state_dict().items():
        part = tensor_or_module_for(key, selection.paths)
        if part in selection and _is_tensor_with_values(value):
            selected.append(_SelectedTensor(strip_all_wrappers(key), value, part))
    return selected


def _is_tensor_with_values(value: object) -> bool:
    return isinstance(value, Tensor) and not has_no_values(value)


def _as_compact_changes(state: Mapping[str, Any], left_out: dict[str, _LeftOut]) -> dict[str, Any]:
    """Store all of `state` but `left_out`, which is keyed by the first name of each tensor."""
    writer = CompactWriter(version=VERSION_WITH_FILE_NAMES)
    for names in _group_keys_by_memory(state):
        if names[0] not in left_out:
            writer.store(names, state[names[0]])
            continue
        omittable, location = left_out[names[0]]
        value, rows = omittable.value, omittable.rows_to_store
        if rows is None:
            writer.omit(names, value, known_hash=omittable.hash, location=location)
        else:
            writer.store_rows(names, value, rows, known_hash=omittable.hash, location=location)
    return writer.result()


def _rows_that_train(part: object) -> list[int]:
    """The trainable rows of a parameter that also has frozen rows. Otherwise an empty list."""
    if not is_ordinary(part) or not part.requires_grad:
        return []
    cells = frozen_cells_of(part)  # which of its elements are frozen, or None if all are alike
    if not cells:
        return []
    trainable = ~cells.frozen
    edges = trainable.rows().edges  # the start and the stop of each run of rows, in turn
    rows = [row for start, stop in zip(edges[::2], edges[1::2]) for row in range(start, stop)]
    return rows if len(rows) < len(part) else []


def _group_keys_by_memory(state: Mapping[str, Any]) -> Iterable[list[str]]:
    """The keys, with those of a tied tensor in one group. A `state_dict` has views of it."""
    groups: dict[object, list[str]] = {}
    for key, value in state.items():
        identity: object = key
        if is_ordinary(value):
            identity = (value.device, value.data_ptr(), value.dtype, value.shape, value.stride())
        groups.setdefault(identity, []).append(key)
    return groups.values()


def with_metadata_of(state: Any, values: dict[str, Any]) -> dict[str, Any]:
    """These values, with the modules' versions that torch keeps as an attribute of `state`."""
    result = OrderedDict(values)
    vars(result).update(getattr(state, "__dict__", {}))
    return result
