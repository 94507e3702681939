"""Autocast's low-precision copies of frozen weights, which the backward pass can make again.

torch's own copy keeps the values of the forward pass whatever then happens to the weight. To come
close to that, the copies are made again before any optimizer steps, and other changes are refused.

A *stand-in* is a callable that autograd keeps in place of such a copy, and that returns it.
"""

import threading
import weakref
from functools import cache, cached_property

import torch
from torch import Tensor, nn

from ..._errors import FreezableError
from ..._torch.hooks import Handle, add_global_hook, is_ours
from ..._torch.private.autograd import in_backward, version
from ..._torch.private.modules import post_hooks, pre_hooks
from ..._torch.tensors import HALF
from ..._torch.tree import own_parameters
from .stand_ins import Restore

#: The layers of which we know that they multiply by their weight as it is.
_PLAIN_LAYERS = (
    *(nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d),
    *(nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
)


class FrozenWeights:
    """The frozen weights of a module, during one call of it."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module

    def recast(self, saved: Tensor) -> Restore | None:
        """A stand-in for `saved`, if that is a copy of one of these weights or a view of one.

        Autograd does not record where such a copy came from, and a layer may instead multiply by a
        masked or quantised weight. So unless the layer is a plain one, the values are compared.
        That is done only on a CPU, since the host would have to wait for any other device.
        """
        if saved.requires_grad or saved.dtype not in HALF:
            return None
        if not torch.is_autocast_enabled(saved.device.type):
            return None
        weights = self._by_size.get((saved.device, _storage_length(saved)), [])
        is_plain = _is_plain(self.module)
        for i, weight in enumerate(weights):
            if is_plain:
                is_source = weight is own_parameters(self.module).get("weight")
            else:
                is_source = saved.is_cpu and _is_copy(saved, weight)
            if is_source and _has_memory(weight):
                weights.append(weights.pop(i))  # the next copy is most likely of the next weight
                return _Cast(saved, weight)
        return None

    @cached_property
    def _by_size(self) -> dict[tuple[torch.device, int], list[Tensor]]:
        """The module's frozen float32 parameters, by device and number of elements."""
        found: dict[tuple[torch.device, int], list[Tensor]] = {}
        for param in self.module.parameters():
            is_frozen = type(param) is nn.Parameter and not param.requires_grad
            if is_frozen and param.dtype == torch.float32 and param.layout == torch.strided:
                found.setdefault((param.device, param.numel()), []).append(param)
        return found


class _Cast:
    """Stands in for a copy of `weight`, and makes it again when the backward pass needs it."""

    def __init__(self, saved: Tensor, weight: Tensor) -> None:
        self.weight = weight.detach()
        self.version = version(weight)
        self.dtype = saved.dtype
        self.layout = (saved.shape, saved.stride(), saved.storage_offset())
        #: Unlike the version, this shows a write through `.data`. On a GPU, the host would wait.
        self.checksum = _checksum(saved) if saved.is_cpu else None
        #: The copy, if an optimizer's step has made it necessary to keep one after all.
        self.kept: Tensor | None = None
        _watch_steps()
        with _lock:
            _dropped.add(self)

    def __call__(self) -> Tensor:
        copy = self.copy() if self.kept is None else self.kept
        if copy is None:
            raise FreezableError(
                f"A weight of shape {list(self.weight.shape)} was changed between a forward pass "
                "in which it was frozen and that pass's backward pass, and trim_activations() kept "
                "no copy of it. Call backward() before the change, or leave its layer out with "
                "exclude=."
            )
        return copy.as_strided(*self.layout)

    def copy(self) -> Tensor | None:
        """The copy as the forward pass had it, or None if the weight has changed since."""
        if not _has_memory(self.weight):
            return None
        copy = self.weight.to(self.dtype)
        if self.checksum is None:  # only a copy on a CPU has one
            is_unchanged = version(self.weight) == self.version
        else:
            is_unchanged = _checksum(copy) == self.checksum
        return copy if is_unchanged else None


#: The stand-ins that hold no copy. Each goes when its backward pass has run.
_dropped: weakref.WeakSet[_Cast] = weakref.WeakSet()
_lock = threading.Lock()


@cache
def _watch_steps() -> None:
    add_global_hook("before step", Handle(), _keep_copies)


def _keep_copies(*_: object) -> None:
    """Make the dropped copies again, since an optimizer may be about to change their weights."""
    if torch.compiler.is_compiling() or not _dropped or in_backward():
        return
    with _lock:
        casts = list(_dropped)
        _dropped.clear()
    for cast in casts:
        cast.kept = cast.copy()


def _is_plain(module: nn.Module) -> bool:
    """Whether it is one of `_PLAIN_LAYERS`, with torch's own `forward` and no hooks but ours."""
    has_hooks = not all(map(is_ours, (*pre_hooks(module), *post_hooks(module))))
    return type(module) in _PLAIN_LAYERS and "forward" not in vars(module) and not has_hooks


def _has_memory(weight: Tensor) -> bool:
    """Whether the weight's storage is allocated. FSDP2 frees it between its uses."""
    return weight.untyped_storage().nbytes() > 0


def _is_copy(saved: Tensor, weight: Tensor) -> bool:
    """Whether casting the weight gives the very bits that are in the storage of `saved`."""
    return _has_memory(weight) and torch.equal(_memory(saved), _memory(weight.to(saved.dtype)))


def _storage_length(half: Tensor) -> int:
    """The number of elements in the storage of a half-precision tensor."""
    return half.untyped_storage().nbytes() // 2


def _memory(half: Tensor) -> Tensor:
    """The whole storage of a half-precision tensor, as a vector of integers."""
    return half.as_strided([_storage_length(half)], [1], 0).view(torch.int16)


def _checksum(half: Tensor) -> int:
    """A plain sum of its memory. This runs twice a step, for which `checksums` is too slow."""
    memory = _memory(half)
    whole = len(memory) // 4 * 4  # four elements make one 64-bit word
    return int(memory[:whole].view(torch.int64).sum()) + sum(memory[whole:].tolist())
