"""`Trainer`'s checkpoints under `omit=`.

`Trainer` gives a callback no say in what it saves or loads, so this file overrides the model's own
`save_pretrained` and `load_state_dict`.

`omit=` leaves the selected weights out of a checkpoint while they are unchanged. What is written
instead of the whole `state_dict` is called *compact changes*. The *base* is the saved weights that
the user names with `base=`, from which the rest can be read again.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, ref

from torch import Tensor, nn

from ..._checkpoints.base_files import pretrained_files
from ..._checkpoints.compact import MANIFEST
from ..._checkpoints.fetch import folder_and_parent_of
from ..._checkpoints.files import write
from ..._checkpoints.load import load_weights
from ..._checkpoints.omit import OmitTracker
from ..._checkpoints.shared import Folder, LocalFolder
from ..._checkpoints.source import check_not_offloaded
from ..._errors import FreezableError
from ..._memory.precision.casts import fsdp_or_other_engine_of
from ..._selectors import Selector
from ..._torch.extension_points import is_a
from ..._torch.overrides import ensure_override
from ..._torch.paths import Paths
from ..._torch.tree import Tree, unwrap
from ..accelerate import accelerator_shards_model
from ..omit_request import OmitRequest
from .files import SAFETENSORS_FILE, SAFETENSORS_INDEX, TORCH_FILE, UNLOADABLE_INDEX


class _Run(NamedTuple):
    """The objects that `Trainer` passes to its callbacks, and updates as it trains."""

    args: Any
    state: Any
    control: Any


#: For each model, the callback that has `omit=`, and what its checkpoints leave out.
_requests: WeakKeyDictionary[nn.Module, OmitRequest] = WeakKeyDictionary()
#: The run of each model that is training under that callback.
_runs: WeakKeyDictionary[nn.Module, _Run] = WeakKeyDictionary()


def is_sharded(model: nn.Module, args: Any) -> bool:
    """Whether an engine, such as FSDP or DeepSpeed, saves and loads the weights in its own way."""
    is_configured = args.fsdp or args.deepspeed or accelerator_shards_model()
    return bool(is_configured) or any(map(fsdp_or_other_engine_of, model.parameters()))


def omit_tracker_for_trainer(
    model: nn.Module,
    args: Any,
    *,
    omit: Selector,
    base: str | None,
    always_save: Selector = (),
    write_copy_of_quantised: bool = True,
) -> OmitTracker:
    """Make the `OmitTracker` that decides which weights the checkpoints of this run leave out.

    `args` is the run's `TrainingArguments`. `omit` selects what may be left out, and `always_save`
    makes exceptions. An omitted weight that the base lacks is written once, to a file that the
    checkpoints share. With `write_copy_of_quantised=False`, such a weight is written nowhere if it
    is quantised. That spares a QLoRA run a copy of nearly the whole model.
    """
    output = Path(args.output_dir).resolve()
    reliable_files = _files_that_outlast_run(model, base, output)
    # A load looks for the shared file in these folders. `Trainer` does not tell a callback which
    # checkpoint it loads, so we know that path only if the user has put it into `args`.
    folders: list[Folder] = [LocalFolder(output)]
    if isinstance(args.resume_from_checkpoint, str):
        folders += folder_and_parent_of(args.resume_from_checkpoint)
    return OmitTracker(
        model,
        omit,
        exclude=always_save,
        base=base,
        reliable_bases=reliable_files,
        folders=folders,
        omit_quantised_without_file=not write_copy_of_quantised,
    )


def _files_that_outlast_run(model: nn.Module, base: str | None, output: Path) -> list[Path]:
    """The saved weights from which a checkpoint's omitted weights can be read again later.

    The run writes into the folder `output`, and may overwrite or delete files there. If the user
    has named a `base`, we rely on it unless `Trainer` itself may replace that very path. Otherwise
    we have to guess, and rely only on the files of `from_pretrained` that are outside `output`.
    """
    if base is None:
        sources = pretrained_files(Paths.of_tree(Tree(model)))
        return [path for path in sources if not path.resolve().is_relative_to(output)]
    if _may_be_replaced(Path(base).resolve(), output):
        return []
    return [Path(base)]


def _may_be_replaced(path: Path, output: Path) -> bool:
    """Whether a run whose output folder is `output` may overwrite or delete `path`.

    `Trainer` deletes old checkpoints, and `save_model()` writes into the output folder.
    """
    model_files = [output / name for name in (SAFETENSORS_FILE, SAFETENSORS_INDEX, TORCH_FILE)]
    if path == output or path in model_files:
        return True
    return any(is_checkpoint_folder_in(place, output) for place in (path, *path.parents))


def is_checkpoint_folder_in(folder: Path, output: Path) -> bool:
    """Whether `folder` is a checkpoint of `Trainer`, such as `output / "checkpoint-500"`."""
    return folder.match("checkpoint-*") and folder.parent == output


def install_omitting_hooks(
    callback: object, selector: Selector, base: str | None, model: nn.Module, args: Any
) -> None:
    """Have the model's checkpoints leave out what is selected and has not changed.

    `selector` and `base` are the callback's `omit=` and `base=`.

    This hashes the weights to detect later changes, so call it before `Trainer` loads a checkpoint.
    The hash of a partly frozen parameter covers only the rows that are frozen now. So first
    unfreeze every row that the callback is going to train, even in a later stage of the run.
    """
    inner = unwrap(model)
    _check_can_omit(inner, args)
    omit_tracker = omit_tracker_for_trainer(inner, args, omit=selector, base=base)
    _requests[inner] = OmitRequest(ref(callback), omit_tracker)
    # `Trainer` loads through any wrapper, such as that of `torch.compile`, but saves `inner`.
    ensure_override(model, "load_state_dict", _load_state_dict)
    if is_a(inner, "PreTrainedModel"):
        ensure_override(inner, "save_pretrained", _save_pretrained)


def _check_can_omit(model: nn.Module, args: Any) -> None:
    """Refuse `omit=` if this model or these `TrainingArguments` need whole checkpoints."""
    obstacle = _obstacle_to_omitting(model, args)
    if obstacle is not None:
        raise FreezableError(f"omit= does not work {obstacle}, or drop omit=.")
    check_not_offloaded(Paths.of_tree(Tree(model), buffers=True))


def _obstacle_to_omitting(model: nn.Module, args: Any) -> str | None:
    """The words that follow "omit= does not work" in the error, or None if it does work."""
    if is_sharded(model, args):
        return "under FSDP or DeepSpeed, which save the weights themselves. Train with DDP"
    if args.push_to_hub:
        return "with push_to_hub, which would publish changes as a model. Push after training"
    if hasattr(model, "save_pretrained") and not is_a(model, "PreTrainedModel"):
        return f"on a {type(model).__name__}, which has its own format. Use changed_state_dict"
    return None


def search_base_and_watch_run(
    callback: object, model: nn.Module, args: Any, state: Any, control: Any
) -> None:
    """As training begins, find out which weights the base has, and start to omit weights in saves.

    This keeps the `args`, `state` and `control` that `Trainer` updates as it trains.
    `_save_pretrained` reads them to find out whether `Trainer` is saving a checkpoint.
    """
    inner = unwrap(model)
    request = _require_request_from(callback, inner)
    # This raises if `base=` cannot be read. A run that has resumed from compact changes is spared
    # the error, since it has loaded its weights already and can go on without the base.
    request.omit_tracker.check_and_search_base(inner.state_dict())
    _runs[inner] = _Run(args, state, control)


def _require_request_from(callback: object, model: nn.Module) -> OmitRequest:
    """Return what `install_omitting_hooks` has kept, or raise if this callback never called it."""
    request = _requests.get(model)
    if request is None or request.callback() is not callback:
        raise FreezableError(
            "omit= has to see the model before a checkpoint can be loaded into it, and it does not "
            "with add_callback or model_init. Write Trainer(model, callbacks=[...]), or drop omit=."
        )
    return request


def shrink_last_checkpoint_unless_pretrained(model: nn.Module) -> None:
    """Replace the weights that `Trainer` has just saved for a plain module with compact changes.

    A plain module has no `save_pretrained` to override, so `Trainer` has saved all its weights. A
    `PreTrainedModel` needs nothing here, since `_save_pretrained` has written compact changes.
    """
    inner = unwrap(model)
    if inner in _runs and not is_a(inner, "PreTrainedModel"):
        _write_changes(inner)


def _save_pretrained(
    model: Any, original: Callable[..., Any], /, save_directory: Any, *args: Any, **kwargs: Any
) -> Any:
    """Write compact changes if `Trainer` is saving a checkpoint, and the whole model otherwise."""
    is_saving = model in _runs and _runs[model].control.should_save
    if not is_saving or Path(save_directory) != _checkpoint_folder(model):
        return original(save_directory, *args, **kwargs)
    _write_changes(model)
    model.config.save_pretrained(save_directory)


def _checkpoint_folder(model: nn.Module) -> Path:
    """The folder of the checkpoint for the current step."""
    run = _runs[model]
    return Path(run.args.output_dir, f"checkpoint-{run.state.global_step}")


def _write_changes(model: nn.Module) -> None:
    """Write the current step's weights as compact changes, which other loaders will refuse."""
    if not _runs[model].args.should_save:  # it is False on the ranks that write no files
        return
    folder = _checkpoint_folder(model)
    state = model.state_dict()
    output_folder = LocalFolder(folder.parent.resolve())  # for the file that checkpoints share
    changes = _requests[model].omit_tracker.compact(state, output_folder)
    _make_plain_load_fail(changes, state)
    (folder / SAFETENSORS_INDEX).write_bytes(UNLOADABLE_INDEX)  # makes `from_pretrained` raise
    write(changes, folder / TORCH_FILE)
    (folder / SAFETENSORS_FILE).unlink(missing_ok=True)  # loaders would prefer it to the changes


def _make_plain_load_fail(changes: dict[str, Any], whole_state: dict[str, Any]) -> None:
    """Put a string into `changes` under the key of one omitted tensor.

    `Trainer` does not mind missing keys, but the string makes a load without our callback raise.
    """
    for key, value in whole_state.items():
        if key not in changes and isinstance(value, Tensor):
            changes[key] = "Resume with FreezeCallback(omit=...), or use freezable.load_weights."
            return


def _load_state_dict(
    model: nn.Module, original: Callable[..., Any], /, state_dict: Any, *args: Any, **kwargs: Any
) -> Any:
    """Load compact changes with `load_weights`, and anything else as usual."""
    if MANIFEST in state_dict:
        return load_weights(model, state_dict)  # it too reports missing and unexpected keys
    return original(state_dict, *args, **kwargs)
