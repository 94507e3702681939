"""`trim_activations` under autocast, when weights change before the backward pass; and tracers."""

import contextlib
import copy

import pytest
import torch
from support.activations import assert_same_bits, bfloat16, net, saving
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

from freezable import FreezableError, as_frozen, flatten_params, freeze, trim_activations


def linear_layers():
    return nn.Sequential(nn.Linear(7, 9), nn.Tanh(), nn.Linear(9, 1), nn.Linear(1, 3))


def assert_like_torch(model, gradients):
    twin = copy.deepcopy(model)
    x = torch.randn(2, 7, requires_grad=True)
    with trim_activations(model):
        assert_same_bits(gradients(model, x), gradients(twin, x))


@pytest.mark.parametrize(
    "build",
    [
        lambda model: torch.optim.AdamW(model.parameters(), lr=1, fused=True),
        lambda model: torch.optim.SGD(model.parameters(), lr=1),
        lambda model: torch.optim.SGD([flatten_params(model)], lr=1),
    ],
    ids=["fused", "in place", "flat"],
)
@pytest.mark.parametrize("gradients_first", [False, True])
def test_an_optimizer_steps_before_the_backward_pass(build, gradients_first):
    def gradients(model, x):
        optimizer = build(model)
        if gradients_first:
            model(x).sum().backward()
        with as_frozen(model), bfloat16():
            loss = model(x).sum()
        for _ in range(2):
            if not gradients_first:
                model(x).sum().backward()
            optimizer.step()
        return torch.autograd.grad(loss, x)

    assert_like_torch(linear_layers(), gradients)


CHANGES = [
    lambda weight: weight.data.mul_(2),
    lambda weight: weight.mul_(2),
    lambda weight: weight.data[-1, -1].add_(1),
]


@pytest.mark.parametrize("change", CHANGES)
def test_a_write_to_the_weight_that_was_used_is_refused(change):
    model, x = freeze(linear_layers()), torch.randn(2, 7, requires_grad=True)
    with trim_activations(model), bfloat16():
        loss = model(x).sum()
    change(model[0].weight)
    with pytest.raises(FreezableError, match=r"shape \[9, 7\] was changed"):
        loss.backward()


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.load_state_dict(model.state_dict()),
        lambda model: setattr(model[0].weight, "data", torch.zeros(9, 7)),
        lambda model: model.double(),
    ],
    ids=["same values", "other memory", "other dtype"],
)
def test_changes_that_leave_the_old_values(change):
    def gradients(model, x):
        with bfloat16():
            loss = model(x).sum()
        change(model)
        return torch.autograd.grad(loss, x)

    assert_like_torch(freeze(linear_layers()), gradients)


def test_the_forward_pass_of_plain_layers_compares_no_values():
    """On any device but a CPU, the host would have to wait for it."""
    model, x = freeze(linear_layers()), torch.randn(2, 7, requires_grad=True)
    forward = bfloat16()(lambda: model(x))
    with trim_activations(model), torch.autograd.profiler.profile() as profile:
        forward()
    assert "aten::equal" not in {event.name for event in profile.function_events}
    assert saving(model, forward) > 2


@pytest.mark.parametrize("context", [contextlib.nullcontext, bfloat16])
@pytest.mark.parametrize("options", [{}, {"pre_dispatch": True}, {"tracing_mode": "fake"}], ids=str)
def test_make_fx(options, context):
    model, x = net(), torch.randn(1, 3, 8, 8, requires_grad=True)

    def forward(x):
        with context():
            return model(x).sum()

    def gradient(x, state):
        with context():
            return torch.autograd.grad(torch.func.functional_call(model, state, x).sum(), x)

    plain, state = torch.autograd.grad(forward(x), x), dict(model.state_dict(keep_vars=True))
    with trim_activations(model):
        traced = make_fx(gradient, **options)(x, state)(x, state)
    assert_same_bits(traced, plain)


@pytest.mark.filterwarnings("ignore:Attempted to insert a get_attr")  # torch's own
def test_linearize():
    def tangent(model, x):
        with bfloat16():
            return [torch.func.linearize(model, x)[1](x.detach())]

    assert_like_torch(freeze(linear_layers()), tangent)
