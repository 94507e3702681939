"""One call of a cached module: its arguments, taken apart, and what has come of it so far.

A *sample* is one index of the batch. The *real call* is the one that the user asked for, with the
whole batch and all its effects. A mask is true at tokens, and false at padding.

A cache has one `Layers` and one `PaddingTracker` for all its calls. `Layers` lists the layers that
may be cached, and `PaddingTracker` remembers which arguments and outputs have padding.
"""

from typing import Any, cast

import torch
from torch import Tensor, nn

from ..._torch.private.autograd import is_transformed
from . import reasons as why
from .batches import Batch, Mask
from .extension_points import LOSS_ONLY_KEYWORDS
from .layers import BoundForward, Layers
from .padding import PaddingTracker
from .reasons import Bypass, BypassWithWarning, PermanentBypass


class Call:
    """The arguments of one call, taken apart. Raises a `Bypass` if the cache cannot serve it."""

    def __init__(
        self, forward: BoundForward, layers: Layers, mask_argument: object, padding: PaddingTracker
    ) -> None:
        """`forward` is the module's own `forward`, bound to the arguments of this call.

        `mask_argument` is the value of the argument that `mask=` names, if any.
        """
        if is_transformed():
            raise Bypass("a tracer, a dispatch mode or torch.func is watching")
        self.forward = forward
        self.layers = layers
        self.padding = padding
        #: The module that `cache_outputs` was given.
        self.root = cast(nn.Module, layers.root_ref())
        #: This call caches the layers before the first unfrozen one. These are all their modules.
        self.cached_modules = layers.select_frozen_layers_for_call()
        self.inputs = _batch_of_arguments(forward)
        first_layer = self.cached_modules[0]  # there is one, or the selection would have raised
        #: The cache checks autocast's settings and the random generators on these devices.
        self.accelerators_in_use = _accelerators_of(self.inputs, first_layer)

        self._mask_index = _index_of(mask_argument, self.inputs.tensors)
        self.mask = self._read_mask_and_mark_padded()
        has_mask = self._mask_index is not None
        self.has_padding = has_mask and not self.mask.all()
        self.mask_up_to_last_token = _up_to_last_token(self.mask)
        #: Each sample's length up to its last token. Without a mask, they are all 0.
        self.lengths: list[int] = self.mask_up_to_last_token.sum(1).tolist()
        self.shortest_length = min(self.lengths)
        #: The index of the sample with the most trailing padding. The cache runs this sample alone
        #: to test whether padding changes the module's output.
        self.shortest_sample = self.lengths.index(self.shortest_length)
        #: Whether padding follows the last token of any sample, and so of the shortest.
        self.has_trailing_padding = self.shortest_length < self.mask.shape[1]

        #: `make_real_call` sets these two, once the real call has returned.
        self.has_real_result = False
        self.real_result: Any = None
        #: The last cached layer's output, if the batch has padding and was computed in one piece.
        #: Unlike a stored output, it has the true values at the masked positions.
        self.output_with_computed_padding: Any | None = None

    def _read_mask_and_mark_padded(self) -> Mask:
        """Check and return the mask, and mark the inputs that are padded like it."""
        if self._mask_index is None:
            return _mask_without_positions(self.inputs.size)
        given = self.inputs.tensors[self._mask_index]
        has_a_row_for_each_sample = given.shape[:-1] == (self.inputs.size,)
        if not has_a_row_for_each_sample:
            raise BypassWithWarning(why.BAD_MASK)
        # An input counts as padded if it has had the mask's length in every call so far. So first
        # remember which inputs have another length now, and then mark the padded ones in the batch.
        self.padding.note_unpadded_tensors(self.inputs, given)
        self.padding.mark_padded_tensors(self.inputs, given)
        mask = self.inputs.fetch_to_cpu(self._mask_index) != 0
        # A row with no token suggests an inverted mask, which is 0 at tokens and not at padding.
        has_a_token_in_each_row = mask.any(1).all()
        if not has_a_token_in_each_row:
            raise BypassWithWarning(why.BAD_MASK)
        return mask

    def mask_of(self, tensors: list[Tensor]) -> Mask:
        """The mask of other inputs, such as the sample that the cache keeps to test the module.

        `tensors` has one tensor in place of each of `self.inputs.tensors`, in the same order.
        """
        if self._mask_index is not None:
            return tensors[self._mask_index].cpu() != 0
        first_batched = tensors[self.inputs.is_batched.index(True)]
        return _mask_without_positions(len(first_batched))

    def weight_device_types(self) -> set[str]:
        """The types of the devices that the cached modules' parameters are on."""
        return {
            param.device.type
            for module in self.cached_modules
            for param in module.parameters(recurse=False)
        }

    def permanent_if_real_call_worked(self, reason: str) -> Bypass:
        """The `Bypass` to raise if one of the cache's extra runs of the module goes wrong.

        A run goes wrong if it raises, or changes the module's attributes. Before the real call, the
        cause may be a bad batch or a buffer that is built on first use, so only this call skips the
        cache. Once the real call has succeeded on this batch, both causes are ruled out. The module
        is then to blame, so later calls with such arguments skip the cache too.
        """
        return PermanentBypass(reason) if self.has_real_result else Bypass(reason)


def _batch_of_arguments(forward: BoundForward) -> Batch:
    """The pair `(args, kwargs)` as a batch. Raises a `Bypass` if the batch cannot be cached.

    Integrations list in `LOSS_ONLY_KEYWORDS` what a trainer passes to every layer for the loss
    alone, such as transformers' `num_items_in_batch`. Those keywords are left out of the batch,
    because their values change from call to call and would make every sample miss.
    """
    kwargs = {
        name: value for name, value in forward.keywords.items() if name not in LOSS_ONLY_KEYWORDS
    }
    inputs = Batch((forward.args, kwargs))
    if any(tensor.requires_grad for tensor in inputs.tensors):
        raise Bypass("an input requires a gradient")
    if not any(inputs.is_batched):
        raise BypassWithWarning(why.NO_BATCH)
    if inputs.size == 0:
        raise Bypass("the batch is empty")
    return inputs


def _accelerators_of(inputs: Batch, module: nn.Module) -> set[torch.device]:
    """The devices that the inputs and the module are on, other than CPU and meta.

    The module is taken to be on the device of its first parameter.
    """
    tensors = list(inputs.tensors)
    first_weight = next(module.parameters(), None)
    if first_weight is not None:
        tensors.append(first_weight)
    return {tensor.device for tensor in tensors if not (tensor.is_cpu or tensor.is_meta)}


def _index_of(value: object, tensors: list[Tensor]) -> int | None:
    """Where this very object is among the tensors. `list.index` would compare their values."""
    return next((i for i, tensor in enumerate(tensors) if tensor is value), None)


def _mask_without_positions(batch_size: int) -> Mask:
    """A mask of shape (samples, 0), for a call that has no mask argument."""
    return torch.empty(batch_size, 0, dtype=torch.bool, device="cpu")


def _up_to_last_token(mask: Mask) -> Mask:
    """A mask that is false only after each row's last token: `[0, 1, 0]` gives `[1, 1, 0]`."""
    tokens_from_here_on = mask.flip(1).cumsum(1).flip(1)
    return tokens_from_here_on > 0
