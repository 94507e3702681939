"""An ordinary training step never makes the host wait for the device, whatever feature is on.

Each wait empties the device's queue of kernels. The first steps may wait, as they send masks and
tables over, and so may a step that changes what trains.
"""

import copy
import functools

import pytest
import torch
from support.device_counts import waits_in
from torch import nn, optim

import freezable
from freezable import entries, freeze, train_only

OPTIMIZERS = {
    "SGD": functools.partial(optim.SGD, momentum=0.9),
    "AdamW": optim.AdamW,
    "fused": functools.partial(optim.AdamW, fused=True),
}
every_optimizer = pytest.mark.parametrize("make", OPTIMIZERS.values(), ids=OPTIMIZERS)
INDICES = {
    "one range": slice(12, None),
    "two ranges": [1, 2, 9],
    "many ranges": slice(None, None, 2),
    "columns": (slice(None), slice(2, 4)),
    "mask": (torch.arange(160) % 11 == 0).view(20, 8),
}


class Training:
    def __init__(self, device, dtype=torch.float32):
        torch.manual_seed(0)
        body = nn.Sequential(nn.Conv2d(2, 2, 1), nn.BatchNorm2d(2), nn.ReLU(), nn.MaxPool2d(2))
        neck = nn.Sequential(nn.Flatten(), nn.Linear(8, 8), nn.Hardtanh(), nn.Dropout())
        self.model = nn.Sequential(nn.Conv2d(2, 2, 1), body, neck, nn.Linear(8, 20))
        self.model.to(device, dtype)
        self.x = torch.randn(3, 2, 4, 4).to(device, dtype)
        self.device, self.autocast = device, False

    def step(self, optimizer):
        optimizer.zero_grad()
        with torch.autocast(self.device, torch.bfloat16, enabled=self.autocast):
            loss = self.model(self.x).square().mean()
        loss.backward()
        nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 1.0)
        optimizer.step()

    def waits(self, step):
        """The waits of the third call."""
        step()
        step()
        return waits_in(step, self.device)

    def waits_under(self, optimizer):
        return self.waits(lambda: self.step(optimizer))


@pytest.fixture
def run(accelerator):
    return Training(accelerator)


def test_a_step_that_reads_a_value_is_seen_to_wait(run):
    optimizer = optim.SGD(run.model.parameters())
    run.model.register_forward_hook(lambda _, args, output: print(output.sum().item()))
    assert len(run.waits_under(optimizer)) == 1


def test_a_freeze_adds_no_wait(run):
    freeze(run.model, "1")
    assert run.waits_under(optim.AdamW(run.model.parameters())) == []


def test_freezing_and_unfreezing_in_each_step_add_no_wait(run):
    optimizer = optim.AdamW(run.model.parameters())

    def step():
        freeze(run.model, "1")
        run.step(optimizer)
        freezable.unfreeze(run.model)

    assert run.waits(step) == []


@pytest.mark.parametrize("upcast", [False, True])
def test_a_block_in_each_step_adds_no_wait(accelerator, upcast):
    run = Training(accelerator, torch.bfloat16)
    run.autocast = upcast
    if upcast:
        freezable.upcast_trainable(run.model)
    optimizer = optim.AdamW(run.model.parameters())

    def step():
        with freezable.as_frozen(run.model, "1"):
            run.step(optimizer)

    assert run.waits(step) == []


@pytest.mark.parametrize("upcast", [False, True])
@pytest.mark.parametrize("kind", ["stages", "rotation"])
def test_a_schedule_adds_no_wait_between_its_changes(accelerator, kind, upcast):
    run = Training(accelerator, torch.bfloat16)
    run.autocast = upcast
    if upcast:
        freezable.upcast_trainable(run.model)
    optimizer, positions = optim.AdamW(run.model.parameters()), iter(range(6))
    stages = freezable.FreezeSchedule({0: "3", 3: "2, 3.weight[::2]"})
    rotation = freezable.Rotation("0, 1, 2", every=3, always="3")

    def step():
        if kind == "stages":
            stages.apply(run.model, next(positions))
        else:
            rotation.apply(run.model, next(positions), optimizer)
        run.step(optimizer)

    assert run.waits(step) == []
    assert run.waits(step) == []


@every_optimizer
@pytest.mark.parametrize("index", INDICES.values(), ids=INDICES)
def test_frozen_entries_add_no_wait(run, index, make):
    train_only(run.model, entries("3.weight", index))
    optimizer = make(run.model.parameters())
    assert run.waits_under(optimizer) == []
    freeze(run.model, "3.weight[:2], 3.weight[-2:]")  # the state keeps these rows
    assert run.waits_under(optimizer) == []


@every_optimizer
def test_a_flat_vector_adds_no_wait(run, make):
    optimizer = make([freezable.flatten_params(run.model)])
    assert run.waits_under(optimizer) == []
    for part in ("1", "3.weight[::2]"):
        freeze(run.model, part)
        assert run.waits_under(optimizer) == []
    optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    assert run.waits_under(optimizer) == []


def test_clipping_through_a_flat_vector_does_not_wait(run):
    flat = freezable.flatten_params(run.model)
    run.model(run.x).sum().backward()
    assert run.waits(lambda: flat.clip_grad_norm_(1.0)) == []


@pytest.mark.parametrize("autocast", [False, True])
def test_trimming_activations_adds_no_wait(run, autocast):
    run.autocast = autocast
    with freezable.trim_activations(train_only(run.model, "0")):
        assert run.waits_under(optim.AdamW(run.model.parameters())) == []
