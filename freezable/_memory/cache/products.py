"""Reusing the results of the kept sample's convolutions and matrix products on the CPU.

Each call runs one stored input, the *kept sample*, to see what the module does. On a CPU most of
that time goes into multiplying the same values by the same weights as in the call before. So those
results are kept, under the checksums of all their operands. The module's code still runs in full
and sees the true values, so this hides no change. On a device, each such look-up would make the
host wait for a checksum.
"""

from typing import Any, TypeAlias

import torch
from torch import Tensor

from ..._torch.tensors import is_ordinary
from .batches import hash_of, hash_tensors
from .rounding import cpu_settings

#: The hashes of tensors, by their ids.
Hashes: TypeAlias = dict[int, bytes]

_aten = torch.ops.aten
#: The operators whose results are kept, with the place of the weight among their arguments.
_WEIGHT_AT = {_aten.convolution.default: 1, _aten.mm.default: 1, _aten.addmm.default: 2}
#: With fewer weights than this, computing takes hardly longer than reading the input.
_MIN_WEIGHTS = 2**15
#: The results take at most this many bytes, and at most this share of the cache's own limit.
_MAX_BYTES = 2**26
_MAX_SHARE = 1 / 16


class Products:
    """The kept results of one cache, by a hash of the operator and its operands."""

    def __init__(self, cache_bytes: int) -> None:
        self._limit = min(_MAX_BYTES, int(cache_bytes * _MAX_SHARE))
        self._results: dict[bytes, Tensor] = {}
        self._bytes = 0
        self._owner: bytes | None = None

    def clear(self) -> None:
        self._results = {}
        self._bytes = 0

    def keep_for(self, owner: bytes) -> None:
        """Drop the results if `owner`, the hash of the weights and attributes, has changed."""
        if self._owner not in (None, owner):
            self.clear()
        self._owner = owner

    def run(self, weights: Hashes, func: Any, args: Any, kwargs: Any) -> Any:
        """Run an operation, or copy its kept result. `weights` has the module's tensors' hashes."""
        if not _is_worth_keeping(weights, func, args):
            return func(*args, **kwargs)
        operands = [_describe(weights, argument) for argument in args]
        key = hash_of(str(func), operands, kwargs, cpu_settings())
        kept = self._results.get(key)
        if kept is not None:
            return kept.clone()  # the module may write to it
        result = func(*args, **kwargs)
        if self._bytes + result.nbytes <= self._limit:
            self._results[key] = result.clone()
            self._bytes += result.nbytes
        return result


def _is_worth_keeping(weights: Hashes, func: Any, args: Any) -> bool:
    """Whether this is a product on the CPU with one of the module's large weights."""
    if func not in _WEIGHT_AT:
        return False
    weight = args[_WEIGHT_AT[func]]
    if weight.numel() < _MIN_WEIGHTS or id(_source(weights, weight)) not in weights:
        return False
    return all(one.is_cpu and is_ordinary(one) for one in args if isinstance(one, Tensor))


def _source(weights: Hashes, tensor: Tensor) -> Tensor | None:
    """The tensor itself, or what it is a view of: a linear layer passes `weight.t()`."""
    return tensor if id(tensor) in weights else tensor._base


def _describe(weights: Hashes, value: object) -> object:
    """An operand's part of the key. A weight, or a view of one, need not be hashed again."""
    if not isinstance(value, Tensor):
        return value
    source = _source(weights, value)
    if source is None or id(source) not in weights:
        return hash_tensors([value]), value.stride()
    offset = value.storage_offset() - source.storage_offset()
    view = offset, value.shape, value.stride(), value.dtype, value.is_conj(), value.is_neg()
    return weights[id(source)], source.stride(), view
