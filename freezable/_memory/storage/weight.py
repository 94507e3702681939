"""The values of one frozen parameter: the exact ones off the device, and a small copy on it.

The exact values are the truth. The small copy is made from them, and never the other way round, so
nothing that goes wrong with it can lose a value. Both are flat, in the order of the parameter's
memory, so a view of the parameter is a range of them with a shape and strides.
"""

import threading
import weakref

import torch
from torch import Tensor

from ..._torch.private.autograd import has_other_users, in_backward, is_fake
from .host import HostCopy
from .small import HalfCopy, Int8Copy


class _Calls(threading.local):
    #: How many of the model's `forward` methods this thread is in.
    depth = 0


class Policy:
    """The settings that all weights of one `compress_frozen` or `offload_frozen` call share."""

    def __init__(self, dtype: torch.dtype | None, folder: str | None) -> None:
        #: The dtype of the small copies, or None if there are none.
        self.dtype = dtype
        self.folder = folder
        self.calls = _Calls()


class Weight:
    """One parameter's exact values, and its small copy if the policy asks for one."""

    def __init__(self, values: Tensor, policy: Policy) -> None:
        """Copy the values, which must fill their range of memory without gaps."""
        self.policy, self.dtype, self.device = policy, values.dtype, values.device
        self.small: Int8Copy | HalfCopy | None = None
        #: The casts that have yet to copy these values, and so must do that before a write.
        self.casts: weakref.WeakSet[Cast] = weakref.WeakSet()
        #: Whether the exact values may have changed since the small copy was made.
        self._is_stale = False
        #: Whether the latest forward product read the small copy. Its backward pass does the same.
        self._served_small = False
        with torch.inference_mode(False):  # they may be written to in any mode
            flat = values.detach().as_strided((values.numel(),), (1,))
            is_fetched_from_memory = policy.dtype is None and policy.folder is None
            can_pin = not (flat.is_cpu or flat.is_mps or is_fake(flat))
            self._is_pinned = is_fetched_from_memory and can_pin
            self._host = HostCopy(flat, policy.folder, pin=self._is_pinned)
            if policy.dtype == torch.int8:
                self.small = Int8Copy(flat, _row_length(values))
            elif policy.dtype is not None:
                self.small = HalfCopy(flat, policy.dtype)
            if self.small:
                self.small.fill(flat)

    @property
    def exact(self) -> Tensor:
        """The values where they lie. Call `before_write` if anyone may write to them."""
        return self._host.values

    @property
    def on_device(self) -> list[Tensor]:
        return self.small.tensors if self.small else []

    def before_write(self) -> None:
        """Prepare for a write to the exact values, after which the small copy is out of date."""
        for cast in list(self.casts):
            cast.before_write()
        if self._is_pinned:  # a fetch may still be under way
            torch.accelerator.synchronize(self.device)
        self._is_stale = True

    def read(self, start: int, stop: int) -> Tensor:
        """The exact values of a range, on the device. On a CPU that needs no copy."""
        if is_fake(self.exact):  # copy all the same, so that `measure` counts what a GPU would hold
            return self.exact[start:stop].to(self.device, copy=True)
        return self.to_device(self.exact[start:stop])

    def to_device(self, values: Tensor) -> Tensor:
        """Copy values to the weight's device, on the current stream.

        The copy blocks only on MPS, which would otherwise read unpinned memory after the call.
        """
        return values.to(self.device, non_blocking=self.device.type != "mps")

    def small_for_product(self, dtype: torch.dtype) -> Int8Copy | HalfCopy | None:
        """The small copy, if the product or look-up that is about to run may read it.

        A forward pass may. A backward pass may if its forward product did. Anything else may be
        merging an adapter, which would keep the error, and so has to read the exact values.
        """
        if self.small is None:
            return None
        # Autocast leaves some products in float32, such as those of grouped experts.
        if isinstance(self.small, HalfCopy) and dtype != self.policy.dtype:
            return None
        if self.policy.calls.depth:  # in a forward pass
            self._served_small = True
        elif not in_backward():
            if torch.is_grad_enabled():  # its backward pass must read the exact values too
                self._served_small = False
            return None
        # A backward pass needs the copy as its forward pass read it, so it does not refresh it.
        if self._is_stale and not in_backward():
            self._refresh(self.small)
        return self.small if self._served_small else None

    def _refresh(self, small: Int8Copy | HalfCopy) -> None:
        """Make the small copy again from the exact values."""
        # Whoever still has a tensor over the exact values, as from `state_dict()` or `numpy()`, may
        # write to them unseen. So the small copy counts as stale until no such tensor is left.
        is_still_lent = has_other_users(self.exact)
        small.fill(self.exact)
        self._is_stale = is_still_lent
        self.drop_pages()

    def drop_pages(self) -> None:
        self._host.drop_pages()


class Cast:
    """A copy of a weight in another dtype, such as autocast makes, that is worked out at each use.

    Autograd saves it for the backward pass, so a real copy would keep every weight expanded. It
    becomes a real one only if it, or the weight, is written to.
    """

    def __init__(self, weight: Weight, dtype: torch.dtype) -> None:
        self.weight, self.dtype = weight, dtype
        #: The real copy, once a write has made one necessary.
        self.own: Tensor | None = None
        weight.casts.add(self)

    def read(self, start: int, stop: int) -> Tensor:
        if self.own is None:
            return self.weight.read(start, stop).to(self.dtype)
        return self.own[start:stop]

    def before_write(self) -> None:
        """Become a real copy, since this cast or its weight is about to be written to."""
        with torch.inference_mode(False):
            self.own = self.read(0, len(self.weight.exact))
        self.weight.casts.discard(self)


def _row_length(values: Tensor) -> int:
    """The elements under one index of the dimension that is outermost in memory."""
    return max(stride for stride, size in zip(values.stride(), values.shape) if size > 1)


def is_dense(tensor: Tensor) -> bool:
    """Whether its elements fill a range of memory, in any order, with no gap and no repeat."""
    expected = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape)):
        if size > 1 and stride != expected:
            return False
        expected *= size
    return True
