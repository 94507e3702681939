"""Checking weights against a model, module by module.

Most modules load by copying tensors. Their tensors are copied only once everything has been
checked. A module with load hooks, extra state or loading code of its own can be judged only by
running that code, which may also rename its children's keys. Such a module loads during the check,
and is rolled back if the check fails.

The *source* is what is being loaded, and a *target* is the model's tensor that a value goes into.
An `index` is a position in `paths`, which lists the model's modules and tensors by name. While a
module is visited, `state` has the source's values for that module and all below it.
"""

import copy
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._core.transaction import on_rollback
from .._memory.hashes.digest import digest
from .._memory.precision.rounding import round_stochastically
from .._memory.precision.upcast import is_prepared_for_upcast
from .._selectors import Selection
from .._torch.extension_points import extension_point
from .._torch.paths import ROOT, Paths
from .._torch.private.fsdp import is_sharded
from .._torch.private.modules import has_custom_loading
from .._torch.tensors import HALF, is_ordinary, is_wrapper_subclass
from .names import module_that_owns
from .overlap import OverlappingTensors, clone_values_aliasing_model
from .own_loading import LoadOutcome, ModuleSnapshot, run_loading_code
from .quantised import problems_with_scales
from .source import Weights, gather_if_sharded
from .values import (
    is_misshapen,
    is_same_view,
    sharded_like,
    why_not_copyable,
)


def is_batch_norm_counter(name: str) -> bool:
    """Whether this is the key of BatchNorm's count of batches, which old checkpoints lack."""
    return name.rpartition(".")[2] == "num_batches_tracked"


class _Node(NamedTuple):
    """A module at one path of the model."""

    module: nn.Module
    #: What its keys start with, such as "encoder.0.".
    prefix: str
    #: Its own parameters and buffers, by their full keys.
    tensors: dict[str, Tensor]
    #: The index of each submodule, by the name that it has in this module.
    children: dict[str, int]

    @staticmethod
    def at(index: int, paths: Paths) -> "_Node":
        path = paths.names[index]
        prefix = f"{path}." if path else ""
        node = _Node(paths.objects[index], prefix, tensors={}, children={})
        for child in paths.children(index):
            if isinstance(paths.objects[child], Tensor):
                node.tensors[paths.names[child]] = paths.objects[child]
            else:
                node.children[paths.names[child].removeprefix(prefix)] = child
        return node

    def loads_itself(self) -> bool:
        """Whether the module has loading code of its own, which has to run.

        A lazy module does not count. Its load hook only gives its parameters their shapes, which
        could not be rolled back. So `load_weights` sets the shapes itself, after all the checks.
        """
        if not has_custom_loading(self.module):
            return False
        return not any(map(nn.parameter.is_lazy, self.tensors.values()))

    def child_index_for(self, key: str) -> int | None:
        """The index of the submodule that a key lies under, or None if it lies under none."""
        child_name, dot, _ = key[len(self.prefix) :].partition(".")
        return self.children.get(child_name) if dot else None

    def extra_keys_in(self, state: dict[str, Any]) -> list[str]:
        """The keys directly under this module that name none of its tensors, as for extra state."""
        other_keys = state.keys() - self.tensors.keys()
        return [key for key in other_keys if "." not in key[len(self.prefix) :]]


class _Accepted(NamedTuple):
    """A value that the source has for a target, and the key of that value."""

    key: str
    value: Tensor


class Plan:
    """What to copy into a model, and what is wrong. `build` fills in the public attributes.

    `selection` is what to load. `allow_mismatched` is what may have another shape in the source.
    """

    def __init__(self, weights: Weights, selection: Selection, allow_mismatched: Selection) -> None:
        self._weights = weights
        self._paths = selection.paths
        self.selection = selection
        self._allow_mismatched = allow_mismatched
        #: The keys whose shape a module with loading code of its own has refused.
        self._refused_by_module: set[str] = set()
        #: By the id of each target, the first value that the source has for it.
        self._accepted: dict[int, _Accepted] = {}
        #: Each target with its value, to be copied if there are no problems.
        self.copies: list[tuple[Tensor, Tensor]] = []
        #: What is left to do once the copies are made.
        self.after_copies: list[Callable[[], object]] = []
        #: The modules whose hooks for after a load have to run.
        self.visited_modules: set[nn.Module] = set()
        self.loaded: list[str] = []
        #: The model's tensor or module for each key that the source lacks.
        self.missing: dict[str, object] = {}
        #: The target for each key that `allow_mismatched` skips.
        self.mismatched: dict[str, object] = {}
        self.unexpected: list[str] = []
        #: Sentences for the error message. The caller judges missing and unexpected keys.
        self.problems: list[str] = []

    def build(self) -> None:
        """Go through the model once, and check the weights against it.

        This writes to modules that load themselves, and to tensors that share memory. So call it
        inside a `@transaction`, which undoes those writes if the load is refused.
        """
        # Keep the old values of the tensors that share memory, before a module can write to them.
        overlapping = OverlappingTensors(self._paths)
        # A value that lies in the model's own memory could be overwritten before it is read.
        values = clone_values_aliasing_model(self._weights.values, self._paths)
        self._visit_all(values)
        self.loaded = [name for name in self.loaded if name not in self._refused_by_module]
        self._settle_tied_keys()
        self._write_overlapping_to_find_conflicts(overlapping)
        self._check_scales()

    def _visit_all(self, values: dict[str, Any]) -> None:
        """Visit each module that is selected or has something selected in it, parents first."""
        paths = self._paths
        has_selected = [part in self.selection for part in paths.objects]
        for index in reversed(range(ROOT + 1, len(has_selected))):  # children before their parents
            has_selected[paths.parents[index]] |= has_selected[index]

        stack = [(ROOT, values)]
        while stack:
            index, state = stack.pop()
            if has_selected[index]:
                state_by_child = self._visit(_Node.at(index, paths), state)
                stack += reversed(state_by_child.items())

    def _settle_tied_keys(self) -> None:
        """Stop counting a key as missing if the source has its tensor under another, tied name.

        Say that "head.weight" is tied to "embed.weight", and the source has only "embed.weight".
        Then "head.weight" counts as loaded or as mismatched, whichever "embed.weight" does.
        """
        mismatched_ids = self._mismatched_ids()
        for name, part in list(self.missing.items()):
            if id(part) in self._accepted:
                del self.missing[name]
                self.loaded.append(name)
            elif id(part) in mismatched_ids:
                self.mismatched[name] = self.missing.pop(name)

    def _mismatched_ids(self) -> set[int]:
        """The ids of the targets that keep their values, since the source has another shape."""
        return set(map(id, self.mismatched.values()))

    def _write_overlapping_to_find_conflicts(self, overlapping: OverlappingTensors) -> None:
        """Write the new values of the model's tensors that share memory, and read them back.

        Say that two parameters are overlapping views of one buffer. Loading the second may then
        spoil the first, or change a tensor that is not being loaded. Each such conflict is noted as
        a problem, so the load is refused and the transaction undoes the writes.
        """
        new_values = {target_id: accepted.value for target_id, accepted in self._accepted.items()}
        self.problems += overlapping.write_and_report_conflicts(
            new_values, being_loaded=self.selection, skipped_ids=self._mismatched_ids()
        )

    def _check_scales(self) -> None:
        """Note a problem where the load would leave a quantised weight with the wrong scales.

        For example, the source replaces a weight, but lacks that weight's scales.
        """
        # Merge the model's keys with the source's, since a scale may be missing from either.
        in_model = dict(zip(self._paths.names, self._paths.objects))
        in_either = {**in_model, **self._weights.values}
        self.problems += problems_with_scales(in_either, set(self.loaded), self.mismatched)

    def _visit(self, node: _Node, state: dict[str, Any]) -> dict[int, dict[str, Any]]:
        """Plan the copies into one module, or let the module load itself if it has code for that.

        Returns the part of `state` that lies under each submodule, by the submodule's index.
        """
        self.visited_modules.add(node.module)
        # An integration may take out keys that it loads itself, as bitsandbytes' does with scales.
        take_library_keys(self, node.module, node.prefix, state)
        if node.loads_itself():
            self._let_module_load_itself(node, state)  # its code reports the unexpected keys
            state_by_child, _ = _split_among_children(node, state)
        else:
            self._take_values_to_copy(node, state)
            state_by_child, unclaimed_keys = _split_among_children(node, state)
            self.unexpected += unclaimed_keys
        return state_by_child

    def _take_values_to_copy(self, node: _Node, state: dict[str, Any]) -> None:
        """Take the values for a module's own tensors out of `state`, and note what to copy."""
        for name, target in node.tensors.items():
            value = state.pop(name, None)
            if target not in self.selection:
                continue
            if value is None:
                self.missing[name] = target
                continue
            value = self._accept_or_note_problem(name, target, value, check_shape=True)
            if value is not None and not is_same_view(target, value):
                self.copies.append((target, value))

    def _note_wrong_shape(self, name: str, target: Tensor, value: Tensor) -> None:
        """Note that a value has the wrong shape, which is a problem unless the user allows it."""
        if target in self._allow_mismatched:
            self.mismatched[name] = target
        else:
            self.problems.append(
                f"{name!r} has shape {tuple(value.shape)} in the source and {tuple(target.shape)} "
                "in the model. Skip it with exclude= or allow_mismatched=."
            )

    def _accept_or_note_problem(
        self, name: str, target: Tensor, value: Any, *, check_shape: bool
    ) -> Tensor | None:
        """Count the key as loaded, and return its value in a form that `target` can take.

        If the value does not fit, note why and return None.
        """
        value = gather_if_sharded(_number_as_tensor(value))
        if check_shape and is_misshapen(target, value):
            self._note_wrong_shape(name, target, value)
            return None
        problem = why_not_copyable(target, value)
        if problem:
            self.problems.append(f"{name!r} {problem}")
            return None
        if self._needs_stochastic_rounding(name, target, value):
            value = round_stochastically(value, target.dtype)
        self._record_accepted(name, target, value)
        return _in_form_of(target, value)

    def _needs_stochastic_rounding(self, name: str, target: Tensor, value: Tensor) -> bool:
        """Whether this is a trained float32 value whose target stays in half precision.

        `copy_` rounds to the nearest number, which would erase a small update from training. A
        value counts as trained only if the source is a compact checkpoint, since such a checkpoint
        stores only the tensors that have changed.
        """
        is_trained_value = self._weights.is_compact
        loses_precision = target.dtype in HALF and value.dtype == torch.float32
        # The rounding reads the value's bits, so it needs an ordinary tensor, not a sparse or
        # quantised one.
        if not (is_trained_value and loses_precision and is_ordinary(value)):
            return False
        # Under `upcast_trainable` the target will be converted to float32, so nothing is rounded.
        will_be_upcast = is_prepared_for_upcast(module_that_owns(name, self._paths))
        return not will_be_upcast

    def _record_accepted(self, name: str, target: Tensor, value: Tensor) -> None:
        """Count a key as loaded, and check that all the names of a tied target agree."""
        first = self._accepted.setdefault(id(target), _Accepted(name, value))
        if not is_same_view(first.value, value) and digest(first.value) != digest(value):
            self.problems.append(
                f"{first.key!r} and {name!r} are tied in the model, but differ in the source. "
                "Untie them, or remove one from the source."
            )
        self.loaded.append(name)

    def _let_module_load_itself(self, node: _Node, state: dict[str, Any]) -> None:
        """Run a module's own loading code now, and note the outcome. The code may edit `state`."""
        snapshot = ModuleSnapshot(node.module)
        on_rollback(snapshot.restore_all)
        misshapen_keys = self._prepare_values_for_module(node, state)
        # List keys such as "_extra_state" now, since the module's code may remove them.
        extra_keys = node.extra_keys_in(state)
        # The module may keep their values. Give it copies, so that it does not keep a memory-mapped
        # checkpoint open.
        for key in extra_keys:
            state[key] = copy.deepcopy(state[key])
        try:
            outcome = run_loading_code(
                node.module, node.prefix, node.tensors.values(), state, self._weights.metadata
            )
        except KeyError as error:  # quantised modules take their keys for granted
            self.problems.append(f"Missing from the source: {error}, which its module needs.")
            return  # the problem refuses the load, and the rollback then restores the whole module
        # The code knows nothing of the selection. It sets the extra state in any case, and a hook
        # may fill an unselected tensor from a key with another name.
        snapshot.undo_changes_outside(self.selection)

        self._note_keys_of_outcome(node, outcome, extra_keys)
        self._note_errors_of_module(node, outcome.errors, misshapen_keys, state)

    def _prepare_values_for_module(self, node: _Node, state: dict[str, Any]) -> list[str]:
        """Check and convert the values in `state` for a module that loads itself.

        If a target is not selected, or its value is refused, `state` gets the target's present
        value instead, so that loading leaves the target as it is.

        We normally accept a value of another shape, since the module may resize its tensor or
        convert the value. Returns the keys of such values.
        """
        misshapen_keys = []
        for name, target in node.tensors.items():
            if name not in state:
                continue
            value = None
            if target in self.selection:
                # A target that wraps other tensors does need a value of its own shape. To accept
                # the value, we copy it into a clone of a quantised target as a test, or we split it
                # into the same shards as a sharded target.
                value = self._accept_or_note_problem(
                    name, target, state[name], check_shape=is_wrapper_subclass(target)
                )
            if value is None:
                state[name] = target.detach()
                continue
            state[name] = value
            if value.shape != target.shape:
                misshapen_keys.append(name)
        return misshapen_keys

    def _note_keys_of_outcome(
        self, node: _Node, outcome: LoadOutcome, extra_keys: list[str]
    ) -> None:
        """Note which keys are missing, loaded or unexpected after a module has loaded itself.

        `extra_keys` are the source's keys for the module that name none of its tensors.
        """
        self._note_keys_not_in_source(node, outcome)
        if node.module in self.selection:
            self.loaded += [key for key in extra_keys if outcome.has_loaded(key)]
        self.unexpected += outcome.unexpected_keys

    def _note_keys_not_in_source(self, node: _Node, outcome: LoadOutcome) -> None:
        """Note the keys that the source lacked, after a module's own code has loaded the module.

        The code may have added such a key itself, as by renaming an old key. The key then counts as
        loaded. The exception is `num_batches_tracked`, which BatchNorm adds with the value that it
        already has. That key counts as missing, as do the keys that the code reports as missing.
        """
        for name in outcome.missing_keys:
            part = node.tensors.get(name, node.module)  # extra state is selected with its module
            if part in self.selection:
                self.missing[name] = part
        for name in outcome.added_keys:
            target = node.tensors.get(name)
            if target is None or target not in self.selection:
                continue
            if is_batch_norm_counter(name):
                self.missing[name] = target
            else:
                self.loaded.append(name)

    def _note_errors_of_module(
        self, node: _Node, errors: list[str], misshapen_keys: list[str], state: dict[str, Any]
    ) -> None:
        """Turn the errors from a module's own loading code into problems or mismatched keys.

        `misshapen_keys` had values of another shape, which the module was free to take. An error
        that mentions such a key means that the module has refused the shape.
        """
        for name in misshapen_keys:
            if any(_mentions(error, name) for error in errors):
                self._withdraw_misshapen_key(name, node.tensors[name], state[name])
        for error in errors:
            if not any(_mentions(error, name) for name in misshapen_keys):
                self.problems.append(error)

    def _withdraw_misshapen_key(self, name: str, target: Tensor, value: Tensor) -> None:
        """Stop counting a key as loaded, since its module has refused the value's shape."""
        self._refused_by_module.add(name)
        self._accepted.pop(id(target), None)
        self._note_wrong_shape(name, target, value)


@extension_point
def take_library_keys(plan: Plan, module: nn.Module, prefix: str, state: dict[str, Any]) -> None:
    """Let an integration remove keys of `module` from `state`, and arrange to load them itself.

    This is for values that a layer saves but cannot load. For example, bitsandbytes' integration
    removes the scales of a quantised layer, and adds a step to `plan` that loads them.
    """


def _split_among_children(
    node: _Node, state: dict[str, Any]
) -> tuple[dict[int, dict[str, Any]], list[str]]:
    """The part of `state` under each submodule, by its index, and the keys that lie under none."""
    state_by_child: dict[int, dict[str, Any]] = {index: {} for index in node.children.values()}
    unclaimed_keys = []
    for key, value in state.items():
        index = node.child_index_for(key)
        if index is None:
            unclaimed_keys.append(key)
        else:
            state_by_child[index][key] = value
    return state_by_child, unclaimed_keys


def _number_as_tensor(value: Any) -> Any:
    """A Python number as the scalar tensor that it stands for, and anything else as it is."""
    if isinstance(value, float):  # it has 64 bits, which the default float32 would round
        return torch.tensor(value, dtype=torch.float64)
    if isinstance(value, int):
        return torch.tensor(value)
    return value


def _in_form_of(target: Tensor, value: Tensor) -> Tensor:
    """Convert the value to a dense tensor, a scalar or a shard, if the target is one."""
    if value.layout != target.layout:  # a sparse value for a dense target
        value = value.to_dense()
    target_has_shape = not nn.parameter.is_lazy(target)
    if target_has_shape and target.dim() == 0 and value.shape == (1,):
        value = value[0]  # like `load_state_dict`, accept a vector of one element for a scalar
    if is_sharded(target):
        return sharded_like(target, value)
    return value


def _mentions(message: str, key: str) -> bool:
    """Whether a message has this very key in it. "fc.w" does not count within "fc.w2"."""
    return re.search(rf"(?<![\w.]){re.escape(key)}(?!\.?\w)", message) is not None
