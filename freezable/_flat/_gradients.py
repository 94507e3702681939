"""One gradient vector over the parameters' own gradients, which remain the truth.

Autograd, DDP and `zero_grad` all work on `p.grad` as usual. Those gradients are then copied into
the vector, at the latest when it is asked for, and each `p.grad` is pointed at its part.
"""

import functools
import operator
import weakref
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from ._layout import Layout

#: A gradient this large is copied as soon as autograd has made it, while it is still in the cache,
#: and its memory serves the next one. For smaller ones a hook costs more than it saves.
_COPY_EARLY_FROM = 1 << 15


class Gradients:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._buffer: Tensor | None = None
        self._views: list[Tensor] = []
        self._lent: Callable[[], Tensor | None] = lambda: None
        #: Which parameters had a gradient at the last `gather`.
        self.active: list[bool] = []
        for i, param in enumerate(layout.params):
            if param.numel() >= _COPY_EARLY_FROM:
                copy = functools.partial(_copy_early, weakref.ref(self), i)
                flag, param.requires_grad = param.requires_grad, True  # else torch refuses a hook
                hook = param.register_post_accumulate_grad_hook(copy)  # type: ignore[no-untyped-call]
                param.requires_grad = flag
                weakref.finalize(self, hook.remove)

    def _allocate(self) -> Tensor:
        layout = self._layout
        # Whoever keeps `flat.grad` across a `zero_grad()` expects it to keep its values.
        if self._buffer is None or (
            self._lent() is not None
            and not any(param.grad is view for param, view in zip(layout.params, self._views))
        ):
            with torch.inference_mode(False):
                self._buffer = buffer = layout.vector.new_zeros(layout.size)
                self._views = [buffer.as_strided(p.shape, p.stride, p.start) for p in layout.places]
            self._lent = lambda: None
        return self._buffer

    def gather(self) -> Tensor | None:
        """Bring the vector up to date. Parameters with no gradient read as zeros."""
        grads = [param.grad for param in self._layout.params]
        self.active = [grad is not None for grad in grads]
        if not any(self.active):
            return None
        if not self._views or not all(map(operator.is_, grads, self._views)):
            self._allocate()
            self._adopt(zip(self._layout.params, grads, self._views))
        return self._buffer

    def copy_early(self, i: int, param: Tensor) -> None:
        grad = param.grad
        if grad is not None and not grad.requires_grad and self._layout.is_in_place(i):
            self._allocate()
            self._adopt([(param, grad, self._views[i])])

    @torch.no_grad()
    def _adopt(self, triples: Iterable[tuple[Tensor, Tensor | None, Tensor]]) -> None:
        targets, sources, unused = [], [], []
        for param, grad, view in triples:
            if grad is None:
                unused.append(view)
            elif grad is not view:
                param.grad = view
                targets.append(view)
                sources.append(grad.to_dense() if grad.is_sparse else grad)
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


def _copy_early(reference: Callable[[], Gradients | None], i: int, param: Tensor) -> None:
    if gradients := reference():
        gradients.copy_early(i, param)
