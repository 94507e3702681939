"""The values of one frozen parameter: the exact ones off the device, and a small copy on it.

The exact values are the truth. The small copy is made from them, and never the other way round, so
nothing that goes wrong with it can lose a value. Both are flat, in the order of the parameter's
memory, so a view of the parameter is a range of the flat values with a shape and strides.

A *product* is an operator such as a matrix multiplication or a convolution.
"""

import threading
import weakref

import torch
from torch import Tensor

from ..._torch.private.autograd import has_other_users, in_backward, is_fake
from .host import HostCopy
from .small import HalfCopy, Int8Copy, SmallCopy


class _PassState(threading.local):
    #: How many of the model's `forward` methods this thread is in. The `Keeper` counts them.
    forward_depth = 0


class Policy:
    """What all weights of one `compress_frozen` or `offload_frozen` call share."""

    def __init__(self, small_dtype: torch.dtype | None, folder: str | None) -> None:
        #: The dtype of the small copies. It is None for `offload_frozen`, which makes none.
        self.small_dtype = small_dtype
        #: The folder that the user gave for files of exact values, if any.
        self.folder = folder
        #: Tells each weight whether the current thread is in a forward pass of the model.
        self.pass_state = _PassState()

    @property
    def offloads_to_host_memory(self) -> bool:
        """Whether the call was `offload_frozen`, with no folder for the weights to go to."""
        is_offload = self.small_dtype is None
        return is_offload and self.folder is None


class Weight:
    """One parameter's exact values, and its small copy if the policy asks for one."""

    def __init__(self, values: Tensor, policy: Policy) -> None:
        """Copy the values to host memory or a file, and make the small copy if there is to be one.

        `values` must fill its range of memory without gaps, as `is_dense` checks.
        """
        self.policy, self.dtype, self.device = policy, values.dtype, values.device
        #: The casts that still read these values. Each must make its own copy before a write.
        self.lazy_casts: weakref.WeakSet[LazyCast] = weakref.WeakSet()
        #: Whether the exact values may have changed since the small copy was made.
        self._is_small_stale = False
        #: Whether the latest forward product read the small copy. Its backward pass does the same.
        self._forward_read_small = False
        with torch.inference_mode(False):  # inference tensors would refuse later writes
            flat = values.detach().as_strided((values.numel(),), (1,))
            # A CPU weight or a fake one is never transferred, and on MPS `to_device` blocks.
            transfers_asynchronously = not (flat.is_cpu or flat.is_mps or is_fake(flat))
            # Pinned memory speeds up transfers. An offloaded weight is transferred at every use,
            # whereas a compressed weight mostly uses its small copy, which is on the device.
            self._is_pinned = policy.offloads_to_host_memory and transfers_asynchronously
            self._host = HostCopy(flat, policy.folder, pin=self._is_pinned)
            self.small: SmallCopy | None = None
            if policy.small_dtype is not None:
                self.small = _make_small_copy(flat, policy.small_dtype, _row_length(values))

    @property
    def exact_values(self) -> Tensor:
        """The flat values on the host. Call `prepare_for_write` if anyone may write to them."""
        return self._host.values

    @property
    def tensors_on_device(self) -> list[Tensor]:
        """The tensors that still take memory on the device."""
        return self.small.tensors if self.small else []

    @property
    def in_forward_pass(self) -> bool:
        """Whether this thread is inside a `forward` of the weight's model."""
        return self.policy.pass_state.forward_depth > 0

    def prepare_for_write(self) -> None:
        """Give each lazy cast its own copy of the values, and mark the small copy as stale."""
        for cast in list(self.lazy_casts):
            cast.materialise()
        if self._is_pinned:  # a transfer to the device may still be reading the exact values
            torch.accelerator.synchronize(self.device)
        self._is_small_stale = True

    def read(self, start: int, stop: int) -> Tensor:
        """The exact values of a range, on the device. On a CPU that needs no copy."""
        values = self.exact_values[start:stop]
        # `freezable.measure` can estimate memory under `FakeTensorMode`. Copy fake values even on
        # a CPU, so that the estimate includes the copy that a GPU would need.
        if is_fake(self.exact_values):
            return values.to(self.device, copy=True)
        return self.to_device(values)

    def to_device(self, values: Tensor) -> Tensor:
        """Copy values to the weight's device, on the current stream.

        A non-blocking copy is safe on CUDA. From unpinned memory, CUDA has read the values when the
        call returns, and for pinned memory `prepare_for_write` waits. MPS may go on reading
        unpinned memory after the call, so there the copy blocks.
        """
        return values.to(self.device, non_blocking=self.device.type != "mps")

    def begin_product(self, dtype: torch.dtype) -> SmallCopy | None:
        """Decide which values a product or an embedding look-up in `dtype` reads, and prepare them.

        Returns the small copy, or None for the exact values. If a small copy serves this `dtype`,
        the model's forward pass reads that copy, and a product outside the model reads the exact
        values. A backward pass reads the same values as the latest forward product did.
        """
        if self.small is None:
            return None
        # A half-precision copy serves only products in its own dtype. Even under autocast, some
        # products run in float32, and those read the exact values.
        if isinstance(self.small, HalfCopy) and dtype != self.policy.small_dtype:
            return None

        if self.in_forward_pass:  # this includes one that checkpointing repeats during backward
            self._begin_forward_read(self.small)
            return self.small
        if in_backward():
            return self.small if self._forward_read_small else None
        # Outside both passes, read the exact values. The program may be merging an adapter, and
        # would write the small copy's rounding error into the weight for good.
        if torch.is_grad_enabled():  # this product's backward pass must read the exact values too
            self._forward_read_small = False
        return None

    def _begin_forward_read(self, small: SmallCopy) -> None:
        """Record that a forward pass reads the small copy, and refill the copy if it is stale."""
        self._forward_read_small = True
        # Checkpointing repeats a forward pass during the backward pass. The repeat must read the
        # same values as the original pass did, so it gets no refill.
        if self._is_small_stale and not in_backward():
            self._refill(small)

    def _refill(self, small: SmallCopy) -> None:
        """Make the small copy again from the exact values."""
        # Whoever still has a tensor over the exact values, as from `state_dict()` or `numpy()`, may
        # write to them unseen. So the small copy counts as stale until no such tensor is left.
        may_change_unseen = has_other_users(self.exact_values)
        small.fill(self.exact_values)
        self._is_small_stale = may_change_unseen
        self.free_file_pages()

    def free_file_pages(self) -> None:
        """Free the host memory that reading the weight's file has taken, if it has a file."""
        self._host.free_file_pages()


class LazyCast:
    """A copy of a weight in another dtype, such as autocast makes, that is worked out at each use.

    Autograd saves a cast for the backward pass, so real copies would keep every weight on the
    device at full size. A cast becomes a real copy only before a write to the cast or the weight.
    """

    def __init__(self, weight: Weight, dtype: torch.dtype) -> None:
        self.weight, self.dtype = weight, dtype
        self._real_copy: Tensor | None = None
        weight.lazy_casts.add(self)

    @property
    def is_materialised(self) -> bool:
        """Whether the cast has become a real copy, whose values may differ from the weight's."""
        return self._real_copy is not None

    def read(self, start: int, stop: int) -> Tensor:
        """The values of a range, on the device."""
        if self._real_copy is None:
            return self.weight.read(start, stop).to(self.dtype)
        return self._real_copy[start:stop]

    def materialise(self) -> None:
        """Become a real copy on the device, so that writes to it and to the weight stay apart."""
        with torch.inference_mode(False):
            self._real_copy = self.read(0, len(self.weight.exact_values))
        self.weight.lazy_casts.discard(self)


def _make_small_copy(flat: Tensor, dtype: torch.dtype, row_length: int) -> SmallCopy:
    small = Int8Copy(flat, row_length) if dtype == torch.int8 else HalfCopy(flat, dtype)
    small.fill(flat)
    return small


def _row_length(values: Tensor) -> int:
    """The number of elements in one row. An int8 copy never shares a scale between two rows.

    Rows follow each other in memory, so a row's length is the largest stride: a contiguous tensor
    of shape (3, 2, 4) has 3 rows of 8. A dimension of size 1 is ignored, because its stride can be
    anything. Only large weights are stored, so some dimension is always longer than 1.
    """
    return max(stride for stride, size in zip(values.stride(), values.shape) if size > 1)


def is_dense(tensor: Tensor) -> bool:
    """Whether a tensor's elements fill a range of memory, in any order, with no gap or repeat."""
    # Go from the innermost dimension outwards. Each stride must be the number of elements that the
    # dimensions so far cover. A dimension of size 1 never uses its stride, so any stride will do.
    stride_without_gap = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape)):
        if size > 1 and stride != stride_without_gap:
            return False
        stride_without_gap *= size
    return True
