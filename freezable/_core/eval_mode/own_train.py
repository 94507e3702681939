"""Modules that override `train()`.

Such a method may do real work, such as dropping a cache, so it has to be called for each real
change of the module's mode. That takes care, for three reasons:

- It is the user's code, so it must not run under the lock. There we only note the mode as pending,
  and the call comes at the end of the transaction.
- It usually calls `super().train(mode)`, which would change the children too. They may need other
  modes, so they ignore that one call.
- It may call `freeze()` itself, which must not lead to another call of it.

A module is *held* while it is kept in eval mode, whatever `train()` asks for, and its `Hold` has
that state. A mode is *pending* while the module's own `train` is yet to be called with it.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from torch import nn

from ..._torch.overrides import Override, without_overrides
from ..._torch.private.compiler import constant_when_compiled
from ..._torch.tree import own_modules, without_none
from ..transaction import LOCK
from .hold import Hold, detach_hold_if_unused, is_held

#: Marks the `train` that we give to a `FreezableModule` class. Its value is the `train` that the
#: class itself defined, or None.
REPLACED_TRAIN = "_freezable_gated"
#: The modules whose own `train` this thread is inside of.
modules_running_train: ContextVar[frozenset[nn.Module]] = ContextVar(
    "in_train", default=frozenset()
)
_TORCH_TRAIN = nn.Module.train


def is_freezable_class(cls: type[nn.Module]) -> bool:
    """Whether the class sends `train()` to us, so that its instances need no override."""
    return cls.train is not _TORCH_TRAIN and hasattr(cls.train, REPLACED_TRAIN)


@constant_when_compiled
def defines_train(cls: type[nn.Module]) -> bool:
    """Whether a class has a `train` that is neither torch's nor ours."""
    return any(_own_train_of(base) is not None for base in cls.__mro__ if base is not nn.Module)


def _own_train_of(cls: type) -> object:
    """The `train` that was written in this very class, even if ours has replaced it, or None."""
    method = vars(cls).get("train")
    if hasattr(method, REPLACED_TRAIN):
        return getattr(method, REPLACED_TRAIN)
    return method


def overrides_train(cls: type[nn.Module], attributes: dict[str, Any]) -> bool:
    """Whether changing a module's mode takes more than writing `training` into its `__dict__`.

    `cls` is the module's class, and `attributes` is its `__dict__`.
    """
    if "train" in attributes and without_overrides(attributes["train"]) is not None:
        return True  # the user has assigned a method to this instance
    if "training" not in attributes:
        return True  # a scripted module keeps its mode elsewhere
    # A `train` that is not torch's may be merely ours, which `defines_train` does not count.
    return cls.train is not _TORCH_TRAIN and defines_train(cls)


def original_train(module: nn.Module) -> Callable[..., Any]:
    """What `module.train` would be without our overrides."""
    method: Callable[..., Any] | None = without_overrides(module.__dict__.get("train"))
    if method is not None:
        return method
    return functools.partial(type(module).train, module)


def set_training_attribute(module: nn.Module, mode: bool) -> None:
    """Set `module.training` without calling the module's `train`."""
    if "training" in module.__dict__:
        module.__dict__["training"] = mode  # ten times as fast as `nn.Module.__setattr__`
    else:  # a scripted module keeps its mode elsewhere
        module.training = mode


def schedule_own_train(module: nn.Module, hold: Hold, *, from_mode: bool, to_mode: bool) -> None:
    """Note that the module's own `train` is to be called later, to take it to `to_mode`.

    No call is needed if `from_mode` equals `to_mode`. Nor is one needed if the opposite change is
    still pending, as when a module is frozen and unfrozen before its `train(False)` has run. In
    both cases `training` is set at once, and nothing stays pending.
    """
    cancels_pending_change = hold.pending_mode is not None and hold.pending_mode != to_mode
    if from_mode == to_mode or cancels_pending_change:
        set_training_attribute(module, to_mode)
        hold.pending_mode = None
    else:
        hold.pending_mode = to_mode


def call_pending_train(module: nn.Module, hold: Hold) -> None:
    """Call a module's own `train` until no mode is pending.

    Only one thread at a time does that for a module. If another thread is doing it, we return at
    once, and the loop of that thread takes the pending mode in its next turn.
    """
    # When this thread gets its turn, `_take_pending_mode` puts this token in `hold.running_call`
    # and sets `hold.running_mode`. Other threads stay out until `running_mode` is None again.
    this_call = object()
    try:
        mode = _take_pending_mode(module, hold, this_call)
        while mode is not None:
            call_own_train(module, hold, mode)
            mode = _take_pending_mode(module, hold, this_call)
    finally:
        with LOCK:
            if hold.running_call is this_call:  # let other threads in, also after an exception
                hold.running_mode = None
            detach_hold_if_unused(module, hold)  # it may have been attached only for a pending mode


def _take_pending_mode(module: nn.Module, hold: Hold, this_call: object) -> bool | None:
    """The mode with which `this_call` should call the module's `train` next, or None to stop.

    A mode that is returned is no longer pending, and is marked as running.
    """
    with LOCK:
        mode = hold.pending_mode
        if mode is not None and module in modules_running_train.get():
            # The module's `train` has itself called `freeze`. We must not call it a second time.
            hold.pending_mode = None
            set_training_attribute(module, mode)
            return None
        is_other_thread_calling = (
            hold.running_mode is not None and hold.running_call is not this_call
        )
        if is_other_thread_calling:
            return None
        if mode is None:  # all is done, so another thread may call `train` from now on
            hold.running_mode = None
            return None
        hold.running_call = this_call
        hold.running_mode = mode
        hold.pending_mode = None
        return mode


@contextmanager
def inside_train(module: nn.Module) -> Iterator[None]:
    """Keep the module in `modules_running_train` while the block calls the module's own `train`.

    That method may leave `training` on. If the module is held, we switch `training` off afterwards.
    """
    outer = modules_running_train.get()
    try:
        modules_running_train.set(outer | {module})
        yield
    finally:
        modules_running_train.set(outer)
        with LOCK:
            if is_held(module):
                module.training = False


def call_own_train(module: nn.Module, hold: Hold, mode: bool) -> None:
    """Change a mode through the module's own `train`, without passing it on to the children.

    Some such methods never set `training`, so we set it for them. `inside_train` switches it off
    for a held module, and `_after_own_train` switches it back on once the hold has ended.
    """
    wants_eval = not mode
    mutes = _make_mutes(module, mode)
    running_before = modules_running_train.get()
    try:
        with LOCK:
            for child, mute in mutes.items():
                mute.install(child)
        # Assume that the method will leave `training` on, and correct that after the call. If the
        # method raises, `_after_own_train` then still knows to switch `training` back on later.
        if wants_eval:
            hold.we_switched_training_off = True
        with inside_train(module):
            original_train(module)(mode)
            if wants_eval and not module.training:  # the method has switched it off by itself
                hold.we_switched_training_off = False
        _after_own_train(module, hold, mode, mutes)
    except BaseException:
        # A Ctrl-C may interrupt the clean-up above, or that of `inside_train`. So do both again.
        modules_running_train.set(running_before)
        _after_own_train(module, hold, mode, mutes)
        raise


def _make_mutes(parent: nn.Module, mode: bool) -> dict[nn.Module, Override]:
    """For each child, an override by which it ignores its parent's call of `train(mode)`."""

    def ignore_parent(child: nn.Module, train: Any, *args: Any, **kwargs: Any) -> Any:
        # Let two kinds of call through: a call from another thread, and a deliberate call with the
        # other mode, as when the parent's `train(True)` calls `self.norm.eval()`.
        if mode_argument(args, kwargs) is mode and parent in modules_running_train.get():
            return child
        return train(*args, **kwargs)

    children = without_none(own_modules(parent)).values()
    return {child: Override(child, "train", ignore_parent) for child in children}


def _after_own_train(
    module: nn.Module, hold: Hold, mode: bool, mutes: dict[nn.Module, Override]
) -> None:
    """Unmute the children after a call of the module's own `train(mode)`.

    If the call was `train(True)` and the hold has ended, this also switches `training` back on,
    provided that it was we who switched it off.
    """
    with LOCK:
        if hold.we_switched_training_off and mode and not is_held(module):
            module.training = True
            hold.we_switched_training_off = False
        for child, mute in mutes.items():
            mute.remove(child)


def mode_argument(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The mode that a call of `train` with these arguments asks for."""
    return args[0] if args else kwargs.get("mode", True)
