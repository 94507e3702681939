"""`verify`: watching one real training step for everything that fails silently."""

import re
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.nn.utils.parametrize import ParametrizationList
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from .._entries import cells_of
from .._errors import VerificationError, check_type, listing, warn
from .._flat import parts_of
from .._follow import check_whole
from .._grad_map import require_link
from .._internals._autograd import in_backward
from .._internals._distributed import is_sharded
from .._lock import LOCK
from .._modes import is_held, statistics_of
from .._paths import Paths, join
from .._record import Record, record_of
from .._select import Selection, Selector
from .._tensors import memory_groups
from .._tree import Tree, check_module, own_buffers, own_parameters, present
from ._checksum import checksums

_LIKE_THE_FLAG = re.compile(r"requi?re[sd]?_?grad(ient)?s?_?", re.IGNORECASE)

_FINDINGS = {
    "moved": (
        "Frozen parameters moved: {}. A stale .grad lets an optimizer step them: call zero_grad() "
        "first, or freeze with freeze(), which drops it. Otherwise look for an in-place write, "
        "such as Embedding(max_norm=...) or LBFGS."
    ),
    "entries": (
        "Frozen entries moved: {}. Only an optimizer's step() keeps them still. Look for a "
        "hand-written update, a copy from master weights, or Embedding(max_norm=...)."
    ),
    "shared": (
        "Frozen parameters moved, because they share memory with trainable ones: {}. Freeze all "
        "that share it, or give these memory of their own with p.data = p.data.clone()."
    ),
    "drifted": (
        "Buffers of frozen modules moved: {}. requires_grad does not stop statistics: use "
        "freeze(), which holds eval mode. If they should move, pass eval=False or name them in "
        "ignore=."
    ),
    "unoptimized": (
        "Trainable parameters are in none of the optimizers: {}. Build the optimizer from "
        "param_groups(model), which includes frozen parameters, or freeze these."
    ),
    "no gradient": (
        "Trainable parameters got no gradient: {}. Check that the loss uses them, with no "
        "detach(), no_grad(), reentrant checkpoint or freeze on the way. If they are unused, "
        "freeze them or name them in ignore=."
    ),
    "flag": (
        "Parameters under a freeze have requires_grad switched on: {}. Use unfreeze() to train "
        "them, or remove the code that switches them on."
    ),
    "mode": (
        "Frozen modules were put in training mode: {}. Remove the code that assigns .training, or "
        "leave them out of the freeze with exclude=."
    ),
    "no-op": "These attributes freeze nothing: {}. Delete them, and call freeze().",
    "recomputed": (
        "Activation checkpointing ran {} again with other flags or modes than in the forward pass, "
        "so the gradients may be wrong. Call backward() inside the as_frozen() block, or put the "
        "block inside the checkpointed function."
    ),
}


def verify(
    module: nn.Module, *optimizers: Optimizer, ignore: Selector = ()
) -> AbstractContextManager[None]:
    """Check one real training step, and raise one `VerificationError` with all that is wrong.

    >>> optimizer = torch.optim.SGD(freezable.freeze(model, "encoder").parameters(), lr=0.1)
    >>> with freezable.verify(model, optimizer):
    ...     model(torch.randn(3, 4)).sum().backward()
    ...     optimizer.step()

    It finds frozen parameters and statistics that move, trainable parameters that get no gradient
    or are in no optimizer, freezes that were overruled, and attempts to freeze that do nothing.
    It keeps checksums rather than copies, and does not alter the step.

    Args:
        module: Any module.
        optimizers: All that train it. With none, that check is skipped.
        ignore: What not to report on.
    """
    check_module(module)
    check_whole(module)
    for optimizer in optimizers:
        check_type("optimizers", optimizer, Optimizer)
    return _verify(module, optimizers, ignore)


@contextmanager
def _verify(module: nn.Module, optimizers: Sequence[Optimizer], ignore: Selector) -> Iterator[None]:
    watch = _Watch(module, ignore)
    with ExitStack() as hooks:
        watch.listen(hooks)
        yield
    if findings := watch.finish(optimizers):
        raise VerificationError("\n- ".join(["This training step has faults.", *findings]))


class _Snapshot:
    """What is frozen in a model at one moment."""

    def __init__(self, module: nn.Module) -> None:
        with LOCK:
            self.tree = tree = Tree(module)
            self.links = require_link(tree)
        self.paths = Paths.of_tree(tree, buffers=True)
        self.params = {self.paths.name_of(param): param for param in tree.params}
        self.trainable = {name: p for name, p in self.params.items() if p.requires_grad}
        #: The modules with a trainable parameter under them.
        self.may_train = tree.above(owner for owner, p, _ in self.links if p.requires_grad)
        self.frozen = checksums(
            (name, param)
            for name, param in self.params.items()
            if not param.requires_grad and not nn.parameter.is_lazy(param)
        )
        #: The frozen entries of the trainable parameters, and their checksums.
        cells = {name: split for name, p in self.trainable.items() if (split := cells_of(p))}
        self.regions = {name: split.frozen for name, split in cells.items()}
        self.entries = checksums(
            (name, split.frozen_values(self.params[name])) for name, split in cells.items()
        )
        self.buffers = checksums(
            (join(self.paths.name_of(part), name), buffer)
            for part in self._still_modules()
            for name, buffer in present(own_buffers(part)).items()
            if not nn.parameter.is_lazy(buffer)
        )

    def _still_modules(self) -> Iterator[nn.Module]:
        """The modules whose buffers should not move."""
        tree = self.tree
        with_params = tree.above(owner for owner, _, _ in self.links)
        exempt = tree.above(owner for owner, _, r in self.links if _lets_buffers_move(r))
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

    def left_in_eval(self) -> list[str]:
        """The modules with dropout or statistics that are in eval mode in a part that trains."""
        tree = self.tree
        with_params = tree.above(owner for owner, _, _ in self.links)
        trains = set(self.may_train)
        for module in tree.modules:
            if module not in with_params and tree.parent(module) in trains:
                trains.add(module)
        idle = (m for m in tree.modules if m in trains and not m.training and not is_held(m))
        return [self.paths.name_of(m) for m in idle if statistics_of(m) or _has_dropout(m)]

    def faults(self) -> Iterator[tuple[str, str]]:
        """What is wrong whatever the step does."""
        tree, name_of = self.tree, self.paths.name_of
        for _, param, record in self.links:
            if param.requires_grad:
                if record.freezes or record.blocks:
                    yield "flag", name_of(param)
                yield from (("no-op", join(name_of(param), name)) for name in _fake_flags(param))
        for module in tree.modules:
            if is_held(module) and module.training:
                yield "mode", name_of(module)
            if module in self.may_train:
                yield from (("no-op", join(name_of(module), name)) for name in _fake_flags(module))


def _lets_buffers_move(record: Record) -> bool:
    evals = [freeze.eval for freeze in record.freezes] + [block.eval for block in record.blocks]
    return bool(evals) and not any(evals)


def _has_dropout(module: nn.Module) -> bool:
    rates = [getattr(module, "p", None)] if "Dropout" in type(module).__name__ else []
    rates += [rate for name, rate in vars(module).items() if name.endswith("dropout")]
    return any(isinstance(rate, float) and rate > 0 for rate in rates)


def _fake_flags(entry: object) -> list[str]:
    attributes = vars(entry).items()
    return [name for name, value in attributes if value is False and _LIKE_THE_FLAG.fullmatch(name)]


class _Watch:
    """Compares a model before and after a step, and listens in between."""

    def __init__(self, module: nn.Module, ignore: Selector) -> None:
        self._module = module
        self._before = before = _Snapshot(module)
        self._ignored = Selection(before.paths, [ignore])
        self._found = list(before.faults())
        self._in_eval = set(before.left_in_eval())
        self._no_gradient = dict(before.trainable)
        self._forwards: set[object] = set()

    def listen(self, stack: ExitStack) -> None:
        for name, param in self._no_gradient.items():
            if not nn.parameter.is_lazy(param):
                hook = param.register_post_accumulate_grad_hook(  # type: ignore[no-untyped-call]
                    lambda _, name=name: self._got_gradient(name)
                )
                stack.callback(hook.remove)
        # Gradients that come another way (FSDP2, `flat.grad = ...`) may be gone by the end.
        stack.enter_context(register_optimizer_step_post_hook(lambda *_: self._look_at_gradients()))
        # Global, because hooks on a module would end up in its copies and shut its fast paths.
        stack.enter_context(register_module_forward_pre_hook(self._on_forward))
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", r"Using `torch.compile\(module\)` when there are global")

    def _got_gradient(self, name: str) -> None:
        self._no_gradient.pop(name, None)

    def _look_at_gradients(self) -> None:
        if torch.compiler.is_compiling():
            return
        for name, param in list(self._no_gradient.items()):
            grad = param.grad
            # Zeros are what `zero_grad(set_to_none=False)` leaves of an earlier step.
            if grad is not None and (is_sharded(grad) or grad.is_sparse or grad.any()):
                self._got_gradient(name)

    def _on_forward(self, module: nn.Module, _: object) -> None:
        if torch.compiler.is_compiling() or module not in self._before.tree.parents:
            return
        records = map(record_of, present(own_parameters(module)).values())
        state = (module, module.training, *(bool(r and r.blocks) for r in records))
        if not in_backward():
            self._forwards.update((module, state))
        elif module in self._forwards and state not in self._forwards:
            self._found.append(("recomputed", self._before.paths.name_of(module)))

    def finish(self, optimizers: Sequence[Optimizer]) -> list[str]:
        before, after = self._before, _Snapshot(self._module)
        self._look_at_gradients()
        found = self._found + list(after.faults())
        if moved := list(_changed(before.frozen, after.frozen)):
            shared = _sharing_with_trainable(after.params.values())
            found += [("shared" if after.params[n] in shared else "moved", n) for n in moved]
        for name in _changed(before.entries, after.entries):
            if before.regions[name] == after.regions[name]:
                found.append(("entries", name))
        found += [("drifted", name) for name in _changed(before.buffers, after.buffers)]
        found += [("no gradient", name) for name in self._no_gradient if name in after.trainable]
        if optimizers:
            groups = (group for optimizer in optimizers for group in optimizer.param_groups)
            held = {id(part) for g in groups for p in g["params"] for part in parts_of(p)}
            found += [("unoptimized", n) for n, p in after.trainable.items() if id(p) not in held]
        in_eval = [
            n for n in after.left_in_eval() if n in self._in_eval and not self._is_ignored(n)
        ]
        if in_eval:
            warn(
                f"{listing(in_eval)} have dropout or statistics and lie in a part that trains, but "
                "are in eval mode, as from_pretrained() leaves them. Call model.train(). If you "
                "mean it, hold them with freeze_stats() or freeze(nn.Dropout), or name them in "
                "ignore=."
            )
        names: dict[str, dict[str, None]] = {kind: {} for kind in _FINDINGS}
        for kind, name in found:
            if not self._is_ignored(name):
                names[kind][name] = None
        return [
            _FINDINGS[kind].format(listing(paths, 20)) for kind, paths in names.items() if paths
        ]

    def _is_ignored(self, name: str) -> bool:
        paths = self._before.paths
        while name not in paths.by_name:  # an attribute goes with what it is set on
            name = name.rpartition(".")[0]
        return paths.objects[paths.by_name[name]] in self._ignored


def _sharing_with_trainable(params: Iterable[nn.Parameter]) -> set[nn.Parameter]:
    groups = memory_groups(params)
    return {param for group in groups if any(p.requires_grad for p in group) for param in group}


def _changed(before: Mapping[str, object], after: Mapping[str, object]) -> Iterable[str]:
    return (name for name, value in before.items() if after.get(name, value) != value)
