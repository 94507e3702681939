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
    """An alias of the tensor that requires a gradient, and at which the backward pass ends."""
    if late := _late.get():
        late.are_due = True
        return tensor
    marked: Tensor = _Mark.apply(tensor.detach(), torch.empty(0, requires_grad=True))
    cast(Any, marked.grad_fn).metadata[_ONLY_MARKS] = True
    return marked


def is_marked(tensor: Tensor) -> bool:
    """Whether it requires a gradient only because it comes from `mark_for_backward`."""
    node = tensor.grad_fn if tensor.requires_grad else None
    return node is not None and _leads_only_to_marks(node)


def with_marks(value: Any, missing: list[Tensor]) -> Any:
    """Mark the tensors that are `missing` a mark, and cut off those that lead to nothing else."""
    lacking = [t for t in missing if t.is_floating_point() and not t.requires_grad]
    needless = filter(is_marked, tensors_in(value))
    marks = (
        {t: mark_for_backward(t) for t in (*lacking, *needless)} if torch.is_grad_enabled() else {}
    )
    return tree_map_only(Tensor, lambda t: marks.get(t, t), value) if marks else value


class LateMarks:
    """Between `begin` and `end`, nothing is marked. The result of that stretch is marked instead.

    That is safe only where nothing trains and nothing else is read later, as in a cached module.
    """

    #: This stays set, since a cache's hit skips the code that would set it.
    are_due = False

    def begin(self) -> None:
        _late.set(self)

    def end(self, result: Any = None, count: int | None = None) -> Any:
        """Returns `result`, with marks on its first `count` tensors or on all."""
        _late.set(None)
        return with_marks(result, tensors_in(result)[:count]) if self.are_due else result


def marks_are_late() -> bool:
    return _late.get() is not None


def _leads_only_to_marks(last: Any) -> bool:
    """Whether every path back from a node ends at a mark. The node remembers the answer."""
    queue, seen = [last], {last}
    for node in queue:  # breadth first, since a parameter that trains is seldom far
        # A custom function, such as a reentrant checkpoint, may train what the graph does not show.
        may_train = hasattr(node, "variable") or isinstance(node, BackwardCFunction)
        if not node.metadata.get(_ONLY_MARKS, not may_train):
            last.metadata[_ONLY_MARKS] = False
            return False
        if _ONLY_MARKS not in node.metadata:
            earlier = {one for one, _ in node.next_functions if one is not None} - seen
            seen |= earlier
            queue += earlier
    last.metadata[_ONLY_MARKS] = True
    return True
