"""Marks: tensors that require a gradient which nobody will read.

A reentrant checkpoint gives no gradients at all unless one of its inputs requires one. So programs
mark the output of their frozen embeddings, and every later layer then runs backward.
"""

from contextvars import ContextVar
from typing import Any, cast

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.utils._pytree import tree_map_only

from .._torch.tensors import tensors_in

#: Under this key, a node's metadata says whether nothing but our own marks lies behind it.
#: A mark's node has the key from the start. Any other node gets the key from `is_marked`.
_ONLY_MARKS = "freezable.only_marks"
#: The `LateMarks` that this thread has begun and not yet ended.
_open_late_marks: ContextVar["LateMarks | None"] = ContextVar("late", default=None)


class _Mark(torch.autograd.Function):
    """Returns an alias that requires a gradient, and discards that gradient in the backward pass.

    Unlike `requires_grad_()`, this allows in-place operations and stores no gradient.
    """

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, leaf: Tensor) -> Tensor:
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None]:
        return None, None


def mark_for_backward(tensor: Tensor) -> Tensor:
    """An alias of the tensor that requires a gradient, and at which the backward pass ends.

    While a `LateMarks` is open, this tells it of the request, and returns the tensor unmarked.
    """
    late = _open_late_marks.get()
    if late is not None:
        late.was_mark_requested = True
        return tensor
    # The empty leaf is what makes the result require a gradient.
    marked: Tensor = _Mark.apply(tensor.detach(), torch.empty(0, requires_grad=True))
    cast(Any, marked.grad_fn).metadata[_ONLY_MARKS] = True
    return marked


def is_marked(tensor: Tensor) -> bool:
    """Whether a tensor requires a gradient only because it comes from `mark_for_backward`."""
    if not tensor.requires_grad or tensor.grad_fn is None:
        return False
    node: Any = tensor.grad_fn
    only_marks = _leads_only_to_marks(node)
    node.metadata[_ONLY_MARKS] = only_marks  # so that searches from later layers stop here
    return only_marks


def with_marks(value: Any, needing_marks: list[Tensor]) -> Any:
    """Return `value`, a tensor or nested containers, with marks on some of its tensors.

    Each floating-point tensor in `needing_marks` is marked, unless it requires a gradient already.

    Any tensor in `value` that requires a gradient only because of earlier marks gets a new mark,
    even if it is not in `needing_marks`. The backward pass then ends at the new mark, and skips the
    layers between the old marks and the new mark.
    """
    if not torch.is_grad_enabled():
        return value
    unmarked = [one for one in needing_marks if one.is_floating_point() and not one.requires_grad]
    to_cut_off = [one for one in tensors_in(value) if is_marked(one)]
    to_mark = unmarked + to_cut_off
    if not to_mark:
        return value
    marked = {tensor: mark_for_backward(tensor) for tensor in to_mark}
    return tree_map_only(Tensor, lambda tensor: marked.get(tensor, tensor), value)


class LateMarks:
    """Puts off marks from `begin` until `end`, so that only the result of that code is marked.

    This is safe only around code that trains nothing, and of which only the result is read later.
    A cached module is such code.
    """

    #: Whether a mark was ever asked for. It stays set, since a cache hit skips the code that asks.
    was_mark_requested = False

    def begin(self) -> None:
        """From now on, `mark_for_backward` in this thread only notes that it was called."""
        _open_late_marks.set(self)

    def end(self) -> None:
        """Let marks be made again."""
        _open_late_marks.set(None)

    def end_and_mark(self, result: Any, *, only_hidden_states: bool = False) -> Any:
        """Call `end`, and return `result` with marks on its tensors if a mark was ever asked for.

        Pass `only_hidden_states` if `result` is the output of a transformer layer. Its first tensor
        is the hidden states, and the next layer needs a mark on those alone.
        """
        self.end()
        if not self.was_mark_requested:
            return result
        tensors = tensors_in(result)
        return with_marks(result, tensors[:1] if only_hidden_states else tensors)


def is_marking_put_off() -> bool:
    """Whether this thread is between the `begin` and the `end` of a `LateMarks`."""
    return _open_late_marks.get() is not None


def _leads_only_to_marks(last: Any) -> bool:
    """Whether every path back from an autograd node ends at a mark."""
    queue = [last]
    seen = {last}
    for node in queue:  # breadth first, since a parameter that trains is seldom far
        if _ONLY_MARKS in node.metadata:  # this node's answer is known, so do not search behind it
            if not node.metadata[_ONLY_MARKS]:
                return False
        elif _may_train_something(node):
            return False
        else:
            earlier = {one for one, _ in node.next_functions if one is not None} - seen
            seen |= earlier
            queue += earlier
    return True


def _may_train_something(node: Any) -> bool:
    accumulates_leaf_gradient = hasattr(node, "variable")
    # A custom function, such as a reentrant checkpoint, may train what the graph does not show.
    is_custom_function = isinstance(node, BackwardCFunction)
    return accumulates_leaf_gradient or is_custom_function
