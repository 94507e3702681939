"""Taking the arguments or the output of a call apart into samples.

Batches are shuffled, so the cache has to know each sample by itself. In a call such as::

    encoder(ids, mask=mask, causal=True)

the tensors `ids` and `mask` are *batched*: their first dimension counts the samples. With `mask=`
they are also *padded*: their second dimension is the mask's. All the rest is the *outline*.
"""

from typing import Any, TypeAlias

import torch
from torch import Tensor

from ..hashes.digest import digest
from ..transfers import to_host
from .hashing import bytes_of, hash_of
from .nested import Flattened

#: Booleans on the CPU for each sample and position, which are true at tokens and false at padding.
#: In a call with no mask, the shape is (samples, 0).
Mask: TypeAlias = Tensor
#: From this many bytes a sample is reduced to checksums on its device, which is faster to hash.
_MIN_BYTES_FOR_CHECKSUMS = 1 << 16


class Batch(Flattened):
    """A nested value's `tensors` and `outline`, with which of the tensors hold samples."""

    def __init__(self, value: Any) -> None:
        super().__init__(value)
        #: The number of samples, which is the length of the first tensor that is not a scalar.
        self.size = next((len(tensor) for tensor in self.tensors if tensor.dim()), 0)
        #: Whether each tensor has a row for each sample, or else is shared by all the samples. We
        #: can only go by its length, so a shared tensor of length `size` is mistaken for batched.
        self.is_batched = [tensor.shape[:1] == (self.size,) for tensor in self.tensors]
        #: Whether each tensor's second dimension is the mask's. `mark_padded` sets this later.
        self.is_padded = [False] * len(self.tensors)
        self._host_copies: dict[int, Tensor] = {}

    def mark_padded(self, i: int) -> None:
        """Treat tensor `i` as batched and padded.

        A single row that all the samples share, such as position ids, is repeated for each sample.
        """
        tensor = self.tensors[i]
        self.tensors[i] = tensor.expand(self.size, *tensor.shape[1:])
        self.is_batched[i] = True
        self.is_padded[i] = True

    def fetch_to_cpu(self, i: int) -> Tensor:
        """The values of tensor `i` on the CPU.

        The other tensors that will be hashed on the CPU are copied too, in the same transfer.
        """
        if i not in self._host_copies:
            indices = range(len(self.tensors))
            wanted = [j for j in indices if j == i or not self.is_hashed_on_device(j)]
            copies = to_host([self.tensors[j] for j in wanted])
            self._host_copies.update(zip(wanted, copies))
        return self._host_copies[i]

    def is_hashed_on_device(self, i: int) -> bool:
        """Whether tensor `i` has samples so large that we checksum them on their own device."""
        if not self.is_batched[i]:  # it has no samples, and is hashed whole on the CPU
            return False
        if self.is_padded[i]:  # its padding has to be cut off first, which is done on the CPU
            return False
        return self.tensors[i].nbytes >= _MIN_BYTES_FOR_CHECKSUMS * self.size

    def hash_without_samples(self) -> bytes:
        """A hash of the outline, the unbatched tensors, and the dtypes and shapes of one sample.

        It does not depend on the values of the samples, on their number or on the padded length.
        """
        descriptions = []
        for i, (tensor, is_padded) in enumerate(zip(self.tensors, self.is_padded)):
            common_to_all_samples: object
            if self.is_batched[i]:
                common_to_all_samples = self.sample_shape(i)
            else:
                common_to_all_samples = digest(self.fetch_to_cpu(i))
            device_type = tensor.device.type
            descriptions.append((tensor.dtype, device_type, is_padded, common_to_all_samples))
        return hash_of(self.outline, descriptions)

    def sample_shape(self, i: int) -> torch.Size:
        """The shape of tensor `i` without its first dimension, and without the padded one."""
        shape = self.tensors[i].shape
        return shape[2:] if self.is_padded[i] else shape[1:]

    def encode(self, mask: Mask, host_copies: list[Tensor] | None = None) -> list[bytes]:
        """Turn a module's output into one byte string for each sample, for the cache to store.

        Every tensor has to be batched, since the cache stores no other outputs. The string of
        sample `n` joins row `n` of every tensor, less the padding that `mask` marks.

        `host_copies` has the tensors on the CPU, if the caller has fetched them already.
        """
        tensors = host_copies or to_host(self.tensors)
        parts_by_tensor = [
            bytes_by_sample(tensor, mask if is_padded else None)
            for tensor, is_padded in zip(tensors, self.is_padded)
        ]
        return [b"".join(parts) for parts in zip(*parts_by_tensor)]

    def copy_samples(self, indices: list[int], max_length: int | None = None) -> list[Tensor]:
        """Copies of the tensors with these samples alone. Padded ones are cut to `max_length`."""
        copies = []
        for tensor, is_batched, is_padded in zip(self.tensors, self.is_batched, self.is_padded):
            if not is_batched:
                copies.append(tensor.clone())
            elif is_padded:
                copies.append(tensor[:, :max_length][indices])
            else:
                copies.append(tensor[indices])
        return copies


def unusual_stride_order(tensor: Tensor) -> tuple[int, ...] | None:
    """The dimensions from the largest stride to the smallest, or None for the usual order.

    For channels last, it is (0, 2, 3, 1). The user's code may call `view` in a way that works only
    for this order, so the cache has to keep the order. The result is also None for an expanded
    tensor, whose stride of 0 says nothing about where that dimension belongs.
    """
    is_expanded = 0 in tensor.stride()
    if tensor.is_contiguous() or is_expanded:
        return None
    order = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
    return None if order == sorted(order) else tuple(order)


def bytes_by_sample(tensor: Tensor, mask: Mask | None) -> list[memoryview]:
    """The bytes of each sample. With a mask, only the positions at which it is true count."""
    if mask is None:
        return [bytes_of(sample) for sample in tensor]
    return [bytes_of(sample[is_kept]) for sample, is_kept in zip(tensor, mask)]
