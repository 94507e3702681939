"""Freezing one of two parameters that lie in the same memory."""

import pytest
import torch
from support.models import assert_equal, backward, trainable
from torch import nn

from freezable import (
    FreezableError,
    FreezableWarning,
    VerificationError,
    flatten_params,
    freeze,
    train_only,
    unfreeze,
    verify,
)


def two_layers(first, second):
    model, matrix = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), torch.randn(4, 8)
    model[0].weight, model[1].weight = nn.Parameter(first(matrix)), nn.Parameter(second(matrix))
    return model


@pytest.fixture(params=[lambda m: m[:, :4], lambda m: m[:, :4].t(), lambda m: m[:, 3:7]])
def overlapping(request):
    return two_layers(lambda m: m[:, :4], request.param)


def verified_step(model):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with verify(model, optimizer):
        backward(model)
        optimizer.step()


@pytest.mark.parametrize(
    "split",
    [lambda m: freeze(m, "1"), lambda m: train_only(m, "0"), lambda m: unfreeze(freeze(m), "0")],
)
def test_a_call_that_parts_them_warns_once(overlapping, split):
    with pytest.warns(
        FreezableWarning, match="'1.weight' is frozen, but shares .* '0.weight'"
    ) as w:
        split(overlapping)
    assert [warning.filename for warning in w] == [__file__]
    assert trainable(train_only(overlapping, "0")) == {"0.weight", "0.bias"}


def test_verify_names_the_cause_and_the_remedy_works(overlapping):
    freeze(overlapping[0])  # from there, the other parameter is out of sight
    with pytest.raises(VerificationError, match="moved: '0.weight'.*memory that they share"):
        verified_step(overlapping)
    weight = overlapping[0].weight
    weight.data, before = weight.data.clone(), weight.clone()
    verified_step(overlapping)
    assert_equal(weight, before)


@pytest.mark.parametrize("flatten", [False, True])
def test_disjoint_parts_of_one_buffer_are_sound(flatten):
    model = two_layers(lambda m: m[:, ::2], lambda m: m[:, 1::2])
    if flatten:
        flatten_params(model)
    before = model[0].weight.clone()
    verified_step(freeze(model, "0"))
    assert_equal(model[0].weight, before)


@pytest.mark.parametrize("other", [nn.Parameter, nn.Buffer, lambda w: nn.Parameter(w[:, :1])])
def test_flattening_refuses_to_separate_tensors_that_share_memory(other):
    model = nn.ModuleDict({"a": nn.Linear(2, 2), "b": nn.Module()})
    model.b.weight = other(model.a.weight.data)
    with pytest.raises(FreezableError, match="'a.weight' and 'b.weight' .* the same memory"):
        flatten_params(model, "a")
