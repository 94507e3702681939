"""Changing modes, by writing the flag or, where a module has its own `train`, through that."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from torch import nn

from .._tree import Tree, own_modules, present
from ._hold import Hold, Holds, has_own_train, hold_of, is_held, own_train
from ._hooks import is_in_call, put_back
from ._patches import fit_hooks

#: The modules whose own `train` this thread is inside of.
inside: ContextVar[frozenset[nn.Module]] = ContextVar("inside", default=frozenset())


def switch(tree: Tree, holds: Holds, held: set[nn.Module]) -> None:
    """Begin and end holds, so that exactly the modules in `held` have one."""
    before = {wrapper: inner.training for wrapper, inner in tree.wrappers.items()}
    overriding = []
    for module, hold in holds.items():
        mode, hook = hold.mode, hold.known.hook
        if module in held:
            if mode is None:
                mode = hold.mode = hold.last_told = module.training
                if mode and has_own_train(module):
                    overriding.append((module, False))
                else:
                    write_flag(module, False)
                hold.guard(module)
            elif module.training and not is_in_call(module):  # written by hand
                write_flag(module, False)
        elif mode is not None:
            if hook:
                put_back(module, for_all=True)
            if mode and has_own_train(module):
                overriding.append((module, True))
            else:
                write_flag(module, mode)
            hold.unguard(module)
            hold.mode = None
        if hook:
            fit_hooks(module, hold.known, hold.mode)
    for module, mode in overriding:  # last, since an override may look at anything
        _call_own_train(module, mode)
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
        module = stack.pop()
        hold = hold_of(module)
        if hold is not None and hold.mode is not None:
            hold.mode = hold.mode or (mode and hold.lasting)
            write_flag(module, False)
            if hold.known.hook:
                hold.last_told = mode
                fit_hooks(module, hold.known, hold.mode)
        elif has_own_train(module):
            with inside_train(module):
                own_train(module)(mode)
            continue
        else:
            write_flag(module, mode)
        if children := own_modules(module):
            for child in list(children.values())[::-1]:
                if child not in seen:
                    seen.add(child)
                    stack.append(child)


def change_mode(module: nn.Module, mode: bool) -> None:
    """Set the mode of this one module, or the mode that it returns to if it is held."""
    hold = hold_of(module)
    if hold is not None and hold.mode is not None:
        hold.mode = mode
        fit_hooks(module, hold.known, mode)
    elif module.training != mode and has_own_train(module):
        _call_own_train(module, mode)
    else:
        write_flag(module, mode)


@contextmanager
def inside_train(module: nn.Module) -> Iterator[None]:
    outer = inside.get()
    try:
        inside.set(outer | {module})
        yield
    finally:
        inside.set(outer)
        if is_held(module):
            module.training = False


def _call_own_train(module: nn.Module, mode: bool) -> None:
    """Change a mode through the module's own `train`, without passing it on to the children."""
    if module in inside.get():  # an override that freezes must not be called again
        module.training = mode
        return
    hold = hold_of(module) or Hold()
    hold.wrote_flag = hold.wrote_flag or not mode
    mutes = [_Mute(module, child, mode) for child in set(present(own_modules(module)).values())]
    try:
        with inside_train(module):
            own_train(module)(mode)
            hold.wrote_flag = hold.wrote_flag and (mode or module.training)
    finally:
        if hold.wrote_flag and mode and not is_held(module):
            module.training, hold.wrote_flag = True, False
        for mute in mutes:
            mute.remove()


class _Mute:
    """Stands in for a child's `train`, and ignores the call that `super().train(mode)` makes."""

    def __init__(self, parent: nn.Module, child: nn.Module, mode: bool) -> None:
        self._parent, self._child, self._mode = parent, child, mode
        self._train, self._earlier = child.train, vars(child).get("train")
        vars(child)["train"] = self

    def __call__(self, mode: bool = True, *args: Any, **kwargs: Any) -> nn.Module:
        if mode is self._mode and self._parent in inside.get():
            return self._child
        return self._train(mode, *args, **kwargs)

    def remove(self) -> None:
        attributes, hold, earlier = vars(self._child), hold_of(self._child), self._earlier
        if hold and hold.shadowed is self:  # the override has frozen this child
            hold.shadowed = None if earlier is hold else earlier
        elif earlier is None:
            del attributes["train"]
        else:
            attributes["train"] = earlier
