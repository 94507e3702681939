"""Optimizers and offloading under which a stage would not do what it says."""

import accelerate
import bitsandbytes
import pytest
import torch
from support.models import assert_equal, weights
from support.optimizers import TakesMissingForZeros
from support.staged_runs import Task, fit, llama, make_trainer
from transformers.optimization import LayerWiseDummyOptimizer

import freezable
import freezable.lightning
from freezable import FreezableError, Rotation
from freezable.transformers import FreezeCallback

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")


def with_first_layer_offloaded():
    model = llama()
    accelerate.cpu_offload(model.model.layers[0], torch.device("cpu"))
    return model


@pytest.mark.parametrize(
    "stages",
    [
        {0: "lm_head", 1: "*"},
        lambda step: "*" if step else "lm_head",
        Rotation("*.layers", every=1),
    ],
    ids=["known ahead", "a function", "a rotation"],
)
def test_a_callback_refuses_a_stage_that_releases_an_offloaded_layer(stages, tmp_path):
    model, callback = with_first_layer_offloaded(), FreezeCallback(stages, unit="step")
    model.to = lambda *_: model  # as `dispatch_model` keeps `Trainer` from moving it
    with pytest.raises(FreezableError, match="trains 'model.layers.0.*offloaded by Accelerate"):
        make_trainer(model, tmp_path, callback).train()


@pytest.mark.parametrize("stages", [{0: "lm_head", 1: "*"}, lambda step: "*"])
def test_a_schedule_refuses_an_offloaded_layer(stages):
    model = with_first_layer_offloaded()
    before = freezable.freeze_state(model)
    with pytest.raises(FreezableError, match="offloaded by Accelerate"):
        freezable.FreezeSchedule(stages).apply(model, 0)
    assert freezable.freeze_state(model) == before


def test_a_rotation_refuses_an_offloaded_layer_unless_it_is_left_out():
    model = with_first_layer_offloaded()
    optimizer, before = torch.optim.SGD(model.parameters()), freezable.freeze_state(model)
    with pytest.raises(FreezableError, match="offloaded by Accelerate.*exclude="):
        Rotation("model.layers", every=1).apply(model, 0, optimizer)
    assert freezable.freeze_state(model) == before
    assert Rotation("model.layers", every=1, exclude="model.layers.0").apply(model, 0, optimizer)


def test_a_rotation_tells_a_layer_wise_optimizer_what_to_use_instead():
    model = llama()
    optimizers = {param: torch.optim.SGD([param]) for param in model.parameters()}
    for param in optimizers:  # as `Trainer` sets up layer-wise GaLore
        param.register_post_accumulate_grad_hook(lambda param: optimizers[param].step())
    with pytest.raises(FreezableError, match="steps during the backward pass.*'galore_adamw' in"):
        Rotation("model.layers", every=1).apply(model, 0, LayerWiseDummyOptimizer(optimizers))


@pytest.mark.parametrize("name", ["PagedAdamW", "PagedAdamW8bit", "PagedLion"])
def test_a_rotation_refuses_a_paged_optimizer_and_takes_the_same_one_without_paging(name):
    model, rotation = llama(), Rotation("model.layers", every=1)
    paged = getattr(bitsandbytes.optim, name)(model.parameters())
    with pytest.raises(FreezableError, match=f"cannot use {name}, which never frees its paged"):
        rotation.apply(model, 0, paged)
    unpaged = getattr(bitsandbytes.optim, name.removeprefix("Paged"))(model.parameters())
    assert rotation.apply(model, 0, unpaged)


def test_a_callback_keeps_later_stages_still_under_an_optimizer_that_makes_up_gradients():
    class Decaying(Task):
        def configure_optimizers(self):
            return TakesMissingForZeros(self.parameters())

    model = Decaying()
    fit(model, freezable.lightning.FreezeCallback({0: "head", 9: "encoder"}, unit="epoch"))
    assert_equal(weights(model.encoder), weights(Task().encoder))
    assert not torch.equal(model.head.fc.weight, Task().head.fc.weight)
