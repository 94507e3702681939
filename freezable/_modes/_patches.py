"""Adding and removing the hooks and overrides that the table of known classes asks for."""

import sys
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from types import FrameType
from typing import Any

import torch
from torch import nn

from .._hooks._forward import HOLD_HOOKS, add_hooks, has_hooks, remove_hooks, swap_in_hooks
from .._hooks._global import keep_global_hook
from .._hooks._methods import Override, set_override, stack_of
from .._model._tree import Tree
from .._state._grad_map import find_records
from .._state._listeners import Change, notify, on_first_use
from .._state._lock import LOCK
from .._state._record import Record, Recorded, record_of, set_flag
from .._torch._compiler import constant_when_compiled
from . import _fused, _repairs
from ._known import known
from ._repairs import put_back
from ._table import Known

#: Set while a method that writes flags runs, since one such method may call another.
_flags_are_lent = ContextVar("flags_are_lent", default=False)


def fit_hooks(module: nn.Module, row: Known, mode: bool | None) -> None:
    """`mode` is the one that the module returns to, or None if it is not held."""
    if hook := row.hook_for(mode):
        if not has_hooks(module, HOLD_HOOKS):
            after = _fused.close_fused_kernel if row.has_inference_path else put_back
            add_hooks(module, HOLD_HOOKS, hook, after, with_kwargs=True)
    elif row.hook and has_hooks(module, HOLD_HOOKS):
        remove_hooks(module, HOLD_HOOKS)


def hook_while_traced(module: nn.Module, mode: bool) -> dict[str, Any]:
    """`fit_hooks` for a traced block. Returns the attributes to assign when the block ends."""
    name = _hook_name(type(module), mode)
    if not name or has_hooks(module, HOLD_HOOKS):
        return {}
    return swap_in_hooks(module, HOLD_HOOKS, getattr(_repairs, name), put_back)


@constant_when_compiled
def _hook_name(cls: type[nn.Module], mode: bool) -> str:
    hook = known(cls).hook_for(mode)
    return hook.__name__ if hook and hook is not _fused.open_fused_kernel else ""


def protect_flags(tree: Tree, recorded: Recorded) -> None:
    """Override the methods that write flags, on the modules that have something frozen."""
    if not any(known(cls).flag_setters for cls in set(map(type, tree.modules))):
        return
    frozen = tree.above(owner for owner, _, record in recorded if record.freezes or record.blocks)
    for module in tree.modules:
        for name in known(type(module)).flag_setters:
            set_override(module, name, under_the_freeze, module in frozen)


def under_the_freeze(
    module: nn.Module, method: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Call a method so that the flags that it writes apply only once the freezes have ended."""
    if _flags_are_lent.get():
        return method(*args, **kwargs)
    # While peft adds a further adapter, it writes flags only to put back afterwards those that it
    # found. The module that does so may lie above the freeze, where we cannot override it.
    is_discarded = any(known(type(part)).adopts_by == name for part, name in _callers())
    return _lending_flags(module, lambda: method(*args, **kwargs), is_discarded)


def _lending_flags(module: nn.Module, call: Callable[[], Any], is_discarded: bool) -> Any:
    """Show a call the flags without the freezes. Unless `is_discarded`, keep what it writes."""
    tree, outer = Tree(module), _flags_are_lent.get()
    frozen = {param: (record, param.requires_grad) for param, record in _frozen_in(tree).items()}
    try:
        _flags_are_lent.set(True)
        for param, (record, _) in frozen.items():
            set_flag(param, record.unfrozen_flag(param))
        return call()
    finally:
        _flags_are_lent.set(outer)
        with LOCK:
            for param, (record, on_by_hand) in frozen.items():
                written, param.requires_grad = param.requires_grad, on_by_hand
                if not on_by_hand and not is_discarded:
                    record.set_unfrozen_flag(param, written)
        notify(Change(tree))


def reclaim_flags(module: nn.Module) -> None:
    """Switch off again the frozen flags that a method of a module above has just switched on.

    A freeze that was called on a part of a peft layer cannot reach the layer to override its
    methods. But those call the part's `train()` once they have written its flags.
    """
    if "peft" not in sys.modules or _flags_are_lent.get():
        return
    if any(name in known(type(part)).flag_setters for part, name in _callers()):
        with LOCK:
            for param, record in _frozen_in(Tree(module)).items():
                if param.requires_grad:
                    param.requires_grad = False
                    record.set_unfrozen_flag(param, True)


def _callers() -> Iterator[tuple[nn.Module, str]]:
    """The methods of peft's modules that this thread is inside of, each with its module."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        in_peft = str(frame.f_globals.get("__name__")).startswith("peft.")
        if in_peft and isinstance(module := frame.f_locals.get("self"), nn.Module):
            yield module, frame.f_code.co_name
        frame = frame.f_back


def _frozen_in(tree: Tree) -> dict[nn.Parameter, Record]:
    with LOCK:
        return {p: r for _, p, r in find_records(tree) or () if r.freezes or r.blocks}


@on_first_use
def _watch_adoptions() -> None:
    keep_global_hook("submodule", _prepare_adoption)


def _prepare_adoption(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """Catch the moment at which peft begins to build its model around one that has a freeze."""
    if torch.compiler.is_compiling() or child is None or "peft" not in sys.modules:
        return
    method = known(type(parent)).adopts_by
    if method and not stack_of(vars(parent).get(method)):
        records = filter(None, map(record_of, child.parameters()))
        if any(record.freezes or record.blocks for record in records):
            Override(parent, method, _adopt).install(parent)


def _adopt(module: nn.Module, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """`under_the_freeze` for one call, since `unfreeze` on the inner model could not remove it."""
    for override in stack_of(vars(module).get(known(type(module)).adopts_by)):
        override.remove(module)
    return _lending_flags(module, lambda: method(*args, **kwargs), is_discarded=False)
