"""Lightning's checkpoints under `omit=`.

Lightning loads the weights before it tells any callback, and does not tell them of a checkpoint
that has only weights. It always calls the module's own hooks, so those are what is replaced here.
The user's hooks and other callbacks thus see a whole `state_dict`, when saving and when loading.
"""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary, ref

import torch
from torch import Tensor, nn

from .._errors import FreezableError
from .._model._paths import Paths
from .._model._tensors import is_blank
from .._model._tree import Tree
from .._overrides import AfterNextCall, Override, override_once
from .._questions import is_a
from .._select import Selector
from .._weights._base import BaseCheck
from .._weights._compact import MANIFEST, Omitted, unpack
from .._weights._omit import Omission, with_versions

#: The precisions under which Lightning converts the module, which it does after a restore.
_CONVERTED = {"16-true": torch.float16, "bf16-true": torch.bfloat16, "64-true": torch.float64}
#: The entries of a checkpoint that hold the module's weights. `WeightAveraging` adds the second.
_STATES = ("state_dict", "current_model_state")
#: The files of Lightning's tuners, which save, train on trial, and then load all the weights again.
_TUNERS_FILES = (".lr_find_", ".scale_batch_size_")
#: For each module, the callback that asks for omissions, and what it leaves out.
_asked: WeakKeyDictionary[nn.Module, tuple[ref[Any], Omission]] = WeakKeyDictionary()


def refuse_if_incomplete(checkpoint: dict[str, Any]) -> None:
    """Refuse a checkpoint with unchecked omissions, which `strict_loading = False` lets pass."""
    if MANIFEST in checkpoint.get("state_dict", {}):
        raise FreezableError(
            "This checkpoint was saved with omit=, so it lacks some weights, and nothing has "
            "checked that the model has them. Pass FreezeCallback the same omit=."
        )


def set_up_omission(callback: object, selector: Selector, trainer: Any, module: Any) -> None:
    """Call this from a callback's `setup`, which comes before that of the module."""
    if trainer.strategy.restore_checkpoint_after_setup:
        raise FreezableError(
            f"omit= does not work under {type(trainer.strategy).__name__}, which saves and loads "
            "the weights in its own way. Drop omit=, or train on one device or with DDP."
        )
    override_once(trainer, "save_checkpoint", _save_checkpoint)
    override_once(module, "on_load_checkpoint", _load)
    # A teacher may be built only for training, so only then must each selector match.
    dtype, strict = _CONVERTED.get(trainer.precision), trainer.state.fn == "fit"
    # Each spawned run gets the weights of the one before, but cannot know that they have trained.
    is_spawned = is_a(trainer.strategy.launcher, "_MultiProcessingLauncher")

    def after_building(module: nn.Module) -> None:
        omission = Omission(module, selector, strict=strict, dtype=dtype, only_frozen=is_spawned)
        _asked[module] = ref(callback), omission

    # Lightning calls `configure_model` after `setup`, but only if the module has its own.
    has_own = type(module).configure_model.__qualname__ != "ModelHooks.configure_model"
    override = AfterNextCall(module, "configure_model" if has_own else "setup", after_building)
    vars(override)["__wrapped__"] = getattr(type(module), override.name)  # Lightning checks it
    override.install(module)


def _save_checkpoint(
    trainer: Any, original: Callable[..., None], /, filepath: str | Path, *args: Any, **kwargs: Any
) -> None:
    module = trainer.lightning_module
    is_asked = module in _asked and _asked[module][0]() in trainer.callbacks
    if not is_asked or Path(filepath).name.startswith(_TUNERS_FILES):
        return original(filepath, *args, **kwargs)
    override = Override(module, "on_save_checkpoint", functools.partial(_save, filepath))
    try:
        override.install(module)
        return original(filepath, *args, **kwargs)
    finally:
        override.remove(module)


def _save(path: str | Path, module: Any, original: Any, checkpoint: dict[str, Any]) -> None:
    given = [item for name in _STATES for item in checkpoint.get(name, {}).items()]
    original(checkpoint)
    by_value = {id(value): key for key, value in given}  # the user's hook may rename keys
    for name in filter(checkpoint.get, _STATES):
        old_keys = {key: by_value.get(id(value), key) for key, value in checkpoint[name].items()}
        checkpoint[name] = _asked[module][1].compact(checkpoint[name], path, old_keys)


def _load(module: Any, original: Callable[[Any], None], checkpoint: dict[str, Any]) -> None:
    path = module.trainer.ckpt_path
    label = f"'{path}'" if path else "The checkpoint"
    # For each omitted key that the module lacks, the tensor on the meta device that stands for it.
    blanks: dict[Tensor, Omitted] = {}
    for name in _STATES:
        if MANIFEST in (state := checkpoint.get(name, {})):
            values = unpack(state, label)
            checkpoint[name] = state = with_versions(state, _completed(values, module, label))
            omitted = {key: value for key, value in values.items() if isinstance(value, Omitted)}
            blanks.update({state[k]: v for k, v in omitted.items() if is_blank(state[k])})
    original(checkpoint)
    # The user's hook may have renamed those keys, or built the layers for them.
    for state in [checkpoint.get(name, {}) for name in _STATES] if blanks else ():
        left = {key: blanks[v] for key, v in state.items() if is_blank(v) and v in blanks}
        state.update(_completed(left, module, label))


def _completed(values: dict[str, Any], module: Any, label: str) -> dict[str, Any]:
    base = BaseCheck(Paths.of_tree(Tree(module), buffers=True), values, module.state_dict())
    if problems := list(base.problems()):
        heading = f"{label} was saved with omit=, and does not fit; nothing was loaded."
        raise FreezableError("\n- ".join([heading, *problems]))
    return base.completed()
