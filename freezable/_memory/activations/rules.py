"""What each operation's backward pass needs of the tensors that it saved.

`RULES` has an entry for each kind of autograd node. For example::

    "ConvolutionBackward0": {"input": if_frozen(shape), "weight": cast}

says that only the shape of a convolution's input counts if its weight is frozen, and that
autocast's copy of the weight can be made again. The functions above the table are its vocabulary.

A rule returns a *stand-in*: a callable that takes less memory than the saved tensor, and that gives
the backward pass a tensor which serves as well.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import TypeAlias

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.nn import functional as F

from ..._torch.private.autograd import has_plain_memory, replace_saved, saved_setting, saved_tensor
from ..._torch.tensors import is_ordinary
from . import stand_ins
from .casts import FrozenWeights
from .stand_ins import Restore, ShapeOnly, ShrinkLater

#: Returns what stands in for a node's saved tensor, or None to leave it.
Rule: TypeAlias = Callable[[Node, Tensor, FrozenWeights], Restore | None]


def shape(node: Node, saved: Tensor, weights: FrozenWeights) -> Restore:
    """The rule for a tensor whose values the backward pass does not read."""
    return ShapeOnly(node, saved)


def cast(node: Node, saved: Tensor, weights: FrozenWeights) -> Restore | None:
    """The rule for what may be autocast's copy of a frozen weight."""
    return weights.recast(saved)


def if_frozen(rule: Rule) -> Rule:
    """Apply a rule only if the weight, which is the node's second input, needs no gradient."""

    def guarded(node: Node, saved: Tensor, weights: FrozenWeights) -> Restore | None:
        weight_node, _ = node.next_functions[1]
        if weight_node is not None:
            return None
        return rule(node, saved, weights)

    return guarded


def if_eval(rule: Rule) -> Rule:
    """Apply a rule only if the operation ran with `training=False`."""

    def guarded(node: Node, saved: Tensor, weights: FrozenWeights) -> Restore | None:
        if saved_setting(node, "training"):
            return None
        return rule(node, saved, weights)

    return guarded


def bits(shrink: Callable[[Tensor], Restore | None]) -> Rule:
    """A rule that has `shrink` pack a dense tensor into bits, once nothing else uses the tensor."""

    def rule(node: Node, saved: Tensor, weights: FrozenWeights) -> Restore | None:
        if not _is_dense(saved):
            return None
        return ShrinkLater(saved, shrink)

    return rule


def slope(function: Callable[..., Tensor], *names: str) -> Rule:
    """A rule for a function that is flat in places. `names` are its settings on the node."""

    def rule(node: Node, saved: Tensor, weights: FrozenWeights) -> Restore | None:
        settings = [saved_setting(node, name) for name in names]
        shrink = partial(stand_ins.sloped, function=(function, *settings))
        return bits(shrink)(node, saved, weights)

    return rule


def indices(dimensions: int) -> Rule:
    """A rule for max pooling's indices, which point into this many last dimensions of the input."""

    def rule(node: Node, saved: Tensor, weights: FrozenWeights) -> Restore | None:
        source = saved_tensor(node, "self")
        if source is None:  # without the input's shape, the largest index is unknown
            return None
        limit = math.prod(source.shape[-dimensions:])
        return ShrinkLater(saved, partial(stand_ins.indices, limit=limit))

    return rule


def _threshold(x: Tensor, threshold: float) -> Tensor:
    return F.threshold(x, threshold, 0)


#: The name of a node, and a rule for each of the tensors that it saves.
RULES: dict[str, dict[str, Rule]] = {
    "ConvolutionBackward0": {"input": if_frozen(shape), "weight": cast},
    "MmBackward0": {"self": cast, "mat2": cast},
    "BmmBackward0": {"self": cast, "mat2": cast},
    "AddmmBackward0": {"mat1": cast, "mat2": cast},
    "NativeBatchNormBackward0": {"input": if_eval(if_frozen(shape))},
    "CudnnBatchNormBackward0": {"input": if_eval(if_frozen(shape))},
    "MiopenBatchNormBackward0": {"input": if_eval(if_frozen(shape))},
    "ReluBackward0": {"result": bits(stand_ins.nonzero)},
    "LeakyReluBackward0": {"self": bits(stand_ins.positive)},
    "LeakyReluBackward1": {"result": bits(stand_ins.positive)},
    "RreluWithNoiseBackward0": {"self": bits(stand_ins.positive)},
    "RreluWithNoiseBackward1": {"result": bits(stand_ins.positive)},
    "PreluKernelBackward0": {"self": if_frozen(bits(stand_ins.sign))},
    "HardtanhBackward0": {"self": slope(F.hardtanh, "min_val", "max_val")},
    "HardsigmoidBackward0": {"self": slope(F.hardsigmoid)},
    "HardshrinkBackward0": {"self": slope(F.hardshrink, "lambd")},
    "SoftshrinkBackward0": {"self": slope(F.softshrink, "lambd")},
    "ThresholdBackward0": {"self": slope(_threshold, "threshold")},
    "ThresholdBackward1": {"self": slope(_threshold, "threshold")},
    "ClampBackward1": {"self": slope(torch.clamp, "min", "max")},
    "ClampMinBackward0": {"self": slope(torch.clamp_min, "min")},
    "ClampMaxBackward0": {"self": slope(torch.clamp_max, "max")},
    "MaxPool2DWithIndicesBackward0": {"result1": indices(2), "self": shape},
    "MaxPool3DWithIndicesBackward0": {"result1": indices(3), "self": shape},
    "AdaptiveMaxPool2DBackward0": {"result1": indices(2), "self": shape},
    "AdaptiveMaxPool3DBackward0": {"result1": indices(3), "self": shape},
    "FractionalMaxPool2DBackward0": {"result1": indices(2), "self": shape},
    "FractionalMaxPool3DBackward0": {"result1": indices(3), "self": shape},
    "AvgPool2DBackward0": {"self": shape},
    "AvgPool3DBackward0": {"self": shape},
    "AdaptiveAvgPool2DBackward0": {"self": shape},
    "AdaptiveAvgPool3DBackward0": {"self": shape},
    "ReflectionPad1DBackward0": {"self": shape},
    "ReflectionPad2DBackward0": {"self": shape},
    "ReflectionPad3DBackward0": {"self": shape},
    "ReplicationPad1DBackward0": {"self": shape},
    "ReplicationPad2DBackward0": {"self": shape},
    "ReplicationPad3DBackward0": {"self": shape},
}


def trim(node: Node, weights: FrozenWeights) -> None:
    """Replace each tensor that a node has saved by a stand-in, where a rule gives one.

    `weights` has the frozen weights of the module that made the node.
    """
    for name, rule in RULES.get(type(node).__name__, {}).items():
        saved = saved_tensor(node, name)
        if saved is None or not _can_trim(saved):
            continue
        restore = rule(node, saved, weights)
        if restore is not None:
            replace_saved(node, name, restore)


def _can_trim(tensor: Tensor) -> bool:
    is_plain = type(tensor) in (Tensor, nn.Parameter) and is_ordinary(tensor)
    return is_plain and has_plain_memory(tensor.device) and tensor.numel() > 0


def _is_dense(tensor: Tensor) -> bool:
    """Whether the elements lie in memory with no gap and no overlap, in any order."""
    return tensor.is_contiguous() or tensor.permute(tensor.dim_order()).is_contiguous()
