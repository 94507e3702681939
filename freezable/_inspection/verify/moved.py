"""The checks for frozen values that change during a step.

`requires_grad=False` only stops new gradients. It does not stop an optimizer that finds an old
gradient, a write in place, or BatchNorm's statistics. Each cause has its own remedy and check.

A value has *moved* if its checksum differs between the snapshots from before and after the step. A
gradient is *stale* if a frozen parameter still has it as the step begins.
"""

from collections.abc import Iterable, Iterator, Mapping

import torch
from torch import nn
from torch.optim import Optimizer

from ..._torch.hooks import Handle, add_global_hook
from ..._torch.tree import saved_buffers
from ..._training.optim.groups import model_params_in_groups_of
from .check import Check
from .derived import is_assigned_before_it_is_read
from .snapshot import Snapshot


class _FrozenParamsCheck(Check):
    """The base of the checks for frozen parameters that moved. It notes stale gradients."""

    def watch(self, handle: Handle) -> None:
        """Note the stale gradients, and watch whether they are still there when an optimizer steps.

        The hook that watches is for all optimizers, and stays until `handle` is removed.
        """
        frozen = (self.before.params[name] for name in self.before.frozen_param_checksums)
        #: The frozen parameters that have a stale gradient.
        self._stale = {param for param in frozen if param.grad is not None}
        #: Those of them whose optimizer has not called `step()` yet.
        self._stale_not_yet_stepped = set(self._stale)
        if self._stale:
            add_global_hook("before step", handle, self._forget_gradients_dropped_before_step)

    def _forget_gradients_dropped_before_step(self, optimizer: Optimizer, *_: object) -> None:
        """Stop counting a gradient as stale if it is gone before its parameter is first stepped.

        The user's step may begin with `zero_grad()`. The optimizer then never sees the old
        gradient, so that gradient is not to blame if the parameter moves.
        """
        if torch.compiler.is_compiling():
            return  # keep this bookkeeping out of the trace of a compiled `optimizer.step`
        for param in self._stale_not_yet_stepped.intersection(model_params_in_groups_of(optimizer)):
            self._stale_not_yet_stepped.remove(param)
            if param.grad is None:
                self._stale.remove(param)

    def _moved_params(self, after: Snapshot) -> list[str]:
        changed = _changed(self.before.frozen_param_checksums, after.frozen_param_checksums)
        # A cast to another dtype changes the checksum too, but does not count as moving.
        return [name for name in changed if self.before.dtypes[name] == after.dtypes[name]]

    def _had_stale_gradient(self, name: str) -> bool:
        return self.before.params[name] in self._stale


class MovedByStaleGradient(_FrozenParamsCheck):
    """Frozen parameters that changed, and had a gradient left from before the freeze."""

    message = (
        "Frozen parameters moved: {}. A stale .grad lets an optimizer step them: call zero_grad() "
        "first, or freeze with freeze(), which drops it."
    )

    def faulty_paths(self, after: Snapshot) -> Iterable[str]:
        return [name for name in self._moved_params(after) if self._had_stale_gradient(name)]


class MovedWithoutGradient(_FrozenParamsCheck):
    """Frozen parameters that changed, and had no stale gradient to explain it."""

    message = (
        "Frozen parameters moved: {}. They had no gradient. Some optimizers, such as LBFGS and "
        "the reference Muon, take that for zeros: give those only what trains. Otherwise look for "
        "memory that they share with a parameter that trains, or an in-place write, such as "
        "Embedding(max_norm=...)."
    )

    def faulty_paths(self, after: Snapshot) -> Iterable[str]:
        return [name for name in self._moved_params(after) if not self._had_stale_gradient(name)]


class EntriesMoved(Check):
    """Frozen elements, such as some rows, that changed in a parameter that otherwise trains."""

    message = (
        "Frozen entries moved: {}. Only an optimizer's step() keeps them still. Look for a "
        "hand-written update, a copy from master weights, or Embedding(max_norm=...)."
    )

    def faulty_paths(self, after: Snapshot) -> Iterable[str]:
        before = self.before
        changed = _changed(before.frozen_entry_checksums, after.frozen_entry_checksums)
        # The checksums can be compared only if the same elements are still frozen.
        return [
            name for name in changed if before.frozen_regions[name] == after.frozen_regions[name]
        ]


class _FrozenBuffersCheck(Check):
    """The base of the checks for buffers that moved. It notes the modes of their modules."""

    def watch(self, handle: Handle) -> None:
        """Note which modules are in training mode at any time in the step.

        The snapshots do not show this, since a trainer may switch to training mode and back again.
        """
        self._seen_in_training = {module for module in self.before.tree.modules if module.training}
        if self.before.frozen_buffers:
            add_global_hook("forward", handle, self._on_forward)

    def _on_forward(self, module: nn.Module, _: object) -> None:
        if not torch.compiler.is_compiling() and module.training:
            self._seen_in_training.add(module)

    def _moved_buffers(self, after: Snapshot) -> Iterator[str]:
        """The buffers that changed, apart from those that a forward pass merely computes anew."""
        for name in _changed(self.before.frozen_buffer_checksums, after.frozen_buffer_checksums):
            if not self._is_computed_anew(name, after):
                yield name

    def _owner_was_training(self, name: str) -> bool:
        """Whether this buffer's module was in training mode at any time in the step."""
        owner_path, _, _ = name.rpartition(".")
        owner = self.before.module_at(owner_path)
        return owner.training or owner in self._seen_in_training

    def _is_computed_anew(self, name: str, after: Snapshot) -> bool:
        """Whether this buffer changed only because a forward pass computes it from scratch.

        Such a change is no fault. A change to a running statistic is a fault, but can look the
        same, as when a module replaces an unsaved running mean. Modules update their statistics in
        training mode, so we excuse no buffer of a module that was in that mode during the step.
        """
        if self._owner_was_training(name):
            return False
        owner_path, _, attribute = name.rpartition(".")
        owner = self.before.module_at(owner_path)
        # Some models replace a table of positions when an input is longer than the table. Unlike a
        # statistic, such a table is not in their `state_dict`.
        was_replaced = after.frozen_buffers[name] is not self.before.frozen_buffers[name]
        if was_replaced and attribute not in saved_buffers(owner):
            return True
        # Some models, such as I-BERT, overwrite a saved buffer in every call. Only the source of
        # the module's class shows that the old value is never read.
        return is_assigned_before_it_is_read(type(owner), attribute)


class BuffersMovedInTraining(_FrozenBuffersCheck):
    """Buffers, such as BatchNorm's statistics, that changed in a frozen module in training mode."""

    message = (
        "Buffers of frozen modules moved: {}. requires_grad does not stop statistics: use "
        "freeze(), which holds eval mode. If they should move, pass eval=False or name them in "
        "ignore=."
    )

    def faulty_paths(self, after: Snapshot) -> Iterable[str]:
        return [name for name in self._moved_buffers(after) if self._owner_was_training(name)]


class BuffersMovedInEval(_FrozenBuffersCheck):
    """Buffers that changed in a frozen module although it stayed in eval mode."""

    message = (
        "Buffers of frozen modules moved: {}. Their modules were in eval mode, so no freeze stops "
        "these writes. Switch off what makes them, such as a quantisation observer. If they "
        "should move, name them in ignore=."
    )

    def faulty_paths(self, after: Snapshot) -> Iterable[str]:
        return [name for name in self._moved_buffers(after) if not self._owner_was_training(name)]


def _changed(before: Mapping[str, object], after: Mapping[str, object]) -> list[str]:
    """The names that are in both mappings, and have different checksums in the two."""
    return [name for name in before if name in after and after[name] != before[name]]
