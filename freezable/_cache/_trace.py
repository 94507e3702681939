"""Watching the operations of one run: what they compute, and what else they do."""

import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._model._digest import digest
from .._model._tensors import tensors_in
from .._questions import Question
from .._torch._autograd import TorchDispatchMode, has_storage, written_by
from ._batches import is_plain
from ._reasons import Bypass, Uncacheable


@Question
def scratch_of(module: nn.Module) -> list[Tensor]:
    """The tensors from its last call that a module still holds, but that nothing reads again."""
    return []


class _Memory(NamedTuple):
    """A storage that the run has made or was given. `ref` dies with its last tensor."""

    ref: weakref.ref[Any]
    #: How many operations had begun when it was made, which is 0 for an input.
    time: int
    is_from_input: bool


class Trace(TorchDispatchMode):
    """Records each operation, and stops the run before one that a hit could not leave out.

    A passive trace lets everything run, and serves only for `check_left_behind`.
    """

    def __init__(self, inputs: Iterable[Tensor], *, is_passive: bool = False) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._is_passive = is_passive
        #: Each operation with its constants, and with the origin of its tensors.
        self.operations: list[object] = []
        #: The tensors from outside that the run has read, by their ids.
        self.read: dict[int, Tensor] = {}
        self.dtypes: set[torch.dtype] = set()
        #: Writes to anything that is older than this stop the run.
        self.start = 1
        self._memory: dict[int, _Memory] = {}
        #: Those tensors and the views of them, each with a number that is the same in every run.
        self._outside: dict[int, tuple[int, Tensor]] = {}
        self._inputs = {id(_storage(tensor)): i for i, tensor in enumerate(inputs)}
        for tensor in inputs:
            self._note(tensor, True)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors: list[Tensor] = []
        # `torch.tensor` hands its new tensor to this operation, and the run may then write to it.
        is_literal = func is torch.ops.aten.lift_fresh.default
        words = digest(args[0]) if is_literal else self._describe([*args, *kwargs.items()], tensors)
        self.operations.append((str(func), words))
        for tensor in () if self._is_passive else written_by(func, args, kwargs):
            if not (memory := self._find(tensor)) or memory.time < self.start:
                raise Uncacheable(
                    "it changes its arguments or another tensor that it did not make, which a hit "
                    "would not do. Have it work on a copy"
                )
        result = func(*args, **kwargs)
        is_from_input = any(memory.is_from_input for memory in map(self._find, tensors) if memory)
        for output in result if isinstance(result, list | tuple) else [result]:
            if not isinstance(output, Tensor):
                continue
            self.dtypes.add(output.dtype)
            if self._find(output) or all(_storage(output) is not _storage(t) for t in tensors):
                self._note(output, is_from_input)
            else:
                self._outside.setdefault(id(output), (len(self._outside), output))
        return result

    def _describe(self, value: Any, tensors: list[Tensor]) -> object:
        if isinstance(value, list | tuple):
            return [self._describe(item, tensors) for item in value]
        if isinstance(value, torch.Generator) and not self._is_passive:
            raise Uncacheable(DRAWS_NUMBERS)
        if not isinstance(value, Tensor):
            return value if is_plain(value) else type(value).__name__
        tensors.append(value)
        memory = self._find(value)
        if value.requires_grad and not self._is_passive and (torch.is_grad_enabled() or not memory):
            raise Bypass("it reads a tensor that requires a gradient")
        if memory:
            where = memory.time or self._inputs[id(_storage(value))] - len(self._inputs)
            is_dense = has_storage(value) and not value.is_nested
            return where, is_dense and (*value.shape, *value.stride(), value.storage_offset())
        if id(value) not in self._outside:
            self._outside[id(value)], self.read[id(value)] = (len(self._outside), value), value
        return "outside", self._outside[id(value)][0]

    def _find(self, tensor: Tensor) -> _Memory | None:
        memory = self._memory.get(id(storage := _storage(tensor)))
        return memory if memory and memory.ref() is storage else None

    def _note(self, tensor: Tensor, is_from_input: bool) -> None:
        storage = _storage(tensor)
        memory = self._find(tensor) or _Memory(weakref.ref(storage), len(self.operations), False)
        self._memory[id(storage)] = memory._replace(is_from_input=True) if is_from_input else memory

    def check_left_behind(self, since: int, output: object, modules: list[nn.Module]) -> None:
        """Refuse if anything but `output` is still alive that was computed from the input."""
        alive = {k for k, m in self._memory.items() if m.is_from_input and m.time >= since}
        alive = {key for key in alive if self._memory[key].ref() is not None}
        alive -= {id(_storage(tensor)) for tensor in tensors_in(output)}
        if alive and alive - {id(_storage(t)) for module in modules for t in scratch_of(module)}:
            raise Uncacheable(
                "it leaves behind a tensor that it computed from its input, which a hit would not "
                "do. Return that tensor instead. A decoder may need use_cache=False"
            )


DRAWS_NUMBERS = (
    "it draws random numbers, or another thread does so meanwhile. Freeze all that comes before "
    "the cached layers, cache a part that draws none, or give that thread its own generator"
)


def _storage(tensor: Tensor) -> object:
    return tensor.untyped_storage() if has_storage(tensor) else tensor
