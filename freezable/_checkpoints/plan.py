"""Checking weights against a model, module by module.

Most modules load by copying tensors, and theirs are copied only once everything has been checked.
A module with load hooks, extra state or loading code of its own can be judged only by running
that code, which may also rename its children's keys. It loads during the check, and is rolled
back if the check fails.

The *source* is what is being loaded, and a *target* is the model's tensor that a value goes into.
An `index` is a position in `paths`, which lists the model's modules and tensors by name. `own` has
one module's own parameters and buffers by their full keys, and `state` has the source's values for
that module and all below it.
"""

import copy
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._core.transaction import on_rollback
from .._memory.hashes.digest import digest
from .._memory.precision.rounding import rounded
from .._memory.precision.upcast import is_upcast
from .._selectors import Selection
from .._torch.extension_points import extension_point
from .._torch.paths import Paths
from .._torch.private.fsdp import is_sharded
from .._torch.private.modules import has_custom_loading, has_extra_state, load_own_state
from .._torch.tensors import HALF, is_ordinary, is_wrapper_subclass
from .._torch.tree import own_buffers, own_parameters, without_none
from .names import place_of
from .overlap import OverlappingTensors, apart_from
from .quantised import parted_from_scales
from .source import Weights, whole
from .values import (
    copy_into,
    is_misshapen,
    is_same_view,
    sharded_like,
    why_not_copyable,
    writing_to,
)


def is_optional(name: str) -> bool:
    """Whether a source may lack this key. Old checkpoints predate BatchNorm's counter."""
    return name.rpartition(".")[2] == "num_batches_tracked"


class Plan:
    """Goes through the model once, and finds what to copy and what is wrong.

    Make it inside a `@transaction`, which undoes its writes if the load is refused. `selection` is
    what to load, and `may_differ` is what may have another shape in the source. The results are in
    the public attributes.
    """

    def __init__(
        self,
        paths: Paths,
        selection: Selection,
        may_differ: Selection,
        weights: Weights,
    ) -> None:
        self._paths = paths
        self.selection = selection
        self._may_differ = may_differ
        self._metadata = weights.metadata
        self._is_compact = weights.is_compact
        #: The keys whose shape a module with loading code of its own has refused.
        self._refused: set[str] = set()
        #: For each tensor of the model that the source covers: the first key and its value.
        self._sources: dict[int, tuple[str, Tensor]] = {}
        #: Each target with its value, to be copied if there are no problems.
        self.copies: list[tuple[Tensor, Tensor]] = []
        #: What is left to do once the copies are made.
        self.finishes: list[Callable[[], object]] = []
        #: The modules that were visited, and whose hooks for after a load have to run.
        self.touched: set[nn.Module] = set()
        self.loaded: list[str] = []
        #: These two give the model's tensor or module for each key.
        self.missing: dict[str, object] = {}
        self.mismatched: dict[str, object] = {}
        self.unexpected: list[str] = []
        #: Sentences for the error message. The caller judges missing and unexpected keys.
        self.problems: list[str] = []

        # Keep the old values of the tensors that share memory, before a module writes to any.
        overlapping = OverlappingTensors(paths)
        # `apart_from` clones the values that lie in the model's own memory.
        self._visit_all(apart_from(paths, weights.values))
        self.loaded = [name for name in self.loaded if name not in self._refused]
        kept = set(map(id, self.mismatched.values()))
        self._settle_ties(kept)

        values = {target_id: value for target_id, (_, value) in self._sources.items()}
        self.problems += overlapping.conflicts(values, selection, kept)
        # A quantised weight and its scales must not come from different checkpoints.
        everything = dict(zip(paths.names, paths.objects))
        everything.update(weights.values)
        self.problems += parted_from_scales(everything, set(self.loaded), self.mismatched)

    def _visit_all(self, values: dict[str, Any]) -> None:
        """Visit each module that is selected or has something selected in it, parents first."""
        paths = self._paths
        wanted = [part in self.selection for part in paths.objects]
        for index in reversed(range(1, len(wanted))):  # children come before their parents
            wanted[paths.parents[index]] |= wanted[index]

        stack = [(0, values)]
        while stack:
            index, state = stack.pop()
            if wanted[index]:
                stack += reversed(self._visit(index, state))

    def _settle_ties(self, kept: set[int]) -> None:
        """A key is not missing if the source has the same tensor under another of its names.

        `kept` has the ids of the tensors that keep their values because of their shape.
        """
        for name, part in list(self.missing.items()):
            if id(part) in self._sources:
                del self.missing[name]
                self.loaded.append(name)
            elif id(part) in kept:
                self.mismatched[name] = self.missing.pop(name)

    def _visit(self, index: int, state: dict[str, Any]) -> list[tuple[int, dict[str, Any]]]:
        """Deal with one module's own keys in `state`. Returns each child's index and its keys."""
        paths = self._paths
        module = paths.objects[index]
        path = paths.names[index]
        prefix = f"{path}." if path else ""
        self.touched.add(module)
        own: dict[str, Tensor] = {}
        children: dict[str, int] = {}
        for child in paths.children(index):
            if isinstance(paths.objects[child], Tensor):
                own[paths.names[child]] = paths.objects[child]
            else:
                children[paths.names[child].removeprefix(prefix)] = child

        plan_other_keys(self, module, prefix, state)
        # A lazy module's hook only sizes its parameters, which could not be rolled back.
        is_custom = has_custom_loading(module) and not any(map(nn.parameter.is_lazy, own.values()))
        if is_custom:
            self._run_custom(module, prefix, own, state)
        else:
            self._plan_copies(own, state)

        shares: dict[str, dict[str, Any]] = {name: {} for name in children}
        for name, value in state.items():
            child_name, dot, _ = name[len(prefix) :].partition(".")
            if dot and child_name in shares:
                shares[child_name][name] = value
            elif not is_custom:  # a module's own code has reported its unexpected keys
                self.unexpected.append(name)
        return [(children[name], share) for name, share in shares.items()]

    def _plan_copies(self, own: dict[str, Tensor], state: dict[str, Any]) -> None:
        """Take the values for a module's own tensors out of `state`, and note what to copy."""
        for name, target in own.items():
            value = state.pop(name, None)
            if target not in self.selection:
                continue
            if value is None:
                self.missing[name] = target
                continue
            value = self._accept(name, target, value)
            if value is not None and not is_same_view(target, value):
                self.copies.append((target, value))

    def _note_shape(self, name: str, target: Tensor, value: Tensor) -> None:
        """Note that a value has the wrong shape, which is a problem unless the user allows it."""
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
        """The value as it can be copied into `target`; or None, with the problem noted.

        With `any_shape`, a wrong shape is left for the module's own loading code to judge, unless
        the target is a subclass that wraps other tensors.
        """
        # A source may have a Python number in place of a scalar tensor.
        if isinstance(value, float):
            value = torch.tensor(value, dtype=torch.float64)
        elif isinstance(value, int):
            value = torch.tensor(value)
        value = whole(value)  # gathers a sharded tensor
        if is_misshapen(target, value) and (not any_shape or is_wrapper_subclass(target)):
            self._note_shape(name, target, value)
            return None
        problem = why_not_copyable(target, value)
        if problem:
            self.problems.append(f"{name!r} {problem}")
            return None
        # Round trained values without bias, or a small update would be lost altogether.
        if self._is_compact and _needs_rounding(target, value, place_of(name, self._paths)[0]):
            value = rounded(value, target.dtype)
        self._note_source(name, target, value)
        self.loaded.append(name)
        return _in_form_of(target, value)

    def _note_source(self, name: str, target: Tensor, value: Tensor) -> None:
        """Remember a target's value, and check that all the names of a tied one agree."""
        first, earlier = self._sources.setdefault(id(target), (name, value))
        if not is_same_view(earlier, value) and digest(earlier) != digest(value):
            self.problems.append(
                f"{first!r} and {name!r} are tied in the model, but differ in the source. Untie "
                "them, or remove one from the source."
            )

    def _run_custom(
        self, module: nn.Module, prefix: str, own: dict[str, Tensor], state: dict[str, Any]
    ) -> None:
        """Load a module by its own code, now, and note what that did. It may edit `state`."""
        before = _ModuleSnapshot(module)
        on_rollback(before.restore_all)
        misshapen = self._prepare_own_values(own, state)
        others = list(state.keys() - own.keys())  # such as extra state, and the children's keys
        for name in others:
            if _is_directly_under(prefix, name):  # extra state must not keep a mapped file open
                state[name] = copy.deepcopy(state[name])
        metadata = dict(self._metadata.get(prefix.removesuffix("."), {}))
        # Left by `load_state_dict(assign=True)`, this would make torch replace the parameters.
        metadata.pop("assign_to_params_buffers", None)

        given = set(state)
        try:
            with writing_to(*own.values()):
                missing, unexpected, errors = load_own_state(module, state, prefix, metadata)
        except KeyError as error:  # quantised modules take their keys for granted
            self.problems.append(f"Missing from the source: {error}, which its module needs.")
            return
        before.restore_unselected(self.selection)

        added = state.keys() - given  # made by a hook, or filled in by the module
        self._note_absent_keys(module, own, missing, added)
        if module in self.selection:
            for name in others:
                # A key that the module has taken out of `state` counts as loaded too. But if the
                # module has also added keys, we assume that it has only renamed this one.
                was_renamed = name not in state and bool(added)
                if _is_directly_under(prefix, name) and not was_renamed and name not in unexpected:
                    self.loaded.append(name)
        self.unexpected += unexpected

        # Where the module has refused a shape, our own message replaces torch's.
        for name in misshapen:
            if any(name in error for error in errors):
                errors = [error for error in errors if name not in error]
                self._refused.add(name)
                self._sources.pop(id(own[name]), None)
                self._note_shape(name, own[name], state[name])
        self.problems += errors

    def _prepare_own_values(self, own: dict[str, Tensor], state: dict[str, Any]) -> list[str]:
        """Check the values in `state` for a module that loads itself.

        A tensor that must not be loaded is given its present value. Returns the keys whose values
        have another shape. The module judges those, as it may resize its tensor or convert them.
        """
        misshapen = []
        for name, target in own.items():
            if name not in state:
                continue
            value = None
            if target in self.selection:
                value = self._accept(name, target, state[name], any_shape=True)
            if value is None:
                state[name] = target.detach()
                continue
            state[name] = value
            if value.shape != target.shape:
                misshapen.append(name)
        return misshapen

    def _note_absent_keys(
        self, module: nn.Module, own: dict[str, Tensor], missing: Iterable[str], added: set[str]
    ) -> None:
        """Note the keys that the source lacked, after a module's own code has loaded it.

        `missing` has those that the code reported. `added` has those that it put into the state
        itself. These count as loaded, unless they are optional.
        """
        for name in missing:
            part = own.get(name, module)  # extra state is selected with its module
            if part in self.selection:
                self.missing[name] = part
        for name in added:
            if name not in own or own[name] not in self.selection:
                continue
            if is_optional(name):  # BatchNorm has only filled in its own counter
                self.missing[name] = own[name]
            else:
                self.loaded.append(name)


@extension_point
def plan_other_keys(plan: Plan, module: nn.Module, prefix: str, state: dict[str, Any]) -> None:
    """Take out of `state` what a layer saves, but has no parameter, buffer or loading code for.

    By default this does nothing. `_integrations` answers it for other libraries' layers.
    """


def _needs_rounding(target: Tensor, value: Tensor, owner: nn.Module) -> bool:
    """Whether a float32 value has to be rounded to fit a target in half precision.

    It need not be if `owner`, the target's module, is under `upcast_trainable`. That converts the
    target to float32 instead.
    """
    is_narrower = target.dtype in HALF and value.dtype == torch.float32
    return is_narrower and is_ordinary(value) and not is_upcast(owner)


def _in_form_of(target: Tensor, value: Tensor) -> Tensor:
    """The value as a dense tensor, a scalar or a shard, where the target needs that."""
    if value.layout != target.layout:
        value = value.to_dense()
    if not nn.parameter.is_lazy(target) and target.dim() == 0 and value.shape == (1,):
        value = value[0]
    if is_sharded(target):
        return sharded_like(target, value)
    return value


def _is_directly_under(prefix: str, key: str) -> bool:
    """Whether a key belongs to the module with this prefix, and not to one of its children."""
    return "." not in key[len(prefix) :]


class _SavedTensor(NamedTuple):
    #: The module's dict of parameters, or that of its buffers.
    registry: Any
    name: str
    tensor: Tensor
    values: Tensor

    def restore(self) -> None:
        """Undo a write to the tensor, and also its replacement or resizing."""
        if self.registry.get(self.name) is not self.tensor:
            self.registry[self.name] = self.tensor
        if self.tensor.shape != self.values.shape:
            self.tensor.data = self.values
        else:
            copy_into(self.tensor, self.values)


class _ModuleSnapshot:
    """A copy of one module's own state, from before its loading code runs."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._tensors = [
            _SavedTensor(registry, name, tensor, tensor.detach().clone())
            for registry in (own_parameters(module), own_buffers(module))
            for name, tensor in without_none(registry).items()
        ]
        self._extra_state = None
        if has_extra_state(module):
            self._extra_state = copy.deepcopy(module.get_extra_state())
        self._attributes = dict(vars(module))

    def restore_all(self) -> None:
        for saved in self._tensors:
            saved.restore()
        vars(self._module).update(self._attributes)
        if has_extra_state(self._module):
            self._module.set_extra_state(self._extra_state)

    def restore_unselected(self, selection: Selection) -> None:
        """Put back what the module's code may have changed although the user left it out."""
        for saved in self._tensors:
            if saved.tensor not in selection:
                saved.restore()
        if has_extra_state(self._module) and self._module not in selection:
            self._module.set_extra_state(self._extra_state)
