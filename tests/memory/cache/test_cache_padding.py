"""`mask=` gives zeros at masked positions only where they change no result."""

import copy

import pytest
import torch
from support.cached import cached, warns_once
from torch import nn
from torch.testing import assert_close

from freezable import FreezableError, cache_outputs, freeze

MASK = torch.arange(5) < torch.tensor([[2], [5], [3]])
TOKENS = torch.arange(1, 16).view(3, 5) * MASK


class Body(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(20, 4)

    def forward(self, tokens, mask):
        states = self.embed(tokens)
        return states, states[:, 0] * 2


def pair(device="cpu", **options):
    body = freeze(Body().to(device))
    return body, copy.deepcopy(body), cache_outputs(body, mask="mask", **options)


def masked_sum(output):
    return output[0][MASK.to(output[0].device)].sum()


def first_position(output):
    return output[1].sum()


def every_position(output):
    return output[0].logsumexp(1).sum()


def assert_same_step(ours, plain, loss):
    """Scales a loss by a weight that trains, and compares that weight's gradients."""
    device = ours.embed.weight.device
    weights = [torch.ones((), device=device, requires_grad=True) for _ in range(2)]
    for body, weight in zip((ours, plain), weights):
        (weight * loss(body(TOKENS.to(device), MASK.to(device)))).backward()
    assert_close(weights[0].grad, weights[1].grad)


@pytest.mark.parametrize("check", [True, False])
@pytest.mark.parametrize("loss", [masked_sum, first_position])
def test_one_backward_pass_that_skips_the_padding_lets_it_hit(loss, check, device):
    ours, plain, cache = pair(device, check=check)
    for _ in range(3):
        assert_same_step(ours, plain, loss)
    assert (cache.hits, cache.misses) == (6, 3)


@pytest.mark.parametrize("check", [True, False])
def test_a_loss_that_reads_the_padding_gets_the_true_values(check, device):
    ours, plain, cache = pair(device, check=check)
    with warns_once("reads its outputs at masked positions"):
        for _ in range(3):
            assert_same_step(ours, plain, every_position)
    with torch.no_grad():
        inputs = TOKENS.to(device), MASK.to(device)
        assert_close(ours(*inputs), plain(*inputs))
    assert cache.hits == 0


@pytest.mark.parametrize("factor", [0, torch.inf])
def test_a_gradient_that_is_zero_or_overflows_shows_nothing(factor):
    ours, plain, cache = pair()
    (masked_sum(ours(TOKENS, MASK)) * factor).backward()
    assert_same_step(ours, plain, every_position)
    assert cache.hits == 0


def test_a_later_loss_that_reads_the_zeros_raises_and_then_gets_the_true_values():
    ours, plain, _ = pair()
    assert_same_step(ours, plain, masked_sum)
    with pytest.raises(FreezableError, match="reads outputs at masked positions.*Leave out mask="):
        assert_same_step(ours, plain, every_position)
    with warns_once("masked positions"):
        assert_same_step(ours, plain, every_position)


def test_a_filled_file_vouches_for_no_other_loss(tmp_path):
    ours, plain, cache = pair(path=tmp_path / "cache")
    with cache:
        assert_same_step(ours, plain, masked_sum)
    cache_outputs(ours, mask="mask", path=tmp_path / "cache")
    with torch.no_grad():
        ours(TOKENS, MASK)
    assert_same_step(ours, plain, every_position)


def test_a_first_evaluation_has_the_true_values():
    ours, plain, _ = pair()
    with torch.no_grad():
        for tokens in (TOKENS, TOKENS + MASK):
            assert_close(ours(tokens, MASK), plain(tokens, MASK))


def test_waiting_long_for_a_backward_pass_warns():
    ours, plain, cache = pair()
    with warns_once("no backward pass has shown.*no_grad"):
        for _ in range(102):
            output = ours(TOKENS, MASK)
    assert_close(output, plain(TOKENS, MASK))
    assert cache.hits == 0


def test_a_pooled_output_that_is_as_wide_as_the_mask_is_not_taken_for_padding():
    ours, _, cache = pair()
    for _ in range(3):
        first_position(ours(TOKENS[:, :4], MASK[:, :4])).backward()
    assert cache.hits == 6


class Decoder(nn.Module):
    def forward(self, target, mask, source):
        return target + source.sum(1, keepdim=True)


@pytest.mark.parametrize("dtype", [torch.long, torch.float])
@torch.no_grad()
def test_a_source_that_is_padded_to_the_length_of_the_target_counts_in_full(dtype):
    module, cache = cached(Decoder(), mask="mask")
    for ending in (0, 7, 8, 0, 7):
        source = TOKENS.to(dtype, copy=True)
        source[2, 4] = ending
        expected = Decoder().forward(TOKENS, MASK, source)
        assert_close(module(TOKENS, MASK, source)[MASK], expected[MASK])
    assert cache.misses == 5


@torch.no_grad()
def test_a_token_that_is_taken_for_the_padding_of_a_source_changes_no_output():
    module, _ = cached(Decoder(), mask="mask")
    source = TOKENS.where(MASK, 7)  # the shortest sample ends in a real 7
    with warns_once("another output without its padding"):
        module(TOKENS, MASK, source)
    shorter = TOKENS[:1, :3], MASK[:1, :3], source[:1, :3]  # that sample with fewer sevens
    assert_close(module(*shorter), Decoder().forward(*shorter))


@torch.no_grad()
def test_positions_and_labels_hit_whatever_their_padding():
    class Labelled(nn.Module):
        def forward(self, tokens, mask, positions, labels):
            return tokens + positions + labels

    module, cache = cached(Labelled(), mask="mask")
    for extra in (0, 3):
        tokens = nn.functional.pad(TOKENS, (0, extra))
        positions = torch.arange(5 + extra).repeat(3, 1)
        module(tokens, tokens > 0, positions, tokens.where(tokens > 0, -100))
    assert cache.hits == 3
