"""transformers under `measure`: its operators for experts, and its masks with fake tensors.

A language model without a cache reads its position ids to see whether several sequences are packed
into a row. If no row is packed, attention needs no mask. transformers 5 cannot read fake ids, and
builds the mask. Each layer then keeps a copy of the mask, and repeats the keys and values for each
query head. The copies grow with the square of the length, and can outweigh a small model's true
activations.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from ..._inspection.measure.extension_points import FAKE_TENSOR_REPAIRS
from ..._inspection.measure.flops import FORMULAS, Arguments, grouped_product
from ..._torch.private.autograd import is_fake
from ..._torch.private.operators import entered_once_across_threads, real_tensors


@entered_once_across_threads
@contextmanager
def _assuming_fake_ids_are_unpacked() -> Iterator[None]:
    """Make transformers assume that fake position ids have one sequence in each row.

    This patches a function of transformers for the whole process. If several threads measure at
    once, `entered_once_across_threads` lets the first to enter make the patch, and the last to
    leave undo it.
    """
    masking: Any = sys.modules.get("transformers.masking_utils")
    find_packed = getattr(masking, "find_packed_sequence_indices", None)
    if find_packed is None:  # no model has imported this function, so there is nothing to patch
        yield
        return

    def find_packed_unless_fake(position_ids: Tensor) -> Any:
        if is_fake(position_ids) and _returns_none_if_unpacked(find_packed):
            return None
        return find_packed(position_ids)

    masking.find_packed_sequence_indices = find_packed_unless_fake
    try:
        yield
    finally:
        masking.find_packed_sequence_indices = find_packed


def _returns_none_if_unpacked(find_packed: Callable[[Tensor], Any]) -> bool:
    """Whether this release of transformers does without a mask when real ids show no packing.

    If the release builds the mask for real ids too, the mask is a true cost and has to be measured.
    """
    with real_tensors():
        one_sequence = torch.tensor([[0, 1]], device="cpu")
        return find_packed(one_sequence) is None


def _grouped_product_backward(arguments: Arguments, result: Any) -> int:
    """Twice the forward FLOPs, since both the input and the weights get a gradient."""
    return 2 * grouped_product(arguments, result)


FAKE_TENSOR_REPAIRS.append(_assuming_fake_ids_are_unpacked)
# Experts use these operators where torch has no grouped product, as on the CPU before torch 2.9.
FORMULAS["transformers::grouped_mm_fallback"] = grouped_product
FORMULAS["transformers::grouped_mm_fallback_backward"] = _grouped_product_backward
