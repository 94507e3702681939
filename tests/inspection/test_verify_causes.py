"""`verify` names the cause that it saw, and no other."""

import pytest
import torch
from support.optimizers import TakesMissingForZeros
from torch import nn

from freezable import VerificationError, freeze, verify


def faults(model, optimizer, step):
    with pytest.raises(VerificationError) as caught, verify(model, optimizer):
        step()
    return str(caught.value)


def test_an_optimizer_that_makes_up_gradients_is_not_taken_for_a_stale_one():
    model = freeze(nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)), "0")
    optimizer = TakesMissingForZeros(model.parameters())

    def step():
        optimizer.zero_grad()
        model(torch.ones(2)).sum().backward()
        optimizer.step()

    for _ in range(2):  # the second time, the zeros of the first step are still there
        message = faults(model, optimizer, step)
        assert "'0.weight', '0.bias'. They had no gradient. Some optimizers" in message
        assert "stale" not in message


class Counter(nn.Linear):
    def __init__(self):
        super().__init__(2, 2)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls.add_(1)
        return super().forward(x)


def test_freeze_is_advised_only_for_buffers_that_moved_in_training_mode():
    model = nn.Sequential(Counter(), nn.BatchNorm1d(2).requires_grad_(False), nn.Linear(2, 2))
    freeze(model, "0").eval()

    def step():  # as a trainer that restores the mode
        model.train()(torch.randn(3, 2)).sum().backward()
        model.eval()

    _, in_training, in_eval = faults(model, torch.optim.SGD(model.parameters()), step).split("\n")
    assert "'1.running_mean'" in in_training
    assert "use freeze()" in in_training
    assert "moved: '0.calls'. Their modules were in eval mode" in in_eval
    assert "freeze()" not in in_eval
