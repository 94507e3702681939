"""What each operation's backward pass needs of the tensors that it saved.

`RULES` has an entry for each kind of autograd node. For example::

    "ConvolutionBackward0": {"input": if_weight_frozen(shape_only), "weight": cast_again}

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
from .stand_ins import Elementwise, ShapeOnly, ShrinkLater, StandIn

#: Returns what stands in for a node's saved tensor, or None to leave it.
Rule: TypeAlias = Callable[[Node, Tensor, FrozenWeights], StandIn | None]


def shape_only(node: Node, saved: Tensor, weights: FrozenWeights) -> StandIn:
    """The rule for a tensor whose values the backward pass does not read."""
    return ShapeOnly(node, saved)


def cast_again(node: Node, saved: Tensor, weights: FrozenWeights) -> StandIn | None:
    """The rule for what may be autocast's copy of a frozen weight."""
    return weights.stand_in_for(saved)


def if_weight_frozen(rule: Rule) -> Rule:
    """Apply a rule only if the weight, which is the node's second input, needs no gradient."""

    def guarded(node: Node, saved: Tensor, weights: FrozenWeights) -> StandIn | None:
        weight_node, _ = node.next_functions[1]
        if weight_node is not None:
            return None
        return rule(node, saved, weights)

    return guarded


def if_eval(rule: Rule) -> Rule:
    """Apply a rule only if a batch norm ran with `training=False`.

    In training mode, the gradient also flows through the batch's statistics, so the backward pass
    reads the input's values even if the weight is frozen.
    """

    def guarded(node: Node, saved: Tensor, weights: FrozenWeights) -> StandIn | None:
        if saved_setting(node, "training"):
            return None
        return rule(node, saved, weights)

    return guarded


def shrunk_to(shrink: Callable[[Tensor], StandIn | None]) -> Rule:
    """A rule that calls `shrink` to pack a tensor into bits, once nothing else uses the tensor."""

    def rule(node: Node, saved: Tensor, weights: FrozenWeights) -> StandIn | None:
        if not _is_dense(saved):  # packing reads the tensor's memory as one unbroken run
            return None
        return ShrinkLater(saved, shrink)

    return rule


def slope_only(function: Callable[..., Tensor], *setting_names: str) -> Rule:
    """A rule that shrinks the saved input of an elementwise `function` to one bit per element.

    The bit says whether the function's slope at that element is zero. That is enough if the slope
    has only two values, as a clamp's is 0 or 1. `setting_names` are the names under which the node
    has saved the function's other arguments, such as "min".
    """

    def rule(node: Node, saved: Tensor, weights: FrozenWeights) -> StandIn | None:
        if not _is_dense(saved):  # packing into bits reads the tensor's memory as one unbroken run
            return None
        settings = tuple(saved_setting(node, name) for name in setting_names)
        operation = Elementwise(function, settings)
        return ShrinkLater(saved, partial(stand_ins.slope_bits, operation=operation))

    return rule


def pool_indices(dimensions: int) -> Rule:
    """A rule that stores max pooling's indices in the narrowest integer type that holds them.

    `dimensions` is the number of pooled dimensions. In 2D pooling, for example, each index points
    into one plane of the input, and so is below `height * width`. The rule reads those sizes from
    the saved input, so `RULES` lists it before the rule that replaces that input.
    """

    def rule(node: Node, saved: Tensor, weights: FrozenWeights) -> StandIn | None:
        pooled_input = saved_tensor(node, "self")  # torch's name for an operator's first argument
        if pooled_input is None:  # a hook has packed it, or it was freed or changed in place
            return None
        limit = math.prod(pooled_input.shape[-dimensions:])
        return ShrinkLater(saved, partial(stand_ins.short_indices, limit=limit))

    return rule


def _threshold(x: Tensor, threshold: float) -> Tensor:
    """`F.threshold` without its `value`, which does not affect the slope."""
    return F.threshold(x, threshold, value=0)


#: The name of a node, and a rule for each of the tensors that it saves.
RULES: dict[str, dict[str, Rule]] = {
    "ConvolutionBackward0": {"input": if_weight_frozen(shape_only), "weight": cast_again},
    "MmBackward0": {"self": cast_again, "mat2": cast_again},
    "BmmBackward0": {"self": cast_again, "mat2": cast_again},
    "AddmmBackward0": {"mat1": cast_again, "mat2": cast_again},
    "NativeBatchNormBackward0": {"input": if_eval(if_weight_frozen(shape_only))},
    "CudnnBatchNormBackward0": {"input": if_eval(if_weight_frozen(shape_only))},
    "MiopenBatchNormBackward0": {"input": if_eval(if_weight_frozen(shape_only))},
    "ReluBackward0": {"result": shrunk_to(stand_ins.nonzero_bits)},
    "LeakyReluBackward0": {"self": shrunk_to(stand_ins.positive_bits)},
    "LeakyReluBackward1": {"result": shrunk_to(stand_ins.positive_bits)},
    "RreluWithNoiseBackward0": {"self": shrunk_to(stand_ins.positive_bits)},
    "RreluWithNoiseBackward1": {"result": shrunk_to(stand_ins.positive_bits)},
    "PreluKernelBackward0": {"self": if_weight_frozen(shrunk_to(stand_ins.sign_bits))},
    "HardtanhBackward0": {"self": slope_only(F.hardtanh, "min_val", "max_val")},
    "HardsigmoidBackward0": {"self": slope_only(F.hardsigmoid)},
    "HardshrinkBackward0": {"self": slope_only(F.hardshrink, "lambd")},
    "SoftshrinkBackward0": {"self": slope_only(F.softshrink, "lambd")},
    "ThresholdBackward0": {"self": slope_only(_threshold, "threshold")},
    "ThresholdBackward1": {"self": slope_only(_threshold, "threshold")},
    "ClampBackward1": {"self": slope_only(torch.clamp, "min", "max")},
    "ClampMinBackward0": {"self": slope_only(torch.clamp_min, "min")},
    "ClampMaxBackward0": {"self": slope_only(torch.clamp_max, "max")},
    "MaxPool2DWithIndicesBackward0": {"result1": pool_indices(dimensions=2), "self": shape_only},
    "MaxPool3DWithIndicesBackward0": {"result1": pool_indices(dimensions=3), "self": shape_only},
    "AdaptiveMaxPool2DBackward0": {"result1": pool_indices(dimensions=2), "self": shape_only},
    "AdaptiveMaxPool3DBackward0": {"result1": pool_indices(dimensions=3), "self": shape_only},
    "FractionalMaxPool2DBackward0": {"result1": pool_indices(dimensions=2), "self": shape_only},
    "FractionalMaxPool3DBackward0": {"result1": pool_indices(dimensions=3), "self": shape_only},
    "AvgPool2DBackward0": {"self": shape_only},
    "AvgPool3DBackward0": {"self": shape_only},
    "AdaptiveAvgPool2DBackward0": {"self": shape_only},
    "AdaptiveAvgPool3DBackward0": {"self": shape_only},
    "ReflectionPad1DBackward0": {"self": shape_only},
    "ReflectionPad2DBackward0": {"self": shape_only},
    "ReflectionPad3DBackward0": {"self": shape_only},
    "ReplicationPad1DBackward0": {"self": shape_only},
    "ReplicationPad2DBackward0": {"self": shape_only},
    "ReplicationPad3DBackward0": {"self": shape_only},
}


def trim_node(node: Node, weights: FrozenWeights) -> None:
    """Replace each tensor that a node has saved by a stand-in, where a rule gives one.

    `weights` has the frozen weights of the module that made the node.
    """
    for name, rule in RULES.get(type(node).__name__, {}).items():
        saved = saved_tensor(node, name)
        if saved is None or not _can_trim(saved):
            continue
        stand_in = rule(node, saved, weights)
        if stand_in is not None:
            replace_saved(node, name, stand_in)


def _can_trim(tensor: Tensor) -> bool:
    """Whether the tensor is no subclass, is not empty, and lies in memory that has an address."""
    is_plain = type(tensor) in (Tensor, nn.Parameter) and is_ordinary(tensor)
    return is_plain and has_plain_memory(tensor.device) and tensor.numel() > 0


def _is_dense(tensor: Tensor) -> bool:
    """Whether the elements lie in memory with no gap and no overlap, in any order."""
    return tensor.is_contiguous() or tensor.permute(tensor.dim_order()).is_contiguous()
