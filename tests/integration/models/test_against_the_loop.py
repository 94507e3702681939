"""Each part of many real architectures, frozen in turn, against the `requires_grad` loop."""

import contextlib

import pytest
import timm
import torch
from support import the_loop
from support.particular_architectures import BUILDERS, HARMED
from torch import nn

import freezable
from freezable._core.eval_mode.policies import NEVER_HELD, POLICIES

pytestmark = pytest.mark.filterwarnings("ignore:::transformers", "ignore:::timm")


@pytest.mark.slow
@pytest.mark.parametrize("name", BUILDERS)
def test_each_part_frozen(name, subtests):
    model, step = the_loop.prepared(BUILDERS[name])
    for part in the_loop.parts_of(model):
        with subtests.test(part):
            the_loop.compare(model, step, part)
            the_loop.check_that_noise_is_off(model, step, part)


@pytest.mark.slow
@pytest.mark.parametrize(("package", "pattern", "name", "part"), HARMED)
def test_each_policy_is_needed(package, pattern, name, part):
    the_loop.check_policy((package, pattern), BUILDERS[name], part)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    sorted(
        {name for package, pattern, name, _ in HARMED if POLICIES[package, pattern] != NEVER_HELD}
    ),
)
def test_a_frozen_network_predicts(name):
    the_loop.check_that_it_predicts(BUILDERS[name])


def test_the_check_for_noise_notices_dropout_that_is_left_on():
    def without_a_hold(model, part):
        freezable.freeze(model, part, eval=False)
        return contextlib.nullcontext()

    def step(model):
        return model(torch.ones(8, 4))

    part = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.0))
    model = nn.Sequential(nn.Dropout(0.0), part, nn.Linear(4, 4))
    the_loop.check_that_noise_is_off(model, step, "1")
    with pytest.raises(AssertionError, match=r"1.1 \(Dropout\) is frozen, but"):
        the_loop.check_that_noise_is_off(model, step, "1", without_a_hold)


def hf_levit():
    return BUILDERS["hf levit"]()[0].levit.encoder.stages[0].layers[0].module


CACHING = {
    "transformers": (hf_levit, (1, 16, 16)),
    "levit": (lambda: timm.models.levit.Attention(8, 4, 2, resolution=2), (1, 4, 8)),
    "tiny_vit": (lambda: timm.models.tiny_vit.Attention(8, 4, 2, resolution=(2, 2)), (1, 4, 8)),
    "efficientformer": (lambda: timm.models.efficientformer.Attention(8, resolution=2), (1, 4, 8)),
    "efficientformer_v2": (
        lambda: timm.models.efficientformer_v2.Attention2d(8, resolution=(2, 2)),
        (1, 8, 2, 2),
    ),
    "efficientvit_msra": (
        lambda: timm.models.efficientvit_msra.CascadedGroupAttention(8, 4, 2, 1, resolution=2),
        (1, 8, 2, 2),
    ),
}


@pytest.mark.parametrize("name", CACHING)
def test_cached_attention_biases_do_not_go_stale(name):
    build, shape = CACHING[name]
    the_loop.check_that_biases_are_fresh(build(), torch.randn(shape))
    with the_loop.without_policies(*POLICIES), pytest.raises(AssertionError, match="not close"):
        the_loop.check_that_biases_are_fresh(build(), torch.randn(shape))


def test_each_known_class_exists():
    # `.ci/libraries` checks these.
    others = {"diffusers", "ultralytics", "vector_quantize_pytorch", "gpytorch", "torch_geometric"}
    the_loop.check_that_policies_name_classes({package for package, _ in POLICIES} - others)
