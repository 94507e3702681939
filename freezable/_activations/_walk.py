"""Finding the nodes that the modules of a model have made, and which module made each."""

import bisect
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.autograd.graph import Node

from .._torch._saved import graph_is_plain, next_node_number, node_number
from ._casts import Weights
from ._rules import trim
from ._waiting import shrink_unshared


class Call(NamedTuple):
    module: nn.Module
    #: None if the module is not selected.
    weights: Weights | None


class Walk(threading.local):
    """What a thread knows of the forward pass that it is in.

    Nodes are numbered as they are made, so each stretch of numbers between two hooks belongs to
    the innermost module that was running. Nodes from before the outermost call are never entered.
    """

    def __init__(self) -> None:
        self.calls: list[Call] = []
        #: The first number of each stretch, and the weights of its module if it is to be trimmed.
        self.starts: list[int] = []
        self.owners: list[Weights | None] = []
        self.seen: set[int] = set()

    def enter(self, module: nn.Module, selected: bool) -> None:
        self._end(module)  # Ctrl-C skips the hook that would have ended its last call
        self.calls.append(Call(module, Weights(module) if selected else None))
        is_plain = graph_is_plain()
        self._start_stretch(is_plain)
        if is_plain:
            shrink_unshared()

    def leave(self, module: nn.Module, output: object) -> None:
        is_plain = graph_is_plain()
        if is_plain and self.calls[-1].weights:
            self._trim_behind(output)
        self._end(module)
        if self.calls:
            self._start_stretch(is_plain)
        elif is_plain:
            shrink_unshared()

    def _end(self, module: nn.Module) -> None:
        for depth, call in enumerate(self.calls):
            if call.module is module:
                del self.calls[depth:]
                break
        if not self.calls:
            self.starts, self.owners, self.seen = [], [], set()

    def _start_stretch(self, is_plain: bool) -> None:
        """Nodes next to a call under saved-tensor hooks are skipped, so as not to run those."""
        if self.owners and not is_plain:
            self.owners[-1] = None
        self.starts.append(next_node_number())
        self.owners.append(self.calls[-1].weights if is_plain else None)

    def _trim_behind(self, output: object) -> None:
        first, seen = self.starts[0], self.seen
        found: dict[int, Node] = {}
        stack = [tensor.grad_fn for tensor in tensors_in(output)]
        while stack:
            node = stack.pop()
            if node is not None and (number := node_number(node)) >= first and number not in seen:
                seen.add(number)
                found[number] = node
                stack += [earlier for earlier, _ in node.next_functions]
        for number in sorted(found):
            if weights := self.owners[bisect.bisect_right(self.starts, number) - 1]:
                trim(found[number], weights)


def tensors_in(output: object) -> Iterator[Tensor]:
    if isinstance(output, Tensor):
        yield output
    elif isinstance(output, (tuple, list, dict)):
        for item in output.values() if isinstance(output, dict) else output:
            yield from tensors_in(item)


def leaves_behind(tensors: list[Tensor]) -> list[Tensor]:
    """The tensors that a backward pass from these would give a gradient to."""
    leaves, seen = [], set()
    stack: list[Any] = [tensor.grad_fn for tensor in tensors]
    while stack:
        node = stack.pop()
        if node is not None and node not in seen:
            seen.add(node)
            stack += [earlier for earlier, _ in node.next_functions]
            if hasattr(node, "variable"):
                leaves.append(node.variable)
    return leaves
