"""Each limit in docs/troubleshooting.md: that it is real, and that its way round works."""

import contextlib
import copy

import pytest
import torch
from support.models import Net, assert_equal, backward, in_eval, trainable
from torch import nn
from torch.utils.checkpoint import CheckpointError, checkpoint

from freezable import as_frozen, changed_state_dict, fingerprint, freeze, unfreeze


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("way", ["backward after", "backward inside", "block inside"])
def test_a_direct_call_of_checkpoint_and_a_block(reentrant, way):
    critic, x = Net(), torch.randn(6, 4, requires_grad=True)
    (expected,) = torch.autograd.grad(copy.deepcopy(critic).eval()(x).square().sum(), x)

    def loss(function):
        return checkpoint(function, x, use_reentrant=reentrant).square().sum()

    if way == "block inside":
        loss(critic.as_frozen()(critic)).backward()
    else:
        with critic.as_frozen():
            value = loss(critic)
            if way == "backward inside":
                value.backward()
    if way != "backward after":
        assert_equal(x.grad, expected)
        assert all(p.grad is None for p in critic.parameters())
    elif reentrant:
        value.backward()
        assert not torch.allclose(x.grad, expected)
        assert critic.head.fc.weight.grad is not None
    else:
        with pytest.raises(CheckpointError):
            value.backward()


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
def test_reentrant_checkpointing_after_frozen_layers(model):
    hidden = model.freeze("encoder").encoder(torch.randn(6, 4))
    assert not checkpoint(model.head, hidden, use_reentrant=True).requires_grad
    checkpoint(model.head, hidden, use_reentrant=False).sum().backward()
    assert model.head.fc.weight.grad is not None


def test_a_freeze_between_forward_and_backward(model):
    loss = model(torch.randn(6, 4)).sum()
    with model.as_frozen():
        loss.backward(retain_graph=True)
    assert model.head.fc.bias.grad is None
    loss.backward()
    assert model.head.fc.bias.grad is not None


@pytest.mark.parametrize("zero_first", [False, True])
def test_a_step_inside_a_block_with_a_stale_gradient(model, zero_first):
    optimizer, before = torch.optim.SGD(model.parameters(), lr=0.1), model.head.fc.bias.clone()
    backward(model)
    with model.as_frozen():
        if zero_first:
            optimizer.zero_grad()
        optimizer.step()
    assert torch.equal(model.head.fc.bias, before) == zero_first


def test_unfreeze_after_eval(model):
    assert model.freeze().eval().unfreeze().training
    assert not any(part.training for part in model.freeze().unfreeze().eval().modules())


def test_an_embedding_with_max_norm():
    embedding = freeze(nn.Embedding(3, 8, max_norm=0.1))
    base = fingerprint(embedding)
    embedding(torch.tensor([0]))
    assert list(changed_state_dict(embedding, base)) == ["weight"]
    embedding(torch.arange(3))
    embedding.max_norm, base = None, fingerprint(embedding)
    assert embedding(torch.arange(3)).norm(dim=1).max() <= 0.1001
    assert changed_state_dict(embedding, base) == {}


@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_a_quantisation_observer():
    fake = freeze(torch.ao.quantization.FakeQuantize())
    for disable in (False, True):
        if disable:
            fake.apply(torch.ao.quantization.disable_observer)
        base = fingerprint(fake)
        fake(torch.randn(8) * (1 + 9 * disable))
        assert (fingerprint(fake) == base) == disable


def test_a_teacher_and_train_only_of_everything():
    safe, unsafe = Net(), Net().freeze("encoder")
    freeze(safe.encoder)
    assert (safe.train_only("*").num_frozen, unsafe.train_only("*").num_frozen) == (28, 0)


def test_lbfgs_after_a_freeze(model):
    x = torch.randn(6, 4)

    def moves_the_head(optimizer):
        before = model.head.fc.bias.clone()
        optimizer.step(lambda: (optimizer.zero_grad(), backward(model, x), 1.0)[2])
        return not torch.equal(model.head.fc.bias, before)

    optimizer = torch.optim.LBFGS(model.eval().parameters(), max_iter=3, lr=0.1)
    moves_the_head(optimizer)
    moves_the_head(optimizer)
    model.freeze("head")
    assert moves_the_head(optimizer)
    assert not moves_the_head(torch.optim.LBFGS([p for p in model.parameters() if p.requires_grad]))


@pytest.mark.parametrize("fused", [True, False])
def test_sgd_with_momentum_after_a_late_unfreeze(model, fused):
    optimizer = torch.optim.SGD(model.freeze("head").parameters(), momentum=0.9, fused=fused)
    backward(model)
    optimizer.step()
    backward(model.unfreeze())
    with pytest.raises(TypeError) if fused else contextlib.nullcontext():
        optimizer.step()
        assert optimizer.state[model.head.fc.bias]["momentum_buffer"] is not None


def test_a_spectral_norm_added_after_the_freeze():
    model = freeze(nn.Linear(4, 4))
    nn.utils.parametrizations.spectral_norm(model)
    assert model.train().parametrizations.weight[0].training
    base = fingerprint(freeze(unfreeze(model)))
    model.train()(torch.ones(4))
    assert (fingerprint(model), trainable(model)) == (base, set())


def test_mc_dropout(model):
    assert not model.freeze().encoder.drop.train().training
    with as_frozen(model.unfreeze(), exclude=nn.Dropout):
        assert "encoder.drop" not in in_eval(model)


@pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")
def test_the_old_weight_norm():
    assert trainable(nn.utils.weight_norm(freeze(nn.Linear(2, 2)))) == {"weight_g", "weight_v"}
    assert trainable(freeze(nn.utils.weight_norm(unfreeze(freeze(nn.Linear(2, 2)))))) == set()
