"""`verify`'s warning of frozen layers that run backward though nothing before them trains."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from .._activations import tensors_in
from .._hooks._global import add_global_hook
from .._hooks._handle import Handle
from .._torch._autograd import in_backward
from ._checks import Check
from ._snapshot import Snapshot


class NeedlessBackward(Check):
    warns = True
    message = (
        "The frozen layers {} ran backward for nothing: only for a tensor that a frozen module "
        "made, and that was then marked as requiring a gradient. Hugging Face's checkpointing and "
        "enable_input_require_grads() do that; call freezable.transformers.trim_backward(model). "
        "In your own code, remove the requires_grad_() and checkpoint with use_reentrant=False. If "
        "you read that gradient, name the layers in ignore=."
    )

    def watch(self, handle: Handle) -> None:
        #: What frozen modules have returned that required no gradient at the time.
        self._made: Any = WeakIdKeyDictionary()
        #: Under this key, a node's metadata says whether all behind it is such a tensor.
        self._key = object()
        self._ran: set[nn.Module] = set()
        add_global_hook("after forward", handle, self._after_forward)

    def _after_forward(self, module: nn.Module, args: object, output: object) -> None:
        if torch.compiler.is_compiling() or module not in self.before.tree.parents or in_backward():
            return
        params, outputs = list(module.parameters()), list(tensors_in(output))
        nodes: list[Any] = [tensor.grad_fn for tensor in outputs if tensor.grad_fn is not None]
        if any(param.requires_grad for param in params):
            for node in nodes:  # a reentrant checkpoint's node does not show the parameters
                node.metadata.setdefault(self._key, False)
        elif params:
            self._made.update({tensor: True for tensor in outputs if not tensor.requires_grad})
            if any(p.ndim > 1 for p in params) and any(t.requires_grad for t in tensors_in(args)):
                for node in filter(self._is_needless, nodes):
                    node.register_prehook(partial(self._note, module))

    def _note(self, module: nn.Module, _: object) -> None:
        self._ran.add(module)

    def _is_needless(self, last: Any) -> bool:
        """Whether all the leaves behind a frozen module's node are tensors that were marked."""
        key, stack = self._key, [last]
        while stack:
            node = stack[-1]
            earlier = [one for one, _ in node.next_functions if one is not None]
            if key in node.metadata:
                stack.pop()
            elif hasattr(node, "variable"):
                node.metadata[key] = node.variable in self._made
            elif node is not last and "Checkpoint" in node.name():
                node.metadata[key] = False  # it may have run layers that train
            elif unknown := [one for one in earlier if key not in one.metadata]:
                stack += unknown
            else:
                node.metadata[key] = all(one.metadata[key] for one in earlier)
        return bool(last.metadata[key])

    def find(self, after: Snapshot) -> Iterable[str]:
        """Whole layers only. What a layer that trains does before its adapters is no great loss."""
        tree, found = self.before.tree, set()
        trains = self.before.may_train | after.may_train
        for module in self._ran:
            layer: nn.Module | None = module
            while layer is not None and not isinstance(tree.parent(layer), nn.ModuleList):
                layer = tree.parent(layer)
            if layer is None or layer not in trains:
                found.add(module if layer is None else layer)
        inner = tree.below(child for module in found for child in module.children())
        return [self.before.paths.name_of(m) for m in tree.modules if m in found and m not in inner]
