"""Checking weights against a model, module by module.

Most modules load by copying tensors, and theirs are copied only once everything has been checked.
A module with load hooks, extra state or loading code of its own can be judged only by running
that code, which may also rename its children's keys. It loads during the check, and is rolled
back if the check fails.
"""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .._core.transaction import on_rollback
from .._memory.hashes.digest import digest
from .._memory.precision.rounding import rounded
from .._memory.precision.upcast import is_upcast
from .._selectors import Selection
from .._torch.paths import Paths
from .._torch.private.fsdp import is_sharded
from .._torch.private.modules import has_custom_loading, has_extra_state, load_own_state
from .._torch.questions import Question
from .._torch.tensors import HALF, is_ordinary, is_wrapper
from .._torch.tree import own_buffers, own_parameters, present
from .names import place_of
from .quantised import without_scales
from .source import Weights, whole
from .values import (
    SharedTensors,
    apart_from,
    copy_into,
    is_misshapen,
    is_same_view,
    sharded_like,
    unfit,
    writing_to,
)


def is_optional(name: str) -> bool:
    return name.rpartition(".")[2] == "num_batches_tracked"  # old checkpoints predate it


class Plan:
    """Goes through the model once, and finds what to copy and what is wrong."""

    def __init__(
        self,
        paths: Paths,
        selection: Selection,
        may_differ: Selection,
        weights: Weights,
    ) -> None:
        self._paths, self.selection = paths, selection
        self._may_differ, self._metadata = may_differ, weights.metadata
        self._is_compact = weights.is_compact
        #: The keys whose shape a module with loading code of its own has refused.
        self._refused: set[str] = set()
        #: For each tensor of the model that the source covers: the first key and its value.
        self._sources: dict[int, tuple[str, Tensor]] = {}
        self.copies: list[tuple[Tensor, Tensor]] = []
        #: What is left to do once the copies are made.
        self.finishes: list[Callable[[], object]] = []
        self.touched: set[nn.Module] = set()
        self.loaded: list[str] = []
        self.missing: dict[str, object] = {}
        self.mismatched: dict[str, object] = {}
        self.unexpected: list[str] = []
        self.problems: list[str] = []

        wanted = [entry in selection for entry in paths.objects]
        for i in range(len(wanted) - 1, 0, -1):
            wanted[paths.parents[i]] |= wanted[i]
        shared = SharedTensors(paths)
        stack = [(0, apart_from(paths, weights.values))]
        while stack:
            i, state = stack.pop()
            if wanted[i]:
                stack += reversed(self._visit(i, state))
        self.loaded = [name for name in self.loaded if name not in self._refused]
        kept = set(map(id, self.mismatched.values()))
        for name, entry in list(self.missing.items()):  # the source may have a tie's other name
            if id(entry) in self._sources:
                del self.missing[name]
                self.loaded.append(name)
            elif id(entry) in kept:
                self.mismatched[name] = self.missing.pop(name)
        values = {key: value for key, (_, value) in self._sources.items()}
        self.problems += shared.conflicts(values, selection, kept)
        everything = {**dict(zip(paths.names, paths.objects)), **weights.values}
        self.problems += without_scales(everything, set(self.loaded), self.mismatched)

    def _visit(self, i: int, state: dict[str, Any]) -> list[tuple[int, dict[str, Any]]]:
        """Deal with one module's own keys in `state`, and share the rest among its children."""
        paths = self._paths
        module, prefix = paths.objects[i], paths.names[i] and paths.names[i] + "."
        self.touched.add(module)
        children = {paths.names[c][len(prefix) :]: c for c in paths.children(i)}
        own = {
            prefix + name: paths.objects[children.pop(name)]
            for name in list(children)
            if isinstance(paths.objects[children[name]], Tensor)
        }
        plan_other_keys(self, module, prefix, state)
        # A lazy module's hook only sizes its parameters, which could not be rolled back.
        custom = has_custom_loading(module) and not any(map(nn.parameter.is_lazy, own.values()))
        if custom:
            self._run_custom(module, prefix, own, state)
        else:
            for name, target in own.items():
                value = state.pop(name, None)
                if target not in self.selection:
                    continue
                if value is None:
                    self.missing[name] = target
                elif (value := self._accept(name, target, value)) is not None:
                    self.copies += [] if is_same_view(target, value) else [(target, value)]

        shares: dict[str, dict[str, Any]] = {name: {} for name in children}
        for name, value in state.items():
            child, dot, _ = name[len(prefix) :].partition(".")
            if dot and child in shares:
                shares[child][name] = value
            elif not custom:
                self.unexpected.append(name)
        return [(children[name], share) for name, share in shares.items()]

    def _note_shape(self, name: str, target: Tensor, value: Tensor) -> None:
        if target in self._may_differ:
            self.mismatched[name] = target
        else:
            self.problems.append(
                f"{name!r} has shape {tuple(value.shape)} in the source and {tuple(target.shape)} "
                "in the model. Skip it with exclude= or allow_mismatched=."
            )

    def _accept(
        self, name: str, target: Tensor, value: Any, *, any_shape: bool = False
    ) -> Tensor | None:
        """The value as it can be copied into `target`; or None, with the problem noted."""
        if isinstance(value, int | float):
            value = torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else None)
        value = whole(value)
        if is_misshapen(target, value) and (not any_shape or is_wrapper(target)):
            self._note_shape(name, target, value)
            return None
        if problem := unfit(target, value):
            self.problems.append(f"{name!r} {problem}")
            return None
        if self._is_compact and _needs_rounding(target, value, place_of(name, self._paths)[0]):
            value = rounded(value, target.dtype)
        first, earlier = self._sources.setdefault(id(target), (name, value))
        if not is_same_view(earlier, value) and digest(earlier) != digest(value):
            self.problems.append(
                f"{first!r} and {name!r} are tied in the model, but differ in the source. Untie "
                "them, or remove one from the source."
            )
        self.loaded.append(name)
        if value.layout != target.layout:
            value = value.to_dense()
        if not nn.parameter.is_lazy(target) and target.dim() == 0 and value.shape == (1,):
            value = value[0]
        return sharded_like(target, value) if is_sharded(target) else value

    def _run_custom(
        self, module: nn.Module, prefix: str, own: dict[str, Tensor], state: dict[str, Any]
    ) -> None:
        restore = _snapshot(module)
        on_rollback(restore, None)
        misshapen = []
        for name, target in own.items():
            if name in state and target in self.selection:
                # The module may resize its tensor or convert the value, so it judges the shape.
                value = self._accept(name, target, state[name], any_shape=True)
                state[name] = target.detach() if value is None else value
                if state[name].shape != target.shape:
                    misshapen.append(name)
            elif name in state:
                state[name] = target.detach()
        others = {name: state[name] for name in state.keys() - own.keys()}
        for name, value in others.items():
            if "." not in name[len(prefix) :]:  # extra state must not keep a mapped file open
                state[name] = copy.deepcopy(value)

        metadata = self._metadata.get(prefix[:-1], {})
        metadata = {k: v for k, v in metadata.items() if k != "assign_to_params_buffers"}
        given = set(state)
        try:
            with writing_to(*own.values()):
                missing, unexpected, errors = load_own_state(module, state, prefix, metadata)
        except KeyError as error:  # quantised modules take their keys for granted
            self.problems.append(f"Missing from the source: {error}, which its module needs.")
            return
        restore(lambda entry: entry not in self.selection)

        for name in missing:
            if own.get(name, module) in self.selection:
                self.missing[name] = own.get(name, module)
        for name in state.keys() - given:  # made by a hook, or filled in by the module
            if name in own and own[name] in self.selection:
                if is_optional(name):
                    self.missing[name] = own[name]
                else:
                    self.loaded.append(name)
        if module in self.selection:
            # A key that the module has consumed counts too, unless it was only renamed.
            kept = [name for name in others if name in state or state.keys() <= given]
            extra = [name for name in kept if "." not in name[len(prefix) :]]
            self.loaded += [name for name in extra if name not in unexpected]
        self.unexpected += unexpected
        for name in misshapen:
            if any(name in error for error in errors):
                errors = [error for error in errors if name not in error]
                self._refused.add(name)
                self._sources.pop(id(own[name]), None)
                self._note_shape(name, own[name], state[name])
        self.problems += errors


@Question
def plan_other_keys(plan: Plan, module: nn.Module, prefix: str, state: dict[str, Any]) -> None:
    """Take out of `state` what a layer saves, but has no parameter, buffer or loading code for."""


def _needs_rounding(target: Tensor, value: Tensor, owner: nn.Module) -> bool:
    """An upcast makes room for float32 values instead."""
    is_narrower = target.dtype in HALF and value.dtype == torch.float32
    return is_narrower and is_ordinary(value) and not is_upcast(owner)


def _snapshot(module: nn.Module) -> Callable[[Callable[[object], bool] | None], None]:
    """Return a function that puts back the module's own state, or the part that a test picks."""
    registries = [own_parameters(module), own_buffers(module)]
    tensors = [
        (r, name, t, t.detach().clone()) for r in registries for name, t in present(r).items()
    ]
    extra = copy.deepcopy(module.get_extra_state()) if has_extra_state(module) else None
    attributes = dict(vars(module))

    def restore(test: Callable[[object], bool] | None) -> None:
        for registry, name, tensor, saved in tensors:
            if test is None or test(tensor):
                if registry.get(name) is not tensor:
                    registry[name] = tensor
                if tensor.shape != saved.shape:
                    tensor.data = saved
                else:
                    copy_into(tensor, saved)
        if test is None:
            vars(module).update(attributes)
        if has_extra_state(module) and (test is None or test(module)):
            module.set_extra_state(extra)

    return restore
