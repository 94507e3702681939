"""One gradient vector over the parameters' own gradients, which remain the truth.

Autograd, DDP and `zero_grad` all work on `p.grad` as usual. Those gradients are then copied into
the vector, at the latest when it is asked for, and each `p.grad` is pointed at its part.

The `Layout` lists the parameters, and each one's *place*: where its part lies in the vector.
"""

import functools
import operator
import weakref
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..._core.record import record_of
from ..._torch.hooks import Handle, add_gradient_hook
from ..._torch.private.autograd import has_other_users
from .layout import Layout

#: A gradient this large is copied as soon as autograd has made it, while it is still in the cache,
#: and its memory serves the next one. For smaller ones a hook costs more than it saves.
_MIN_SIZE_TO_COPY_EARLY = 1 << 15


class _Buffer:
    """The gradient vector's memory, and the views of it that users get to see.

    `_memory` and its `_parts` are never given out, so they stay as they are whatever users do.
    """

    def __init__(self, layout: Layout) -> None:
        with torch.inference_mode(False):
            self._memory = layout.vector.new_zeros(layout.size)
            self._parts = [
                self._memory.as_strided(place.shape, place.stride, place.start)
                for place in layout.places
            ]
        self._addresses = list(map(Tensor.data_ptr, self._parts))
        self._make_views()

    def _make_views(self) -> None:
        """Make the tensors that users get: `vector` for the whole, and `views` for the parts."""
        with torch.inference_mode(False):
            self.vector, *self.views = map(Tensor.detach, [self._memory, *self._parts])
        #: Which views have been a parameter's gradient, so that a user may have kept them.
        self.was_given_out = [False] * len(self.views)

    def would_overwrite_old_gradient(self, grads: list[Tensor | None], span: slice) -> bool:
        """Whether a view in `span` was given out as a gradient, and is not the one in `grads`."""
        for grad, view, was_given_out in zip(grads, self.views[span], self.was_given_out[span]):
            if was_given_out and grad is not view:
                return True
        return False

    def try_to_reclaim(self) -> bool:
        """Replace the views by new ones, and return whether nobody else still has the memory."""
        # With our views gone, any user besides `_memory` and `_parts` is a view that someone kept.
        del self.vector, self.views
        own_tensors = 1 + len(self._parts)
        is_free = not has_other_users(self._memory, own_tensors)
        self._make_views()
        return is_free

    def reattach_vector(self) -> None:
        """If `flat.grad.data = ...` has moved the vector off the memory, bring its values back."""
        if self.vector.data_ptr() != self._memory.data_ptr():
            self._memory.copy_(self.vector)
            self.vector.data = self._memory

    def replace_moved_views(self, span: slice) -> None:
        """Make a new view for each in `span` that `param.grad.data = ...` has moved off the memory.

        The old one stays the parameter's `grad`, and so is copied in as any new gradient is.
        """
        addresses_now = list(map(Tensor.data_ptr, self.views[span]))
        if addresses_now == self._addresses[span]:  # the usual case, which needs no Python loop
            return
        for i, address in enumerate(addresses_now, start=span.start):
            if address != self._addresses[i]:
                self.views[i] = self._parts[i].detach()


class Gradients:
    """The gradient of one flat parameter."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._buffer: _Buffer | None = None
        #: For each parameter, whether it had a gradient when its part was last brought up to date.
        self.had_gradient = [False] * len(layout.params)
        hooks = Handle()
        for i, param in enumerate(layout.params):
            if param.numel() >= _MIN_SIZE_TO_COPY_EARLY:
                hook = functools.partial(_copy_early_hook, weakref.ref(self), i)
                add_gradient_hook(param, hooks, hook)
        weakref.finalize(self, hooks.remove)

    def update_vector(self) -> Tensor | None:
        """Bring the vector and `had_gradient` up to date, and return the vector.

        A parameter with no gradient reads as zeros. If none has one, this only returns None.
        """
        params = self._layout.params
        if all(param.grad is None for param in params):
            return None
        return self._move_into_buffer(slice(0, len(params))).vector

    def copy_early(self, i: int, param: Tensor) -> None:
        """Move the new gradient of parameter number `i` into the vector, during backward."""
        grad = param.grad
        if grad is None:
            return
        if grad.requires_grad:  # it is from `create_graph=True`, and a copy would lose its graph
            return
        if self._layout.still_has_param(i):
            self._move_into_buffer(slice(i, i + 1))

    def _move_into_buffer(self, span: slice) -> _Buffer:
        """Copy the gradients of `layout.params[span]` in, and point each `grad` at its part."""
        params = self._layout.params[span]
        grads = [param.grad for param in params]
        buffer = self._repaired_buffer(span)
        all_are_in_buffer = all(map(operator.is_, grads, buffer.views[span]))
        if all_are_in_buffer:
            self.had_gradient[span] = [True] * len(params)
            return buffer

        if buffer.would_overwrite_old_gradient(grads, span):
            buffer = self._reclaim_or_replace(buffer)
        has_gradient = [grad is not None for grad in grads]
        self.had_gradient[span] = has_gradient
        buffer.was_given_out[span] = has_gradient
        _move_into_views(params, grads, buffer.views[span])
        return buffer

    def _repaired_buffer(self, span: slice) -> _Buffer:
        """Make the buffer if there is none, and catch up with any `grad.data = ...` in `span`."""
        if self._buffer is None:
            self._buffer = _Buffer(self._layout)
        self._buffer.reattach_vector()
        self._buffer.replace_moved_views(span)
        return self._buffer

    def _reclaim_or_replace(self, buffer: _Buffer) -> _Buffer:
        """Return a buffer that is safe to overwrite: this one, unless someone has a view of it.

        Whoever keeps a gradient across a `zero_grad()` expects it to keep its values.
        """
        is_free = buffer.try_to_reclaim()
        if is_free:
            return buffer
        self._buffer = _Buffer(self._layout)
        return self._buffer

    def assign(self, vector: Tensor | None) -> None:
        """Give each trainable parameter its part of `vector`, or clear all gradients."""
        # `flat.grad *= 2` works in place and then assigns our own vector, which leaves nothing to
        # do. But one that was kept from before the gradients changed is assigned as any other is.
        if self._buffer is not None and vector is self._buffer.vector:
            current_vector = self.update_vector()
            if vector is current_vector:
                return
        for param in self._layout.params:
            param.grad = None
        if vector is not None:
            self.add(vector)
            self._drop_zeros_that_meant_no_gradient()

    def _drop_zeros_that_meant_no_gradient(self) -> None:
        """After `flat.grad = flat.grad / 2`, leave a parameter that had no gradient with none.

        Its part of the vector read as zeros, and with those for a gradient weight decay would
        move it.
        """
        if not any(self.had_gradient):  # no vector has been read, so any zeros are the user's own
            return
        for param, had_gradient in zip(self._layout.params, self.had_gradient):
            if had_gradient or param.grad is None:
                continue
            if not param.grad.any():
                param.grad = None

    @torch.no_grad()
    def add(self, vector: Tensor) -> None:
        """Accumulate `vector` into the gradients of the trainable parameters."""
        for param, place in zip(self._layout.params, self._layout.places):
            if not param.requires_grad:
                continue
            part = place.view(vector)
            param.grad = part.clone() if param.grad is None else part + param.grad
            record = record_of(param)
            if record and record.entry_freezes:
                # Some entries of the parameter are frozen, and this zeroes their gradient.
                record.entry_freezes.protect(param)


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


def _copy_early_hook(reference: Callable[[], Gradients | None], i: int, param: Tensor) -> None:
    """A gradient hook. Its reference is weak, so that the model does not keep the vector alive."""
    gradients = reference()
    if gradients:
        gradients.copy_early(i, param)
