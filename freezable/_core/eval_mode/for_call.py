"""Changing a module's attributes for the length of one call, from any number of threads.

A pre-hook calls `replace_for_call`, and `restore_attributes` runs as the hook after the call.
"""

import threading
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..._torch.tensors import tensors_in
from ..transaction import LOCK

_REPLACED = "_freezable_replaced"


class _Replaced(NamedTuple):
    #: The name and the old value of each attribute.
    originals: list[tuple[str, Any]]
    #: The threads that have a call open.
    threads: list[int]


def any_input_needs_grad(args: tuple[Any, ...], kwargs: dict[str, Any] | None) -> bool:
    """Whether a backward pass may go through a call that has these arguments."""
    if not torch.is_grad_enabled():
        return False
    # The first argument usually decides, which saves the search through all of them.
    if args and isinstance(args[0], Tensor) and args[0].requires_grad:
        return True
    return any(tensor.requires_grad for tensor in tensors_in([args, kwargs]))


def replace_for_call(module: nn.Module, attributes: dict[str, Any]) -> None:
    """Set attributes, which `restore_attributes` undoes once no thread has a call open."""
    lock, thread = _lock_and_thread()
    with lock:
        old = getattr(module, _REPLACED, None) or _Replaced([], [])
        # If an open call has replaced an attribute already, its present value is not the original.
        saved = [name for name, _ in old.originals]
        originals = [(name, getattr(module, name)) for name in attributes if name not in saved]
        _assign(module, _REPLACED, _Replaced(old.originals + originals, [*old.threads, thread]))
        for name, value in attributes.items():
            _assign(module, name, value)


def has_replaced_attributes(module: nn.Module) -> bool:
    """Whether `replace_for_call` is in force, for any thread."""
    return getattr(module, _REPLACED, None) is not None


def restore_attributes(module: nn.Module, *_: object, for_all_threads: bool = False) -> None:
    """End every `replace_for_call` that this thread has open on the module.

    The attributes get their original values back once no other thread has a call open.

    This serves as a forward hook. A Ctrl-C skips such hooks, and leaves its thread's call open. To
    clean up after that, `for_all_threads=True` puts the originals back even if calls are open.
    """
    if not _may_have_replaced_attributes(module):
        return
    lock, thread = _lock_and_thread()
    with lock:
        replaced = getattr(module, _REPLACED, None)
        if replaced is None:
            return
        other_threads = [other for other in replaced.threads if other != thread]
        if other_threads and not for_all_threads:
            _assign(module, _REPLACED, _Replaced(replaced.originals, other_threads))
            return
        for name, value in replaced.originals[::-1]:
            _assign(module, name, value)
        _forget_originals(module)


def _may_have_replaced_attributes(module: nn.Module) -> bool:
    """A quick test that needs no lock, since usually nothing is replaced."""
    # Traced code does not see in `__dict__` what it has set with `setattr`, so it cannot tell.
    return module.__dict__.get(_REPLACED) is not None or torch.compiler.is_compiling()


def _forget_originals(module: nn.Module) -> None:
    if torch.compiler.is_compiling():
        setattr(module, _REPLACED, None)  # traced code cannot delete it
    else:
        del module.__dict__[_REPLACED]


def _assign(module: nn.Module, name: str, value: object) -> None:
    """Set an attribute, through `__dict__` where possible. `setattr` takes ten times as long.

    A compiler needs `setattr`, and so does an attribute that is kept outside `__dict__`.
    """
    is_our_own_attribute = name == _REPLACED  # it belongs in `__dict__`, but may not be there yet
    if not torch.compiler.is_compiling() and (is_our_own_attribute or name in module.__dict__):
        module.__dict__[name] = value
    else:
        setattr(module, name, value)


def _lock_and_thread() -> tuple[Any, int]:
    """The lock and this thread's id, or stand-ins that a compiler can trace."""
    if torch.compiler.is_compiling():
        return nullcontext(), 0
    return LOCK, threading.get_ident()
