"""What counts as a layer when several modules are named."""

import pytest
import torch
from support.models import container
from torch import nn

from freezable import Rotation, layer_decay, param_groups, select


def two_lists():
    def layers(kind):
        return kind(nn.PReLU() for _ in range(2))

    pairs = nn.ModuleList(layers(nn.ModuleList) for _ in range(2))
    stage = nn.Sequential(nn.PReLU(), nn.PReLU())
    return container(a=layers(nn.ModuleList), b=layers(nn.ModuleList), stage=stage, pairs=pairs)


@pytest.mark.parametrize(
    ("layers", "expected"),
    [
        ("a, b", ["a.0", "a.1", "b.0", "b.1"]),
        ("a, stage", ["a.0", "a.1", "stage"]),
        ("a[-1], b", ["a.1", "b.0", "b.1"]),
        ("pairs", ["pairs.0", "pairs.1"]),
        ("pairs[:]", ["pairs.0", "pairs.1"]),
    ],
)
def test_a_module_list_stands_for_its_children_also_among_several(layers, expected):
    model, rotation = two_lists(), Rotation(layers, every=1, order="ascending")
    optimizer = torch.optim.SGD(model.parameters())
    for position, layer in enumerate(expected * 2):
        rotation.apply(model, position, optimizer)
        assert select(model, trainable=True).keys() == select(model, layer).keys()


def test_layer_decay_counts_the_layers_of_both_lists():
    model = two_lists()
    groups = param_groups(model, layer_decay(model, "a, b", lr=16, decay=0.5))
    assert [group["lr"] for group in groups] == [1, 2, 4, 8, 16]
