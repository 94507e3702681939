"""Cutting off the frozen layers of T5 and its relatives, which hand position biases on.

Under checkpointing those biases require a gradient, and torch picks its attention kernel by that.
To keep every bit, they stay marked. A layer whose output requires a gradient only because of them
loses its graph as soon as it returns.
"""

from typing import Any

import torch
from torch import Tensor, nn

from ._reentrant import idle_mark, is_reentrant, trains, wants_gradient
from ._walk import leaves_behind, tensors_in


def after_layer(layer: nn.Module, args: tuple[Any, ...], output: object) -> Any:
    if torch.compiler.is_compiling() or type(output) is not tuple or not torch.is_grad_enabled():
        return None
    if any(map(wants_gradient, tensors_in(args))) or trains(layer):
        return None
    returned = list(tensors_in(output))
    for leaf in leaves_behind(returned):
        is_new_bias = type(leaf) is Tensor and any(leaf is tensor for tensor in returned)
        if wants_gradient(leaf) and not is_new_bias:
            return None  # a hook, say, has brought in something that trains
    marks_all = is_reentrant(layer)  # all that such a checkpoint returns requires a gradient

    def cut(item: object) -> object:
        if not isinstance(item, Tensor) or not item.is_floating_point():
            return item
        return idle_mark(item) if item.requires_grad or marks_all else item

    return (output[0].detach(), *map(cut, output[1:]))
