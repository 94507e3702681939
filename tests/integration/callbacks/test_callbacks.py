"""The callbacks for Lightning and Hugging Face's `Trainer`. The runs are in `staged_runs.py`."""

import doctest
import logging
import pickle

import pytest
import torch
import transformers
from lightning import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from support import staged_runs as runs
from support.models import ENCODER, HEAD, Head, assert_equal, observe, trainable, weights
from support.staged_runs import Task, fit, llama, make_trainer
from torch.utils.data import DataLoader

import freezable
from freezable import FreezableError, FreezeSchedule
from freezable.lightning import FreezeCallback as ForLightning
from freezable.transformers import FreezeCallback as ForTrainer

pytestmark = pytest.mark.filterwarnings(
    "ignore:::lightning", "ignore:::transformers", "ignore:::peft", "ignore:.*pin_memory"
)
STAGES = {0: "head", 2: "*"}
LAYERS = {0: "lm_head", 2: "lm_head, model.layers[-1]"}


@pytest.fixture
def logged(caplog):
    """Our lines. Neither library's logger passes its records on to the root."""

    def lines(name):
        logger = logging.getLogger(name)
        caplog.set_level(logging.INFO, name)
        logger.addHandler(caplog.handler)
        loggers.append(logger)
        return lambda: list(dict.fromkeys(r for r in caplog.records if "frozen" in r.getMessage()))

    loggers = []
    yield lines
    for logger in loggers:
        logger.removeHandler(caplog.handler)


@pytest.mark.parametrize("case", runs.LIGHTNING)
def test_lightning_resumes_bit_for_bit(case, tmp_path):
    runs.lightning_resumes(case, tmp_path)


@pytest.mark.parametrize("case", runs.TRAINER)
def test_trainer_resumes_bit_for_bit(case, tmp_path):
    runs.trainer_resumes(case, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("name", runs.scenario.names)
def test_on_two_ranks(name):
    runs.scenario.check(name)


@pytest.mark.parametrize(
    ("hook", "saving"),
    [
        ("on_train_epoch_start", {}),
        ("on_train_epoch_end", {}),
        ("on_train_epoch_end", {"save_on_train_epoch_end": False}),
        ("on_train_batch_start", {"every_n_train_steps": 1}),
    ],
)
def test_with_no_stages_a_resume_stacks_no_second_freeze(hook, saving, tmp_path):
    class ByHand(Task):
        def on_train_start(self):
            self.freeze("encoder")

    def unfreeze(self, batch=None, index=0):
        if self.global_step == 4 and index == 0:
            self.unfreeze("encoder")

    setattr(ByHand, hook, unfreeze)
    whole = runs.check_lightning_resumes(tmp_path, ByHand, ForLightning, **saving)
    assert [whole.seen[epoch, 0][0] for epoch in range(4)] == [HEAD] * 2 + [HEAD | ENCODER] * 2


def test_the_stages_outrank_a_freeze_in_on_train_start(tmp_path):
    class Early(Task):
        def on_train_start(self):
            self.freeze("encoder")

    whole = runs.check_lightning_resumes(
        tmp_path, Early, lambda: ForLightning({0: "*"}, unit="epoch")
    )
    assert whole.seen[0, 0][0] == HEAD | ENCODER


def test_freezes_are_restored_before_the_stage_is_applied(tmp_path):
    class Midway(Task):
        def on_train_epoch_end(self):
            if self.current_epoch == 0:
                self.encoder.norm.weight.requires_grad = False
                freezable.freeze(self.encoder.fc)

    whole = runs.check_lightning_resumes(
        tmp_path, Midway, lambda: ForLightning({0: "*", 2: "*.bias, head"}, unit="epoch")
    )
    assert trainable(whole) == HEAD | {"encoder.norm.bias"}


def test_validation_restores_the_freezes_and_applies_no_stage(tmp_path):
    trainer = fit(Task(), ForLightning(STAGES, unit="epoch"), max_epochs=1)
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    for checkpoint, expected in [(None, HEAD | ENCODER), (tmp_path / "last.ckpt", HEAD)]:
        model, callback = Task(), ForLightning({0: "encoder"}, unit="epoch")
        trainer = Trainer(accelerator="cpu", callbacks=[callback], **runs.QUIET)
        trainer.validate(model, DataLoader(range(1)), checkpoint, verbose=False)
        assert trainable(model) == expected


def test_a_checkpoint_from_before_the_callback_resumes(tmp_path):
    fit(Task(), ModelCheckpoint(tmp_path, "last"), max_epochs=1)
    fit(model := Task(), ForLightning(STAGES, unit="epoch"), checkpoint=tmp_path / "last.ckpt")
    assert [model.seen[epoch, 0][0] for epoch in (1, 2)] == [HEAD, HEAD | ENCODER]


@pytest.mark.parametrize("hook", ["setup", "configure_model"])
def test_layers_that_lightning_builds_late(hook):
    model = type("Late", (Task,), {hook: lambda self, stage=None: setattr(self, "head", Head())})()
    del model.head
    fit(model, ForLightning(STAGES, unit="epoch"))
    assert [model.seen[epoch, 0][0] for epoch in (1, 2)] == [HEAD, HEAD | ENCODER]


def test_lightning_releases_a_freeze_from_init_and_logs_each_change(logged):
    lines, summarised = logged("lightning.pytorch"), []

    class Frozen(Task):
        def on_fit_start(self):
            summarised.append(trainable(self))

    model = Frozen().freeze("head")
    model.encoder.freeze()
    schedule = FreezeSchedule({0: "head", 1: "head", 3: "encoder"}, exclude="*.bias")
    trainer = fit(model, pickle.loads(pickle.dumps(ForLightning(schedule, unit="epoch"))))
    assert len(trainer.optimizers[0].state) == 3
    assert summarised == [{"head.fc.weight"}]
    assert [record.getMessage() for record in lines()] == [
        "From epoch 0: 16 parameters train, 60 are frozen",
        "From epoch 3: 20 parameters train, 56 are frozen",
    ]


@pytest.mark.parametrize(
    ("stages", "message", "batches"),
    [
        (STAGES, "trains 'encoder.fc.weight'.*no optimizer has them.*param_groups", 0),
        (lambda epoch: "*" if epoch else "head", "'encoder.fc.weight'.*no optimizer", 4),
        ({0: "head", 3: "encodr"}, "Did you mean 'encoder'", 0),
    ],
)
def test_lightning_refuses_as_early_as_it_can(stages, message, batches):
    class HeadOnly(Task):
        def configure_optimizers(self):
            return torch.optim.SGD([freezable.flatten_params(self.head)])

    model = HeadOnly()
    with pytest.raises(FreezableError, match=message):
        fit(model, ForLightning(stages, unit="epoch"))
    assert len(model.seen) == batches


def test_trainer_keeps_its_own_optimizer_and_trains_as_the_loop_would(tmp_path, logged):
    class Loop(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, model, **kwargs):
            names = ("lm_head", "model.layers.2")[: 1 + (state.global_step >= 2)]
            for name, param in model.named_parameters():
                param.requires_grad = name.startswith(names)

    lines, plain, model = logged("transformers"), llama(), llama()
    make_trainer(plain, tmp_path, Loop()).train()
    callback = ForTrainer(FreezeSchedule(LAYERS, eval=False), unit="step")
    freezable.freeze(model, "model", eval=False)
    trainer = make_trainer(model, tmp_path, callback, arguments={"log_level": "info"})
    trainer.train()
    assert_equal(weights(model), weights(plain))
    groups = trainer.optimizer.param_groups
    found = [(g["initial_lr"], g["weight_decay"], len(g["params"])) for g in groups]
    assert found == [(0.02, 0.1, 8), (0.02, 0.0, 2)]
    assert [record.getMessage() for record in lines()] == [
        "From step 0: 256 parameters train, 1,656 are frozen",
        "From step 2: 720 parameters train, 1,192 are frozen",
    ]


@pytest.mark.parametrize("how", ["model_init", "add_callback", "twice"])
def test_other_ways_to_start_a_trainer(how, tmp_path):
    callback, spy = ForTrainer(LAYERS, unit="epoch"), runs.Spy()
    if how == "model_init":
        trainer = make_trainer(None, tmp_path, callback, spy, model_init=lambda: llama())
    else:
        trainer = make_trainer(llama(), tmp_path, spy)
        trainer.add_callback(callback)
    for _ in range(1 + (how == "twice")):
        trainer.train()
        for step, seen in spy.seen.items():
            assert seen == observe(freezable.train_only(llama(), LAYERS[2 * (step >= 4)]))


def test_an_epoch_that_ends_early_counts(tmp_path):
    class Short(runs.Spy):
        def on_step_end(self, args, state, control, **kwargs):
            control.should_epoch_stop = True

    make_trainer(llama(), tmp_path, ForTrainer(LAYERS, unit="epoch"), spy := Short()).train()
    assert [len(flags) for flags, _ in spy.seen.values()] == [1, 1, 10]


def test_trainer_refuses_an_optimizer_that_lacks_a_later_stage(tmp_path):
    model = llama()
    before, optimizers = weights(model), (torch.optim.SGD(model.lm_head.parameters()), None)
    trainer = make_trainer(model, tmp_path, ForTrainer(LAYERS, unit="step"), optimizers=optimizers)
    with pytest.raises(FreezableError, match="'model.layers.2.self_attn.q_proj.weight'.*no optim"):
        trainer.train()
    assert_equal(weights(model), before)


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: ForLightning(STAGES), FreezableError, "unit='epoch' or unit='step'"),
        (lambda: ForLightning(unit="epoch"), FreezableError, "no stages for `unit` to count"),
        (lambda: ForTrainer(STAGES, unit="steps"), FreezableError, "not unit='steps'"),
        (lambda: ForTrainer(STAGES, unit=1), TypeError, "`unit` must be str"),
        (lambda: ForTrainer(None, unit="step"), TypeError, "must map positions"),
    ],
)
def test_bad_arguments(build, error, message):
    with pytest.raises(error, match=message):
        build()


@pytest.mark.parametrize("module", [freezable.lightning, freezable.transformers])
def test_the_docstrings(module, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    failed, attempted = doctest.testmod(module)
    assert attempted
    assert not failed
