"""Changing modes: by writing `training`, or through a module's own `train` if it has one."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from torch import nn

from .._hooks._methods import Override
from .._model._tree import Tree, own_modules, present
from .._state._hold import Hold, Holds, hold_of, is_held, spare_holds, store_holds
from .._state._lock import LOCK
from .._state._transaction import afterwards
from ._own_train import has_own_train, own_train
from ._patches import fit_hooks
from ._repairs import is_in_call, put_back

#: The modules whose own `train` this thread is inside of.
inside: ContextVar[frozenset[nn.Module]] = ContextVar("inside", default=frozenset())


def switch(tree: Tree, holds: Holds, held: set[nn.Module]) -> None:
    """Begin and end holds, so that exactly the modules in `held` have one.

    This runs under the lock. A module's own `train` is called later in the transaction. Each step
    is one that the next `switch` can complete or reverse, should a Ctrl-C come in between.
    """
    before = {wrapper: inner.training for wrapper, inner in tree.wrappers.items()}
    for module, hold in holds.items():
        mode, hook = hold.mode, hold.known.hook
        if module in held:
            if mode is None:
                attributes = module.__dict__
                if has_own_train(type(module), attributes):
                    mode = module.training or bool(hold.pending or hold.running)
                    hold.mode = hold.requested = mode
                    _switch_own(module, hold, False, mode)
                else:
                    hold.mode = hold.requested = attributes["training"]
                    attributes["training"] = False
                hold.install(module)
            elif module.training and hold.pending is None and not is_in_call(module):
                write_flag(module, False)  # it was assigned by hand
        elif mode is not None:
            if hook:
                put_back(module, for_all=True)
            if not hold.watching:
                hold.remove(module)
            if has_own_train(type(module), attributes := module.__dict__):
                _switch_own(module, hold, mode, mode)
            else:
                attributes["training"] = mode
            hold.mode = None
        if hook:
            fit_hooks(module, hold.known, hold.mode)
        if hold.pending is not None:
            afterwards(_call_pending_train, module, hold)
    store_holds(holds)
    if before:
        afterwards(_switch_wrappers, tree, before)


def _switch_own(module: nn.Module, hold: Hold, mode: bool, is_change: bool) -> None:
    """Have the module's own `train` called, or cancel the opposite call if that is yet to come."""
    if is_change and hold.pending in (None, mode):
        hold.pending = mode
    else:
        write_flag(module, mode)
        hold.pending = None


def _call_pending_train(module: nn.Module, hold: Hold) -> None:
    """Call a module's own `train`. If another thread is in that call, leave the next to it."""
    is_mine = False
    try:
        while True:
            with LOCK:
                mode = hold.pending
                if mode is not None and module in inside.get():
                    hold.pending = None  # a `train` that freezes its module is not called again
                    return write_flag(module, mode)
                if not is_mine and hold.running is not None:
                    return
                is_mine, hold.running, hold.pending = mode is not None, mode, None
            if mode is None:
                return
            _call_own_train(module, hold, mode)
    finally:
        with LOCK:
            if is_mine:
                hold.running = None
            store_holds({module: hold})


def _switch_wrappers(tree: Tree, before: dict[nn.Module, bool]) -> None:
    for wrapper, inner in tree.wrappers.items():
        if inner.training != before[wrapper]:
            wrapper.training = inner.training


def write_flag(module: nn.Module, mode: bool) -> None:
    if "training" in module.__dict__:
        module.__dict__["training"] = mode  # ten times as fast as `nn.Module.__setattr__`
    else:
        module.training = mode


def train_subtree(root: nn.Module, mode: bool) -> None:
    """`nn.Module.train`, with held modules left in eval mode."""
    stack, seen = [root], {root, None}
    while stack:
        with LOCK:
            overriding = _write_modes(stack, seen, mode)
        if overriding is not None:
            with inside_train(overriding):
                own_train(overriding)(mode)


def _write_modes(stack: list[nn.Module], seen: set[Any], mode: bool) -> nn.Module | None:
    """Go on with the walk as far as the next module that has its own `train`, and return that."""
    while stack:
        module = stack.pop()
        hold = hold_of(module)
        if hold is not None and hold.mode is not None:
            hold.mode = hold.mode or (mode and hold.lasting)
            write_flag(module, False)
            if hold.known.hook:
                hold.requested = mode
                fit_hooks(module, hold.known, hold.mode)
        elif has_own_train(type(module), module.__dict__):
            return module
        else:
            write_flag(module, mode)
        if children := own_modules(module):
            for child in reversed(children.values()):
                if child not in seen:
                    seen.add(child)
                    stack.append(child)
    return None


def change_mode(module: nn.Module, mode: bool) -> None:
    """Set the mode of this one module, or the mode that it returns to. Do not hold the lock."""
    with LOCK:
        hold = hold_of(module)
        if hold is not None and hold.mode is not None:
            hold.mode = mode
            return fit_hooks(module, hold.known, mode)
        is_plain = not has_own_train(type(module), module.__dict__)
        if is_plain or module.training == mode or module in inside.get():
            return write_flag(module, mode)
    _call_own_train(module, hold or spare_holds.get(id(module)) or Hold(module, None, False), mode)


@contextmanager
def inside_train(module: nn.Module) -> Iterator[None]:
    outer = inside.get()
    try:
        inside.set(outer | {module})
        yield
    finally:
        inside.set(outer)
        with LOCK:
            if is_held(module):
                module.training = False


def _call_own_train(module: nn.Module, hold: Hold, mode: bool) -> None:
    """Change a mode through the module's own `train`, without passing it on to the children."""

    def ignore_parent(child: nn.Module, train: Any, *args: Any, **kwargs: Any) -> Any:
        asked = args[0] if args else kwargs.get("mode", True)
        return child if asked is mode and module in inside.get() else train(*args, **kwargs)

    children = set(present(own_modules(module)).values())
    muted = {child: Override(child, "train", ignore_parent) for child in children}
    outer = inside.get()
    try:
        with LOCK:
            for child, override in muted.items():
                override.install(child)
        hold.wrote_flag = hold.wrote_flag or not mode
        with inside_train(module):
            own_train(module)(mode)
            hold.wrote_flag = hold.wrote_flag and (mode or module.training)
        _after_own_train(module, hold, mode, muted)
    except BaseException:
        inside.set(outer)
        _after_own_train(module, hold, mode, muted)
        raise


def _after_own_train(
    module: nn.Module, hold: Hold, mode: bool, muted: dict[nn.Module, Override]
) -> None:
    with LOCK:
        if hold.wrote_flag and mode and not is_held(module):
            module.training, hold.wrote_flag = True, False
        for child, override in muted.items():
            override.remove(child)
