"""Changing modes, by writing the flag or, where a module has its own `train`, through that."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from .._tree import own_modules, present
from ._hold import HOLD, hold_of, is_custom, is_held, overrides, own_train

#: The modules whose own `train` we are inside of. It belongs to the thread that has the lock.
running: set[nn.Module] = set()


@contextmanager
def inside_train(module: nn.Module) -> Iterator[None]:
    outermost = module not in running
    running.add(module)
    try:
        yield
    finally:
        if outermost:
            running.discard(module)
        if is_held(module):
            module.training = False


def spread(root: nn.Module, mode: bool) -> None:
    """`nn.Module.train`, with held modules left in eval mode."""
    custom: dict[type, bool] = {}
    stack, seen = [root], {root}
    while stack:
        module = stack.pop()
        attributes = module.__dict__
        hold, cls = attributes.get(HOLD), type(module)
        if cls not in custom:
            custom[cls] = overrides(cls)
        if hold and hold.mode is not None:
            if mode and hold.lasting:
                hold.mode = True
            if module.training:
                module.training = False
        elif custom[cls] or ("train" in attributes and is_custom(module)):
            with inside_train(module):
                own_train(module)(mode)
            continue
        else:
            attributes["training"] = mode
        if children := own_modules(module):
            for child in reversed(list(children.values())):
                if child is not None and child not in seen:
                    seen.add(child)
                    stack.append(child)


def change_mode(module: nn.Module, mode: bool) -> None:
    """Set the mode of this one module, or the mode that it returns to if it is held."""
    hold = hold_of(module)
    if hold and hold.mode is not None:
        hold.mode = mode
    elif module.training != mode and is_custom(module):
        tell(module, mode)
    else:
        module.training = mode


def tell(module: nn.Module, mode: bool) -> None:
    """Change a mode through the module's own `train`, without passing it on to the children."""
    if module in running:  # an override that freezes must not be called again
        module.training = mode
        return
    mutes = [_Mute(child, mode) for child in set(present(own_modules(module)).values())]
    try:
        with inside_train(module):
            own_train(module)(mode)
    finally:
        module.training = mode and not is_held(module)
        for mute in mutes:
            mute.remove()


class _Mute:
    """Stands in for a child's `train`, and ignores the call that `super().train(mode)` makes."""

    def __init__(self, child: nn.Module, mode: bool) -> None:
        self._child, self._mode = child, mode
        self._train, self._earlier = child.train, vars(child).get("train")
        vars(child)["train"] = self

    def __call__(self, mode: bool = True, *args: Any, **kwargs: Any) -> nn.Module:
        return self._child if mode is self._mode else self._train(mode, *args, **kwargs)

    def remove(self) -> None:
        attributes, hold = vars(self._child), hold_of(self._child)
        if hold and hold.shadowed is self:  # the override has frozen this child
            hold.shadowed = None if self._earlier is hold else self._earlier
        elif self._earlier is None:
            del attributes["train"]
        else:
            attributes["train"] = self._earlier
