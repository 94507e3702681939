"""One gradient vector over the parameters' own gradients, which remain the truth.

Autograd, DDP and `zero_grad` all work on `p.grad` as usual. We copy those gradients into the vector
when the vector is read, or sooner, and make each `p.grad` a view of its part of the vector.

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

#: A gradient this large is copied as soon as autograd has made it. It is then still in the cache,
#: and its memory can serve the next gradient. For smaller gradients a hook costs more than it
#: saves.
_MIN_SIZE_TO_COPY_EARLY = 1 << 15


class _Buffer:
    """The gradient vector's memory, and the views of it that users get to see.

    `_memory` and its `_parts` are never given out, so they stay as they are whatever users do.
    """

    def __init__(self, layout: Layout) -> None:
        with torch.inference_mode(False):  # inference tensors would refuse later writes
            self._memory = layout.vector.new_zeros(layout.size)
            self._parts = [
                self._memory.as_strided(place.shape, place.stride, place.start)
                for place in layout.places
            ]
        self._addresses = list(map(Tensor.data_ptr, self._parts))
        self._make_views()

    def _make_views(self) -> None:
        """Make the tensors that users get: `vector` for the whole, and `views` for the parts."""
        # `detach` makes a new tensor object over the same memory.
        with torch.inference_mode(False):
            self.vector = self._memory.detach()
            self.views = list(map(Tensor.detach, self._parts))
        #: Which views have been a parameter's gradient, so that a user may have kept them.
        self.was_given_out = [False] * len(self.views)

    def would_overwrite_old_gradient(self, grads: list[Tensor | None], span: slice) -> bool:
        """Whether copying `grads` into `span` would overwrite a gradient that a user may have kept.

        That is so if a view was once a parameter's gradient, and the parameter now has another
        gradient or none, as after `zero_grad()`.
        """
        for grad, view, was_given_out in zip(grads, self.views[span], self.was_given_out[span]):
            if was_given_out and grad is not view:
                return True
        return False

    def try_to_reclaim(self) -> bool:
        """Return whether the memory is free to overwrite, because nobody else has a view of it.

        To find out, we drop `vector` and `views`, count the tensors that still share the memory,
        and then make new views. Any tensor in that count besides `_memory` and `_parts` is still in
        use: a user has kept it, or it is a parameter's `grad`.
        """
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
        """Replace each view in `span` that `param.grad.data = ...` has moved off the memory.

        The moved view stays the parameter's `grad`, and so is later copied in like a new gradient.
        """
        addresses_now = list(map(Tensor.data_ptr, self.views[span]))
        if addresses_now == self._addresses[span]:  # the usual case, which needs no Python loop
            return
        for i, address in enumerate(addresses_now, start=span.start):
            if address != self._addresses[i]:
                self.views[i] = self._parts[i].detach()

    def adopt(self, params: Sequence[Tensor], grads: list[Tensor | None], span: slice) -> None:
        """Copy each gradient into its view in `span`, and make that view the parameter's `grad`.

        A parameter with no gradient stays without one, and its view is zeroed.
        """
        targets = []
        sources = []
        unused = []
        for i, param, grad in zip(range(span.start, span.stop), params, grads):
            view = self.views[i]
            if grad is None:
                unused.append(view)
            elif grad is not view:
                self.was_given_out[i] = True
                param.grad = view
                targets.append(view)
                sources.append(grad.to_dense() if grad.is_sparse else grad)
        with torch.no_grad():
            if targets:
                torch._foreach_copy_(targets, sources)
            if unused:
                torch._foreach_zero_(unused)


class Gradients:
    """The gradient of one flat parameter."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._buffer: _Buffer | None = None
        #: For each parameter, whether it had a gradient when the whole vector was last gathered.
        self.had_gradient = [False] * len(layout.params)
        # Give each large parameter a hook that calls `copy_early` once its gradient is ready.
        # One handle removes all the hooks when this object is freed.
        handle = Handle()
        for i, param in enumerate(layout.params):
            if param.numel() >= _MIN_SIZE_TO_COPY_EARLY:
                hook = functools.partial(_copy_early_hook, weakref.ref(self), i)
                add_gradient_hook(param, handle, hook)
        weakref.finalize(self, handle.remove)

    def gather_into_vector(self) -> Tensor | None:
        """Copy any new gradients of the parameters into the vector, and return the vector.

        This also updates `had_gradient`. A parameter with no gradient reads as zeros. If no
        parameter has a gradient, this changes nothing and returns None.
        """
        params = self._layout.params
        has_gradient = [param.grad is not None for param in params]
        if not any(has_gradient):
            return None
        self.had_gradient = has_gradient
        return self._move_into_buffer(slice(0, len(params))).vector

    def copy_early(self, i: int, param: Tensor) -> None:
        """Move the new gradient of parameter number `i` into the vector, during backward."""
        grad = param.grad
        if grad is None:
            return
        if grad.requires_grad:  # it is from `create_graph=True`, and a copy would lose its graph
            return
        # Skip a parameter whose data has left the flat parameter, as after `model.double()`. Its
        # gradient may no longer have the vector's dtype or device.
        if self._layout.still_has_param(i):
            self._move_into_buffer(slice(i, i + 1))

    def _move_into_buffer(self, span: slice) -> _Buffer:
        """Copy the gradients of `layout.params[span]` into the buffer, and return the buffer.

        The buffer may have to be replaced first. Gradients outside `span` then stay valid in the
        old buffer, and the next `gather_into_vector` copies them over.
        """
        params = self._layout.params[span]
        grads = [param.grad for param in params]
        buffer = self._repaired_buffer(span)
        all_are_in_buffer = all(map(operator.is_, grads, buffer.views[span]))
        if all_are_in_buffer:
            return buffer

        if buffer.would_overwrite_old_gradient(grads, span):
            buffer = self._reclaim_or_replace(buffer)
        buffer.adopt(params, grads, span)
        return buffer

    def _repaired_buffer(self, span: slice) -> _Buffer:
        """Make the buffer if there is none, and catch up with any `grad.data = ...` in `span`."""
        if self._buffer is None:
            self._buffer = _Buffer(self._layout)
        self._buffer.reattach_vector()
        self._buffer.replace_moved_views(span)
        return self._buffer

    def _reclaim_or_replace(self, buffer: _Buffer) -> _Buffer:
        """Return a buffer that is safe to overwrite: `buffer`, or a new one if a user has a view.

        A user who keeps a gradient across a `zero_grad()` expects it to keep its values.
        """
        is_free = buffer.try_to_reclaim()
        if is_free:
            return buffer
        self._buffer = _Buffer(self._layout)
        return self._buffer

    def assign(self, vector: Tensor | None) -> None:
        """Give each trainable parameter its part of `vector`, or clear all gradients."""
        if self._gather_and_check_is_current(vector):
            return  # `flat.grad *= 2` has worked in place, and now assigns the same vector
        for param in self._layout.params:
            param.grad = None
        if vector is not None:
            self.add(vector)
            self._drop_zeros_that_meant_no_gradient()

    def _gather_and_check_is_current(self, vector: Tensor | None) -> bool:
        """Whether `vector` is the very tensor that reading `flat.grad` would return now.

        Only a gather can tell, since the buffer's vector may be out of date. Say that a user keeps
        `old = flat.grad`, calls `zero_grad()` and `backward()`, and then sets `flat.grad = old`.
        The buffer's vector may still be `old`, although the parameters have new gradients. The
        gather must not overwrite `old`, so it makes a new vector, and the result is False.
        """
        if self._buffer is None or vector is not self._buffer.vector:
            return False
        return self.gather_into_vector() is vector

    def _drop_zeros_that_meant_no_gradient(self) -> None:
        """After `flat.grad = flat.grad / 2`, leave a parameter that had no gradient with none.

        That parameter's part of the vector read as zeros. If the zeros became its gradient, the
        optimizer would step the parameter, and weight decay would move it.
        """
        # A read of `flat.grad` that returns a vector sets at least one of these flags. If none is
        # set, the user built the vector from scratch, and its zeros are meant as gradients.
        if not any(self.had_gradient):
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


def _copy_early_hook(reference: Callable[[], Gradients | None], i: int, param: Tensor) -> None:
    """The gradient hook of parameter number `i`, which calls `Gradients.copy_early`.

    `reference` is weak, so that the model does not keep the gradient vector alive.
    """
    gradients = reference()
    if gradients:
        gradients.copy_early(i, param)
