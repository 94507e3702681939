"""What the cached modules have: tensors, plain attributes and hooks."""

import contextlib
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .._hooks import is_ours
from .._model._checksum import checksums
from .._model._tensors import wrapped_by
from .._model._tree import own_buffers, own_parameters
from .._questions import Question
from .._torch._fsdp import is_sharded
from .._torch._modules import BOOKKEEPING, global_forward_hooks, post_hooks, pre_hooks
from ._batches import hash_of, is_plain
from ._reasons import Obstacle

#: The attributes that say nothing about what a module computes.
IGNORED_ATTRIBUTES = {*BOOKKEEPING, "_buffers"}


@Question
def may_skip(hook: Any) -> bool:
    """Whether a forward hook has no effect but on the output, so that a hit need not run it."""
    home = getattr(getattr(hook, "func", hook), "__module__", None) or ""
    return home.startswith(("freezable.", "torch.nn.utils."))


def check_hooks(modules: Iterable[nn.Module]) -> None:
    """A hit would leave these hooks out, and a check would show them samples of its own."""
    hooks = [("all modules", hook) for hook in global_forward_hooks()]
    for module in modules:
        own = [*pre_hooks(module).items(), *post_hooks(module).items()]
        hooks += [(f"a {type(module).__name__}", hook) for key, hook in own if not is_ours(key)]
    for place, hook in hooks:
        if not may_skip(hook):
            raise Obstacle(
                f"a hit would skip the forward hook on {place}. Remove the hook, or register it on "
                "the module that was given to cache_outputs"
            )


class State:
    """The tensors and plain attributes of some modules. All else counts through what it does."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self.tensors: list[Tensor] = []
        self._words: list[object] = [torch.__version__, sys.byteorder]
        for module in modules:
            self._words.append(type(module).__qualname__)
            attributes = [
                item for item in vars(module).items() if item[0] not in IGNORED_ATTRIBUTES
            ]
            for name, value in [
                *attributes,
                *own_parameters(module).items(),
                *own_buffers(module).items(),
            ]:
                if words := self._describe(value):
                    self._words.append((name, words))

    def _describe(self, value: Any) -> list[object]:
        if is_plain(value):
            return [value]
        if isinstance(value, Tensor):
            self.tensors.append(value)
            return ["tensor"]
        if isinstance(value, set | frozenset):  # their order differs from process to process
            return sorted(filter(is_plain, value), key=repr)
        items = value.items() if isinstance(value, dict) else value
        return list(map(self._describe, items)) if isinstance(value, dict | list | tuple) else []

    def hash(self) -> bytes:
        """It reads every tensor, since a write through `.data` leaves no other trace."""
        if any(t.is_meta or is_sharded(t) or wrapped_by(t) for t in self.tensors):
            raise Obstacle("it is sharded or offloaded. Keep it whole, on a device")
        return hash_tensors(self.tensors, self._words)

    def equals(self, other: "State") -> bool:
        """Whether nothing was assigned in between, other than an equal value."""
        pairs = [pair for pair in zip(self.tensors, other.tensors) if pair[0] is not pair[1]]
        ours = hash_tensors([tensor for tensor, _ in pairs], self._words)
        return ours == hash_tensors([tensor for _, tensor in pairs], other._words)


def hash_tensors(tensors: Iterable[Tensor], *more: object) -> bytes:
    return hash_of(checksums((str(i), tensor) for i, tensor in enumerate(tensors)), *more)


@contextlib.contextmanager
def keeping_attributes(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Undo assignments. New attributes stay, since one may say that something was set up."""
    saved = [(own, dict(own.items())) for m in modules for own in (vars(m), own_buffers(m))]
    try:
        yield
    finally:
        for own, before in saved:
            if isinstance(own, dict):  # a scripted module's buffers are not
                own.update(before)
