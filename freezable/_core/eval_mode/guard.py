"""Keeping holds through `train()`, copies and pickles.

No hook of torch's sees a call of `train()`. A class derived from `FreezableModule` has a *gate* as
its `train`. Any other held module has its `Guard` there, as an override on the instance.
"""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ..._errors import FreezableError
from ..._torch.hooks import watch_submodules
from ..._torch.overrides import Override, stack_of, when_filled
from ..._torch.questions import Question
from ..._torch.tree import Tree, own_buffers, own_modules, own_parameters
from ..grad_map import NOTHING, PICKLE_VERSION, check_pickle_version, find_records
from ..record import Claim, record_of, stored_eval
from ..tokens import share_token
from ..transaction import LOCK, transaction
from .doubt import doubtful_modules, stop_asking
from .hold import HOLD, Hold, Holds, hold_of, idle_holds, is_held, store_holds
from .policies import MODE_KEEPING_ATTRIBUTES, known
from .statistics import statistics_version
from .switch import (
    GATE,
    change_mode,
    fit_hooks,
    has_own_train,
    inside,
    inside_train,
    is_gated,
    own_train,
    train_subtree,
)
from .update import catch_up


class Guard(Hold):
    """A hold that can be called in place of `module.train`, and be copied with its module."""

    def __init__(self, module: nn.Module | None = None) -> None:
        if module is not None:  # pickle makes an empty one, and then calls `__setstate__`
            super().__init__(module, known(type(module)), is_gated(type(module)))
            watch_submodules(_pass_hold_on)
            if self.known.mode_readers:
                doubtful_modules[self.key] = module

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module = self.ref()
        if module is None:
            raise FreezableError(
                "This part of a frozen model was freed before its train() could run. Assign the "
                "part to a variable first."
            )
        # If the user has wrapped us, the instance's `train` would only lead back here.
        is_wrapped = not isinstance(module.__dict__.get("train"), Override)
        return _train(module, self.original(module) if is_wrapped else None, args, kwargs)

    # Copies and pickles get the state that applies once all blocks have ended.

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        module = self.ref()
        is_in_use = self.claims or self.watching or self.mode is not None
        if module is None or not (is_in_use or self in stack_of(vars(module).get("train"))):
            return NOTHING
        claims = [tuple(claim) for claim in self.claims]
        # Stored pickles rely on this order.
        state = (claims, self.mode, self.lasting, self.watching, self.shadowed, self.stats)
        return Guard, (), (PICKLE_VERSION, module, *state, self.requested)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        check_pickle_version(state[0])
        when_filled(self._fill(state), self._arrive)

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

    def copy_to(self, twin: nn.Module) -> None:
        share_token(self.ref(), twin)
        hold = _new_hold(twin, self)
        hold.keep_alive = twin if hold.lasting or hold.watching else None
        hold.install(twin)
        if not hold.lasting:  # the copy is in no block; its hooks are the original's, so they stay
            hold._end(twin)

    def _fill(self, state: tuple[Any, ...]) -> Any:
        # Version 0.1 wrote neither of the last two fields, and up to 0.4 the last was another.
        padded: tuple[Any, ...] = (*state, False, False)
        version, module, claims, *modes, stats, requested = padded[:9]
        Guard.__init__(self, module)
        self.mode, self.lasting, self.watching, self.shadowed = modes
        self.claims = tuple(
            Claim(by, stored_eval(eval, version), *rest) for by, eval, *rest in claims
        )
        self.stats = stats
        self.requested = requested if version >= 3 else bool(self.mode)
        self.is_attached = True
        self.keep_alive = module if self.lasting or self.watching else None
        return module

    def _arrive(self, module: nn.Module) -> None:
        self.statistics_version = statistics_version(module)
        stop_asking(module)  # other methods of its class may read `training` by now
        if self in stack_of(vars(module).get("train")):
            self.watch_copies(module)
        if not self.lasting:
            self._end(module)
        elif is_gated(type(module)):
            with LOCK:
                for hold in holds_of(Tree(module, skip=lambda m: is_gated(type(m)))).values():
                    hold.keep_alive = None
        fit_hooks(module, self)

    def _end(self, module: nn.Module) -> None:
        """End the hold of a block on a copy, which is in no block."""
        with LOCK:
            mode, self.mode = self.mode, None
            if not self.watching:
                self.remove(module)
            store_holds({module: self})
        if mode:
            change_mode(module, mode)


def holds_of(tree: Tree) -> Holds:
    """The hold of each module, made where it is missing. Call this under the lock."""
    return {module: idle_holds.get(id(module)) or _attached_hold(module) for module in tree.modules}


def _attached_hold(module: nn.Module) -> Hold:
    hold = module.__dict__.get(HOLD)
    return hold if hold and hold.ref() is module else _new_hold(module, hold)


def _new_hold(module: nn.Module, original: Hold | None) -> Guard:
    hold, attributes = Guard(module), vars(module)
    if original:  # the module is a shallow copy, or takes the original's place
        hold.mode, hold.lasting, hold.claims = original.mode, original.lasting, original.claims
        hold.watching, hold.stats = original.watching, original.stats
        hold.requested = original.requested
        hold.statistics_version = original.statistics_version
        if attributes.get("train", False) is original:
            attributes["train"], hold.shadowed, hold.keep_alive = hold, original.shadowed, module
    attributes[HOLD], hold.is_attached = hold, True
    store_holds({module: hold})
    return hold


def _pass_hold_on(parent: nn.Module, name: str, new: nn.Module) -> None:
    """A module that takes over a BatchNorm's tensors, as `SyncBatchNorm` does, gets its hold."""
    if name not in own_modules(parent):
        return
    old = own_modules(parent)[name]
    if old is None or not is_held(old) or hold_of(new) is not None:
        return
    if "running_mean" in own_buffers(old) and not _tensors_of(old).isdisjoint(_tensors_of(new)):
        with LOCK:
            find_records(Tree(new))
            share_token(old, new)
            original = hold_of(old)
            hold, new.training = _new_hold(new, original), False
            hold.keep_alive = new if original and original.keep_alive is not None else None
            hold.install(new)


def _tensors_of(module: nn.Module) -> set[object]:
    return {*module.parameters(recurse=False), *module.buffers(recurse=False)}


@transaction
def _refresh(module: nn.Module, mode: bool) -> None:
    tree = Tree(module)
    with LOCK:
        if (recorded := find_records(tree)) is not None:
            catch_up(tree, recorded, holds_of(tree), mode)


@Question
def reclaim_flags(module: nn.Module) -> None:
    """Switch off frozen flags that a library has switched on just before it calls `train()`."""


@Question
def before_eval() -> None:
    """Hear of an `eval()`, which a trainer may later take back without a call of `train()`."""


def gate(cls: Any) -> None:
    """Make a class's `train` respect holds, so that its instances need no override."""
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
    """Answer a call of `module.train`. `rest` is the method to go on with, if not `own_train`."""
    mode = args[0] if args else kwargs.get("mode", True)
    is_traced = torch.compiler.is_compiling()
    if is_traced and is_held(module):
        return _train_traced(module, mode)
    if is_traced or not isinstance(mode, bool) or module in inside.get():
        return _pass_on(module, rest, args, kwargs)
    if not mode:
        before_eval()
    # Inside another `train`, the outermost call has already refreshed the whole tree.
    if not inside.get() and not _is_still_frozen(module):
        reclaim_flags(module)
        _refresh(module, mode)
    has_options = len(args) + len(kwargs) > (1 if args or "mode" in kwargs else 0)
    if has_options or (not is_held(module) and has_own_train(type(module), vars(module))):
        with inside_train(module):
            return _pass_on(module, rest, args, kwargs)
    train_subtree(module, mode)
    return module


def _pass_on(module: nn.Module, rest: Any, args: tuple[Any, ...], kwargs: Any) -> Any:
    return (own_train(module) if rest is None else rest)(*args, **kwargs)


def _is_still_frozen(root: nn.Module) -> bool:
    """Whether every module is held and every parameter frozen, so that no refresh is needed."""
    stack, seen = [root], {root, None}
    while stack:
        module = stack.pop()
        if not ((hold := hold_of(module)) and hold.lasting):
            return False
        for name in MODE_KEEPING_ATTRIBUTES:
            if name in module.__dict__:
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
