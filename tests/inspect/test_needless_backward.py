"""`verify` on frozen layers that run backward for nothing, in a model of plain torch."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from freezable import FreezableWarning, train_only, verify

TOKENS = torch.tensor([[1, 2, 3]])


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(4, 4), nn.Linear(4, 1)
        self.layers = nn.ModuleList(nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(3))

    def forward(self, x, call=lambda layer, x: layer(x)):
        x = x * 2
        for layer in self.layers:
            x = call(layer, x)
        return self.head(x).sum()


def marked(model):
    return model.embed(TOKENS).requires_grad_()


def test_it_names_the_layers_before_the_first_that_trains():
    model = train_only(Model(), "layers.2")
    message = "'layers.0', 'layers.1' ran backward for nothing"
    with pytest.warns(FreezableWarning, match=message), verify(model):
        model(marked(model)).backward()
    with verify(model, ignore="layers[:2]"):
        model(marked(model)).backward()


@pytest.mark.parametrize(
    "loss",
    [
        lambda model: model(model.embed(TOKENS)),
        lambda model: model(torch.ones(4, requires_grad=True)),
        lambda model: model(marked(model) + torch.ones(4, requires_grad=True)),
        lambda model: model(marked(model) + model.head.bias),
        lambda model: model(model.layers[0](marked(model)).detach()),
    ],
    ids=["unmarked", "caller's input", "caller's offset", "trainable offset", "never runs"],
)
def test_a_backward_pass_that_is_needed_or_never_runs_is_no_finding(loss):
    model = train_only(Model(), "head")
    with verify(model):
        loss(model).backward()


def test_a_reentrant_checkpoint_may_hide_a_layer_that_trains():
    model = train_only(Model(), "layers.0")

    def call(layer, x):
        return checkpoint(layer, x, use_reentrant=True) if layer is model.layers[0] else layer(x)

    with verify(model):
        model(marked(model), call).backward()
