"""Flat parameters under Lightning's manual optimization."""

import pytest
import torch
from lightning import LightningModule, Trainer
from support.models import assert_equal, weights
from torch import nn

from freezable import flatten_params


class Gan(LightningModule):
    def __init__(self, flat):
        super().__init__()
        self.automatic_optimization, self.flat = False, flat
        self.generator, self.critic = nn.Linear(4, 4), nn.Linear(4, 1)

    def configure_optimizers(self):
        return [
            torch.optim.Adam([flatten_params(part, align=64)] if self.flat else part.parameters())
            for part in (self.generator, self.critic)
        ]

    def training_step(self, batch):
        for optimizer, sign in zip(self.optimizers(), (1, -1)):
            self.toggle_optimizer(optimizer)
            self.manual_backward(sign * self.critic(self.generator(batch)).square().mean())
            optimizer.step()
            optimizer.zero_grad()
            self.untoggle_optimizer(optimizer)


@pytest.mark.filterwarnings("ignore:::lightning")
def test_two_vectors_under_toggle_optimizer():
    results = []
    for flat in (False, True):
        torch.manual_seed(0)
        gan = Gan(flat)
        Trainer(accelerator="cpu", max_epochs=1, barebones=True).fit(
            gan, iter(torch.randn(3, 6, 4))
        )
        results.append(weights(gan))
    assert_equal(*results)
