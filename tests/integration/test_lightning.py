import runpy
from pathlib import Path

import pytest
import torch
from lightning import Callback, LightningModule, Trainer
from models import assert_equal, weights
from torch import nn

import freezable

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")
EXAMPLE = runpy.run_path(Path(__file__).parents[2] / "examples" / "lightning_finetune.py")


class Spy(Callback):
    def __init__(self):
        self.seen = set()

    def on_train_batch_start(self, trainer, model, *_):
        norm = model.backbone[1]
        self.seen.add((trainer.current_epoch, norm.weight.requires_grad, norm.training))


def fit(model, epochs, checkpoint=None):
    spy = Spy()
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = Trainer(max_epochs=epochs, accelerator="cpu", callbacks=[spy], **quiet)
    torch.manual_seed(1)
    trainer.fit(model, EXAMPLE["loader"](), EXAMPLE["loader"](), ckpt_path=checkpoint)
    return trainer, sorted(spy.seen)


def test_a_freeze_holds_through_validation_and_a_mid_run_unfreeze_trains():
    model = EXAMPLE["Model"]()
    before = weights(model.backbone)
    fit(model, 1)
    assert_equal(weights(model.backbone), before)
    assert fit(model, 3)[1] == [(0, False, False), (1, False, False), (2, True, True)]
    assert not torch.equal(model.backbone[0].weight, before["0.weight"])


@pytest.mark.parametrize("stop", [1, 3])
def test_a_resume_restores_the_freeze_state(stop, tmp_path):
    stopped, whole, resumed = (torch.manual_seed(0) and EXAMPLE["Model"]() for _ in range(3))
    fit(stopped, stop)[0].save_checkpoint(tmp_path / "last.ckpt")
    assert fit(resumed, 4, tmp_path / "last.ckpt")[1] == fit(whole, 4)[1][stop:]
    assert_equal(weights(resumed), weights(whole))
    freezable.load_weights(whole, tmp_path / "last.ckpt")
    assert_equal(weights(whole), weights(stopped))


def test_the_order_of_bases():
    with pytest.raises(freezable.FreezableError, match=r"M\(FreezableModule, LightningModule\)"):

        class M(LightningModule, freezable.FreezableModule):
            pass


def test_hyperparameters_are_still_saved():
    class M(freezable.FreezableModule, LightningModule):
        def __init__(self, width=3):
            super().__init__()
            self.save_hyperparameters()

    assert dict(M(5).hparams) == {"width": 5}


def test_the_comparison_in_the_readme():
    def by_hand(flag):
        return lambda module: module.requires_grad_(flag)

    contenders = {
        "`requires_grad_` loop": (by_hand(False), by_hand(True)),
        "Lightning's `freeze()`": (LightningModule.freeze, LightningModule.unfreeze),
        "`freezable`": (freezable.freeze, freezable.unfreeze),
    }

    def statistics_stay(model, freeze, unfreeze):
        freeze(model)
        model(torch.randn(3, 2))
        return model[1].num_batches_tracked == 0

    def survives_train(model, freeze, unfreeze):
        freeze(model)
        model.train()(torch.randn(3, 2))
        return model[1].num_batches_tracked == 0

    def no_momentum(model, freeze, unfreeze):
        optimizer, before = torch.optim.AdamW(model.parameters()), model[0].weight.clone()
        model(torch.randn(3, 2)).sum().backward()
        freeze(model)
        optimizer.zero_grad(set_to_none=False)
        optimizer.step()
        return torch.equal(model[0].weight, before)

    def nests(model, freeze, unfreeze):
        freeze(model[0])
        freeze(model)
        unfreeze(model)
        return not model[0].weight.requires_grad

    rows = {
        "Frozen BatchNorm keeps its statistics": statistics_stay,
        "... also after `model.train()`": survives_train,
        "A leftover `.grad` cannot move a frozen weight": no_momentum,
        "Undoing an outer freeze keeps an inner one": nests,
    }
    readme = (Path(__file__).parents[2] / "README.md").read_text(encoding="utf-8")
    assert f"| | {' | '.join(contenders)} |" in readme
    for claim, check in rows.items():
        results = [
            check(nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)), *pair)
            for pair in contenders.values()
        ]
        assert f"| {claim} | {' | '.join('yes' if r else 'no' for r in results)} |" in readme


def test_an_unfreeze_in_a_validation_hook_loses_its_modes():
    class Early(EXAMPLE["Model"]):
        def on_validation_epoch_end(self):
            if not self.trainer.sanity_checking and self.current_epoch == 0:
                self.unfreeze("backbone")

        def on_train_epoch_end(self):
            pass

    assert fit(Early(), 2)[1] == [(0, False, False), (1, True, False)]
