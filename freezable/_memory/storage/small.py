"""The small copy of a weight that stays on the device: int8 in blocks, or half precision.

Both kinds see a weight as a flat vector, in the order of its memory.
"""

import math
from typing import TypeAlias

import torch
from torch import Tensor

from ..._torch.private.autograd import is_fake

_MIN_BLOCK_SIZE = 64
_MAX_CODE = 127
#: Elements to convert at a time, on a CPU and on any other device.
_CPU_CHUNK, _DEVICE_CHUNK = 1 << 16, 1 << 22


class Int8Copy:
    """Each value is a code from -127 to 127, times the scale of its block of adjacent values."""

    def __init__(self, flat: Tensor, row_length: int) -> None:
        """Allocate codes and scales for the weight `flat`. They have no values until `fill`.

        A row is `row_length` adjacent values, and is cut into blocks of equal size.
        """
        self._block_size = _block_size_for(row_length)
        block_count = len(flat) // self._block_size
        self._codes = flat.new_empty((block_count, self._block_size), dtype=torch.int8)
        self._scales = flat.new_empty((block_count, 1))
        #: For counting the memory that this copy takes.
        self.tensors = [self._codes, self._scales]

    def fill(self, flat: Tensor) -> None:
        """Work out the scales and the codes from `flat`, which has the weight's exact values.

        `flat` may be on the CPU while this copy is on an accelerator. We move and convert one chunk
        at a time, so that the temporary tensors stay small.
        """
        if is_fake(flat):  # it has no values
            return
        blocks = flat.view(-1, self._block_size)
        chunk = _CPU_CHUNK if self._codes.is_cpu else _DEVICE_CHUNK
        blocks_per_chunk = max(chunk // self._block_size, 1)
        at_least_float32 = torch.promote_types(flat.dtype, torch.float32)
        for start in range(0, len(blocks), blocks_per_chunk):
            part = slice(start, start + blocks_per_chunk)
            values = blocks[part].to(self._codes.device).to(at_least_float32)
            self._scales[part] = values.abs().amax(1, keepdim=True) / _MAX_CODE
            # A block of zeros has a scale of zero, and 0 / 0 is NaN.
            codes = (values / self._scales[part]).nan_to_num_(0)
            # Storing the scale in the weight's dtype may round it down, so a code may exceed 127.
            self._codes[part] = codes.round_().clamp_(-_MAX_CODE, _MAX_CODE)

    def read(self, start: int, stop: int, dtype: torch.dtype) -> Tensor:
        """Dequantise this range of the flat weight into a contiguous tensor.

        The caller has to reshape the result. It has one row for each block if the range is the
        whole weight, and is flat for any other range.
        """
        if stop - start == self._codes.numel():  # the whole weight
            return _scaled(self._codes, self._scales, dtype)
        # Dequantise the whole blocks that cover the range, and then cut off the rest.
        first_block, skipped = divmod(start, self._block_size)
        blocks = slice(first_block, math.ceil(stop / self._block_size))
        values = _scaled(self._codes[blocks], self._scales[blocks], dtype)
        return values.view(-1)[skipped : skipped + stop - start]

    def blocks_align_with_rows(self, width: int) -> bool:
        """Whether a row of this width is a whole number of blocks, as `look_up` needs."""
        return width % self._block_size == 0

    def look_up(self, rows: Tensor, width: int, dtype: torch.dtype) -> Tensor:
        """Dequantise the rows at the indices `rows`, for an embedding whose table is `width` wide.

        The result has the shape (rows, blocks per row, block size), so the caller reshapes it.
        """
        blocks_per_row = width // self._block_size
        codes = self._codes.view(-1, blocks_per_row, self._block_size).index_select(0, rows)
        scales = self._scales.view(-1, blocks_per_row, 1).index_select(0, rows)
        return _scaled(codes, scales, dtype)


def _block_size_for(row_length: int) -> int:
    """The smallest block size of 64 or more that divides a row evenly. A shorter row is one block.

    Thus each row of the weight has blocks of its own, and can be dequantised without other rows.
    """
    for size in range(_MIN_BLOCK_SIZE, row_length):
        if row_length % size == 0:
            return size
    return row_length


def _scaled(codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    if codes.is_cpu:  # on a CPU, a product of mixed dtypes would make a second full-size tensor
        return codes.to(dtype).mul_(scales.to(dtype))
    return codes * scales.to(dtype)


class HalfCopy:
    """What autocast would make of a float32 weight at each use."""

    def __init__(self, flat: Tensor, dtype: torch.dtype) -> None:
        self._values = torch.empty_like(flat, dtype=dtype)
        self.tensors = [self._values]

    def fill(self, flat: Tensor) -> None:
        for start in range(0, len(flat), _DEVICE_CHUNK):
            part = slice(start, start + _DEVICE_CHUNK)
            self._values[part] = flat[part].to(self._values.device)

    def read(self, start: int, stop: int, dtype: torch.dtype) -> Tensor:
        """A view of this range of the flat weight. `dtype` must be the dtype of this copy."""
        if stop - start == self._values.numel():  # the whole weight
            return self._values
        return self._values[start:stop]


SmallCopy: TypeAlias = Int8Copy | HalfCopy
