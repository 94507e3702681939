"""Autocast's low-precision copies of frozen weights, which the backward pass can make again."""

from functools import cached_property

import torch
from torch import Tensor, nn

from .._errors import FreezableError
from .._torch._saved import version
from ._stand_ins import Restore


class Weights:
    """The frozen weights of a module, during one call of it."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module

    def recast(self, saved: Tensor) -> Restore | None:
        """A stand-in for `saved`, if that is a copy of one of these weights or a view of one.

        Autograd does not record where such a copy came from, and a layer may instead multiply by a
        masked or quantised weight. So the values are compared, which a CUDA graph does not allow.
        """
        if saved.requires_grad or saved.dtype not in (torch.float16, torch.bfloat16):
            return None
        if not torch.is_autocast_enabled(saved.device.type):
            return None
        if saved.is_cuda and torch.cuda.is_current_stream_capturing():
            return None
        size = saved.untyped_storage().nbytes() // 2
        weights = self._by_size.get((saved.device, size), [])
        for i, weight in enumerate(weights):
            if torch.equal(_memory(saved, size), _memory(weight.to(saved.dtype), size)):
                weights.append(weights.pop(i))  # the next copy is most likely of the next weight
                return _cast_again(weight.detach(), saved)
        return None

    @cached_property
    def _by_size(self) -> dict[tuple[torch.device, int], list[Tensor]]:
        found: dict[tuple[torch.device, int], list[Tensor]] = {}
        for param in self.module.parameters():
            is_frozen = type(param) is nn.Parameter and not param.requires_grad
            if is_frozen and param.dtype == torch.float32 and param.layout == torch.strided:
                found.setdefault((param.device, param.numel()), []).append(param)
        return found


def _memory(half: Tensor, size: int) -> Tensor:
    return half.as_strided([size], [1], 0).view(torch.int16)


def _cast_again(weight: Tensor, saved: Tensor) -> Restore:
    dtype, layout = saved.dtype, (saved.shape, saved.stride(), saved.storage_offset())
    used = version(weight)

    def restore() -> Tensor:
        if version(weight) != used:
            raise FreezableError(
                f"A weight of shape {list(weight.shape)} was changed between a forward pass in "
                "which it was frozen and that pass's backward pass, and trim_activations() kept "
                "no copy of it. Call backward() before the change, or leave its layer out with "
                "exclude=."
            )
        return weight.to(dtype).as_strided(*layout)

    return restore
