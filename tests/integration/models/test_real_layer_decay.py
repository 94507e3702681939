"""`layer_decay` on real architectures, against rates worked out from their names."""

import ast
import re
import warnings

import pytest
import timm.optim
import torch
import torchvision
import transformers

from freezable import FreezableWarning, layer_decay, param_groups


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


@pytest.mark.parametrize(
    ("config", "layers", "part", "wrong", "right"),
    [
        (transformers.OPTConfig(num_hidden_layers=2), "decoder.layers", "final_layer_norm", 3, 0),
        (transformers.OPTConfig(num_hidden_layers=2), "class:*Layer", "final_layer_norm", 3, 0),
        (
            transformers.DebertaV2Config(num_hidden_layers=2, relative_attention=True),
            "encoder.layer",
            "rel_embeddings",
            0,
            3,
        ),
    ],
)
def test_a_misplaced_part_keeps_its_rate_and_gets_a_rule(config, layers, part, wrong, right):
    with torch.device("meta"):
        model = torch.nn.ModuleDict({"net": transformers.AutoModel.from_config(config)})
    rules = layer_decay(model.net, layers, lr=1.0, decay=0.5)
    with pytest.warns(FreezableWarning, match=rf"gives 'net\.\w+\.{part}' the rate") as caught:
        before = rates(param_groups(model, rules))
    (message,) = [str(warning.message) for warning in caught]
    rule = ast.literal_eval(re.search(r"the rule (\(.*\)) before", message)[1])
    after = rates(param_groups(model, [rule, *rules]))
    changes = {(before[name], after[name]) for name in before if name.startswith(rule[0])}
    assert changes == {(0.5**wrong, 0.5**right)}
    assert all(before[name] == after[name] for name in before if not name.startswith(rule[0]))
    assert set(
        rates(param_groups(model, layer_decay(model.net, layers, lr=1, decay=1))).values()
    ) == {1}


@pytest.mark.parametrize(
    ("config", "layers"),
    [
        (transformers.LlamaConfig(num_hidden_layers=2), "layers"),
        (transformers.T5Config(num_layers=2), "encoder.block"),
        (transformers.T5Config(num_layers=2), "decoder.block"),
        (transformers.T5Config(num_layers=2), "class:T5Block"),
        (transformers.BloomConfig(n_layer=2), "h"),
    ],
)
def test_parts_that_are_where_they_run_get_no_warning(config, layers):
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(config)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert param_groups(model, layer_decay(model, layers, lr=1.0, decay=0.5))
