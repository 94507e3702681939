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
from .._model._digest import digest
from .._model._paths import Paths
from .._model._tensors import is_ordinary
from .._model._tree import Tree
from .._overrides import AfterNextCall, Override, stack_of
from .._select import Selection, Selector, parse
from ._base import BaseCheck
from ._compact import MANIFEST, Omitted, Writer, as_dtype, unpack
from ._names import owner_of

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


def check_omit(selector: Selector | None) -> Selector | None:
    """The selector in a form that can be used again, or None if it is empty."""
    return None if selector is None else parse(selector) or None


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
        if dtype and is_ordinary(value):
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
    given = [item for name in _STATES for item in checkpoint.get(name, {}).items()]
    original(checkpoint)
    picked, known = _keys_to_omit(module), _as_built.get(module, {})
    old_keys = {id(value): key for key, value in given}  # the user's hook may rename keys
    for name in _STATES:
        state, unchanged = checkpoint.get(name, {}), {}
        for key, value in state.items():
            old = old_keys.get(id(value), key)
            if old in picked and known[old] and (now := digest(value)) in known[old]:
                unchanged[key] = now
        if unchanged:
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
    path = module.trainer.ckpt_path
    label = f"'{path}'" if path else "The checkpoint"
    # For each omitted key that the module lacks, the tensor on the meta device that stands for it.
    blanks: dict[Tensor, Omitted] = {}
    for name in _STATES:
        if MANIFEST in (state := checkpoint.get(name, {})):
            values = unpack(state, label)
            checkpoint[name] = state = _like(state, _completed(values, module, label))
            omitted = {key: value for key, value in values.items() if isinstance(value, Omitted)}
            blanks.update({state[k]: v for k, v in omitted.items() if _is_blank(state[k])})
    original(checkpoint)
    # The user's hook may have renamed those keys, or built the layers for them.
    for state in [checkpoint.get(name, {}) for name in _STATES] if blanks else ():
        left = {key: blanks[v] for key, v in state.items() if _is_blank(v) and v in blanks}
        state.update(_completed(left, module, label))


def _is_blank(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_meta


def _completed(values: dict[str, Any], module: Any, label: str) -> dict[str, Any]:
    base = BaseCheck(Paths.of_tree(Tree(module), buffers=True), values, module.state_dict())
    remedy = (
        "Build them exactly as in the run that saved it, from the same file or seed. If this "
        "module has trained them since, pass a newly built one."
    )
    if problems := list(base.problems(remedy)):
        heading = f"{label} was saved with omit=, and does not fit; nothing was loaded."
        raise FreezableError("\n- ".join([heading, *problems]))
    return base.completed()


def _like(state: Any, values: dict[str, Any]) -> dict[str, Any]:
    """These values, with the modules' versions that torch keeps as an attribute of `state`."""
    result = OrderedDict(values)
    vars(result).update(getattr(state, "__dict__", {}))
    return result
