from pathlib import Path

import pytest
import torch
from lightning import LightningModule
from support.models import ENCODER, HEAD, assert_equal, observe, weights
from support.scripts import run_script
from support.staged_runs import Task, fit
from torch import nn

import freezable

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")


class Staged(Task):
    def __init__(self):
        super().__init__()
        self.freeze("encoder")

    def on_train_epoch_end(self):
        if self.current_epoch == 1:
            self.unfreeze("encoder")

    def configure_optimizers(self):
        return torch.optim.AdamW(freezable.param_groups(self))


def by_epoch(model):
    """In each epoch, what trains and whether the encoder's BatchNorm is in eval mode."""
    firsts = [seen for (_, index), seen in model.seen.items() if index == 0]
    return [(flags, "encoder.norm" in in_eval) for flags, in_eval in firsts]


def test_a_freeze_holds_through_validation_and_a_mid_run_unfreeze_trains():
    model = Staged()
    before = weights(model.encoder)
    fit(model, max_epochs=1)
    assert_equal(weights(model.encoder), before)
    fit(model, max_epochs=3)
    assert by_epoch(model) == [(HEAD, True), (HEAD, True), (HEAD | ENCODER, False)]
    assert not torch.equal(model.encoder.fc.weight, before["fc.weight"])


CALLS = {
    "from above": lambda verb, model: verb(model, "encoder"),
    "on the part": lambda verb, model: verb(model.encoder),
}


@pytest.mark.parametrize("hook", ["on_validation_epoch_end", "on_validation_end"])
@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_changes_in_a_validation_hook_keep_their_modes(call, hook):
    def change(self):
        if self.current_epoch in (0, 2) and not self.trainer.sanity_checking:
            call(freezable.unfreeze if self.current_epoch else freezable.freeze, self)

    model = type("OnAPlateau", (Task,), {hook: change})()
    model.head.drop = nn.Dropout().eval()  # which must stay so
    fit(model)
    assert by_epoch(model) == [
        (HEAD | ENCODER, False),
        *[(HEAD, True)] * 2,
        (HEAD | ENCODER, False),
    ]
    assert model.seen[3, 0] == model.seen[0, 0]


@pytest.mark.slow
def test_a_release_in_a_validation_hook_as_the_first_call_on_the_whole_module():
    """Only a new process has not yet met the class."""
    script = """
        import lightning, logging
        logging.disable()

        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.body, self.head = torch.nn.BatchNorm1d(1), torch.nn.Linear(1, 1)
                freezable.freeze(self.body)

            def validation_step(self, _):
                pass

            def on_validation_epoch_end(self):
                freezable.unfreeze(self.body)

        model = Model()
        trainer = lightning.Trainer(accelerator="cpu", barebones=True)
        trainer.validate(model, [0], verbose=False)
        print(model.body.training)
    """
    assert run_script(script).strip() == "True"


def test_the_modules_own_hooks_can_keep_the_freeze_state(tmp_path):
    class Saving(Staged):
        def on_save_checkpoint(self, checkpoint):
            checkpoint["freezes"] = freezable.freeze_state(self)

        def on_load_checkpoint(self, checkpoint):
            freezable.load_freeze_state(self, checkpoint["freezes"])

    stopped, whole, resumed = Saving(), Saving(), Saving()
    fit(stopped, max_epochs=3).save_checkpoint(tmp_path / "last.ckpt")
    fit(whole)
    fit(resumed, checkpoint=tmp_path / "last.ckpt")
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
        "Clears leftover gradients, which could move frozen weights": no_momentum,
        "Freezes can be nested": nests,
    }
    readme = (Path(__file__).parents[3] / "README.md").read_text(encoding="utf-8")
    assert f"| | {' | '.join(contenders)} |" in readme
    for claim, check in rows.items():
        results = [
            check(nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)), *pair)
            for pair in contenders.values()
        ]
        assert f"| {claim} | {' | '.join('yes' if r else 'no' for r in results)} |" in readme


def test_the_migration_from_toggle_optimizer():
    class Toggling(Task):
        def configure_optimizers(self):
            return [torch.optim.SGD(part.parameters()) for part in (self.head, self.encoder.fc)]

        def training_step(self, _):
            with self.toggled_optimizer(self.optimizers()[0]):
                theirs = observe(self)
            with self.as_frozen(self.encoder.fc, eval=False):
                self.seen[0] = theirs, observe(self)

    model = Toggling()
    model.automatic_optimization = False
    fit(model, max_epochs=1, accumulate_grad_batches=1)
    theirs, ours = model.seen[0]
    assert theirs == ours
    assert "encoder.norm.weight" in ours[0]
