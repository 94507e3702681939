"""Watching the operations of one run: what they compute, and what else they do.

A module's output may depend on a global, a closure or a patched function, which no look at its
attributes would find. The operators that the module runs, with their constants, show all of those
influences. The operators also show the side effects that a hit would leave out: a write to an
outside tensor, or a result kept on the side.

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
        if ref() is not key:  # `key` has reused the id of an object that is gone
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
    """Records each operation of a run.

    With `raises_if_uncacheable`, the trace raises a `Bypass` before an operation that a hit could
    not omit, such as a write to a weight. Without it, the trace lets everything run, and serves
    only for `has_left_behind`.

    The trace runs each operator through `run_operator`, which may reuse an earlier result.
    """

    def __init__(
        self,
        inputs: list[Tensor],
        *,
        raises_if_uncacheable: bool = True,
        run_operator: Callable[[Any, Any, Any], Any] = _run_operator,
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._run_operator = run_operator
        self._raises_if_uncacheable = raises_if_uncacheable
        self._began_with_grad_enabled = torch.is_grad_enabled()
        #: The name of each operator that has run, with its constants and its tensors' labels.
        self.operations: list[tuple[str, object]] = []
        #: The outside tensors that the run has read, by their ids.
        self.outside_tensors: dict[int, Tensor] = {}
        #: The dtypes of all the operators' outputs.
        self.dtypes: set[torch.dtype] = set()
        #: The run may write to a storage only if its `made_at` is at least this number.
        self._first_writable_operation = _FIRST_OPERATION
        self._labels: _WeakMap[_Label] = _WeakMap()
        #: The origin of each storage. The storage of an outside tensor has no entry.
        self._origins: _WeakMap[_Origin] = _WeakMap()
        for i, tensor in enumerate(inputs):
            self._labels.set(tensor, (_INPUT, i))
            self._origins.set(_storage(tensor), _Origin(made_at=_INPUT, is_from_input=True))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        argument_storages = self._record_operation(func, args, kwargs)
        if self._raises_if_uncacheable:
            for tensor in written_by(func, args, kwargs):
                self._require_writable(tensor)
        result = self._run_operator(func, args, kwargs)
        self._record_outputs(result, argument_storages)
        return result

    def _record_operation(self, func: Any, args: Any, kwargs: Any) -> list[object]:
        """Add an operation to `operations`, and return the storages of its tensor arguments."""
        if func is torch.ops.aten.lift_fresh.default:
            # `torch.tensor([1, 2])` passes its new tensor through this operator. The tensor is a
            # constant, so record a hash of its values. Leave its storage out of the result, or else
            # `_record_outputs` would take the output for a view of an outside tensor.
            self.operations.append((str(func), digest(args[0])))
            return []
        storages: list[object] = []
        arguments = self._record_argument([args, *kwargs.items()], storages)
        self.operations.append((str(func), arguments))
        return storages

    def _record_argument(self, value: Any, storages: list[object]) -> object:
        """Return the form of an argument that goes into `operations`: each tensor becomes a label.

        This also appends each tensor's storage to `storages`, which saves a second walk through the
        arguments. With `raises_if_uncacheable`, it refuses a random generator.
        """
        if type(value) in COMMON_PLAIN_TYPES:  # a faster form of the test for `PLAIN_TYPES` below
            return value
        if isinstance(value, list | tuple):
            return [self._record_argument(item, storages) for item in value]
        if isinstance(value, Tensor):
            storage = _storage(value)
            storages.append(storage)
            return self._check_and_label_tensor(value, storage)
        if self._raises_if_uncacheable and isinstance(value, torch.Generator):
            raise PermanentBypass(why.DRAWS_RANDOM_NUMBERS)
        # The `repr` of a plain value is the same in every run. That of another object may not be,
        # as when it shows an address, so record only the name of the object's class.
        return value if isinstance(value, PLAIN_TYPES) else type(value).__name__

    def _check_and_label_tensor(self, tensor: Tensor, storage: object) -> _Label | None:
        """Return the label of a tensor argument. An outside tensor gets one when it is first read.

        The result is None for an alias of an input or an output that was made without an operator.
        The operations that wrote the alias's memory are recorded all the same.
        """
        is_outside = self._origins.get(storage) is None
        if self._raises_if_uncacheable and tensor.requires_grad:
            # An outside tensor may be trained elsewhere, and will then change. Any other tensor
            # matters only if a backward pass may follow, since a hit would give it no gradient.
            may_train = is_outside or self._began_with_grad_enabled
            if may_train:
                raise Bypass("it reads a tensor that requires a gradient")
        label = self._labels.get(tensor)
        if label is None and is_outside:
            label = (_OUTSIDE, len(self.outside_tensors))
            self._labels.set(tensor, label)
            self.outside_tensors[id(tensor)] = tensor
        return label

    def _require_writable(self, tensor: Tensor) -> None:
        """Raise unless the run made this tensor's memory, since a hit would skip the write.

        While a cached layer runs, that layer itself must have made the memory.
        """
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
            if origin is not None:
                # The output is a view or an in-place result, so its storage keeps `made_at`. But
                # `buffer.copy_(input)` puts values from the inputs into a storage that had none.
                self._origins.set(storage, _Origin(origin.made_at, is_from_input))
            elif any(storage is one for one in argument_storages):
                # An argument's storage has no origin only if the argument is an outside tensor.
                # The output is a view of that tensor, such as `weight.t()`, and is outside too.
                continue
            else:  # the operation has made a new storage
                self._origins.set(storage, _Origin(operation, is_from_input))

    def _is_any_from_input(self, storages: list[object]) -> bool:
        for storage in storages:
            origin = self._origins.get(storage)
            if origin is not None and origin.is_from_input:
                return True
        return False

    def run_layer(self, forward: Any, modules: list[nn.Module]) -> Any:
        """Run one cached layer, and raise if it has a side effect, which a hit would skip.

        The layer must not write to a tensor that it did not make, or keep a tensor that it computed
        from the inputs. `modules` are the cached modules. They may keep scratch tensors, which they
        never read again.
        """
        first_of_layer = len(self.operations) + 1
        self._first_writable_operation = first_of_layer
        output = forward()
        if self._has_survivors(output, modules, made_since=first_of_layer):
            raise PermanentBypass(why.LEAVES_A_TENSOR_BEHIND)
        # The code between the layers may write to anything that the run has made.
        self._first_writable_operation = _FIRST_OPERATION
        return output

    def has_left_behind(
        self, output: object, modules: list[nn.Module], *, include_inputs: bool
    ) -> bool:
        """Whether a tensor that the run computed from its inputs still exists, beside `output`.

        Such a tensor was kept on the side, as by `self.features = x + 1`, and a hit would not
        update it. The scratch tensors of `modules`, which are never read again, do not count.

        With `include_inputs`, an input that still exists counts too. The caller must then have
        dropped its own references to the inputs.
        """
        made_since = _INPUT if include_inputs else _FIRST_OPERATION
        return self._has_survivors(output, modules, made_since=made_since)

    def _has_survivors(self, output: object, modules: list[nn.Module], *, made_since: int) -> bool:
        """Whether any storage with values from the inputs is still alive.

        Only storages that operation number `made_since` or a later operation has made count. The
        storages of `output` do not count. Nor do those of scratch tensors, which one of `modules`
        keeps from its last call but never reads again.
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
