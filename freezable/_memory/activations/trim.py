"""`trim_activations`: forward hooks that find the autograd nodes which each module has made.

A module's `forward` may call any function, such as `F.relu`, so its class does not say what it
saves. The graph does. After each call, a hook walks back from the output over the new nodes.

To *trim* a node is to replace the tensors that it has saved by smaller ones that serve as well.
"""

import bisect
import threading
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from ..._core.eval_mode.policies import policy_for
from ..._core.transaction import on_rollback, transaction
from ..._errors import FreezableError, warn_once
from ..._selectors import Selection, Selector
from ..._torch.hooks import Handle, add_hooks
from ..._torch.private.autograd import (
    autograd_is_ordinary,
    has_plain_memory,
    next_node_number,
    node_number,
)
from ..._torch.tensors import tensors_in
from ..._torch.tree import Tree
from .casts import FrozenWeights
from .rules import trim
from .stand_ins import shrink_unshared


@transaction
def trim_activations(
    module: nn.Module, *include: Selector, exclude: Selector | None = ()
) -> Handle:
    """Save activation memory in frozen layers that a gradient has to pass through.

    >>> critic = freezable.freeze(nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.MaxPool2d(2)))
    >>> image = torch.rand(1, 3, 32, 32, requires_grad=True)
    >>> with freezable.trim_activations(critic):
    ...     score = critic(image).sum()  # holds bits and short indices, where torch holds floats
    >>> score.backward()
    >>> image.grad.shape
    torch.Size([1, 3, 32, 32])

    The layers then keep only what the gradient of their input needs. Outputs and gradients stay the
    same, bit for bit. Each forward pass looks at what is frozen at that time, so you can go on
    freezing and unfreezing.

    Copies and pickles of the model are not trimmed. On MPS and XLA, this trims nothing and warns.

    Args:
        module: Any module.
        include: The submodules to trim, with the functions that they call. With none, all.
        exclude: The submodules to leave as they are.

    Returns:
        A handle. Its `remove()`, or the end of its `with` statement, restores the model. Forward
        passes that have already run can still be differentiated.

    Raises:
        FreezableError: If the selection contains no module that can be trimmed.
    """
    tree = Tree(module)
    selection = Selection(tree, include, exclude)
    # What these modules compute counts as the work of the module that calls them.
    unhooked: set[nn.Module] = set()
    for part in tree.modules:
        if policy_for(type(part)).takes_no_hooks:
            unhooked.update(part.modules())
    # Modules that are not selected get hooks too, so that their nodes can be told apart.
    selected = {
        part: all(entry in selection for entry in (part, *part.parameters(recurse=False)))
        for part in tree.modules
        if part not in unhooked and type(part).forward is not nn.Module.forward
    }
    if not any(selected.values()):
        raise FreezableError(
            "There is no module to trim. Select modules, not parameters. For a scripted module or "
            "a TransformerEncoderLayer, select the module that calls it, or wrap it in "
            "nn.Sequential."
        )
    # All modules share these hooks, so that like layers can share compiled code.
    forward = ForwardPass()
    handle = Handle()
    on_rollback(handle.remove)
    before = {flag: partial(_before, forward, flag) for flag in (False, True)}
    after = partial(_after, forward)
    for part, is_selected in selected.items():
        add_hooks(part, handle, before[is_selected], after)
    return handle


class OpenCall(NamedTuple):
    """A call of a module that has begun and not yet returned."""

    module: nn.Module
    #: None if the module is not selected.
    weights: FrozenWeights | None


class ForwardPass(threading.local):
    """What a thread knows of the forward pass that it is in.

    Nodes are numbered as they are made, so each range of numbers between two hooks belongs to
    the innermost module that was running. Nodes from before the outermost call are never entered.
    """

    def __init__(self) -> None:
        self.calls: list[OpenCall] = []
        #: The first number of each range, and the weights of its module if it is to be trimmed.
        self.starts: list[int] = []
        self.owners: list[FrozenWeights | None] = []
        #: The numbers of the nodes that have been visited.
        self.seen: set[int] = set()

    def enter(self, module: nn.Module, selected: bool) -> None:
        """A module's call begins, so the nodes that are made from now on are its own."""
        self._end(module)  # Ctrl-C skips the hook that would have ended its last call
        self.calls.append(OpenCall(module, FrozenWeights(module) if selected else None))
        is_plain = (
            autograd_is_ordinary()
        )  # false under saved-tensor hooks, `torch.func` or a tracer
        self._start_range(is_plain)
        if is_plain:
            shrink_unshared()  # earlier layers' saved tensors may have no other user by now

    def leave(self, module: nn.Module, output: object) -> None:
        """A module's call has returned. Trim its nodes, and give the next ones to its caller."""
        is_plain = (
            autograd_is_ordinary()
        )  # false under saved-tensor hooks, `torch.func` or a tracer
        if is_plain and self.calls[-1].weights:  # only a selected module has `weights`
            outputs = tensors_in(output)
            self._warn_of_other_devices(outputs)
            self._trim_behind(outputs)
        self._end(module)
        if self.calls:
            self._start_range(is_plain)
        elif is_plain:  # the pass is over, so no later `enter` would shrink the last saved tensors
            shrink_unshared()

    def _end(self, module: nn.Module) -> None:
        """Close this module's call and those inside it. After the outermost, forget the pass."""
        for depth, call in enumerate(self.calls):
            if call.module is module:
                del self.calls[depth:]
                break
        if not self.calls:
            self.starts = []
            self.owners = []
            self.seen = set()

    def _start_range(self, is_plain: bool) -> None:
        """Give the nodes that are made from now on to the innermost open call.

        `is_plain` is false under saved-tensor hooks, `torch.func` or a tracer. Then neither this
        range nor the one before it gets an owner, since trimming their nodes could run those hooks.
        """
        if self.owners and not is_plain:
            self.owners[-1] = None
        self.starts.append(next_node_number())
        self.owners.append(self.calls[-1].weights if is_plain else None)

    def _warn_of_other_devices(self, outputs: list[Tensor]) -> None:
        """Warn if an output is on a device where nothing can be trimmed.

        Only a forward pass can tell, since a trainer may move the model at any time.
        """
        for tensor in outputs:
            if not has_plain_memory(tensor.device) and not tensor.is_meta:
                warn_once(
                    [self.calls[0].module],
                    "cannot trim on this device",
                    f"trim_activations() cannot trim on {tensor.device.type}, and saves no memory "
                    "there. Use torch.utils.checkpoint instead.",
                )

    def _trim_behind(self, outputs: list[Tensor]) -> None:
        """Trim the new nodes that lead to these outputs, in the order in which they were made."""
        found: dict[int, Node] = {}
        stack = [tensor.grad_fn for tensor in outputs]
        while stack:
            node = stack.pop()
            if node is None:
                continue
            number = node_number(node)
            if number >= self.starts[0] and number not in self.seen:
                self.seen.add(number)
                found[number] = node
                stack += [earlier for earlier, _ in node.next_functions]
        for number in sorted(found):
            its_range = bisect.bisect_right(self.starts, number) - 1
            weights = self.owners[its_range]
            if weights is not None:
                trim(found[number], weights)


def _before(forward: ForwardPass, selected: bool, module: nn.Module, args: object) -> None:
    if not torch.compiler.is_compiling() and torch.is_grad_enabled():
        forward.enter(module, selected)


def _after(forward: ForwardPass, module: nn.Module, args: object, output: object) -> None:
    if not torch.compiler.is_compiling() and forward.calls:
        forward.leave(module, output)
