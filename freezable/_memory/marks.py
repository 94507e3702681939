"""Marks: tensors that require a gradient which nobody will read.

A reentrant checkpoint gives no gradients at all unless one of its inputs requires one. So programs
mark the output of their frozen embeddings, and every layer after those then runs backward.
"""

from contextvars import ContextVar
from typing import Any, cast

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.utils._pytree import tree_map_only

from .._torch.tensors import tensors_in

#: Under this key, a node's metadata says whether nothing but our own marks lies behind it.
_ONLY_MARKS = "freezable.only_marks"
#: The `LateMarks` that this thread has begun and not yet ended.
_late: ContextVar["LateMarks | None"] = ContextVar("late", default=None)


class _Mark(torch.autograd.Function):
    """Unlike `requires_grad_()`, this allows in-place operations and stores no gradient."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, leaf: Tensor) -> Tensor:
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None]:
        return None, None


def mark_for_backward(tensor: Tensor) -> Tensor:
    """An alias of the tensor that requires a gradient, and at which the backward pass ends.

    While a `LateMarks` is open, this only notes the request there, and returns the tensor as it is.
    """
    late = _late.get()
    if late is not None:
        late.are_due = True
        return tensor
    # The empty leaf is what makes the result require a gradient.
    marked: Tensor = _Mark.apply(tensor.detach(), torch.empty(0, requires_grad=True))
    cast(Any, marked.grad_fn).metadata[_ONLY_MARKS] = True
    return marked


def is_marked(tensor: Tensor) -> bool:
    """Whether a tensor requires a gradient only because it comes from `mark_for_backward`."""
    if not tensor.requires_grad or tensor.grad_fn is None:
        return False
    return _leads_only_to_marks(tensor.grad_fn)


def with_marks(value: Any, missing: list[Tensor]) -> Any:
    """A nested value in which the tensors listed in `missing` are marked.

    A tensor that only has earlier marks behind it is marked anew, so the backward pass ends there.
    """
    if not torch.is_grad_enabled():
        return value
    to_mark = [one for one in missing if one.is_floating_point() and not one.requires_grad]
    to_mark += filter(is_marked, tensors_in(value))
    if not to_mark:
        return value
    marked = {tensor: mark_for_backward(tensor) for tensor in to_mark}
    return tree_map_only(Tensor, lambda tensor: marked.get(tensor, tensor), value)


class LateMarks:
    """Between `begin` and `end`, nothing is marked. The result of that stretch is marked instead.

    That is safe only where nothing trains and nothing else is read later, as in a cached module.
    """

    #: Whether a mark was ever asked for. It stays set, since a cache hit skips the code that asks.
    are_due = False

    def begin(self) -> None:
        _late.set(self)

    def end(self, result: Any = None, count: int | None = None) -> Any:
        """Returns `result`, with marks on its first `count` tensors or on all."""
        _late.set(None)
        if not self.are_due:
            return result
        return with_marks(result, tensors_in(result)[:count])


def marks_are_late() -> bool:
    """Whether this thread is between the `begin` and the `end` of a `LateMarks`."""
    return _late.get() is not None


def _leads_only_to_marks(last: Any) -> bool:
    """Whether every path back from an autograd node ends at a mark. The node keeps the answer."""
    queue = [last]
    seen = {last}
    for node in queue:  # breadth first, since a parameter that trains is seldom far
        known = node.metadata.get(_ONLY_MARKS)
        if known:
            continue
        # A node with a `variable` accumulates a leaf's gradient. A custom function, such as a
        # reentrant checkpoint, may train what the graph does not show.
        may_train = hasattr(node, "variable") or isinstance(node, BackwardCFunction)
        if known is False or may_train:
            last.metadata[_ONLY_MARKS] = False
            return False
        earlier = {one for one, _ in node.next_functions if one is not None} - seen
        seen |= earlier
        queue += earlier
    last.metadata[_ONLY_MARKS] = True
    return True
