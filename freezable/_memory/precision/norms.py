"""The frozen tensors that have to be float32 because others are.

Autocast does not cast the arguments of normalisation layers, at least on a CPU. A norm's kernel
takes a half-precision input with float32 weights, but not a float32 input with half-precision
weights. All the norm's own tensors must have one dtype. cuDNN asks the same of an RNN's weights.

A *place* is a tuple of a tensor's module, its name there, and the tensor.
"""

import inspect
from collections.abc import Sequence

from torch import Tensor, nn

from ..._torch.tree import own_modules, own_parameters, statistics_of, without_none
from .casts import Place, spectral_norm_vectors

_NORMS = (nn.LayerNorm, nn.GroupNorm, nn.RMSNorm)
#: Autocast gives these a half-precision output, whatever their weights are.
_AUTOCAST_LAYERS = (
    nn.Linear,
    nn.Conv1d,
    nn.Conv2d,
    nn.Conv3d,
    nn.ConvTranspose1d,
    nn.ConvTranspose2d,
    nn.ConvTranspose3d,
    nn.MultiheadAttention,
)


def with_those_that_must_match(places: Sequence[Place], in_float32: set[Tensor]) -> set[Tensor]:
    """The tensors of `in_float32`, and all others that must be float32 for the model to run.

    `places` lists all the model's tensors.
    """
    in_float32 = _with_spectral_norm_partners(places, in_float32)
    float32_modules = _modules_that_need_float32(places, in_float32)
    return in_float32 | {tensor for module, _, tensor in places if module in float32_modules}


def _with_spectral_norm_partners(places: Sequence[Place], tensors: set[Tensor]) -> set[Tensor]:
    """`tensors`, and all their partners under `spectral_norm`.

    `spectral_norm` multiplies a weight by its vectors `u` and `v`, so these partners need the same
    dtype. If one of them is in `tensors`, the result has them all.
    """
    result = set(tensors)
    for module, name, weight in places:
        vectors = [vector for _, _, vector in spectral_norm_vectors(module, name)]
        partners = {weight, *vectors}
        if vectors and partners & result:
            result |= partners
    return result


def _modules_that_need_float32(places: Sequence[Place], in_float32: set[Tensor]) -> set[nn.Module]:
    """The modules in which every tensor must become float32.

    They are the norms and RNNs that have a tensor in `in_float32`, and the norms that may get a
    float32 input.
    """
    with_float32 = {module for module, _, tensor in places if tensor in in_float32}
    found = {module for module in with_float32 if _takes_one_dtype(module)}
    some_output_may_be_float32 = any(map(_may_output_float32, with_float32))
    if some_output_may_be_float32:  # we cannot tell which norms receive it, so take them all
        found |= {
            module for module, _, _ in places if _is_norm(module) or _looks_like_layer_norm(module)
        }
    return found


def _takes_one_dtype(module: nn.Module) -> bool:
    """Whether the module's kernels need all its tensors in the same dtype."""
    return _is_norm(module) or isinstance(module, nn.RNNBase)


def _may_output_float32(module: nn.Module) -> bool:
    """Whether a module with float32 weights may output float32 under autocast, as embeddings do."""
    return not _is_norm(module) and not _is_autocast_layer(type(module))


def _is_norm(module: nn.Module) -> bool:
    """Whether the module is one of `_NORMS`, or has running statistics as BatchNorm does."""
    return isinstance(module, _NORMS) or bool(statistics_of(module))


def _looks_like_layer_norm(module: nn.Module) -> bool:
    """Whether a module may be a hand-written layer norm: a leaf with only 1-D parameters.

    A module that only scales its input does not count, since it works in any mix of dtypes. A wrong
    True costs little, since it only puts a few 1-D parameters in float32.
    """
    if own_modules(module) or _is_lone_scale(module):
        return False
    return all(
        not nn.parameter.is_lazy(param) and param.dim() == 1
        for param in without_none(own_parameters(module)).values()
    )


def _is_lone_scale(module: nn.Module) -> bool:
    """Whether the module has at most one parameter and no `bias`, like a hand-written RMS norm.

    Such a norm only multiplies by its scale, which works in any mix of dtypes. A hand-written layer
    norm may have only one parameter too, but it calls a kernel that needs matching dtypes. We tell
    it apart by its attribute `bias`, which it usually has even if the value is None.
    """
    return len(own_parameters(module)) <= 1 and not hasattr(module, "bias")


def _is_autocast_layer(cls: type[nn.Module]) -> bool:
    """Whether the class runs the `forward` of one of `_AUTOCAST_LAYERS`."""
    forward = inspect.getattr_static(cls, "forward")
    return any(forward is layer.forward for layer in _AUTOCAST_LAYERS)
