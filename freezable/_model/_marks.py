"""Marks: tensors that require a gradient which nobody will read.

A reentrant checkpoint gives no gradients at all unless one of its inputs requires one. So programs
mark the output of their frozen embeddings, and every layer after those then runs backward.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

#: Under this key, a node's metadata says whether nothing but our own marks lies behind it.
_ONLY_MARKS = "freezable.only_marks"


class _Mark(torch.autograd.Function):
    """Unlike `requires_grad_()`, this allows in-place operations and stores no gradient."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, leaf: Tensor) -> Tensor:
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None]:
        return None, None


def mark(tensor: Tensor) -> Tensor:
    """An alias of the tensor that requires a gradient, and at which the backward pass ends."""
    marked: Any = _Mark.apply(tensor.detach(), torch.empty(0, requires_grad=True))
    marked.grad_fn.metadata[_ONLY_MARKS] = True
    return marked  # type: ignore[no-any-return]


def is_marked(tensor: Tensor) -> bool:
    """Whether it requires a gradient for no other reason than that it comes from a `mark`."""
    return tensor.grad_fn is not None and leads_only_to(tensor.grad_fn, _ONLY_MARKS)


def leads_only_to(last: Any, key: object, accepts: Callable[[Tensor], bool] | None = None) -> bool:
    """Whether every path back from a node ends at a leaf that is accepted.

    A node that has an answer under `key` in its metadata ends a path too, and `last` is given one.
    """
    queue, seen = [last], {last}
    for node in queue:  # breadth first, since a parameter that trains is seldom far
        answer = node.metadata.get(key)
        if answer is None and hasattr(node, "variable"):
            answer = accepts is not None and accepts(node.variable)
        # A custom function, such as a reentrant checkpoint, may train what the graph does not show.
        if answer is False or (answer is None and isinstance(node, BackwardCFunction)):
            last.metadata[key] = False
            return False
        if answer is None:
            earlier = {one for one, _ in node.next_functions if one is not None} - seen
            seen |= earlier
            queue += earlier
    last.metadata[key] = True
    return True
