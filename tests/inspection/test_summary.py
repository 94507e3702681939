from html.parser import HTMLParser

import pytest
import torch
from support.models import Net, container
from torch import nn

from freezable import FreezableError, freeze, param_groups, summary, train_only


def lines(*args, **kwargs):
    return [
        " ".join(line.split())
        for line in str(summary(*args, **kwargs)).splitlines()
        if line[0] != "-"
    ]


def test_reasons_modes_ties_and_optimizer_settings():
    model = Net(tied=True)
    model.forward = None  # it must not run
    model.scale = nn.Parameter(torch.ones(1))
    model.head.fc.bias.requires_grad_(False)
    freeze(model.encoder.norm)
    model.freeze("*.norm")
    optimizer = torch.optim.AdamW(param_groups(model, {"*.bias": {"lr": 2e-5, "weight_decay": 0}}))
    with model.as_frozen("scale"):
        assert lines(model, optimizer) == [
            "Module Class Params Trainable Mode Frozen LR Decay",
            "(model) Net 33 61% train partly: several causes 2e-5..0.001 0..0.01",
            "scale Parameter 1 0% yes: as_frozen() 0.001 0.01",
            "encoder Encoder 28 71% train partly: 2 freezes 2e-5..0.001 0..0.01",
            "fc Linear 20 100% train 2e-5..0.001 0..0.01",
            "norm BatchNorm1d 8 0% eval (held) yes: 2 freezes 2e-5..0.001 0..0.01",
            "drop Dropout 0 train",
            "head Head 20 80% train partly: by hand 2e-5..0.001 0..0.01",
            "fc Linear 20 80% train partly: by hand 2e-5..0.001 0..0.01",
            "Tied: encoder.fc.weight = head.fc.weight",
            "33 parameters: 20 trainable (61%), 13 frozen",
        ]


def test_what_the_optimizer_lacks_is_noted(model):
    table = lines(model, torch.optim.SGD([model.flatten_params("head")], lr=0.5), depth=1)
    assert table[2:5] == [
        "encoder Encoder 28 100% train - -",
        "head Head 20 100% train 0.5 0",
        "Trainable, but not in the optimizer: encoder.fc.weight, encoder.fc.bias, "
        "encoder.norm.weight and 1",
    ]


def test_like_layers_fold():
    model = train_only(nn.Sequential(*(nn.Linear(9, 10) for _ in range(1000))), "99[89]")
    assert lines(model)[1:5] == [
        "(model) Sequential 100,000 <1% train partly",
        "0..997 (x998) Linear 99,800 0% eval (held) yes",
        "998 Linear 100 100% train",
        "999 Linear 100 100% train",
    ]


@pytest.mark.parametrize("frozen", [slice(1), slice(500), slice(0, None, 4)])
def test_a_thousand_unlike_layers_fit_on_a_screen(frozen):
    layers = [part for width in range(1, 501) for part in (nn.Linear(width, 1), nn.ReLU())]
    model = freeze(container(**{"a_long_name_" * 9: nn.Sequential(*layers)}), layers[frozen])
    text = str(summary(model, torch.optim.SGD(model.parameters()))).splitlines()
    assert len(text) <= 24
    assert max(map(len, text)) <= 100


def test_lazy_parameters_and_many_ties():
    shared = nn.Sequential(*(nn.PReLU() for _ in range(6)))
    table = lines(container(a=shared, b=shared, lazy=nn.LazyLinear(1)), depth=0)
    assert table[-3:-1] == ["Tied: 2 more parameters", "Lazy, counted as 0: lazy.weight, lazy.bias"]
    assert lines(nn.LazyLinear(1), depth=0)[1] == "(model) LazyLinear 0 100% train"


def test_names_stay_text_in_html():
    name, found = '<img src=x onerror="alert(1)">&amp;', {"tags": set(), "text": []}
    hostile = type("<script>", (nn.PReLU,), {})()
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, _: found["tags"].add(tag)
    parser.handle_data = found["text"].append
    parser.feed(summary(nn.ModuleDict({name: hostile, "tie": hostile}))._repr_html_())
    assert found["tags"] == {"table", "thead", "tbody", "tfoot", "tr", "th", "td", "br"}
    assert {name, "<script>", f"Tied: {name}.weight = tie.weight"} <= set(found["text"])


def test_wrong_arguments(model):
    with pytest.raises(FreezableError, match="0 or more, not -1"):
        summary(model, depth=-1)
    with pytest.raises(TypeError, match="`optimizer` must be Optimizer or None, not int"):
        summary(model, 3)


def test_a_chain_of_lone_children_is_one_row():
    model = container(base_model=container(model=Net()))
    assert [line.split()[:2] for line in lines(model, depth=1)[1:-1]] == [
        ["(model)", "Module"],
        ["base_model.model", "Net"],
        ["encoder", "Encoder"],
        ["head", "Head"],
    ]
