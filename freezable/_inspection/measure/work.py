"""The FLOPs of a step, divided into forward and backward, and into frozen and trainable layers.

An operator does not know its layer. We take it to belong to the layer whose weights were read last,
so attention goes with the projections before it. Its node in autograd's graph belongs there too.
"""

import weakref
from typing import Any

import torch
from torch import Tensor, nn

from ..._torch.private.autograd import in_backward, next_node_number, node_number
from ..._torch.private.operators import operator_name, running_node
from .cost import Cost
from .flops import flops_of
from .memory import Storages, storages_of


class WorkCounter:
    """Fills in the FLOPs of a `Cost`."""

    def __init__(self, cost: Cost, module: nn.Module) -> None:
        self._cost = cost
        #: The storages of parameters, and of what is computed from them alone, such as casts.
        self._weights = weakref.WeakValueDictionary(storages_of(module.parameters()))
        self._in_frozen_layer = False
        #: By the number of each autograd node, whether it was made in a frozen layer.
        self._node_is_frozen: dict[int, bool] = {}

    def note_weights(self, inputs: list[Tensor], written: Storages) -> None:
        """If an operator's `inputs` include weights, note whether their layer is frozen.

        `written` has the storages of its results. If it read only weights, they count as weights
        too.
        """
        weights = [tensor for tensor in inputs if self._is_weight(tensor)]
        if not weights:
            return
        self._in_frozen_layer = not any(weight.requires_grad for weight in weights)
        if len(weights) == len(inputs):
            self._weights.update(written)

    def note_frozen_layer(self) -> None:
        """An operator reads a compressed or offloaded weight, which has no storage to go by."""
        self._in_frozen_layer = True

    def count(self, operator: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        """Add one call's FLOPs, or list the operator as uncounted if they are unknown."""
        flops = flops_of(operator, args, kwargs, result)
        if flops is None:
            names = {*self._cost.uncounted, operator_name(operator)}
            self._cost.uncounted = tuple(sorted(names))
        elif flops > 0:
            self._add(flops)

    def _is_weight(self, tensor: Tensor) -> bool:
        return any(key in self._weights for key in storages_of([tensor]))

    def _add(self, flops: int) -> None:
        """Add an operator's FLOPs to the forward or the backward count.

        A forward operator notes for its autograd node, which is the latest one, whether its layer
        is frozen. A backward operator looks that up for the node that is running.
        """
        is_frozen = self._in_frozen_layer
        node = running_node()
        if not in_backward() or torch.is_grad_enabled():  # a forward pass, or its recomputation
            self._node_is_frozen.setdefault(next_node_number() - 1, is_frozen)
        elif node is not None:
            is_frozen = self._node_is_frozen.get(node_number(node), is_frozen)

        if not in_backward():
            self._cost.forward_flops += flops
            return
        self._cost.backward_flops += flops
        if is_frozen:
            self._cost._frozen_flops += flops
