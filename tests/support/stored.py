"""Models whose weights are large enough to be stored, and the ways to store them."""

import copy
import functools

import torch
from torch import nn

import freezable

WAYS = {
    "int8": freezable.compress_frozen,
    "bfloat16": functools.partial(freezable.compress_frozen, dtype=torch.bfloat16),
    "offloaded": freezable.offload_frozen,
}


class Net(nn.Module):
    """A table, some layers, and a product with the table that is made outside its owner."""

    def __init__(self, width=64, depth=3):
        super().__init__()
        self.embed = nn.Embedding(96, width)
        self.layers = nn.Sequential(
            *(nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(depth))
        )
        self.gain = nn.Parameter(torch.ones(width))

    def forward(self, ids):
        return nn.functional.linear(self.layers(self.embed(ids) * self.gain), self.embed.weight)


def twins(device="cpu", build=Net):
    """Two equal models, in which only `gain` trains."""
    model = freezable.train_only(build().to(device), "gain")
    return model, copy.deepcopy(model)


def tokens(device="cpu"):
    return (torch.arange(10) * 7).view(2, 5).to(device)


def stored_names(model):
    return [name for name, p in model.named_parameters() if type(p).__name__ == "StoredTensor"]


def assert_same_values(model, twin):
    mine, theirs = dict(model.named_parameters()), dict(twin.named_parameters())
    assert mine.keys() == theirs.keys()
    for name, param in mine.items():
        assert (param.dtype, param.device) == (theirs[name].dtype, theirs[name].device), name
        assert torch.equal(param, theirs[name]), name


def error(value, exact):
    """The size of the difference, as a share of the exact value's."""
    value, exact = value.detach().float().cpu(), exact.detach().float().cpu()
    return float((value - exact).norm() / exact.norm())
