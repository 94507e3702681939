"""Checking that a sample's output depends neither on the rest of its batch nor on its padding.

A *sample* is one index of a batch. A *check* computes a few samples again in other batches, and
compares the outputs. A batch's *traits* say what a check of it can show: one sample cannot show
that the module mixes samples, nor can a batch without padding show that it reads padding.

A *form* is an output's nesting, shapes and dtypes. A module's `Identity` has the form of its
output, and the machine epsilon of its arithmetic.
"""

import enum
import random

from . import reasons as why
from .call import Call
from .kept_sample import Identity
from .outputs import OutputForm
from .reasons import PermanentBypass
from .runs import OutputsBySample, compute_samples

#: How many samples a check computes again, at most.
_MAX_CHECKED_SAMPLES = 8
#: A check comes with the first call, with the call of this number, and whenever the count doubles.
_SECOND_CHECKED_CALL = 16


class Trait(enum.Enum):
    """A property of a batch. The first batch that has it gets a check."""

    ANY_BATCH = enum.auto()
    SEVERAL_SAMPLES = enum.auto()
    DISTINCT_SAMPLES = enum.auto()
    TRAILING_PADDING = enum.auto()


def traits_of(call: Call, fingerprints: list[bytes]) -> set[Trait]:
    """The traits of a call's batch. Samples that are the same have the same fingerprint."""
    traits = {Trait.ANY_BATCH}
    if len(fingerprints) > 1:
        traits.add(Trait.SEVERAL_SAMPLES)
    if len(set(fingerprints)) > 1:
        traits.add(Trait.DISTINCT_SAMPLES)
    if call.has_trailing_padding:
        traits.add(Trait.TRAILING_PADDING)
    return traits


def is_routine_check_due(call_count: int) -> bool:
    """Whether this is call 16, 32, 64 and so on."""
    is_power_of_two = call_count.bit_count() == 1
    return call_count >= _SECOND_CHECKED_CALL and is_power_of_two


def check_samples(
    call: Call, keys: list[bytes], expected: OutputsBySample, identity: Identity
) -> None:
    """Raise unless samples give the expected outputs in other batches too, and without padding.

    `expected` has the outputs that the cache is about to return for this call. `keys` has each
    sample's cache key, by which we recognise duplicates.

    A few samples are chosen, split into two halves, and computed again with one batch for each
    half. The shortest sample is also computed alone and without its trailing padding, to show
    whether the module reads padding.
    """
    form = identity.output_form
    chosen = _choose_samples(keys, call.shortest_sample)
    # Each result is a dict of outputs by the sample's index in the batch, and `|` merges the two.
    in_halves = compute_samples(call, chosen[::2], form) | compute_samples(call, chosen[1::2], form)
    shortest_alone = _compute_shortest_alone_if_needed(call, chosen, form)

    if not _are_close(call, in_halves, expected, identity):
        raise PermanentBypass(why.MIXES_SAMPLES)
    if not shortest_alone:
        return
    # Only the shortest sample's output is new, but we pass the other outputs too. The tolerance
    # grows with the median magnitude of the outputs, and we want the same tolerance as above.
    if not _are_close(call, in_halves | shortest_alone, expected, identity):
        reason = why.MODULE_READS_PADDING if call.has_trailing_padding else why.MIXES_SAMPLES
        raise PermanentBypass(reason)


def _compute_shortest_alone_if_needed(
    call: Call, chosen: list[int], form: OutputForm
) -> OutputsBySample:
    """The output of the shortest sample in a batch of its own, without its trailing padding.

    The caller has computed each half of `chosen` as a batch. If the shortest sample was alone in
    its half, and there is no trailing padding to cut, this computes nothing and returns `{}`.
    """
    halves_are_single_samples = len(chosen) <= 2
    if halves_are_single_samples and not call.has_trailing_padding:
        return {}
    return compute_samples(call, [call.shortest_sample], form, max_length=call.shortest_length)


def _are_close(
    call: Call, actual: OutputsBySample, expected: OutputsBySample, identity: Identity
) -> bool:
    """Whether the samples in `actual` differ from those in `expected` only by rounding."""
    samples = list(actual)
    return identity.output_form.are_close(
        [actual[i] for i in samples],
        [expected[i] for i in samples],
        call.mask[samples],  # gives each sample's length, which is needed to decode its output
        identity.epsilon,
    )


def _choose_samples(keys: list[bytes], shortest: int) -> list[int]:
    """The indices of the samples to check: the shortest sample, and then others at random.

    Samples with the same key are duplicates. Duplicates are chosen last, because a module that
    mixes a sample with its duplicate may still give the right output.
    """
    # This leaves the program's own generator alone, and makes the same choice for the same batch.
    generator = random.Random(keys[0])
    shuffled = generator.sample(range(len(keys)), len(keys))
    sample_by_key = {keys[i]: i for i in shuffled}  # keeps one sample of each set of duplicates
    del sample_by_key[keys[shortest]]  # `shortest` itself stands for this key, and goes first
    distinct = [shortest, *sample_by_key.values()]
    taken = set(distinct)
    duplicates = [i for i in shuffled if i not in taken]
    return [*distinct, *duplicates][:_MAX_CHECKED_SAMPLES]
