"""Holds on the classes of diffusers, ultralytics and vector-quantize-pytorch.

`.ci/libraries` runs this file, since the `test` extra has none of the three.
"""

import copy

import pytest
import torch
import ultralytics
from support import the_loop
from support.models import assert_equal, container, in_eval, trainable, weights
from support.other_architectures import BUILDERS, HARMED, QUANTIZERS
from torch import nn
from ultralytics.models.sam.modules import tiny_encoder

from freezable import as_frozen, freeze, train_only, unfreeze, verify

PACKAGES = ["diffusers", "ultralytics", "vector_quantize_pytorch"]


@pytest.mark.parametrize("package", PACKAGES)
def test_every_class_has_been_judged(package):
    the_loop.check_census(package)


def test_each_known_class_exists():
    the_loop.check_that_policies_name_classes(PACKAGES)


@pytest.mark.parametrize("name", BUILDERS)
def test_each_part_frozen(name, subtests):
    model, step = the_loop.prepared(BUILDERS[name])
    for part in the_loop.parts_of(model):
        with subtests.test(part):
            the_loop.compare(model, step, part)
            the_loop.check_that_noise_is_off(model, step, part)


@pytest.mark.parametrize(("package", "pattern", "name", "part"), HARMED)
def test_each_policy_is_needed(package, pattern, name, part):
    the_loop.check_policy((package, pattern), BUILDERS[name], part)


@pytest.mark.parametrize("name", BUILDERS)
def test_a_frozen_network_predicts(name):
    the_loop.check_that_it_predicts(BUILDERS[name])


@pytest.mark.parametrize("name", QUANTIZERS)
def test_a_quantizer_keeps_its_loss_behind_a_frozen_encoder(name):
    model, step = the_loop.prepared(BUILDERS[name])
    loop = copy.deepcopy(model)
    the_loop.as_the_loop_does(loop.encoder)
    the_loop.as_the_loop_does(loop.vq)
    train_only(model, "decoder").train()
    assert_equal(the_loop.train(model, step), the_loop.train(loop, step))


@pytest.mark.parametrize("name", [*QUANTIZERS, "binary mapper"])
@pytest.mark.parametrize("call", [the_loop.from_the_root, the_loop.for_a_block])
def test_gradients_pass_through_a_wholly_frozen_autoencoder(name, call):
    codec, _ = the_loop.prepared(BUILDERS[name])
    model = container(front=nn.Linear(4, 4), codec=codec)
    the_loop.compare(model, lambda m: m.codec(m.front(torch.randn(2, 4, 4))), "codec", call)


def test_a_quantizer_under_a_dict():
    model = nn.ModuleDict({"encoder": nn.Linear(4, 4), "vq": QUANTIZERS["vq"]()})

    def step(model):
        codes, _, loss = model["vq"](model["encoder"](torch.randn(2, 4, 4)))
        return {"codes": codes.sum(), "loss": loss}

    the_loop.compare(model, step, "vq")


def test_verify_passes_on_a_frozen_quantizer():
    model, step = BUILDERS["residual vq"]()
    with verify(freeze(model, "vq")):
        sum(step(model).values()).backward()


def test_a_yolo_head_in_a_network_of_ones_own():
    class Detector(nn.Module):
        def __init__(self):
            super().__init__()
            self.neck, self.head = nn.Conv2d(3, 16, 1), BUILDERS["yolo26"]()[0].model[-1]

        def forward(self, x):
            return self.head([self.neck(x)] * 3)

    model, x = Detector(), torch.rand(2, 3, 8, 8)
    assert freeze(model, "head")(x).keys() == {"one2many", "one2one"}
    expected = copy.deepcopy(model).eval()(x)[0]
    assert_equal(freeze(model).train()(x)[0], expected)


def test_cached_attention_biases_do_not_go_stale():
    def check():
        model = tiny_encoder.Attention(8, 4, 2, resolution=(2, 2))
        the_loop.check_that_biases_are_fresh(model, torch.randn(1, 4, 8))

    check()
    key = ("ultralytics", "tiny_encoder.Attention")
    with the_loop.without_policies(key), pytest.raises(AssertionError, match="not close"):
        check()


def test_freezing_a_yolo_starts_no_training_run():
    class Guarded(ultralytics.YOLO):
        def train(self, *args, **kwargs):
            raise AssertionError("This would download a data set and train on it.")

    model = Guarded("yolo26n-cls.yaml")
    before = weights(model), in_eval(model)
    with as_frozen(model):
        assert trainable(model) == set()
    assert trainable(freeze(model)) == set()
    assert not model.model.training
    assert in_eval(unfreeze(model)) == before[1]
    assert_equal(weights(model), before[0])
