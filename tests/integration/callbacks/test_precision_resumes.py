"""Upcast runs that are killed in each stage resume bit for bit, also on two DDP ranks."""

import functools

import lightning
import pytest
import torch
import transformers
from lightning.pytorch.callbacks import ModelCheckpoint
from support import staged_runs as runs
from support.kills import Restarts, reached, run_killed
from support.models import assert_equal, weights

import freezable
import freezable.lightning
import freezable.transformers

scenario = Restarts(__file__)
#: Each stage freezes what the one before has trained. The last one returns to an earlier part.
STAGES = {0: "lm_head", 2: "model.layers[-1], model.embed_tokens", 4: "lm_head, model.norm"}
TRAINED = ("lm_head", "model.layers.2", "model.embed_tokens", "model.norm")


def warm_up(step):
    """With a rate of zero at first, there is optimizer state for weights that have not moved."""
    return min(step, 1)


def loss_of(model, seed):
    torch.manual_seed(seed)
    ids = torch.randint(32, (2, 6))
    return model(ids, labels=ids).loss


def plain_loop(folder):
    model, schedule, first = runs.llama().bfloat16(), freezable.FreezeSchedule(STAGES), 0
    schedule.apply(model, 0)
    freezable.upcast_trainable(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    if (file := folder / "checkpoint.pt").exists():
        saved = torch.load(file)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        first = saved["step"]
    for step in range(first, 6):
        reached(step)
        schedule.apply(model, step)
        with torch.autocast("cpu", torch.bfloat16):
            loss = loss_of(model, step)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
        torch.save({**state, "step": step + 1}, file)
    return weights(model)


class Killer(transformers.TrainerCallback):
    def on_step_begin(self, args, state, control, **kwargs):
        reached(state.global_step)


def under_trainer(folder, lora=False):
    model = runs.llama(lora).bfloat16()
    stages = {0: "*.layers[-1]", 2: "*.layers[:2]"} if lora else STAGES
    callback = freezable.transformers.FreezeCallback(stages, unit="step", upcast=True)
    arguments = {"bf16": True, "learning_rate": 1e-4, "save_strategy": "steps", "save_steps": 1}
    trainer = runs.make_trainer(model, folder, callback, Killer(), arguments=arguments)
    trainer.train(any(folder.glob("checkpoint-*")) or None)
    return weights(model)


class Task(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.llama = runs.llama().bfloat16()

    def training_step(self, _, index):
        reached(self.global_step)
        return loss_of(self.llama, 100 * self.global_rank + 10 * self.global_step + index)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW([p for p in self.parameters() if p.requires_grad], lr=1e-4)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, warm_up)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def under_lightning(folder):
    task, saved = Task(), sorted(folder.glob("*.ckpt"))
    stages = {i: [f"llama.{part}" for part in parts.split(", ")] for i, parts in STAGES.items()}
    runs.fit(
        task,
        freezable.lightning.FreezeCallback(stages, unit="step", upcast=True, omit="llama"),
        ModelCheckpoint(folder, "{step}", save_top_k=-1),
        checkpoint=saved[-1] if saved else None,
        precision="bf16-mixed",
        max_epochs=6,
        accumulate_grad_batches=4,
    )
    return weights(task.llama)


RUNS = {
    "plain loop": (plain_loop, 1),
    "Trainer": (under_trainer, 1),
    "Lightning": (under_lightning, 1),
    "peft": (functools.partial(under_trainer, lora=True), 1),
    "Trainer on two ranks": (under_trainer, 2),
    "Lightning on two ranks": (under_lightning, 2),
}


@scenario(*RUNS)
def resumes(case):
    train, ranks = RUNS[case]
    whole = run_killed(train, ranks=ranks)
    for result in (whole[-1], *run_killed(train, kills=[1, 3, 5], ranks=ranks)):
        assert_equal(result, whole[0])
    for name, value in whole[0].items():
        has_trained = "lora_" in name if case == "peft" else name.startswith(TRAINED)
        assert (value.dtype == torch.float32) == has_trained, name


@pytest.mark.slow
@pytest.mark.parametrize("name", scenario.names)
def test_killed(name):
    scenario.check(name)


if __name__ == "__main__":
    scenario.main()
