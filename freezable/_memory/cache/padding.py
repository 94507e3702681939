"""Finding out whether anything reads the outputs at masked positions, which are not stored.

A hit has zeros there. A classifier never notices, but the loss of question answering takes a
softmax over all positions, and a left-padded language model predicts its first token from a pad.

The gradient tells these apart, since it is exactly zero at a position that the loss does not read.
So batches with padding are computed until a backward pass has shown that. Later backward passes
are watched too, and one that does read the zeros raises an error.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..._errors import FreezableError, warn
from ..transfers import to_device, to_host
from .batches import Batch, Mask
from .reasons import PATIENCE

_Gradients = tuple[Tensor | None, ...]


class Padding:
    """What one cache has learned about the padding of its inputs and outputs."""

    def __init__(self) -> None:
        #: The names of the tensors whose second dimension has ever differed from the mask's.
        self.unpadded: set[bytes] = set()
        #: For each padded input by its name, the bytes of one position of its usual padding.
        self.fillers: dict[bytes, bytes] = {}
        #: Whether the loss reads masked positions. None until a backward pass has shown it.
        self.is_read: bool | None = None
        self._lost_hits = 0

    def awaits_backward(self, module: nn.Module) -> bool:
        """Whether a backward pass is likely to come, and to show who reads the padding.

        None comes for a frozen module that only runs under `no_grad`. There the user's word counts.
        """
        if self.is_read is not None:
            return False
        return torch.is_grad_enabled() or any(param.requires_grad for param in module.parameters())

    def note_lost_hit(self) -> None:
        """A batch was in the cache, but had to be computed. Warns if that goes on for long."""
        self._lost_hits += 1
        if self._lost_hits == PATIENCE:
            warn(
                "cache_outputs still computes each batch that has padding, because no backward "
                "pass has shown that nothing reads the masked positions. If none will come, "
                "freeze the whole module and call it under torch.no_grad(), or leave out mask=."
            )

    def watch(self, value: Any, mask: Mask, *, has_zeros: bool) -> Any:
        """An alias of an output, whose gradient is looked at in the backward pass.

        `has_zeros` says that the output has zeros at its masked positions, and not the true values.
        """
        if not torch.is_grad_enabled() or mask.all():
            return value
        output = Batch(value)
        # A pooled output is included, since it may be the only one that a gradient reaches.
        floating = [i for i, tensor in enumerate(output.tensors) if tensor.is_floating_point()]
        if not any(output.tensors[i].shape[:2] == mask.shape for i in floating):
            return value  # no tensor that can have a gradient has masked positions
        judge = partial(self._judge, [output.name_of(i) for i in floating], mask, has_zeros)
        # The empty leaf is what makes the aliases require a gradient.
        leaf = torch.empty(0, device="cpu", requires_grad=True)
        aliases = _Watch.apply(judge, leaf, *(output.tensors[i] for i in floating))
        for i, alias in zip(floating, aliases):
            output.tensors[i] = alias
        return output.outline.fill(output.tensors)

    def _judge(self, names: list[bytes], mask: Mask, has_zeros: bool, grads: _Gradients) -> None:
        """Learn from an output's gradients whether the loss reads its masked positions."""
        peaks = []
        for name, grad in zip(names, grads):
            if grad is not None and grad.numel():
                is_padded = grad.shape[:2] == mask.shape and name not in self.unpadded
                peaks.append(_peaks(grad, mask if is_padded else None))
        if not peaks:
            return
        overall, at_padding = torch.stack(to_host(peaks)).amax(0)
        # A head that starts at zero shows nothing yet, nor does an overflow under a loss scaler.
        if overall == 0 or not overall.isfinite():
            return
        self.is_read = bool(self.is_read or at_padding > 0)
        if at_padding > 0 and has_zeros:
            raise FreezableError(
                "This loss reads outputs at masked positions, for which cache_outputs has given "
                "zeros, so its gradients are wrong. Leave out mask=."
            )


def _peaks(grad: Tensor, mask: Mask | None) -> Tensor:
    """The largest magnitude in a gradient, and the largest at a masked position."""
    sizes = grad.detach().to_dense().abs()
    if mask is None:
        return torch.stack([sizes.max(), sizes.new_zeros(())]).float()
    sizes = sizes.reshape(*mask.shape, -1).amax(2)  # one for each sample and position
    at_padding = sizes.masked_fill(to_device(mask, sizes.device), 0)
    return torch.stack([sizes.max(), at_padding.max()]).float()


class _Watch(torch.autograd.Function):
    """Gives aliases that require a gradient, and hands their gradients to `judge`."""

    @staticmethod
    def forward(
        ctx: Any, judge: Callable[[_Gradients], None], leaf: Tensor, *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.judge = judge
        ctx.set_materialize_grads(False)
        return tuple(tensor.detach() for tensor in tensors)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[None, ...]:
        ctx.judge(grads)
        return (None,) * (2 + len(grads))
