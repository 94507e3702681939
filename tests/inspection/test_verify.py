import copy
import sys

import pytest
import torch
from support.models import Net, assert_equal, backward, container, weights
from support.scripts import run_script
from torch import nn
from torch.optim import SGD, AdamW
from torch.utils.checkpoint import checkpoint

import freezable
from freezable import (
    FreezableError,
    FreezableWarning,
    VerificationError,
    as_frozen,
    freeze,
    freeze_stats,
    verify,
)


def step(model, *optimizers):
    backward(model)
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize(
    "optimize",
    [
        lambda m: [AdamW(m.parameters())],
        lambda m: [AdamW(m.freeze(m.encoder).parameters())],
        lambda m: [AdamW(m.freeze(m.encoder, eval=False).parameters())],
        lambda m: [AdamW(m.train_only("*.bias").parameters())],
        lambda m: [AdamW([m.freeze("*.norm").flatten_params(trainable_only=False)])],
        lambda m: [SGD(m.encoder.parameters()), AdamW([m.head.fc.bias])],
    ],
)
def test_a_correct_step_is_quiet_and_unaltered(optimize):
    model = Net(tied=True)
    twin = copy.deepcopy(model)
    optimizers = optimize(model)
    torch.manual_seed(1)
    with verify(model, *optimizers):
        backward(model)
        step(model, *optimizers)
    torch.manual_seed(1)
    optimizers = optimize(twin)
    backward(twin)
    step(twin, *optimizers)
    assert_equal(weights(model), weights(twin))
    assert not any(p._post_accumulate_grad_hooks for p in model.parameters())


def test_gradients_that_bypass_autograd_count(model):
    flat = model.flatten_params()
    optimizer = SGD([flat], lr=0.1)
    with verify(model, optimizer):
        flat.grad = torch.ones_like(flat)
        optimizer.step()
        optimizer.zero_grad()
    assert flat.grad is None


def stale_gradient(model):
    backward(model)
    model.head.requires_grad_(False)


def unused_with_zeroed_gradient(model):
    model.spare = nn.PReLU()
    model.spare.weight.grad = torch.zeros(1)


FAULTS = {
    r"Frozen parameters moved: 'head.fc.weight', 'head.fc.bias'\. A stale": stale_gradient,
    r"Buffers of frozen modules moved: 'encoder.norm.running_mean'.* use freeze\(\)": (
        lambda m: m.encoder.requires_grad_(False)
    ),
    r"got no gradient: 'spare.weight'\. Check": unused_with_zeroed_gradient,
    r"have requires_grad switched on: 'head.fc.bias'\. Use unfreeze": (
        lambda m: m.freeze("head").head.fc.bias.requires_grad_(True)
    ),
    r"put in training mode: 'encoder.drop'\. Remove": (
        lambda m: setattr(m.freeze("encoder").encoder.drop, "training", True)
    ),
    r"freeze nothing: 'head.requires_grad'\. Delete": lambda m: setattr(
        m.head, "requires_grad", False
    ),
    r"freeze nothing: 'head.fc.bias.require_grad'": (
        lambda m: setattr(m.head.fc.bias, "require_grad", False)
    ),
}


@pytest.mark.parametrize(("message", "plant"), FAULTS.items())
def test_each_fault_is_found_and_can_be_ignored(model, message, plant):
    plant(model)
    optimizer = SGD(model.parameters(), lr=0.1)
    with pytest.raises(VerificationError, match=message) as caught, verify(model, optimizer):
        step(model, optimizer)
    assert str(caught.value).count("\n") == 1
    with verify(model, optimizer, ignore=list(model.children())):
        step(model, optimizer)


def test_all_findings_come_at_once(model):
    model.encoder.requires_grad_(False)
    optimizer = SGD([model.head.fc.weight], lr=0.1)
    message = r"(?s)Buffers of frozen.*none of the optimizers: 'head.fc.bias'. Build"
    with pytest.raises(VerificationError, match=message), verify(model, optimizer):
        step(model, optimizer)


def test_moves_that_eval_mode_does_not_stop():
    model = freeze(nn.Embedding(3, 8, max_norm=0.1))
    with pytest.raises(VerificationError, match="moved: 'weight'.*max_norm"), verify(model):
        model(torch.tensor([0]))


def test_statistics_without_parameters_go_by_their_parent():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4, affine=False)).requires_grad_(False)
    with pytest.raises(VerificationError, match="'1.running_mean'"), verify(model):
        model(torch.randn(3, 4))
    with verify(freeze(model, exclude="1")):
        model(torch.randn(3, 4))


def test_lazy_parameters_may_appear():
    model = freeze(nn.Sequential(nn.LazyBatchNorm1d(), nn.LazyLinear(2)), "0")
    with verify(model):
        backward(model)
    assert model[1].weight.grad is not None


def test_checkpointing_that_outlives_its_block():
    model = container(generator=nn.Linear(4, 4), critic=nn.Linear(4, 4))

    def run():
        with torch.no_grad():
            fake = model.generator(torch.randn(4, 4))
        with as_frozen(model.critic):
            loss = checkpoint(model.critic, fake.requires_grad_(), use_reentrant=True).sum()
        loss.backward()

    with (
        pytest.raises(VerificationError, match="ran 'critic' again"),
        verify(model, ignore="generator"),
    ):
        run()


def test_the_steps_own_exception_comes_through(model):
    with pytest.raises(KeyError), verify(model):
        raise KeyError
    assert not model.head.fc.bias._post_accumulate_grad_hooks


def test_wrong_arguments(model):
    with pytest.raises(TypeError, match="`optimizers` must be Optimizer, not list"):
        verify(model, [SGD(model.parameters())])
    with pytest.raises(FreezableError, match="Did you mean 'head'"), verify(model, ignore="Head"):
        pass


def test_a_dry_run_on_the_meta_device():
    model = Net().to("meta").freeze("encoder")
    with pytest.raises(VerificationError, match="head.fc.weight") as caught, verify(model):
        model.encoder(torch.ones(2, 4, device="meta"))
    assert "encoder" not in str(caught.value)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_no_copy_of_the_weights_is_kept():
    extra = run_script("""
        def resident():
            return int(open("/proc/self/status").read().split("RssAnon:")[1].split()[0]) / 1024
        model = torch.nn.ParameterList(torch.ones(10 << 20) for _ in range(3))  # 40 MiB each
        freezable.freeze(model)
        before = resident()
        with freezable.verify(model):
            print(resident() - before)
    """)
    assert float(extra) < 20


def test_a_parameter_that_is_assigned_under_a_freeze(model):
    model.freeze("encoder").encoder.norm.weight = nn.Parameter(torch.ones(4))
    assert model.train().encoder.norm.training
    with (
        pytest.raises(VerificationError, match="switched on: 'encoder.norm.weight'"),
        verify(model),
    ):
        backward(model)


def test_a_part_that_trains_in_eval_mode_gets_a_warning(model):
    message = r"'encoder.norm', 'encoder.drop' have dropout or statistics.*model.train\(\)"
    with pytest.warns(FreezableWarning, match=message), verify(model.eval()):
        backward(model)
    with verify(model, ignore="encoder"):
        backward(model)
    with verify(model):
        backward(model.train())
    with verify(freeze(freeze_stats(model.eval()), nn.Dropout)):
        backward(model)
    by_hand = Net().eval()
    by_hand.encoder.requires_grad_(False)
    with verify(by_hand):
        backward(by_hand)


def test_an_unused_embedding_with_a_zeroed_sparse_gradient():
    model = nn.ModuleDict({"table": nn.Embedding(4, 2, sparse=True), "head": nn.Linear(2, 1)})

    def use_both():
        model.head(model.table(torch.tensor([1]))).sum().backward()

    with verify(model):
        use_both()
    model.zero_grad(set_to_none=False)
    with pytest.raises(VerificationError, match="got no gradient: 'table.weight'"), verify(model):
        model.head(torch.ones(2)).sum().backward()


def test_a_gradient_that_a_block_drops():
    critic = nn.Linear(4, 1)
    optimizer = SGD(critic.parameters(), lr=0.1)
    message = "(were dropped|got no gradient): 'weight', 'bias'"  # the second on an old torch

    def run():
        loss = critic(torch.ones(4)).sum()
        with as_frozen(critic):
            loss.backward()

    with pytest.raises(VerificationError, match=message) as caught, verify(critic, optimizer):
        run()
    assert str(caught.value).count("\n") == 1
    with verify(critic, optimizer):
        loss = critic(torch.ones(4)).sum()
        with as_frozen(critic):
            critic(torch.ones(4, requires_grad=True)).sum().backward()
        loss.backward()


def test_a_gradient_that_a_flag_drops():
    critic = nn.Linear(4, 1)

    def run():
        loss = critic(torch.ones(4)).sum()
        critic.bias.requires_grad = False
        loss.backward()
        critic.bias.requires_grad = True

    with pytest.raises(VerificationError, match="got no gradient: 'bias'"), verify(critic):
        run()


class Scaled(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        for name in ("scale", "total", "peak"):
            self.register_buffer(name, torch.zeros(()))

    def forward(self, x):
        self.scale = x.abs().max()
        self.total = self.total + self.scale
        self.peak = self.new_peak(x)
        return super().forward(x / self.scale)

    def new_peak(self, x):
        return self.peak.maximum(x.abs().max())


def test_a_buffer_that_each_call_derives_anew_is_no_statistic():
    model = freeze(Scaled())
    with pytest.raises(VerificationError, match=r"moved: 'total', 'peak'\."), verify(model):
        model(torch.randn(4))


class Centred(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.register_buffer("mean", torch.zeros(4), persistent=False)

    def forward(self, x):
        if self.training:
            self.mean = self.mean.lerp(x.mean(0), 0.1)
        return super().forward(x - self.mean)


def test_an_unsaved_statistic_is_found_even_if_the_step_ends_in_eval_mode():
    model = Centred().requires_grad_(False).eval()

    def run():
        model.train()(torch.randn(3, 4))
        model.eval()

    with pytest.raises(VerificationError, match="moved: 'mean'. requires_grad"), verify(model):
        run()


def test_a_frozen_parameter_that_forward_casts_has_not_moved():
    model = freezable.freeze(Net(), "encoder")
    with freezable.verify(model):
        backward(model)
        model.encoder.fc.bias.data = model.encoder.fc.bias.data.bfloat16()


def test_a_trainer_may_leave_the_model_in_the_eval_mode_that_it_came_in():
    model = Net().eval()
    with freezable.verify(model):
        backward(model.train())
        model.eval()
    with pytest.warns(FreezableWarning, match="are in eval mode"), freezable.verify(model):
        backward(model)
