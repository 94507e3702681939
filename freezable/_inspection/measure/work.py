"""The FLOPs of a step, forward and backward, and the frozen layers' share of the backward FLOPs.

An operator does not know its layer. We take it to belong to the layer whose weights were read last,
the *current layer*, so attention goes with the projections before it. The operator's node in
autograd's graph belongs to the same layer.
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
        #: Maps the number of an autograd node to whether that node was made in a frozen layer.
        self._node_is_frozen: dict[int, bool] = {}

    def update_current_layer(self, inputs: list[Tensor], written: Storages) -> None:
        """If an operator's `inputs` include weights, make their layer the current layer.

        All that we store about the current layer is whether it is frozen.

        `written` has the storages of the operator's results. If the operator read only weights, as
        a cast or a transpose does, its results count as weights from now on.
        """
        weights = [tensor for tensor in inputs if self._is_weight(tensor)]
        if not weights:
            return
        self._in_frozen_layer = not any(weight.requires_grad for weight in weights)
        if len(weights) == len(inputs):
            self._weights.update(written)

    def mark_current_layer_frozen(self) -> None:
        """Note that the current layer is frozen.

        Call this when an operator reads a compressed or offloaded weight. `update_current_layer`
        cannot recognise such a weight, because the weight has no storage of its own.
        """
        self._in_frozen_layer = True

    def count(self, operator: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        """Add one call's FLOPs, or list the operator as uncounted if they are unknown."""
        flops = flops_of(operator, args, kwargs, result)
        if flops is None:
            names = {*self._cost.uncounted, operator_name(operator)}
            self._cost.uncounted = tuple(sorted(names))
        elif flops == 0:
            return
        elif in_backward():
            self._add_backward(flops)
        else:
            self._remember_layer_of_latest_node()
            self._cost.forward_flops += flops

    def _is_weight(self, tensor: Tensor) -> bool:
        return any(key in self._weights for key in storages_of([tensor]))

    def _add_backward(self, flops: int) -> None:
        """Add FLOPs to the backward total, and to the frozen share if their layer is frozen."""
        # Gradients are on if checkpointing is running a forward pass again, or with `create_graph`.
        # The operator then adds to autograd's graph, so we find its layer as in a forward pass.
        if torch.is_grad_enabled():
            self._remember_layer_of_latest_node()
            is_frozen = self._in_frozen_layer
        else:
            is_frozen = self._is_running_node_frozen()
        self._cost.backward_flops += flops
        if is_frozen:
            self._cost._frozen_flops += flops

    def _remember_layer_of_latest_node(self) -> None:
        """Note whether the current operator's autograd node is in a frozen layer.

        The operator's node is the node that autograd has made last.
        """
        latest_node_number = next_node_number() - 1
        # An operator that makes no node must not overwrite the note on an earlier node.
        self._node_is_frozen.setdefault(latest_node_number, self._in_frozen_layer)

    def _is_running_node_frozen(self) -> bool:
        """Whether the node that autograd runs was made in a frozen layer.

        If the node's layer is not known, the current layer decides.
        """
        node = running_node()
        if node is None:
            return self._in_frozen_layer
        return self._node_is_frozen.get(node_number(node), self._in_frozen_layer)
