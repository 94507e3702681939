"""One gradient vector over the parameters' own gradients, which remain the truth.

Autograd, DDP and `zero_grad` all work on `p.grad` as usual. Only when the vector is asked for are
those gradients copied into it, and each `p.grad` pointed at its part.
"""

import operator
import weakref
from collections.abc import Callable

import torch
from torch import Tensor

from ._layout import Layout

_COPY_BATCH = 1 << 20  # elements; each batch's old gradients are freed before the next is copied


class Gradients:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._buffer: Tensor | None = None
        self._views: list[Tensor] = []
        self._lent: Callable[[], Tensor | None] = lambda: None
        #: Which parameters had a gradient at the last `gather`.
        self.active: list[bool] = []

    def _allocate(self, grads: list[Tensor | None]) -> Tensor:
        # Whoever keeps `flat.grad` across a `zero_grad()` expects it to keep its values.
        taken = self._lent() is not None and not any(map(operator.is_, grads, self._views))
        if self._buffer is None or taken:
            layout = self._layout
            with torch.inference_mode(False):
                self._buffer = buffer = layout.vector.new_zeros(layout.size)
                self._views = [buffer.as_strided(p.shape, p.stride, p.start) for p in layout.places]
            self._lent = lambda: None
        return self._buffer

    def gather(self) -> Tensor | None:
        """Bring the vector up to date. Parameters with no gradient read as zeros."""
        params = self._layout.params
        grads = [param.grad for param in params]
        self.active = [grad is not None for grad in grads]
        if not any(self.active):
            return None
        if self._views and all(map(operator.is_, grads, self._views)):
            return self._buffer
        buffer = self._allocate(grads)
        with torch.no_grad():
            if len(buffer) <= _COPY_BATCH:
                self._adopt(range(len(params)), grads)
                return buffer
            first = 0
            for i, place in enumerate(self._layout.places):
                if (
                    i == len(params) - 1
                    or place.end - self._layout.places[first].start > _COPY_BATCH
                ):
                    self._adopt(range(first, i + 1), grads)
                    first = i + 1
        return buffer

    def _adopt(self, batch: range, grads: list[Tensor | None]) -> None:
        targets, sources, unused = [], [], []
        for i in batch:
            grad, view = grads[i], self._views[i]
            if grad is None:
                unused.append(view)
            elif grad is not view:
                targets.append(view)
                sources.append(grad.to_dense() if grad.is_sparse else grad)
                self._layout.params[i].grad, grads[i] = view, None
        if targets:
            torch._foreach_copy_(targets, sources)
        if unused:
            torch._foreach_zero_(unused)

    def lend(self) -> Tensor | None:
        """The vector for a user, as an alias whose lifetime shows whether they still have it."""
        buffer = self.gather()
        if buffer is None:
            return None
        lent = self._lent()
        if lent is None:
            lent = buffer.detach()
            self._lent = weakref.ref(lent)
        return lent

    def assign(self, vector: Tensor | None) -> None:
        """Give each trainable parameter its part of `vector`, or clear all gradients."""
        params = self._layout.params
        if vector is not None and vector is self._lent() and vector is self.lend():
            return  # `flat.grad *= 2`
        for param in params:
            param.grad = None
        if vector is not None:
            self.add(vector)

    @torch.no_grad()
    def add(self, vector: Tensor) -> None:
        """Accumulate `vector` into the gradients of the trainable parameters."""
        for param, place in zip(self._layout.params, self._layout.places):
            if param.requires_grad:
                part = place.view(vector)
                param.grad = part.clone() if param.grad is None else part + param.grad
