"""Activation checkpointing that recomputes in the state of its forward pass.

A backward pass that comes after a block would recompute with other flags and modes. Hugging
Face's layers and torch's `checkpoint_wrapper` keep their checkpoint function in an attribute, so
for as long as a block is open, a `_Checkpoint` stands there.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from .._record import set_flag
from .._tree import Tree
from ._changed import flags_changed


class Checkpoints:
    """The checkpoint functions under one block."""

    def __init__(self, tree: Tree) -> None:
        self._places = [
            (module, name)
            for modules, name in (
                (tree.modules, "_gradient_checkpointing_func"),
                (tree.wrappers, "checkpoint_fn"),
            )
            for module in modules
            if name in module.__dict__
        ]

    def enter(self) -> None:
        for module, name in self._places:
            attributes = module.__dict__
            if not isinstance(attributes[name], _Checkpoint):
                stand_in = _stand_ins.setdefault(module, _Checkpoint(module))
                stand_in.original, attributes[name] = attributes[name], stand_in
            attributes[name].blocks.add(self)

    def leave(self) -> None:
        for module, name in self._places:
            if isinstance(stand_in := module.__dict__.get(name), _Checkpoint):
                stand_in.blocks.discard(self)
                if not stand_in.blocks:
                    module.__dict__[name] = stand_in.original


class _Checkpoint:
    original: Callable[..., Any]

    def __init__(self, module: nn.Module) -> None:
        self.module: Callable[[], Any] = weakref.ref(module)
        self.blocks: set[Checkpoints] = set()

    def __call__(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():  # a compiled graph has its state built in
            function = _in_its_first_state(function, Tree(self.module()))
        return self.original(function, *args, **kwargs)

    def __reduce__(self) -> tuple[object, ...]:
        return functools.partial, (self.original,)  # a copy is in no block


#: A module keeps its stand-in from block to block, or torch 2.6 would compile it anew for each.
_stand_ins: weakref.WeakKeyDictionary[nn.Module, _Checkpoint] = weakref.WeakKeyDictionary()


def _in_its_first_state(function: Callable[..., Any], tree: Tree) -> Callable[..., Any]:
    """`function`, with the flags and modes of its first call put back for each later one."""
    first: list[bool] = []
    params = tree.params

    def state() -> list[bool]:
        return [p.requires_grad for p in params] + [module.training for module in tree.modules]

    def put(state: list[bool]) -> None:
        for param, flag in zip(params, state):
            set_flag(param, flag)
        for module, mode in zip(tree.modules, state[len(params) :]):
            module.training = mode
        flags_changed(tree)

    def run(*args: Any, **kwargs: Any) -> Any:
        now = state()
        first[:] = first or now
        if now == first:
            return function(*args, **kwargs)
        nested = Checkpoints(tree)  # they will recompute later still
        try:
            put(first)
            nested.enter()
            return function(*args, **kwargs)
        finally:
            nested.leave()
            put(now)

    return run
