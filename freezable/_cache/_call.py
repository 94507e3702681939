"""One call of a cached module, and computing it under watch for what a hit could not repeat."""

import functools
import hashlib
import math
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from .._model._random import random_state
from ._batches import Batch, Layout, Uncacheable
from ._identity import Identity, Live, check_frozen


class Call:
    def __init__(
        self, module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any
    ) -> None:
        self.start = time.perf_counter()
        check_frozen(module)
        unread = {name: kwargs[name] for name in ("num_items_in_batch",) if name in kwargs}
        kwargs = {name: value for name, value in kwargs.items() if name not in unread}
        self._module, self._forward = module, functools.partial(forward, **unread)
        self.inputs = inputs = Batch((args, kwargs), "arguments have")
        if any(tensor.requires_grad for tensor in inputs.tensors):
            raise Live
        if not inputs.size:
            if any(inputs.is_batched):  # an empty batch
                raise Live
            raise Uncacheable("it was called with no batch. Pass the samples as a tensor")
        identity = Identity(module)
        self.owner, self.samples, self._form = identity.hash, inputs.keys(), inputs.form()

        tensors = [*inputs.tensors, *identity.tensors]
        self._accelerators = sorted({t.device for t in tensors if not t.is_cpu}, key=str)
        autocast = {
            kind: torch.get_autocast_dtype(kind)
            for kind in ["cpu", *(device.type for device in self._accelerators)]
            if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
        }
        self._context = self.owner + self._form + repr(autocast).encode()
        #: What the calls that one check vouches for have in common. The order of an input in memory
        #: changes no value, but the output follows it.
        self.combination = (self._context, inputs.orders(), *self._accelerators)

        dtypes = {torch.float64, *autocast.values(), *(t.dtype for t in tensors)}
        if self._accelerators:  # they may round float32 to the digits of float16
            dtypes.add(torch.float16)
        coarsest = max(torch.finfo(d).eps for d in dtypes if d.is_floating_point)
        #: The precision that the module computes in. Weights of 8 bits are widened first.
        self.epsilon = min(coarsest, torch.finfo(torch.bfloat16).eps)
        #: The output for the whole batch, once there is one.
        self.outputs: list[Any] = []
        #: How many samples were served, and how long the whole batch took if it was computed.
        self.hits, self.seconds = 0, math.inf

    def keys(self, layout: Layout) -> list[bytes]:
        return [hashlib.sha256(self._context + layout.form + s).digest() for s in self.samples]

    def compute(self, samples: list[int] | None = None) -> tuple[Layout, list[bytes]]:
        """Run the module on the whole batch or on these samples. Returns the bytes of each."""
        args, kwargs = self.inputs.value if samples is None else self.inputs.take(samples)
        before, start = random_state(self._accelerators), time.perf_counter()
        value = self._forward(*args, **kwargs)
        if samples is None:
            self.outputs.append(value)
            for device in self._accelerators:
                torch.empty(1, device=device).cpu()  # waits for the device
            self.seconds = time.perf_counter() - start
        if random_state(self._accelerators) != before:
            raise Uncacheable(
                "it draws random numbers in eval mode, or another thread does so meanwhile. Cache "
                "the part that draws none, or give that thread a generator of its own"
            )
        after = Batch((args, kwargs), "arguments have")
        if after.size == 1 and len(after.tensors) == len(self.inputs.tensors):
            after.is_batched = self.inputs.is_batched  # a shared tensor may have one row too
        keys = self.samples if samples is None else [self.samples[i] for i in samples]
        if after.form() != self._form or after.keys() != keys:
            raise Uncacheable(
                "it changes its arguments, which a hit would not do. Have it work on a copy"
            )
        output = Batch(value, "output has")
        if output.size != len(keys) or not all(output.is_batched):
            raise Uncacheable(
                "its output is not made of tensors that have the batch as their first dimension. "
                "Cache a part whose output is, without a loss or a squeeze() of the batch"
            )
        if any(tensor.requires_grad for tensor in output.tensors):
            raise Uncacheable(
                "its output requires a gradient, although it is frozen. If gradient checkpointing "
                "is the cause, switch that off, or call the module under torch.no_grad()"
            )
        return Layout(output), output.rows()

    def has_changed_the_module(self) -> bool:
        return Identity(self._module).hash != self.owner
