"""The small copy of a weight that stays on the device: int8 in blocks, or half precision.

Both kinds see a weight as a flat vector, in the order of its memory.
"""

import torch
from torch import Tensor

from ..._torch.private.autograd import is_fake

_BLOCK = 64
#: Elements to convert at a time, on a CPU and on any other device.
_CPU_CHUNK, _CHUNK = 1 << 16, 1 << 22


class Int8Copy:
    """Each value is a code from -127 to 127, times the scale of its block of adjacent values.

    `row` is the number of values in one row of the weight. The codes are not set until `fill`.
    """

    def __init__(self, flat: Tensor, row: int) -> None:
        #: No block crosses from one row into the next, so an embedding can expand single rows.
        self._block = next((n for n in range(_BLOCK, row) if row % n == 0), row)
        self._codes = flat.new_empty((len(flat) // self._block, self._block), dtype=torch.int8)
        self._scales = flat.new_empty((len(self._codes), 1))
        self.tensors = [self._codes, self._scales]

    def fill(self, flat: Tensor) -> None:
        """Work out the scales and the codes from the exact values, a chunk at a time."""
        if is_fake(flat):  # it has no values
            return
        blocks = flat.view(-1, self._block)
        step = max((_CPU_CHUNK if self._codes.is_cpu else _CHUNK) // self._block, 1)
        precise = torch.promote_types(flat.dtype, torch.float32)
        for start in range(0, len(blocks), step):
            part = slice(start, start + step)
            values = blocks[part].to(self._codes.device).to(precise)
            self._scales[part] = values.abs().amax(1, keepdim=True) / 127
            # The scale has been rounded to the weight's dtype, and is zero for a block of zeros.
            codes = (values / self._scales[part]).nan_to_num_(0)
            self._codes[part] = codes.round_().clamp_(-127, 127)

    def expand(self, start: int, stop: int, dtype: torch.dtype) -> Tensor:
        """A contiguous tensor of the values in this range."""
        if stop - start == self._codes.numel():  # the whole weight
            return _scaled(self._codes, self._scales, dtype)
        first, skipped = divmod(start, self._block)
        # Expand the whole blocks that cover the range, and then cut off the rest.
        blocks = slice(first, -(-stop // self._block))
        values = _scaled(self._codes[blocks], self._scales[blocks], dtype)
        return values.view(-1)[skipped : skipped + stop - start]

    def has_rows_of(self, width: int) -> bool:
        """Whether a row of this width is a whole number of blocks, as `look_up` needs."""
        return width % self._block == 0

    def look_up(self, rows: Tensor, width: int, dtype: torch.dtype) -> Tensor:
        """Expand only these rows, of a table that is `width` wide."""
        per_row = width // self._block
        codes = self._codes.view(-1, per_row, self._block).index_select(0, rows)
        scales = self._scales.view(-1, per_row, 1).index_select(0, rows)
        return _scaled(codes, scales, dtype)


def _scaled(codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    if codes.is_cpu:  # there, a product of mixed dtypes would make a second full-size tensor
        return codes.to(dtype).mul_(scales.to(dtype))
    return codes * scales.to(dtype)


class HalfCopy:
    """What autocast would make of a float32 weight at each use."""

    def __init__(self, flat: Tensor, dtype: torch.dtype) -> None:
        self._values = torch.empty_like(flat, dtype=dtype)
        self.tensors = [self._values]

    def fill(self, flat: Tensor) -> None:
        for start in range(0, len(flat), _CHUNK):
            part = slice(start, start + _CHUNK)
            self._values[part] = flat[part].to(self._values.device)

    def expand(self, start: int, stop: int, dtype: torch.dtype) -> Tensor:
        """As `Int8Copy.expand`, but only for its own dtype."""
        return self._values if stop - start == self._values.numel() else self._values[start:stop]
