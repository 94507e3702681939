"""Checking that a sample's output depends neither on the rest of its batch nor on its padding.

A *sample* is one index of a batch. A *check* computes a few samples again in other batches, and
compares the outputs. A batch's *traits* say what a check of it can show: one sample cannot show
that the module mixes samples, nor can a batch without padding show that it reads padding.
"""

import enum
import random

from . import reasons as why
from .call import Call
from .kept_sample import Identity
from .reasons import PermanentBypass
from .runs import OutputsBySample, compute_samples

#: How many samples a check computes again, at most.
_MAX_CHECKED_SAMPLES = 8
#: A check comes with the first call, with this one, and each time that the count has doubled.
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
    if call.shortest_length < call.mask.shape[1]:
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

    `keys` has each sample's key in the store.
    """
    form = identity.form
    chosen = _choose_samples(keys, call.shortest_sample)
    in_halves = compute_samples(call, chosen[::2], form) | compute_samples(call, chosen[1::2], form)

    shortest_is_padded = call.shortest_length < call.mask.shape[1]
    halves_are_single_samples = len(chosen) <= 2
    alone: OutputsBySample = {}
    if shortest_is_padded or not halves_are_single_samples:
        alone = compute_samples(call, [call.shortest_sample], form, max_length=call.shortest_length)

    if not _are_close(call, in_halves, expected, identity):
        raise PermanentBypass(why.MIXES_SAMPLES)
    # Errors are measured against a typical value of all that is compared, so the others stay in.
    if alone and not _are_close(call, in_halves | alone, expected, identity):
        raise PermanentBypass(why.MODULE_READS_PADDING if shortest_is_padded else why.MIXES_SAMPLES)


def _are_close(
    call: Call, actual: OutputsBySample, expected: OutputsBySample, identity: Identity
) -> bool:
    """Whether the samples in `actual` differ from those in `expected` only by rounding."""
    samples = list(actual)
    return identity.form.are_close(
        [actual[i] for i in samples],
        [expected[i] for i in samples],
        call.mask[samples],
        identity.epsilon,
    )


def _choose_samples(keys: list[bytes], shortest: int) -> list[int]:
    """The index of the shortest sample, and those of some others at random.

    Equal samples have equal keys. They come last, since mixing them may change nothing.
    """
    # This leaves the program's own generator alone, and makes the same choice for the same batch.
    generator = random.Random(keys[0])
    shuffled = generator.sample(range(len(keys)), len(keys))
    one_for_each_key = {keys[i]: i for i in shuffled}
    distinct = [shortest, *(i for key, i in one_for_each_key.items() if key != keys[shortest])]
    taken = set(distinct)
    duplicates = [i for i in shuffled if i not in taken]
    return [*distinct, *duplicates][:_MAX_CHECKED_SAMPLES]
