"""The callbacks' `upcast=` and their warning, and upcasts beside quantised weights."""

import bitsandbytes
import pytest
import torch
import torchao.quantization as ao
import transformers
from lightning.pytorch.callbacks import (
    LearningRateFinder,
    StochasticWeightAveraging,
    WeightAveraging,
)
from support.models import assert_equal, weights
from support.staged_runs import Task, fit, llama, make_trainer
from torch import nn
from torch.utils.data import DataLoader
from torchao.optim import _AdamW

import freezable
from freezable import FreezableError, FreezableWarning
from freezable.lightning import FreezeCallback as ForLightning
from freezable.transformers import FreezeCallback as ForTrainer

pytestmark = pytest.mark.filterwarnings(
    "ignore:::lightning",
    "ignore:::transformers",
    "ignore:.*pin_memory",
    "ignore:.*LeafSpec",  # pytest.warns repeats these two as if they came from elsewhere
    "ignore:.*in eval mode at the start",
    "error::freezable.FreezableWarning",
)
LAYERS = {0: "lm_head", 2: "lm_head, model.layers[-1]"}
SHORT = {"max_steps": 3, "eval_strategy": "no", "bf16": True}


class ByHand(transformers.TrainerCallback):
    def on_step_begin(self, args, state, control, model, **kwargs):
        for param in model.parameters():
            if param.requires_grad:
                param.data = param.data.float()


def test_trainer_matches_an_upcast_by_hand(tmp_path):
    ours, by_hand = llama().bfloat16(), llama().bfloat16()
    callback = ForTrainer(LAYERS, unit="step", upcast=True)
    trainer = make_trainer(ours, tmp_path, callback, arguments=SHORT)
    assert {param.dtype for param in ours.parameters()} == {torch.bfloat16}
    trainer.train()
    trainer = make_trainer(
        by_hand, tmp_path, ForTrainer(LAYERS, unit="step"), ByHand(), arguments=SHORT
    )
    with pytest.warns(FreezableWarning, match="'lm_head.weight' in bfloat16.*upcast=True") as seen:
        trainer.train()
    assert len([w for w in seen if w.category is FreezableWarning]) == 1
    assert_equal(weights(ours), weights(by_hand))


def test_only_optimizers_that_round_to_nearest_get_the_warning(tmp_path):
    def begin(kind, **options):
        model = llama().bfloat16()
        optimizer = kind([{"params": model.parameters(), "is_master_rank": True}], **options)
        callback = ForTrainer(LAYERS, unit="step")
        trainer = make_trainer(model, tmp_path, callback)
        wrapped = trainer.accelerator.prepare(optimizer)
        callback.on_train_begin(trainer.args, trainer.state, None, model=model, optimizer=wrapped)

    begin(_AdamW, bf16_stochastic_round=True)
    for kind in (torch.optim.AdamW, bitsandbytes.optim.AdamW8bit, transformers.Adafactor):
        with pytest.warns(FreezableWarning, match="no master weights"):
            begin(kind)


def test_trainer_without_autocast_is_warned(tmp_path):
    callback = ForTrainer(LAYERS, unit="step", upcast=True)
    trainer = make_trainer(llama().bfloat16(), tmp_path, callback)
    with pytest.raises(FreezableWarning, match="needs autocast.* bf16=True"):
        trainer.train()


@pytest.mark.slow
def test_a_resume_with_model_init_is_refused_unless_that_upcasts(tmp_path):
    def run(checkpoint, upcasts):
        def model_init():
            model = llama().bfloat16()
            if upcasts:
                freezable.upcast_trainable(model)
            return model

        callback = ForTrainer(LAYERS, unit="step", upcast=True)
        arguments = {**SHORT, "save_strategy": "steps", "save_steps": 2}
        trainer = make_trainer(None, tmp_path, callback, arguments=arguments, model_init=model_init)
        trainer.train(checkpoint and f"{tmp_path}/{checkpoint}")
        return weights(trainer.model)

    whole = run(None, False)
    with pytest.raises(FreezableError, match="inside model_init"):
        run("checkpoint-2", False)
    assert_equal(run("checkpoint-2", True), whole)


class HalfTask(Task):
    """It freezes a part while the callback has every stage released."""

    def __init__(self):
        super().__init__()
        self.bfloat16()
        self.dtypes = []

    def setup(self, stage):
        self.teacher.freeze()

    def configure_optimizers(self):
        self.dtypes.append({param.dtype for param in self.parameters()})
        return super().configure_optimizers()


@pytest.mark.parametrize("stages", [{0: "head", 9: "*"}, None])
def test_lightning_upcasts_only_what_trains(stages):
    task = HalfTask() if stages else HalfTask().freeze("encoder")
    callback = ForLightning(stages, unit=stages and "epoch", upcast=True)
    fit(task, callback, precision="bf16-mixed", max_epochs=1)
    assert task.dtypes == [{torch.bfloat16}]
    upcast = [name for name, p in task.named_parameters() if p.dtype == torch.float32]
    assert upcast == ["head.fc.weight", "head.fc.bias"]


def test_lightning_warns_of_bfloat16_and_refuses_to_undo_the_upcast():
    with pytest.warns(FreezableWarning, match="precision='bf16-mixed'"):
        fit(HalfTask(), ForLightning({0: "head"}, unit="step"), precision="bf16-true", max_epochs=1)
    with pytest.raises(FreezableError, match="pass precision='bf16-mixed'"):
        fit(HalfTask(), ForLightning(upcast=True), precision="bf16-true")


def test_quantised_weights_are_left_alone():
    packed = bitsandbytes.nn.Linear4bit(64, 64, bias=False, quant_storage=torch.bfloat16).to("cpu")
    model = nn.Sequential(nn.Linear(64, 64, dtype=torch.bfloat16))
    ao.quantize_(model, ao.Int8WeightOnlyConfig())
    model.append(packed)
    assert packed.weight.quant_state
    model.requires_grad_(True)
    freezable.upcast_trainable(model)
    dtypes = [param.dtype for param in model.parameters()]
    assert dtypes == [torch.bfloat16, torch.float32, torch.bfloat16]


def test_the_rate_finder_sweeps_with_the_upcast(tmp_path):
    class Swept(HalfTask):
        lr = 0.05

        def training_step(self, _, index):
            seen.add(self.head.fc.weight.dtype)
            return self.loss()

    seen, callback = set(), ForLightning({0: "head"}, unit="step", upcast=True)
    finder = LearningRateFinder(num_training_steps=2, update_attr=False)
    fit(Swept(), callback, finder, precision="bf16-mixed", max_epochs=1, default_root_dir=tmp_path)
    assert seen == {torch.float32}


@pytest.mark.parametrize("averaging", [WeightAveraging, lambda: StochasticWeightAveraging(0.01)])
def test_weight_averaging_is_refused_and_the_remedy_averages_in_float32(averaging):
    def train(model, upcast):
        callback = ForLightning({0: "head"}, unit="epoch", upcast=upcast)
        fit(model, callback, averaging(), precision="bf16-mixed")

    with pytest.raises(FreezableError, match="Averaging copies the model before upcast=True"):
        train(model := HalfTask(), True)
    model.head.float()
    train(model, False)
    assert not torch.equal(model.head.fc.weight, model.head.fc.weight.bfloat16().float())


def test_lightning_evaluates_a_checkpoint_as_it_was_saved(tmp_path):
    callback = ForLightning({0: "head"}, unit="epoch", upcast=True)
    trainer = fit(model := HalfTask(), callback, precision="bf16-mixed")
    trainer.save_checkpoint(file := tmp_path / "last.ckpt")
    trainer.validate(built := HalfTask(), DataLoader(range(1)), ckpt_path=file, verbose=False)
    assert_equal(weights(built), weights(model))


def test_trainer_generates_with_an_encoder_that_is_upcast(tmp_path):
    sizes = {"encoder_layers": 2, "decoder_layers": 1, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
    config = transformers.MBartConfig(vocab_size=8, d_model=16, decoder_start_token_id=0, **sizes)
    model = transformers.MBartForConditionalGeneration(config).bfloat16()
    args = transformers.Seq2SeqTrainingArguments(
        tmp_path, max_steps=1, bf16=True, use_cpu=True, predict_with_generate=True
    )
    data = [{"input_ids": [3, 4, 2], "labels": [5, 6, 2]}]
    callback = ForTrainer({0: "model.encoder.layers[-1]"}, unit="step", upcast=True)
    trainer = transformers.Seq2SeqTrainer(model, args, train_dataset=data, callbacks=[callback])
    trainer.train()
    assert trainer.predict(data).predictions[:, 0].tolist() == [config.decoder_start_token_id]
    freezable.upcast_trainable(model).remove()
    assert "generate" not in vars(model)


def test_autocast_from_accelerates_launcher_counts(tmp_path, monkeypatch):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "bf16")
    callback, arguments = ForTrainer(LAYERS, unit="step", upcast=True), {**SHORT, "bf16": False}
    make_trainer(model := llama().bfloat16(), tmp_path, callback, arguments=arguments).train()
    assert model.lm_head.weight.dtype == torch.float32
