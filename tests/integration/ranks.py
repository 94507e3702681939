"""What each of two gloo ranks runs for `test_distributed.py`."""

import copy

import pytest
import torch
import torch.distributed as dist
from processes import Scenarios
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP

import freezable
from freezable import FreezableError, as_frozen, freeze, train_only, unfreeze

scenario = Scenarios(__file__)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.head = (
            nn.Linear(4, 200),
            nn.Linear(200, 200),
            nn.Linear(200, 2),
        )

    def forward(self, x):
        return self.head(self.second(self.first(x).tanh()).tanh())


class Pair:
    """A model that each rank trains on half a batch, and a twin that trains alone on all of it."""

    def __init__(self):
        torch.manual_seed(0)
        self.model = self.wrapper = Net()
        self.twin = copy.deepcopy(self.model)
        self.optimizers = {}

    def both(self, call, *args):
        for model in (self.model, self.twin):
            call(model, *args)

    def optimize(self, model, params):
        self.optimizers[model] = torch.optim.SGD(params, lr=0.1, momentum=0.9, weight_decay=0.01)

    def train(self, penalty=lambda model: 0, set_to_none=True):
        for x in torch.randn(3, 8, 4):
            half = x.chunk(2)[dist.get_rank()]
            for model, run, batch in ((self.model, self.wrapper, half), (self.twin, self.twin, x)):
                if model not in self.optimizers:
                    self.optimize(model, freezable.param_groups(model))
                self.optimizers[model].zero_grad(set_to_none)
                (run(batch).square().mean() + penalty(model)).backward()
                self.optimizers[model].step()
        ours = freezable.changed_state_dict(self.wrapper, {})
        torch.testing.assert_close(ours, dict(self.twin.state_dict()))
        prints = [None, None]
        dist.all_gather_object(prints, freezable.fingerprint(self.wrapper))
        assert prints[0] == prints[1]

    def refused(self, message):
        with pytest.raises(FreezableError, match=message):
            self.wrapper(torch.ones(1, 4))
        with torch.no_grad():
            self.wrapper(torch.ones(1, 4))


@scenario()  # it has to come first
def ddp_wrapped_before_this_package_was_ever_used():
    pair = Pair()
    pair.model.first.requires_grad_(False)
    pair.wrapper = DDP(pair.model)
    unfreeze(pair.model.first, partial=False)
    pair.refused("'first.weight', 'first.bias' were frozen when")


@scenario()
def ddp_unfreezing_late_needs_a_new_wrapper():
    pair = Pair()
    pair.both(freeze, "first")
    pair.wrapper = DDP(pair.model)
    pair.train()
    unfreeze(pair.wrapper, "first")
    unfreeze(pair.twin, "first")
    pair.refused("ranks would drift apart. Wrap the model again")
    copy.deepcopy(pair.wrapper)(torch.ones(1, 4))  # a copy is a new wrapper
    pair.wrapper = DDP(pair.model)
    pair.train()


@scenario()
def ddp_freezing_late_needs_a_new_wrapper():
    pair = Pair()
    pair.wrapper = DDP(pair.model)
    pair.train()
    pair.both(freeze, "second")
    pair.refused("'second.weight', 'second.bias' were frozen after.*find_unused_parameters=True")
    pair.wrapper = DDP(pair.model)
    pair.train()


@scenario()
def ddp_wrapped_first_with_find_unused_parameters():
    pair = Pair()
    pair.wrapper = DDP(pair.model, find_unused_parameters=True)
    for stage in ("head", "*", "second"):
        pair.both(train_only, stage)
        pair.train()


@scenario()
def ddp_with_a_gan_style_block():
    generator, critic = Pair(), Pair()
    for pair in (generator, critic):
        pair.wrapper = DDP(pair.model)
    for _ in range(2):
        critic.train()
        x = torch.randn(8, 4)
        with as_frozen([critic.wrapper, critic.twin], eval=False):
            half = x.chunk(2)[dist.get_rank()]
            critic.wrapper(generator.wrapper(half).repeat(1, 2)).mean().backward()
            critic.twin(generator.twin(x).repeat(1, 2)).mean().backward()
        torch.testing.assert_close(generator.model.first.bias.grad, generator.twin.first.bias.grad)
    critic.train()


@scenario("copies", "bucket views")
def ddp_with_flat_parameters(gradients):
    pair = Pair()
    flat = freezable.flatten_params(pair.model)
    views = gradients == "bucket views"
    pair.wrapper = DDP(pair.model, gradient_as_bucket_view=views, find_unused_parameters=True)
    pair.optimize(pair.model, [flat])
    pair.train()
    pair.train(set_to_none=False)
    pair.both(freeze, "first")
    pair.train()
    pair.both(unfreeze)

    def penalty(model):  # it differs by rank, and the twin has the average
        if model is pair.twin:
            return 0.5 * sum(p.square().sum() for p in model.parameters())
        return dist.get_rank() * flat.square().sum()

    pair.train(penalty)


def shard(model, **options):
    mesh = init_device_mesh("cpu", (2,))
    for module in (model.first, model.second, model):  # the head is left to the root
        fully_shard(module, mesh=mesh, **options)


@scenario(True, False)
def fsdp_staged_unfreezing(reshard_after_forward):
    pair = Pair()
    pair.both(freeze)
    state = freezable.freeze_state(pair.model)
    shard(pair.model, reshard_after_forward=reshard_after_forward)
    assert freezable.freeze_state(pair.model) == state
    for call in (
        lambda m: unfreeze(m, "second"),
        lambda m: unfreeze(m.head),
        lambda m: unfreeze(m, "first"),
        lambda m: train_only(m, "first"),
    ):
        pair.both(call)
        pair.train()
        x = torch.randn(2, 4)
        with as_frozen(pair.model):
            torch.testing.assert_close(pair.model(x), pair.twin(x))
            assert freezable.num_trainable(pair.model) == 0
        pair.both(lambda model: model.train())
        assert freezable.num_trainable(pair.model) == freezable.num_trainable(pair.twin)
        assert [m.training for m in pair.model.modules()] == [
            m.training for m in pair.twin.modules()
        ]


@scenario()
def fsdp_with_the_rest_of_the_workflow():
    pair = Pair()
    shard(pair.model)
    pair.both(freeze, "first")
    pair.both(freezable.load_weights, Net().state_dict())
    pair.optimize(pair.model, freezable.param_groups(pair.model))
    with freezable.verify(pair.model, pair.optimizers[pair.model]):
        pair.train()
    assert str(freezable.summary(pair.model)).endswith("1,000 frozen")
    with pytest.raises(FreezableError, match="sharded parameters"):
        freezable.flatten_params(pair.model)


@scenario()
def fsdp_mixed_precision_after_one_pass_before_the_freeze():
    torch.manual_seed(0)
    model, x = Net(), torch.randn(2, 4)
    shard(model, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    with torch.no_grad():
        model(x)
    freeze(model, "second")(x).sum().backward()
    unfreeze(model)(x).sum().backward()
    assert model.second.weight.grad.dtype == torch.float32


if __name__ == "__main__":
    scenario.main()
