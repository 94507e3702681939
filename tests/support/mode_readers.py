"""Layers that do more than dropout in training mode. Stored pickles name these classes."""

import ast
import re

import torch
from torch import nn
from torch.nn import functional as F


class Rounding(nn.PReLU):
    def forward(self, x):
        return x + (x.round() - x).detach() if self.training else x.round()


class Codebook(nn.Module):
    """It has a loss, a straight-through gradient, and codes that training mode moves."""

    def __init__(self):
        super().__init__()
        self.codes, self.drop, self.norm = nn.Embedding(5, 4), nn.Dropout(), nn.BatchNorm1d(4)
        self.register_buffer("usage", torch.zeros(5))

    def forward(self, x):
        x = self.norm(self.drop(x))
        nearest = torch.cdist(x, self.codes.weight).argmin(1)
        codes = self.codes(nearest)
        if not self.training:
            return codes
        self.usage += nearest.bincount(minlength=5)
        self.codes.weight.data.mul_(0.9)
        return x + (codes - x).detach() + self.commitment(x, codes)

    def commitment(self, x, codes):
        return F.mse_loss(x, codes.detach()) if self.training else x.new_zeros(())


class Marking(nn.Linear):
    """Its output says in which mode it ran."""

    def forward(self, x):
        return super().forward(x) * 0 + float(self.training)


def around(part):
    return nn.Sequential(nn.Linear(4, 4), part, nn.Linear(4, 1))


def remedies_in(message):
    """The values of `eval=` that the question offers, as a user would paste them."""
    return [ast.literal_eval(value) for value in re.findall(r"^ +eval=(.*)$", message, re.M)]
