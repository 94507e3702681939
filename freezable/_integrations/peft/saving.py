"""peft's `save_pretrained` writes only the adapters, and so loses base weights that have trained.

Under our callback, those base weights are saved beside the adapters, as compact changes. That file
has the adapters too, so that `load_weights` gives the whole result. Elsewhere we only warn.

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

from ..._checkpoints.base_files import name_before_adapters
from ..._checkpoints.compact import names_its_files
from ..._checkpoints.files import read, usual_file, write
from ..._checkpoints.load import load_weights
from ..._checkpoints.omit import Omission
from ..._checkpoints.shared import LocalFolder
from ..._checkpoints.source import check_not_offloaded
from ..._core.listeners import Change, listener
from ..._errors import FreezableError, listing, silence, warn_once
from ..._torch.extension_points import is_a
from ..._torch.overrides import ensure_override
from ..._torch.paths import Paths
from ..._torch.tree import Tree, own_modules
from ..transformers.checkpoints import is_checkpoint_of, omission_for

#: The cause of the warning that base weights are not saved.
_NOT_SAVED = "peft leaves out base weights"
#: The file, beside the adapters, that has the base weights which have changed.
_CHANGES = "freezable_changes.pt"
#: The parts of a key under which peft keeps the layer that it has wrapped.
_WRAPPED = re.compile(r"\.(base_layer|original_module|token_adapter)(?=\.)")


class Run(NamedTuple):
    """`Trainer`'s arguments, and the callback's options for checkpoints."""

    args: Any
    #: The callback's `base=`, which is the path of saved weights that the user keeps.
    base: str | None
    has_omit: bool


#: The run of each model that is under our callback.
_runs: WeakKeyDictionary[nn.Module, Run] = WeakKeyDictionary()
#: For each of those models whose base weights may train, what its file of changes leaves out.
_omissions: WeakKeyDictionary[nn.Module, Omission] = WeakKeyDictionary()


def saves_only_adapters(module: nn.Module) -> bool:
    """True for peft's wrapper, and for a model of transformers after `add_adapter`."""
    return is_a(module, "PeftModel") or bool(vars(module).get("_hf_peft_config_loaded"))


def base_weights(model: Any) -> dict[str, nn.Parameter]:
    """The parameters in use that `save_pretrained` leaves out, by name."""
    paths = Paths.of_tree(Tree(model))
    left_out = {}
    for name, param in paths.tensors().items():
        # A tied parameter has several paths. Each lineage is one of those, with the modules on it.
        lineages = [list(paths.up_to_root(place)) for place in paths.by_object[param]]
        is_unused = all(any(_is_replaced(paths, i) for i in lineage) for lineage in lineages)
        in_adapter = any(_is_adapter(model, paths, i) for lineage in lineages for i in lineage)
        if not (is_unused or in_adapter or _is_saved_bias(model, name)):
            left_out[name] = param
    return left_out


def _is_saved_bias(model: Any, name: str) -> bool:
    """Whether the `bias` option of an adapter makes peft save the parameter with this name."""
    options = {getattr(config, "bias", "none") for config in model.peft_config.values()}
    if "all" in options:
        return name.endswith(".bias")
    # "lora_only", "boft_only" and so on cover the biases of the adapted layers.
    return options != {"none"} and name.endswith(".base_layer.bias")


def _is_adapter(model: Any, paths: Paths, index: int) -> bool:
    """Whether the object at this index is an adapter's. peft keeps those in dicts, by adapter."""
    container = paths.objects[paths.parents[index]]
    if not isinstance(container, nn.ModuleDict | nn.ParameterDict):
        return False
    key = paths.names[index].rpartition(".")[2]
    return key in model.peft_config


def _is_replaced(paths: Paths, index: int) -> bool:
    """Whether the module at this index is not run, since `modules_to_save` has a copy of it."""
    if not paths.names[index].endswith(".original_module"):
        return False
    wrapper: Any = paths.objects[paths.parents[index]]
    if "modules_to_save" not in own_modules(wrapper):
        return False
    return any(name in wrapper.modules_to_save for name in wrapper.active_adapters)


@listener
def _notice_released_base_weights(change: Change) -> None:
    """When a call unfreezes base weights, arrange to save them, or else warn that peft will not."""
    # `before` is empty for `as_frozen`, and for a call that is being rolled back.
    if not change.is_freeze_or_unfreeze or "peft" not in sys.modules:
        return
    model = next(filter(saves_only_adapters, change.tree.modules), None)
    if model is None or model in _omissions:  # the latter saves its base weights already
        return
    new_flags = change.new_flags()
    if not any(new_flags.values()):
        return
    lost = [name for name, param in base_weights(model).items() if new_flags.get(param)]
    if lost and model in _runs:  # it is under our callback
        _track_base_weights(model)
    elif lost:
        warn_once(
            [model],
            _NOT_SAVED,
            f"This call releases {listing(lost)}, which belong to no adapter, so save_pretrained() "
            "will leave out what they learn. Release them in a stage of "
            "freezable.transformers.FreezeCallback, which saves them. Or name their modules in "
            "peft's modules_to_save=, or new tokens in its trainable_token_indices=. Or also save "
            "freezable.changed_state_dict(model, base, compact=True).",
        )


def keep_base_weights(
    model: nn.Module, release: Callable[[], None], run: Run, *, is_resumed: bool
) -> None:
    """Have the model save the base weights that train, and load them when a run resumes.

    `release` unfreezes all that any stage of the schedule trains, which shows what has to be saved.
    `is_resumed` says that `Trainer` has already loaded a checkpoint, without those weights.
    """
    silence([model], _NOT_SAVED)  # or `release` would warn that they are lost
    release()
    _runs[model] = run
    if model in _omissions or any(param.requires_grad for param in base_weights(model).values()):
        if is_resumed:
            raise FreezableError(
                "A stage trains base weights of this peft model, but the checkpoint was loaded "
                "before the callback could restore them. Write Trainer(model, callbacks=[...]), "
                "without add_callback or model_init."
            )
        _track_base_weights(model)
    ensure_override(model, "save_pretrained", _save_pretrained)
    if is_a(model, "PeftModel"):
        ensure_override(model, "load_adapter", _load_adapter)


def keeps_base_weights(model: nn.Module) -> bool:
    """Whether `keep_base_weights` has been called for this model."""
    return model in _runs


def begin_run(model: nn.Module) -> None:
    """Note the values with which a run begins, if the model's base weights are being saved."""
    if model in _omissions:
        _omissions[model].begin(model.state_dict())


def _track_base_weights(model: nn.Module) -> None:
    """From now on, have `save_pretrained` also write the base weights that have changed."""
    check_not_offloaded(Paths.of_tree(Tree(model), buffers=True))
    base = set(base_weights(model).values())
    others = [param for param in model.parameters() if param not in base]  # most start at random
    run = _runs[model]
    # QLoRA quantises its weights as it loads them, so no file has them in that form. A user who has
    # not asked for omit= expects no copy of them.
    _omissions[model] = omission_for(
        model, "*", run.base, run.args, exclude=others, skip_quantised=not run.has_omit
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
    file = Path(save_directory, _CHANGES)
    if kwargs.get("is_main_process", True):
        # This comes first. If the process were killed after saving only the adapters, those would
        # pass for the whole result.
        if model in _omissions:
            _write_changes(model, file)
        else:
            file.unlink(missing_ok=True)  # an earlier run's
    return original(save_directory, *args, **kwargs)


def _write_changes(model: nn.Module, file: Path) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    # The checkpoints of a run keep what they share in the output folder above them.
    shared_folder = file.parent.resolve()
    output_folder = Path(_runs[model].args.output_dir).resolve()
    if is_checkpoint_of(shared_folder, output_folder):
        shared_folder = output_folder
    changes = _omissions[model].compact(model.state_dict(), LocalFolder(shared_folder))
    write(changes, file)


def _load_adapter(
    model: Any, original: Any, /, model_id: Any, adapter_name: str, *args: Any, **kwargs: Any
) -> Any:
    """Load the saved base weights too, if this call restores a checkpoint.

    `Trainer` restores a checkpoint by loading an adapter that the model has already.
    """
    load_adapter = functools.partial(original, model_id, adapter_name, *args, **kwargs)
    folder = Path(model_id)
    if folder.name == adapter_name:  # peft saves each adapter but "default" in a subfolder
        folder = folder.parent
    file = _changes_in(folder)
    if file is None or adapter_name not in model.peft_config:
        return load_adapter()

    if model not in _omissions:  # later checkpoints have to keep the base weights that this loads
        _track_base_weights(model)
    if names_its_files(read(file)):  # as every file does since freezable 0.5
        load_weights(model, file)  # first, so that a refusal leaves the adapters as they were
        return load_adapter()
    # A file that freezable 0.4 wrote needs peft to restore a resized embedding first.
    result = load_adapter()
    load_weights(model, file)
    return result


@name_before_adapters.register
def _name_before_adapters(key: str) -> str:
    return _WRAPPED.sub("", key)


@usual_file.register
def _changes_in(folder: Path) -> Path | None:
    file = folder / _CHANGES
    return file if file.is_file() else None
