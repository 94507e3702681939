"""Lightning checkpoints without what the program rebuilds at each start.

Lightning loads the weights before it tells any callback, and does not tell them of a checkpoint
that has only weights. It always calls the module's own hooks, so those are what is replaced here.
The user's hooks and other callbacks thus see a whole `state_dict`, when saving and when loading.
"""

import traceback
from collections import OrderedDict
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary, ref

import torch
from torch import Tensor, nn

from .._errors import FreezableError
from .._hooks._methods import AfterNextCall, Override, stack_of
from .._model._digest import digest
from .._model._paths import Paths
from .._model._tree import Tree
from .._select import Selection, Selector, parse
from ._base import BaseCheck
from ._compact import MANIFEST, Writer, unpack
from ._memory import is_plain
from ._names import owner_of
from ._rows import as_dtype

#: The precisions under which Lightning converts the module, which it does after a restore.
_CONVERTED = {"16-true": torch.float16, "bf16-true": torch.bfloat16, "64-true": torch.float64}
#: The entries of a checkpoint that hold the module's weights. `WeightAveraging` adds the second.
_STATES = ("state_dict", "current_model_state")
_TUNERS = ("lightning.pytorch.tuner.", "pytorch_lightning.tuner.")
#: For each module, the digests that each key had when it was built. They outlast a run, because
#: a second `fit` starts from trained weights, which no program rebuilds.
_as_built: WeakKeyDictionary[nn.Module, dict[str, set[str]]] = WeakKeyDictionary()
#: For each module, the callback that asks for omissions, and the keys that its selector picks.
_asked: WeakKeyDictionary[nn.Module, tuple[ref[Any], set[str]]] = WeakKeyDictionary()


def check_omit(selector: Selector) -> Selector | None:
    """The selector in a form that can be used again, or None if it is empty."""
    return parse(selector) or None


def set_up_omission(callback: object, selector: Selector, trainer: Any, module: Any) -> None:
    """Call this from a callback's `setup`, which comes before that of the module."""
    if trainer.strategy.restore_checkpoint_after_setup:
        raise FreezableError(
            f"omit= does not work under {type(trainer.strategy).__name__}, which saves and loads "
            "the weights in its own way. Drop omit=, or train on one device or with DDP."
        )
    for name, function in (("on_save_checkpoint", _save), ("on_load_checkpoint", _load)):
        if not any(other.function is function for other in stack_of(vars(module).get(name))):
            Override(module, name, function).install(module)
    dtype, is_fitting = _CONVERTED.get(trainer.precision), trainer.state.fn == "fit"

    def after_building(module: nn.Module) -> None:
        # A teacher may be built only for training, so only then must each selector match.
        _asked[module] = ref(callback), _note_as_built(module, selector, dtype, is_fitting)

    # Lightning calls `configure_model` after `setup`, but only if the module has its own.
    has_own = type(module).configure_model.__qualname__ != "ModelHooks.configure_model"
    override = AfterNextCall(module, "configure_model" if has_own else "setup", after_building)
    vars(override)["__wrapped__"] = getattr(type(module), override.name)  # Lightning checks it
    override.install(module)


def _note_as_built(
    module: nn.Module, selector: Selector, dtype: torch.dtype | None, strict: bool
) -> set[str]:
    paths = Paths.of_tree(Tree(module), buffers=True)
    selection = Selection(paths, [selector], strict=strict)
    state, known = module.state_dict(), _as_built.setdefault(module, {})
    picked = {key for key in state if owner_of(key, paths) in selection}
    for key in picked - known.keys():
        value = state[key]
        # What is lazy or on the meta device gets its values later, so it is always saved.
        is_built = isinstance(value, Tensor) and not (nn.parameter.is_lazy(value) or value.is_meta)
        known[key] = {digest(value)} if is_built else set()
        if dtype and is_plain(value):
            known[key].add(digest(as_dtype(value, dtype)))
    return picked


def _keys_to_omit(module: Any) -> set[str]:
    asker, picked = _asked.get(module, (lambda: None, set()))
    return picked if asker() in module.trainer.callbacks and not _is_for_tuner() else set()


def _is_for_tuner() -> bool:
    """Lightning's tuners save, train on trial and load again. No hook says who is saving."""
    callers = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
    return any(name.startswith(_TUNERS) for name in callers)


def _save(module: Any, original: Callable[[Any], None], checkpoint: dict[str, Any]) -> None:
    original(checkpoint)
    picked, known = _keys_to_omit(module), _as_built.get(module, {})
    for name in _STATES:
        state = checkpoint.get(name, {})
        digests = {key: digest(state[key]) for key in state if key in picked and known[key]}
        if unchanged := {key: now for key, now in digests.items() if now in known[key]}:
            checkpoint[name] = _without(state, unchanged)


def _without(state: dict[str, Any], digests: dict[str, str]) -> dict[str, Any]:
    writer = Writer()
    for key, value in state.items():
        if key in digests:
            writer.omit([key], value, digests[key])
        else:
            writer.store([key], value)
    return _like(state, writer.result())


def _load(module: Any, original: Callable[[Any], None], checkpoint: dict[str, Any]) -> None:
    for name in _STATES:
        if MANIFEST in checkpoint.get(name, {}):
            checkpoint[name] = _completed(checkpoint[name], module)
    original(checkpoint)


def _completed(state: dict[str, Any], module: Any) -> dict[str, Any]:
    path = module.trainer.ckpt_path
    label = f"'{path}'" if path else "The checkpoint"
    paths = Paths.of_tree(Tree(module), buffers=True)
    base = BaseCheck(paths, unpack(state, label), module.state_dict())
    remedy = (
        "Build them exactly as in the run that saved it, from the same file or seed. If this "
        "module has trained them since, pass a newly built one."
    )
    if problems := list(base.problems(remedy)):
        heading = f"{label} was saved with omit=, and does not fit; nothing was loaded."
        raise FreezableError("\n- ".join([heading, *problems]))
    return _like(state, base.completed())


def _like(state: Any, values: dict[str, Any]) -> dict[str, Any]:
    """These values, with the modules' versions that torch keeps as an attribute of `state`."""
    result = OrderedDict(values)
    vars(result).update(getattr(state, "__dict__", {}))
    return result
