"""The question about eval mode under both trainers: it is asked, and each remedy works."""

import copy

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from support.mode_readers import Codebook, Marking, around, remedies_in
from support.models import assert_equal, weights
from support.staged_runs import fit, make_trainer
from torch import nn

import freezable.lightning
import freezable.transformers
from freezable import FreezableError, freeze

pytestmark = pytest.mark.filterwarnings("ignore")
TRAINS = "net.0, net.2"


def network():
    torch.manual_seed(0)
    return around(nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(), Codebook()))


def as_a_loop(model, remedy):
    """Plain torch's way to each remedy. Trainers call `train()`, so that has to be disabled."""
    part = model.net[1].requires_grad_(False)
    for layer in [part, part[:0], part[:2]][remedy]:
        layer.eval().train = lambda mode=True: None
    return model


class Task(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = network()

    def training_step(self, _, index):
        torch.manual_seed(10 * self.current_epoch + index)
        return self.net(torch.randn(6, 4)).square().mean()

    @torch.enable_grad()
    def validation_step(self, _):
        with torch.inference_mode(False):  # a saliency map, which is no reason to ask
            self.net[1](torch.randn(6, 4, requires_grad=True))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05)


def under_lightning(model, folder, stages=None, checkpoint=None, **options):
    callbacks = [ModelCheckpoint(folder, "{step}", save_top_k=-1)]
    if stages:
        callbacks.append(freezable.lightning.FreezeCallback(stages, unit="step", **options))
    fit(model, *callbacks, checkpoint=checkpoint and folder / "step=2.ckpt", inference_mode=False)
    return weights(model)


class Regression(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = network()

    def forward(self, input_ids, labels):
        return {"loss": self.net(input_ids[:, :4] / 32).square().mean()}


def under_trainer(model, folder, stages=None, checkpoint=None, **options):
    callbacks = []
    if stages:
        callbacks.append(freezable.transformers.FreezeCallback(stages, unit="step", **options))
    arguments = {"save_strategy": "steps", "save_steps": 3}
    trainer = make_trainer(model, folder, *callbacks, arguments=arguments)
    trainer.train(checkpoint and str(folder / "checkpoint-3"))
    return weights(model)


@pytest.mark.parametrize(("build", "run"), [(Task, under_lightning), (Regression, under_trainer)])
def test_each_remedy_gives_plain_torchs_run_and_lasts_through_a_resume(build, run, tmp_path):
    with pytest.raises(FreezableError, match=r"'net.1.2', a frozen Codebook") as question:
        run(build(), tmp_path, {0: TRAINS})
    remedies = remedies_in(str(question.value))
    assert len(remedies) == 3
    for i, answer in enumerate(remedies):
        expected = run(as_a_loop(build(), i), tmp_path / f"loop-{i}")
        folder = tmp_path / f"ours-{i}"
        assert_equal(run(build(), folder, {0: TRAINS}, eval=answer), expected)
        assert_equal(run(build(), folder, {0: TRAINS}, checkpoint=True, eval=answer), expected)


@pytest.mark.parametrize("clone", [lambda model: model, copy.deepcopy])
@pytest.mark.parametrize("call", [lambda m: freeze(m, "net.1"), lambda m: freeze(m.net[1])])
def test_lightnings_sanity_check_is_no_request_for_eval_mode(call, clone):
    call(model := Task())
    with pytest.raises(FreezableError, match="frozen Codebook") as question:
        fit(clone(model), inference_mode=False)
    assert "training_step" in [entry.name for entry in question.traceback]


def test_an_eval_before_fit_outlasts_lightnings_validation():
    model = Task()
    model.net[1] = freeze(Marking(4, 4)).eval()
    assert fit(model, max_epochs=2, inference_mode=False).global_step == 4


def test_a_freeze_in_a_validation_hook_asks_in_the_next_step():
    class Late(Task):
        def on_validation_end(self):
            freeze(self, "net.1")

    with pytest.raises(FreezableError, match="frozen Codebook"):
        fit(Late(), inference_mode=False)


def test_the_programs_answer_outlasts_a_checkpoint_that_has_none(tmp_path):
    def run(model, epochs, checkpoint=None):
        saving = ModelCheckpoint(tmp_path, "last")
        callback = freezable.lightning.FreezeCallback()
        return fit(model, callback, saving, max_epochs=epochs, checkpoint=checkpoint)

    first, resumed = Task(), Task()
    freeze(first.net[1].eval())
    run(first, 1)
    freeze(resumed.net[1], eval=True)
    assert run(resumed.train(), 2, tmp_path / "last.ckpt").global_step == 4
    assert_equal(weights(resumed.net[1]), weights(first.net[1]))


def test_a_frozen_encoder_computes_its_padding_again_after_lightnings_validation():
    model, x = Task(), torch.randn(2, 3, 4)
    layer = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0, batch_first=True)
    model.teacher = freeze(nn.TransformerEncoder(layer, 1))
    fit(model, max_epochs=1)
    padding = torch.tensor([[False, False, True], [False, True, True]])
    with torch.no_grad():
        assert model.teacher(x, src_key_padding_mask=padding)[padding].any()
