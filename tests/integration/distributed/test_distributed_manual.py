"""The snippets of docs/distributed.md on two ranks, its checkpoint recipe, and the benchmark."""

import functools
import os
import re
import sys

import pytest
import torch
from support.manual import run_page, sharded_checkpoint_recipe
from support.pair import Net, share, whole
from support.processes import Scenarios
from support.scripts import ROOT, run_example
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP

import freezable

scenario = Scenarios(__file__)
PAGE = ROOT / "docs/distributed.md"
STAGES = [
    "head, second.weight[:2]",
    "second.weight[4:6]",
    "*.bias",
    "second.weight[5:], first",
    "*",
]


@scenario()
def the_page_runs():
    run_page(PAGE)


def build(kind, seed):
    torch.manual_seed(seed)
    model = freezable.train_only(Net(8), STAGES[0])
    if kind == "FSDP2":
        for module in (model.first, model.second, model):
            fully_shard(module, mesh=init_device_mesh("cpu", (2,)))
    optimizer = torch.optim.AdamW(freezable.param_groups(model, {"head": {"lr": 0.1}}), lr=0.01)
    return DDP(model) if kind == "DDP" else model, optimizer


def step(model, optimizer, x):
    model(share(x)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()


def everything(model, optimizer):
    states = [dict(optimizer.state.get(p, {}), weight=p) for p in model.parameters()]
    return [{key: whole(tensor) for key, tensor in state.items()} for state in states]


@scenario("DDP", "FSDP2")
def the_recipe_resumes_any_stage(kind):
    recipe = sharded_checkpoint_recipe()
    batches = torch.randn(len(STAGES), 12, 4)
    moves = []
    for stage, x in zip(STAGES, batches):
        moves.append(lambda model, _, stage=stage: freezable.train_only(model, stage))
        moves.append(functools.partial(step, x=x))
    straight = build(kind, 0)
    for i, move in enumerate(moves):
        if i > 1:
            recipe["save"](*straight, f"{kind}-{i}")
        move(*straight)
    for i in range(2, len(moves)):
        resumed = build(kind, 1)
        recipe["resume"](*resumed, f"{kind}-{i}")
        for move in moves[i:]:
            move(*resumed)
        torch.testing.assert_close(everything(*resumed), everything(*straight), rtol=0, atol=0)
        assert freezable.freeze_state(resumed[0]) == freezable.freeze_state(straight[0])


@scenario()
def state_for_some_rows_is_refused_once_the_model_is_sharded():
    recipe, x = sharded_checkpoint_recipe(), torch.randn(12, 4)
    step(*(unsharded := build("DDP", 0)), x)
    recipe["save"](*unsharded, "unsharded")
    model, optimizer = build("FSDP2", 1)
    recipe["resume"](model, optimizer, "unsharded")
    before = [whole(param).clone() for param in model.parameters()]
    with pytest.raises(freezable.FreezableError, match="some rows of a parameter.* now sharded"):
        step(model, optimizer, x)
    torch.testing.assert_close(list(map(whole, model.parameters())), before, rtol=0, atol=0)

    del optimizer.state[model.second.weight]  # as the message advises
    optimizer.step()
    moved = (whole(model.second.weight) != unsharded[0].module.second.weight).any(1)
    assert moved.nonzero().flatten().tolist() == [0, 1]


@pytest.mark.slow
@pytest.mark.parametrize("name", scenario.names)
def test_on_two_ranks(name):
    scenario.check(name)


@pytest.mark.slow
def test_the_benchmark_runs():
    assert re.search(r"ours without it +\d+\.\d+x", run_example("benchmarks/ddp.py", "1"))


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    scenario.main()
