"""Staged runs under the real trainers, which work the same in one process and in several.

Each run saves as it goes, and is then resumed from its checkpoints with all objects made anew.
"""

import gc
import os
import sys
from pathlib import Path

import lightning
import peft
import torch
import torch.distributed as dist
import transformers
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader

import freezable
import freezable.lightning
import freezable.transformers
from support.models import Encoder, Head, assert_equal, observe, weights
from support.processes import Scenarios

scenario = Scenarios(__file__)
QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}


def ranks():
    return dist.get_world_size() if dist.is_initialized() else 1


def assert_ranks_agree(model):
    for param in model.parameters() if dist.is_initialized() else ():
        whole = param.full_tensor() if hasattr(param, "full_tensor") else param
        first = whole.detach().clone()
        dist.broadcast(first, 0)
        assert torch.equal(first, whole)


class Task(freezable.FreezableModule, lightning.LightningModule):
    """It has a frozen teacher, and notes its flags and modes in each batch."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.encoder, self.head, self.teacher = Encoder(), Head(), Encoder().freeze()
        self.seen = {}

    def loss(self):
        x = torch.randn(6, 4)
        return (self.head(self.encoder(x)) - self.teacher(x)).square().mean()

    def training_step(self, _, index):
        self.seen[self.current_epoch, index] = observe(self)
        torch.manual_seed(100 * self.global_rank + 10 * self.current_epoch + index)
        return self.loss()  # Lightning saves neither the random state nor the loader's position

    def validation_step(self, _):
        self.loss()

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW([p for p in self.parameters() if p.requires_grad], lr=0.05)
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 8)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def fit(model, *callbacks, checkpoint=None, **options):
    """Four epochs, each of two steps of two batches."""
    saves = any(isinstance(callback, ModelCheckpoint) for callback in callbacks)
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=ranks(),
        use_distributed_sampler=False,
        callbacks=list(callbacks),
        enable_checkpointing=saves,
        **{"max_epochs": 4, "accumulate_grad_batches": 2, **QUIET, **options},
    )
    trainer.fit(model, DataLoader(range(4)), DataLoader(range(1)), ckpt_path=checkpoint)
    assert_ranks_agree(model)
    return trainer


def check_lightning_resumes(folder, build, callback, **saving):
    whole = build()
    fit(whole, callback(), ModelCheckpoint(folder, "{step}", save_top_k=-1, **saving))
    checkpoints = sorted(Path(folder).glob("*.ckpt"))[:-1]
    assert len(checkpoints) >= 3
    for checkpoint in checkpoints:
        resumed = build()
        fit(resumed, callback(), checkpoint=checkpoint)
        assert resumed.seen
        assert resumed.seen.items() <= whole.seen.items()
        assert_equal(dict(resumed.named_parameters()), dict(whole.named_parameters()))
        if whole.global_rank == 0:  # whose statistics are the ones that count
            assert_equal(weights(resumed), weights(whole))
    return whole


def rotating(step):
    return ["head", "encoder.fc", "encoder.norm"][step // 2 % 3]


LIGHTNING = {
    "epochs": ({0: "head", 2: "head, encoder.norm", 3: "*"}, "epoch"),
    "steps": ({0: "head", 3: "encoder", 5: "*"}, "step"),
    "rotating": (rotating, "step"),
    "entries": ({0: "head.fc.weight[2:]", 1: "head.fc.weight[1:], encoder", 3: "*"}, "epoch"),
}


def lightning_resumes(case, folder):
    stages, unit = LIGHTNING[case]
    whole = check_lightning_resumes(
        folder,
        Task,
        lambda: freezable.lightning.FreezeCallback(stages, unit=unit),
        **({"every_n_train_steps": 1} if unit == "step" else {}),
    )
    assert len(whole.seen) == 16
    for (epoch, index), seen in whole.seen.items():
        position = epoch if unit == "epoch" else 2 * epoch + index // 2
        assert seen == observe(Task().train_only(stage_at(stages, position)))
    before = weights(Task())
    for name, value in weights(whole).items():
        assert torch.equal(value, before[name]) == name.startswith("teacher")


def stage_at(stages, position):
    if callable(stages):
        return stages(position)
    return stages[max(start for start in stages if start <= position)]


def llama(lora=False):
    torch.manual_seed(0)
    sizes = {"vocab_size": 32, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = transformers.LlamaConfig(num_hidden_layers=3, attention_dropout=0.1, **sizes)
    model = transformers.LlamaForCausalLM(config)
    if lora:
        config = peft.LoraConfig(r=2, target_modules=["q_proj"], lora_dropout=0.1)
        return peft.get_peft_model(model, config)
    return model


class Spy(transformers.TrainerCallback):
    def __init__(self):
        self.seen = {}

    def on_pre_optimizer_step(self, args, state, control, model, **kwargs):
        self.seen[state.global_step] = observe(model)


def make_trainer(model, folder, *callbacks, arguments=(), **options):
    """Three epochs, each of two steps of two batches."""
    tokens = torch.randint(32, (8 * ranks(), 6), generator=torch.Generator().manual_seed(0))
    data = [{"input_ids": ids, "labels": ids} for ids in tokens]
    defaults = {
        "num_train_epochs": 3,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "learning_rate": 0.02,
        "weight_decay": 0.1,
        "warmup_steps": 1,
        "eval_strategy": "steps",  # which comes before saving, and draws random numbers
        "eval_steps": 3,
        "save_strategy": "no",
        "use_cpu": True,
        "disable_tqdm": True,
        "dataloader_pin_memory": False,
    }
    args = transformers.TrainingArguments(folder, **{**defaults, **dict(arguments)})
    return transformers.Trainer(
        model, args, train_dataset=data, eval_dataset=data[:2], callbacks=list(callbacks), **options
    )


TRAINER = {
    "epochs": ({0: "lm_head", 1: "lm_head, model.layers[-1]", 2: "*"}, "epoch"),
    "rotating": (lambda step: f"lm_head, model.layers[{step // 2}]", "step"),
    "entries": ({0: "lm_head.weight[24:]", 3: "lm_head.weight[16:], model.norm"}, "step"),
    "peft": ({0: "*.layers[-1]", 3: "*.layers[-2:]"}, "step"),
}


def trainer_resumes(case, folder):
    stages, unit = TRAINER[case]

    def run(checkpoint=None, **arguments):
        model, spy = llama(lora=case == "peft"), Spy()
        callback = freezable.transformers.FreezeCallback(stages, unit=unit)
        arguments["ddp_find_unused_parameters"] = case == "epochs"
        trainer = make_trainer(model, folder, callback, spy, arguments=arguments)
        trainer.train(checkpoint)
        assert (trainer.model_wrapped is not model) == (ranks() > 1)
        assert_ranks_agree(model)
        return weights(model), spy.seen

    whole, seen = run(save_strategy="steps", save_steps=1)
    assert len(seen) == 6
    ever = set()
    for step, (flags, modes) in seen.items():
        stage = stage_at(stages, step if unit == "step" else step // 2)
        assert (flags, modes) == observe(freezable.train_only(llama(case == "peft"), stage))
        ever |= flags
    before = weights(llama(case == "peft"))
    assert {name for name in whole if not torch.equal(whole[name], before[name])} == ever
    for stop in (1, 3, 4):  # in each stage, inside an epoch and between two
        resumed, its_seen = run(f"{folder}/checkpoint-{stop}")
        assert its_seen == {step: seen[step] for step in range(stop, 6)}
        assert_equal(resumed, whole)


@scenario("epochs", "rotating", "entries")
def under_lightning(case):
    lightning_resumes(case, Path(sys.argv[1], f"lightning-{case}"))


@scenario("epochs", "rotating", "peft")
def under_trainer(case):
    trainer_resumes(case, Path(sys.argv[1], f"trainer-{case}"))


if __name__ == "__main__":
    # Both libraries take the process group as it is, once these say that there is one.
    os.environ.update(WORLD_SIZE="2")
    os.environ.update(LOCAL_WORLD_SIZE="2", TORCHELASTIC_RUN_ID="test")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    gc.freeze()  # each run collects garbage, which is slow with these libraries loaded
    scenario.main()
