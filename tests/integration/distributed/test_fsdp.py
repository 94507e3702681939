"""FSDP2 and FSDP1 on four ranks. The oldest torch cannot run FSDP2 on a CPU."""

import contextlib
import functools
import random

import pytest
import torch
from support.pair import Net, Pair, share, whole
from support.processes import Scenarios
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard

import freezable
from freezable import FreezableError, FreezableWarning, as_frozen, freeze, train_only, unfreeze

scenario = Scenarios(__file__, ranks=4)
small = functools.partial(Net, 8)
POLICIES = {
    "none": MixedPrecisionPolicy(),
    "compute": MixedPrecisionPolicy(torch.bfloat16),
    "reduce": MixedPrecisionPolicy(reduce_dtype=torch.bfloat16),
    "both": MixedPrecisionPolicy(torch.bfloat16, torch.float32),
}


@functools.cache
def mesh(*shape):
    return init_device_mesh("cpu", shape, mesh_dim_names=("replicate", "shard")[-len(shape) :])


def shard(model, shape=(4,), **options):
    for module in (model.first, model.second, model):  # the head is left to the root
        fully_shard(module, mesh=mesh(*shape), **options)
    return model


class ShardedPair(Pair):
    @contextlib.contextmanager
    def no_sync(self):
        self.model.set_requires_gradient_sync(False)
        yield
        self.model.set_requires_gradient_sync(True)


@scenario(True, False, 2)
def staged_unfreezing(reshard_after_forward):
    pair = Pair(small)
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
def with_the_rest_of_the_workflow():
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
    with pytest.raises(FreezableError, match="Cannot measure a model that is sharded"):
        freezable.measure(pair.model)


@scenario()
def a_freeze_after_validation_on_a_smaller_mesh():
    pair = Pair(small)
    shard(pair.model, reshard_after_forward=2)
    for call in (freeze, unfreeze):
        pair.train()
        with torch.no_grad():
            pair.model(torch.ones(1, 4))
        pair.both(call, "second")
    pair.train()


@scenario(*POLICIES)
def a_late_unfreeze_under_mixed_precision(policy):
    """The gradients are those of a model in which everything trained from the start."""
    pair, x = Pair(small), share(torch.randn(12, 4))
    freeze(pair.model, "second", "head")
    pair.both(functools.partial(shard, mp_policy=POLICIES[policy]))
    pair.model(x).sum().backward()
    unfreeze(pair.model).zero_grad()
    pair.both(lambda model: model(x).square().sum().backward())
    for ours, expected in zip(pair.model.parameters(), pair.twin.parameters()):
        torch.testing.assert_close(whole(ours.grad), whole(expected.grad), rtol=0, atol=0)


@scenario("none", "both")
def random_schedules_while_gradient_sync_is_off(policy):
    pair, rng = ShardedPair(small), random.Random(0)
    shard(pair.model, mp_policy=POLICIES[policy])
    for _ in range(6):
        for sync in (False, False, True):
            part = rng.choice(["first", "second.bias", "head.weight", "*.bias"])
            pair.both(functools.partial(unfreeze, partial=False))
            pair.both(freeze, rng.choice([part, []]))
            with as_frozen([pair.model, pair.twin], rng.choice(["*.weight", "second", []])):
                pair.backward(sync)
        pair.model.reshard()
        for ours, expected in zip(pair.model.parameters(), pair.twin.parameters()):
            assert (ours.grad is None) == (expected.grad is None)
        pair.step()
    pair.check(**({} if policy == "none" else {"rtol": 0, "atol": 0.02}))


@scenario()
def a_freeze_while_replicas_do_not_synchronise():
    pair = Pair(small)
    shard(pair.model, shape=(2, 2)).set_requires_all_reduce(False)
    pair.backward()
    pair.both(freeze, "second")
    pair.model.set_requires_all_reduce(True)
    pair.train()
    pair.both(unfreeze)
    pair.train()


@scenario("inside", "outside")
def a_backward_pass_after_a_block_with_checkpointing(sharded):
    pair, x = Pair(small), torch.randn(12, 4)
    pair.model.second = checkpoint_wrapper(pair.model.second)
    inner = pair.model.second._checkpoint_wrapped_module
    for module in (inner if sharded == "inside" else pair.model.second, pair.model):
        fully_shard(module, mesh=mesh(4))
    with as_frozen([pair.model, pair.twin], "second.weight"):
        losses = pair.model(share(x)).square().mean(), pair.twin(x).square().mean()
    torch.autograd.backward(losses)
    pair.step()
    pair.train()


def fsdp1(model, use_orig_params=True):
    options = {"device_id": torch.device("cpu"), "use_orig_params": use_orig_params}
    model.second = FullyShardedDataParallel(model.second, **options)
    return FullyShardedDataParallel(model, **options)


@scenario(True, False)
def fsdp1_with_a_freeze_before_wrapping(use_orig_params):
    pair = Pair(small)
    pair.both(freeze, "second")
    pair.wrapper = fsdp1(pair.model, use_orig_params)
    pair.optimize(pair.model, pair.wrapper.parameters())
    for _ in range(3):
        pair.backward()
        pair.step()
        with torch.no_grad(), as_frozen(pair.wrapper):
            pair.wrapper(torch.ones(1, 4))
    assert (freezable.num_trainable(pair.wrapper), freezable.num_frozen(pair.wrapper)) == (58, 72)

    weights = pair.twin.state_dict()
    for call in (freezable.fingerprint, lambda model: freezable.load_weights(model, weights)):
        with pytest.raises(FreezableError, match="are partitioned over the ranks.*summon_full"):
            call(pair.wrapper)
    with FullyShardedDataParallel.summon_full_params(pair.wrapper):
        ours = freezable.changed_state_dict(pair.wrapper, {})
        torch.testing.assert_close(ours, dict(weights))


@scenario(True, False)
def fsdp1_warns_once_of_a_later_change(use_orig_params):
    model = small()
    wrapper = fsdp1(train_only(model, "second"), use_orig_params)
    train_only(model, "second")
    with pytest.warns(FreezableWarning, match="^'second.*after FullyShardedDataParallel wrapped"):
        freeze(wrapper, "second")
    unfreeze(wrapper, "second")


@pytest.mark.slow
@pytest.mark.parametrize("name", scenario.names)
def test_on_four_ranks(name):
    scenario.check(name)


if __name__ == "__main__":
    scenario.main()
