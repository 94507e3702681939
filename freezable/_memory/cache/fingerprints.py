"""Telling each sample of a call's inputs from any other, however much padding follows it.

A sample's *fingerprint* is its bytes in each batched input, or their hash where they are many. Its
*tail* is the positions after its last token. The ids `[7, 8, 0, 0]` under the mask `[1, 1, 0, 0]`
have the tail `[0, 0]`, and the same fingerprint as `[7, 8]` under `[1, 1]`. A tail is
part of the fingerprint only where it may hold real tokens of a second input.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from .batches import bytes_by_sample
from .call import Call
from .hashing import bytes_of, hash_each, hash_of


def fingerprint_samples(call: Call) -> list[bytes]:
    """The fingerprint of each sample of a call."""
    inputs = call.inputs
    parts_by_input = [_parts_without_tails(call, i) for i in _indices_where(inputs.is_batched)]
    fingerprints = [b"".join(parts) for parts in zip(*parts_by_input)]

    # An input counts as padded if it is as long as the mask. If there is one such input, the mask
    # describes it, so its tails hold no tokens. If there are several, some tails may hold tokens.
    padded_count_besides_mask = sum(inputs.is_padded) - 1  # `is_padded` is True for the mask too
    if padded_count_besides_mask > 1 and call.has_trailing_padding:
        return _with_tails_unlike_padding(call, fingerprints)
    return fingerprints


def _indices_where(flags: list[bool]) -> list[int]:
    return [i for i, flag in enumerate(flags) if flag]


def _parts_without_tails(call: Call, i: int) -> Sequence[bytes | memoryview]:
    """For each sample, its bytes in the batched input `i`, or their hash if they are many.

    A padded input is never hashed on its device, however large it is, because its tails have to be
    cut off first, and that is done on the CPU.
    """
    inputs = call.inputs
    if inputs.is_padded[i]:
        return bytes_by_sample(inputs.fetch_to_cpu(i), mask=call.mask_up_to_last_token)
    if inputs.is_hashed_on_device(i):  # its samples are large
        samples = list(inputs.tensors[i].contiguous())
        return hash_each(samples)
    return bytes_by_sample(inputs.fetch_to_cpu(i), mask=None)


def _with_tails_unlike_padding(call: Call, fingerprints: list[bytes]) -> list[bytes]:
    """Hash each tail that is not just padding into the fingerprint of its sample.

    Of several padded inputs, the mask may describe only one. A translator's source may be padded to
    the length of its target, and have tokens where the target's mask shows padding. Two samples
    that differ only in those tokens need different fingerprints.
    """
    extended = list(fingerprints)
    for i in _indices_where(call.inputs.is_padded):
        for sample, tail in _tails_unlike_padding(call, i).items():
            extended[sample] = hash_of(extended[sample], i, tail)
    return extended


def _tails_unlike_padding(call: Call, i: int) -> dict[int, bytes]:
    """The tails in input `i` that do not just repeat its pad value, by the index of the sample."""
    tensor = call.inputs.fetch_to_cpu(i)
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

    Nobody tells us the pad value, so we guess it from the last position of the shortest sample.
    Later calls reuse the first guess for each input. Otherwise a sample's fingerprint would depend
    on the other samples in its batch.

    The guess is wrong if that position holds a real token. In the same call, `check_samples`
    computes this sample without its tail. If the token matters to the sample's output, that check
    fails and switches the cache off.
    """
    end_of_shortest = call.inputs.fetch_to_cpu(i)[call.shortest_sample, -1]
    input_key = call.inputs.slot_key(i)  # identifies this input from one call to the next
    return call.padding.pad_values.setdefault(input_key, bytes(bytes_of(end_of_shortest)))


def _is_position_ids(tensor: Tensor) -> bool:
    """Whether each row is 0, 1, 2 and so on, which says nothing about a sample."""
    if tensor.dim() != 2:
        return False
    return bool((tensor == torch.arange(tensor.shape[1], device="cpu")).all())
