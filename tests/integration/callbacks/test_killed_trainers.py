"""Staged runs under both trainers, killed once in each stage and resumed each time."""

import functools

import pytest
import torch.distributed as dist
import transformers
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from lightning.pytorch.strategies import ModelParallelStrategy
from support.kills import Restarts, reached, run_killed
from support.models import assert_equal, weights
from support.staged_runs import Task, fit, llama, make_trainer
from torch.distributed.fsdp import fully_shard
from transformers.trainer_utils import get_last_checkpoint

import freezable.lightning
import freezable.transformers

scenario = Restarts(__file__)


class Sharded(Task):
    def configure_model(self):
        for part in (self.encoder, self.head):
            fully_shard(part, mesh=self.device_mesh["data_parallel"])


def with_lightning(folder, build=Task, strategy=lambda: "auto"):
    """The second stage leaves the head, which then has optimizer state while it is frozen."""
    model, last = build(), folder / "last.ckpt"
    model.encoder.requires_grad_(False)
    stages = {0: "head", 2: "encoder", 3: "*"}
    fit(
        model,
        freezable.lightning.FreezeCallback(stages, unit="epoch", exclude="teacher", partial=False),
        LambdaCallback(on_train_batch_start=lambda trainer, *_: reached(trainer.current_epoch)),
        ModelCheckpoint(folder, "last", enable_version_counter=False),
        checkpoint=last if last.exists() else None,
        max_epochs=5,
        strategy=strategy(),
    )
    params = dict(model.named_parameters())
    whole = {name: getattr(p, "full_tensor", p.detach)().detach() for name, p in params.items()}
    return min(model.seen)[0], whole


def with_trainer(folder):
    class Kill(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **kwargs):
            steps.append(state.global_step)
            reached(state.global_step)

    model, steps = llama(), []
    model.model.requires_grad_(False)
    stages = {0: "lm_head", 2: "model.layers[-1]", 3: "*"}
    callback = freezable.transformers.FreezeCallback(stages, unit="step", partial=False)
    arguments = {"save_strategy": "steps", "save_steps": 1}
    trainer = make_trainer(model, folder, callback, Kill(), arguments=arguments)
    trainer.train(get_last_checkpoint(folder))
    assert (trainer.model_wrapped is not model) == dist.is_initialized()
    return steps[0], weights(model)


def check(train, ranks):
    _, whole = run_killed(train, ranks=ranks)[0]
    for first, resumed in run_killed(train, kills=[1, 2, 3, 4], ranks=ranks):
        assert first == 4
        assert_equal(resumed, whole)


@scenario(1, 2)
def lightning_on_ranks(ranks):
    check(with_lightning, ranks)


@scenario(1, 2)
def trainer_on_ranks(ranks):
    check(with_trainer, ranks)


@scenario("folder", "file")
def model_parallel_with_a(kind):
    strategy = functools.partial(
        ModelParallelStrategy, 2, 1, save_distributed_checkpoint=kind == "folder"
    )
    check(functools.partial(with_lightning, build=Sharded, strategy=strategy), 2)


@pytest.mark.slow
@pytest.mark.parametrize("name", scenario.names)
def test_it_resumes_bit_for_bit(name):
    scenario.check(name)


if __name__ == "__main__":
    llama(), transformers.Trainer  # transformers imports these on first use, so do it only once
    scenario.main()
