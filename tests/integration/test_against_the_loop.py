"""Each part of many real architectures, frozen in turn, against the `requires_grad` loop.

A hold is meant to silence noise and statistics. So that all else can be compared, the noise is
taken out of both models, and the loop's frozen BatchNorms are put in eval mode.
"""

import copy
import functools
import importlib.util
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from support.architectures import BUILDERS
from support.models import assert_equal, observe, weights
from torch import nn

import freezable
from freezable._modes._known import _TABLE

pytestmark = pytest.mark.filterwarnings("ignore:::transformers", "ignore:::timm")

RATES = ("p", "prob", "jitter_noise", "mask_time_prob")


def silence(model):
    for holder in (*model.modules(), *[m.config for m in model.modules() if hasattr(m, "config")]):
        for name, value in list(vars(holder).items()):
            if isinstance(value, float) and (name in RATES or "drop" in name):
                setattr(holder, name, 0.0)


def parts_of(model):
    """Its children, and theirs too where a child holds most of the model."""
    total = freezable.num_trainable(model) + freezable.num_frozen(model)
    for name, child in model.named_children():
        yield name
        if sum(p.numel() for p in child.parameters()) > 0.6 * total and not name.isdigit():
            yield from (f"{name}.{inner}" for inner, _ in list(child.named_children())[:8])


def train(model, step):
    """One step. Returns the losses, and the gradients by name."""
    torch.manual_seed(1)
    np.random.seed(1)
    model.zero_grad()
    losses = step(model)
    total = sum(losses.values())
    if total.requires_grad:
        total.backward()
    torch.optim.SGD(model.parameters(), lr=1e-3, weight_decay=0.1).step()
    return losses, {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def compare(original, step, part):
    ours, loop = copy.deepcopy(original), copy.deepcopy(original)
    frozen, before = ours.get_submodule(part), observe(ours)
    values = weights(frozen)
    loop.get_submodule(part).requires_grad_(False)
    for module in loop.get_submodule(part).modules():
        module.training = not isinstance(module, nn.modules.batchnorm._BatchNorm)

    freezable.freeze(ours, frozen).train()
    result = train(ours, step)
    torch.testing.assert_close(result, train(loop, step), rtol=1e-4, atol=1e-5)
    assert all(gradient.isfinite().all() for gradient in result[1].values())
    assert_equal(weights(frozen), values)
    assert observe(freezable.unfreeze(ours, frozen)) == before


@pytest.mark.slow
@pytest.mark.parametrize("name", BUILDERS)
def test_each_part_frozen(name, subtests):
    model, step = BUILDERS[name]()
    silence(model.train())
    for part in parts_of(model):
        with subtests.test(part):
            compare(model, step, part)


@pytest.mark.parametrize(("package", "name"), _TABLE)
def test_each_known_class_exists(package, name):
    assert name in classes_in(package)


@functools.cache
def classes_in(package):
    folder = Path(importlib.util.find_spec(package).origin).parent
    files = (
        folder.glob("[nj][ni]*/**/*.py") if package == "torch" else folder.rglob("*.py")
    )  # nn, jit
    return {name for f in files for name in re.findall(r"\n *class (\w+)", f.read_text("utf-8"))}
