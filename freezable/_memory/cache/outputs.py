"""Making a module's output from the stored bytes of its samples, and comparing such bytes.

The store has only bytes. An output's *form* is all the rest: its nesting, and the shapes, dtypes
and devices of its tensors. The form is taken from a real output for the same kind of input.

A mask is true at tokens. Only those positions of a padded tensor are stored.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..transfers import to_device
from .batches import Batch, Mask, unusual_stride_order
from .hashing import bytes_of, hash_of
from .rounding import differ_only_by_rounding


class TensorForm(NamedTuple):
    """One tensor of an output, without its values."""

    #: Without the batch dimension, and without the padded one.
    sample_shape: torch.Size
    dtype: torch.dtype
    device: torch.device
    #: None for the usual layout in memory.
    stride_order: tuple[int, ...] | None
    #: Whether its second dimension is the mask's.
    is_padded: bool

    def assemble(self, samples: list[Tensor], mask: Mask) -> Tensor:
        """Join one tensor per sample into a batch of this form, with zeros for padding."""
        if self.is_padded:
            # `mask` has the shape (batch, length), and a sample has one row for each of its tokens.
            # The rows fill the positions where the mask is true, in order.
            tensor = samples[0].new_zeros(*mask.shape, *self.sample_shape)
            tensor[mask] = torch.cat(samples)
        else:
            tensor = torch.stack(samples)
        if self.stride_order:  # such as channels last
            permuted = torch.empty_permuted(tensor.shape, self.stride_order, dtype=tensor.dtype)
            tensor = permuted.copy_(tensor)
        return to_device(tensor, self.device)


class OutputForm:
    """All that it takes to make an output from the bytes of its samples."""

    def __init__(self, output: Batch, earlier_layers: "dict[int, OutputForm]") -> None:
        """Take the form of `output`, a layer's result split into its tensors and an outline."""
        #: The output's containers and plain values, with a slot in place of each tensor.
        self.outline = output.outline
        #: The form of each earlier cached layer's output, by the layer's number. With `layers=`,
        #: only the last cached layer's output is stored. On a cache hit, each earlier layer is
        #: skipped, and returns placeholder tensors of the form that is recorded here.
        self.earlier_layers = earlier_layers
        earlier_outlines = [form.outline for form in earlier_layers.values()]
        #: A hash of the outlines, dtypes and shapes, by which two forms are compared. It does not
        #: depend on the values of the samples, on their number or on the padded length.
        self.hash = hash_of(output.hash_without_samples(), earlier_outlines)
        self.tensors = [
            TensorForm(
                sample_shape=output.sample_shape(i),
                dtype=tensor.dtype,
                device=tensor.device,
                stride_order=unusual_stride_order(tensor),
                is_padded=output.is_padded[i],
            )
            for i, tensor in enumerate(output.tensors)
        ]

    def assemble(self, samples: list[bytes], mask: Mask) -> Any:
        """The output for a batch of these samples, with zeros for padding."""
        parts_by_tensor = self._decode(samples, mask)
        tensors = [form.assemble(parts, mask) for form, parts in zip(self.tensors, parts_by_tensor)]
        return self.outline.fill(tensors)

    def are_close(
        self, actual: list[bytes], expected: list[bytes], mask: Mask, epsilon: float
    ) -> bool:
        """Whether two lists of samples differ by no more than rounding explains.

        `epsilon` is the machine epsilon of the arithmetic that computed them.
        """
        if actual == expected:
            return True
        pairs = zip(self._decode(actual, mask), self._decode(expected, mask))
        return all(
            differ_only_by_rounding(actual_parts, expected_parts, epsilon)
            for actual_parts, expected_parts in pairs
        )

    def _decode(self, samples: list[bytes], mask: Mask) -> list[list[Tensor]]:
        """Turn the bytes of each sample into CPU tensors, one for each tensor of the output.

        `result[t][s]` is the part of the output's tensor `t` that belongs to sample `s`, without
        padding. The bytes of a sample are those of its parts, one after another.
        """
        parts_by_tensor: list[list[Tensor]] = [[] for _ in self.tensors]
        for sample, token_count in zip(samples, mask.sum(1).tolist()):
            unread = memoryview(sample)
            for form, parts in zip(self.tensors, parts_by_tensor):
                shape = (token_count, *form.sample_shape) if form.is_padded else form.sample_shape
                part = torch.empty(shape, dtype=form.dtype, device="cpu")
                bytes_of(part)[:] = unread[: part.nbytes]  # writes into the memory of `part`
                unread = unread[part.nbytes :]
                parts.append(part)
        return parts_by_tensor
