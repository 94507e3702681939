"""Adding and removing the hooks and overrides that the table of known classes asks for."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from torch import nn

from .._hooks._forward import HOLD_HOOKS, add_hooks, has_hooks, remove_hooks, swap_in_hooks
from .._hooks._methods import set_override
from .._model._tree import Tree
from .._state._grad_map import find_records
from .._state._listeners import Change, notify
from .._state._lock import LOCK
from .._state._record import Recorded, set_flag
from .._torch._compiler import constant_when_compiled
from . import _repairs
from ._known import known
from ._repairs import put_back
from ._table import Known

#: Set while a method that writes flags runs, since one such method may call another.
_flags_are_lent = ContextVar("flags_are_lent", default=False)


def fit_hooks(module: nn.Module, row: Known, mode: bool | None) -> None:
    """`mode` is the one that the module returns to, or None if it is not held."""
    if hook := row.hook_for(mode):
        if not has_hooks(module, HOLD_HOOKS):
            add_hooks(module, HOLD_HOOKS, hook, put_back, with_kwargs=True)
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
    return hook.__name__ if hook else ""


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
    tree = Tree(module)
    with LOCK:
        recorded = find_records(tree) or ()
        frozen = {p: (r, p.requires_grad) for _, p, r in recorded if r.freezes or r.blocks}
    try:
        _flags_are_lent.set(True)
        for param, (record, _) in frozen.items():
            set_flag(param, record.unfrozen_flag(param))
        return method(*args, **kwargs)
    finally:
        _flags_are_lent.set(False)
        with LOCK:
            for param, (record, on_by_hand) in frozen.items():
                written, param.requires_grad = param.requires_grad, on_by_hand
                if not on_by_hand:
                    record.set_unfrozen_flag(param, written)
        notify(Change(tree))
