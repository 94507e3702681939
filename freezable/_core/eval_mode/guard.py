"""Keeping held modules in eval mode when somebody calls `train()`.

A *held* module is one that a freeze keeps in eval mode, and its `Hold` has that state. A hold
`watches_train_calls` if its module is not held now, but may need to be by the next `train()`. It
`is_lasting` if its module stays held once all `as_frozen()` blocks have ended.

No hook of torch's sees `train()`, so we replace the method, in one of two ways:

- A class derived from `FreezableModule` gets a `train` of ours, when the class is defined.
- Any other module gets its `Guard` as `train`, on the instance. It has that only while it is held,
  or while its hold `watches_train_calls`.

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
from ..grad_map import ensure_records_outside_functional_call
from ..record import record_of
from ..tokens import share_freeze_ownership
from ..transaction import LOCK, transaction
from .copies import CopyableHold
from .hold import HOLD, Hold, Holds, hold_of, idle_holds, is_held
from .own_train import (
    REPLACED_TRAIN,
    inside_train,
    is_freezable_class,
    mode_argument,
    modules_running_train,
    original_train,
    overrides_train,
)
from .policies import EXEMPTING_ATTRIBUTES
from .switch import train_subtree
from .update import update_before_train


class Guard(CopyableHold):
    """A hold that can be called in place of `module.train`, as an `Override` of that method.

    Every hold that is attached to a module is one.
    """

    def _bind(self, module: nn.Module) -> None:
        """Become a new hold for this module, and see that BatchNorms can pass their holds on."""
        super()._bind(module)
        on_any_submodule_assigned(_pass_hold_on)  # process-wide, and added only once

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Answer a call of `module.train`: find the method that we replaced, and call `_train`."""
        module = self.module_ref()
        if module is None:
            raise FreezableError(
                "This part of a frozen model was freed before its train() could run. Assign the "
                "part to a variable first."
            )
        # The user may have run `module.train = wrap(module.train)` while this guard was in place.
        is_wrapped_by_user = not isinstance(module.__dict__.get("train"), Override)
        if is_wrapped_by_user:
            # `original_train` would find the user's wrapper, which would call this guard again. So
            # use the method that the module had before this guard was installed.
            return _train(module, self.original(module), args, kwargs)
        # `self.original` may be another `Override` of ours, and `original_train` skips all of them.
        return _train(module, original_train(module), args, kwargs)


def intercept_train_of_class(cls: Any) -> None:
    """Give a class a `train` that calls `_train`, so that its instances need no `Guard` as `train`.

    `_train` is handed the method that the class defined itself, or else the one that it inherits.
    """
    if is_freezable_class(cls):  # it has inherited our `train`, and defines none of its own
        return
    own_method = vars(cls).get("train")

    @functools.wraps(cls.train)
    def train(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        next_train = own_method.__get__(self) if own_method else super(cls, self).train
        return _train(self, next_train, args, kwargs)

    # This attribute marks the method as ours, which is what `is_freezable_class` looks for. Its
    # value keeps a record of the `train` that the user wrote in this class, if any.
    setattr(train, REPLACED_TRAIN, own_method)
    cls.train = train


def _train(
    module: nn.Module, next_train: Callable[..., Any], args: tuple[Any, ...], kwargs: Any
) -> Any:
    """Answer a call of `module.train`, which without us would have reached `next_train`.

    Usually we update the holds, and then set the modes ourselves with `train_subtree`. That acts
    like `nn.Module.train`, but leaves held modules in eval mode. A compiler cannot trace the
    update, so compiled code goes by the holds as they are.
    """
    mode = mode_argument(args, kwargs)
    if torch.compiler.is_compiling():
        return _train_traced(module, mode) if is_held(module) else next_train(*args, **kwargs)
    if not isinstance(mode, bool):
        return next_train(*args, **kwargs)  # torch's own method words the error
    if module in modules_running_train.get():
        return next_train(*args, **kwargs)  # the module's own `train` is calling `super().train()`

    if not mode:
        on_eval_call()  # lets Lightning's integration notice that a validation begins
    _update_holds_before_train(module, mode)
    if _needs_own_train(module, args, kwargs):
        with inside_train(module):  # this adds the module to `modules_running_train`
            return next_train(*args, **kwargs)
    train_subtree(module, mode)
    return module


def _update_holds_before_train(module: nn.Module, mode: bool) -> None:
    """Begin or end the holds that are out of date, before a `train(mode)` acts on them.

    Holds go out of date when the user freezes a submodule separately, sets `requires_grad` by hand,
    or replaces a parameter.
    """
    if modules_running_train.get():
        return  # this is inside another `train`, which has brought the whole tree up to date
    if not _is_still_wholly_frozen(module):
        refreeze_flags_set_by_libraries(module)
        _recompute_which_modules_are_held(module, mode)


def _needs_own_train(module: nn.Module, args: tuple[Any, ...], kwargs: Any) -> bool:
    """Whether the module's own `train` has to get this call, in place of `train_subtree`.

    It does if the call has arguments besides `mode`, which only that method can understand. It also
    does if the user has overridden `train` and the module is not held. A held module stays in eval
    mode, so its own `train` has no change of mode to act on.
    """
    has_unknown_arguments = len(args) > 1 or list(kwargs) not in ([], ["mode"])
    if has_unknown_arguments:
        return True
    return not is_held(module) and overrides_train(type(module), vars(module))


def _train_traced(module: nn.Module, mode: bool) -> nn.Module:
    """Answer `train(mode)` on a held module, in terms that a compiler can trace.

    The module stays in eval mode. Its children get the call, since some of them may not be held.
    """
    module.training = False
    for child in module.children():
        child.train(mode)
    return module


def _is_still_wholly_frozen(root: nn.Module) -> bool:
    """Whether all of `root` is frozen and held in eval mode, so that its holds need no update.

    Trainers call `train()` in every step, and this test is much quicker than the update. A freeze
    with `eval=False` does not count, since it holds no module. Nor does an `as_frozen()` block,
    since the update also works out which modules stay held after the block.
    """
    stack = [root]
    seen: set[Any] = {root, None}  # None stands in `_modules` for a child that was left out
    while stack:
        module = stack.pop()
        hold = hold_of(module)
        if hold is None or not hold.is_lasting:
            return False
        # A module with one of these attributes must not be held, and may have got the attribute
        # after the freeze. transformers sets `neftune_noise_alpha` on an embedding, for example.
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
def _recompute_which_modules_are_held(module: nn.Module, mode: bool) -> None:
    """Work out which modules in the tree of `module` should be held, and begin or end their holds.

    A module whose hold ends is put in training mode if `mode` is True, and in eval mode if not.
    """
    tree = Tree(module)
    with LOCK:
        # Each parameter, with its module and the record of its freezes.
        recorded = ensure_records_outside_functional_call(tree)
        if recorded is None:
            # `functional_call` has put plain tensors in the parameters' places. Those tensors do
            # not show what is frozen, so the holds stay as they are.
            return
        update_before_train(tree, recorded, ensure_holds(tree), mode)


@extension_point
def refreeze_flags_set_by_libraries(module: nn.Module) -> None:
    """Switch `requires_grad` off again on frozen parameters where a library has switched it on.

    When peft activates an adapter, it switches `requires_grad` on and then calls `train()`. So
    peft's integration registers a function here.
    """


@extension_point
def on_eval_call() -> None:
    """Runs at each `eval()` that we intercept.

    Lightning calls `eval()` before a validation. Afterwards it restores the modes by assigning
    `training`, which bypasses the holds. So Lightning's integration registers a function here,
    which notices the validation and overrides how the modes will be restored.
    """


def ensure_holds(tree: Tree) -> Holds:
    """Map each module to its hold, and make a hold for any that lacks one. Call under the lock.

    A hold that is in use is an attribute of its module. An unused hold is kept in `idle_holds`
    instead, so that the module carries no attribute of ours.
    """
    return {
        module: idle_holds.get(id(module)) or _own_or_new_hold(module) for module in tree.modules
    }


def _own_or_new_hold(module: nn.Module) -> Hold:
    """The hold that the module has as an attribute, if it belongs to this module, or a new one."""
    hold = hold_of(module)
    if hold is not None and hold.module_ref() is module:
        return hold
    # The module has no hold, or it is a shallow copy that still has the hold of the module it was
    # copied from. In the second case, the new hold starts in the state of that hold.
    return Guard.attach_to(module, original=hold)


def _pass_hold_on(parent: nn.Module, name: str, new: nn.Module) -> None:
    """Hold `new` in eval mode if it replaces a held BatchNorm and takes over that one's tensors.

    `convert_sync_batchnorm` makes such replacements. This hook runs whenever `new` is about to
    become the child `name` of `parent`.
    """
    if name not in own_modules(parent):
        return
    old = own_modules(parent)[name]
    if old is None or not _takes_over_held_batch_norm(old, new):
        return
    with LOCK:
        # Note the parameters' freezes on `new`, so that a later deep copy of it is still frozen.
        ensure_records_outside_functional_call(Tree(new))
        share_freeze_ownership(old, new)  # a `freeze(old)` now also counts as a `freeze(new)`
        old_hold = getattr(old, HOLD)
        hold = Guard.attach_to(new, original=old_hold)
        new.training = False
        # Some holds keep their module alive, so that `make_model().train()` works. `attach_to`
        # cannot copy that reference, since it points to `old`.
        keeps_module_alive = old_hold.keepalive_ref is not None
        hold.keepalive_ref = new if keeps_module_alive else None
        hold.intercept_train(new)


def _takes_over_held_batch_norm(old: nn.Module, new: nn.Module) -> bool:
    """Whether `old` is a held BatchNorm, and `new` has some of its tensors but no hold yet."""
    if not is_held(old) or "running_mean" not in own_buffers(old):
        return False
    return hold_of(new) is None and not _tensors_of(old).isdisjoint(_tensors_of(new))


def _tensors_of(module: nn.Module) -> set[object]:
    return {*module.parameters(recurse=False), *module.buffers(recurse=False)}
