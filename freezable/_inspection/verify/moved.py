"""The checks for frozen values that change during a step.

`requires_grad=False` only stops new gradients. It does not stop an optimizer that finds an old one,
a write in place, or BatchNorm's statistics. Each cause has its own remedy, and so its own check.

A value has *moved* if its checksum differs between the snapshots from before and after the step. A
gradient is *stale* if a frozen parameter still has it as the step begins.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import ClassVar

import torch
from torch import nn
from torch.optim import Optimizer

from ..._torch.hooks import Handle, add_global_hook
from ..._torch.tree import saved_buffers
from ..._training.optim.groups import trained_by
from .check import Check
from .derived import derives
from .snapshot import Snapshot


class Moved(Check):
    """Frozen parameters that changed, and had a gradient left from before the freeze."""

    message = (
        "Frozen parameters moved: {}. A stale .grad lets an optimizer step them: call zero_grad() "
        "first, or freeze with freeze(), which drops it."
    )
    #: Whether this check is for the parameters with a stale gradient, or for all others.
    by_stale_gradient: ClassVar[bool] = True

    def watch(self, handle: Handle) -> None:
        frozen = (self.before.params[name] for name in self.before.frozen)
        self._stale = {param for param in frozen if param.grad is not None}
        # Those that no optimizer has stepped yet. Each is looked at again before its first step.
        self._unstepped = set(self._stale)
        if self._stale:
            add_global_hook("before step", handle, self._before_step)

    def _before_step(self, optimizer: Optimizer, *_: object) -> None:
        """A gradient that `zero_grad` has dropped before its first step is not to blame."""
        if torch.compiler.is_compiling():
            return
        for param in self._unstepped.intersection(trained_by(optimizer)):
            self._unstepped.remove(param)
            if param.grad is None:
                self._stale.remove(param)

    def find(self, after: Snapshot) -> Iterator[str]:
        for name in _changed(self.before.frozen, after.frozen):
            # A cast to another dtype changes the checksum too, but does not count as moving.
            was_cast = self.before.dtypes[name] != after.dtypes[name]
            is_stale = self.before.params[name] in self._stale
            if not was_cast and is_stale == self.by_stale_gradient:
                yield name


class MovedWithoutGradient(Moved):
    """Frozen parameters that changed, and had no stale gradient to explain it."""

    message = (
        "Frozen parameters moved: {}. They had no gradient. Some optimizers, such as LBFGS and "
        "the reference Muon, take that for zeros: give those only what trains. Otherwise look for "
        "memory that they share with a parameter that trains, or an in-place write, such as "
        "Embedding(max_norm=...)."
    )
    by_stale_gradient = False


class EntriesMoved(Check):
    """Frozen elements, such as some rows, that changed in a parameter that otherwise trains."""

    message = (
        "Frozen entries moved: {}. Only an optimizer's step() keeps them still. Look for a "
        "hand-written update, a copy from master weights, or Embedding(max_norm=...)."
    )

    def find(self, after: Snapshot) -> Iterable[str]:
        changed = _changed(self.before.entries, after.entries)
        # The checksums can be compared only if the same elements are still frozen.
        return [name for name in changed if self.before.regions[name] == after.regions[name]]


class BuffersMoved(Check):
    """Buffers, such as BatchNorm's statistics, that changed in a frozen module in training mode."""

    message = (
        "Buffers of frozen modules moved: {}. requires_grad does not stop statistics: use "
        "freeze(), which holds eval mode. If they should move, pass eval=False or name them in "
        "ignore=."
    )
    #: Whether this check is for the modules that were in training mode, or for all others.
    in_training_mode: ClassVar[bool] = True

    def watch(self, handle: Handle) -> None:
        """Note which modules are in training mode at any time in the step.

        A trainer may switch to that mode, and back before the second snapshot.
        """
        self._training = {module for module in self.before.tree.modules if module.training}
        if self.before.buffers:
            add_global_hook("forward", handle, self._on_forward)

    def _on_forward(self, module: nn.Module, _: object) -> None:
        if not torch.compiler.is_compiling() and module.training:
            self._training.add(module)

    def find(self, after: Snapshot) -> Iterator[str]:
        for name in _changed(self.before.buffers, after.buffers):
            owner = self.before.module_at(name.rpartition(".")[0])
            was_training = owner.training or owner in self._training
            if was_training == self.in_training_mode and not self._is_derived(name, after):
                yield name

    def _is_derived(self, name: str, after: Snapshot) -> bool:
        """Whether a forward pass computes this buffer anew in eval mode, and it is no statistic.

        I-BERT does that in every call. Other models replace a table of positions, which is not in
        their `state_dict`, when an input is longer than the table.
        """
        path, _, own_name = name.rpartition(".")
        owner = self.before.module_at(path)
        is_new = after.buffer_objects[name] is not self.before.buffer_objects[name]
        is_table = is_new and own_name not in saved_buffers(owner)
        return not owner.training and (is_table or derives(type(owner), own_name))


class BuffersMovedInEval(BuffersMoved):
    """Buffers that changed in a frozen module although it stayed in eval mode."""

    message = (
        "Buffers of frozen modules moved: {}. Their modules were in eval mode, so no freeze stops "
        "these writes. Switch off what makes them, such as a quantisation observer. If they "
        "should move, name them in ignore=."
    )
    in_training_mode = False


def _changed(before: Mapping[str, object], after: Mapping[str, object]) -> list[str]:
    """The names that both have, with different checksums."""
    return [name for name, value in before.items() if after.get(name, value) != value]
