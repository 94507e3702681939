"""Lightning's checkpoints under `omit=`.

Lightning loads the weights before it tells any callback, and does not tell them of a checkpoint
that has only weights. It always calls the module's own hooks, so those are what is replaced here.
The user's hooks and other callbacks thus see a whole `state_dict`, when saving and when loading.

`omit=` leaves the selected weights out of a checkpoint while they are unchanged. They come back
from the model, from the *base*, or from a *shared file*. The base is the saved weights that the
user names with `base=`. A shared file lies beside the checkpoints, and has what the base lacks.
"""

import functools
import posixpath
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary, ref

import torch
from torch import Tensor, nn

from ..._checkpoints.base import BaseCheck
from ..._checkpoints.compact import MANIFEST, Omitted, unpack
from ..._checkpoints.fetch import folders_beside
from ..._checkpoints.files import on_the_host, partial_name
from ..._checkpoints.omit import Omission, fetcher_for, omission_of, with_versions
from ..._checkpoints.shared import Folder, LocalFolder
from ..._errors import FreezableError
from ..._selectors import Selector
from ..._torch.overrides import AfterNextCall, Override, ensure_override
from ..._torch.paths import Paths
from ..._torch.tensors import has_no_values
from ..._torch.tree import Tree
from ..omit_request import OmitRequest

#: The precisions under which Lightning converts the module, which it does after a restore.
_CONVERTED = {"16-true": torch.float16, "bf16-true": torch.bfloat16, "64-true": torch.float64}
#: The entries of a checkpoint that hold the module's weights. `WeightAveraging` adds the second.
_STATES = ("state_dict", "current_model_state")
#: Lightning's tuners delete these files after one use, and would leave a shared file behind.
_TUNERS_FILES = (".lr_find_", ".scale_batch_size_")
#: For each module, the callback that has `omit=`, and what its checkpoints leave out.
_requests: WeakKeyDictionary[nn.Module, OmitRequest] = WeakKeyDictionary()


@dataclass(frozen=True)
class _RemoteFolder:
    """A folder at a URL, which Lightning reaches through fsspec."""

    url: str

    def __str__(self) -> str:
        return self.url

    def _locate(self, name: str) -> tuple[Any, str]:
        """The fsspec file system, and the path in it of the file with this name."""
        from fsspec.core import url_to_fs  # type: ignore[import-untyped]

        file_system, folder = url_to_fs(self.url)
        return file_system, posixpath.join(folder, name)

    def has(self, name: str) -> bool:
        file_system, path = self._locate(name)
        return bool(file_system.exists(path))

    def read(self, name: str) -> object:
        file_system, path = self._locate(name)
        try:
            with file_system.open(path, "rb") as file:
                return torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:  # a damaged pickle can raise anything
            raise FreezableError(f"Cannot read {name!r} in '{self}': {error}.") from error

    def write(self, name: str, state: dict[str, Any]) -> None:
        file_system, path = self._locate(name)
        _, partial = self._locate(partial_name(name))
        file_system.makedirs(posixpath.dirname(path), exist_ok=True)
        with file_system.open(partial, "wb") as file:
            torch.save(on_the_host(state), file)
        file_system.mv(partial, path)


def _is_url(path: str | Path) -> bool:
    return "://" in str(path)


def _folder_at(path: str | Path) -> Folder:
    if _is_url(path):
        return _RemoteFolder(str(path))
    return LocalFolder(Path(path).expanduser().resolve())


def _folder_of(file: str | Path) -> Folder:
    """The folder that contains this file."""
    if _is_url(file):
        return _folder_at(posixpath.dirname(file))
    return _folder_at(Path(file).parent)


def refuse_if_incomplete(checkpoint: dict[str, Any]) -> None:
    """Refuse a checkpoint that was saved with `omit=`, if its weights have not been put back.

    With `strict_loading = False`, Lightning would load it without a word.
    """
    if MANIFEST in checkpoint.get("state_dict", {}):
        raise FreezableError(
            "This checkpoint was saved with omit=, so it lacks some weights, and nothing has "
            "checked that the model has them. Pass FreezeCallback the same omit=."
        )


def set_up_omission(
    callback: object, selector: Selector, base: str | None, trainer: Any, module: Any
) -> None:
    """Have the trainer's checkpoints leave out what is selected and has not changed.

    `selector` and `base` are the callback's `omit=` and `base=`. Call this from the callback's
    `setup`, which comes before that of the module.
    """
    if trainer.strategy.restore_checkpoint_after_setup:
        raise FreezableError(
            f"omit= does not work under {type(trainer.strategy).__name__}, which saves and loads "
            "the weights in its own way. Drop omit=, or train on one device or with DDP."
        )
    ensure_override(trainer, "save_checkpoint", _save_checkpoint)
    ensure_override(module, "on_load_checkpoint", _load)
    dtype = _CONVERTED.get(trainer.precision)
    # A part such as a teacher model may be built only for training. So each selector has to match
    # something only in `fit`.
    strict = trainer.state.fn == "fit"
    lasting = [Path(base)] if base else []  # the files that checkpoints may rely on

    # The weights count as unchanged from here on, so the layers have to exist by then.
    def after_building(module: nn.Module) -> None:
        omission = Omission(
            module, selector, strict=strict, base=base, lasting=lasting, dtype=dtype
        )
        _requests[module] = OmitRequest(ref(callback), omission)

    # Lightning calls `configure_model` after `setup`, but only if the module has its own.
    has_own = type(module).configure_model.__qualname__ != "ModelHooks.configure_model"
    last_hook = "configure_model" if has_own else "setup"
    override = AfterNextCall(module, last_hook, after_building)
    vars(override)["__wrapped__"] = getattr(type(module), override.name)  # Lightning checks it
    override.install(module)


def begin_run(module: nn.Module) -> None:
    """Note the values with which a run begins."""
    _requests[module].omission.begin(module.state_dict())


def _save_checkpoint(
    trainer: Any, original: Callable[..., None], /, filepath: str | Path, *args: Any, **kwargs: Any
) -> None:
    """Override the module's `on_save_checkpoint` for this one save, since it gets no path.

    This replaces the trainer's `save_checkpoint`, which is `original`.
    """
    module = trainer.lightning_module
    is_asked = module in _requests and _requests[module].callback() in trainer.callbacks
    # Every rank gets here, but Lightning writes only the checkpoint of the first.
    if not is_asked or not trainer.is_global_zero or Path(filepath).name.startswith(_TUNERS_FILES):
        return original(filepath, *args, **kwargs)
    override = Override(module, "on_save_checkpoint", functools.partial(_save, filepath))
    try:
        override.install(module)
        return original(filepath, *args, **kwargs)
    finally:
        override.remove(module)


def _save(path: str | Path, module: Any, original: Any, checkpoint: dict[str, Any]) -> None:
    """Run the module's `on_save_checkpoint`, and then take the omitted weights out."""
    # The user's hook may rename keys. This list also keeps the values alive, and their ids valid.
    given = [item for name in _STATES for item in checkpoint.get(name, {}).items()]
    original(checkpoint)
    old_key_by_id = {id(value): key for key, value in given}

    omission = _requests[module].omission
    use_base = omission.base is None or not _may_be_replaced(omission.base, path)
    for name in _STATES:
        state = checkpoint.get(name)
        if not state:
            continue
        old_keys = {key: old_key_by_id.get(id(value), key) for key, value in state.items()}
        checkpoint[name] = omission.compact(
            state, _folder_of(path), old_keys=old_keys, use_base=use_base
        )


def _may_be_replaced(base: Path, checkpoint: str | Path) -> bool:
    """Whether `base` looks like a checkpoint beside this one, which may be replaced or deleted."""
    base = base.resolve()
    return _folder_of(base) == _folder_of(checkpoint) and base.suffix == Path(checkpoint).suffix


def _load(module: Any, original: Callable[[Any], None], checkpoint: dict[str, Any]) -> None:
    """Put the omitted weights back in, and then run the module's `on_load_checkpoint`."""
    path = module.trainer.ckpt_path
    label = f"'{path}'" if path else "The checkpoint"
    # For each omitted key that the module lacks, the tensor on the meta device that stands for it.
    blanks: dict[Tensor, Omitted] = {}
    for name in _STATES:
        compact = checkpoint.get(name, {})
        if MANIFEST not in compact:  # it was saved without `omit=`
            continue
        values = unpack(compact, label)  # has an `Omitted` in place of each weight left out
        state = with_versions(compact, _completed(values, module, label))
        checkpoint[name] = state
        for key, value in values.items():
            if isinstance(value, Omitted) and has_no_values(state[key]):
                blanks[state[key]] = value

    original(checkpoint)
    if not blanks:
        return

    # The user's hook may have renamed those keys, or built the layers for them.
    for name in _STATES:
        state = checkpoint.get(name, {})
        still_omitted = {
            key: blanks[value]
            for key, value in state.items()
            if has_no_values(value) and value in blanks
        }
        state.update(_completed(still_omitted, module, label))


def _completed(values: dict[str, Any], module: Any, label: str) -> dict[str, Any]:
    """`values` with a tensor for each `Omitted`, from the module itself or from a file.

    `label` names the checkpoint in an error message.
    """
    paths = Paths.of_tree(Tree(module), buffers=True)
    fetcher = fetcher_for(module, paths, _folders_to_search(module.trainer))
    own = module.state_dict()
    # Compare what was omitted with the module's own values, and look in files for what differs.
    base = BaseCheck(paths, values, own, fetcher)
    problems = list(base.problems())
    if problems:
        heading = f"{label} was saved with omit=, and does not fit; nothing was loaded."
        raise FreezableError("\n- ".join([heading, *problems]))
    completed = base.completed(in_place=False)
    omission = omission_of(module)
    if omission:
        # Have later checkpoints leave out the same values, even those that came from a file.
        replaced = {key: completed[key] for key in [*base.fetched, *base.patched]}
        omission.note_loaded(values, {**own, **replaced})
    return completed


def _folders_to_search(trainer: Any) -> list[Folder]:
    """Where shared files may be: beside the checkpoint being loaded, and where this run saves."""
    folders: list[Folder] = []
    path = trainer.ckpt_path
    if path and _is_url(path):
        folders.append(_folder_of(path))
    elif path:
        folders += folders_beside(path)
    for callback in trainer.checkpoint_callbacks:
        if getattr(callback, "dirpath", None):
            folders.append(_folder_at(callback.dirpath))
    return folders
