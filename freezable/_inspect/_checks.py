"""The checks that `verify` makes. To add one, subclass `Check` and list it in `_verify.CHECKS`."""

import functools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import ClassVar

import torch
from torch import nn
from torch.optim import Optimizer

from .._errors import listing
from .._hooks._global import add_global_hook
from .._hooks._gradients import add_gradient_hook
from .._hooks._handle import Handle
from .._model._optimizers import trained_by
from .._model._paths import join
from .._model._tensors import memory_groups
from .._model._tree import own_parameters, present, saved_buffers
from .._modes import statistics_of
from .._state._hold import is_held
from .._state._record import record_of
from .._torch._autograd import in_backward
from .._torch._fsdp2 import is_sharded
from ._code import derives
from ._snapshot import Snapshot

_LIKE_THE_FLAG = re.compile(r"requi?re[sd]?_?grad(ient)?s?_?", re.IGNORECASE)


class Check:
    """One thing that can go wrong in a step. An instance is made before the step."""

    #: What is wrong and what to do about it, with `{}` where the paths go.
    message: ClassVar[str]
    #: Whether a finding is only a warning.
    warns: ClassVar[bool] = False

    def __init__(self, before: Snapshot, optimizers: Sequence[Optimizer]) -> None:
        self.before, self.optimizers = before, optimizers

    def watch(self, handle: Handle) -> None:
        """Add hooks for the length of the step, if the two snapshots do not show enough."""

    def find(self, after: Snapshot) -> Iterable[str]:
        """The paths of what is wrong."""
        raise NotImplementedError

    def find_after_error(self) -> Iterable[str]:
        """The paths of what may have made the step raise. These can only be warned of."""
        return ()

    def describe(self, paths: list[str]) -> str:
        return self.message.format(listing(paths, 8 if self.warns else 20))


class StateCheck(Check):
    """Something that is wrong whatever the step does, so it is looked for before and after it."""

    def __init__(self, before: Snapshot, optimizers: Sequence[Optimizer]) -> None:
        super().__init__(before, optimizers)
        self.found_before = list(self.find_in(before))

    def find(self, after: Snapshot) -> Iterable[str]:
        return [*self.found_before, *self.find_in(after)]

    def find_in(self, snapshot: Snapshot) -> Iterable[str]:
        raise NotImplementedError


class Moved(Check):
    message = (
        "Frozen parameters moved: {}. A stale .grad lets an optimizer step them: call zero_grad() "
        "first, or freeze with freeze(), which drops it. Otherwise look for an in-place write, "
        "such as Embedding(max_norm=...) or LBFGS."
    )

    def find(self, after: Snapshot) -> Iterable[str]:
        return _moved(self.before, after, by_sharing=False)


class MovedBySharing(Check):
    message = (
        "Frozen parameters moved, because they share memory with trainable ones: {}. Freeze all "
        "that share it, or give these memory of their own with p.data = p.data.clone()."
    )

    def find(self, after: Snapshot) -> Iterable[str]:
        return _moved(self.before, after, by_sharing=True)


class EntriesMoved(Check):
    message = (
        "Frozen entries moved: {}. Only an optimizer's step() keeps them still. Look for a "
        "hand-written update, a copy from master weights, or Embedding(max_norm=...)."
    )

    def find(self, after: Snapshot) -> Iterable[str]:
        changed = _changed(self.before.entries, after.entries)
        return [name for name in changed if self.before.regions[name] == after.regions[name]]


class BuffersMoved(Check):
    message = (
        "Buffers of frozen modules moved: {}. requires_grad does not stop statistics: use "
        "freeze(), which holds eval mode. If they should move, pass eval=False or name them in "
        "ignore=."
    )

    def find(self, after: Snapshot) -> Iterable[str]:
        changed = _changed(self.before.buffers, after.buffers)
        return [name for name in changed if not self._is_derived(name, after)]

    def _is_derived(self, name: str, after: Snapshot) -> bool:
        """Whether a forward pass computes this buffer anew in eval mode, and it is no statistic.

        I-BERT does that in every call. Other models replace a table of positions, which is not in
        their `state_dict`, when an input is longer than the table.
        """
        path, _, own_name = name.rpartition(".")
        owner = self.before.paths.objects[self.before.paths.by_name[path]]
        is_new = after.buffer_objects[name] is not self.before.buffer_objects[name]
        is_table = is_new and own_name not in saved_buffers(owner)
        return not owner.training and (is_table or derives(type(owner), own_name))


class InNoOptimizer(Check):
    message = (
        "Trainable parameters are in none of the optimizers: {}. Build the optimizer from "
        "param_groups(model), which includes frozen parameters, or freeze these."
    )

    def find(self, after: Snapshot) -> Iterable[str]:
        trained = trained_by(*self.optimizers)
        return [n for n, p in after.trainable.items() if self.optimizers and p not in trained]


class NoGradient(Check):
    message = (
        "Trainable parameters got no gradient: {}. Check that the loss uses them, with no "
        "detach(), no_grad(), reentrant checkpoint or freeze on the way. If they are unused, "
        "freeze them or name them in ignore=."
    )

    def watch(self, handle: Handle) -> None:
        self._waiting = dict(self.before.trainable)
        for name, param in self._waiting.items():
            if not nn.parameter.is_lazy(param):
                add_gradient_hook(param, handle, functools.partial(self._got_gradient, name))
        # Gradients that come another way (FSDP2, `flat.grad = ...`) may be gone by the end.
        add_global_hook("after step", handle, self._look_at_gradients)

    def _got_gradient(self, name: str, param: torch.Tensor) -> None:
        # With the flag off torch drops the gradient. `DroppedByBlock` reports that for blocks.
        if param.requires_grad or ((record := record_of(param)) and record.blocks):
            self._waiting.pop(name, None)

    def _look_at_gradients(self, *_: object) -> None:
        if torch.compiler.is_compiling():
            return
        for name, param in list(self._waiting.items()):
            grad = param.grad
            # Zeros are what `zero_grad(set_to_none=False)` leaves of an earlier step.
            if grad is not None and (is_sharded(grad) or grad.is_sparse or grad.any()):
                del self._waiting[name]

    def find(self, after: Snapshot) -> Iterable[str]:
        self._look_at_gradients()
        return [name for name in self._waiting if name in after.trainable]


class FlagOverruled(StateCheck):
    message = (
        "Parameters under a freeze have requires_grad switched on: {}. Use unfreeze() to train "
        "them, or remove the code that switches them on."
    )

    def find_in(self, snapshot: Snapshot) -> Iterator[str]:
        for _, param, record in snapshot.recorded:
            if param.requires_grad and (record.freezes or record.blocks):
                yield snapshot.paths.name_of(param)


class ModeOverruled(StateCheck):
    message = (
        "Frozen modules were put in training mode: {}. Remove the code that assigns .training, or "
        "leave them out of the freeze with exclude=."
    )

    def find_in(self, snapshot: Snapshot) -> Iterable[str]:
        return [
            snapshot.paths.name_of(m) for m in snapshot.tree.modules if is_held(m) and m.training
        ]


class FreezesNothing(StateCheck):
    message = "These attributes freeze nothing: {}. Delete them, and call freeze()."

    def find_in(self, snapshot: Snapshot) -> Iterator[str]:
        modules = [module for module in snapshot.tree.modules if module in snapshot.may_train]
        for entry in [*snapshot.trainable.values(), *modules]:
            for name, value in vars(entry).items():
                if value is False and _LIKE_THE_FLAG.fullmatch(name):
                    yield join(snapshot.paths.name_of(entry), name)


class Recomputed(Check):
    message = (
        "Activation checkpointing ran {} again with other flags or modes than in the forward pass, "
        "so the gradients may be wrong. Call backward() inside the as_frozen() block, or put the "
        "block inside the checkpointed function."
    )

    def watch(self, handle: Handle) -> None:
        self._forwards: set[object] = set()
        self._found: list[str] = []
        # This hook is global, because one on a module would close that module's fast paths.
        add_global_hook("forward", handle, self._on_forward)

    def _on_forward(self, module: nn.Module, _: object) -> None:
        if torch.compiler.is_compiling() or module not in self.before.tree.parents:
            return
        records = map(record_of, present(own_parameters(module)).values())
        state = (module, module.training, *(bool(r and r.blocks) for r in records))
        if not in_backward():
            self._forwards.update((module, state))
        elif module in self._forwards and state not in self._forwards:
            self._found.append(self.before.paths.name_of(module))

    def find(self, after: Snapshot) -> Iterable[str]:
        return self._found


class LeftInEval(StateCheck):
    warns = True
    message = (
        "{} have dropout or statistics and lie in a part that trains, but are in eval mode, as "
        "from_pretrained() leaves them. Call model.train(). If you mean it, hold them with "
        "freeze_stats() or freeze(nn.Dropout), or name them in ignore=."
    )

    def find(self, after: Snapshot) -> Iterable[str]:
        before = set(self.found_before)
        return [name for name in self.find_in(after) if name in before]

    def find_in(self, snapshot: Snapshot) -> Iterable[str]:
        tree = snapshot.tree
        with_params = tree.above(owner for owner, _, _ in snapshot.recorded)
        trains = set(snapshot.may_train)
        for module in tree.modules:
            if module not in with_params and tree.parent(module) in trains:
                trains.add(module)
        idle = (m for m in tree.modules if m in trains and not m.training and not is_held(m))
        return [snapshot.paths.name_of(m) for m in idle if statistics_of(m) or _has_dropout(m)]


def _has_dropout(module: nn.Module) -> bool:
    rates = [getattr(module, "p", None)] if "Dropout" in type(module).__name__ else []
    rates += [rate for name, rate in vars(module).items() if name.endswith("dropout")]
    return any(isinstance(rate, float) and rate > 0 for rate in rates)


def _moved(before: Snapshot, after: Snapshot, by_sharing: bool) -> list[str]:
    """The frozen parameters that moved, and do or do not share memory with a trainable one."""
    moved = _changed(before.frozen, after.frozen)
    groups = memory_groups(after.params.values()) if moved else []
    shared = {param for group in groups if any(p.requires_grad for p in group) for param in group}
    return [name for name in moved if (after.params[name] in shared) is by_sharing]


def _changed(before: Mapping[str, object], after: Mapping[str, object]) -> list[str]:
    return [name for name, value in before.items() if after.get(name, value) != value]
