"""Making a module's output from the stored bytes of its samples, and comparing such bytes.

The store has only bytes. Shapes, dtypes, devices and the nesting of an output come from a real
output for the same kind of input, and are kept in an `OutputForm`.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..transfers import to_device
from .batches import Batch, Mask, bytes_of, hash_of, order_of, sample_shape


class TensorForm(NamedTuple):
    """One tensor of an output, without its values."""

    #: Without the batch dimension, and without the padded one.
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device
    #: As `order_of` gives it.
    order: tuple[int, ...] | None
    #: Whether its second dimension is the mask's.
    is_padded: bool


class OutputForm:
    """All that it takes to make an output from the bytes of its samples."""

    def __init__(self, output: Batch, skipped: "dict[int, OutputForm]") -> None:
        self.outline = output.outline
        #: The forms of the earlier layers' outputs, by the numbers of those layers.
        self.skipped = skipped
        #: A hash by which two forms are compared.
        self.hash = hash_of(output.form(), [form.outline for form in skipped.values()])
        self.tensors = [
            TensorForm(
                sample_shape(tensor, is_padded),
                tensor.dtype,
                tensor.device,
                order_of(tensor),
                is_padded,
            )
            for tensor, is_padded in zip(output.tensors, output.is_padded)
        ]

    def output(self, samples: list[bytes], mask: Mask) -> Any:
        """The output for a batch of these samples, with zeros at the masked positions."""
        tensors = []
        for form, parts in zip(self.tensors, self._decode(samples, mask)):
            if form.is_padded:
                tensor = parts[0].new_zeros(*mask.shape, *form.shape)
                tensor[mask] = torch.cat(parts)
            else:
                tensor = torch.stack(parts)
            if form.order:  # restore an unusual memory layout, such as channels last
                permuted = torch.empty_permuted(tensor.shape, form.order, dtype=tensor.dtype)
                tensor = permuted.copy_(tensor)
            tensors.append(to_device(tensor, form.device))
        return self.outline.fill(tensors)

    def agree(self, first: list[bytes], second: list[bytes], mask: Mask, epsilon: float) -> bool:
        """Whether two lists of samples differ by no more than rounding explains.

        `epsilon` is the machine epsilon of the arithmetic that computed them.
        """
        if first == second:
            return True
        pairs = zip(self._decode(first, mask), self._decode(second, mask))
        return all(_agree(actual, expected, epsilon) for actual, expected in pairs)

    def _decode(self, samples: list[bytes], mask: Mask) -> list[list[Tensor]]:
        """For each tensor of the output, its part of each sample, on the CPU."""
        parts_by_tensor: list[list[Tensor]] = [[] for _ in self.tensors]
        for sample, length in zip(samples, mask.sum(1).tolist()):
            unread = memoryview(sample)
            for form, parts in zip(self.tensors, parts_by_tensor):
                shape = (length, *form.shape) if form.is_padded else form.shape
                part = torch.empty(shape, dtype=form.dtype, device="cpu")
                bytes_of(part)[:] = unread[: part.nbytes]
                unread = unread[part.nbytes :]
                parts.append(part)
        return parts_by_tensor


def _agree(first: list[Tensor], second: list[Tensor], epsilon: float) -> bool:
    """Compare the samples of one tensor. Each must be close on average, and no value far off."""
    actual = torch.cat([sample.flatten() for sample in first])
    expected = torch.cat([sample.flatten() for sample in second])
    if not (actual.is_floating_point() or actual.is_complex()) or not len(actual):
        return torch.equal(actual, expected)
    tolerance = max(epsilon, torch.finfo(actual.dtype).eps) ** 0.5
    errors = _relative_errors(actual, expected)
    by_sample = torch.split(errors, [sample.numel() for sample in first])
    # This compares the root mean square of each sample's errors with half the tolerance.
    is_close = all(one.norm() <= tolerance / 2 * len(one) ** 0.5 for one in by_sample)
    return is_close and bool(errors.max() <= 10 * tolerance)


def _relative_errors(actual: Tensor, expected: Tensor) -> Tensor:
    """Each difference, divided by the size of the expected value plus that of a typical one."""
    wide = torch.cdouble if actual.is_complex() else torch.double
    actual = actual.to(wide)
    expected = expected.to(wide)
    # One value may well be close to zero. The median is not thrown off by a few huge ones.
    sizes = expected.abs()
    usable = sizes[(sizes > 0) & sizes.isfinite()]
    # Of two middle values, torch's median is the lower. Negating twice gives the upper.
    typical = usable.neg().median().nan_to_num().neg()
    errors = (actual - expected).abs() / (sizes + typical)
    differs = (actual != expected) & ~(actual.isnan() & expected.isnan())
    return errors.where(differs, 0)
