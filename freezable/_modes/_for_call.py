"""Changing a module for the length of one call, from any number of threads."""

import threading
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, nn

from .._model._tensors import tensors_in
from .._model._tree import own_buffers, own_parameters, saved_buffers
from .._state._transaction import LOCK

_REPLACED = "_freezable_replaced"
#: A parameter or a buffer, by its owner and its name there.
TensorName: TypeAlias = tuple[nn.Module, str]


class _Replaced(NamedTuple):
    attributes: list[tuple[str, Any]]
    #: The owner, the name, the original and its copy.
    tensors: list[tuple[nn.Module, str, Tensor, Tensor]]
    #: For each open call, its thread and its `key`.
    calls: list[tuple[int, str]]


def gradients_pass(args: tuple[Any, ...], kwargs: dict[str, Any] | None) -> bool:
    """Whether a backward pass may go through a call that has these arguments."""
    if not torch.is_grad_enabled():
        return False
    if args and isinstance(args[0], Tensor) and args[0].requires_grad:
        return True
    return any(tensor.requires_grad for tensor in tensors_in([args, kwargs]))


def replace_for_call(
    module: nn.Module, attributes: dict[str, Any], copied: Sequence[TensorName] = (), key: str = ""
) -> None:
    """Set attributes, and put copies in the place of tensors, until `put_back` with this key.

    The originals return when no thread has a call open.
    """
    lock, thread = _lock_and_thread()
    with lock:
        old = getattr(module, _REPLACED, None) or _Replaced([], [], [])
        known = [name for name, _ in old.attributes]
        originals = [(name, getattr(module, name)) for name in attributes if name not in known]
        tensors = old.tensors or [_with_copy(owner, name) for owner, name in copied]
        new = _Replaced(old.attributes + originals, tensors, [*old.calls, (thread, key)])
        _assign(module, _REPLACED, new)
        for name, value in attributes.items():
            _assign(module, name, value)
        for owner, name, _, copy in [] if old.tensors else tensors:
            _dict_of(owner, name)[name] = copy


def is_in_call(module: nn.Module, key: str | None = None) -> bool:
    """Whether `replace_for_call` is in force: at all, or for this thread with this key."""
    replaced = getattr(module, _REPLACED, None)
    return replaced is not None and (key is None or (_lock_and_thread()[1], key) in replaced.calls)


def put_back(module: nn.Module, *_: object, key: str = "", for_all: bool = False) -> None:
    """End `replace_for_call`. This serves as a forward hook, which a Ctrl-C would skip."""
    if module.__dict__.get(_REPLACED) is None and not torch.compiler.is_compiling():
        return
    lock, thread = _lock_and_thread()
    with lock:
        replaced = getattr(module, _REPLACED, None)
        if replaced is None:
            return
        others = [] if for_all else [call for call in replaced.calls if call != (thread, key)]
        if others:
            return _assign(module, _REPLACED, _Replaced(replaced[0], replaced[1], others))
        for name, value in replaced.attributes[::-1]:
            _assign(module, name, value)
        for owner, name, original, copy in replaced.tensors:
            # A buffer that is not saved may be a table, which the call has built anew for good.
            if _dict_of(owner, name).get(name) is copy or name in saved_buffers(owner):
                _dict_of(owner, name)[name] = original
        _assign(module, _REPLACED, None)
        if not torch.compiler.is_compiling():
            del module.__dict__[_REPLACED]


def _with_copy(owner: nn.Module, name: str) -> tuple[nn.Module, str, Tensor, Tensor]:
    original = _dict_of(owner, name)[name]
    return owner, name, original, original.detach().clone()


def _dict_of(owner: nn.Module, name: str) -> dict[str, Any]:
    return own_parameters(owner) if name in own_parameters(owner) else own_buffers(owner)


def _assign(module: nn.Module, name: str, value: object) -> None:
    """A compiler needs `setattr`, which takes ten times as long."""
    if torch.compiler.is_compiling() or (name not in module.__dict__ and name != _REPLACED):
        setattr(module, name, value)
    else:
        module.__dict__[name] = value


def _lock_and_thread() -> tuple[Any, int]:
    return (nullcontext(), 0) if torch.compiler.is_compiling() else (LOCK, threading.get_ident())
