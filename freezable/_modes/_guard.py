"""Keeping holds through `train()`, copies and pickles.

A class derived from `FreezableModule` has a gate on its `train`. Any other held module gets a
`Guard` as an instance-level `train`, since no hook of torch's sees that call.
"""

import copy
import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from .._errors import FreezableError
from .._grad_map import LOCK, NOTHING, PICKLE_VERSION, check_pickle_version, link
from .._tree import Tree
from ._hold import GATE, HOLD, Hold, hold_of, is_custom, is_gated, is_held, own_train
from ._rules import Claim
from ._settle import settle
from ._switch import change_mode, inside_train, running, spread, write_modes


class Guard(Hold):
    """A hold that can stand in for `module.train`."""

    __slots__ = ()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module = self.ref()
        if module is None:
            raise FreezableError(
                "This part of a frozen model was freed before its train() could run. Assign the "
                "part to a variable first."
            )
        return _train(module, own_train(module), args, kwargs)

    # Copies and pickles get the state that applies once all blocks have ended. Stored pickles
    # refer to this class by its name and module.

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        module = self.ref()
        if module is None or not (self.claims or self.pin is not None or self.mode is not None):
            return NOTHING
        claims = [tuple(claim) for claim in self.claims]
        watching = self.pin is not None and not self.lasting
        return (
            Guard,
            (),
            (PICKLE_VERSION, module, claims, self.mode, self.lasting, watching, self.shadowed),
        )

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        check_pickle_version(state[0])
        module, watching = self._fill(state)
        if "_modules" in vars(module):
            self._arrive(module, watching)
            return

        # The module is still empty, and its `__setstate__` is about to bring `training` as it was
        # inside the block. Both pickle and copy look that method up on the instance.
        def finish(attributes: object) -> None:
            del vars(module)["__setstate__"]
            module.__setstate__(attributes)
            self._arrive(module, watching)

        vars(module)["__setstate__"] = finish

    def __deepcopy__(self, memo: dict[int, Any]) -> object:
        cls, _, *state = self.__reduce_ex__(None)
        memo[id(self)] = twin = cls()
        if state:
            # Parametrized and fx modules copy their `__dict__` and never call `__setstate__`.
            attributes = memo.get(id(vars(state[0][1])))
            if attributes is None:
                twin.__setstate__(copy.deepcopy(state[0], memo))
            else:
                twin._fill(copy.deepcopy(state[0], memo))
                if twin.mode is not None and not twin.lasting:
                    attributes["training"], twin.mode = twin.mode, None
        return twin

    def _fill(self, state: tuple[Any, ...]) -> tuple[Any, bool]:
        _, module, claims, self.mode, self.lasting, watching, self.shadowed = state
        self.ref, self.pin = weakref.ref(module), module
        self.claims = tuple(Claim(*claim) for claim in claims)
        return module, watching

    def _arrive(self, module: nn.Module, watching: bool) -> None:
        if not self.lasting:
            mode, self.mode = self.mode, None
            if not watching:
                self.unguard(vars(module))
            if mode:
                with LOCK:
                    change_mode(module, mode)
        elif is_gated(type(module)):
            for hold in holds_of(Tree(module, skip=lambda m: is_gated(type(m)))):
                hold.pin = None


def holds_of(tree: Tree) -> list[Hold]:
    """The hold of each module, made where it is missing."""
    return [
        hold if (hold := attributes.get(HOLD)) and hold.ref() is module else _new_hold(module)
        for module, attributes in zip(tree.modules, tree.dicts)
    ]


def _new_hold(module: nn.Module) -> Hold:
    hold, attributes = Guard(), vars(module)
    hold.ref = weakref.ref(module)
    if other := hold_of(module):  # a shallow copy, which still has the original's
        hold.mode, hold.lasting, hold.claims = other.mode, other.lasting, other.claims
        if other is attributes.get("train", False):
            attributes["train"], hold.shadowed, hold.pin = hold, other.shadowed, module
    attributes[HOLD] = hold
    return hold


def refresh(module: nn.Module, resume: bool | None = None) -> tuple[Tree, list[Hold]]:
    """Catch up with what has changed unseen: calls on parts, flags set by hand, new parameters."""
    tree = Tree(module)
    holds = holds_of(tree)
    if (records := link(tree)) is not None:
        settle(tree, records, holds, resume=resume)
    return tree, holds


def gate(cls: Any) -> None:
    """Make a class's `train` respect holds, which spares its instances the stand-in."""
    if is_gated(cls):
        return
    method = vars(cls).get("train")

    @functools.wraps(cls.train)
    def train(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        rest = method.__get__(self) if method else super(cls, self).train
        return _train(self, rest, args, kwargs)

    vars(train)[GATE] = method
    cls.train = train


def _train(
    module: nn.Module, method: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Answer a call of `module.train`, of which `method` is the part that is not ours."""
    mode = args[0] if args else kwargs.get("mode", True)
    if not isinstance(mode, bool):
        return method(*args, **kwargs)
    if torch.compiler.is_compiling():
        return _train_traced(module, mode) if is_held(module) else method(*args, **kwargs)
    with LOCK:
        if module in running:
            return method(*args, **kwargs)
        has_options = len(args) > 1 or kwargs.keys() - {"mode"}
        if not running:
            tree, holds = refresh(module, mode)
            if not has_options and write_modes(tree, holds, mode):
                return module
        if has_options or (is_custom(module) and not is_held(module)):
            with inside_train(module):
                return method(*args, **kwargs)
        spread(module, mode)
        return module


def _train_traced(module: nn.Module, mode: bool) -> nn.Module:
    """`train` on a held module, in terms that a compiler can trace."""
    module.training = False
    for child in module.children():
        child.train(mode)
    return module
