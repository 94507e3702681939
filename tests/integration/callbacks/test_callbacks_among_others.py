"""The callbacks beside the trainers' other features, and with programs that have changed."""

import contextlib
import logging
import re
import warnings

import lightning
import pytest
import pytorch_lightning
import torch
from lightning.pytorch import callbacks
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.tuner import Tuner
from support.models import ENCODER, HEAD, Encoder, Net, assert_equal, observe, trainable, weights
from support.staged_runs import QUIET, Spy, Task, fit, llama, make_trainer
from torch.utils.data import DataLoader
from transformers.trainer_pt_utils import LayerWiseDummyOptimizer

import freezable
from freezable import FreezableError, FreezableWarning, FreezeSchedule
from freezable.lightning import FreezeCallback as ForLightning
from freezable.transformers import FreezeCallback as ForTrainer

pytestmark = pytest.mark.filterwarnings(
    "ignore:::lightning", "ignore:::pytorch_lightning", "ignore:::transformers"
)
STAGES = {0: "head", 2: "*"}
LAYERS = {0: "lm_head", 2: "lm_head, model.layers[-1]"}


def staged(**options):
    return ForLightning(STAGES, unit="epoch", **options)


def bare_trainer(folder, *given, package=lightning, **options):
    options = {"accelerator": "cpu", "enable_checkpointing": False, **QUIET, **options}
    return package.Trainer(default_root_dir=folder, callbacks=list(given), **options)


class Whole(Task):
    """Its optimizer has every parameter, so it fits a checkpoint whatever is frozen."""

    batch_size = 1

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.05)

    def train_dataloader(self):
        return DataLoader(range(4), batch_size=self.batch_size)


@contextlib.contextmanager
def warns_once(pattern):
    """Unlike `pytest.warns`, this leaves Lightning's own warnings to the filters."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", FreezableWarning)
        yield
    (warning,) = caught
    assert re.search(pattern, str(warning.message))


@pytest.fixture
def lines(caplog):
    logger = logging.getLogger("lightning.pytorch")
    caplog.set_level(logging.INFO, logger.name)
    logger.addHandler(caplog.handler)
    yield lambda word: [r.getMessage() for r in dict.fromkeys(caplog.records) if word in r.msg]
    logger.removeHandler(caplog.handler)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """From the end of the first epoch of the last stage."""
    folder = tmp_path_factory.mktemp("saved")
    fit(Whole(), staged(), ModelCheckpoint(folder, "last"), max_epochs=3)
    return folder / "last.ckpt"


def test_the_options_reach_the_schedule(tmp_path):
    options = {"exclude": "*.bias", "eval": False, "partial": False}
    fit(model := Whole().requires_grad_(False), staged(**options), max_epochs=1)
    assert model.seen[0, 0] == ({"head.fc.weight"}, set())
    options["exclude"], spy = "*.mlp", Spy()
    callback = ForTrainer({0: "model.layers[0]"}, unit="step", **options)
    model = llama().requires_grad_(False)
    make_trainer(model, tmp_path, callback, spy, arguments={"max_steps": 1}).train()
    assert spy.seen[0] == (set(freezable.select(model, "model.layers[0]", exclude="*.mlp")), set())


@pytest.mark.parametrize("option", [{"exclude": "head"}, {"eval": False}, {"partial": False}])
def test_options_that_would_have_no_effect_are_refused(option):
    (name,) = option
    for callback in (ForLightning, ForTrainer):
        with pytest.raises(FreezableError, match=rf"Write FreezeSchedule\(\.\.\., {name}=...\)"):
            callback(FreezeSchedule(STAGES), unit="epoch", **option)
    with pytest.raises(FreezableError, match=f"no stages for '{name}'"):
        ForLightning(**option)


def test_a_stage_that_releases_nothing_warns_and_the_log_shows_it(lines):
    model = Whole()
    model.encoder.requires_grad_(False)
    with warns_once("releases nothing more"):
        fit(model, staged())
    assert lines("From epoch") == [
        f"From epoch {n}: 20 parameters train, 56 are frozen" for n in (0, 2)
    ]


@pytest.mark.parametrize(
    "stop",
    [
        freezable.freeze,
        lambda part: part.requires_grad_(False),
        lambda part: freezable.freeze(part, "weight[:2]"),
    ],
)
def test_a_resume_that_lifts_a_new_freeze_warns_and_the_remedy_works(stop, checkpoint, lines):
    stop((model := Whole()).encoder.fc)
    with warns_once("frozen 'encoder.fc.weight'.*exclude="):
        fit(model, staged(), checkpoint=checkpoint)
    (line,) = lines("freeze state")
    assert line.startswith("The checkpoint's freeze state releases 'encoder.fc.weight'")
    stop((model := Whole()).encoder.fc)
    fit(model, staged(exclude="encoder.fc"), checkpoint=checkpoint)
    assert not trainable(model.encoder.fc)


def test_a_resume_that_lets_frozen_statistics_move_warns_and_the_remedy_works(checkpoint):
    class Mended(Whole):
        def on_train_batch_start(self, *_):
            freezable.freeze_stats(self.encoder)

    freezable.freeze_stats((model := Whole()).encoder)
    with warns_once("frozen 'encoder.norm'.*Call freeze_stats in on_train_batch_start"):
        fit(model, staged(), checkpoint=checkpoint)
    fit(mended := Mended(), staged(), checkpoint=checkpoint)
    saved = torch.load(checkpoint)["state_dict"]["encoder.norm.running_mean"]
    assert torch.equal(mended.encoder.norm.running_mean, saved)
    assert not torch.equal(model.encoder.norm.running_mean, saved)


def test_a_resume_logs_that_as_many_other_rows_are_frozen(tmp_path, lines):
    saving = ModelCheckpoint(tmp_path, "last")
    fit(Whole().freeze("head.fc.weight[:2]"), ForLightning(), saving, max_epochs=1)
    fit(Whole().freeze("head.fc.weight[2:]"), ForLightning(), checkpoint=tmp_path / "last.ckpt")
    (line,) = lines("freeze state")
    assert line.endswith("releases 'head.fc.weight', and freezes 'head.fc.weight'")


def test_a_resume_is_quiet_about_a_freeze_that_a_stage_lifts(checkpoint, lines):
    fit(model := Whole().freeze("encoder"), staged(), checkpoint=checkpoint)
    assert (trainable(model), lines("freeze state")) == (HEAD | ENCODER, [])


def test_with_no_stages_a_resume_logs_what_it_changes(checkpoint, lines):
    model = Whole().train_only("encoder, teacher.fc.bias, head.fc.weight")
    fit(model, ForLightning(), checkpoint=checkpoint)
    assert lines("freeze state") == [
        "The checkpoint's freeze state releases 'head.fc.bias', and freezes 'teacher.fc.bias'"
    ]


def test_a_model_that_lacks_a_part_of_the_checkpoint_or_has_another(checkpoint, tmp_path, lines):
    class Student(Whole):
        test_step = Task.validation_step

        def loss(self):
            pass

    model = Student().freeze("head")
    del model.teacher
    model.critic, model.strict_loading = Encoder().freeze(), False
    bare_trainer(tmp_path, staged()).test(model, DataLoader(range(1)), checkpoint, verbose=False)
    flags, in_eval = observe(model.train())
    assert (flags, in_eval) == (
        HEAD | ENCODER,
        {"critic", "critic.fc", "critic.norm", "critic.drop"},
    )
    assert len(lines("lacks 'critic.fc.weight'")) == 1


def test_a_damaged_freeze_state_is_still_refused(checkpoint, tmp_path):
    saved = torch.load(checkpoint)
    del saved["freezable"]["modules"]
    torch.save(saved, tmp_path / "damaged.ckpt")
    with pytest.raises(FreezableError, match="damaged"):
        fit(Whole(), staged(), checkpoint=tmp_path / "damaged.ckpt")


def test_a_checkpoint_of_a_pruned_model_is_validated_and_resumed(tmp_path):
    pruning = callbacks.ModelPruning("l1_unstructured", parameter_names=["weight"], amount=0.1)
    fit(Whole(), staged(), pruning, ModelCheckpoint(tmp_path, "last"), max_epochs=1)
    trainer, file = bare_trainer(tmp_path, staged()), tmp_path / "last.ckpt"
    trainer.validate(model := Whole(), DataLoader(range(1)), file, verbose=False)
    assert trainable(model) == HEAD
    fit(model := Whole(), staged(), checkpoint=file, max_epochs=2)
    assert trainable(model) == HEAD


@pytest.mark.parametrize("order", [list, reversed])
@pytest.mark.parametrize("how", ["stage", "freeze_stats"])
def test_weight_averaging_keeps_held_statistics(how, order):
    model = Whole()
    for norm in (model.encoder.norm, model.teacher.norm):
        norm.running_mean.fill_(3), norm.running_var.fill_(4), norm.num_batches_tracked.fill_(5)
    # The second stage is due in the epoch that averaging adds, in which nothing trains.
    ours = staged() if how == "stage" else ForLightning()
    before = weights(model if how == "stage" else freezable.freeze_stats(model))
    averaging = callbacks.StochasticWeightAveraging(0.01, swa_epoch_start=1)
    fit(model, *order([ours, averaging]), max_epochs=2)
    assert (2, 0) in model.seen
    moved = {name for name, value in weights(model).items() if not value.equal(before[name])}
    assert moved == (HEAD if how == "stage" else HEAD | ENCODER)


def test_weight_averaging_keeps_held_statistics_without_our_callback():
    model = Whole()
    model.encoder.norm.running_mean.fill_(5)
    before = weights(freezable.freeze(model.encoder))
    fit(model, callbacks.StochasticWeightAveraging(0.01, swa_epoch_start=1), max_epochs=2)
    assert_equal(weights(model.encoder), before)


def test_weight_averaging_still_renews_the_other_statistics():
    def run(*ours):
        averaging = callbacks.StochasticWeightAveraging(0.01, swa_epoch_start=1)
        fit(model := Whole(), *ours, averaging, max_epochs=2)
        return weights(model.encoder)

    assert_equal(run(ForLightning()), run())


def test_the_rate_is_found_for_the_first_stage_and_the_batch_size_for_all(tmp_path):
    model, trainer = Whole(), bare_trainer(tmp_path, staged(), max_epochs=3, limit_val_batches=0)
    Tuner(trainer).lr_find(model, num_training=3, update_attr=False)
    assert [flags for flags, _ in model.seen.values()] == [HEAD] * 3
    model.seen.clear()
    Tuner(trainer).scale_batch_size(model, max_trials=1)
    assert model.seen[0, 0][0] == HEAD | ENCODER
    trainer.fit(model)
    assert [model.seen[epoch, 0][0] for epoch in range(3)] == [HEAD, HEAD, HEAD | ENCODER]


def test_both_finders_as_callbacks(tmp_path):
    class Noting(Whole):
        def training_step(self, *arguments):
            seen.append(trainable(self))
            return self.loss()

    seen, rate = [], callbacks.LearningRateFinder(num_training_steps=2, update_attr=False)
    finders = callbacks.BatchSizeFinder(max_trials=1, steps_per_trial=1), rate
    bare_trainer(tmp_path, staged(), *finders, max_steps=1, limit_val_batches=0).fit(Noting())
    assert seen == [HEAD | ENCODER, HEAD, HEAD, HEAD]


def test_a_finder_does_not_cost_the_freezes_of_on_train_start(tmp_path):
    class Early(Whole):
        def on_train_start(self):
            self.freeze("encoder")

    finder = callbacks.LearningRateFinder(num_training_steps=2, update_attr=False)
    trainer = bare_trainer(tmp_path, ForLightning(), finder, max_steps=1, limit_val_batches=0)
    trainer.fit(model := Early())
    assert trainable(model) == HEAD
    assert trainable(model.unfreeze()) == HEAD | ENCODER


def step_in_backward(params):
    """As `Trainer` sets up its layer-wise optimizers."""
    optimizers = {param: torch.optim.SGD([param], lr=0.1) for param in params}
    for param in (param for param in optimizers if param.requires_grad):
        param.register_post_accumulate_grad_hook(
            lambda p: optimizers[p].step() or optimizers[p].zero_grad()
        )
    return LayerWiseDummyOptimizer(optimizers)


class OnCopies(torch.optim.SGD):
    def __init__(self, params):
        self.copies = {param: param.detach().clone() for param in params}
        super().__init__(self.copies.values())

    def step(self, closure):
        closure()
        for param, copy in self.copies.items():
            if param.grad is not None:
                param.data.copy_(copy.sub_(param.grad))
                param.grad = None


@pytest.mark.parametrize("build", [step_in_backward, OnCopies])
def test_lightning_with_an_optimizer_that_keeps_its_parameters_elsewhere(build):
    class Elsewhere(Task):
        def configure_optimizers(self):
            optimizer = build(self.part.parameters() if "part" in vars(self) else self.parameters())
            if build is step_in_backward:
                optimizer.step = lambda closure: closure()
            return optimizer

    fit(model := Elsewhere(), staged(), max_epochs=3)
    assert not model.encoder.fc.weight.equal(Task().encoder.fc.weight)
    model = Elsewhere()
    vars(model)["part"] = model.head
    with pytest.raises(FreezableError, match="trains 'encoder.fc.weight'.*no optimizer"):
        fit(model, staged())


def test_trainer_with_a_layer_wise_optimizer(tmp_path):
    def train(model):
        optimizer = step_in_backward(model.parameters())
        optimizers = optimizer, torch.optim.lr_scheduler.ConstantLR(optimizer)
        callback, arguments = ForTrainer(LAYERS, unit="step"), {"max_steps": 3}
        make_trainer(model, tmp_path, callback, optimizers=optimizers, arguments=arguments).train()

    before = weights(model := llama())
    train(model)
    moved = {name for name, value in weights(model).items() if not value.equal(before[name])}
    assert moved == set(freezable.select(model, LAYERS[2]))
    with pytest.raises(FreezableError, match="'model.layers.2.*no optimizer"):
        train(freezable.freeze(llama(), "model"))  # these get no hook, so they would never move


def test_an_optimizer_of_another_model_is_still_refused(tmp_path):
    optimizers = torch.optim.SGD(llama().parameters()), None
    trainer = make_trainer(
        llama(), tmp_path, ForTrainer(LAYERS, unit="step"), optimizers=optimizers
    )
    with pytest.raises(FreezableError, match="no optimizer has them"):
        trainer.train()


def test_the_package_pytorch_lightning(tmp_path):
    class Old(pytorch_lightning.LightningModule):
        training_step, loss = Task.training_step, Task.loss
        configure_optimizers = Whole.configure_optimizers

    def run(epochs, **options):
        model = Old()
        model.seen = {}
        for name, part in Task().named_children():
            model.add_module(name, part)
        trainer = bare_trainer(tmp_path, staged(), package=pytorch_lightning, max_epochs=epochs)
        trainer.fit(model, DataLoader(range(2)), **options)
        trainer.save_checkpoint(tmp_path / "last.ckpt")
        return model

    whole, _ = run(3), run(1)
    assert [whole.seen[epoch, 0][0] for epoch in (1, 2)] == [HEAD, HEAD | ENCODER]
    assert_equal(weights(run(3, ckpt_path=tmp_path / "last.ckpt")), weights(whole))


@pytest.mark.parametrize("inner", [lambda model: model, torch.compile])
def test_a_fabric_wrapper_is_like_the_others(inner):
    plain, model = freezable.freeze(Net(), "encoder"), Net()
    wrapped = lightning.Fabric(accelerator="cpu").setup(inner(model))
    assert freezable.freeze(wrapped, "encoder").train() is wrapped
    assert observe(model) == observe(plain)
    assert freezable.freeze_state(wrapped) == freezable.freeze_state(plain)
    freezable.load_weights(wrapped, plain.state_dict())
    assert_equal(weights(model), weights(plain))
    assert not freezable.changed_state_dict(wrapped, freezable.fingerprint(plain))
    assert not freezable.freeze(wrapped).train().module.training
    assert freezable.unfreeze(wrapped).training


class Releases(lightning.Callback):
    def on_train_epoch_start(self, trainer, model):
        if trainer.current_epoch == 2:
            model.unfreeze("encoder")


@pytest.mark.parametrize("earlier", [Releases, staged])
def test_a_resume_keeps_what_an_earlier_callback_does_in_the_first_hook(tmp_path, earlier):
    saving = ModelCheckpoint(tmp_path, "{step}", save_top_k=-1)
    fit(whole := Whole().freeze("encoder"), earlier(), ForLightning(), saving)
    resumed = Whole().freeze("encoder")
    fit(resumed, earlier(), ForLightning(), checkpoint=tmp_path / "step=4.ckpt")
    assert trainable(resumed) == HEAD | ENCODER
    assert_equal(weights(resumed), weights(whole))
    assert "on_train_start" not in vars(resumed)


def test_a_resume_that_failed_to_start_leaves_the_next_run_alone(checkpoint):
    class Fails(lightning.Callback):
        def on_train_start(self, *_):
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        fit(model := Whole(), ForLightning(), Fails(), checkpoint=checkpoint)
    fit(model.freeze("encoder"), max_epochs=1)
    assert trainable(model) == HEAD


@pytest.mark.parametrize(("accumulation", "step_of_epoch_2"), [(1, 8), (4, 2)])
def test_a_resume_with_another_batch_size_goes_by_the_trainers_epoch(
    tmp_path, accumulation, step_of_epoch_2
):
    def train(checkpoint=None, **arguments):
        callback, spy = ForTrainer(LAYERS, unit="epoch"), Spy()
        make_trainer(llama(), tmp_path, callback, spy, arguments=arguments).train(checkpoint)
        return spy.seen

    train(save_strategy="epoch")
    seen = train(tmp_path / "checkpoint-2", gradient_accumulation_steps=accumulation)
    in_last_stage = [step for step, (names, _) in seen.items() if names != {"lm_head.weight"}]
    assert in_last_stage[0] == step_of_epoch_2


def test_resuming_epochs_on_data_with_no_length_is_refused(tmp_path):
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter([{"input_ids": [1, 2, 3], "labels": [1, 2, 3]}] * 4)

    def train(unit, checkpoint=None):
        arguments = {"max_steps": 2, "save_strategy": "steps", "save_steps": 1}
        callback = ForTrainer(LAYERS, unit=unit)
        trainer = make_trainer(llama(), tmp_path, callback, arguments=arguments)
        trainer.train_dataset = Stream()
        trainer.train(checkpoint)

    train("epoch")
    train("step", tmp_path / "checkpoint-1")
    with pytest.raises(FreezableError, match="loses count of the epochs.*Use unit='step'"):
        train("epoch", tmp_path / "checkpoint-1")
