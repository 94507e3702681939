"""What each of two gloo ranks runs for `test_activations_integration.py`."""

import copy

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel as DDP

from freezable import freeze, trim_activations
from support.processes import Scenarios

scenario = Scenarios(__file__)


def shard(model):
    mesh = init_device_mesh("cpu", (2,))
    for part in (model[2], model[5], model):
        fully_shard(part, mesh=mesh)
    return model


def train(model, autocast):
    """The parameters after three steps, and the bytes that the last forward pass held."""
    torch.manual_seed(dist.get_rank())
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.1)
    for x in torch.randn(3, 2, 3, 32, 32):
        optimizer.zero_grad()
        with (
            torch.autograd.profiler.profile(profile_memory=True) as profile,
            torch.autocast("cpu", enabled=autocast),
        ):
            loss = model(x).mean()
        loss.backward()
        optimizer.step()
    held = sum(event.nbytes() for event in profile.kineto_results.events())
    return [getattr(p, "full_tensor", p.detach)() for p in model.parameters()], held


def compare(wrap, when):
    for autocast in (False, True):
        torch.manual_seed(0)
        model = nn.Sequential(
            *(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8)),
            *(nn.ReLU(inplace=True), nn.Conv2d(8, 1, 3)),
        )
        twin = copy.deepcopy(freeze(model, exclude="0"))
        if when == "before":
            trim_activations(model)
        model = wrap(model)
        if when == "after":
            trim_activations(model)
        (ours, held), (theirs, plain) = train(model, autocast), train(wrap(twin), autocast)
        assert all(map(torch.equal, ours, theirs))
        assert held < plain / 3


@scenario("before", "after")
def ddp(when):
    compare(DDP, when)


@scenario("before", "after")
def fsdp(when):
    compare(shard, when)


class Unit(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = (nn.Parameter(torch.randn(8, 8)) for _ in range(2))
        self.child = nn.Linear(8, 8)

    def forward(self, x):
        return F.linear(self.child(F.linear(x, self.first)), self.second)


@scenario("before", "after")
def fsdp_unit_with_weights_of_its_own(when):
    """FSDP2 frees these when the unit returns, which may be before our hook runs."""
    torch.manual_seed(0)
    model, results = freeze(nn.Sequential(nn.Linear(8, 8), Unit()), "1"), []
    for twin, is_trimmed in ((copy.deepcopy(model), False), (model, True)):
        if is_trimmed and when == "before":
            trim_activations(twin)
        for part in (twin[1], twin):
            fully_shard(part, mesh=init_device_mesh("cpu", (2,)))
        if is_trimmed and when == "after":
            trim_activations(twin)
        for _ in range(2):
            with torch.autocast("cpu"):
                loss = twin(torch.ones(2, 8)).sum()
            torch.optim.SGD(twin.parameters(), lr=0.01).step()
            loss.backward()
        results.append(twin[0].weight.grad.full_tensor())
    assert torch.equal(*results)


if __name__ == "__main__":
    scenario.main()
