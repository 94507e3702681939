"""`layer_decay` on real architectures, against rates worked out from their names."""

import re

import pytest
import timm.optim
import torch
import torchvision
import transformers

from freezable import layer_decay, param_groups


def rates(groups):
    return {name: group["lr"] for group in groups for name in group["param_names"]}


def bert():
    config = transformers.BertConfig(num_hidden_layers=4)
    return transformers.BertForSequenceClassification(config)


def vit():
    return transformers.ViTForImageClassification(transformers.ViTConfig(num_hidden_layers=4))


@pytest.mark.parametrize(
    ("build", "layers", "before", "layer"),
    [
        (bert, "bert.encoder.layer", r"bert\.embeddings", r"bert\.encoder\.layer\.(\d)"),
        (vit, "class:ViTLayer", r"vit\.embeddings", r"vit\.[a-z.]+\.(\d)"),
        (torchvision.models.resnet50, "layer[1-4]", "conv1|bn1", r"layer(\d)"),
    ],
)
def test_the_formula(build, layers, before, layer):
    with torch.device("meta"):
        model = build()
    names = [name for name, _ in model.named_parameters()]
    index = {name: int(found[1]) for name in names if (found := re.match(layer, name))}
    first = min(index.values())
    powers = {name: 5 if re.match(before, name) else 0 for name in names}
    powers |= {name: 4 - (i - first) for name, i in index.items()}
    assert set(powers.values()) == set(range(6))
    found = rates(param_groups(model, layer_decay(model, layers, lr=1e-3, decay=0.7)))
    assert found == {name: 1e-3 * 0.7**power for name, power in powers.items()}


def test_timm_gives_its_vit_the_same_rates():
    with torch.device("meta"):
        model = timm.create_model("vit_tiny_patch16_224")
    names = {param: name for name, param in model.named_parameters()}
    groups = timm.optim.param_groups_layer_decay(model, layer_decay=0.75)
    theirs = {names[param]: group["lr_scale"] for group in groups for param in group["params"]}
    ours = rates(param_groups(model, layer_decay(model, "blocks", lr=1.0, decay=0.75)))
    # timm counts the last norm as a part of the last block.
    assert {**ours, "norm.weight": 0.75, "norm.bias": 0.75} == theirs
