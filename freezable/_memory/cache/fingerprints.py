"""Telling each sample of a call's inputs from any other, however much padding follows it.

A sample's *fingerprint* is its bytes in each batched input, or their hash where they are many. Its
*tail* is the positions after its last token. The ids `[7, 8, 0, 0]` under the mask `[1, 1, 0, 0]`
have the tail `[0, 0]`, and the same fingerprint as `[7, 8]` under `[1, 1]`.
"""

from typing import Any

import torch
from torch import Tensor

from .batches import Batch, Mask, bytes_by_sample
from .call import Call
from .hashing import bytes_of, hash_each, hash_of


def fingerprint_samples(call: Call) -> list[bytes]:
    """The fingerprint of each sample of a call."""
    inputs = call.inputs
    fingerprints = _fingerprints_without_tails(inputs, call.up_to_last_token)

    padded_inputs = [i for i, is_padded in enumerate(inputs.is_padded) if is_padded]
    count_beside_mask = len(padded_inputs) - 1
    has_tails = not call.up_to_last_token.all()
    if count_beside_mask <= 1 or not has_tails:
        return fingerprints

    # Of several inputs, the mask may describe only one. A translator's source may be padded to the
    # length of its target, and have tokens where the target's mask shows padding. So a tail counts
    # unless it looks like padding.
    for i in padded_inputs:
        for sample, tail in _tails_unlike_padding(call, i).items():
            fingerprints[sample] = hash_of(fingerprints[sample], i, tail)
    return fingerprints


def _fingerprints_without_tails(inputs: Batch, up_to_last_token: Mask) -> list[bytes]:
    parts_by_tensor: list[list[Any]] = []
    for i, tensor in enumerate(inputs.tensors):
        if inputs.is_hashed_on_device(i):
            samples = list(tensor.contiguous())
            parts_by_tensor.append(hash_each(samples))
        elif inputs.is_batched[i]:
            positions = up_to_last_token if inputs.is_padded[i] else None
            parts_by_tensor.append(bytes_by_sample(inputs.fetch(i), positions))
    return [b"".join(parts) for parts in zip(*parts_by_tensor)]


def _tails_unlike_padding(call: Call, i: int) -> dict[int, bytes]:
    """The tails in input `i` that do not just repeat its pad value, by the index of the sample."""
    tensor = call.inputs.fetch(i)
    if _is_position_ids(tensor):
        return {}
    pad_value = _learn_pad_value(call, i)
    padded_length = tensor.shape[1]
    tails = {}
    for sample, length in enumerate(call.lengths):
        tail = bytes(bytes_of(tensor[sample, length:]))
        if tail != pad_value * (padded_length - length):
            tails[sample] = tail
    return tails


def _learn_pad_value(call: Call, i: int) -> bytes:
    """The bytes of one position of the padding of input `i`, such as the id of the pad token.

    The first batch with tails settles it for all later calls, by how its shortest sample ends.
    """
    end_of_shortest = call.inputs.fetch(i)[call.shortest_sample, -1]
    slot = call.inputs.slot_key(i)
    return call.padding.pad_values.setdefault(slot, bytes(bytes_of(end_of_shortest)))


def _is_position_ids(tensor: Tensor) -> bool:
    """Whether each row is 0, 1, 2 and so on, which says nothing about a sample."""
    if tensor.dim() != 2:
        return False
    return bool((tensor == torch.arange(tensor.shape[1], device="cpu")).all())
