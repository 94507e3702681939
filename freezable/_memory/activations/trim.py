"""`trim_activations`: forward hooks that find the autograd nodes which each module has made.

A module's `forward` may call any function, such as `F.relu`, so its class does not say what it
saves. The graph does. After each call, a hook walks back from the output over the new nodes.

To *trim* a node is to replace the tensors that it has saved by smaller ones that serve as well.
Autograd is *ordinary* except under `torch.func`, a tracer, or saved-tensor hooks such as those of
checkpointing. Nothing is trimmed or shrunk unless autograd is ordinary.

Some saved tensors are *pending*: trimming has chosen to shrink them, to bits for example, but has
to wait until nothing else uses their memory.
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
from .rules import trim_node
from .stand_ins import shrink_pending_tensors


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
    # Modules that are not selected get hooks too, so that their nodes can be told apart.
    is_selected_by_module = {
        part: _is_wholly_selected(part, selection) for part in _modules_to_hook(tree)
    }
    if not any(is_selected_by_module.values()):
        raise FreezableError(
            "There is no module to trim. Select modules, not parameters. For a scripted module or "
            "a TransformerEncoderLayer, select the module that calls it, or wrap it in "
            "nn.Sequential."
        )
    handle = Handle()
    on_rollback(handle.remove)
    _add_trimming_hooks(is_selected_by_module, handle)
    return handle


def _modules_to_hook(tree: Tree) -> list[nn.Module]:
    """The modules that have a `forward` and can safely take hooks.

    A scripted module refuses hooks. A `TransformerEncoderLayer` loses its fast path if it or any of
    its submodules has a hook. Such modules and their submodules get no hooks, and are trimmed as a
    part of the module that calls them.
    """
    unhookable: set[nn.Module] = set()
    for module in tree.modules:
        if policy_for(type(module)).takes_no_hooks:
            unhookable.update(module.modules())
    return [module for module in tree.modules if module not in unhookable and _has_forward(module)]


def _has_forward(module: nn.Module) -> bool:
    """Whether the module's class defines `forward`. A container such as `ModuleList` does not."""
    return type(module).forward is not nn.Module.forward


def _is_wholly_selected(module: nn.Module, selection: Selection) -> bool:
    """Whether the selection has the module, and leaves none of its own parameters out."""
    own_params = module.parameters(recurse=False)
    return module in selection and all(param in selection for param in own_params)


def _add_trimming_hooks(is_selected_by_module: dict[nn.Module, bool], handle: Handle) -> None:
    """Give each of these modules a pre-hook and a post-hook, which report to one tracker."""
    tracker = PassTracker()
    # The modules share their hook objects, so that `torch.compile` can use one compiled graph for
    # layers that are alike.
    pre_hooks = {
        is_selected: partial(_before_forward, tracker, is_selected) for is_selected in (False, True)
    }
    post_hook = partial(_after_forward, tracker)
    for module, is_selected in is_selected_by_module.items():
        add_hooks(module, handle, pre_hooks[is_selected], post_hook)


class OpenCall(NamedTuple):
    """A call of a module that has begun and not yet returned."""

    module: nn.Module
    #: The module's frozen weights, which trimming needs. None if the module is not selected.
    weights: FrozenWeights | None

    @property
    def is_selected(self) -> bool:
        return self.weights is not None


class PassTracker(threading.local):
    """What a thread knows of the forward pass that it is in.

    Nodes are numbered as they are made, so each range of numbers between two hooks belongs to
    the innermost module that was running. Nodes from before the outermost call are left alone.
    """

    def __init__(self) -> None:
        self.calls: list[OpenCall] = []
        #: The first node number of each range.
        self.range_starts: list[int] = []
        #: For each range, the frozen weights of its module, or None if it is not to be trimmed.
        self.range_weights: list[FrozenWeights | None] = []
        #: The numbers of the nodes that have been visited.
        self.visited: set[int] = set()

    def enter(self, module: nn.Module, is_selected: bool) -> None:
        """Open a call of `module`, so that the nodes which are made from now on belong to it."""
        # Close any earlier call of this module. One stays open after Ctrl-C, which skips `leave`.
        # A module that calls itself looks the same, so the rest of its outer call is not tracked
        # as its own.
        self._close_call(module)
        weights = FrozenWeights(module) if is_selected else None
        self.calls.append(OpenCall(module, weights))
        if autograd_is_ordinary():
            self._start_range(weights)
            shrink_pending_tensors()  # earlier layers' tensors may have no other user by now
        else:
            self._skip_last_and_next_range()

    def leave(self, module: nn.Module, output: object) -> None:
        """Trim the nodes of a call that has returned, close the call, and go on with its caller.

        The innermost open call is normally the call of `module`. But if `module` ran under
        `no_grad`, `enter` was skipped, and the innermost open call belongs to its caller. That is
        harmless: no call is closed, and the caller just starts a new range.
        """
        is_ordinary = autograd_is_ordinary()
        innermost_call = self.calls[-1]
        if is_ordinary and innermost_call.is_selected:
            outputs = tensors_in(output)
            self._warn_of_other_devices(outputs)
            self._trim_behind(outputs)
        self._close_call(module)
        if self.calls:
            self._resume_caller(is_ordinary=is_ordinary)
        elif is_ordinary:  # shrinking runs operators, which a tracer or a checkpoint would record
            shrink_pending_tensors()  # the pass is over, so no later `enter` would do this

    def _resume_caller(self, *, is_ordinary: bool) -> None:
        """Count the next nodes as the innermost open call's, provided that autograd is ordinary."""
        if is_ordinary:
            self._start_range(self.calls[-1].weights)
        else:
            self._skip_last_and_next_range()

    def _close_call(self, module: nn.Module) -> None:
        """Close this module's call, if it is open, and the calls inside it.

        If no call is left open, the forward pass is over, so forget its ranges and nodes.
        """
        for depth, call in enumerate(self.calls):
            if call.module is module:
                del self.calls[depth:]
                break
        if not self.calls:
            self.range_starts = []
            self.range_weights = []
            self.visited = set()

    def _start_range(self, weights: FrozenWeights | None) -> None:
        """Have the nodes that are made from now on trimmed with these weights, or not if None."""
        self.range_starts.append(next_node_number())
        self.range_weights.append(weights)

    def _skip_last_and_next_range(self) -> None:
        """Trim neither the range that ends here nor the next range, as autograd is not ordinary.

        Autograd may have stopped being ordinary anywhere in the last range, as when a `forward`
        calls `checkpoint`. Reading that range's saved tensors could run the checkpoint's hooks.
        """
        if self.range_weights:
            self.range_weights[-1] = None
        self._start_range(weights=None)

    def _warn_of_other_devices(self, outputs: list[Tensor]) -> None:
        """Warn if an output is on a device where nothing can be trimmed.

        Trimming needs the address of a tensor's memory, which MPS and XLA do not give. We check in
        each forward pass, since a trainer may move the model at any time. A meta tensor needs no
        warning, since it takes no memory that could be saved.
        """
        for tensor in outputs:
            if not has_plain_memory(tensor.device) and not tensor.is_meta:
                warn_once(
                    [self.calls[0].module],  # warn once for each outermost module
                    "cannot trim on this device",
                    f"trim_activations() cannot trim on {tensor.device.type}, and saves no memory "
                    "there. Use torch.utils.checkpoint instead.",
                )

    def _trim_behind(self, outputs: list[Tensor]) -> None:
        """Trim the new nodes that lead to these outputs, except in ranges that are not trimmed."""
        nodes = self._visit_new_nodes(outputs)
        # Take the oldest node first. `FrozenWeights` searches for the weight that a node has used,
        # and that search is quickest if the nodes come in the order of the forward pass.
        for number in sorted(nodes):
            # The node lies in the last range that starts at or before its number.
            range_index = bisect.bisect_right(self.range_starts, number) - 1
            weights = self.range_weights[range_index]
            if weights is not None:
                trim_node(nodes[number], weights)

    def _visit_new_nodes(self, outputs: list[Tensor]) -> dict[int, Node]:
        """Walk back from the outputs over this pass's unvisited nodes. Returns them by number."""
        first_of_pass = self.range_starts[0]
        found: dict[int, Node] = {}
        stack = [tensor.grad_fn for tensor in outputs]
        while stack:
            node = stack.pop()
            if node is None:
                continue
            number = node_number(node)
            if number >= first_of_pass and number not in self.visited:
                self.visited.add(number)
                found[number] = node
                stack += [earlier for earlier, _ in node.next_functions]
        return found


def _before_forward(
    tracker: PassTracker, is_selected: bool, module: nn.Module, args: object
) -> None:
    """The pre-hook of each module, which opens the module's call in the tracker.

    It skips compiled code, which is never trimmed, and calls under `no_grad`, which make no nodes.
    """
    if not torch.compiler.is_compiling() and torch.is_grad_enabled():
        tracker.enter(module, is_selected)


def _after_forward(tracker: PassTracker, module: nn.Module, args: object, output: object) -> None:
    """The post-hook of each module. `leave` also accepts a call that the pre-hook did not open."""
    if not torch.compiler.is_compiling() and tracker.calls:
        tracker.leave(module, output)
