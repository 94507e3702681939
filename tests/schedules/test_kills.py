"""A staged run in a plain loop, whose processes are killed."""

import pytest
import torch
import torch.distributed as dist
from support.kills import Restarts, reached, run_killed
from support.models import Net, assert_equal, weights
from torch.nn.parallel import DistributedDataParallel as DDP

import freezable

scenario = Restarts(__file__)


def train(folder):
    torch.manual_seed(0)
    model, rank = Net(), dist.get_rank() if dist.is_initialized() else 0
    model.encoder.requires_grad_(False)
    schedule = freezable.FreezeSchedule({0: "head", 2: "*.bias", 4: "*"}, partial=False)
    optimizer, first = torch.optim.AdamW(model.parameters()), 0
    if (file := folder / "last.pt").exists():
        first, *states = torch.load(file)
        for part, state in zip((model, optimizer), states):
            part.load_state_dict(state)
    wrapped = DDP(model) if dist.is_initialized() else model
    for step in range(first, 6):
        reached(step)
        schedule.apply(model, step)
        torch.manual_seed(10 * step + rank)
        optimizer.zero_grad()
        wrapped(torch.randn(6, 4)).square().mean().backward()
        optimizer.step()
        if rank == 0:
            torch.save((step + 1, model.state_dict(), optimizer.state_dict()), file)
    return first, weights(model)


@scenario(1, 2)
def resumes_on_ranks(ranks):
    _, whole = run_killed(train, ranks=ranks)[0]
    first, resumed = run_killed(train, kills=[1, 3, 5], ranks=ranks)[0]
    assert first == 5
    assert_equal(resumed, whole)


@pytest.mark.slow
@pytest.mark.parametrize("name", scenario.names)
def test_it_resumes_bit_for_bit_from_each_stage(name):
    scenario.check(name)


if __name__ == "__main__":
    scenario.main()
