"""`verify`'s warnings of wasted work: needless backward passes, and updates that round away."""

from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from .._hooks import Handle, add_global_hook
from .._model._tensors import HALF, is_wrapper, tensors_in
from .._optim._groups import trained_by
from .._precision import rounds_to_nearest
from .._torch._autograd import in_backward
from .._torch._fsdp import is_sharded, local_part
from ._checks import Check, Snapshot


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


#: How many entries of each tensor are watched, and over how many rows at most.
_ENTRIES, _ROWS = 1024, 64


class _Sample(NamedTuple):
    positions: Tensor
    values: Tensor
    #: None if the step has yet to compute it, in a closure.
    gradient: Tensor | None


class UpdatesVanish(Check):
    warns = True
    message = (
        "The optimizer stepped {} in half precision, and most entries that had a gradient did not "
        "move, since their updates rounded away. Call upcast_trainable(model), and run the forward "
        "pass under autocast. Under FSDP, load the model in float32 and use its mixed precision."
    )

    def watch(self, handle: Handle) -> None:
        self._half = {
            name: param for name, param in self.before.params.items() if param.dtype in HALF
        }
        self._found: set[str] = set()
        self._steps: dict[Optimizer, dict[str, _Sample]] = {}
        if self._half:
            add_global_hook("before step", handle, self._before_step)
            add_global_hook("after step", handle, self._after_step)

    def _before_step(self, optimizer: Optimizer, *_: object) -> None:
        if torch.compiler.is_compiling() or not rounds_to_nearest(optimizer):
            return
        groups = trained_by(optimizer)
        self._steps[optimizer] = {
            name: _sample(param)
            for name, param in self._half.items()
            if param in groups and groups[param].get("lr") != 0 and _can_sample(param)
        }

    def _after_step(self, optimizer: Optimizer, *_: object) -> None:
        if not torch.compiler.is_compiling():
            samples = self._steps.pop(optimizer, {}).items()
            self._found.update(n for n, sample in samples if _is_still(self._half[n], sample))

    def find(self, after: Snapshot) -> Iterable[str]:
        return [name for name in self._half if name in self._found]


def _can_sample(param: Tensor) -> bool:
    if not param.requires_grad or param.dtype == torch.float32 or torch.nn.parameter.is_lazy(param):
        return False
    return (is_sharded(param) or not is_wrapper(param)) and _dense(param).numel() > 0


def _dense(tensor: Tensor) -> Tensor:
    return local_part(tensor).to_dense()


def _sample(param: Tensor) -> _Sample:
    """Entries from the rows that have a gradient, which in an embedding are few."""
    values = _dense(param)
    height = len(values) if values.dim() > 1 else 1
    width = values.numel() // height
    rows, gradient = torch.arange(height, device=values.device), None
    if param.grad is not None and (used := _dense(param.grad).reshape(height, -1).any(1)).any():
        rows, gradient = rows[used], _dense(param.grad)
    rows = rows[:: len(rows) // _ROWS + 1]
    columns = torch.arange(0, width, width * len(rows) // _ENTRIES + 1, device=values.device)
    positions = (rows[:, None] * width + columns).flatten()
    gradient = None if gradient is None else gradient.take(positions)
    return _Sample(positions, values.take(positions), gradient)


def _is_still(param: Tensor, sample: _Sample) -> bool:
    gradient = sample.gradient
    if gradient is None and param.grad is not None:
        gradient = _dense(param.grad).take(sample.positions)
    if gradient is None:
        return False
    still = _dense(param).take(sample.positions) == sample.values
    return bool(2 * still[gradient != 0].sum() > (gradient != 0).sum())
