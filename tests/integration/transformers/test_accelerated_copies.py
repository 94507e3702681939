"""A copy of a model whose `forward` both we and accelerate have wrapped runs its own weights."""

import copy

import accelerate
import pytest
import torch
from torch import nn

import freezable


@pytest.fixture
def mixed_precision():
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    yield accelerate.Accelerator(cpu=True, mixed_precision="bf16")
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


@pytest.mark.parametrize("feature", [freezable.cache_outputs, freezable.offload_frozen])
def test_a_copy_of_a_prepared_model_runs_its_own_weights(feature, mixed_precision):
    model, x = freezable.freeze(nn.Linear(64, 64, bias=False)), torch.randn(2, 64)
    feature(model)
    twin = copy.deepcopy(mixed_precision.prepare(model))
    twin.weight.zero_()
    assert model(x).any()
    assert not twin(x).any()
