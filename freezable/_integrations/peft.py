"""peft: its methods that write flags, and the base weights that its `save_pretrained` leaves out.

peft switches adapters on and off by writing `requires_grad`. Under a freeze, what it writes has to
apply only once the freeze has ended.

Under our callback, base weights that train are saved beside the adapters, as compact changes. That
file has the adapters too, so that `load_weights` gives the whole result. Elsewhere we only warn.
"""

import functools
import inspect
import re
import sys
from collections.abc import Callable
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from torch import nn

from .._checkpoints.base_files import name_before_adapters
from .._checkpoints.compact import names_its_files
from .._checkpoints.files import read, usual_file, write
from .._checkpoints.load import load_weights
from .._checkpoints.omit import Omission
from .._checkpoints.shared import LocalFolder
from .._checkpoints.source import check_not_offloaded
from .._core.eval_mode.guard import reclaim_flags
from .._core.eval_mode.policies import register_surveyed
from .._core.grad_map import find_records
from .._core.listeners import Change, listener, notify, on_first_use
from .._core.record import Record, record_of, set_flag
from .._core.transaction import LOCK
from .._errors import FreezableError, listing, silence, warn_once
from .._torch.hooks import watch_submodules
from .._torch.overrides import Override, override_once, set_override, stack_of
from .._torch.paths import Paths
from .._torch.questions import is_a, package_of
from .._torch.tree import Tree, own_modules
from .transformers.checkpoints import is_checkpoint_of, omission_for

#: The classes of the layers that hold adapters, and their methods that write flags.
_LAYERS = ("BaseTunerLayer", "AuxiliaryTrainingWrapper")
_SETTERS = ("set_adapter", "enable_adapters", "set_requires_grad")
#: By class, the method that switches off the flags of the model which it is built around.
_WRAPS_WITH = {
    "BaseTuner": "inject_adapter",
    "AdaptionPromptModel": "_mark_only_adaption_prompts_as_trainable",
    "PeftModel": "_setup_prompt_encoder",
}
#: The cause of the warning that base weights are not saved.
_NOT_SAVED = "peft leaves out base weights"
_CHANGES = "freezable_changes.pt"
#: The parts of a key under which peft keeps the layer that it has wrapped.
_WRAPPED = re.compile(r"\.(base_layer|original_module|token_adapter)(?=\.)")


class Run(NamedTuple):
    """`Trainer`'s arguments, and the callback's options for checkpoints."""

    args: Any
    base: str | None
    has_omit: bool


#: The run of each model that is under our callback.
_runs: WeakKeyDictionary[nn.Module, Run] = WeakKeyDictionary()
#: For each of those that has had base weights released, what its changes leave out.
_omissions: WeakKeyDictionary[nn.Module, Omission] = WeakKeyDictionary()
#: Set while a method that writes flags runs, since one such method may call another.
_in_setter = ContextVar("in_setter", default=False)

register_surveyed("peft")


@functools.lru_cache(1024)
def _bases_in_peft(cls: type) -> list[str]:
    return [base.__name__ for base in cls.__mro__ if package_of(base) == "peft"]


def _is_layer(cls: type) -> bool:
    return any(name in _LAYERS for name in _bases_in_peft(cls))


def _wraps_with(cls: type) -> str | None:
    return next(filter(None, map(_WRAPS_WITH.get, _bases_in_peft(cls))), None)


def _is_frozen(param: nn.Parameter) -> bool:
    record = record_of(param)
    return bool(record and (record.freezes or record.blocks))


def _frozen_in(tree: Tree) -> dict[nn.Parameter, Record]:
    with LOCK:
        return {p: record for _, p, record in find_records(tree) or () if _is_frozen(p)}


@listener
def _override_setters(change: Change) -> None:
    """Override the methods that write flags, on the layers that have something frozen."""
    tree = change.tree
    if "peft" in sys.modules and (layers := set(filter(_is_layer, set(map(type, tree.modules))))):
        with LOCK:
            frozen = tree.above(owner for owner, _, param in tree.slots if _is_frozen(param))
            for module in tree.modules:
                for name in _SETTERS if type(module) in layers else ():
                    set_override(module, name, under_the_freeze, module in frozen)


def under_the_freeze(
    module: nn.Module, method: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Call a method so that the flags that it writes apply only once the freezes have ended."""
    if _in_setter.get():
        return method(*args, **kwargs)
    # While peft adds a further adapter, it activates the active ones again, and then puts back the
    # flags that it found. It does that from a module above, which we may not be able to override.
    names = args[0] if args else kwargs.get("adapter_names")
    is_set_adapter = getattr(getattr(method, "func", method), "__name__", "") == "set_adapter"
    is_repeat = (
        is_set_adapter and ([names] if isinstance(names, str) else names) == module.active_adapters
    )
    return _without_freezes(module, lambda: method(*args, **kwargs), keep=not is_repeat)


def _without_freezes(module: nn.Module, call: Callable[[], Any], keep: bool) -> Any:
    """Show a call the flags as they are without the freezes. With `keep`, note what it writes."""
    tree, outer = Tree(module), _in_setter.get()
    frozen = {param: (record, param.requires_grad) for param, record in _frozen_in(tree).items()}
    try:
        _in_setter.set(True)
        for param, (record, _) in frozen.items():
            set_flag(param, record.unfrozen_flag(param))
        return call()
    finally:
        _in_setter.set(outer)
        with LOCK:
            for param, (record, on_by_hand) in frozen.items():
                written, param.requires_grad = param.requires_grad, on_by_hand
                if keep and not on_by_hand:
                    record.set_unfrozen_flag(param, written)
        notify(Change(tree))


@reclaim_flags.answer
def _reclaim_from_layer_above(module: nn.Module) -> None:
    """A freeze that was called on a part of an adapter cannot reach the layer's methods.

    Those call the part's `train()` once they have written its flags. Only the stack tells that
    from a user who has switched a flag on by hand, which overrules a freeze.
    """
    frame = inspect.currentframe() if "peft" in sys.modules and not _in_setter.get() else None
    while frame and not (
        frame.f_code.co_name in _SETTERS and _is_layer(type(frame.f_locals.get("self")))
    ):
        frame = frame.f_back
    if frame:
        with LOCK:
            for param, record in _frozen_in(Tree(module)).items():
                if param.requires_grad:
                    param.requires_grad = False
                    record.set_unfrozen_flag(param, True)


@on_first_use
def _watch_for_wrapping() -> None:
    watch_submodules(_before_wrapping)


def _before_wrapping(parent: nn.Module, name: str, child: nn.Module) -> None:
    """Catch the moment at which peft begins to build its model around one that has a freeze."""
    method = "peft" in sys.modules and _wraps_with(type(parent))
    if (
        method
        and not stack_of(vars(parent).get(method))
        and any(map(_is_frozen, child.parameters()))
    ):
        Override(parent, method, _wrap).install(parent)


def _wrap(module: nn.Module, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """This serves for one call, since `unfreeze` on the inner model could not remove it."""
    for override in stack_of(vars(module).get(_wraps_with(type(module)) or "")):
        override.remove(module)
    return _without_freezes(module, lambda: method(*args, **kwargs), keep=True)


def saves_only_adapters(module: nn.Module) -> bool:
    """True for peft's wrapper, and for a model of transformers after `add_adapter`."""
    return is_a(module, "PeftModel") or bool(vars(module).get("_hf_peft_config_loaded"))


def base_weights(model: Any) -> dict[str, nn.Parameter]:
    """The parameters in use that `save_pretrained` leaves out, by name."""
    paths = Paths.of_tree(Tree(model))
    bias_options = {getattr(config, "bias", "none") for config in model.peft_config.values()}

    def is_saved_bias(name: str) -> bool:
        if "all" in bias_options:
            return name.endswith(".bias")
        # "lora_only", "boft_only" and so on cover the biases of the adapted layers.
        return bias_options != {"none"} and name.endswith(".base_layer.bias")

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

    def is_left_out(name: str, param: nn.Parameter) -> bool:
        lineages = [list(paths.lineage(place)) for place in paths.by_object[param]]
        is_used = not all(any(map(is_replaced, lineage)) for lineage in lineages)
        is_saved = any(is_adapter(i) for lineage in lineages for i in lineage)
        return is_used and not is_saved and not is_saved_bias(name)

    return {name: param for name, param in paths.tensors().items() if is_left_out(name, param)}


@listener
def _notice_released_base_weights(change: Change) -> None:
    if not change.before or "peft" not in sys.modules:
        return
    model = next(filter(saves_only_adapters, change.tree.modules), None)
    if model is None or model in _omissions:
        return
    switched = change.switched()
    released = base_weights(model) if any(switched.values()) else {}
    lost = [name for name, param in released.items() if switched.get(param)]
    if lost and model in _runs:
        _note_base(model)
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
    """Save and resume the base weights that train. `release` releases every stage."""
    silence([model], _NOT_SAVED)
    release()
    _runs[model] = run
    if model in _omissions or any(param.requires_grad for param in base_weights(model).values()):
        if is_resumed:
            raise FreezableError(
                "A stage trains base weights of this peft model, but the checkpoint was loaded "
                "before the callback could restore them. Write Trainer(model, callbacks=[...]), "
                "without add_callback or model_init."
            )
        _note_base(model)
    override_once(model, "save_pretrained", _save_pretrained)
    if is_a(model, "PeftModel"):
        override_once(model, "load_adapter", _load_adapter)


def keeps_base_weights(model: nn.Module) -> bool:
    return model in _runs


def begin_run(model: nn.Module) -> None:
    if model in _omissions:
        _omissions[model].begin(model.state_dict())


def _note_base(model: nn.Module) -> None:
    check_not_offloaded(Paths.of_tree(Tree(model), buffers=True))
    base = set(base_weights(model).values())
    others = [param for param in model.parameters() if param not in base]  # most start at random
    run = _runs[model]
    # No file holds QLoRA's codes, and a user who has not asked for omit= expects no copy of them.
    _omissions[model] = omission_for(
        model, "*", run.base, run.args, exclude=others, skip_quantised=not run.has_omit
    )


def _save_pretrained(
    model: nn.Module, original: Callable[..., Any], /, save_directory: Any, *args: Any, **kw: Any
) -> Any:
    file = Path(save_directory, _CHANGES)
    if kw.get("is_main_process", True):
        # This comes first, so that a kill cannot leave adapters that pass for the whole result.
        if model in _omissions:
            file.parent.mkdir(parents=True, exist_ok=True)
            folder = file.parent.resolve()
            if is_checkpoint_of(folder, Path(_runs[model].args.output_dir).resolve()):
                folder = folder.parent
            write(_omissions[model].compact(model.state_dict(), LocalFolder(folder)), file)
        else:
            file.unlink(missing_ok=True)  # an earlier run's
    return original(save_directory, *args, **kw)


def _load_adapter(
    model: Any, original: Any, /, model_id: Any, adapter_name: str, *args: Any, **kwargs: Any
) -> Any:
    """`Trainer` restores a checkpoint by loading an adapter that the model has already."""
    load_adapter = functools.partial(original, model_id, adapter_name, *args, **kwargs)
    folder = Path(model_id)
    file = _changes_in(folder.parent if folder.name == adapter_name else folder)
    if file is None or adapter_name not in model.peft_config:
        return load_adapter()

    if model not in _omissions:
        _note_base(model)
    if names_its_files(read(file)):
        load_weights(model, file)  # first, so that a refusal leaves the adapters as they were
        return load_adapter()
    # The changes of freezable 0.4 count on peft to restore a resized embedding.
    result = load_adapter()
    load_weights(model, file)
    return result


@name_before_adapters.answer
def _name_before_adapters(key: str) -> str:
    return _WRAPPED.sub("", key)


@usual_file.answer
def _changes_in(folder: Path) -> Path | None:
    return folder / _CHANGES if (folder / _CHANGES).is_file() else None
