"""Reusing the results of the kept sample's convolutions and matrix products on the CPU.

Each call runs one stored input, the *kept sample*, to see what the module does. On a CPU most of
that time goes into multiplying the same values by the same weights as in the call before. So those
results are kept, under the checksums of all their operands. The module's code still runs in full
and sees the true values, so this hides no change. Nothing is kept on an accelerator, where each
look-up would make the host wait for a checksum.

`weights` is always the hashes of the module's own tensors.
"""

from typing import Any

import torch
from torch import Tensor

from ..._torch.tensors import is_ordinary
from .hashing import TensorHashes, hash_each, hash_of
from .rounding import cpu_precision_settings

_aten = torch.ops.aten
#: The operators whose results are kept, with the index of the weight among their arguments.
_WEIGHT_INDEX = {_aten.convolution.default: 1, _aten.mm.default: 1, _aten.addmm.default: 2}
#: With fewer values in the weight than this, computing takes hardly longer than reading the input.
_MIN_WEIGHT_NUMEL = 2**15
#: The results take at most this many bytes, and at most this share of the cache's own limit.
_MAX_BYTES = 2**26
_MAX_SHARE = 1 / 16


class MatmulMemo:
    """The results of matrix products and convolutions, by a hash of the operator and operands."""

    def __init__(self, cache_bytes: int) -> None:
        self._max_bytes = min(_MAX_BYTES, int(cache_bytes * _MAX_SHARE))
        self._results: dict[bytes, Tensor] = {}
        self._used_bytes = 0
        self._module_hash: bytes | None = None

    def clear(self) -> None:
        self._results = {}
        self._used_bytes = 0

    def clear_if_changed(self, module_hash: bytes) -> None:
        """Drop the results if the hash of the module's weights and attributes has changed.

        The old results may never be asked for again, and would take up the room for new ones.
        """
        if self._module_hash is not None and module_hash != self._module_hash:
            self.clear()
        self._module_hash = module_hash

    def run_or_reuse(self, weights: TensorHashes, func: Any, args: Any, kwargs: Any) -> Any:
        """Run an operator, or copy the result that it gave for the same operands before."""
        if not _is_worth_keeping(weights, func, args):
            return func(*args, **kwargs)
        operands = [_describe_operand(weights, argument) for argument in args]
        key = hash_of(str(func), operands, kwargs, cpu_precision_settings())
        kept = self._results.get(key)
        if kept is not None:
            return kept.clone()  # the module may write to the result
        result = func(*args, **kwargs)
        if self._used_bytes + result.nbytes <= self._max_bytes:
            self._results[key] = result.clone()
            self._used_bytes += result.nbytes
        return result


def _is_worth_keeping(weights: TensorHashes, func: Any, args: Any) -> bool:
    """Whether this is a product on the CPU with one of the module's large weights."""
    if func not in _WEIGHT_INDEX:
        return False
    operand = args[_WEIGHT_INDEX[func]]
    if operand.numel() < _MIN_WEIGHT_NUMEL or _weight_behind(weights, operand) is None:
        return False
    # A result's key has each operand's values and strides, so the operands must be plain, dense
    # tensors. `is_ordinary` rules out sparse and quantised ones, for example.
    return all(one.is_cpu and is_ordinary(one) for one in args if isinstance(one, Tensor))


def _weight_behind(weights: TensorHashes, tensor: Tensor) -> Tensor | None:
    """The weight that a tensor is, or is a view of, or None. A linear layer passes `weight.t()`."""
    if tensor in weights:
        return tensor
    base = tensor._base
    if base is not None and base in weights:
        return base
    return None


def _describe_operand(weights: TensorHashes, operand: object) -> object:
    """What stands for one operand in the key under which a result is kept.

    For most tensors, that is a hash of their values, and their strides. A weight has been hashed
    already. So for a weight or a view of one, we use that hash and add how the view reads it.
    """
    if not isinstance(operand, Tensor):
        return operand
    weight = _weight_behind(weights, operand)
    if weight is None:
        return hash_each([operand]), operand.stride()
    offset = operand.storage_offset() - weight.storage_offset()
    view_layout = offset, operand.shape, operand.stride()
    # A view may also read the same bytes as another dtype, or as conjugated or negated values.
    view_reading = operand.dtype, operand.is_conj(), operand.is_neg()
    weight_hash = weights[weight]
    # The view's layout refers to the weight's memory. The hash does not say in which order the
    # values lie there, so the weight's own strides are needed too.
    return weight_hash, weight.stride(), view_layout, view_reading
