"""Each part of many real architectures, frozen in turn, against the `requires_grad` loop."""

import pytest
import timm
import torch
from support import the_loop
from support.particular_architectures import BUILDERS, HARMED

from freezable._core.eval_mode.policies import KEEPS_MODE, POLICIES

pytestmark = pytest.mark.filterwarnings("ignore:::transformers", "ignore:::timm")


@pytest.mark.slow
@pytest.mark.parametrize("name", BUILDERS)
def test_each_part_frozen(name, subtests):
    model, step = the_loop.prepared(BUILDERS[name])
    for part in the_loop.parts_of(model):
        with subtests.test(part):
            the_loop.compare(model, step, part)


@pytest.mark.slow
@pytest.mark.parametrize(("package", "row", "name", "part"), HARMED)
def test_each_row_is_needed(package, row, name, part):
    the_loop.check_policy((package, row), BUILDERS[name], part)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    sorted({name for package, row, name, _ in HARMED if POLICIES[package, row] != KEEPS_MODE}),
)
def test_a_frozen_network_predicts(name):
    the_loop.check_that_it_predicts(BUILDERS[name])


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
