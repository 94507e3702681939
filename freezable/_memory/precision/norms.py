"""The frozen tensors that have to be float32 because others are.

Autocast leaves the kernels of normalisation layers alone, at least on a CPU. Those take an input in
half precision with float32 weights, but not the reverse, and no mix among their own tensors. cuDNN
takes no mix among an RNN's weights either.
"""

import inspect
from collections.abc import Sequence

from torch import Tensor, nn

from ..._torch.tree import own_modules, own_parameters, statistics_of, without_none
from .casts import Place, singular_vectors

_NORMS = (nn.LayerNorm, nn.GroupNorm, nn.RMSNorm)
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
    """The tensors of `in_float32`, and those that could not run beside them in half precision.

    `places` lists the model's tensors, each with its module and its name there.
    """
    in_float32 = set(in_float32)
    # `spectral_norm` multiplies a weight by its singular vectors, so they share a dtype.
    for owner, name, weight in places:
        together = {weight, *(vector for _, _, vector in singular_vectors(owner, name))}
        if len(together) > 1 and not together.isdisjoint(in_float32):
            in_float32 |= together

    owners = {owner for owner, _, tensor in places if tensor in in_float32}
    # The modules that have to be float32 throughout.
    whole = {owner for owner in owners if _is_norm(owner) or isinstance(owner, nn.RNNBase)}
    # An embedding or a learnt scale passes float32 on, and any norm may come to see that.
    if not all(_is_norm(owner) or _is_autocast(type(owner)) for owner in owners):
        whole |= {owner for owner, _, _ in places if _is_norm(owner) or _may_be_norm(owner)}
    return in_float32 | {tensor for owner, _, tensor in places if owner in whole}


def _is_norm(module: nn.Module) -> bool:
    return isinstance(module, _NORMS) or bool(statistics_of(module))


def _may_be_norm(module: nn.Module) -> bool:
    """Whether a module looks like a hand-written norm: a leaf with only 1-D parameters.

    A needless upcast of such a module costs little. A lone scale, as in an RMS norm, needs none.
    """
    if own_modules(module):
        return False
    params = own_parameters(module)
    # One parameter and no `bias`, not even one that is None, is such a lone scale.
    if len(params) <= 1 and not hasattr(module, "bias"):
        return False
    return all(
        not nn.parameter.is_lazy(param) and param.dim() == 1
        for param in without_none(params).values()
    )


def _is_autocast(cls: type[nn.Module]) -> bool:
    """Whether the class runs the `forward` of one of the layers in `_AUTOCAST`."""
    return any(inspect.getattr_static(cls, "forward") is known.forward for known in _AUTOCAST)
