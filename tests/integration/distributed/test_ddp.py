"""DDP follows the flags, in real processes. This file needs no library beside torch."""

import contextlib
import copy
import datetime
import functools
import gc
import io
import pickle
import random
import weakref
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.pair import Net, Pair, assert_ranks_agree, share
from support.processes import Scenarios
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.checkpoint import checkpoint

import freezable
from freezable import FreezableError, as_frozen, freeze, train_only, unfreeze
from freezable._training.distributed import reducer as _reducer

scenario = Scenarios(__file__)
small = functools.partial(Net, 8)
PARTS = ["first", "second", "head", "first.bias", "second.weight", "*.bias"]
OPTIONS = {
    "default": {},
    "bucket views": {"gradient_as_bucket_view": True, "bucket_cap_mb": 1e-4},
    "static graph": {"static_graph": True},
    "static graph, bucket views": {"static_graph": True, "gradient_as_bucket_view": True},
    "find unused": {"find_unused_parameters": True},
    "find unused, bucket views": {"find_unused_parameters": True, "gradient_as_bucket_view": True},
}


def wrapped(build=small, frozen=(), **options):
    pair = Pair(build)
    pair.both(freeze, frozen)
    pair.wrapper = DDP(pair.model, **options)
    return pair


def count_reduced(wrapper):
    """A list that gets the size of each bucket that the wrapper reduces."""

    def hook(sizes, bucket):
        sizes.append(bucket.buffer().numel())
        return default_hooks.allreduce_hook(None, bucket)

    sizes = []
    wrapper.register_comm_hook(sizes, hook)
    return sizes


def switch_by_hand(model, part, flag):
    for param in freezable.select(model, part).values():
        param.requires_grad = flag


def follow_a_random_schedule(pair, seed, steps=25):
    rng = random.Random(seed)
    for _ in range(steps):
        passes = rng.choice([1, 1, 2, 3])
        for i in range(1, passes + 1):
            part, move = rng.choice(PARTS), rng.randrange(9)
            if move == 0:
                pair.both(functools.partial(unfreeze, partial=False), part)  # or they would stack
                pair.both(freeze, part)
            elif move == 1:
                pair.both(functools.partial(unfreeze, partial=False), part)
            elif move == 2:
                pair.both(functools.partial(unfreeze, partial=False))
                pair.both(train_only, part)
            elif move == 3:
                pair.both(switch_by_hand, part, rng.random() < 0.5)
            elif move == 4:
                with torch.no_grad():
                    pair.wrapper(torch.ones(1, 4))
            with as_frozen([pair.model, pair.twin], {5: part, 6: "*"}.get(move, [])):
                pair.backward(sync=i == passes)
        pair.step()
        pair.check()


@scenario()  # it has to come first
def wrapped_before_this_package_was_ever_used():
    pairs = Pair(small), Pair(small), Pair(Sparse)
    for pair in pairs:
        pair.both(lambda model: model.first.requires_grad_(False))
    pairs[0].wrapper, pairs[2].wrapper = DDP(pairs[0].model), DDP(pairs[2].model)
    pairs[1].wrapper = DDP(pairs[1].model, find_unused_parameters=True)
    pairs[1].backward(sync=False)
    if dist.get_rank() == 0:  # its first use, on another model, and then one on a wrapped model
        freeze(nn.PReLU())
        assert not any(pair.wrapper._forward_pre_hooks for pair in pairs)
        with as_frozen(pairs[2].model):
            pass
    pairs[2].train()
    for pair in pairs:
        pair.both(lambda model: unfreeze(model.first, partial=False))
        pair.both(freeze, "head")
        pair.train()


@scenario()
def a_wrapper_of_an_untouched_model_is_left_alone():
    freeze(nn.PReLU())
    pair = Pair(Sparse)
    pair.both(lambda model: model.head.requires_grad_(False))
    pair.wrapper = DDP(pair.model)
    freeze(nn.PReLU())
    pair.train()
    assert not pair.wrapper._forward_pre_hooks
    assert b"freezable" not in pickle.dumps(pair.wrapper)
    pair.both(functools.partial(unfreeze, partial=False))
    pair.train()


@scenario(*OPTIONS)
def random_schedules(option):
    for seed in range(3):
        follow_a_random_schedule(wrapped(frozen=PARTS[:seed:2], **OPTIONS[option]), seed)


@scenario(*OPTIONS)
def random_schedules_with_flat_parameters(option):
    for seed in (4, 5):
        pair = Pair(small if seed == 4 else Net)  # large gradients are copied early
        pair.optimize(pair.model, [freezable.flatten_params(pair.model)])
        pair.both(freeze, "first")
        pair.wrapper = DDP(pair.model, **OPTIONS[option])
        follow_a_random_schedule(pair, seed, steps=15)


@scenario("default", "static graph", "find unused")
def random_schedules_with_a_communication_hook(option):
    pair = wrapped(frozen="first", **OPTIONS[option])
    sizes = count_reduced(pair.wrapper)
    follow_a_random_schedule(pair, 6)
    sizes.clear()
    pair.both(functools.partial(unfreeze, partial=False))
    pair.backward()
    assert sum(sizes) == freezable.num_trainable(pair.model)


@scenario("outside", "inside")
def compiled(where):
    pair = Pair(small)
    pair.both(freeze, "first")
    compile = functools.partial(torch.compile, backend="aot_eager")
    pair.wrapper = compile(DDP(pair.model)) if where == "outside" else DDP(compile(pair.model))
    for stage in ("head", "*", "head", "first"):
        pair.backward(sync=False)
        pair.both(train_only, stage)
        pair.train()
    pair.both(switch_by_hand, "second", True)
    pair.train()


@scenario("default", "static graph")
def only_what_trains_is_reduced(option):
    pair = wrapped(**OPTIONS[option])
    sizes = count_reduced(pair.wrapper)
    for stage in ("head", "*", "first"):
        pair.both(train_only, stage)
        sizes.clear()
        pair.train()
        assert sum(sizes) == 3 * freezable.num_trainable(pair.model)


@scenario("default", "find unused")
def a_step_with_no_change_communicates_nothing_extra(option):
    pair = wrapped(frozen="first", **OPTIONS[option])
    for change in (lambda model: None, unfreeze):
        pair.both(change)
        pair.train()
        reducer, store = pair.wrapper.reducer, _reducer.store_of(dist.group.WORLD)
        dist.barrier()
        arrivals = store.add("freezable/arrivals", 0)
        with mock.patch.object(dist, "all_reduce", side_effect=AssertionError):
            pair.backward(sync=False)
            pair.backward()
            with as_frozen([pair.model, pair.twin]):
                pair.backward()
            pair.backward()
        assert store.add("freezable/arrivals", 0) == arrivals > 0
        assert pair.wrapper.reducer is reducer
        dist.barrier()


@scenario()
def a_builtin_communication_hook_stays():
    pair = wrapped(frozen="first")
    pair.wrapper._register_builtin_comm_hook(dist.BuiltinCommHookType.FP16_COMPRESS)
    for stage in ("*", "first"):
        pair.both(train_only, stage)
        pair.backward()
        gradient = pair.model.first.weight.grad
        assert torch.equal(gradient, gradient.half().float())
        torch.testing.assert_close(gradient, pair.twin.first.weight.grad, rtol=0, atol=1e-3)


@scenario("default", "static graph")
def power_sgd(option):
    pair = wrapped(Net, "first", **OPTIONS[option])
    state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2)
    pair.wrapper.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    for stage in ("second", "*", "first"):
        pair.both(train_only, stage)
        for _ in range(4):
            pair.backward()
            pair.step()
        compressed = sum(map(torch.numel, state.error_dict.values()))
        assert compressed == freezable.num_trainable(pair.model)
        assert_ranks_agree(pair.model.parameters())


class Sparse(Net):
    def __init__(self):
        super().__init__(8)
        self.table = nn.Embedding(2, 2, sparse=True)
        self.first.count = nn.Parameter(torch.zeros(1, dtype=torch.int64), requires_grad=False)

    def forward(self, x):
        return super().forward(x) + self.table((x[:, 0] > 0).long()).tanh()


@scenario()
def sparse_gradients():
    pair = wrapped(Sparse, "table")
    pair.both(unfreeze)
    pair.backward(sync=False)
    pair.both(switch_by_hand, "table", False)
    pair.train()
    pair.both(switch_by_hand, "table", True)
    pair.train()


@scenario()
def a_sparse_table_that_is_frozen_where_unused_parameters_are_found():
    pair = wrapped(Sparse, find_unused_parameters=True)
    pair.train()
    with as_frozen([pair.model, pair.twin], "table"):
        pair.train()
    for stage in ("*", "head", "table"):
        pair.backward(sync=False)
        pair.both(train_only, stage)
        pair.train()


class Branches(Net):
    def __init__(self):
        super().__init__(8)
        self.extra = nn.Linear(2, 2)

    def forward(self, x):
        y, rows = super().forward(x), x[:, :1] > 5
        return torch.where(rows, self.extra(y), y) if rows.any() else y


@scenario()
def a_branch_that_one_rank_took_before_the_change():
    pair = wrapped(Branches, find_unused_parameters=True)
    x = torch.randn(12, 4)
    x[0, 0] = 6
    pair.backward(sync=False, x=x)
    pair.both(freeze, "first")
    pair.train()


@scenario()
def tied_and_ignored_parameters():
    def build():
        model = Net(4)
        model.second.weight = model.first.weight
        DDP._set_params_and_buffers_to_ignore_for_model(model, ["head.bias"])
        return model

    pair = wrapped(build, ["first", "second", "head.bias"])
    pair.both(unfreeze, ["first", "second"])
    pair.train()
    if dist.get_rank() == 0:
        unfreeze(pair.model)  # it is each rank's own
    pair.backward()
    assert_ranks_agree([pair.model.first.weight.grad])


@scenario()
def a_group_of_some_ranks():
    groups = [dist.new_group([rank]) for rank in range(dist.get_world_size())]
    model = freeze(small(), "first")
    wrapper = DDP(model, process_group=groups[dist.get_rank()])
    for stage in PARTS[: dist.get_rank() + 1]:
        train_only(model, stage)
        wrapper(torch.ones(4)).sum().backward()
    assert model.first.bias.grad is None or dist.get_rank() == 0


@scenario()
def wrapping_again_copying_and_letting_go():
    pair = wrapped(frozen="first")
    pair.train()
    pair.both(unfreeze)
    old, pair.wrapper = pair.wrapper, DDP(pair.model)
    pair.train()

    file = io.BytesIO()
    with as_frozen(pair.model, "head"):
        torch.save(pair.wrapper, file)
        copies = [copy.deepcopy(pair.wrapper)]
    copies.append(torch.load(io.BytesIO(file.getvalue()), weights_only=False))
    assert b"_follower" not in file.getvalue()
    for wrapper in copies:
        for stage in ("*", "first", "head"):
            train_only(wrapper, stage)(torch.full((4,), float(dist.get_rank()))).sum().backward()
            assert_ranks_agree(p.grad for p in wrapper.parameters() if p.requires_grad)

    gone = weakref.ref(old)
    del old
    gc.collect()
    assert gone() is None
    assert not pair.model.first.bias._post_accumulate_grad_hooks


@scenario()
def a_wrapper_that_version_0_1_pickled():
    pair = wrapped(frozen="first")
    hook = torch.load(Path(__file__).parents[2] / "fixtures/ddp-hook-1.pt", weights_only=False)[1]
    pair.wrapper._forward_hooks.clear()
    pair.wrapper._forward_pre_hooks.clear()
    pair.wrapper.register_forward_pre_hook(hook)
    pair.wrapper = copy.deepcopy(pair.wrapper)
    pair.model = pair.wrapper.module
    follow_a_random_schedule(pair, 0)


@scenario()
def the_model_alone_may_train_what_its_wrapper_leaves_out():
    pair = wrapped(frozen="first")
    pair.train()
    pair.wrapper(torch.ones(4))
    if dist.get_rank() == 0:
        unfreeze(pair.model).first(torch.ones(4)).sum().backward()
        freeze(pair.model, "first")
    pair.train()


@scenario(*OPTIONS)
def a_block_over_the_whole_critic(option):
    generator, critic = wrapped(**OPTIONS[option]), wrapped(**OPTIONS[option])
    for _ in range(2):
        x = torch.randn(12, 4)
        with as_frozen([critic.wrapper, critic.twin], eval=False):
            critic.wrapper(generator.wrapper(share(x)).repeat(1, 2)).mean().backward()
            critic.twin(generator.twin(x).repeat(1, 2)).mean().backward()
        generator.step()
        generator.check()
        critic.backward(sync=False)
        critic.train()


@scenario("default", "bucket views")
def a_loss_that_uses_the_flat_vector(option):
    pair = Pair()
    flat = freezable.flatten_params(pair.model)
    pair.both(freeze, "first")
    pair.wrapper = DDP(pair.model, **OPTIONS[option])
    pair.optimize(pair.model, [flat])

    def penalty(model):  # it differs by rank, and the twin has the average
        if model is pair.twin:
            return 0.5 * sum(p.square().sum() for p in model.parameters())
        return dist.get_rank() * flat.square().sum()

    for stage in ("head", "*", "first"):
        pair.backward(sync=False, penalty=penalty)
        pair.both(train_only, stage)
        pair.train(penalty)
    pair.train(penalty, set_to_none=False)


@scenario("default", "find unused")
def ranks_that_change_differently(option):
    pair = wrapped(**OPTIONS[option])
    pair.train()
    freeze(pair.model, "head", ["first.bias", "second.bias"][dist.get_rank()])
    for _ in range(2):
        with pytest.raises(FreezableError, match="^'first.bias', 'second.bias' are trainable"):
            pair.backward()
    unfreeze(pair.model, "first", "second", partial=False)
    freeze(pair.twin, "head")
    pair.train()


@scenario("before wrapping", "after wrapping", "masks")
def ranks_that_freeze_different_entries(when):
    pair, rank = Pair(small), dist.get_rank()
    mine = f"second.weight[{rank}]"
    if when != "before wrapping":
        pair = wrapped(frozen="second.weight[7]")
        pair.train()
    if when == "masks":
        mine = freezable.entries("second.weight", (0, rank))
    freeze(pair.model, mine)
    if when == "before wrapping":
        pair.wrapper = DDP(pair.model)
    with pytest.raises(FreezableError, match="^'second.weight' are trainable.*in some entries"):
        pair.backward()
    unfreeze(pair.model, mine)
    pair.train()


@scenario(*OPTIONS)
def entries_that_change_on_all_ranks(option):
    pair = wrapped(frozen="second.weight[7]", **OPTIONS[option])
    for stage in ("second.weight[:2]", "second.weight[1:4], head", "*", "first.bias[0]"):
        pair.backward(sync=False)
        pair.both(train_only, stage)
        pair.train()
    with mock.patch.object(dist, "all_reduce", side_effect=AssertionError):
        pair.both(train_only, "first.bias[:1]")
        pair.backward()


@scenario("first.weight", "first.weight[0]", "second.bias", "*")
def a_freeze_of_what_a_delayed_all_reduce_needs(part):
    model, x = small(), torch.ones(4)
    wrapper = DDP(
        model,
        delay_all_reduce_named_params=list(model.first.named_parameters("first")),
        param_to_hook_all_reduce=model.second.bias,
    )
    freeze(wrapper, "head")(x).sum().backward()
    with as_frozen(model):
        wrapper(x)
    dist.barrier()
    freeze(model, part)
    with pytest.raises(FreezableError, match="are frozen.*because it delays their all-reduce"):
        wrapper(x)


@scenario(False, True)
def a_change_inside_join(throws):
    group = dist.new_group(timeout=datetime.timedelta(seconds=4))
    pair = wrapped(process_group=group)
    with pair.wrapper.join(throw_on_early_termination=throws):  # no rank has run out yet
        pair.both(freeze, "first")
        pair.train()
    if throws:
        outcome = pytest.raises(RuntimeError, match="exhausted (all )?inputs")
    elif dist.get_rank() == 0:
        outcome = pytest.raises(FreezableError, match=r"'head.bias' inside join\(\), after")
    else:
        outcome = contextlib.suppress(RuntimeError)  # it waits for a rank that has given up
    with outcome, pair.wrapper.join(throw_on_early_termination=throws):
        if dist.get_rank() == 0:
            freeze(pair.wrapper, "head.bias")(torch.ones(4))
    dist.barrier()


@scenario()
def a_rank_that_changes_alone():
    pair, store = wrapped(), _reducer.store_of(dist.group.WORLD)
    if dist.get_rank() == 0:
        timeout = store.timeout
        store.set_timeout(datetime.timedelta(seconds=0.3))
        with pytest.raises(FreezableError, match="Rank 0 froze or unfroze 'head.bias' and waited"):
            freeze(pair.wrapper, "head.bias")(torch.ones(4))
        store.set_timeout(timeout)
    else:
        freeze(pair.model, "head.bias")
    dist.barrier()
    freeze(pair.twin, "head.bias")
    pair.train()


class Meddling(Net):
    def __init__(self):
        super().__init__(8)
        self.run = Net.forward

    def forward(self, x):
        return self.run(self, x)


def with_its_own_backward(model, x):
    Net.forward(unfreeze(model), x).sum().backward()
    return Net.forward(freeze(model, "first"), x)


INSIDE = {
    "plain": lambda model, x: Net.forward(unfreeze(model), x),
    "reentrant": lambda model, x: checkpoint(Net.forward, unfreeze(model), x, use_reentrant=True),
    "with its own backward": with_its_own_backward,
}


@scenario(*INSIDE)
def an_unfreeze_inside_forward(how):
    pair = wrapped(Meddling, "first")
    pair.model.run = INSIDE[how]
    with pytest.raises(FreezableError, match="^'first.weight', 'first.bias' got gradients, but"):
        pair.backward()
    pair.model.run = Net.forward
    pair.model.zero_grad()
    pair.both(functools.partial(unfreeze, partial=False))
    pair.train()


@scenario()
def an_unfreeze_inside_a_forward_that_does_not_synchronise():
    pair = wrapped(Meddling, "first")
    pair.model.run = pair.twin.run = INSIDE["plain"]
    pair.backward(sync=False)
    pair.model.run = pair.twin.run = Net.forward
    pair.both(switch_by_hand, "first", False)
    pair.train()


@scenario()
def find_unused_allows_changes_inside_forward_to_what_it_once_trained():
    pair = wrapped(Meddling, find_unused_parameters=True)
    pair.both(freeze, "first")
    for stage in ("first", "head", "*"):
        pair.model.run = pair.twin.run = lambda m, x, s=stage: Net.forward(train_only(m, s), x)
        pair.train()


@scenario()
def a_gradient_from_outside_the_pass():
    pair = wrapped()
    with as_frozen(pair.model, "first"):
        loss = pair.wrapper(torch.ones(4)).sum()
    with pytest.raises(FreezableError, match="^'first.bias' got gradients"):
        (loss + pair.model.first.bias.sum()).backward()


@scenario("default", "static graph")
def a_freeze_inside_forward(option):
    pair = wrapped(Meddling, **OPTIONS[option])
    pair.train()
    pair.model.run = lambda model, x: Net.forward(freeze(model, "head.bias"), x)
    with pytest.raises(FreezableError, match="^'head.bias' were frozen during the forward pass"):
        pair.backward()
    pair.model.run = Net.forward
    freeze(pair.twin, "head.bias")
    pair.train()


@scenario()
def a_change_does_not_hide_an_unfinished_pass():
    pair = wrapped(Branches)
    pair.backward()
    pair.both(freeze, "extra")
    with pytest.raises(FreezableError, match="did not finish.*find_unused_parameters=True"):
        pair.backward()


@scenario()
def a_pass_with_no_backward_pass_before_a_change():
    for options in OPTIONS.values():
        pair = wrapped(**options)
        for stage in ("head", "*", "first"):
            pair.train()
            pair.wrapper(torch.ones(1, 4))
            pair.both(train_only, stage)
            pair.backward(sync=False)
        pair.train()


@scenario("default", "find unused")
def accumulation_that_ends_in_a_block_over_everything(option):
    pair = wrapped(**OPTIONS[option])
    pair.backward(sync=False)
    with as_frozen([pair.model, pair.twin]):
        pair.backward()
    pair.step()
    pair.both(freeze, "first")
    pair.train()


@scenario()
def held_statistics_stay_and_released_ones_move():
    pair = wrapped(lambda: nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), "1")
    pair.wrapper.train()
    pair.train()
    unfreeze(pair.wrapper)
    pair.backward()
    assert pair.model[1].running_mean.any()
    assert_ranks_agree(p.grad for p in pair.model.parameters())


@scenario()
def a_torch_whose_private_names_have_moved():
    with mock.patch.object(_reducer, "_NEEDED_IN_WRAPPER", ["_renamed"]):
        pair = wrapped(frozen="first")
        for change, path in ((unfreeze, "first"), (freeze, "head")):
            pair.train()
            with as_frozen([pair.model, pair.twin]):
                pair.backward()
            pair.both(change, path)
            with pytest.raises(FreezableError, match=f"^'{path}.weight'.*insides of torch.*again"):
                pair.backward()
            pair.wrapper = DDP(pair.model)
        pair = wrapped(find_unused_parameters=True)
        pair.both(freeze, "first")
        pair.train()


@scenario("Python reducer", "mixed_precision", "optimizers in the backward", "delays every")
def a_wrapper_that_cannot_follow(kind):
    model, options = freeze(small(), "first", "second"), {}
    if kind == "delays every":
        options["delay_all_reduce_named_params"] = list(model.head.named_parameters("head"))
        options["param_to_hook_all_reduce"] = model.head.bias
    with torch._dynamo.config.patch(optimize_ddp="python_reducer" if "Python" in kind else True):
        wrapper = DDP(model, **options)
    if kind == "mixed_precision":
        wrapper.mixed_precision = torch.nn.parallel.distributed._MixedPrecision()  # CUDA only
    elif kind == "optimizers in the backward":
        model.head.bias._in_backward_optimizers = []
    with pytest.raises(FreezableError, match=f"cannot follow, because it.* {kind}"):
        unfreeze(wrapper)(torch.ones(4))


@pytest.mark.slow
@pytest.mark.parametrize("name", scenario.names)
def test_on_two_ranks(name):
    scenario.check(name)


if __name__ == "__main__":
    scenario.main()
