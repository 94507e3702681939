"""One gradient vector over the parameters' own gradients, which remain the truth.

Autograd, DDP and `zero_grad` all work on `p.grad` as usual. Those gradients are then copied into
the vector, at the latest when it is asked for, and each `p.grad` is pointed at its part.

The `Layout` lists the parameters, and each one's *place*: where its part lies in the vector.
"""

import functools
import operator
import weakref
from collections.abc import Callable, Sequence
from itertools import compress

import torch
from torch import Tensor

from ..._core.record import record_of
from ..._torch.hooks import Handle, add_gradient_hook
from ..._torch.private.autograd import has_other_users
from .layout import Layout

#: A gradient this large is copied as soon as autograd has made it, while it is still in the cache,
#: and its memory serves the next one. For smaller ones a hook costs more than it saves.
_COPY_EARLY_FROM = 1 << 15


class _Buffer:
    """The gradient vector's memory, and the views of it that users get to see."""

    def __init__(self, layout: Layout) -> None:
        with torch.inference_mode(False):
            self._memory = layout.vector.new_zeros(layout.size)
            self._parts = [
                self._memory.as_strided(place.shape, place.stride, place.start)
                for place in layout.places
            ]
        self._pointers = list(map(Tensor.data_ptr, self._parts))
        self._make_views()

    def _make_views(self) -> None:
        """Make the tensors that users get: `vector` for the whole, and `views` for the parts."""
        with torch.inference_mode(False):
            self.vector, *self.views = map(Tensor.detach, [self._memory, *self._parts])
        #: Which views have been a parameter's gradient.
        self.given = [False] * len(self.views)

    def reclaim(self) -> bool:
        """Replace the views by new ones, and say whether nobody else still has the memory."""
        # With our views gone, any user besides `_memory` and `_parts` is a view that someone kept.
        del self.vector, self.views
        is_free = not has_other_users(self._memory, 1 + len(self._parts))
        self._make_views()
        return is_free

    def repair(self, parts: range) -> None:
        """Catch up with `grad.data = ...`, which moves a view off the memory.

        This checks the whole vector, and the views of the parameters whose numbers are in `parts`.
        """
        if self.vector.data_ptr() != self._memory.data_ptr():
            self._memory.copy_(self.vector)
            self.vector.data = self._memory
        span = slice(parts.start, parts.stop)
        if list(map(Tensor.data_ptr, self.views[span])) != self._pointers[span]:
            for i in parts:
                if self.views[i].data_ptr() != self._pointers[i]:
                    self.views[i] = self._parts[i].detach()


class Gradients:
    """The gradient of one flat parameter."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._buffer: _Buffer | None = None
        #: Which parameters had a gradient when they were last looked at.
        self.active = [False] * len(layout.params)
        hooks = Handle()
        for i, param in enumerate(layout.params):
            if param.numel() >= _COPY_EARLY_FROM:
                copy = functools.partial(_copy_early, weakref.ref(self), i)
                add_gradient_hook(param, hooks, copy)
        weakref.finalize(self, hooks.remove)

    def gather(self) -> Tensor | None:
        """Bring the vector up to date. Parameters with no gradient read as zeros."""
        params = self._layout.params
        if all(param.grad is None for param in params):
            return None
        return self._adopt(range(len(params))).vector

    def copy_early(self, i: int, param: Tensor) -> None:
        """Move the new gradient of parameter number `i` into the vector, during backward."""
        grad = param.grad
        # A gradient from `create_graph=True` is left alone, as the copy would lose its graph.
        if grad is not None and not grad.requires_grad and self._layout.is_in_place(i):
            self._adopt(range(i, i + 1))

    def _adopt(self, parts: range) -> _Buffer:
        """Copy gradients into the vector, and point each `grad` at its part.

        `parts` has the numbers of the parameters. Each step calls this for all of them, so the
        comparisons use `map` for speed.
        """
        span = slice(parts.start, parts.stop)
        params = self._layout.params[span]
        grads = [param.grad for param in params]
        if self._buffer is None:
            self._buffer = _Buffer(self._layout)
        buffer = self._buffer
        buffer.repair(parts)
        if all(map(operator.is_, grads, buffer.views[span])):  # all are in the vector already
            self.active[span] = [True] * len(parts)
            return buffer

        # Whoever keeps a gradient across a `zero_grad()` expects it to keep its values. So a part
        # that was given out is overwritten only if nobody has it any more.
        would_overwrite = any(
            compress(map(operator.is_not, grads, buffer.views[span]), buffer.given[span])
        )
        if would_overwrite and not buffer.reclaim():
            buffer = _Buffer(self._layout)
            self._buffer = buffer
        has_gradient = [grad is not None for grad in grads]
        self.active[span] = has_gradient
        buffer.given[span] = has_gradient
        _move_into_views(params, grads, buffer.views[span])
        return buffer

    def assign(self, vector: Tensor | None) -> None:
        """Give each trainable parameter its part of `vector`, or clear all gradients."""
        is_ours = self._buffer is not None and vector is self._buffer.vector
        if is_ours and vector is self.gather():
            return  # `flat.grad *= 2` has worked in place, and assigns the same tensor
        for param in self._layout.params:
            param.grad = None
        if vector is None:
            return
        self.add(vector)
        # A parameter with no gradient reads as zeros. If those zeros are assigned back, as in
        # `flat.grad = flat.grad / 2`, it must still have none, or weight decay would move it.
        if any(self.active):
            for param, active in zip(self._layout.params, self.active):
                if not active and param.grad is not None and not param.grad.any():
                    param.grad = None

    @torch.no_grad()
    def add(self, vector: Tensor) -> None:
        """Accumulate `vector` into the gradients of the trainable parameters."""
        for param, place in zip(self._layout.params, self._layout.places):
            if param.requires_grad:
                part = place.view(vector)
                param.grad = part.clone() if param.grad is None else part + param.grad
                record = record_of(param)
                if record and record.entry_freezes:
                    record.entry_freezes.protect(
                        param
                    )  # which zeroes the gradient of frozen entries


def _move_into_views(
    params: Sequence[Tensor], grads: list[Tensor | None], views: list[Tensor]
) -> None:
    """Make each view its parameter's gradient, with the same values. Zero it if there is none."""
    targets = []
    sources = []
    unused = []
    for param, grad, view in zip(params, grads, views):
        if grad is None:
            unused.append(view)
        elif grad is not view:
            param.grad = view
            targets.append(view)
            sources.append(grad.to_dense() if grad.is_sparse else grad)
    with torch.no_grad():
        if targets:
            torch._foreach_copy_(targets, sources)
        if unused:
            torch._foreach_zero_(unused)


def _copy_early(reference: Callable[[], Gradients | None], i: int, param: Tensor) -> None:
    """A gradient hook. Its reference is weak, so that the model does not keep the vector alive."""
    gradients = reference()
    if gradients:
        gradients.copy_early(i, param)
