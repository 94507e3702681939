import functools
import inspect
import json

import pytest
import torch
from support.models import ENCODER, HEAD, Net, assert_equal, backward, weights
from torch import nn
from torch.optim import lr_scheduler

import freezable
from freezable import FreezableError, FreezableWarning, param_groups


def described(groups):
    return [{key: value for key, value in group.items() if key != "params"} for group in groups]


@pytest.mark.parametrize("form", [dict, list, iter])
def test_the_first_rule_that_sets_an_option_wins(form):
    model = Net(tied=True)
    rules = [("head", {"lr": 1}), ("*.bias", {"weight_decay": 0}), ("*.fc", {"lr": 2})]
    groups = param_groups(model, form(rules))
    assert described(groups) == [
        {"param_names": ["encoder.fc.weight"], "lr": 1},
        {"param_names": ["encoder.fc.bias"], "lr": 2, "weight_decay": 0},
        {"param_names": ["encoder.norm.weight"]},
        {"param_names": ["encoder.norm.bias"], "weight_decay": 0},
        {"param_names": ["head.fc.bias"], "lr": 1, "weight_decay": 0},
    ]
    assert [id(p) for g in groups for p in g["params"]] == list(map(id, model.parameters()))


def test_equal_options_share_a_group(model):
    lr = torch.tensor(0.1)
    rules = [(name, {"betas": [0.5, 0.9], "lr": lr, "tags": {1}}) for name in ("head",)]
    rules += [("encoder", {**rules[0][1], "betas": [0.5, 0.9]})]
    assert len(param_groups(model, rules)) == 1


def test_frozen_parameters_are_included_by_default(model):
    model.freeze("encoder")
    assert set(param_groups(model)[0]["param_names"]) == ENCODER | HEAD
    groups = param_groups(model, {"encoder": {"lr": 1}}, trainable_only=True)
    assert described(groups) == [{"param_names": sorted(HEAD, reverse=True)}]


@pytest.mark.parametrize(
    ("rules", "error", "message"),
    [
        ({"*": {"lr": 1}, "head": {"lr": 2}}, FreezableError, "'head' has no effect: earlier"),
        ({"head": {}}, FreezableError, "it has no options"),
        ({nn.Dropout: {"lr": 1}}, FreezableError, "it has no parameters"),
        ({"Head": {"lr": 1}}, FreezableError, "Did you mean 'head'"),
        ({"head": {"params": []}}, FreezableError, "cannot set 'params'"),
        ({"head": {"lr": "1e-3,"}}, FreezableError, "`lr` is '1e-3,', which is not a number"),
        ({"head": {"betas": "(0.9, 0.99)"}}, FreezableError, "several as a list"),
        ({"head": 1e-3}, TypeError, "selector with a dict of options"),
        ([{"params": "head", "lr": 1}], TypeError, "selector with a dict of options"),
        (3, TypeError, "selector with a dict of options"),
    ],
)
def test_refusals(model, rules, error, message):
    with pytest.raises(error, match=message):
        param_groups(model, rules)


def test_numbers_that_yaml_left_as_strings_become_floats(model):
    written = {"lr": "1e-3", "betas": ["9e-1", 0.99], "name": "1e-3"}
    groups = param_groups(model, {"head": written, "*": {**written, "lr": 0.001}})
    assert described(groups)[0] | {"param_names": None} == {
        "param_names": None,
        "lr": 1e-3,
        "betas": (0.9, 0.99),
        "name": "1e-3",
    }
    assert len(groups) == 1
    assert written["lr"] == "1e-3"


def test_every_option_of_torch_is_known(model):
    for name in torch.optim.__all__:
        if inspect.isclass(cls := getattr(torch.optim, name)):
            for option, declared in list(inspect.signature(cls).parameters.items())[1:]:
                default = declared.default
                is_numeric = isinstance(default[-1] if type(default) is tuple else default, float)
                [group] = param_groups(model, {"*": {option: "1e-3" if is_numeric else default}})
                assert not is_numeric or group[option] == 1e-3


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("learning_rate", "lr"),
        ("learning-rate", "lr"),
        ("LR", "lr"),
        ("weight_deacy", "weight_decay"),
        ("weightdecay", "weight_decay"),
        ("wd", "weight_decay"),
        ("momentun", "momentum"),
        ("esp", "eps"),
    ],
)
def test_a_near_miss_of_an_option_warns_once(model, written, meant):
    with pytest.warns(FreezableWarning, match=f"sets '{written}'.*mean '{meant}'") as caught:
        param_groups(model, {"head": {written: 0.1}, "encoder": {written: 0.2}})
    assert [warning.filename for warning in caught] == [__file__]


def test_the_options_of_other_libraries_pass(model):
    options = "name lr_scale lr_mult layer_decay weight_decouple beta1 rank use_muon max_lr"
    [group] = param_groups(model, {"*": dict.fromkeys(options.split(), "1")})
    assert [group[option] for option in options.split()] == ["1"] * 9


def test_an_optional_rule_may_match_nothing(model):
    assert described(param_groups(model, {"optional:*lora*": {"lr": 1}})) == described(
        param_groups(model)
    )


def test_a_later_group_needs_names_too(model):
    optimizer = torch.optim.SGD(param_groups(model.head))
    with pytest.raises(ValueError, match="names"):
        optimizer.add_param_group({"params": model.encoder.parameters()})
    optimizer.add_param_group({"params": list(model.encoder.named_parameters("encoder"))})
    assert set(optimizer.param_groups[1]["param_names"]) == ENCODER


SCHEDULERS = {
    "one cycle": lambda o: lr_scheduler.OneCycleLR(o, [g["lr"] for g in o.param_groups], 7),
    "cosine": functools.partial(lr_scheduler.CosineAnnealingLR, T_max=6),
    "sequential": lambda o: lr_scheduler.SequentialLR(
        o, [lr_scheduler.LinearLR(o), lr_scheduler.ExponentialLR(o, 0.9)], [3]
    ),
    "lambda": functools.partial(lr_scheduler.LambdaLR, lr_lambda=lambda step: 1 / (1 + step)),
}


@pytest.mark.parametrize("schedule", SCHEDULERS.values(), ids=SCHEDULERS)
@pytest.mark.filterwarnings("ignore:The epoch parameter")  # old SequentialLR warns about itself
def test_staged_unfreezing_resumes_after_any_step(schedule, tmp_path):
    def build():
        model = Net().freeze()
        rules = [
            ([nn.BatchNorm1d, "*.bias"], {"weight_decay": 0.0}),
            ("head", {"lr": 1e-1}),
            ("encoder.norm", {"lr": 3e-2}),
        ]
        optimizer = torch.optim.AdamW(param_groups(model, rules), lr=1e-2)
        return model, optimizer, schedule(optimizer)

    def train(start, model, optimizer, scheduler):
        for step in range(start, 6):
            if step % 2 == 0:
                model.unfreeze(["head", "encoder.norm", "encoder.fc"][step // 2])
            torch.manual_seed(step)
            optimizer.zero_grad()
            backward(model.train())
            optimizer.step()
            scheduler.step()
            if not start:
                state = {"optimizer": optimizer.state_dict(), "scheduler": scheduler.state_dict()}
                torch.save({"model": model.state_dict(), **state}, tmp_path / f"{step}.pt")
                (tmp_path / f"{step}.json").write_text(json.dumps(freezable.freeze_state(model)))
        return weights(model)

    expected = train(0, *build())
    for step in range(5):
        model, optimizer, scheduler = build()
        saved = torch.load(tmp_path / f"{step}.pt", weights_only=True)
        freezable.load_weights(model, tmp_path / f"{step}.pt")
        freezable.load_freeze_state(model, json.loads((tmp_path / f"{step}.json").read_text()))
        optimizer.load_state_dict(saved["optimizer"])
        scheduler.load_state_dict(saved["scheduler"])
        assert_equal(train(step + 1, model, optimizer, scheduler), expected)
