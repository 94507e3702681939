"""Activation checkpointing that recomputes in the state of its forward pass.

A backward pass that comes after a `with as_frozen()` block would recompute with other flags and
modes. torch's `checkpoint_wrapper` and some libraries' layers keep their checkpoint function in an
attribute, so that attribute is overridden for as long as a block is open.
"""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn

from ..._torch.overrides import Override
from ..._torch.tree import Tree
from ..listeners import announce_model_to_listeners
from ..record import set_requires_grad

#: The attribute in which torch's `checkpoint_wrapper` keeps its checkpoint function.
WRAPPERS_CHECKPOINT = "checkpoint_fn"
#: The attributes in which other libraries' layers keep theirs. `_integrations` fills this list.
CHECKPOINT_ATTRIBUTES: list[str] = []


class ActivationCheckpoints:
    """The checkpoint functions under one block."""

    def __init__(self, tree: Tree) -> None:
        #: Each module that has such a function, with the name of the attribute.
        self._places: list[tuple[nn.Module, str]] = []
        for name in CHECKPOINT_ATTRIBUTES:
            self._places += [(module, name) for module in tree.modules if name in module.__dict__]
        for wrapper in tree.wrappers:  # `tree.modules` has only the modules inside the wrappers
            if WRAPPERS_CHECKPOINT in wrapper.__dict__:
                self._places.append((wrapper, WRAPPERS_CHECKPOINT))

    def enter(self) -> None:
        """Override each checkpoint function. Blocks over the same module share one override."""
        for module, name in self._places:
            if module not in _overrides:
                _overrides[module] = _CheckpointOverride(module, name)
            _overrides[module].blocks.add(self)
            _overrides[module].install(module)

    def leave(self) -> None:
        """Take off each override that no other open block needs."""
        for module, _ in self._places:
            override = _overrides.get(module)
            if override is not None:
                override.blocks.discard(self)
                if not override.blocks:
                    override.remove(module)


class _CheckpointOverride(Override):
    """Overrides one module's checkpoint function, for as long as any of `blocks` is open."""

    def __init__(self, module: nn.Module, name: str) -> None:
        super().__init__(module, name, _checkpoint_in_forward_state)
        self.blocks: set[ActivationCheckpoints] = set()


def _checkpoint_in_forward_state(
    module: nn.Module, checkpoint: Any, segment: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Runs in place of `checkpoint`, which is the module's own checkpoint function.

    `checkpoint` calls `segment` now, and the backward pass calls `segment` again. Wrap `segment` so
    that the second call runs with the same flags and modes as the first.
    """
    if not torch.compiler.is_compiling():  # a compiled graph has its state built in
        segment = _in_its_first_state(segment, Tree(module))
    return checkpoint(segment, *args, **kwargs)


#: A module gets the same override in each block, or torch 2.6 would compile it anew for each.
_overrides: weakref.WeakKeyDictionary[nn.Module, _CheckpointOverride] = weakref.WeakKeyDictionary()


def _in_its_first_state(function: Callable[..., Any], tree: Tree) -> Callable[..., Any]:
    """Wrap `function` so that every call runs in the state that `tree` had at the first call.

    The state is each parameter's `requires_grad` and each module's `training`. A later call changes
    the state only while it runs.
    """
    params = tree.params
    first_state: _State | None = None

    def current_state() -> _State:
        flags = [param.requires_grad for param in params]
        return _State(flags, [module.training for module in tree.modules])

    def assign(state: _State) -> None:
        for param, flag in zip(params, state.flags):
            set_requires_grad(param, flag)
        for module, mode in zip(tree.modules, state.modes):
            module.training = mode
        announce_model_to_listeners(tree)  # so that compiled code notices the new flags

    def run(*args: Any, **kwargs: Any) -> Any:
        nonlocal first_state
        state = current_state()
        if first_state is None:
            first_state = state
        if state == first_state:
            return function(*args, **kwargs)
        # `function` may make checkpoints of its own, which recompute after this call has returned.
        # They need the first state too, so override their checkpoint functions during this call.
        nested = ActivationCheckpoints(tree)
        try:
            assign(first_state)
            nested.enter()
            return function(*args, **kwargs)
        finally:
            nested.leave()
            assign(state)

    return run


class _State(NamedTuple):
    flags: list[bool]
    modes: list[bool]
