"""Putting on and taking off the hooks and methods that the table of known classes asks for.

Stored pickles name `Method` and the functions that it binds.
"""

import weakref
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from torch import nn

from .._follow import flags_changed
from .._grad_map import Links, link
from .._internals._hooks import (
    add_hooks,
    has_hooks,
    has_watcher,
    remove_hooks,
    remove_watcher,
    swap_in_hooks,
)
from .._internals._wrappers import constant_when_compiled
from .._lock import LOCK
from .._record import set_flag
from .._tree import Tree
from . import _hooks
from ._hooks import put_back
from ._known import Known, known

_BEFORE_SCRIPTING = "__prepare_scriptable__"
_flags_are_lent = ContextVar("flags_are_lent", default=False)


class Method:
    """A function as an instance-level method. It makes no reference cycle, and can be pickled."""

    def __init__(self, function: Callable[..., Any], module: nn.Module, name: str) -> None:
        self._function, self._module, self._name = function, weakref.ref(module), name

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(self._module(), self._name, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return Method, (self._function, self._module(), self._name)


def fit_hooks(module: nn.Module, row: Known, mode: bool | None) -> None:
    if hook := row.hook_for(mode):
        if not has_hooks(module):
            add_hooks(module, hook, put_back)
            fit_scripting(module)
    elif row.hook and (has_hooks(module) or _BEFORE_SCRIPTING in vars(module)):
        remove_hooks(module)
        fit_scripting(module)


def fit_scripting(module: nn.Module) -> None:
    """While a module has any hook of ours, it sheds them before TorchScript sees it."""
    if has_hooks(module) or has_watcher(module):
        vars(module)[_BEFORE_SCRIPTING] = Method(without_hooks, module, _BEFORE_SCRIPTING)
    else:
        vars(module).pop(_BEFORE_SCRIPTING, None)


def hook_while_traced(module: nn.Module, mode: bool) -> dict[str, Any]:
    """`fit_hooks` for a traced block. Returns the attributes to assign when the block ends."""
    name = _hook_name(type(module), mode)
    if not name or has_hooks(module):
        return {}
    return swap_in_hooks(module, getattr(_hooks, name), put_back)


@constant_when_compiled
def _hook_name(cls: type[nn.Module], mode: bool) -> str:
    hook = known(cls).hook_for(mode)
    return hook.__name__ if hook else ""


def without_hooks(module: nn.Module, name: str) -> Any:
    """TorchScript cannot compile the hooks. They come back at the next `train()` or `eval()`."""
    remove_hooks(module)
    remove_watcher(module)
    own = getattr(type(module), name, None)
    return own(module) if own else module


def protect_flags(tree: Tree, links: Links) -> None:
    """Stand in for the methods that write flags, on the modules that have something frozen."""
    if not any(known(cls).flag_setters for cls in set(map(type, tree.modules))):
        return
    frozen = tree.above(owner for owner, _, record in links if record.freezes or record.blocks)
    for module in tree.modules:
        for name in known(type(module)).flag_setters:
            if module in frozen:
                vars(module).setdefault(name, Method(under_the_freeze, module, name))
            elif isinstance(vars(module).get(name), Method):
                del vars(module)[name]


def under_the_freeze(module: nn.Module, name: str, *args: Any, **kwargs: Any) -> Any:
    """Call a method so that the flags that it writes apply only once the freezes have ended."""
    with LOCK:
        tree = Tree(module)
        links = () if _flags_are_lent.get() else link(tree) or ()
        frozen = {p: (r, p.requires_grad) for _, p, r in links if r.freezes or r.blocks}
        outer = _flags_are_lent.set(True)  # one such method calls another
        try:
            for param, (record, _) in frozen.items():
                set_flag(param, record.unfrozen_flag(param))
            return getattr(type(module), name)(module, *args, **kwargs)
        finally:
            _flags_are_lent.reset(outer)
            for param, (record, on_by_hand) in frozen.items():
                written, param.requires_grad = param.requires_grad, on_by_hand
                if not on_by_hand:
                    record.set_unfrozen_flag(param, written)
            flags_changed(tree)
