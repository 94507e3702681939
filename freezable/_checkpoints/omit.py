"""A trainer's checkpoints under `omit=`, which leave out only what a file holds.

A selected tensor is left out for as long as it keeps the values that it started with. The *base*,
such as the pretrained files, may have those values. Otherwise they go into a *shared file* beside
the checkpoints. The callbacks for Lightning and transformers both save and load through
`OmitTracker`.

Such a checkpoint is in the format of *compact changes*. It has a *manifest*, which lists each
tensor, with a hash of what was left out and the name of the file that holds it.
"""

import os
from collections import OrderedDict
from collections.abc import Iterable, Mapping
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
from .fetch import Fetcher, folder_and_parent_of
from .names import strip_all_wrappers, tensor_or_module_for
from .rows import cast_if_float
from .shared import Folder, SharedFiles
from .source import check_readable
from .starting_values import StartingValues

#: The latest `OmitTracker` of each model. Any load into that model can use its files.
_latest: WeakKeyDictionary[nn.Module, "OmitTracker"] = WeakKeyDictionary()


def checked_omit(selector: Selector | None) -> Selector | None:
    """A callback's `omit=` as a list of selectors, or None if it has no selector.

    `parse` raises if the value is no selector, so a wrong `omit=` fails as the callback is made. It
    also turns a generator, which can be read only once, into a list. A list is a `Selector` too.
    """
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


def omit_tracker_of(module: nn.Module) -> "OmitTracker | None":
    """The latest `OmitTracker` that was made for this model, if any."""
    return _latest.get(unwrap(module))


def omitted_values_fetcher(module: nn.Module, paths: Paths, folders: Iterable[Folder]) -> Fetcher:
    """A `Fetcher`, which finds in files the tensors that a checkpoint of this model leaves out.

    The fetcher looks for shared files in `folders`. If a callback saves the model with `omit=`, the
    fetcher also searches the folders of that run, and the callback's `base=`. `paths` has the
    dotted names of the model's modules and tensors.
    """
    omit_tracker = omit_tracker_of(module)
    if omit_tracker is None:
        return Fetcher(paths, folders, bases=[])
    folders = [*folders, *omit_tracker.folders]
    base = omit_tracker.base
    if base is None:
        return Fetcher(paths, folders, bases=[])
    # The base may itself be a checkpoint that leaves tensors to shared files. For a base such as
    # "run/checkpoint-500", those files are in the parent folder, "run".
    return Fetcher(paths, [*folders, *folder_and_parent_of(base)], bases=[base])


class _LeftOut(NamedTuple):
    """A tensor that a checkpoint leaves out, and the file that holds it instead."""

    omittable: Omittable
    location: Location


class OmitTracker:
    """Leaves the selected tensors out of a model's checkpoints, for as long as they are unchanged.

    The constructor hashes the selected tensors as their starting values, so call it before a
    checkpoint is loaded. It also notes which rows of a partly frozen tensor train, so all that is
    going to train must be unfrozen at that time. The new object takes the place of any earlier
    `OmitTracker` of the model, so that later loads into the model find it.

    Args:
        module: The model, as the program has built it.
        selector: What may be left out.
        exclude: What must always be stored.
        strict: Whether each selector must match.
        base: The user's `base=`: the path of the weights that the model started from. A load looks
            there for omitted tensors.
        reliable_bases: The files or folders of weights to which a save may leave tensors. The
            caller passes `base` or the pretrained files, unless the run is known to replace them.
        folders: Where the run's shared files may be. Each save adds its own folder.
        dtype: The dtype to which the trainer is going to convert the model.
        omit_quantised_without_file: Whether to omit quantised weights even if no file has them.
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
        omit_quantised_without_file: bool = False,
    ) -> None:
        self._module = ref(module)
        self.base = Path(base) if base else None
        self.folders = list(folders)
        self._bases_for_saving = BaseFiles(reliable_bases)
        self._shared_files = SharedFiles()
        self._starting_values = StartingValues()
        self._has_loaded_checkpoint = False
        earlier = omit_tracker_of(module)
        if earlier:
            self._carry_on_from(earlier)

        selection = Selection(self._paths(), [selector], exclude, strict=strict)
        selected = _selected_tensors(module, selection)
        # Hash each tensor, so that a save can tell whether it has changed. If only some of its
        # rows train, the hash covers only the frozen rows. If both this run and the earlier run
        # compare a tensor as a whole, the earlier hash is kept. Any other tensor is hashed afresh.
        for key, value, part in selected:
            trainable_rows = _trainable_rows_if_partly_frozen(part)
            self._starting_values.track_by_hash(key, value, trainable_rows, future_dtype=dtype)
        #: The model's keys of the quantised weights that are never copied into a shared file.
        self._keys_needing_no_file: set[str] = set()
        if omit_quantised_without_file:
            self._keys_needing_no_file = {
                key for key, _, part in selected if isinstance(part, Tensor) and is_quantised(part)
            }
        _latest[unwrap(module)] = self

    def _carry_on_from(self, earlier: "OmitTracker") -> None:
        """Go on comparing with the values from before an earlier `fit`, and use its shared files.

        Say that a layer trains in a first `fit` and is frozen in a second. The layer still counts
        as changed, so the second run's checkpoints store it, as the user expects.
        """
        self._starting_values = StartingValues(earlier._starting_values)
        self._shared_files = earlier._shared_files
        self.folders = list(dict.fromkeys([*self.folders, *earlier.folders]))

    def _paths(self) -> Paths:
        module = self._module()
        assert module is not None
        return Paths.of_tree(Tree(module), buffers=True)

    def count_omitted_as_unchanged(
        self, saved: Mapping[str, Any], loaded: Mapping[str, Any]
    ) -> None:
        """After a load, count as unchanged the values that the checkpoint had left out.

        Later checkpoints then leave those values out too, even if this process built the model with
        other values. They may also refer to the shared files that this checkpoint refers to.

        Args:
            saved: The checkpoint's entries, with an `Omitted` for each tensor that it left out. The
                `Omitted` has only a hash, and no values.
            loaded: The model's `state_dict` as it is after the load, which has the values.
        """
        self._has_loaded_checkpoint = True
        for key, omitted in saved.items():
            value = loaded.get(key)
            if not isinstance(omitted, Omitted) or not _is_tensor_with_values(value):
                continue
            # The trainer may not yet have converted the model to the dtype in which it is saved.
            as_saved = cast_if_float(value, omitted.dtype)
            self._starting_values.add_starting_value(strip_all_wrappers(key), as_saved)
            if omitted.shared_file is not None:
                self._shared_files.remember(omitted.shared_file)

    def check_and_search_base(self, state: Mapping[str, Any]) -> None:
        """Check that `base=` can be read, and find which omittable tensors of `state` a base has.

        Call this as training begins. It remembers what it finds, so that the first save is as quick
        as later saves.
        """
        paths = self._paths()
        self._refuse_unreadable_base(paths)
        if self._bases_for_saving.any_exists():
            omittables = self._find_omittable(state, old_keys={})
            self._bases_for_saving.search_and_remember(omittables.values(), paths)

    def _refuse_unreadable_base(self, paths: Paths) -> None:
        """Raise an error if the user's `base=` cannot be read, unless the run has been resumed.

        In a new run, such a path is most likely a mistake. A resumed run has loaded its checkpoint
        already, so it can go on without the base. Its saves then use shared files instead.
        """
        if self.base is not None and not self._has_loaded_checkpoint:
            check_readable(self.base, paths)

    def compact(
        self,
        state: Mapping[str, Any],
        folder: Folder,
        *,
        old_keys: Mapping[str, str] | None = None,
        use_base: bool = True,
    ) -> dict[str, Any]:
        """Turn `state` into compact changes, and write a shared file if the changes need one.

        The tensors that are stored whole are not copied, so they share their memory with `state`.

        Args:
            state: The model's `state_dict`.
            folder: The folder of the checkpoints.
            old_keys: For each key of `state` that was renamed, the key that the model has.
            use_base: Whether tensors may be left to a base. With False, they go into shared files.
                Pass False if a checkpoint in `folder` may overwrite the base.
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
        """The selected tensors of `state` that are unchanged, and so may be left out, by key.

        A tied tensor has several keys, and is listed only under the first. If a hook has renamed a
        key of `state`, `old_keys` maps the new key to the key that the model uses.
        """
        found = {}
        for names in _group_keys_by_memory(state):
            model_keys = [strip_all_wrappers(old_keys.get(name, name)) for name in names]
            omittable = self._starting_values.omittable_if_unchanged(model_keys, state[names[0]])
            if omittable is not None:
                found[names[0]] = omittable
        return found

    def _leave_to_bases(self, omittables: dict[str, Omittable]) -> dict[str, _LeftOut]:
        """Find the tensors that a base has, and leave each of them to that base's file.

        A table may have gained rows since the base was saved. The checkpoint stores those rows.
        """
        self._bases_for_saving.search_and_remember(omittables.values(), self._paths())
        left_out = {}
        for name, omittable in omittables.items():
            match = self._bases_for_saving.remembered_match(omittable)
            if match is not None:
                location = Location(base_file=match.file_name)
                left_out[name] = _LeftOut(omittable.limited_to_rows_in(match), location)
        return left_out

    def _leave_to_shared_files(
        self, omittables: dict[str, Omittable], folder: Folder
    ) -> dict[str, _LeftOut]:
        """Make sure that shared files in `folder` hold these tensors, and return where each one is.

        With `omit_quantised_without_file`, quantised weights are written to no file, so the model
        that loads the checkpoint must have them already. A QLoRA model does, since it quantises the
        pretrained weights as it is built.
        """
        to_share = {
            name: omittable
            for name, omittable in omittables.items()
            if omittable.keys[0] not in self._keys_needing_no_file
        }
        values_by_hash = {
            omittable.omitted_hash: omittable.value for omittable in to_share.values()
        }
        file_by_hash = self._shared_files.ensure_written(folder, values_by_hash)
        left_out = {}
        for name, omittable in omittables.items():
            location = IN_NO_FILE
            if name in to_share:
                location = Location(shared_file=file_by_hash[omittable.omitted_hash])
            left_out[name] = _LeftOut(omittable, location)
        return left_out


class _SelectedTensor(NamedTuple):
    #: The tensor's key in the `state_dict`, without the names of wrappers such as DDP.
    key: str
    value: Tensor
    #: The parameter or buffer itself, or for extra state, its module.
    part: object


def _selected_tensors(module: nn.Module, selection: Selection) -> list[_SelectedTensor]:
    """The selected tensors of the model's `state_dict`.

    A tensor that is lazy or on the meta device is skipped, since it has no starting values yet.
    Checkpoints therefore always store such a tensor.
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
    """Build a checkpoint that stores the tensors of `state`, except for those in `left_out`.

    A tensor in `left_out` gets a manifest entry in place of its values. If some of its rows train
    or are missing from the base, the checkpoint still stores those rows. A tied tensor is in
    `left_out` under the first of its keys.
    """
    writer = CompactWriter(version=VERSION_WITH_FILE_NAMES)
    for names in _group_keys_by_memory(state):
        if names[0] not in left_out:
            writer.store(names, state[names[0]])
            continue
        omittable, location = left_out[names[0]]
        value, rows = omittable.value, omittable.rows_to_store
        if rows is None:
            writer.omit(names, value, known_hash=omittable.omitted_hash, location=location)
        else:
            writer.store_rows(
                names, value, rows, known_hash=omittable.omitted_hash, location=location
            )
    return writer.result()


def _trainable_rows_if_partly_frozen(part: object) -> list[int]:
    """The numbers of the trainable rows, for a parameter in which all other rows are frozen.

    An example is an embedding table in which only the new tokens train. An empty list tells the
    caller to compare the tensor as a whole. That is the result if all rows train or none does.
    """
    # Only a plain dense tensor is split into rows. A sparse or quantised one is compared whole.
    if not is_ordinary(part) or not part.requires_grad:
        return []
    cells = frozen_cells_of(part)  # None unless single elements were frozen, as by "weight[:10]"
    if not cells:
        return []
    trainable_region = ~cells.frozen  # a `Region`, which is a set of the parameter's elements
    row_ranges = trainable_region.rows().ranges  # the rows that have any trainable element
    rows = [row for start, stop in row_ranges for row in range(start, stop)]
    every_row_trains = len(rows) >= len(part)
    return [] if every_row_trains else rows


def _group_keys_by_memory(state: Mapping[str, Any]) -> Iterable[list[str]]:
    """Group the keys of a `state_dict`, so that all the keys of a tied tensor are in one group.

    A `state_dict` has a separate tensor object for each key, so ties show only in the memory.
    """
    groups: dict[object, list[str]] = {}
    for key, value in state.items():
        identity: object = key  # a value whose memory we cannot compare gets a group of its own
        if is_ordinary(value):  # a dense tensor with its own memory
            identity = (value.device, value.data_ptr(), value.dtype, value.shape, value.stride())
        groups.setdefault(identity, []).append(key)
    return groups.values()


def with_metadata_of(state: Any, values: dict[str, Any]) -> dict[str, Any]:
    """Copy `values` into an `OrderedDict` that has the attributes of the `state_dict` `state`.

    torch keeps the modules' versions in the attribute `_metadata`, which `load_state_dict` reads.
    """
    result = OrderedDict(values)
    vars(result).update(getattr(state, "__dict__", {}))
    return result
