"""torchao's `CPUOffloadOptimizer`, which steps copies of the parameters on the host."""

import contextlib
import types

import pytest
import torch
from torch import nn

import freezable
from freezable import FreezableError


@pytest.fixture
def offloading(accelerator, monkeypatch):
    """Makes the real optimizer. It asks for CUDA's streams by name, which the simulation lacks."""
    from torchao.optim import cpu_offload

    if accelerator not in ("cuda", "xpu"):

        def nothing(*_):
            return stream

        names = ("wait_stream", "record_event", "synchronize")
        stream = types.SimpleNamespace(**dict.fromkeys(names, nothing))
        monkeypatch.setattr(cpu_offload, "get_available_devices", lambda: ["xpu"])
        monkeypatch.setattr(torch.xpu, "Stream", nothing)
        monkeypatch.setattr(torch.xpu, "current_stream", nothing)
        monkeypatch.setattr(torch.xpu, "stream", contextlib.nullcontext)

    def make(model):
        return cpu_offload.CPUOffloadOptimizer(model.parameters(), minimal_size=16, fused=False)

    return make


def build(accelerator):
    return nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)).to(accelerator)


def step(model, optimizer):
    optimizer.zero_grad()
    model(model[0].weight.new_ones(4)).sum().backward()
    optimizer.step()


@pytest.mark.parametrize("freezes_first", [True, False])
def test_frozen_rows_are_refused_before_they_move(freezes_first, offloading, accelerator):
    model = build(accelerator)
    before = model[0].weight.detach().clone()
    if freezes_first:
        freezable.freeze(model, "0.weight[:2]")
    optimizer = offloading(model)
    if not freezes_first:
        freezable.freeze(model, "0.weight[:2]")
    with pytest.raises(FreezableError, match="CPUOffloadOptimizer steps a copy of it"):
        step(model, optimizer)
    assert torch.equal(model[0].weight, before)


def test_whole_parameters_and_rows_of_small_ones_stay_still(offloading, accelerator):
    model = build(accelerator)
    optimizer = offloading(model)
    freezable.freeze(model, "0.weight, 1.bias[:2]")
    with freezable.verify(model, optimizer):  # which finds all that trains in the optimizer
        step(model, optimizer)


def test_a_rotation_is_refused(offloading, accelerator):
    model = build(accelerator)
    with pytest.raises(FreezableError, match="CPUOffloadOptimizer, which keeps every layer"):
        freezable.Rotation("0, 1", every=1).apply(model, 0, offloading(model))
