"""Autocast's low-precision copies of frozen weights, which the backward pass can make again.

Without trimming, autograd keeps autocast's copy, so the weight may change between the forward pass
and the backward pass. We drop the copy, and so need the weight unchanged. If an optimizer is about
to step between the two passes, we make the copies again first. Any other change to such a weight
makes the backward pass raise, except that on a GPU a write through `.data` goes unnoticed.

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
from .stand_ins import StandIn

#: The layers of which we know that they multiply by their weight as it is.
_PLAIN_LAYERS = (
    *(nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d),
    *(nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
)


class FrozenWeights:
    """The frozen weights of a module, during one call of it."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module

    def stand_in_for(self, saved: Tensor) -> StandIn | None:
        """A stand-in for `saved`, if it is autocast's copy of a frozen weight, or views one."""
        if saved.requires_grad or saved.dtype not in HALF:
            return None
        if not torch.is_autocast_enabled(saved.device.type):
            return None
        candidates = self._by_device_and_size.get((saved.device, _storage_length(saved)), [])
        index = self._find_source(saved, candidates)
        if index is None:
            return None
        # Move the source to the end of the list. Weights are mostly used in order, so the next
        # search then finds its source at the front.
        source = candidates.pop(index)
        candidates.append(source)
        return _DroppedCopy(saved, source)

    def _find_source(self, saved: Tensor, candidates: list[Tensor]) -> int | None:
        """The index of the candidate of which `saved` is a copy, if that can be told.

        Autograd does not record where a copy came from, and a layer may multiply by a masked or
        quantised version of its weight. A plain layer does not, so there the source is the layer's
        own weight. In any other module we have to compare values, which we do only on the CPU.
        """
        if _is_plain_layer(self.module):
            own_weight = own_parameters(self.module).get("weight")
            for index, weight in enumerate(candidates):
                if weight is own_weight and _has_memory(weight):
                    return index
        elif saved.is_cpu:  # the host would have to wait for a comparison on any other device
            for index, weight in enumerate(candidates):
                if _has_memory(weight) and _is_copy(saved, weight):
                    return index
        return None

    @cached_property
    def _by_device_and_size(self) -> dict[tuple[torch.device, int], list[Tensor]]:
        """The module's frozen, dense float32 parameters, by device and number of elements.

        A subclass of `nn.Parameter` is left out, since it may store or cast its values in its own
        way, and a stand-in relies on a plain storage and a plain cast.
        """
        found: dict[tuple[torch.device, int], list[Tensor]] = {}
        for param in self.module.parameters():
            if type(param) is not nn.Parameter or param.requires_grad:
                continue
            if param.dtype == torch.float32 and param.layout == torch.strided:
                found.setdefault((param.device, param.numel()), []).append(param)
        return found


class _DroppedCopy:
    """Stands in for autocast's copy of `weight`, and casts the weight again when called."""

    def __init__(self, saved: Tensor, weight: Tensor) -> None:
        self.weight = weight.detach()
        self.version = version(weight)
        self.dtype = saved.dtype
        #: `saved` may be a view of the copy, such as its transpose.
        self.shape = saved.shape
        self.strides = saved.stride()
        self.offset = saved.storage_offset()
        #: Detects a write through `.data`, which leaves the version as it is. It is None on a GPU,
        #: where the host would have to wait for the sum.
        self.cpu_checksum = _sum_of_storage(saved) if saved.is_cpu else None
        #: The copy that `_keep_copies` has made, if an optimizer stepped before the backward pass.
        self.kept: Tensor | None = None
        # Have `_keep_copies` give this stand-in its copy if an optimizer is about to step.
        _register_step_hook_once()
        with _lock:
            _without_copy.add(self)

    def __call__(self) -> Tensor:
        copy = self.cast_if_unchanged() if self.kept is None else self.kept
        if copy is None:
            raise FreezableError(
                f"A weight of shape {list(self.weight.shape)} was changed between a forward pass "
                "in which it was frozen and that pass's backward pass, and trim_activations() kept "
                "no copy of it. Call backward() before the change, or leave its layer out with "
                "exclude=."
            )
        return copy.as_strided(self.shape, self.strides, self.offset)

    def cast_if_unchanged(self) -> Tensor | None:
        """The copy as the forward pass had it, or None if the weight has been changed or freed."""
        if not _has_memory(self.weight):
            return None
        copy = self.weight.to(self.dtype)
        if self.cpu_checksum is None:  # on a GPU, we have only the version to go by
            is_unchanged = version(self.weight) == self.version
        else:  # ignore the version, which goes up even if the same values are written again
            is_unchanged = _sum_of_storage(copy) == self.cpu_checksum
        return copy if is_unchanged else None


#: The stand-ins that hold no copy. Each goes when its backward pass has run.
_without_copy: weakref.WeakSet[_DroppedCopy] = weakref.WeakSet()
_lock = threading.Lock()


@cache  # so that only the first call does anything
def _register_step_hook_once() -> None:
    """Have `_keep_copies` run before every optimizer's step, for the rest of the process."""
    never_removed = Handle()
    add_global_hook("before step", never_removed, _keep_copies)


def _keep_copies(*_: object) -> None:
    """Make the dropped copies again, since an optimizer may be about to change their weights."""
    # `torch.compile` traces a step's hooks too, and these copies do not belong in its graph.
    if torch.compiler.is_compiling() or not _without_copy:
        return
    # An optimizer may step inside the backward pass, from a hook on each parameter. Making all the
    # copies there would undo the saving. If that step changes a frozen weight, the pass raises.
    if in_backward():
        return
    with _lock:
        stand_ins = list(_without_copy)
        _without_copy.clear()
    for stand_in in stand_ins:
        stand_in.kept = stand_in.cast_if_unchanged()


def _is_plain_layer(module: nn.Module) -> bool:
    """Whether a module is one of `_PLAIN_LAYERS`, with torch's `forward` and no hooks but ours.

    Another `forward` or someone else's hook may compute with other tensors of the weight's size.
    We would then mistake such a tensor for the weight's copy.
    """
    if type(module) not in _PLAIN_LAYERS or "forward" in vars(module):
        return False
    hook_keys = (*pre_hooks(module), *post_hooks(module))
    return all(map(is_ours, hook_keys))


def _has_memory(weight: Tensor) -> bool:
    """Whether the weight's storage is allocated. FSDP2 frees it between its uses."""
    return weight.untyped_storage().nbytes() > 0


def _is_copy(saved: Tensor, weight: Tensor) -> bool:
    """Whether casting the weight gives the very bits that are in the storage of `saved`."""
    return torch.equal(_storage_as_ints(saved), _storage_as_ints(weight.to(saved.dtype)))


def _storage_length(half: Tensor) -> int:
    """The number of elements in the storage of a half-precision tensor."""
    return half.untyped_storage().nbytes() // 2


def _storage_as_ints(half: Tensor) -> Tensor:
    """The whole storage of a half-precision tensor, as a vector of integers."""
    return half.as_strided([_storage_length(half)], [1], 0).view(torch.int16)


def _sum_of_storage(half: Tensor) -> int:
    """A checksum of a half-precision storage: the sum of its bits, read as 64-bit integers.

    It has to be cheap, since both the forward pass and the backward pass compute it.
    """
    elements = _storage_as_ints(half)
    end_of_words = len(elements) // 4 * 4  # four elements make one 64-bit word
    words = elements[:end_of_words].view(torch.int64)
    leftover = elements[end_of_words:]
    return int(words.sum()) + sum(leftover.tolist())
