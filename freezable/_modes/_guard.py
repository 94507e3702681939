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
from torch.nn.modules.module import register_module_module_registration_hook

from .._errors import FreezableError
from .._grad_map import NOTHING, PICKLE_VERSION, check_pickle_version, link, share_token
from .._lock import LOCK
from .._record import record_of
from .._tree import Tree, own_buffers, own_modules, own_parameters
from ._hold import GATE, HOLD, Hold, Holds, has_own_train, hold_of, is_gated, is_held, own_train
from ._known import known
from ._patches import fit_hooks
from ._rules import Claim
from ._switch import change_mode, inside, inside_train, train_subtree
from ._update import catch_up


class Guard(Hold):
    """A hold that can stand in for `module.train`."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module = self.ref()
        if module is None:
            raise FreezableError(
                "This part of a frozen model was freed before its train() could run. Assign the "
                "part to a variable first."
            )
        return _train(module, None, args, kwargs)

    # Copies and pickles get the state that applies once all blocks have ended. Stored pickles
    # refer to this class by its name and module, and rely on the order of its state.

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        module = self.ref()
        if module is None or not (self.claims or self.watching or self.mode is not None):
            return NOTHING
        claims = [tuple(claim) for claim in self.claims]
        state = (claims, self.mode, self.lasting, self.watching, self.shadowed, self.stats)
        return Guard, (), (PICKLE_VERSION, module, *state)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        check_pickle_version(state[0])
        module = self._fill(state)
        if "_modules" in vars(module):
            self._arrive(module)
            return

        # The module is still empty, and its `__setstate__` is about to bring `training` as it was
        # inside the block. Both pickle and copy look that method up on the instance.
        def finish(attributes: object) -> None:
            del vars(module)["__setstate__"]
            module.__setstate__(attributes)
            self._arrive(module)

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

    def _fill(self, state: tuple[Any, ...]) -> Any:
        _, module, claims, self.mode, self.lasting, self.watching, self.shadowed = state[:7]
        self.last_told = bool(self.mode)
        self.stats = state[0] >= 2 and state[7]
        self.ref, self.known, self.warned = weakref.ref(module), known(type(module)), self.lasting
        _watch_replacements()
        self.keep_alive = module if self.lasting or self.watching else None
        self.claims = tuple(Claim(*claim) for claim in claims)
        return module

    def _arrive(self, module: nn.Module) -> None:
        if not self.lasting:
            mode, self.mode = self.mode, None
            self.unguard(module)
            if mode:
                with LOCK:
                    change_mode(module, mode)
        elif is_gated(type(module)):
            for hold in holds_of(Tree(module, skip=lambda m: is_gated(type(m)))).values():
                hold.keep_alive = None
        fit_hooks(module, self.known, self.mode)


def holds_of(tree: Tree) -> Holds:
    """The hold of each module, made where it is missing."""
    return {
        module: hold
        if (hold := module.__dict__.get(HOLD)) and hold.ref() is module
        else _new_hold(module, hold)
        for module in tree.modules
    }


def _new_hold(module: nn.Module, original: Hold | None) -> Hold:
    hold, attributes = Guard(), vars(module)
    hold.ref, hold.known = weakref.ref(module), known(type(module))
    _watch_replacements()
    if original:  # the module is a shallow copy, or takes the original's place
        hold.mode, hold.lasting, hold.claims = original.mode, original.lasting, original.claims
        hold.watching, hold.stats = original.watching, original.stats
        if attributes.get("train", False) is original:
            attributes["train"], hold.shadowed, hold.keep_alive = hold, original.shadowed, module
    attributes[HOLD] = hold
    return hold


@functools.cache
def _watch_replacements() -> None:
    """The hook is global, so it waits for a first hold."""
    register_module_module_registration_hook(_pass_hold_on)


def _pass_hold_on(parent: nn.Module, name: str, new: nn.Module | None) -> None:
    """A module that takes over a BatchNorm's tensors, as `SyncBatchNorm` does, gets its hold."""
    if name not in own_modules(parent):
        return
    old = own_modules(parent)[name]
    if old is None or new is None or not is_held(old) or hold_of(new) is not None:
        return
    if "running_mean" in own_buffers(old) and not _tensors_of(old).isdisjoint(_tensors_of(new)):
        with LOCK:
            link(Tree(new))
            share_token(old, new)
            original = hold_of(old)
            hold, new.training = _new_hold(new, original), False
            hold.keep_alive = new if original and original.keep_alive is not None else None
            hold.guard(new)


def _tensors_of(module: nn.Module) -> set[object]:
    return {*module.parameters(recurse=False), *module.buffers(recurse=False)}


def refresh(module: nn.Module, mode: bool | None = None) -> None:
    tree = Tree(module)
    if (links := link(tree)) is not None:
        catch_up(tree, links, holds_of(tree), mode)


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
    module: nn.Module, rest: Callable[..., Any] | None, args: tuple[Any, ...], kwargs: Any
) -> Any:
    """Answer a call of `module.train`. `rest` is the method behind a gate."""
    mode = args[0] if args else kwargs.get("mode", True)
    is_traced = torch.compiler.is_compiling()
    if is_traced and is_held(module):
        return _train_traced(module, mode)
    if is_traced or not isinstance(mode, bool) or module in inside.get():
        return _pass_on(module, rest, args, kwargs)
    with LOCK:
        if not inside.get() and not _is_still_frozen(module):  # an outer call does it for all
            refresh(module, mode)
        has_options = len(args) + len(kwargs) > (1 if args or "mode" in kwargs else 0)
        if has_options or (not is_held(module) and has_own_train(module)):
            with inside_train(module):
                return _pass_on(module, rest, args, kwargs)
        train_subtree(module, mode)
        return module


def _pass_on(module: nn.Module, rest: Any, args: tuple[Any, ...], kwargs: Any) -> Any:
    return (own_train(module) if rest is None else rest)(*args, **kwargs)


def _is_still_frozen(root: nn.Module) -> bool:
    """Whether all of it is as a lasting freeze left it, so that there is nothing to catch up on."""
    stack, seen = [root], {root, None}
    while stack:
        module = stack.pop()
        if not ((hold := hold_of(module)) and hold.lasting):
            return False
        for param in own_parameters(module).values():
            if param is not None and not ((r := record_of(param)) and r.freeze_holds_eval(param)):
                return False
        for child in own_modules(module).values():
            if child not in seen:
                seen.add(child)
                stack.append(child)
    return True


def _train_traced(module: nn.Module, mode: bool) -> nn.Module:
    """`train` on a held module, in terms that a compiler can trace."""
    module.training = False
    for child in module.children():
        child.train(mode)
    return module
