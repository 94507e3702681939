"""What each of two gloo ranks runs for `test_entries_ecosystem.py`."""

import copy

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import freezable
from freezable import entries, train_only
from support.models import assert_equal
from support.processes import Scenarios

scenario = Scenarios(__file__)
STAGES = [
    slice(9, None),  # all on the second rank
    [0, 5, 6],
    (slice(3, 8), slice(1, 3)),
    torch.arange(44).view(11, 4) % 3 == 0,
]


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.fc, self.out = nn.Embedding(11, 4), nn.Linear(4, 4), nn.Linear(4, 11)
        self.out.weight = self.embed.weight

    def forward(self, tokens):
        return nn.functional.cross_entropy(self.out(self.fc(self.embed(tokens))), tokens)


def whole(tensor):
    return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).detach().clone()


def select(model, index):
    train_only(model, entries(["embed", "out.weight"], index), "fc")


def compare(wrap, freeze_first):
    """Against one process on the whole batch, from stage to stage."""
    torch.manual_seed(0)
    model = Tied()
    twin = copy.deepcopy(model)
    if freeze_first:
        select(model, STAGES[0])
    wrapped = wrap(model)
    optimizers = [torch.optim.AdamW(m.parameters(), 0.1) for m in (model, twin)]
    for index in STAGES:
        select(twin, index)
        if index is not STAGES[0] or not freeze_first:
            select(model, index)
        trains, before = torch.zeros(11, 4, dtype=torch.bool), whole(model.embed.weight)
        trains[index] = True
        for _ in range(2):
            batch = torch.randint(11, (2, 8))
            wrapped(batch[dist.get_rank()]).backward()
            twin(batch.flatten()).backward()
            assert_equal(whole(model.embed.weight.grad) != 0, trains)
            for module, optimizer in zip((model, twin), optimizers):
                nn.utils.clip_grad_norm_(module.parameters(), 0.1)
                optimizer.step()
                optimizer.zero_grad()
        assert_equal(whole(model.embed.weight) != before, trains)
        for ours, theirs in zip(model.parameters(), twin.parameters()):
            torch.testing.assert_close(whole(ours), theirs.detach(), rtol=1e-4, atol=1e-4)
        assert freezable.num_trainable(model) == trains.sum() + 20


def shard(model):
    return fully_shard(model, mesh=init_device_mesh("cpu", (2,)))


@scenario(False, True)
def ddp(bucket_views):
    compare(lambda m: DistributedDataParallel(m, gradient_as_bucket_view=bucket_views), True)


@scenario(False, True)
def fsdp(freeze_first):
    compare(shard, freeze_first)


@scenario()
def fsdp_with_a_sharded_mask_and_verify():
    torch.manual_seed(0)
    model = shard(Tied())
    weight, before = model.embed.weight, whole(model.embed.weight)
    optimizer = torch.optim.AdamW(train_only(model, entries(weight, weight > 0)).parameters())
    with freezable.verify(model, optimizer):
        model(torch.arange(11)).backward()
        optimizer.step()
    assert_equal(whole(weight) != before, before > 0)


if __name__ == "__main__":
    scenario.main()
