import pytest
import torch
from support.models import container
from torch import nn

from freezable import FreezableError, layer_decay, param_groups


def linear():
    return nn.Linear(2, 2, bias=False)


def tower():
    blocks = nn.Sequential(linear(), nn.ReLU(), nn.Sequential(linear()), linear())
    model = container(embed=linear(), blocks=blocks, head=linear())
    model.token = nn.Parameter(torch.zeros(2))
    return model


def rates(model, rules):
    groups = param_groups(model, rules)
    return {n.removesuffix(".weight"): g["lr"] for g in groups for n in g["param_names"]}


RATES = {"token": 1, "embed": 1, "blocks.0": 2, "blocks.2.0": 4, "blocks.3": 8, "head": 16}


@pytest.mark.parametrize(
    "layers",
    ["blocks", "blocks.*", "blocks[:]", ["blocks.3", "blocks.0", "blocks.2"], "blocks, blocks.0"],
)
def test_the_formula(layers):
    model = tower()
    assert rates(model, layer_decay(model, layers, lr=16, decay=0.5)) == RATES


def test_objects_pick_layers_and_numbers_may_be_strings():
    model = tower()
    for layers in (model.blocks, model.blocks[:]):
        assert rates(model, layer_decay(model, layers, lr="16e0", decay="5e-1")) == RATES


def test_a_parameter_between_two_layers_goes_with_the_later():
    model = tower()
    found = rates(model, layer_decay(model, ["embed", "blocks.3"], lr=8, decay=0.5))
    assert found == {**dict.fromkeys(RATES, 4), "token": 1, "embed": 2, "head": 8}


def test_ties_and_shared_layers_go_by_their_first_name():
    model = tower()
    model.head.weight = model.embed.weight
    model.blocks.append(model.blocks[0])
    expected = {name: rate for name, rate in RATES.items() if name != "head"}
    assert rates(model, layer_decay(model, "blocks", lr=16, decay=0.5)) == expected


def test_the_rules_of_two_towers_add_up():
    model = container(text=tower(), image=tower())
    rules = [
        rule for part in model.children() for rule in layer_decay(part, "blocks", lr=16, decay=0.5)
    ]
    expected = {f"{part}.{name}": lr for part in ("text", "image") for name, lr in RATES.items()}
    assert rates(model, rules) == expected


def test_an_earlier_rule_may_take_the_head_but_not_the_layers():
    model = tower()
    rules = layer_decay(model, "blocks", lr=16, decay=0.5)
    assert rates(model, [("head", {"lr": 99}), *rules]) == {**RATES, "head": 99}
    with pytest.raises(FreezableError, match="has no effect"):
        param_groups(model, [("*", {"lr": 99}), *rules])


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"layers": "head"}, FreezableError, "no layers with parameters in 'head'"),
        ({"layers": "*.weight"}, FreezableError, "no layers with parameters in 'embed.weight'"),
        ({"layers": []}, FreezableError, "no layers with parameters in nothing"),
        ({"layers": "block"}, FreezableError, "Did you mean 'blocks'"),
        ({"decay": -0.5}, FreezableError, "`decay` must be finite and not negative"),
        ({"lr": float("nan")}, FreezableError, "`lr` must be finite"),
        ({"lr": "fast"}, FreezableError, "`lr` is 'fast', which is not a number"),
        ({"decay": None}, TypeError, "`decay` must be float"),
    ],
)
def test_refusals(arguments, error, message):
    with pytest.raises(error, match=message):
        layer_decay(tower(), **{"layers": "blocks", "lr": 1.0, "decay": 0.5, **arguments})
