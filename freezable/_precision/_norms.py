"""The frozen tensors that have to be float32 because others are.

Autocast leaves the kernels of normalisation layers alone, at least on a CPU. Those take an input in
half precision with float32 weights, but not the reverse, and no mix among their own tensors.
"""

import inspect
from collections.abc import Sequence

from torch import Tensor, nn

from .._model._code import code_inside
from .._model._tree import own_modules, statistics_of
from ._casts import Place, singular_vectors

_NORMS = (nn.LayerNorm, nn.GroupNorm, nn.RMSNorm)
_KERNELS = {"layer_norm", "group_norm", "rms_norm", "batch_norm", "instance_norm"}
#: Autocast gives these a half-precision output, whatever their weights are.
_AUTOCAST = (
    nn.Linear,
    nn.Conv1d,
    nn.Conv2d,
    nn.Conv3d,
    nn.ConvTranspose1d,
    nn.ConvTranspose2d,
    nn.ConvTranspose3d,
    nn.MultiheadAttention,
)


def with_norms(places: Sequence[Place], in_float32: set[Tensor]) -> set[Tensor]:
    """These tensors, and those of the norms that could not run beside them in half precision."""
    in_float32 = set(in_float32)
    for owner, name, weight in places:
        together = {weight, *(vector for _, _, vector in singular_vectors(owner, name))}
        if len(together) > 1 and not together.isdisjoint(in_float32):
            in_float32 |= together
    owners = {owner for owner, _, tensor in places if tensor in in_float32}
    norms = set(filter(_is_norm, {owner for owner, _, _ in places}))
    # An embedding or a learnt scale passes float32 on, and any norm may come to see that.
    if all(_is_autocast(type(owner)) for owner in owners - norms):
        norms &= owners
    return in_float32 | {tensor for owner, _, tensor in places if owner in norms}


def _is_norm(module: nn.Module) -> bool:
    return (
        isinstance(module, _NORMS)
        or bool(statistics_of(module))
        or (not own_modules(module) and _calls_a_norm_kernel(type(module)))
    )


def _is_autocast(cls: type[nn.Module]) -> bool:
    return any(inspect.getattr_static(cls, "forward") is known.forward for known in _AUTOCAST)


def _calls_a_norm_kernel(cls: type[nn.Module]) -> bool:
    code = code_inside(inspect.getattr_static(cls, "forward"))
    return code is not None and not _KERNELS.isdisjoint(code.co_names)
