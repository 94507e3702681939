"""Keeping held modules in eval mode when somebody calls `train()`.

A *held* module is one that a freeze keeps in eval mode, and its `Hold` has that state. A hold
`is_watching` if its module is not held now, but may need to be by the next `train()`. It
`is_lasting` if its module stays held once all `as_frozen()` blocks have ended.

No hook of torch's sees `train()`, so we replace the method, in one of two ways:

- A class derived from `FreezableModule` gets a *gate* as its `train`, when the class is defined.
- Any other module gets its `Guard` as `train`, on the instance. It has that only while it is held,
  or while its hold `is_watching`.

Both lead to `_train`. So in a plain model with a frozen encoder, `model.train()` is torch's own
method until its recursion reaches the encoder.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ..._errors import FreezableError
from ..._torch.extension_points import extension_point
from ..._torch.hooks import on_any_submodule_assigned
from ..._torch.overrides import Override
from ..._torch.tree import Tree, own_buffers, own_modules, own_parameters
from ..grad_map import ensure_records
from ..record import record_of
from ..tokens import share_token
from ..transaction import LOCK, transaction
from .copies import CopyableHold
from .hold import HOLD, Hold, Holds, hold_of, idle_holds, is_held
from .own_train import (
    REPLACED_TRAIN,
    has_own_train,
    inside_train,
    is_freezable_class,
    mode_argument,
    modules_running_train,
    original_train,
)
from .policies import EXEMPTING_ATTRIBUTES
from .switch import train_subtree
from .update import update_before_train


class Guard(CopyableHold):
    """A hold that can be called in place of `module.train`. Every hold of a module is one."""

    def _bind(self, module: nn.Module) -> None:
        super()._bind(module)
        on_any_submodule_assigned(_pass_hold_on)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module = self.module_ref()
        if module is None:
            raise FreezableError(
                "This part of a frozen model was freed before its train() could run. Assign the "
                "part to a variable first."
            )
        if isinstance(module.__dict__.get("train"), Override):
            return _train(module, None, args, kwargs)
        # The user has wrapped us, so the instance's `train` would only lead back here.
        return _train(module, self.original(module), args, kwargs)


def intercept_train_of_class(cls: Any) -> None:
    """Make a class's `train` respect holds, so that its instances need no override."""
    if is_freezable_class(cls):
        return
    own_method = vars(cls).get("train")

    @functools.wraps(cls.train)
    def train(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        next_train = own_method.__get__(self) if own_method else super(cls, self).train
        return _train(self, next_train, args, kwargs)

    vars(train)[REPLACED_TRAIN] = own_method
    cls.train = train


def _train(
    module: nn.Module, next_train: Callable[..., Any] | None, args: tuple[Any, ...], kwargs: Any
) -> Any:
    """Answer a call of `module.train`.

    `next_train` is the method that the call would have reached without us, or None if that is
    `original_train(module)`.
    """
    mode = mode_argument(args, kwargs)
    is_traced = torch.compiler.is_compiling()
    if is_traced and is_held(module):
        return _train_traced(module, mode)
    # torch's own method refuses a mode that is no bool. And if we are inside this module's own
    # `train` already, this is its call of `super().train()`.
    if is_traced or not isinstance(mode, bool) or module in modules_running_train.get():
        return _pass_on(module, next_train, args, kwargs)

    if not mode:
        before_eval()
    # Inside another `train`, the outermost call has already brought the whole tree up to date.
    if not modules_running_train.get() and not _is_still_frozen(module):
        reclaim_flags(module)
        _update_holds(module, mode)

    # `train_subtree` stands in for torch's `train` only. A module's own method gets the call if the
    # module is not held, or if there are arguments that only that method knows.
    has_other_arguments = len(args) > 1 or any(name != "mode" for name in kwargs)
    if has_other_arguments or (not is_held(module) and has_own_train(type(module), vars(module))):
        with inside_train(module):
            return _pass_on(module, next_train, args, kwargs)
    train_subtree(module, mode)
    return module


def _pass_on(
    module: nn.Module, next_train: Callable[..., Any] | None, args: tuple[Any, ...], kwargs: Any
) -> Any:
    if next_train is None:
        next_train = original_train(module)
    return next_train(*args, **kwargs)


def _train_traced(module: nn.Module, mode: bool) -> nn.Module:
    """`train` on a held module, in terms that a compiler can trace."""
    module.training = False
    for child in module.children():
        child.train(mode)
    return module


def _is_still_frozen(root: nn.Module) -> bool:
    """Whether every module is held and every parameter frozen, so that no update is needed.

    Trainers call `train()` in every step, and this test is much quicker than the update.
    """
    stack = [root]
    seen: set[Any] = {root, None}  # None stands in `_modules` for a child that was left out
    while stack:
        module = stack.pop()
        hold = hold_of(module)
        if hold is None or not hold.is_lasting:
            return False
        # Such an attribute, as NEFTune's, may be set after the freeze, and then ends the hold.
        for name in EXEMPTING_ATTRIBUTES:
            if name in module.__dict__:
                return False
        for param in own_parameters(module).values():
            if param is None:
                continue
            record = record_of(param)
            if record is None or not record.is_frozen_with_eval(param):
                return False
        for child in own_modules(module).values():
            if child not in seen:
                seen.add(child)
                stack.append(child)
    return True


@transaction
def _update_holds(module: nn.Module, mode: bool) -> None:
    tree = Tree(module)
    with LOCK:
        recorded = ensure_records(tree)
        if recorded is not None:  # it is None inside `functional_call`
            update_before_train(tree, recorded, ensure_holds(tree), mode)


@extension_point
def reclaim_flags(module: nn.Module) -> None:
    """Switch off frozen flags that a library has switched on just before it calls `train()`."""


@extension_point
def before_eval() -> None:
    """Hear of an `eval()`, which a trainer may later take back without a call of `train()`."""


def ensure_holds(tree: Tree) -> Holds:
    """The hold of each module, made where it is missing. Call this under the lock."""
    return {module: idle_holds.get(id(module)) or _own_hold(module) for module in tree.modules}


def _own_hold(module: nn.Module) -> Hold:
    # A copy may have an empty dict here as a placeholder, so test for truth and not for None.
    hold: Hold | None = module.__dict__.get(HOLD)
    if hold and hold.module_ref() is module:
        return hold
    # It has no hold, or it is a shallow copy that came with the hold of its original.
    return Guard.attach_to(module, hold or None)


def _pass_hold_on(parent: nn.Module, name: str, new: nn.Module) -> None:
    """A module that takes over a BatchNorm's tensors, as `SyncBatchNorm` does, gets its hold.

    This runs whenever `new` is about to become the child `name` of `parent`.
    """
    if name not in own_modules(parent):
        return
    old = own_modules(parent)[name]
    if old is None or not is_held(old) or hold_of(new) is not None:
        return
    if "running_mean" not in own_buffers(old) or _tensors_of(old).isdisjoint(_tensors_of(new)):
        return
    with LOCK:
        ensure_records(Tree(new))  # so that `new` has a map of its parameters' freezes
        share_token(old, new)  # freezes called on `old` count as called on `new`
        original = hold_of(old)
        hold = Guard.attach_to(new, original)
        new.training = False
        needs_reference = original is not None and original.strong_ref is not None
        hold.strong_ref = new if needs_reference else None
        hold.install(new)


def _tensors_of(module: nn.Module) -> set[object]:
    return {*module.parameters(recurse=False), *module.buffers(recurse=False)}
