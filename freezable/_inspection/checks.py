"""The checks that `verify` makes. To add one, subclass `Check` and list it in `CHECKS`."""

import functools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList
from torch.optim import Optimizer

from .._core.eval_mode.hold import is_held
from .._core.grad_map import require_records
from .._core.record import Record, record_of
from .._core.transaction import LOCK
from .._errors import listing
from .._memory.cache.cache import CACHES
from .._memory.hashes.checksum import checksums
from .._memory.precision.rounding import rounds_to_nearest
from .._torch.hooks import Handle, add_global_hook, add_gradient_hook
from .._torch.paths import Paths, join
from .._torch.private.autograd import in_backward
from .._torch.private.fsdp import is_sharded
from .._torch.tensors import HALF
from .._torch.tree import Tree, own_buffers, own_parameters, present, saved_buffers, statistics_of
from .._training.entries.cells import cells_of
from .._training.optim.groups import trained_by
from .derived import derives


class Snapshot:
    def __init__(self, module: nn.Module) -> None:
        self.tree = tree = Tree(module)
        with LOCK:
            self.recorded = require_records(tree)
        self.paths = Paths.of_tree(tree, buffers=True)
        self.params = {self.paths.name_of(param): param for param in tree.params}
        self.trainable = {name: p for name, p in self.params.items() if p.requires_grad}
        #: The modules with a trainable parameter under them.
        self.may_train = tree.above(owner for owner, p, _ in self.recorded if p.requires_grad)
        self.frozen = checksums(
            (name, param)
            for name, param in self.params.items()
            if not param.requires_grad and not nn.parameter.is_lazy(param)
        )
        self.dtypes = {name: param.dtype for name, param in self.params.items()}
        #: The frozen entries of the trainable parameters, and their checksums.
        cells = {name: split for name, p in self.trainable.items() if (split := cells_of(p))}
        self.regions = {name: split.frozen for name, split in cells.items()}
        self.entries = checksums(
            (name, split.frozen_values(self.params[name])) for name, split in cells.items()
        )
        self.buffer_objects = {
            join(self.paths.name_of(part), name): buffer
            for part in self._still_modules()
            for name, buffer in present(own_buffers(part)).items()
            if not nn.parameter.is_lazy(buffer)
        }
        self.buffers = checksums(self.buffer_objects.items())

    def _still_modules(self) -> Iterator[nn.Module]:
        """The modules whose buffers should not move."""
        tree = self.tree
        with_params = tree.above(owner for owner, _, _ in self.recorded)
        exempt = tree.above(owner for owner, _, r in self.recorded if _lets_buffers_move(r))
        still = set()
        for module in tree.modules:
            if module in with_params:
                frozen = module not in self.may_train and module not in exempt
            else:  # it goes by its parent, unless a freeze has left it out on purpose
                parent = module if module is tree.root else tree.parents[module][0]
                frozen = parent in still and (
                    not is_held(parent) or type(parent) is ParametrizationList
                )
            if frozen or is_held(module):
                still.add(module)
                yield module


def _lets_buffers_move(record: Record) -> bool:
    evals = [freeze.eval is not False for freeze in record.freezes] + [
        block.eval for block in record.blocks
    ]
    return bool(evals) and not any(evals)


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
        "first, or freeze with freeze(), which drops it."
    )
    #: Whether this check is for the parameters with a stale gradient, or for all others.
    by_stale_gradient: ClassVar[bool] = True

    def watch(self, handle: Handle) -> None:
        frozen = (self.before.params[name] for name in self.before.frozen)
        self._stale = {param for param in frozen if param.grad is not None}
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
            was_cast = self.before.dtypes[name] != after.dtypes[name]
            is_stale = self.before.params[name] in self._stale
            if not was_cast and is_stale == self.by_stale_gradient:
                yield name


class MovedWithoutGradient(Moved):
    message = (
        "Frozen parameters moved: {}. They had no gradient. Some optimizers, such as LBFGS and "
        "the reference Muon, take that for zeros: give those only what trains. Otherwise look for "
        "memory that they share with a parameter that trains, or an in-place write, such as "
        "Embedding(max_norm=...)."
    )
    by_stale_gradient = False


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
    #: Whether this check is for the modules that were in training mode, or for all others.
    in_training_mode: ClassVar[bool] = True

    def watch(self, handle: Handle) -> None:
        """A trainer may switch to training mode for its steps, and back before it returns."""
        self._training = {module for module in self.before.tree.modules if module.training}
        if self.before.buffers:
            add_global_hook("forward", handle, self._on_forward)

    def _on_forward(self, module: nn.Module, _: object) -> None:
        if not torch.compiler.is_compiling() and module.training:
            self._training.add(module)

    def find(self, after: Snapshot) -> Iterator[str]:
        paths = self.before.paths
        for name in _changed(self.before.buffers, after.buffers):
            owner = paths.objects[paths.by_name[name.rpartition(".")[0]]]
            was_training = owner.training or owner in self._training
            if was_training == self.in_training_mode and not self._is_derived(name, after):
                yield name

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


class BuffersMovedInEval(BuffersMoved):
    message = (
        "Buffers of frozen modules moved: {}. Their modules were in eval mode, so no freeze stops "
        "these writes. Switch off what makes them, such as a quantisation observer. If they "
        "should move, name them in ignore=."
    )
    in_training_mode = False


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

    def watch(self, handle: Handle) -> None:
        """A trainer may switch to training mode for its steps, and back before it returns."""
        self._idle = {
            self.before.paths.objects[self.before.paths.by_name[n]] for n in self.found_before
        }
        if self._idle:
            add_global_hook("forward", handle, self._on_forward)

    def _on_forward(self, module: nn.Module, _: object) -> None:
        if not torch.compiler.is_compiling():
            self._idle -= {part for part in (module, *module.children()) if part.training}

    def find(self, after: Snapshot) -> Iterable[str]:
        idle = set(map(self.before.paths.name_of, self._idle))
        return [name for name in self.find_in(after) if name in idle]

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


def _changed(before: Mapping[str, object], after: Mapping[str, object]) -> list[str]:
    return [name for name, value in before.items() if after.get(name, value) != value]


class DroppedByBlock(Check):
    """Older releases of torch call no hook in this case, so there `NoGradient` finds it."""

    message = (
        "Gradients of trainable parameters were dropped: {}. The forward pass ran outside an "
        "as_frozen() block, and backward() inside it. Call backward() after the block, or put the "
        "forward pass inside it too."
    )

    def watch(self, handle: Handle) -> None:
        self._found: list[str] = []
        for name, param in self.before.trainable.items():
            if not nn.parameter.is_lazy(param):
                add_gradient_hook(param, handle, functools.partial(self._on_gradient, name))

    def _on_gradient(self, name: str, param: Tensor) -> None:
        if not param.requires_grad and (record := record_of(param)) and record.blocks:
            self._found.append(name)

    def find(self, after: Snapshot) -> Iterable[str]:
        return [name for name in after.trainable if name in self._found]


class UnusedCache(Check):
    warns = True
    message = (
        "The step never used the cache of {}. Print the handle that cache_outputs() returned to "
        "see why. It answers only calls of forward(), outside compiled code, for what is frozen."
    )

    def __init__(self, before: Snapshot, optimizers: Sequence[Optimizer]) -> None:
        super().__init__(before, optimizers)
        self.counts = {cache: cache.hits + cache.misses for cache in CACHES}

    def find(self, after: Snapshot) -> Iterable[str]:
        unused = [c for c, count in self.counts.items() if c.hits + c.misses == count]
        modules = [CACHES[cache]() for cache in unused if cache in CACHES]
        return [after.paths.name_of(module) for module in modules if module in after.tree.parents]


class UpdatesVanish(Check):
    warns = True
    message = (
        "The optimizer stepped {} in half precision, so small updates are rounded away. Call "
        "upcast_trainable(model), and run the forward pass under autocast. Under FSDP, load the "
        "model in float32 and use its mixed precision."
    )

    def watch(self, handle: Handle) -> None:
        self._stepped: set[Tensor] = set()
        add_global_hook("after step", handle, self._after_step)

    def _after_step(self, optimizer: Optimizer, *_: object) -> None:
        if not torch.compiler.is_compiling() and rounds_to_nearest(optimizer):
            self._stepped.update(p for p in trained_by(optimizer) if p.dtype in HALF)

    def find(self, after: Snapshot) -> Iterable[str]:
        return [name for name, param in after.trainable.items() if param in self._stepped]


#: In the order of their findings in the message.
CHECKS: list[type[Check]] = [
    Moved,
    MovedWithoutGradient,
    EntriesMoved,
    BuffersMoved,
    BuffersMovedInEval,
    InNoOptimizer,
    NoGradient,
    DroppedByBlock,
    FlagOverruled,
    ModeOverruled,
    FreezesNothing,
    Recomputed,
    LeftInEval,
    UnusedCache,
    UpdatesVanish,
]
