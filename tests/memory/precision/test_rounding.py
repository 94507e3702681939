"""Rounding to half precision without bias."""

import math

import pytest
import torch
from support.models import assert_equal

from freezable._memory.precision.rounding import round_stochastically

pytestmark = pytest.mark.parametrize("half", [torch.bfloat16, torch.float16], ids=str)


def neighbours(values, half):
    near = values.to(half)
    return near, torch.nextafter(near, ((values - near).sign() * math.inf).to(half))


def test_each_value_goes_to_one_of_its_neighbours(half):
    values = torch.randn(100_000) * 10.0 ** torch.randint(-9, 4, (100_000,))
    result, (near, far) = round_stochastically(values, half), neighbours(values, half)
    assert ((result == near) | (result == far)).all()
    assert (result == far).any()


def test_every_value_that_fits_stays(half):
    values = torch.arange(-(2**15), 2**15).short().view(half)
    result = round_stochastically(values.float(), half, seed=7)
    assert_equal(result, values)
    assert_equal(result.signbit()[~values.isnan()], values.signbit()[~values.isnan()])


def test_the_largest_values_do_not_overflow(half):
    values = torch.tensor([1.0, -1.0]).repeat(500) * torch.finfo(half).max
    assert_equal(round_stochastically(values * 1.0002, half), values.to(half))


@pytest.mark.parametrize("start", [1.0, -0.3, 0.0, 3e-6])
@pytest.mark.parametrize("odds", [0.01, 0.25, 0.9])
def test_the_odds_go_by_the_distance(half, start, odds):
    low = torch.tensor(start, dtype=half)
    high, size = torch.nextafter(low, low + 1), 200_000
    value = torch.lerp(low.double(), high.double(), odds).float()
    exact = ((value.double() - low.double()) / (high.double() - low.double())).item()
    share = (round_stochastically(value.repeat(size), half) == high).double().mean().item()
    assert share == pytest.approx(exact, abs=4 * math.sqrt(odds * (1 - odds) / size))


def test_neighbouring_entries_turns_and_values_are_independent(half):
    middle = torch.full((150_000,), 1 + torch.finfo(half).eps / 2)
    choices = [round_stochastically(middle, half, turn) > 1 for turn in (0, 1, 2, 64)]
    choices += [choices[0].roll(shift) for shift in (1, 2, 576, 2**16)]
    choices.append(round_stochastically(2 * middle, half) > 2)
    correlations = torch.stack(choices).double().corrcoef() - torch.eye(len(choices))
    assert correlations.abs().max() < 0.012


def test_it_is_a_pure_function_and_keeps_the_layout(half):
    values = torch.randn(4, 6, 5, 3)
    strided, before = values.to(memory_format=torch.channels_last), values.clone()
    state = torch.get_rng_state()
    result = round_stochastically(strided, half)
    assert_equal(
        [result, torch.get_rng_state(), values], [round_stochastically(values, half), state, before]
    )
    assert result.stride() == strided.stride()
    assert [round_stochastically(torch.ones(shape), half).shape for shape in [(), (0, 3)]] == [
        (),
        (0, 3),
    ]
