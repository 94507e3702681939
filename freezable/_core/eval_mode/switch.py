"""Changing modes: by writing `training`, or through a module's own `train` if it has one."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from torch import nn

from ..._torch.hooks import HOLD_HOOKS, add_hooks, has_hooks, remove_hooks, swap_in_hooks
from ..._torch.overrides import Override, without_overrides
from ..._torch.private.compiler import constant_when_compiled
from ..._torch.tree import Tree, own_modules, present
from ..transaction import LOCK, afterwards
from .doubt import sync_question
from .for_call import is_in_call, put_back
from .hold import Hold, Holds, hold_of, idle_holds, is_held, store_holds
from .policies import HOOKS_BY_NAME, known
from .statistics import notice_reset

#: The modules whose own `train` this thread is inside of.
inside: ContextVar[frozenset[nn.Module]] = ContextVar("inside", default=frozenset())


def switch(tree: Tree, holds: Holds, held: set[nn.Module]) -> None:
    """Begin and end holds, so that exactly the modules in `held` have one.

    This runs under the lock. A module's own `train` is called later in the transaction. Each step
    is one that the next `switch` can complete or reverse, should a Ctrl-C come in between.
    """
    before = {wrapper: inner.training for wrapper, inner in tree.wrappers.items()}
    for module, hold in holds.items():
        mode, row = hold.mode, hold.known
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
            if row.hook:
                put_back(module, for_all=True)
            if not hold.watching:
                hold.remove(module)
            if has_own_train(type(module), attributes := module.__dict__):
                _switch_own(module, hold, mode, mode)
            else:
                attributes["training"] = mode
            hold.mode = None
        if row.hook or row.mode_readers:
            fit_hooks(module, hold)
        if hold.pending is not None:
            afterwards(_call_pending_train, module, hold)
    store_holds(holds)
    if before:
        afterwards(_switch_wrappers, tree, before)


def fit_hooks(module: nn.Module, hold: Hold) -> None:
    """Add or remove what the table asks for while this module is held."""
    row = hold.known
    if hook := row.hook_for(hold.mode):
        if not has_hooks(module, HOLD_HOOKS):
            add_hooks(module, HOLD_HOOKS, hook, row.after_hook, with_kwargs=True)
    elif row.hook and has_hooks(module, HOLD_HOOKS):
        remove_hooks(module, HOLD_HOOKS)
    if row.mode_readers:
        sync_question(module, hold)


def hook_while_traced(module: nn.Module, mode: bool) -> dict[str, Any]:
    """`fit_hooks` for a traced block. Returns the attributes to assign when the block ends."""
    name = _hook_name(type(module), mode)
    if not name or has_hooks(module, HOLD_HOOKS):
        return {}
    return swap_in_hooks(module, HOLD_HOOKS, HOOKS_BY_NAME[name], put_back)


@constant_when_compiled
def _hook_name(cls: type[nn.Module], mode: bool) -> str:
    """A compiler takes only literals as constants. A hook with its own end is for freezes alone."""
    row = known(cls)
    hook = row.hook_for(mode)
    return hook.__name__ if hook and row.after_hook is put_back else ""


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
            if mode and hold.statistics_version is not None:
                notice_reset(module, hold)
            if hold.known.hook or hold.known.mode_readers:
                hold.requested = mode
                fit_hooks(module, hold)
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
            return fit_hooks(module, hold)
        is_plain = not has_own_train(type(module), module.__dict__)
        if is_plain or module.training == mode or module in inside.get():
            return write_flag(module, mode)
    _call_own_train(module, hold or idle_holds.get(id(module)) or Hold(module, None, False), mode)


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


#: On the `train` of a `FreezableModule` class: the override that the class itself defined, if any.
GATE = "_freezable_gated"
_TRAIN = nn.Module.train


def is_gated(cls: type[nn.Module]) -> bool:
    """Whether the class sends `train()` to us, so that its instances need no override."""
    return cls.train is not _TRAIN and hasattr(cls.train, GATE)


@constant_when_compiled
def defines_train(cls: type[nn.Module]) -> bool:
    """Whether a class has a `train` that is neither torch's nor ours."""
    methods = (vars(base).get("train") for base in cls.__mro__ if base is not nn.Module)
    return any(getattr(method, GATE, method) for method in methods)


def has_own_train(cls: type[nn.Module], attributes: dict[str, Any]) -> bool:
    """Whether changing a module's mode takes more than writing `training` into its `__dict__`."""
    if "train" in attributes and without_overrides(attributes["train"]) is not None:
        return True
    return "training" not in attributes or (cls.train is not _TRAIN and defines_train(cls))


def own_train(module: nn.Module) -> Callable[..., Any]:
    """What `module.train` would be without our overrides."""
    method = without_overrides(module.__dict__.get("train"))
    return functools.partial(type(module).train, module) if method is None else method
