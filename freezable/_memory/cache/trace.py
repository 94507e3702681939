"""Watching the operations of one run: what they compute, and what else they do."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdRef

from ..._torch.private.autograd import has_storage, written_by
from ..._torch.private.operators import ThreadSafeMode
from ..._torch.questions import Question
from ..._torch.tensors import tensors_in
from ..hashes.digest import digest
from .batches import COMMON, PLAIN
from .reasons import LEAVES, RANDOM, WRITES, Bypass, Uncacheable


@Question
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
        if entry is None or entry[0]() is not subject:  # it may have the id of one that is gone
            return default
        return entry[1]

    def set(self, subject: object, value: object) -> None:
        self._entries[id(subject)] = WeakIdRef(subject), value

    def of_the_living(self) -> dict[int, Any]:
        """The values of the objects that still exist, by their ids."""
        return {key: value for key, (ref, value) in self._entries.items() if ref() is not None}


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
        self._is_strict, self._has_grad = not is_passive, torch.is_grad_enabled()
        #: Each operation with its constants, and with the numbers of its tensors.
        self.operations: list[tuple[str, object]] = []
        #: The tensors from outside that the run has read, by their ids.
        self.read: dict[int, Tensor] = {}
        self.dtypes: set[torch.dtype] = set()
        #: A write to a storage that is older than this stops the run.
        self._start = 1
        #: Each tensor's number, which is the same in every run.
        self._numbers = _Notes()
        #: For each storage that the run was given or has made, how many operations had begun by
        #: then, and whether its values come from the input.
        self._storages = _Notes()
        for i, tensor in enumerate(inputs):
            self._numbers.set(tensor, (0, i))
            self._storages.set(_storage(tensor), (0, True))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, storages = kwargs or {}, list[object]()
        # `torch.tensor` hands its new tensor to this operation, and the run may then write to it.
        is_literal = func is torch.ops.aten.lift_fresh.default
        words = digest(args[0]) if is_literal else self._describe([args, *kwargs.items()], storages)
        self.operations.append((str(func), words))
        for tensor in written_by(func, args, kwargs) if self._is_strict else ():
            if self._storages.get(_storage(tensor), (0,))[0] < self._start:
                raise Uncacheable(WRITES)
        result, now = self._execute(func, args, kwargs), len(self.operations)
        is_from_input = any(self._storages.get(one, (0, False))[1] for one in storages)
        for i, output in enumerate(result if isinstance(result, list | tuple) else [result]):
            if isinstance(output, Tensor):
                self._numbers.set(output, (now, i))
                self.dtypes.add(output.dtype)
                storage = _storage(output)
                known = self._storages.get(storage)
                if known:
                    self._storages.set(storage, (known[0], is_from_input))
                elif all(storage is not one for one in storages):  # no view of an outside tensor
                    self._storages.set(storage, (now, is_from_input))
        return result

    def _describe(self, value: Any, storages: list[object]) -> object:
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
        storages.append(_storage(tensor))
        is_own = self._storages.get(storages[-1]) is not None
        if self._is_strict and tensor.requires_grad and (self._has_grad or not is_own):
            raise Bypass("it reads a tensor that requires a gradient")
        number = self._numbers.get(tensor)
        if number is None and not is_own:
            number = (-1, len(self.read))
            self._numbers.set(tensor, number)
            self.read[id(tensor)] = tensor
        return number

    def run_layer(self, forward: Any, modules: list[nn.Module]) -> Any:
        """A layer that is skipped must do nothing to what its caller has, but give its output."""
        self._start = len(self.operations) + 1
        output = forward()
        if self.has_left_behind(self._start, output, modules):
            raise Uncacheable(LEAVES)
        self._start = 1
        return output

    def has_left_behind(self, since: int, output: object, modules: list[nn.Module]) -> bool:
        """Whether anything but `output` still exists that was since computed from the input."""
        living = self._storages.of_the_living()
        alive = {key for key, (time, is_from) in living.items() if is_from and time >= since}
        alive -= {id(_storage(tensor)) for tensor in tensors_in(output)}
        return bool(alive and alive - {id(_storage(t)) for m in modules for t in scratch_of(m)})


def _storage(tensor: Tensor) -> object:
    return tensor.untyped_storage() if has_storage(tensor) else tensor
