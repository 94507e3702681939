"""A `Rotation` under both callbacks and under DDP, in processes that are killed."""

import functools

import lightning
import pytest
import torch
import torch.distributed as dist
import transformers
from lightning.pytorch.callbacks import ModelCheckpoint
from support import staged_runs as runs
from support.kills import Restarts, reached, run_killed
from support.models import assert_equal, weights
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel as DDP

import freezable
import freezable.lightning
import freezable.transformers
from freezable._training.distributed.reducer import reduced_parameters

scenario = Restarts(__file__)


def rotation(prefix=""):
    return freezable.Rotation(f"{prefix}model.layers", every=2, always=f"{prefix}lm_head")


def loss_of(model, seed):
    torch.manual_seed(seed)
    ids = torch.randint(32, (2, 6))
    return model(ids, labels=ids).loss


def check_memory(model, optimizer, wrapper):
    """Only one layer and the head have float32, gradients, state, and a place in DDP's buckets."""
    trains = {param for param in model.parameters() if param.requires_grad}
    assert len(trains) == 10
    assert {param for param in model.parameters() if param.dtype == torch.float32} == trains
    assert {param for param in model.parameters() if param.grad is not None} == trains
    assert set(optimizer.state) <= trains
    if dist.is_initialized():
        assert set(reduced_parameters(wrapper)) == trains


def plain_loop(folder):
    model, turns, rank = runs.llama().bfloat16(), rotation(), dist.get_rank()
    wrapper = DDP(model, find_unused_parameters=True)
    optimizer, file = torch.optim.AdamW(model.parameters()), folder / "last.pt"
    last, *states = torch.load(file) if file.exists() else [-1]
    turns.apply(wrapper, max(last, 0), optimizer)
    freezable.upcast_trainable(model)
    for part, state in zip((model, optimizer), states):
        part.load_state_dict(state)
    for step in range(last + 1, 6):
        reached(step)
        turns.apply(wrapper, step, optimizer)
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16):
            loss = loss_of(wrapper, 10 * step + rank)
        loss.backward()
        optimizer.step()
        check_memory(model, optimizer, wrapper)
        if rank == 0:
            torch.save((step, model.state_dict(), optimizer.state_dict()), file)
    return weights(model)


def under_trainer(folder, checkpointing=False):
    class Watcher(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **kwargs):
            reached(state.global_step)

        def on_optimizer_step(self, args, state, control, model, optimizer, **kwargs):
            check_memory(model, optimizer, trainer.model_wrapped)

    model = runs.llama().bfloat16()
    if checkpointing:
        model.gradient_checkpointing_enable()
    callback = freezable.transformers.FreezeCallback(rotation(), unit="step", upcast=True)
    arguments = {"bf16": True, "learning_rate": 1e-3, "save_strategy": "steps", "save_steps": 1}
    trainer = runs.make_trainer(model, folder, callback, Watcher(), arguments=arguments)
    trainer.train(any(folder.glob("checkpoint-*")) or None)
    return weights(model)


class Task(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.llama = runs.llama().bfloat16()

    def training_step(self, _, index):
        reached(self.global_step)
        return loss_of(self.llama, 100 * self.global_rank + 10 * self.global_step + index)

    def on_before_optimizer_step(self, optimizer):
        check_memory(self, optimizer, self.trainer.model)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW([p for p in self.parameters() if p.requires_grad])
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 8)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def under_lightning(folder):
    task, saved = Task(), sorted(folder.glob("*.ckpt"))
    runs.fit(
        task,
        freezable.lightning.FreezeCallback(rotation("llama."), unit="step", upcast=True),
        ModelCheckpoint(folder, "{step}", save_top_k=-1),
        checkpoint=saved[-1] if saved else None,
        precision="bf16-mixed",
        max_epochs=6,
        accumulate_grad_batches=4,
    )
    return weights(task.llama)


RUNS = {
    "plain loop on two ranks": (plain_loop, 2),
    "Trainer with checkpointing": (functools.partial(under_trainer, checkpointing=True), 1),
    "Trainer on two ranks": (under_trainer, 2),
    "Lightning on two ranks": (under_lightning, 2),
}


@scenario(*RUNS)
def resumes_between_two_turns_and_in_one(case):
    train, ranks = RUNS[case]
    whole, base = run_killed(train, ranks=ranks), weights(runs.llama().bfloat16())
    for result in (whole[-1], *run_killed(train, kills=[2, 3], ranks=ranks)):
        assert_equal(result, whole[0])
    for name in filter(lambda name: "proj" in name or "embed" in name, base):
        assert (whole[0][name] != base[name]).any() == ("proj" in name), name


def with_sharding(folder):
    model, turns = runs.llama(), rotation()
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW)
    for step in range(3):
        turns.apply(model, step, optimizer)
        loss_of(model, step).backward()
        optimizer.step()
    assert {param.requires_grad for param in optimizer.optim.state} == {True}
    fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    with pytest.raises(freezable.FreezableError, match="cannot free what fully_shard keeps"):
        rotation().apply(model, 0, torch.optim.AdamW(model.parameters()))


@scenario()
def sharded_state_is_dropped_and_sharded_weights_are_refused():
    run_killed(with_sharding, ranks=2)


@pytest.mark.slow
@pytest.mark.parametrize("name", scenario.names)
def test_in_processes(name):
    scenario.check(name)


if __name__ == "__main__":
    scenario.main()
