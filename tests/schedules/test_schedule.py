import copy
import json
import pickle
import subprocess
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.models import (
    ENCODER,
    HEAD,
    Net,
    backward,
    both_kinds,
    in_eval,
    observe,
    refused,
    trainable,
)
from torch import nn

import freezable
from freezable import FreezableError, FreezeSchedule

NORM = {"encoder.norm.weight", "encoder.norm.bias"}
STAGES = {0: "head", 2: "head, encoder[-2:-1]", 5: "*"}


@both_kinds
@pytest.mark.parametrize("stages", [STAGES, json.loads(json.dumps(STAGES, sort_keys=True))])
def test_each_stage_is_train_only_from_its_position_on(build, stages):
    model, schedule = build(), FreezeSchedule(dict(reversed(stages.items())))
    changes = []
    for position, expected in enumerate([HEAD] * 2 + [HEAD | NORM] * 3 + [HEAD | ENCODER] * 2):
        changes.append(schedule.apply(model, position))
        stage = STAGES[max(start for start in STAGES if start <= position)]
        assert observe(model.train()) == observe(freezable.train_only(build(), stage))
        assert trainable(model) == expected
    assert changes == [True, False, True, False, False, True, False]
    assert schedule.apply(model, 0)
    assert trainable(model) == HEAD


def test_it_returns_whether_anything_changed(model):
    schedule = FreezeSchedule({0: "*", 1: ["head", "encoder"], 2: "head", 3: "head.fc"})
    assert [schedule.apply(model, position) for position in range(4)] == [True, False, True, False]


def test_exclude_and_eval_reach_every_stage(model):
    FreezeSchedule({0: "*"}, exclude="encoder", eval=False).apply(model, 7)
    assert observe(model) == (HEAD, set())
    FreezeSchedule({0: "head"}, exclude=None, eval=nn.BatchNorm1d).apply(model, 7)
    assert observe(model) == (HEAD, {"encoder.norm"})


def test_a_stage_may_exclude_what_another_trains(model):
    schedule = FreezeSchedule({0: {"exclude": "encoder"}, 1: "encoder, optional:lora"})
    assert schedule.apply(model, 0)
    assert trainable(model) == HEAD
    assert schedule.apply(model, 1)
    assert trainable(model) == ENCODER


def test_stages_and_exclude_may_pick_entries():
    def moved_rows(model, schedule, position):
        assert schedule.apply(model, position)
        before, optimizer = model.embed.weight.clone(), torch.optim.AdamW(model.parameters())
        optimizer.zero_grad()
        model.embed.weight.sum().backward()
        optimizer.step()
        return (model.embed.weight != before).all(1).nonzero().flatten().tolist()

    def build():
        model = nn.ModuleDict({"embed": nn.Embedding(6, 2), "head": nn.Linear(2, 2)})
        stages = {0: "embed.weight[4:]", 1: freezable.entries("embed.weight", [0, 1]), 2: "*"}
        return model, FreezeSchedule(stages, exclude="embed.weight[:1]")

    whole = build()
    for position, rows in enumerate([[4, 5], [1], [1, 2, 3, 4, 5]]):
        assert moved_rows(*whole, position) == moved_rows(*build(), position) == rows


def test_generators_serve_every_time(model):
    stages = {0: model.head.parameters(), 1: "*"}
    schedule = FreezeSchedule(stages, exclude=model.encoder.norm.parameters())
    for position, expected in [(0, HEAD), (1, HEAD | ENCODER - NORM), (0, HEAD)]:
        assert schedule.apply(model, position)
        assert trainable(model) == expected


def test_a_change_puts_the_stage_in_training_mode(model):
    schedule = FreezeSchedule({0: "head", 1: "encoder"}, exclude=nn.Dropout)
    schedule.apply(model.eval(), 0)
    assert model.head.fc.training
    assert not model.encoder.training
    schedule.apply(model.eval(), 0)
    assert not model.head.training
    schedule.apply(model, 1)
    assert in_eval(model) == {"", "encoder.drop", "head", "head.fc"}


def test_frozen_statistics_outlast_the_stages(model):
    FreezeSchedule(STAGES).apply(freezable.freeze_stats(model), 5)
    assert observe(model) == (HEAD | ENCODER, {"encoder.norm"})


def test_a_teacher_that_was_frozen_by_hand_stays_in_eval_mode(model):
    model.encoder.requires_grad_(False)
    FreezeSchedule({0: "*"}).apply(model.eval(), 0)
    assert in_eval(model) == {"encoder", "encoder.fc", "encoder.norm", "encoder.drop"}


def test_the_first_apply_takes_over_only_the_own_freezes_that_a_stage_names(model):
    model.encoder.freeze()
    FreezeSchedule({0: "*"}).apply(model, 0)
    assert trainable(model) == HEAD
    FreezeSchedule({0: nn.BatchNorm1d, 1: "encoder.norm", 2: "*"}).apply(model, 2)
    assert trainable(model) == HEAD | NORM


PARTS = ["*", "head", "encoder", "encoder.norm", "*.bias", nn.Linear, "head.fc.weight"]


@pytest.mark.filterwarnings("ignore:The stage at .* releases nothing more")
@settings(max_examples=150)
@given(
    st.lists(st.lists(st.sampled_from(PARTS), min_size=1, max_size=2), min_size=2, max_size=4),
    st.lists(st.sampled_from(["", "encoder", "encoder.fc", "encoder.norm"]), max_size=2),
    st.booleans(),
    st.booleans(),
)
def test_the_result_depends_on_the_position_alone(stages, frozen, training, eval):
    def build():
        model = Net().train(training)
        for name in dict.fromkeys(frozen):
            freezable.freeze(model.get_submodule(name))
        return model, FreezeSchedule(dict(enumerate([["head", *s] for s in stages])), eval=eval)

    model, schedule = build()
    for position in range(len(stages)):
        resumed, its_schedule = build()
        try:
            its_schedule.apply(resumed, position)
        except FreezableError:  # a stage is out of reach, which shows at once
            assert position == 0
            assert observe(resumed) == observe(model)
            return
        schedule.apply(model, position)
        assert observe(resumed) == observe(model)


def test_a_function_rotates_layers_and_is_checked_as_it_goes():
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(3)))
    schedule = FreezeSchedule(lambda step: str(step // 2))
    for step in range(6):
        assert schedule.apply(model, step) == (step % 2 == 0)
        assert trainable(model) == {f"{step // 2}.weight", f"{step // 2}.bias"}
    with refused(model, "'3' matches nothing"):
        schedule.apply(model, 6)
    assert not schedule.apply(model, 5)


@pytest.mark.parametrize(
    "stages",
    [
        lambda m: {0: "0"},
        lambda m: lambda step: [f"{step // 9}", nn.Linear, m[0].weight],
        lambda m: lambda step: m[:1],
    ],
)
def test_while_the_stage_stays_the_model_is_left_alone(stages):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    schedule = FreezeSchedule(stages(model))
    schedule.apply(model, 0)
    model[1].bias.requires_grad = True  # which `train_only` would switch off
    assert not schedule.apply(nn.DataParallel(model), 1)
    assert model[1].bias.requires_grad


def test_a_function_that_makes_new_selectors_reports_only_real_changes(model):
    schedule = FreezeSchedule(lambda step: lambda name, _: step > 1 or "head" in name)
    assert [schedule.apply(model, step) for step in range(4)] == [True, False, True, False]


def test_what_goes_on_training_keeps_its_gradient(model):
    backward(model)
    FreezeSchedule({0: "encoder", 1: "head", 2: "*"}).apply(model, 1)
    assert model.head.fc.weight.grad is not None
    assert model.encoder.fc.weight.grad is None


def test_one_schedule_serves_several_models_and_can_be_copied():
    first, second, schedule = Net(), Net(), FreezeSchedule(STAGES)
    assert [schedule.apply(model, 0) for model in (first, second, first)] == [True, True, False]
    for twin in (copy.deepcopy(schedule), pickle.loads(pickle.dumps(schedule))):
        assert twin.apply(second, 2)
        assert trainable(second) == HEAD | NORM


@pytest.mark.parametrize(
    ("last", "message"),
    [
        ("haed", "Did you mean 'head'"),
        ("encoder.fc", "switched off by hand"),
        ([], "it picks no parameter"),
    ],
)
def test_the_first_apply_checks_every_stage(model, last, message):
    model.encoder.fc.requires_grad_(False)
    freezable.freeze(model.encoder.norm)
    with refused(model, message):
        FreezeSchedule({0: "encoder.norm", 1000: last}).apply(model, 0)


@pytest.mark.parametrize(
    ("stages", "error", "message"),
    [
        ({1: "head"}, FreezableError, r"No stage begins at 0, among \[1\]"),
        ({}, FreezableError, "No stage begins at 0"),
        ({0: "head", "0": "*"}, FreezableError, "Two stages begin at 0"),
        ({"head": 0}, FreezableError, "The key 'head' is not a position"),
        ({0: "head", -1: "*"}, FreezableError, "no position -1"),
        ({0: "head", 0.5: "*"}, TypeError, "whole number of epochs or steps, not 0.5"),
        ({False: "head"}, TypeError, "not False"),
        ({0: None}, TypeError, "None is not a selector"),
        (["head", "*"], TypeError, "must map positions to selectors.*not list"),
        (nn.Linear(1, 1), TypeError, "must map positions to selectors.*not Linear"),
    ],
)
def test_bad_stages(stages, error, message):
    with pytest.raises(error, match=message):
        FreezeSchedule(stages)


def test_bad_arguments_of_apply(model):
    schedule = FreezeSchedule(STAGES)
    with refused(model, "no position -1"):
        schedule.apply(model, -1)
    with refused(model, "not 1.5", TypeError):
        schedule.apply(model, 1.5)
    with refused(model, "Expected an nn.Module", TypeError):
        schedule.apply(0, model)
    assert schedule.apply(model, torch.tensor(2))
    assert trainable(model) == HEAD | NORM


def test_a_callback_without_its_framework_names_the_extra():
    program = """
import importlib, sys
for name in ("lightning", "transformers"):
    sys.modules[name] = None  # as if it were not installed
    try:
        importlib.import_module(f"freezable.{name}")
    except ImportError as error:
        print(error)
"""
    output = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout
    for name in ("lightning", "transformers"):
        assert f"needs {name}. Install the extra torch-freezable[{name}]: in a clone" in output


@pytest.mark.parametrize(
    "stage",
    [
        lambda i: ["head", freezable.optional("neck")],
        lambda i: {"include": "*", "exclude": "encoder"},
        lambda i: freezable.entries("head", torch.tensor([0, 1 + i // 2])),
    ],
)
def test_a_function_that_builds_its_stage_anew_leaves_the_model_alone(model, stage):
    schedule = FreezeSchedule(stage)
    schedule.apply(model, 0)
    assert not schedule.apply(model.eval(), 1)
    assert not model.head.training


def test_a_function_resumes_state_by_rows_in_a_new_process(tmp_path):
    model = nn.Embedding(10, 4)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for stage in ("weight[8:]", "*"):
        torch.save((model.state_dict(), optimizer.state_dict()), tmp_path / "last.pt")
        freezable.train_only(model, stage).weight.grad = torch.ones(10, 4)
        optimizer.step()
    script = """
import torch, freezable
model = torch.nn.Embedding(10, 4)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
for part, state in zip((model, optimizer), torch.load("last.pt")):
    part.load_state_dict(state)
freezable.FreezeSchedule(lambda i: "*" if i else "weight[8:]").apply(model, 1)
model.weight.grad = torch.ones(10, 4)
optimizer.step()
torch.save(model.weight, "result.pt")
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert torch.equal(torch.load(tmp_path / "result.pt"), model.weight)
