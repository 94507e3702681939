"""What happens around an optimizer's step: exceptions, copies, and state that is edited."""

import copy
import pickle

import pytest
import torch
from support.models import assert_equal, refused
from torch import nn, optim

from freezable import entries, flatten_params, freeze
from freezable._torch.private import steps as _steps


def backward(model):
    model.zero_grad()
    sum(param.square().sum() for param in model.parameters()).backward()


class Interrupted(optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {})

    def step(self):
        self.param_groups[0]["params"][0].data.mul_(2)
        raise KeyboardInterrupt


@pytest.mark.parametrize("index", [(slice(None), slice(2)), slice(2), [0, 2]])
@pytest.mark.parametrize("make", [optim.AdamW, Interrupted])
def test_a_step_that_raises_leaves_frozen_entries_still(index, make):
    model = freeze(nn.Linear(4, 4), entries("weight", index))
    before = model.weight.detach().clone()
    optimizer = make([{"params": [model.weight]}, {"params": [model.bias]}])
    for _ in range(2):
        backward(model)
        model.bias.grad = model.bias.grad.to_sparse()
        with pytest.raises((RuntimeError, KeyboardInterrupt)):
            optimizer.step()
        assert_equal(model.weight[index], before[index])
    assert not torch.equal(model.weight, before)


def test_a_torch_whose_step_wrapper_has_changed_is_refused(monkeypatch):
    model = freeze(nn.Linear(4, 4), "weight[:2]")
    monkeypatch.setattr(_steps, "_WRAPPER_CODE", backward.__code__)
    backward(model)
    with refused(model, "cannot run around SGD.step.*Upgrade"):
        optim.SGD(model.parameters()).step()


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda o: pickle.loads(pickle.dumps(o))]
)
def test_a_copy_of_an_optimizer_hides_its_state_by_rows_from_plain_torch(clone, tmp_path):
    model = freeze(nn.Embedding(20, 4), "weight[:18]")
    optimizer = optim.AdamW(model.parameters(), fused=True)
    backward(model)
    optimizer.step()
    torch.save(clone(optimizer).state_dict(), tmp_path / "state.pt")
    saved = torch.load(tmp_path / "state.pt", weights_only=True)
    assert saved["state"][0].keys() == optimizer.state_dict()["state"][0].keys()
    plain = optim.AdamW(model.parameters(), fused=True)
    plain.load_state_dict(saved)
    assert "exp_avg" not in plain.state[model.weight]
    plain.step()
    assert plain.state[model.weight]["step"] == 2


def half_frozen(flat):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    optimizer = optim.AdamW([flatten_params(model)] if flat else model.parameters(), lr=0.01)
    for part in ([], "0"):
        backward(freeze(model, part))
        optimizer.step()
    return model, optimizer


@pytest.mark.parametrize("damage", [{"start": 99}, {"stop": 7}, {"stop": 40}, {"stop": 0}])
def test_damaged_runs_are_refused(damage):
    model, optimizer = half_frozen(flat=True)
    saved = copy.deepcopy(optimizer.state_dict())
    saved["state"][0]["freezable"]["runs"][0].update(damage)
    optimizer.load_state_dict(saved)
    with refused(model, "do not fit this one's parameters.*damaged"):
        optimizer.step()


def test_resetting_the_state_of_a_flat_parameter_resets_every_run():
    results = []
    for model, optimizer in (half_frozen(flat=True), half_frozen(flat=False)):
        for state in optimizer.state.values():
            for value in state.values():
                if isinstance(value, torch.Tensor):
                    value.zero_()
        for _ in range(2):
            backward(model)
            optimizer.step()
        results.append(model.state_dict())
    torch.testing.assert_close(*results)
