"""Running a module as far as its last cached layer, or without its cached layers.

A module that is cached whole counts as its own only layer.
"""

import functools
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from .._model._tensors import tensors_in
from ._batches import Batch, fill

#: A `forward` with its arguments.
Bound: TypeAlias = "functools.partial[Any]"
#: Stands in for the `forward` of each cached layer, given that layer's number.
Around: TypeAlias = Callable[[int, Bound], Any]


def inputs_of(forward: Bound) -> list[Tensor]:
    return tensors_in([forward.args, forward.keywords])


class Layers(threading.local):
    """Sends the calls of the cached layers to the function that this thread's run has given."""

    _around: Around | None = None

    def __init__(self, layers: Sequence[nn.Module]) -> None:
        self.refs, self._count = [weakref.ref(layer) for layer in layers], 0

    def run(self, forward: Bound, count: int, around: Around) -> Any:
        """Call the module, with `around` in place of its first `count` layers."""
        if not self.refs:
            return around(0, forward)
        self._around, self._count = around, count
        try:
            return forward()
        finally:
            self._around = None

    def forward(
        self, number: int, _: nn.Module, original: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        if torch.compiler.is_compiling() or not (around := self._around) or number >= self._count:
            return original(*args, **kwargs)
        if number == self._count - 1:  # a second pass through the layers has other inputs
            self._around = None
        return around(number, functools.partial(original, *args, **kwargs))


class Skipped:
    """What a layer's output looks like, apart from its shapes."""

    def __init__(self, output: Any) -> None:
        batch = Batch(output, "layers give")
        self.outline, self.kinds = batch.outline, [(t.dtype, t.device) for t in batch.tensors]


class Deferred:
    """The call of a skipped layer, which runs after all if something reads its output."""

    def __init__(self, forward: Bound, device: torch.device, ran: list[bool]) -> None:
        self.forward: Bound | None = forward
        self._ran = ran
        self._placeholders: list[weakref.ref[Tensor]] = []
        kind = device.type
        self._autocast = kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)

    def output(self, looks: Skipped) -> Any:
        tensors = [torch.empty(0, dtype=dtype, device=device) for dtype, device in looks.kinds]
        for tensor in tensors:
            tensor.__class__, vars(tensor)["call"] = _Placeholder, self
        self._placeholders = [weakref.ref(tensor) for tensor in tensors]
        return fill(looks.outline, tensors)

    def run_if_wanted(self) -> None:
        """Turn the placeholders that still exist into ordinary tensors, with the right values."""
        placeholders: list[Any] = [ref() for ref in self._placeholders]
        if self.forward is None or all(tensor is None for tensor in placeholders):
            return
        _resolve(inputs_of(self.forward))
        with torch.autocast(*self._autocast):
            values, self.forward = Batch(self.forward(), "layers give").tensors, None
        self._ran.append(True)
        for tensor, value in zip(placeholders, values, strict=True):
            if tensor is not None:
                tensor.__class__ = Tensor
                tensor.data = value
                del tensor.call


class _Placeholder(Tensor):
    """Stands for an output of a skipped layer. Any use but these few has it computed."""

    _KNOWN = tuple(getattr(Tensor, name).__get__ for name in ("dtype", "device", "requires_grad"))

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in cls._KNOWN:
            return super().__torch_function__(func, types, args)  # type: ignore[no-untyped-call]
        _resolve(tensors_in([args, kwargs]))
        return func(*args, **kwargs or {})


def _resolve(tensors: list[Tensor]) -> None:
    for tensor in tensors:
        if isinstance(tensor, _Placeholder):
            vars(tensor)["call"].run_if_wanted()
