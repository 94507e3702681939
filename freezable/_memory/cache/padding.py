"""Which tensors have padding, and whether anything reads it in the outputs, where it is not stored.

A *hit*, an output that comes from the cache, has zeros at the masked positions. A classifier never
notices, but the loss of question answering takes a softmax over all positions, and a left-padded
language model predicts its first token from a pad.

The gradient tells these cases apart, since it is exactly zero at a position that the loss does not
read. So batches with padding are computed until a backward pass has given zeros at all the masked
positions. Later backward passes are watched too, and raise an error if the loss reads our zeros.

A mask is true at tokens, and false at padding. A *slot* is a tensor's place among a call's
arguments or in its output, by which it is recognised in later calls.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..._errors import FreezableError, warn
from ..transfers import to_device, to_host
from .batches import Batch, Mask
from .nested import Flattened
from .reasons import CALLS_BEFORE_WARNING

_Gradients = tuple[Tensor | None, ...]


class PaddingTracker:
    """What one cache has learned about the padding of its inputs and outputs."""

    def __init__(self) -> None:
        #: The slots that have ever had a tensor whose second dimension was not the mask's.
        self._unpadded_slots: set[bytes] = set()
        #: For each padded input's slot, the value that it is padded with, such as the id of the pad
        #: token. The value is stored as bytes.
        self.pad_values: dict[bytes, bytes] = {}
        #: Whether any backward pass has shown that the loss reads masked positions.
        self.is_read_by_loss = False
        #: Whether any backward pass has shown what the loss reads, one way or the other.
        self._has_seen_gradient = False
        self._lost_hits = 0

    def note_unpadded_tensors(self, batch: Batch, mask: Tensor) -> bool:
        """Remember the slots of the tensors whose second dimension is not the mask's.

        Returns whether any of those slots is new. If so, earlier calls may have mistaken that
        slot's tensor for a padded one, because it had the mask's length by chance.
        """
        if _stands_for_no_mask(mask):
            return False
        count_before = len(self._unpadded_slots)
        for i, tensor in enumerate(batch.tensors):
            if not _has_length_of_mask(tensor, mask):
                self._unpadded_slots.add(batch.slot_key(i))
        return len(self._unpadded_slots) > count_before

    def mark_padded_tensors(self, batch: Batch, mask: Tensor) -> None:
        """Tell the batch which of its tensors are padded like the mask.

        Such a tensor has the mask's length, and either a row for each sample or one shared row.
        A tensor may also have the mask's length by chance, as 16 pooled features do under a mask of
        length 16. So a tensor is not marked if its slot has had another length in an earlier call.
        """
        if _stands_for_no_mask(mask):
            return
        for i, tensor in enumerate(batch.tensors):
            if not _has_length_of_mask(tensor, mask):
                continue
            is_batched_or_shared_row = len(tensor) in (1, batch.size)
            if is_batched_or_shared_row and batch.slot_key(i) not in self._unpadded_slots:
                batch.mark_padded(i)

    def may_yet_learn_what_loss_reads(self, module: nn.Module) -> bool:
        """Whether no backward pass has shown yet what the loss reads, but one may still come.

        For a wholly frozen module under `no_grad`, we expect no backward pass and return False. The
        cache then gives hits without waiting: it takes `mask=` as the user's promise that nothing
        reads the padding.
        """
        if self._has_seen_gradient:
            return False
        if torch.is_grad_enabled():
            return True
        # A module that trains in part may be under `no_grad` only for a validation.
        return any(param.requires_grad for param in module.parameters())

    def count_hit_lost_to_padding(self) -> None:
        """Count a batch that was in the cache but had to be computed, and warn if many were."""
        self._lost_hits += 1
        if self._lost_hits == CALLS_BEFORE_WARNING:
            warn(
                "cache_outputs still computes each batch that has padding, because no backward "
                "pass has shown that nothing reads the masked positions. If none will come, "
                "freeze the whole module and call it under torch.no_grad(), or leave out mask=."
            )

    def watch_for_reads_of_padding(self, output: Any, mask: Mask, *, is_zero_padded: bool) -> Any:
        """Return `output` in a form whose backward pass shows whether the loss reads padding.

        Each floating-point tensor is replaced by an alias that requires a gradient, and backward
        hands those gradients to `_learn_from_gradients`. No graph is cut off, since the cache takes
        only outputs that require no gradient. With nothing to watch, `output` is returned as it is.

        `is_zero_padded` says that the output has zeros at masked positions, not computed values.
        """
        has_padding = not mask.all()
        if not (torch.is_grad_enabled() and has_padding):
            return output
        flat = Flattened(output)
        # Tensors without padding, such as a pooled output, are watched too. If the loss uses only
        # those, their gradients are the only sign that a backward pass ran and read no padding.
        floating = {i: one for i, one in enumerate(flat.tensors) if one.is_floating_point()}
        if not any(tensor.shape[:2] == mask.shape for tensor in floating.values()):
            return output  # no tensor that can have a gradient has masked positions

        slots = [flat.slot_key(i) for i in floating]
        on_backward = partial(self._learn_from_gradients, slots, mask, is_zero_padded)
        # The empty leaf is what makes the aliases require a gradient.
        leaf = torch.empty(0, device="cpu", requires_grad=True)
        aliases = _Watch.apply(on_backward, leaf, *floating.values())
        for i, alias in zip(floating, aliases):
            flat.tensors[i] = alias
        return flat.unflatten()

    def _learn_from_gradients(
        self, slots: list[bytes], mask: Mask, is_zero_padded: bool, grads: _Gradients
    ) -> None:
        """Note whether the loss reads an output's padding, and raise if it has read our zeros."""
        peak, peak_at_padding = self._peaks_of_all(slots, mask, grads)
        # A gradient shows nothing if it is all zero, as under a head whose weights start at zero,
        # or if it has overflowed, as under a loss scaler.
        if peak == 0 or not math.isfinite(peak):
            return
        reads_padding = peak_at_padding > 0
        if reads_padding:
            self.is_read_by_loss = True
        self._has_seen_gradient = True
        if reads_padding and is_zero_padded:
            raise FreezableError(
                "This loss reads outputs at masked positions, for which cache_outputs has given "
                "zeros, so its gradients are wrong. Leave out mask=."
            )

    def _peaks_of_all(self, slots: list[bytes], mask: Mask, grads: _Gradients) -> "_Peaks":
        """The largest magnitude anywhere in these gradients, and the largest at masked positions.

        `slots[i]` is the slot of the output tensor whose gradient is `grads[i]`.
        """
        peaks = []
        for slot, grad in zip(slots, grads):
            if grad is None or not grad.numel():
                continue
            is_padded = grad.shape[:2] == mask.shape and slot not in self._unpadded_slots
            peaks.append(_peaks_of_one(grad, is_token=mask if is_padded else None))
        if not peaks:
            return _Peaks(anywhere=0, at_padding=0)
        # The stack is on the CPU, and has one row of (anywhere, at padding) for each gradient.
        anywhere, at_padding = torch.stack(to_host(peaks)).amax(0).tolist()
        return _Peaks(anywhere, at_padding)


def _stands_for_no_mask(mask: Tensor) -> bool:
    """Whether this is the empty tensor, of shape (samples, 0), that a call with no mask has."""
    return mask.numel() == 0


def _has_length_of_mask(tensor: Tensor, mask: Tensor) -> bool:
    return tensor.dim() >= 2 and tensor.shape[1] == mask.shape[1]


class _Peaks(NamedTuple):
    """The largest magnitudes in some gradients."""

    anywhere: float
    at_padding: float


def _peaks_of_one(grad: Tensor, is_token: Mask | None) -> Tensor:
    """A tensor of two values: the largest magnitude in a gradient, and the largest at padding.

    `is_token` is None for the gradient of a tensor that has no padding.
    """
    magnitudes = grad.detach().to_dense().abs()
    if is_token is None:
        return torch.stack([magnitudes.max(), magnitudes.new_zeros(())]).float()
    by_position = magnitudes.reshape(*is_token.shape, -1).amax(2)
    at_padding = by_position.masked_fill(to_device(is_token, by_position.device), 0)
    return torch.stack([by_position.max(), at_padding.max()]).float()


class _Watch(torch.autograd.Function):
    """Gives aliases that require a gradient, and hands their gradients to `on_backward`."""

    @staticmethod
    def forward(
        ctx: Any, on_backward: Callable[[_Gradients], None], leaf: Tensor, *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        """`leaf` is not read. It requires a gradient, so autograd makes the results require one."""
        ctx.on_backward = on_backward
        ctx.set_materialize_grads(False)  # an unused alias gets None as its gradient, and not zeros
        return tuple(tensor.detach() for tensor in tensors)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[None, ...]:
        ctx.on_backward(grads)
        return None, None, *(None for _ in grads)  # one for each argument of `forward`
