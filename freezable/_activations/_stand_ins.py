"""Small things from which a backward pass gets a tensor that serves as the one it saved.

Each has the strides of the original, since they decide which kernel runs.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor

Restore: TypeAlias = Callable[[], Tensor]
#: A hashable elementwise function, as `(function, *settings)`.
Elementwise: TypeAlias = tuple[Any, ...]


def indices(tensor: Tensor, limit: int) -> Restore:
    """For indices below `limit`: the narrowest type that holds them."""
    types = (torch.uint8, torch.uint16, torch.int32, torch.int64)
    return tensor.to(next(t for t in types if limit - 1 <= torch.iinfo(t).max)).long


def nonzero(tensor: Tensor) -> Restore:
    """For a ReLU's output."""
    return _bits(tensor, Tensor.bool, 0.0, 1.0)


def positive(tensor: Tensor) -> Restore:
    """For what has one slope above zero and another elsewhere."""
    return _bits(tensor, lambda x: x > 0, -1.0, 1.0)


def sign(tensor: Tensor) -> Restore:
    """For PReLU, whose first derivative puts zero below, and its second above."""
    return _sum(positive(tensor), _bits(tensor, lambda x: x == 0, 0.0, 1.0))


def sloped(tensor: Tensor, function: Elementwise) -> Restore | None:
    """For the input of a function that is flat in some places and has one slope in the others.

    torch is asked which is which, since the answer at an edge depends on its version and the dtype.
    """
    values = _flat_and_sloped(function, tensor.dtype)
    if values is None:
        return None
    restore = _bits(tensor, lambda x: _has_slope(function, x), *values)
    # On a CPU, a NaN's slope depends on whether it falls in a kernel's vectorised part.
    if tensor.is_cpu and tensor.max().isnan():
        return _sum(restore, _bits(tensor, Tensor.isnan, 0.0, math.nan))
    return restore


def _has_slope(function: Elementwise, x: Tensor) -> Tensor:
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        y = function[0](x, *function[1:])
    return torch.autograd.grad(y, x, y.detach().fill_(1))[0].bool()


@functools.lru_cache
def _flat_and_sloped(function: Elementwise, dtype: torch.dtype) -> tuple[float, float] | None:
    """An input of each kind, if there is one."""
    edges = [edge or 0.0 for edge in function[1:]]
    tries = [0.0, -1.0, 1.0, -math.inf, math.inf, sum(edges) / 2]
    x = torch.tensor([t for t in tries if not math.isnan(t)], dtype=torch.float64, device="cpu")
    x = x.to(dtype)
    found = dict(zip(_has_slope(function, x).tolist(), x.tolist()))
    return (found[False], found[True]) if len(found) == 2 else None


def _sum(first: Restore, second: Restore) -> Restore:
    return lambda: first().add_(second())


def _bits(tensor: Tensor, test: Callable[[Tensor], Tensor], no: float, yes: float) -> Restore:
    """One bit for each element of a dense tensor, which comes back as `no` or `yes`."""
    shape, strides, dtype = tensor.shape, tensor.stride(), tensor.dtype
    packed = _pack(test(tensor.as_strided([tensor.numel()], [1])))

    def restore() -> Tensor:
        table = _unpacked(no, yes, dtype, packed.device)
        return table.index_select(0, packed.int()).as_strided(shape, strides)

    return restore


def _pack(mask: Tensor) -> Tensor:
    if len(mask) % 8:
        mask = torch.cat([mask, mask.new_zeros(-len(mask) % 8)])
    # The product gathers the lowest bits of a word's eight bytes in its top byte.
    words = mask.view(torch.int64).mul_(0x0102040810204080)
    return words.bitwise_right_shift_(56).to(torch.uint8)


@functools.lru_cache
def _unpacked(no: float, yes: float, dtype: torch.dtype, device: torch.device) -> Tensor:
    """The eight values that each byte stands for."""
    rows = [[yes if byte >> bit & 1 else no for bit in range(8)] for byte in range(256)]
    return torch.tensor(rows, dtype=dtype, device=device)
