"""Measuring what a graph holds, and comparing a trimmed model with its twin."""

import contextlib
import copy
from functools import partial

import torch
from torch import nn

from freezable import freeze, trim_activations
from support.models import no_collector


def held(forward):
    """The bytes that the graph of `forward()` keeps allocated."""
    with no_collector(), torch.autograd.profiler.profile(profile_memory=True) as profile:
        result = forward()
    assert result is not None
    return sum(e.nbytes() for e in profile.kineto_results.events() if e.name() == "[memory]")


def saving(model, forward, *include, **exclude):
    """How many times less is held with trimming."""
    plain = held(forward)
    with trim_activations(model, *include, **exclude):
        return plain / held(forward)


def assert_same_bits(ours, theirs):
    assert len(ours) == len(theirs)
    for a, b in zip(ours, theirs):
        assert (a is None) == (b is None)
        if a is not None:
            assert (a.dtype, a.shape) == (b.dtype, b.shape)
            assert torch.empty_like(a).stride() == torch.empty_like(b).stride()
            torch.testing.assert_close(a, b, rtol=0, atol=0, equal_nan=True)
            assert torch.equal(a.signbit() | a.isnan(), b.signbit() | b.isnan())


def output(model, x, context):
    with context():
        return model(x * 1)


def step(model, x, order=1, context=contextlib.nullcontext):
    """The output, the buffers, and the gradients of two backward passes over one graph."""
    torch.manual_seed(1)
    x = x.detach().requires_grad_()
    leaves = [x, *(p for p in model.parameters() if p.requires_grad)]
    y = output(model, x, context)
    loss = (y * y * torch.randn_like(y)).sum()
    grad = partial(torch.autograd.grad, inputs=leaves, allow_unused=True)
    first = grad(loss, retain_graph=True, create_graph=order == 2)
    second = grad(first[0].square().sum() if order == 2 else loss)
    return [y, *model.buffers(), *first, *second]


def assert_unchanged(model, x, **options):
    twin = copy.deepcopy(model)
    # In this mode new memory is full of NaN, which would show if a stand-in's values counted.
    torch.set_deterministic_debug_mode("warn")
    try:
        with trim_activations(model):
            assert_same_bits(step(model, x, **options), step(twin, x, **options))
    finally:
        torch.set_deterministic_debug_mode("default")


def net():
    return freeze(
        nn.Sequential(
            *(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(inplace=True)),
            *(nn.Conv2d(8, 8, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(8, 1, 3)),
        )
    )


def bfloat16(device="cpu"):
    return torch.autocast(device, torch.bfloat16)
