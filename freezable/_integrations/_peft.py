"""A warning for peft's `save_pretrained`, which leaves out the base weights that we have released.

A call may be made on a part of a model, which has no reference to the whole. So the models that
could save adapters are noted as they are built, and one search of the heap finds the older ones.
None of that happens until something is released in a process that has imported peft.
"""

import functools
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import nn

from .._errors import FreezableError, listing, warn_once
from .._hooks import watch_submodules
from .._overrides import Override, stack_of
from .._model._paths import Paths
from .._model._tree import Tree, own_modules, own_parameters
from .._state._listeners import Change, listener
from .._state._record import lasting_flag
from .._state._transaction import on_rollback
from .._torch._heap import instances_of
from .._weights._files import read
from .._weights._names import without_wrappers


_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_candidates: WeakSet[nn.Module] = WeakSet()
#: For each model with adapters, the modules whose parameters have been released since it has had
#: them, in any model, with the names of those parameters.
_released: WeakKeyDictionary[nn.Module, WeakKeyDictionary[nn.Module, frozenset[str]]]
_released = WeakKeyDictionary()
#: By owner, the parameters that a schedule has switched on only to check its stages. A stage that
#: trains one of them then changes no flag, but has released it all the same.
_on_trial: WeakKeyDictionary[nn.Module, set[str]] = WeakKeyDictionary()


@functools.cache
def _classes() -> tuple[type, type]:
    """peft's wrapper, and transformers' models, which can take adapters by `add_adapter`."""
    from peft import PeftModel
    from transformers import PreTrainedModel

    return PeftModel, PreTrainedModel


@functools.cache
def _look_for_models() -> None:
    for cls in _classes():
        _candidates.update(instances_of(cls))
    watch_submodules(_on_registration)


def _on_registration(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if not torch.compiler.is_compiling() and issubclass(type(parent), _classes()):
        _candidates.add(parent)


def _saves_adapters(model: nn.Module) -> bool:
    return issubclass(type(model), _classes()[0]) or vars(model).get(
        "_hf_peft_config_loaded", False
    )


@listener
def _note_releases(change: Change) -> None:
    if not (change.before and hasattr(sys.modules.get("peft"), "PeftModel")):
        return
    switched = change.switched()
    slots = [
        (owner, name)
        for owner, name, param in change.tree.slots
        if switched.get(param) or (name in _on_trial.get(owner, ()) and lasting_flag(param))
    ]
    for owner, name in slots if change.is_trial else ():
        _on_trial.setdefault(owner, set()).add(name)
    if change.is_trial or not slots:
        return
    _look_for_models()
    _candidates.update(filter(_saves_adapters, change.tree.modules))  # copies are not registered
    for model in filter(_saves_adapters, list(_candidates)):
        released = _released.setdefault(model, WeakKeyDictionary())
        new = [(owner, name) for owner, name in slots if name not in released.get(owner, ())]
        if new:
            on_rollback(_released.__setitem__, model, released.copy())
            for owner, name in new:
                released[owner] = released.get(owner, frozenset()) | {name}
            if not _is_watched(model) and _released_base_weights(model):
                override = Override(model, "save_pretrained", _save)
                on_rollback(override.remove, model)
                override.install(model)


def _is_watched(model: nn.Module) -> bool:
    return any(other.function is _save for other in stack_of(vars(model).get("save_pretrained")))


def _released_base_weights(model: Any) -> list[list[str]]:
    """The names of each released parameter that belongs to no adapter."""
    released = _released[model]
    if not any(module in released for module in model.modules()):
        return []
    paths = Paths.of_tree(Tree(model))
    params = {
        own_parameters(owner)[name]: None
        for owner in paths.modules().values()
        for name in sorted(released.get(owner, ()))
        if name in own_parameters(owner)
    }

    def is_adapter(i: int) -> bool:
        """peft keeps all that belongs to an adapter in dicts, under the adapter's name."""
        container = paths.objects[paths.parents[i]]
        return isinstance(container, nn.ModuleDict | nn.ParameterDict) and (
            paths.names[i].rpartition(".")[2] in model.peft_config
        )

    def is_replaced(i: int) -> bool:
        """Whether this is a module that is not run, since `modules_to_save` has a copy of it."""
        wrapper: Any = paths.objects[paths.parents[i]]
        return paths.names[i].endswith(".original_module") and (
            "modules_to_save" in own_modules(wrapper)
            and any(name in wrapper.modules_to_save for name in wrapper.active_adapters)
        )

    def is_base_weight(places: list[int]) -> bool:
        lineages = [list(paths.lineage(place)) for place in places]
        is_used = not all(any(map(is_replaced, lineage)) for lineage in lineages)
        return is_used and not any(is_adapter(i) for lineage in lineages for i in lineage)

    return [
        paths.names_of(param)
        for param in params
        if param in paths.by_object and is_base_weight(paths.by_object[param])
    ]


def _save(model: Any, original: Any, save_directory: Any, *args: Any, **kwargs: Any) -> Any:
    result = original(save_directory, *args, **kwargs)
    if _saves_adapters(model) and (saved := _saved_keys(model, Path(save_directory))) is not None:
        lost = [names[0] for names in _released_base_weights(model) if saved.isdisjoint(names)]
        if lost:
            warn_once(
                [model],
                f"peft leaves out {lost}",
                f"save_pretrained has saved the adapters, but not {listing(lost)}, which "
                "freezable has released for training. Loading or resuming from that folder loses "
                "what they have learned. To have peft save them, name their modules in its config "
                "with modules_to_save=, or new tokens with trainable_token_indices=. Or also save "
                "freezable.changed_state_dict(model, base, compact=True), and read that with "
                "freezable.load_weights.",
            )
    return result


def _saved_keys(model: Any, folder: Path) -> set[str] | None:
    """What peft has written, which may include biases and embeddings, or None on another rank."""
    active = model.active_adapters
    active = active() if callable(active) else active  # it is a method of transformers' models
    # Loading one adapter does not read the files of the others.
    files = _files_of(active, folder) or _files_of(model.peft_config, folder)
    try:
        keys = {key for file in files for key in read(file)}  # type: ignore[attr-defined]
    except FreezableError:  # the rank that saves is still writing
        return None
    paths = Paths.of_tree(Tree(model))
    # transformers writes the prefix of peft's wrapper, although its model has none.
    keys |= {key.removeprefix("base_model.model.") for key in keys}
    return {without_wrappers(key, paths) for key in keys} if files else None


def _files_of(adapters: Iterable[str], folder: Path) -> list[Path]:
    """peft gives each adapter a folder of its own, except for the one that is called "default"."""
    folders = {folder / name if (folder / name).is_dir() else folder for name in adapters}
    return [file for at in folders for name in _FILES if (file := at / name).is_file()]
