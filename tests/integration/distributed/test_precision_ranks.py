"""Upcasts under DDP, which follows them, and under FSDP, which keeps its own dtypes."""

import contextlib
import copy
import sys

import pytest
import torch
import torch.distributed as dist
from support.manual import sharded_checkpoint_recipe
from support.models import assert_equal, weights
from support.pair import Net, assert_ranks_agree, share
from support.processes import Scenarios
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP

import freezable
from freezable import FreezableError, FreezableWarning, freeze, train_only, unfreeze
from freezable import upcast_trainable as upcast

scenario = Scenarios(__file__)
OPTIONS = (None, "gradient_as_bucket_view", "find_unused_parameters", "static_graph")


def half_net():
    torch.manual_seed(0)
    return Net(8).bfloat16()


def backward(model, x):
    with torch.autocast("cpu", torch.bfloat16):
        loss = model(share(x)).float().square().mean()
    loss.backward()


def check_steps(wrapper):
    """Two steps, against a copy whose gradients are averaged by hand."""
    twin = copy.deepcopy(wrapper.module)
    for x in torch.randn(2, 4, 4):
        for model in (wrapper, twin):
            model.zero_grad()
            backward(model, x)
            for param in twin.parameters() if model is twin else ():
                if param.grad is not None:
                    dist.all_reduce(param.grad.div_(2))
            torch.optim.SGD(model.parameters(), lr=0.01).step()
    assert_equal(weights(wrapper.module), weights(twin))


@scenario(*OPTIONS)
def ddp_follows_a_late_upcast_a_release_and_the_rounding(option):
    model = half_net()
    model.first.requires_grad_(False)
    wrapper = DDP(model, **{option: True} if option else {})
    check_steps(wrapper)
    with upcast(wrapper):
        check_steps(wrapper)
        unfreeze(model, "first", partial=False)
        check_steps(wrapper)
        assert model.first.weight.dtype == torch.float32
    check_steps(wrapper)


@scenario()
def ddp_follows_a_dtype_that_changes_back_between_two_passes():
    upcast(model := half_net())
    backward(wrapper := DDP(model), torch.randn(4, 4))
    unfreeze(freeze(model, "head"))
    check_steps(wrapper)


@scenario(False, True)
def ddp_follows_an_upcast_in_the_middle_of_an_accumulation(views):
    wrapper = DDP(model := half_net(), gradient_as_bucket_view=views)
    for i, syncs in enumerate([True, False, False, True]):
        if i == 2:
            upcast(model)
        with contextlib.nullcontext() if syncs else wrapper.no_sync():
            backward(wrapper, torch.randn(4, 4))
    assert_ranks_agree(param.grad for param in model.parameters())


@scenario()
def a_wrapper_that_cannot_follow_raises_and_a_new_one_works():
    wrapper = DDP(model := half_net())
    model.head.bias._in_backward_optimizers = []
    upcast(model)
    with pytest.raises(FreezableError, match="changed their dtype .* Wrap the model again"):
        backward(wrapper, torch.randn(4, 4))
    del model.head.bias._in_backward_optimizers
    check_steps(DDP(model))


@scenario()
def fsdp1_is_refused():
    model = FullyShardedDataParallel(
        half_net(), device_id=torch.device("cpu"), use_orig_params=True
    )
    with pytest.raises(FreezableError, match="FullyShardedDataParallel keeps .*=MixedPrecision"):
        upcast(model)


@scenario()
def fsdp2_trains_what_was_upcast_before_and_refuses_more():
    mesh, policy = init_device_mesh("cpu", (2,)), MixedPrecisionPolicy(torch.bfloat16)
    handle = upcast(model := train_only(half_net(), "head"))
    for module in (model.first, model.second, model.head, model):
        fully_shard(module, mesh=mesh, mp_policy=policy)
    backward(model, torch.randn(4, 4))
    assert model.head.weight.grad.dtype == torch.float32
    with pytest.raises(FreezableError, match="'first.weight'.*fully_shard.*MixedPrecisionPolicy"):
        unfreeze(model)
    assert freezable.num_trainable(model) == 18
    with pytest.warns(FreezableWarning, match="stay float32, since fully_shard"):
        handle.remove()


@scenario()
def fsdp2_refuses_values_that_it_would_round():
    def build(stage):
        upcast(model := train_only(half_net(), stage))
        for module in (model.first, model.second, model.head):
            fully_shard(module, mesh=init_device_mesh("cpu", (2,)))
        return model

    state = build("head, second").state_dict()
    build("head").load_state_dict(state)
    state["second.weight"] = state["second.weight"] + 1e-5
    with pytest.raises(FreezableError, match="Cannot upcast 'second.weight' to .*fully_shard"):
        build("head").load_state_dict(state)


@scenario()
def the_manuals_sharded_checkpoint_keeps_a_layer_that_is_frozen_again():
    def build():
        upcast(model := train_only(half_net(), "head"))
        return DDP(model), torch.optim.AdamW(freezable.param_groups(model), lr=1e-5)

    recipe, folder = sharded_checkpoint_recipe(), f"{sys.argv[1]}/sharded"
    (model, optimizer), resumed = build(), build()
    for stage in ("second", "head"):
        backward(train_only(model, stage), torch.randn(4, 4))
        optimizer.step()
    recipe["save"](model, optimizer, folder)
    recipe["resume"](*resumed, folder)
    assert model.module.second.weight.dtype == torch.float32
    assert_equal(weights(resumed[0]), weights(model))


@scenario()
def verify_sees_updates_vanish_in_shards():
    model = fully_shard(half_net(), mesh=init_device_mesh("cpu", (2,)))
    with pytest.warns(FreezableWarning, match="rounded away"), freezable.verify(model):  # noqa: PT031
        backward(model, torch.randn(4, 4).bfloat16())
        torch.optim.SGD(model.parameters(), lr=1e-7).step()


@pytest.mark.slow
@pytest.mark.parametrize("name", scenario.names)
def test_on_two_ranks(name):
    scenario.check(name)


if __name__ == "__main__":
    scenario.main()
