"""peft's `save_pretrained` writes only the adapters, and so loses base weights that have trained.

Under our callback, the trained base weights are saved beside the adapters, as compact changes. The
file of changes has the adapters too, so that `load_weights` gives the whole result. Without our
callback, we only warn.

*Base weights* are the parameters that belong to no adapter. *Compact changes* are our format for a
state dict that leaves out the tensors which have not changed.
"""

import functools
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from torch import nn

from ..._checkpoints.base_files import key_without_adapter_wrappers
from ..._checkpoints.compact import is_compact_with_file_names
from ..._checkpoints.files import library_weights_file, read, write
from ..._checkpoints.load import load_weights
from ..._checkpoints.omit import OmitTracker
from ..._checkpoints.shared import LocalFolder
from ..._checkpoints.source import check_not_offloaded
from ..._core.listeners import Change, listener
from ..._errors import FreezableError, listing, silence, warn_once
from ..._torch.extension_points import is_a
from ..._torch.overrides import ensure_override
from ..._torch.paths import Paths
from ..._torch.tree import Tree, own_modules
from ..transformers.checkpoints import is_checkpoint_folder_in, omit_tracker_for_trainer

#: The cause of the warning that base weights are not saved.
_NOT_SAVED_WARNING = "peft leaves out base weights"
#: The file, beside the adapters, that has the base weights which have changed.
_CHANGES_FILE = "freezable_changes.pt"
#: The parts of a key under which peft keeps the layer that it has wrapped.
_WRAPPER_PARTS = re.compile(r"\.(base_layer|original_module|token_adapter)(?=\.)")


class SaveOptions(NamedTuple):
    """`Trainer`'s arguments, and the callback's options for checkpoints."""

    training_args: Any
    #: The callback's `base=`, which is the path of saved weights that the user keeps.
    base: str | None
    #: Whether the user has passed `omit=`.
    has_omit: bool


#: The options for each model that is under our callback.
_options: WeakKeyDictionary[nn.Module, SaveOptions] = WeakKeyDictionary()
#: For each such model whose base weights may train, the `OmitTracker` that decides which weights
#: its file of changes leaves out.
_omit_trackers: WeakKeyDictionary[nn.Module, OmitTracker] = WeakKeyDictionary()


def saves_only_adapters(module: nn.Module) -> bool:
    """True for peft's wrapper, and for a model of transformers after `add_adapter`."""
    return is_a(module, "PeftModel") or bool(vars(module).get("_hf_peft_config_loaded"))


def _base_weights(model: Any) -> dict[str, nn.Parameter]:
    """The parameters in use that `save_pretrained` leaves out, by name."""
    paths = Paths.of_tree(Tree(model))
    left_out = {}
    for name, param in paths.tensors().items():
        if _is_unused(paths, param):
            continue
        is_saved_by_peft = _belongs_to_adapter(model, paths, param) or _is_saved_bias(model, name)
        if not is_saved_by_peft:
            left_out[name] = param
    return left_out


def _is_unused(paths: Paths, param: nn.Parameter) -> bool:
    """Whether the parameter lies only in modules that `modules_to_save` has replaced by copies."""
    # Each index stands for one dotted name of the parameter. A tied parameter has several names.
    for index in paths.positions_of[param]:
        is_in_replaced_module = any(
            _is_replaced(paths, ancestor) for ancestor in paths.up_to_root(index)
        )
        if not is_in_replaced_module:
            return False
    return True


def _belongs_to_adapter(model: Any, paths: Paths, param: nn.Parameter) -> bool:
    """Whether any of the parameter's names leads through an adapter."""
    for index in paths.positions_of[param]:
        if any(_is_adapter(model, paths, ancestor) for ancestor in paths.up_to_root(index)):
            return True
    return False


def _is_saved_bias(model: Any, name: str) -> bool:
    """Whether the `bias` option of an adapter makes peft save the parameter with this name."""
    options = {getattr(config, "bias", "none") for config in model.peft_config.values()}
    if "all" in options:
        return name.endswith(".bias")
    # "lora_only", "boft_only" and so on cover the biases of the adapted layers.
    return options != {"none"} and name.endswith(".base_layer.bias")


def _is_adapter(model: Any, paths: Paths, index: int) -> bool:
    """Whether the object at this index is kept under an adapter's name, as `lora_A.default` is."""
    container = paths.objects[paths.parents[index]]
    if not isinstance(container, nn.ModuleDict | nn.ParameterDict):
        return False
    key = paths.names[index].rpartition(".")[2]
    return key in model.peft_config


def _is_replaced(paths: Paths, index: int) -> bool:
    """Whether peft runs a copy in place of the module at this index.

    For `modules_to_save=["head"]`, peft keeps the module as "head.original_module", and a copy as
    "head.modules_to_save.<adapter>". The copy runs while its adapter is active.
    """
    if not paths.names[index].endswith(".original_module"):
        return False
    wrapper: Any = paths.objects[paths.parents[index]]
    if "modules_to_save" not in own_modules(wrapper):
        return False  # some other kind of module has a child named "original_module"
    return any(adapter in wrapper.modules_to_save for adapter in wrapper.active_adapters)


@listener
def _save_or_warn_of_unfrozen_base_weights(change: Change) -> None:
    """When a call unfreezes base weights of a peft model, keep them from being lost unnoticed.

    As a listener, this runs after each call such as `unfreeze`, on any model. Under our callback,
    the model starts to save its base weights. Without our callback, the user is warned.
    """
    if not change.is_freeze_or_unfreeze or "peft" not in sys.modules:
        return
    model = next(filter(saves_only_adapters, change.tree.modules), None)
    if model is None or _saves_base_weights(model):
        return
    unfrozen = {param for param, trains_now in change.switched_params().items() if trains_now}
    if not unfrozen:
        return
    unsaved_names = [name for name, param in _base_weights(model).items() if param in unfrozen]
    if not unsaved_names:
        return
    if is_saving_set_up(model):  # the model is under our callback
        _start_saving_base_weights(model)
    else:
        _warn_of_unsaved_weights(model, unsaved_names)


def _warn_of_unsaved_weights(model: nn.Module, names: list[str]) -> None:
    warn_once(
        [model],
        _NOT_SAVED_WARNING,
        f"This call releases {listing(names)}, which belong to no adapter, so save_pretrained() "
        "will leave out what they learn. Release them in a stage of "
        "freezable.transformers.FreezeCallback, which saves them. Or name their modules in "
        "peft's modules_to_save=, or new tokens in its trainable_token_indices=. Or also save "
        "freezable.changed_state_dict(model, base, compact=True).",
    )


def silence_warning_of_unsaved_weights(model: nn.Module) -> None:
    """Let the model's base weights be unfrozen without a warning that peft will not save them."""
    silence([model], _NOT_SAVED_WARNING)


def save_base_weights_with_adapters(
    model: nn.Module, options: SaveOptions, *, is_resumed: bool
) -> None:
    """Have the model save the base weights that train, and load them when a run resumes.

    This function reads `requires_grad` to tell whether base weights train. So our callback must
    first unfreeze everything that will train at any stage of its schedule.

    `is_resumed` says that `Trainer` has loaded a checkpoint before this call. That load did not
    have our override of `load_adapter`, and so restored only the adapters. If base weights train,
    their saved values are then missing from the model, so this function raises.
    """
    _options[model] = options
    # Base weights that an earlier run has trained still have to be saved, even if frozen by now.
    if _saves_base_weights(model) or _has_trainable_base_weights(model):
        if is_resumed:
            raise FreezableError(
                "A stage trains base weights of this peft model, but the checkpoint was loaded "
                "before the callback could restore them. Write Trainer(model, callbacks=[...]), "
                "without add_callback or model_init."
            )
        _start_saving_base_weights(model)
    # Override these even if no base weight trains now. A later unfreeze or load may bring some.
    ensure_override(model, "save_pretrained", _save_pretrained)
    if is_a(model, "PeftModel"):  # `Trainer` calls `load_adapter` only on peft's own wrapper
        ensure_override(model, "load_adapter", _load_adapter)


def is_saving_set_up(model: nn.Module) -> bool:
    """Whether our callback has called `save_base_weights_with_adapters` for this model."""
    return model in _options


def _saves_base_weights(model: nn.Module) -> bool:
    """Whether the model's `save_pretrained` writes a file of changes beside the adapters."""
    return model in _omit_trackers


def _has_trainable_base_weights(model: nn.Module) -> bool:
    return any(param.requires_grad for param in _base_weights(model).values())


def note_which_weights_pretrained_files_have(model: nn.Module) -> None:
    """If base weights are being saved, find out now which of them the pretrained files have.

    A save can leave those weights out. Our callback calls this as training begins, so that the
    search does not slow down the first save. It raises if the user's `base=` cannot be read.
    """
    if _saves_base_weights(model):
        _omit_trackers[model].check_and_search_base(model.state_dict())


def _start_saving_base_weights(model: nn.Module) -> None:
    """From now on, have `save_pretrained` also write the base weights that have changed."""
    # Refuse a model whose values accelerate keeps elsewhere, since we could not read them.
    check_not_offloaded(Paths.of_tree(Tree(model), buffers=True))
    base_params = set(_base_weights(model).values())
    # Save the adapters even while they are unchanged. Most start at random, so the model that
    # loads the file will have started with other values.
    adapter_params = [param for param in model.parameters() if param not in base_params]
    options = _options[model]
    _omit_trackers[model] = omit_tracker_for_trainer(
        model,
        options.training_args,
        omit="*",  # any weight may be left out for as long as it is unchanged
        base=options.base,
        always_save=adapter_params,
        # If no pretrained file has an unchanged weight, the run writes one copy of that weight.
        # QLoRA quantises as it loads, so no file has its weights, and nearly the whole model would
        # be copied. So quantised weights are copied only if the user has passed `omit=`.
        write_copy_of_quantised=options.has_omit,
    )


def _save_pretrained(
    model: nn.Module,
    original: Callable[..., Any],
    /,
    save_directory: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Write the file of changes, and then let peft save the adapters."""
    file = Path(save_directory, _CHANGES_FILE)
    if kwargs.get("is_main_process", True):
        # Write the changes first. If the process were killed after saving only the adapters, the
        # adapters would pass for the whole result.
        if _saves_base_weights(model):
            _write_changes(model, file)
        else:
            file.unlink(missing_ok=True)  # an earlier run may have left one
    return original(save_directory, *args, **kwargs)


def _write_changes(model: nn.Module, file: Path) -> None:
    """Write the adapters, and the base weights that have changed, to this file."""
    file.parent.mkdir(parents=True, exist_ok=True)
    shared_folder = _folder_for_shared_files(model, save_folder=file.parent.resolve())
    # `compact` drops the unchanged weights from the state dict. It writes those that no pretrained
    # file has into `shared_folder`, unless they are there already.
    changes = _omit_trackers[model].compact(model.state_dict(), LocalFolder(shared_folder))
    write(changes, file)


def _folder_for_shared_files(model: nn.Module, save_folder: Path) -> Path:
    """Where a save into `save_folder` keeps the unchanged weights that no pretrained file has.

    Such weights are written once, to a *shared file*. The checkpoints of a run, such as
    "out/checkpoint-500", all use the shared files in "out". Any other save keeps its own.
    """
    output_folder = Path(_options[model].training_args.output_dir).resolve()
    return output_folder if is_checkpoint_folder_in(save_folder, output_folder) else save_folder


def _load_adapter(
    model: Any, original: Any, /, model_id: Any, adapter_name: str, *args: Any, **kwargs: Any
) -> Any:
    """Let peft load an adapter, and load the file of changes too if this restores a checkpoint.

    `Trainer` restores a checkpoint by loading an adapter whose name the model has already. A call
    that adds an adapter under a new name leaves the base weights alone.
    """
    load_adapter = functools.partial(original, model_id, adapter_name, *args, **kwargs)
    folder = Path(model_id)
    if folder.name == adapter_name:  # peft saves each adapter but "default" in a subfolder
        folder = folder.parent
    file = _changes_file_in(folder)
    if file is None or adapter_name not in model.peft_config:
        return load_adapter()

    if not _saves_base_weights(model):  # later checkpoints have to keep the loaded base weights
        _start_saving_base_weights(model)
    if _is_from_version_0_4(file):
        # Such a file leaves out a resized embedding, which peft saves with the adapters. So peft
        # has to restore the embedding before `load_weights` checks the weights that were left out.
        result = load_adapter()
        load_weights(model, file)
        return result
    # Load our file first, so that the adapters stay as they were if `load_weights` raises.
    load_weights(model, file)
    return load_adapter()


def _is_from_version_0_4(file: Path) -> bool:
    """Whether freezable 0.4 wrote this file. Later versions name each omitted weight's file."""
    return not is_compact_with_file_names(read(file))


@key_without_adapter_wrappers.register
def _key_without_peft_wrappers(key: str) -> str:
    """The key as it was before peft wrapped its layer: "q.base_layer.weight" gives "q.weight"."""
    return _WRAPPER_PARTS.sub("", key)


@library_weights_file.register
def _changes_file_in(folder: Path) -> Path | None:
    """The file of changes that lies beside the adapters in this folder, if there is one."""
    file = folder / _CHANGES_FILE
    return file if file.is_file() else None
