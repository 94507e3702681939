"""Watching the operations of one run: what they compute, and what else they do.

A module's output may depend on a global, a closure or a patched function, which no look at its
attributes would find. The operators that it runs, with their constants, show all of those. They
also show what a hit would leave out: a write to an outside tensor, or a result kept on the side.

A *hit* is a call that the cache answers from stored outputs, without running the cached layers.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdRef

from ..._torch.extension_points import extension_point
from ..._torch.private.autograd import has_storage, written_by
from ..._torch.private.operators import ThreadSafeMode
from ..._torch.tensors import tensors_in
from ..hashes.digest import digest
from .batches import COMMON, PLAIN
from .reasons import LEAVES, RANDOM, WRITES, Bypass, Uncacheable


@extension_point
def scratch_of(module: nn.Module) -> list[Tensor]:
    """The tensors from its last call that a module still holds, but that nothing reads again."""
    return []


class _Notes:
    """A value for each of some objects, which it does not keep alive.

    torch's `WeakIdKeyDictionary` makes a new reference for each look-up, which doubles the time
    that a trace takes.
    """

    def __init__(self) -> None:
        self._entries: dict[int, tuple[Any, Any]] = {}

    def get(self, subject: object, default: Any = None) -> Any:
        entry = self._entries.get(id(subject))
        if entry is None:
            return default
        ref, value = entry
        if ref() is not subject:  # it may have the id of one that is gone
            return default
        return value

    def set(self, subject: object, value: object) -> None:
        self._entries[id(subject)] = WeakIdRef(subject), value

    def of_the_living(self) -> dict[int, Any]:
        """The values of the objects that still exist, by their ids."""
        return {key: value for key, (ref, value) in self._entries.items() if ref() is not None}


#: The note for a storage from outside the run.
_OUTSIDE = (0, False)


def _call(func: Any, args: Any, kwargs: Any) -> Any:
    return func(*args, **kwargs)


class Trace(ThreadSafeMode):  # type: ignore[no-untyped-call]
    """Records each operation, and stops the run before one that a hit could not leave out.

    A passive trace lets everything run, and serves only for `has_left_behind`. `execute` gives
    the result of an operation for its arguments.
    """

    def __init__(
        self,
        inputs: list[Tensor],
        *,
        is_passive: bool = False,
        execute: Callable[[Any, Any, Any], Any] = _call,
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._execute = execute
        self._is_strict = not is_passive
        self._has_grad = torch.is_grad_enabled()
        #: Each operation with its constants, and with the numbers of its tensors.
        self.operations: list[tuple[str, object]] = []
        #: The tensors from outside that the run has read, by their ids.
        self.read: dict[int, Tensor] = {}
        self.dtypes: set[torch.dtype] = set()
        #: A write to a storage that is older than this stops the run.
        self._start = 1
        #: Each tensor's number, which is the same in every run: `(n, i)` for output i of the nth
        #: operation, `(0, i)` for an input, and `(-1, i)` for a tensor from outside.
        self._numbers = _Notes()
        #: For each storage that the run was given or has made, how many operations had begun by
        #: then, and whether its values come from the input. These are plain tuples, for speed.
        self._storages = _Notes()
        for i, tensor in enumerate(inputs):
            self._numbers.set(tensor, (0, i))
            self._storages.set(_storage(tensor), (0, True))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # This runs for each operator of each hit, so it is not split into further calls.
        kwargs = kwargs or {}
        storages: list[object] = []  # those of the arguments, which `_describe` collects
        arguments: object
        # `torch.tensor` hands its new tensor to this operation, and the run may then write to it.
        if func is torch.ops.aten.lift_fresh.default:
            arguments = digest(args[0])
        else:
            arguments = self._describe([args, *kwargs.items()], storages)
        self.operations.append((str(func), arguments))

        if self._is_strict:
            for tensor in written_by(func, args, kwargs):
                made_at, _ = self._storages.get(_storage(tensor), _OUTSIDE)
                if made_at < self._start:
                    raise Uncacheable(WRITES)
        result = self._execute(func, args, kwargs)

        now = len(self.operations)
        is_from_input = any(self._storages.get(one, _OUTSIDE)[1] for one in storages)
        outputs = result if isinstance(result, list | tuple) else [result]
        for i, output in enumerate(outputs):
            if not isinstance(output, Tensor):
                continue
            self._numbers.set(output, (now, i))
            self.dtypes.add(output.dtype)
            storage = _storage(output)
            known = self._storages.get(storage)
            if known:  # a view or an in-place result, whose storage keeps its age
                made_at, _ = known
                self._storages.set(storage, (made_at, is_from_input))
            elif all(storage is not one for one in storages):  # no view of an outside tensor
                self._storages.set(storage, (now, is_from_input))
        return result

    def _describe(self, value: Any, storages: list[object]) -> object:
        """An argument, with a number for each tensor. Their storages are added to `storages`."""
        if type(value) in COMMON:
            return value
        if isinstance(value, list | tuple):
            return [self._describe(item, storages) for item in value]
        if isinstance(value, Tensor):
            return self._number(value, storages)
        if self._is_strict and isinstance(value, torch.Generator):
            raise Uncacheable(RANDOM)
        return value if isinstance(value, PLAIN) else type(value).__name__

    def _number(self, tensor: Tensor, storages: list[object]) -> object:
        """A tensor's number. One from outside gets it, and joins `read`, when it is first used."""
        storage = _storage(tensor)
        storages.append(storage)
        is_own = self._storages.get(storage) is not None
        # A tensor from outside that trains will change, so it counts even under `no_grad`.
        if self._is_strict and tensor.requires_grad and (self._has_grad or not is_own):
            raise Bypass("it reads a tensor that requires a gradient")
        number = self._numbers.get(tensor)
        if number is None and not is_own:
            number = (-1, len(self.read))
            self._numbers.set(tensor, number)
            self.read[id(tensor)] = tensor
        return number

    def run_layer(self, forward: Any, modules: list[nn.Module]) -> Any:
        """Run one cached layer. As a hit skips it, it must have no effect but its output."""
        self._start = len(self.operations) + 1  # the layer may write only to what it makes itself
        output = forward()
        if self.has_left_behind(output, modules, since=self._start):
            raise Uncacheable(LEAVES)
        self._start = 1
        return output

    def has_left_behind(self, output: object, modules: list[nn.Module], *, since: int) -> bool:
        """Whether a tensor that was computed from the input still exists, other than `output`.

        Only those count that were made by operation number `since` or later. 0 includes the inputs.
        """
        alive = {
            key
            for key, (made_at, is_from_input) in self._storages.of_the_living().items()
            if is_from_input and made_at >= since
        }
        alive -= {id(_storage(tensor)) for tensor in tensors_in(output)}
        if not alive:
            return False
        scratch = {id(_storage(tensor)) for module in modules for tensor in scratch_of(module)}
        return bool(alive - scratch)


def _storage(tensor: Tensor) -> object:
    """What stands for a tensor's memory: its storage, or the tensor itself if it has none."""
    return tensor.untyped_storage() if has_storage(tensor) else tensor
