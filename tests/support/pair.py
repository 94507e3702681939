"""A model that the ranks train together, beside a twin that one process trains on whole batches."""

import contextlib
import copy

import torch
import torch.distributed as dist
from torch import nn

import freezable


class Net(nn.Module):
    def __init__(self, width=200):
        super().__init__()
        self.first = nn.Linear(4, width)
        self.second = nn.Linear(width, width)
        self.head = nn.Linear(width, 2)

    def forward(self, x):
        return self.head(self.second(self.first(x).tanh()).tanh())


def share(batch):
    return batch.chunk(dist.get_world_size())[dist.get_rank()]


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor.detach()


def assert_ranks_agree(tensors):
    mine = torch.cat([whole(tensor).flatten() for tensor in tensors])
    first = mine.clone()
    dist.broadcast(first, 0)
    differences = (mine != first).sum()
    dist.all_reduce(differences)
    assert differences == 0


class Pair:
    def __init__(self, build=Net):
        torch.manual_seed(0)
        self.model = self.wrapper = build()
        self.twin = copy.deepcopy(self.model)
        self.optimizers = {}

    def both(self, call, *args):
        for model in (self.model, self.twin):
            call(model, *args)

    def optimize(self, model, params):
        decay = 0 if any(getattr(part, "sparse", False) for part in model.modules()) else 0.01
        self.optimizers[model] = torch.optim.SGD(params, lr=0.1, momentum=0.9, weight_decay=decay)

    def backward(self, sync=True, penalty=lambda model: 0, x=None):
        x = torch.randn(12, 4, requires_grad=True) if x is None else x
        with contextlib.nullcontext() if sync else self.no_sync():
            (self.wrapper(share(x)).square().mean() + penalty(self.model)).backward()
        (self.twin(x).square().mean() + penalty(self.twin)).backward()

    def no_sync(self):
        return self.wrapper.no_sync()

    def step(self, set_to_none=True):
        for model in (self.model, self.twin):
            if model not in self.optimizers:
                self.optimize(model, freezable.param_groups(model))
            self.optimizers[model].step()
            self.optimizers[model].zero_grad(set_to_none)

    def train(self, penalty=lambda model: 0, set_to_none=True):
        for _ in range(3):
            self.backward(penalty=penalty)
            self.step(set_to_none)
        self.check()

    def check(self, **tolerance):
        ours = [whole(tensor) for tensor in self.model.state_dict().values()]
        assert_ranks_agree(ours)
        torch.testing.assert_close(ours, list(self.twin.state_dict().values()), **tolerance)
