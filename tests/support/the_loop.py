"""Comparing a frozen part of a real model with the `requires_grad` loop.

A hold is meant to silence noise and statistics. So that all else can be compared, the noise is
taken out of both models, and the layers with statistics that the loop freezes are put in eval mode.
`check_that_noise_is_off` turns the noise on again, to see that a hold does silence it.
"""

import contextlib
import copy
import functools
import importlib
import random
import re
import warnings
from fnmatch import fnmatchcase

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

import freezable
from freezable._core.eval_mode import policies as _table
from freezable._core.eval_mode.policies import ORDINARY, POLICIES
from support import census
from support.models import assert_equal, container, observe, weights

RATES = ("p", "prob", "jitter_noise", "mask_time_prob")
#: These draw random numbers in either mode, so no hold can silence them.
RANDOM_IN_EVAL_MODE = ("ViTMAEEmbeddings",)


def set_noise(model, rate):
    for holder in (*model.modules(), *[m.config for m in model.modules() if hasattr(m, "config")]):
        for name, value in list(vars(holder).items()):
            if isinstance(value, float) and (name in RATES or "drop" in name):
                setattr(holder, name, rate)


def prepared(builder):
    """A model in training mode without noise, and its step."""
    model, step = builder()
    set_noise(model.train(), 0.0)
    for parameter in model.parameters():  # Small initial weights would hide a difference.
        if parameter.dim() > 1 and parameter.numel():
            nn.init.normal_(parameter, std=parameter[0].numel() ** -0.5)
    return model, step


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


def from_the_root(model, part):
    freezable.freeze(model, part).train()
    return contextlib.nullcontext()


def on_the_part(model, part):
    freezable.freeze(part)
    model.train()
    return contextlib.nullcontext()


def for_a_block(model, part):
    return freezable.as_frozen(model, part)


def as_the_loop_does(part):
    part.requires_grad_(False)
    for module in part.modules():
        moves_codes = type(module).__name__ in ("Codebook", "ResidualVQ")
        module.training = not (moves_codes or isinstance(module, nn.modules.batchnorm._BatchNorm))


def compare(original, step, part, freeze=from_the_root):
    ours, loop = copy.deepcopy(original), copy.deepcopy(original)
    frozen, before = ours.get_submodule(part), observe(ours)
    values = weights(frozen)
    as_the_loop_does(loop.get_submodule(part))

    with freeze(ours, frozen):
        result = train(ours, step)
    torch.testing.assert_close(result, train(loop, step), rtol=1e-4, atol=1e-5)
    assert all(gradient.isfinite().all() for gradient in result[1].values())
    assert_equal(weights(frozen), values)
    if freeze is not for_a_block:
        freezable.unfreeze(*((frozen,) if freeze is on_the_part else (ours, frozen)))
    assert observe(ours) == before


def seed_all(seed):
    torch.default_generator.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)


def outputs_under(seed, model, step, part):
    """The name and the tensors of each call inside the part, in the order in which they end.

    Only the part's modules draw from this seed. The rest of the model draws from a fixed one, as do
    the modules whose policy keeps them in training mode, though not their children.
    """
    outputs, seeds = [], [0]

    def enter(keeps_noise, module, inputs):
        seeds.append(0 if keeps_noise else seed)
        seed_all(seeds[-1])

    def leave(name, module, inputs, output):
        tensors = [leaf.detach().clone() for leaf in tree_leaves(output) if torch.is_tensor(leaf)]
        outputs.append((name, tensors))
        seeds.pop()
        seed_all(seeds[-1])

    with contextlib.ExitStack() as hooks:
        for name, module in model.get_submodule(part).named_modules(prefix=part):
            keeps_noise = module.training and _table.policy_for(type(module)).is_exempt
            keeps_noise = keeps_noise or type(module).__name__ in RANDOM_IN_EVAL_MODE
            before = functools.partial(enter, keeps_noise)
            after = functools.partial(leave, f"{name} ({type(module).__name__})")
            hooks.enter_context(module.register_forward_pre_hook(before))
            hooks.enter_context(module.register_forward_hook(after))
        seed_all(0)
        step(model)
    return outputs


def check_that_noise_is_off(original, step, part, freeze=from_the_root):
    """With its noise turned on, each module of the frozen part gives one output under two seeds."""
    runs = []
    for seed in (1, 3):  # torch's first draws are 0.76 and 0.004, so that even one draw shows.
        model = copy.deepcopy(original)  # A pass may change statistics, or fill a cache.
        frozen = model.get_submodule(part)
        set_noise(frozen, 0.25)
        with freeze(model, frozen):
            runs.append(outputs_under(seed, model, step, part))
    for (name, tensors), (other_name, others) in zip(*runs, strict=True):
        assert name == other_name, f"The seed decides whether {name} or {other_name} runs."
        message = f"{name} is frozen, but its output depends on the seed."
        torch.testing.assert_close(tensors, others, equal_nan=True, msg=message)


@contextlib.contextmanager
def without_policies(*keys):
    """Unregister these policies. That affects only modules that have never been frozen."""
    registered = dict(POLICIES)
    try:
        for key in keys:
            del POLICIES[key]
        _table._policy_cache.clear()
        yield
    finally:
        POLICIES.clear()
        POLICIES.update(registered)
        _table._policy_cache.clear()


def check_policy(key, builder, part):
    """With the policy, each way to freeze the part gives the loop's results. Without it, not."""
    model, step = prepared(builder)
    for freeze in (from_the_root, on_the_part, for_a_block):
        compare(model, step, part, freeze)
        check_that_noise_is_off(model, step, part, freeze)
    harm = (AssertionError, RuntimeError, TypeError, ValueError)
    with without_policies(key), warnings.catch_warnings():
        warnings.simplefilter("ignore", freezable.FreezableWarning)
        with pytest.raises(harm):
            compare(model, step, part)


def check_that_it_predicts(builder):
    """A wholly frozen network and a frozen teacher compute what they do in eval mode."""

    def predict(model):
        torch.manual_seed(1)
        with torch.no_grad():
            return step(model)

    model, step = prepared(builder)
    expected = predict(copy.deepcopy(model).eval())
    pair = container(teacher=copy.deepcopy(model), student=nn.PReLU())
    torch.testing.assert_close(predict(freezable.freeze(pair, "teacher").train().teacher), expected)
    torch.testing.assert_close(predict(freezable.freeze(model).train()), expected)


def check_that_biases_are_fresh(model, x):
    """A frozen model that is given new weights uses them, whatever it has computed before."""
    other = copy.deepcopy(model)
    for name, parameter in other.named_parameters():
        nn.init.normal_(parameter, std=3.0 if "attention_biases" in name else 0.3)
    with torch.no_grad():
        freezable.freeze(model)(x)
        model.load_state_dict(other.state_dict())
        model.train()
        other.eval()
        torch.testing.assert_close(model(x), other(x))


@functools.cache
def classes_in(package):
    """The classes in a library's source, each as "package.file.Class"."""
    folder = census.folder_of(package)
    files = folder.glob("[nj][ni]*/**/*.py" if package == "torch" else "**/*.py")  # nn and jit
    return [
        f"{module_of(file, folder)}.{name}"
        for file in files
        for name in re.findall(r"\n *class (\w+)", file.read_text("utf-8"))
    ]


def module_of(file, folder):
    return ".".join(file.relative_to(folder.parent).with_suffix("").parts)


def check_that_policies_name_classes(packages):
    for package, pattern in POLICIES:
        if package in packages:
            assert any(fnmatchcase(name, f"*.{pattern}") for name in classes_in(package)), pattern


def check_census(package):
    """Every doubtful class has a verdict, and the table agrees with it."""
    folder, judged = census.folder_of(package), census.judgements()[package]
    found = census.scan(folder)
    assert [name for name in found if name not in judged] == [], "Run tests/support/census.py."
    for name, statements in found.items():
        module, cls = module_of(statements[-1][0], folder), name.rpartition(".")[2]
        if judged[name][0] == "row":
            policy = _table.policy_for(getattr(importlib.import_module(module), cls))
            assert policy.is_exempt or policy.pre_hook or policy is ORDINARY, name
        else:
            kept = [
                key[1] for key, policy in POLICIES.items() if key[0] == package and policy.is_exempt
            ]
            assert not any(fnmatchcase(f"{module}.{cls}", f"*.{glob}") for glob in kept), name
