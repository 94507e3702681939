"""Lightning's checkpoints under `omit=`.

Lightning loads the weights before it tells any callback, and tells no callback of a checkpoint that
has only weights. But it always calls the module's own hooks, so this file overrides the module's
hooks. The user's hooks and other callbacks see a whole `state_dict`, when saving and when loading.

`omit=` leaves the selected weights out of a checkpoint while they are unchanged. A load gets the
omitted weights from the model, from the *base*, or from a *shared file*. The base is the saved
weights that the user names with `base=`. A shared file lies beside the checkpoints, and has what
the base lacks. The module's `OmitTracker` remembers the starting weights, and decides what to omit.
"""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary, ref

import torch
from torch import Tensor, nn

from ..._checkpoints.base import OmittedValueFinder
from ..._checkpoints.compact import MANIFEST, Omitted, unpack
from ..._checkpoints.omit import (
    OmitTracker,
    omit_tracker_of,
    omitted_values_fetcher,
    with_metadata_of,
)
from ..._errors import FreezableError
from ..._selectors import Selector
from ..._torch.overrides import AfterNextCall, Override, ensure_override
from ..._torch.paths import Paths
from ..._torch.tensors import has_no_values
from ..._torch.tree import Tree
from ..omit_request import OmitRequest
from .folders import folder_of, folders_with_shared_files

#: Under these precisions, Lightning converts the module to this dtype after it loads a checkpoint.
_DTYPE_BY_PRECISION = {
    "16-true": torch.float16,
    "bf16-true": torch.bfloat16,
    "64-true": torch.float64,
}
#: The entries of a checkpoint that hold the module's weights. `WeightAveraging` adds the second.
_WEIGHT_ENTRIES = ("state_dict", "current_model_state")
#: Lightning's tuners delete these files after one use, and would leave a shared file behind.
_TUNERS_FILES = (".lr_find_", ".scale_batch_size_")
#: For each module, the callback that has `omit=`, and what its checkpoints leave out.
_requests: WeakKeyDictionary[nn.Module, OmitRequest] = WeakKeyDictionary()


def refuse_if_omitted_weights_are_missing(checkpoint: dict[str, Any]) -> None:
    """Refuse a checkpoint that was saved with `omit=`, if its weights have not been put back.

    With `strict_loading = False`, Lightning would load such a checkpoint without a word.
    """
    # A save with `omit=` adds the key `MANIFEST`, and putting the weights back removes that key.
    if MANIFEST in checkpoint.get("state_dict", {}):
        raise FreezableError(
            "This checkpoint was saved with omit=, so it lacks some weights, and nothing has "
            "checked that the model has them. Pass FreezeCallback the same omit=."
        )


def install_omitting_hooks(
    callback: object, selector: Selector, base: str | None, trainer: Any, module: Any
) -> None:
    """Have the trainer's checkpoints leave out what is selected and has not changed.

    `selector` and `base` are the callback's `omit=` and `base=`. Call this from the callback's
    `setup`, which runs before the module's `setup`.
    """
    if trainer.strategy.restore_checkpoint_after_setup:  # as under FSDP and DeepSpeed
        raise FreezableError(
            f"omit= does not work under {type(trainer.strategy).__name__}, which saves and loads "
            "the weights in its own way. Drop omit=, or train on one device or with DDP."
        )
    ensure_override(trainer, "save_checkpoint", _save_checkpoint)
    ensure_override(module, "on_load_checkpoint", _complete_before_loading)
    # The tracker needs the dtype that Lightning will cast to, or the cast would look like a change.
    dtype = _DTYPE_BY_PRECISION.get(trainer.precision)
    # A selector that matches nothing is an error only in `fit`, since the module may build a part
    # such as a teacher model only for training.
    is_fit = trainer.state.fn == "fit"
    # The tracker gets the base twice: loads search `base`, and saves search `reliable_bases`.
    reliable_bases = [Path(base)] if base else []

    def remember_starting_weights(module: nn.Module) -> None:
        """Make the `OmitTracker`, which compares later weights with the module's present ones."""
        omit_tracker = OmitTracker(
            module, selector, strict=is_fit, base=base, reliable_bases=reliable_bases, dtype=dtype
        )
        _requests[module] = OmitRequest(ref(callback), omit_tracker)

    _call_once_built(module, remember_starting_weights)


def _call_once_built(module: Any, function: Callable[[nn.Module], None]) -> None:
    """Call `function(module)` after the last hook in which the module may build its layers."""
    # Lightning calls `configure_model` after `setup`, but only if the module has its own.
    has_configure_model = type(module).configure_model.__qualname__ != "ModelHooks.configure_model"
    last_hook = "configure_model" if has_configure_model else "setup"
    override = AfterNextCall(module, last_hook, function)
    # Lightning asks `is_overridden` whether the module has its own hook, and our override must not
    # change the answer. `is_overridden` follows `__wrapped__`, so point that at the class's method.
    override.__wrapped__ = getattr(type(module), last_hook)  # type: ignore[attr-defined]
    override.install(module)


def note_which_weights_base_has(module: nn.Module) -> None:
    """Search the base for the unchanged weights now, so that the first save need not search."""
    _requests[module].omit_tracker.check_and_search_base(module.state_dict())


def _save_checkpoint(
    trainer: Any, original: Callable[..., None], /, filepath: str | Path, *args: Any, **kwargs: Any
) -> None:
    """Save a checkpoint without the omitted weights. This overrides `trainer.save_checkpoint`.

    The weights are taken out in the module's `on_save_checkpoint`, but Lightning does not tell that
    hook the path. So each save installs an override of the hook which knows `filepath`.
    """
    if not _should_omit(trainer, filepath):
        return original(filepath, *args, **kwargs)
    module = trainer.lightning_module
    hook = functools.partial(_omit_after_saving, filepath)
    override = Override(module, "on_save_checkpoint", hook)
    try:
        override.install(module)
        return original(filepath, *args, **kwargs)
    finally:
        override.remove(module)


def _should_omit(trainer: Any, filepath: str | Path) -> bool:
    """Whether this process has to leave weights out of the checkpoint that goes to `filepath`."""
    module = trainer.lightning_module
    # The request may be left from an earlier trainer, so check that this trainer has the callback
    # that made it. `callback` is a weak reference.
    has_our_callback = module in _requests and _requests[module].callback() in trainer.callbacks
    if not has_our_callback:
        return False
    if not trainer.is_global_zero:  # every rank builds a checkpoint, but only the first writes it
        return False
    return not Path(filepath).name.startswith(_TUNERS_FILES)


def _omit_after_saving(
    path: str | Path, module: Any, original: Any, checkpoint: dict[str, Any]
) -> None:
    """Run the module's `on_save_checkpoint`, and then take the omitted weights out."""
    items_before_hook = _weight_items(checkpoint)
    original(checkpoint)

    omit_tracker = _requests[module].omit_tracker
    # A checkpoint must not rely on a base that this run's checkpoints might overwrite.
    base_is_at_risk = omit_tracker.base is not None and _may_be_replaced(omit_tracker.base, path)
    for entry in _WEIGHT_ENTRIES:
        state = checkpoint.get(entry)
        if not state:
            continue
        # The tracker knows the weights by the module's keys, which the hook may have renamed.
        old_keys = _keys_before_hook(state, items_before_hook)
        # Drop the selected weights that are unchanged. Those that the base does not supply go into
        # a shared file in the checkpoint's folder.
        checkpoint[entry] = omit_tracker.compact(
            state, folder_of(path), old_keys=old_keys, use_base=not base_is_at_risk
        )


def _weight_items(checkpoint: dict[str, Any]) -> list[tuple[str, Any]]:
    """The key and the value of each weight in the checkpoint."""
    return [item for entry in _WEIGHT_ENTRIES for item in checkpoint.get(entry, {}).items()]


def _keys_before_hook(
    state: dict[str, Any], items_before_hook: list[tuple[str, Any]]
) -> dict[str, str]:
    """For each key of `state`, the key that its value had before the user's hook could rename it.

    A value is recognised by its identity. A value that the hook has added keeps its present key.
    """
    old_key_by_id = {id(value): key for key, value in items_before_hook}
    return {key: old_key_by_id.get(id(value), key) for key, value in state.items()}


def _may_be_replaced(base: Path, checkpoint: str | Path) -> bool:
    """Whether `base` has the folder and suffix of `checkpoint`, so that the run may replace it."""
    base = base.resolve()
    return folder_of(base) == folder_of(checkpoint) and base.suffix == Path(checkpoint).suffix


def _complete_before_loading(
    module: Any, original: Callable[[Any], None], checkpoint: dict[str, Any]
) -> None:
    """Put the omitted weights back in, and then run the module's `on_load_checkpoint`."""
    path = module.trainer.ckpt_path
    label = f"'{path}'" if path else "The checkpoint"
    placeholders = _put_back_omitted(module, checkpoint, label)
    original(checkpoint)
    # A placeholder stands for an omitted weight whose key the module lacked. The user's hook may
    # have renamed that key or built its layer, so that the weight can be recovered now.
    if placeholders:
        _replace_placeholders(module, checkpoint, placeholders, label)


def _put_back_omitted(module: Any, checkpoint: dict[str, Any], label: str) -> dict[Tensor, Omitted]:
    """Give the checkpoint a tensor for each omitted weight. `label` names it in error messages.

    A key that the module lacks gets only a placeholder on the meta device. This returns those
    placeholders, each with the `Omitted` that it stands for.
    """
    placeholders = {}
    for entry in _WEIGHT_ENTRIES:
        compact = checkpoint.get(entry, {})
        if MANIFEST not in compact:  # it was saved without `omit=`
            continue
        values = unpack(compact, label)  # has an `Omitted` in place of each weight left out
        completed = _recover_omitted(values, module, label)
        checkpoint[entry] = with_metadata_of(compact, completed)
        for key, value in values.items():
            if isinstance(value, Omitted) and has_no_values(completed[key]):
                placeholders[completed[key]] = value
    return placeholders


def _replace_placeholders(
    module: Any, checkpoint: dict[str, Any], placeholders: dict[Tensor, Omitted], label: str
) -> None:
    """Replace each placeholder in the checkpoint with the omitted weight that it stands for.

    If the module still lacks the key, the checkpoint keeps a placeholder under that key.
    """
    for entry in _WEIGHT_ENTRIES:
        state = checkpoint.get(entry, {})
        # `has_no_values` goes first, since extra state such as a dict cannot be looked up as a key.
        still_omitted = {
            key: placeholders[value]
            for key, value in state.items()
            if has_no_values(value) and value in placeholders
        }
        state.update(_recover_omitted(still_omitted, module, label))


def _recover_omitted(values: dict[str, Any], module: Any, label: str) -> dict[str, Any]:
    """Return `values` with a tensor for each `Omitted`, and have later saves omit the same weights.

    An `Omitted` has a hash of the weight that was left out. The module's own tensor is used if it
    matches that hash, and otherwise the weight is read from a file. If no file has the weight, this
    raises an error, in which `label` names the checkpoint. A key that the module lacks gets a
    placeholder on the meta device.
    """
    paths = Paths.of_tree(Tree(module), buffers=True)
    # The fetcher reads omitted weights from the shared files and from the base.
    fetcher = omitted_values_fetcher(module, paths, folders_with_shared_files(module.trainer))
    module_state = module.state_dict()
    # This hashes the module's tensors, and reads from files the omitted weights that differ.
    recovery = OmittedValueFinder(paths, values, module_state, fetcher)
    problems = list(recovery.problems())
    if problems:
        heading = f"{label} was saved with omit=, and does not fit; nothing was loaded."
        raise FreezableError("\n- ".join([heading, *problems]))
    # Leave the module's tensors as they are. Lightning loads the completed checkpoint later.
    completed = recovery.with_omitted_filled_in(may_write_to_model=False)

    new_values = {key: completed[key] for key in _omitted_keys_that_load_changes(recovery)}
    _omit_again_in_later_saves(module, values, state_after_load={**module_state, **new_values})
    return completed


def _omitted_keys_that_load_changes(recovery: OmittedValueFinder) -> list[str]:
    """The keys of the omitted weights for which the module will not keep its present values.

    Some of these weights were fetched from a file. The others were omitted only in part: if just a
    few rows of an embedding have trained, the checkpoint stores those rows and omits the rest.
    """
    return [*recovery.fetched, *recovery.names_with_stored_rows]


def _omit_again_in_later_saves(
    module: nn.Module, saved: dict[str, Any], state_after_load: dict[str, Any]
) -> None:
    """Let later saves omit the weights that the loaded checkpoint, `saved`, has as `Omitted`.

    The module may have been built with other values for those weights. Without this step, the load
    would then count as a change to them, and later saves would store them.
    """
    omit_tracker = omit_tracker_of(module)  # the latest `OmitTracker` of this module, if it has any
    if omit_tracker:
        omit_tracker.count_omitted_as_unchanged(saved, state_after_load)
