"""Changing modes, by writing the flag or, where a module has its own `train`, through that."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import nn

from .._tree import Tree, own_modules, present
from ._hold import HOLD, Hold, hold_of, is_custom, is_gated, is_held, overrides, own_train

#: The modules whose own `train` we are inside of. It belongs to the thread that has the lock.
running: set[nn.Module] = set()
#: Goes up with every `switch`, so that a block can tell whether anything happened inside it.
switches = 0


def switch(tree: Tree, holds: Sequence[Hold], held: Iterable[int], ending: Iterable[int]) -> int:
    """Put the `held` modules in eval mode, and return the `ending` ones to their own mode.

    These loops are the hot path of `as_frozen`. Returns the new count of switches.
    """
    global switches
    switches = count = switches + 1
    dicts, custom, gated = tree.dicts, tree.of_class(overrides), tree.of_class(is_gated)
    special = custom | gated
    before = [inner.training for inner in tree.wrappers.values()]
    to_tell = []
    for i in held:
        hold, attributes = holds[i], dicts[i]
        if hold.mode is not None:
            if attributes.get("training"):
                attributes["training"] = False
        elif i not in special and "train" not in attributes:
            hold.mode = attributes["training"]
            attributes["training"], attributes["train"] = False, hold
        else:
            module = tree.modules[i]
            hold.mode = module.training
            if "train" in attributes or i not in gated:
                hold.guard(attributes)
            if hold.mode and (i in custom or hold.shadowed):
                to_tell.append((module, False))
            else:
                module.training = False
    for i in ending:
        hold, attributes = holds[i], dicts[i]
        mode, hold.mode = hold.mode, None
        if (
            i not in special
            and attributes.get("train") is hold
            and hold.shadowed is hold.pin is None
        ):
            attributes["training"] = mode
            del attributes["train"]
        else:
            module, has_own_train = tree.modules[i], hold.shadowed
            if hold.pin is None:
                hold.unguard(attributes)
            if mode and (i in custom or has_own_train):
                to_tell.append((module, True))
            else:
                module.training = bool(mode)
    for module, mode in to_tell:
        _tell(module, mode)
    for (wrapper, inner), mode in zip(tree.wrappers.items(), before):
        if inner.training != mode:
            wrapper.training = inner.training
    return count


def is_latest(count: int) -> bool:
    return count == switches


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


def write_modes(tree: Tree, holds: Sequence[Hold], mode: bool) -> bool:
    """Do what `spread` does, without its walk, if no module has a `train` of its own."""
    if tree.wrappers or tree.of_class(overrides):
        return False
    for own, hold in zip(tree.dicts, holds):
        if hold.shadowed or own.get("train", hold) is not hold:
            return False
    for own, hold in zip(tree.dicts, holds):
        own["training"] = mode and hold.mode is None
        if mode and hold.lasting:
            hold.mode = True
    return True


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
        _tell(module, mode)
    else:
        module.training = mode


def _tell(module: nn.Module, mode: bool) -> None:
    """Change a mode through the module's own `train`, without passing it on to the children."""
    if module in running:  # an override that freezes must not be called again
        module.training = mode
        return
    mutes = [_Mute(child, mode) for child in set(present(own_modules(module)).values())]
    hold = hold_of(module) or Hold()
    hold.forced = hold.forced or not mode
    try:
        with inside_train(module):
            own_train(module)(mode)
            hold.forced = hold.forced and (mode or module.training)
    finally:
        if hold.forced and mode and not is_held(module):
            module.training, hold.forced = True, False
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
        attributes, hold, earlier = vars(self._child), hold_of(self._child), self._earlier
        if hold and hold.shadowed is self:  # the override has frozen this child
            hold.shadowed = None if earlier is hold else earlier
        elif earlier is None:
            del attributes["train"]
        else:
            attributes["train"] = earlier
