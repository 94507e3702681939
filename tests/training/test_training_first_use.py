"""Flat parameters and frozen entries register their code when a process first meets them."""

import torch
from support.scripts import run_python
from torch import nn

import freezable
from freezable._training.optim import step

ENTRIES_FROM_A_PICKLE = """
import sys, torch, freezable
from freezable._core.listeners import _listeners
from freezable._training.optim.step import _planners

freezable.freeze(torch.nn.Linear(2, 2))
assert not any("_training" in planner.plan.__module__ for planner in _planners)
assert not any("entries" in function.__module__ for function in _listeners)

model = torch.load(sys.argv[1], weights_only=False)
assert freezable.num_frozen(model) == 6
before = model.weight.detach().clone()
model(torch.ones(3)).sum().backward()
torch.optim.AdamW(model.parameters(), weight_decay=0.5).step()
assert (model.weight != before).all(1).tolist() == [False, False, True, True]
assert torch.equal(model.weight[:2], before[:2])

freezable.unfreeze(model)
assert not model._forward_pre_hooks
"""


def test_frozen_entries_work_in_a_process_that_first_meets_them_in_a_pickle(tmp_path):
    model = freezable.freeze(nn.Linear(3, 4), "weight[:2]")
    torch.save(model, tmp_path / "model.pt")
    run_python("-c", ENTRIES_FROM_A_PICKLE, str(tmp_path / "model.pt"))


def test_planners_run_once_and_in_their_order_whichever_is_added_first(monkeypatch):
    monkeypatch.setattr(step, "_planners", [])
    first, middle, last = (step.Planner(bool, print, order) for order in (-1, 0, 1))
    for planner in (last, first, middle, first, last):
        step.add_planner(planner)
    assert step._planners == [first, middle, last]


STEP_OF_A_PICKLED_FLAT = """
import sys, torch

model, optimizer = torch.load(sys.argv[1], weights_only=False)
model(torch.ones(2)).sum().backward()
try:
    optimizer.step()
except Exception as error:
    print(type(error).__name__, error)
"""


def test_a_new_process_refuses_to_step_an_unpickled_flat_parameter(tmp_path):
    model = nn.Linear(2, 2)
    optimizer = torch.optim.SGD([freezable.flatten_params(model)], lr=0.1)
    torch.save((model, optimizer), tmp_path / "run.pt")
    output = run_python("-c", STEP_OF_A_PICKLED_FLAT, str(tmp_path / "run.pt"))
    assert output.startswith("FreezableError This FlatParameter is a copy")
