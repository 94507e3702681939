"""Watching the operations of one run: what they compute, and what else they do.

A module's output may depend on a global, a closure or a patched function, which no look at its
attributes would find. The operators that it runs, with their constants, show all of those. They
also show what a hit would leave out: a write to an outside tensor, or a result kept on the side.

A *hit* is a call that the cache answers from stored outputs, without running the cached layers.
An *outside* tensor, such as a weight, has memory that is neither an input's nor made by the run.

Operations are numbered from 1. Each tensor has a *label* that is the same in every run: `(n, i)`
for output i of operation n, `(0, i)` for input i, and `(-1, i)` for outside tensor i. Stored keys
are hashes of the `repr` of operations and labels, so both have to stay plain tuples.
"""

from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdRef

from ..._torch.private.autograd import has_storage, written_by
from ..._torch.private.operators import ThreadSafeMode
from ..._torch.tensors import tensors_in
from ..hashes.digest import digest
from . import reasons as why
from .extension_points import scratch_tensors_of
from .hashing import COMMON_PLAIN_TYPES, PLAIN_TYPES
from .reasons import Bypass, PermanentBypass

V = TypeVar("V")
_Label = tuple[int, int]

# The numbers of operations. Outside tensors and inputs count as made before the first one.
_OUTSIDE = -1
_INPUT = 0
_FIRST_OPERATION = 1


class _WeakMap(Generic[V]):
    """A map from objects, by identity, that does not keep them alive.

    torch's `WeakIdKeyDictionary` makes a new reference for each look-up, which doubles the time
    that a trace takes.
    """

    def __init__(self) -> None:
        self._entries: dict[int, tuple[Any, V]] = {}

    def get(self, key: object) -> V | None:
        entry = self._entries.get(id(key))
        if entry is None:
            return None
        ref, value = entry
        if ref() is not key:  # it may have the id of one that is gone
            return None
        return value

    def set(self, key: object, value: V) -> None:
        self._entries[id(key)] = WeakIdRef(key), value

    def living_by_id(self) -> dict[int, V]:
        """The values of the objects that still exist, by the ids of those objects."""
        return {key: value for key, (ref, value) in self._entries.items() if ref() is not None}


class _Origin(NamedTuple):
    """Where a storage comes from."""

    #: The number of the operation that made it, or `_INPUT`.
    made_at: int
    #: Whether its values were computed from the run's inputs.
    is_from_input: bool


def _run_operator(func: Any, args: Any, kwargs: Any) -> Any:
    return func(*args, **kwargs)


class Trace(ThreadSafeMode):  # type: ignore[no-untyped-call]
    """Records each operation. A strict trace stops the run before one that a hit could not omit.

    Any other lets everything run, and serves only for `has_left_behind`.
    """

    def __init__(
        self,
        inputs: list[Tensor],
        *,
        is_strict: bool = True,
        run_operator: Callable[[Any, Any, Any], Any] = _run_operator,
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._run_operator = run_operator
        self._is_strict = is_strict
        self._began_with_grad_enabled = torch.is_grad_enabled()
        #: The name of each operator that has run, with its constants and its tensors' labels.
        self.operations: list[tuple[str, object]] = []
        #: The outside tensors that the run has read, by their ids.
        self.outside_tensors: dict[int, Tensor] = {}
        self.dtypes: set[torch.dtype] = set()
        #: The run may write only to storages that this operation or a later one has made.
        self._first_writable_operation = _FIRST_OPERATION
        self._labels: _WeakMap[_Label] = _WeakMap()
        #: By storage. That of an outside tensor has no entry.
        self._origins: _WeakMap[_Origin] = _WeakMap()
        for i, tensor in enumerate(inputs):
            self._labels.set(tensor, (_INPUT, i))
            self._origins.set(_storage(tensor), _Origin(made_at=_INPUT, is_from_input=True))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        argument_storages = self._record_operation(func, args, kwargs)
        if self._is_strict:
            for tensor in written_by(func, args, kwargs):
                self._require_writable(tensor)
        result = self._run_operator(func, args, kwargs)
        self._record_outputs(result, argument_storages)
        return result

    def _record_operation(self, func: Any, args: Any, kwargs: Any) -> list[object]:
        """Add an operation to `operations`, and return the storages of its tensor arguments."""
        if func is torch.ops.aten.lift_fresh.default:
            # `torch.tensor([1, 2])` passes its new tensor through this operator. That is a constant
            # and no outside tensor, so it counts by its values, and its storage as made here.
            self.operations.append((str(func), digest(args[0])))
            return []
        storages: list[object] = []
        self.operations.append((str(func), self._describe([args, *kwargs.items()], storages)))
        return storages

    def _describe(self, value: Any, storages: list[object]) -> object:
        """An argument with a label in place of each tensor, whose storage is added to `storages`.

        One walk does both, since this runs for each argument of each operator of each hit.
        """
        if type(value) in COMMON_PLAIN_TYPES:  # only a shortcut for the last test
            return value
        if isinstance(value, list | tuple):
            return [self._describe(item, storages) for item in value]
        if isinstance(value, Tensor):
            storage = _storage(value)
            storages.append(storage)
            is_outside = self._origins.get(storage) is None
            if self._is_strict and value.requires_grad:
                self._refuse_trainable(is_outside=is_outside)
            # An alias of the run's own memory that no operator has returned has no label.
            return self._label_outside_tensor(value) if is_outside else self._labels.get(value)
        if self._is_strict and isinstance(value, torch.Generator):
            raise PermanentBypass(why.DRAWS_RANDOM_NUMBERS)
        return value if isinstance(value, PLAIN_TYPES) else type(value).__name__

    def _refuse_trainable(self, *, is_outside: bool) -> None:
        """Raise for a tensor that requires a gradient, unless it is the run's own under `no_grad`.

        An outside tensor that trains will change, so it counts even there.
        """
        if is_outside or self._began_with_grad_enabled:
            raise Bypass("it reads a tensor that requires a gradient")

    def _label_outside_tensor(self, tensor: Tensor) -> _Label:
        """The tensor's label. If it has none yet, it gets one and joins `outside_tensors`."""
        label = self._labels.get(tensor)
        if label is None:
            label = (_OUTSIDE, len(self.outside_tensors))
            self._labels.set(tensor, label)
            self.outside_tensors[id(tensor)] = tensor
        return label

    def _require_writable(self, tensor: Tensor) -> None:
        origin = self._origins.get(_storage(tensor))
        made_at = _OUTSIDE if origin is None else origin.made_at
        if made_at < self._first_writable_operation:
            raise PermanentBypass(why.WRITES_IN_PLACE)

    def _record_outputs(self, result: Any, argument_storages: list[object]) -> None:
        """Label the tensors that the latest operation gave, and note their storages' origins."""
        operation = len(self.operations)
        is_from_input = self._is_any_from_input(argument_storages)
        outputs = result if isinstance(result, list | tuple) else [result]
        for i, output in enumerate(outputs):
            if not isinstance(output, Tensor):
                continue
            self._labels.set(output, (operation, i))
            self.dtypes.add(output.dtype)
            storage = _storage(output)
            origin = self._origins.get(storage)
            if origin is not None:  # a view or an in-place result, whose storage keeps its age
                self._origins.set(storage, _Origin(origin.made_at, is_from_input))
                continue
            is_view_of_outside_tensor = any(storage is one for one in argument_storages)
            if not is_view_of_outside_tensor:
                self._origins.set(storage, _Origin(operation, is_from_input))

    def _is_any_from_input(self, storages: list[object]) -> bool:
        for storage in storages:
            origin = self._origins.get(storage)
            if origin is not None and origin.is_from_input:
                return True
        return False

    def run_layer(self, forward: Any, modules: list[nn.Module]) -> Any:
        """Run one cached layer. As a hit skips it, it must have no effect but its output."""
        first_of_layer = len(self.operations) + 1
        self._first_writable_operation = first_of_layer  # it may write only to what it makes
        output = forward()
        if self._has_survivors(output, modules, made_since=first_of_layer):
            raise PermanentBypass(why.LEAVES_A_TENSOR_BEHIND)
        self._first_writable_operation = _FIRST_OPERATION
        return output

    def has_left_behind(
        self, output: object, modules: list[nn.Module], *, include_inputs: bool
    ) -> bool:
        """Whether a tensor that the run computed from its inputs still exists, beside `output`.

        With `include_inputs`, an input that still exists counts too.
        """
        made_since = _INPUT if include_inputs else _FIRST_OPERATION
        return self._has_survivors(output, modules, made_since=made_since)

    def _has_survivors(self, output: object, modules: list[nn.Module], *, made_since: int) -> bool:
        """Whether a storage with values from the inputs is alive, made by that operation or later.

        Those of `output`, and of the scratch tensors of `modules`, do not count.
        """
        alive = {
            storage_id
            for storage_id, origin in self._origins.living_by_id().items()
            if origin.is_from_input and origin.made_at >= made_since
        }
        alive -= {id(_storage(tensor)) for tensor in tensors_in(output)}
        if not alive:
            return False
        scratch = {
            id(_storage(tensor)) for module in modules for tensor in scratch_tensors_of(module)
        }
        return bool(alive - scratch)


def _storage(tensor: Tensor) -> object:
    """What stands for a tensor's memory: its storage, or the tensor itself if it has none."""
    return tensor.untyped_storage() if has_storage(tensor) else tensor
