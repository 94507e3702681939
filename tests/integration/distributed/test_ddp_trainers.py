"""Lightning and Accelerate, with their default DDP, against one process on whole batches."""

import functools
import os

import pytest
import torch
import torch.distributed as dist
from support.pair import Net, Pair, share
from support.processes import Scenarios
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader

import freezable
from freezable import FreezableError, as_frozen, train_only

scenario = Scenarios(__file__)
#: What trains in each pass. With two passes to a step, some changes fall between the two.
STAGES = ["head", "head", "head", "*", "*", "second", "*.bias", "*.bias", "first", "*"]


class FrozenInInit(freezable.FreezableModule, Net):
    def __init__(self):
        super().__init__(8)
        self.freeze(exclude="head")


def train_alone(pair, batches, accumulate):
    pair.optimize(pair.twin, freezable.param_groups(pair.twin))
    for i, (stage, x) in enumerate(zip(STAGES, batches), 1):
        (train_only(pair.twin, stage)(x).square().mean() / accumulate).backward()
        if i % accumulate == 0:
            pair.optimizers[pair.twin].step()
            pair.optimizers[pair.twin].zero_grad()


def as_if_launched():
    """Both libraries take the process group as it is, once these say that there is one."""
    rank = str(dist.get_rank())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0", TORCHELASTIC_RUN_ID="test")


def fit(pair, batches, strategy="auto", accumulate=1, manual=False, **hooks):
    from lightning import LightningModule, Trainer

    class Model(LightningModule):
        def training_step(self, x):
            hooks.get("in_step", lambda *_: None)(pair.model, self.global_step)
            loss = self.net(x).square().mean()
            if not manual:
                return loss
            self.optimizers().zero_grad()
            self.manual_backward(loss)
            self.optimizers().step()

        def on_train_batch_start(self, batch, index):
            hooks.get("before_step", lambda *_: None)(pair.model, index)

        def validation_step(self, x):
            with as_frozen(self):
                self.net(x)

        def configure_optimizers(self):
            pair.optimize(pair.model, freezable.param_groups(pair.model))
            return pair.optimizers[pair.model]

    as_if_launched()
    model = Model()
    model.net, model.automatic_optimization = pair.model, not manual
    trainer = Trainer(
        accelerator="cpu",
        devices=2,
        strategy=strategy,
        max_epochs=1,
        val_check_interval=4,
        accumulate_grad_batches=accumulate,
        use_distributed_sampler=False,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    loader = DataLoader(list(map(share, batches)), batch_size=None)
    trainer.fit(model, loader, loader)


def next_stage(model, index):
    train_only(model, STAGES[index])


@scenario("automatic", "accumulating", "manual")
def lightning(how):
    pair, batches = Pair(FrozenInInit), torch.randn(len(STAGES), 12, 4)
    accumulate = 2 if how == "accumulating" else 1
    fit(pair, batches, accumulate=accumulate, manual=how == "manual", before_step=next_stage)
    train_alone(pair, batches, accumulate)
    pair.check()


@scenario("automatic", "manual")
def lightning_with_an_unfreeze_inside_training_step(how):
    pair, batches = Pair(FrozenInInit), torch.randn(len(STAGES), 12, 4)
    with pytest.raises(FreezableError, match="^'net.first.weight'.*on_train_batch_start"):
        fit(pair, batches, manual=how == "manual", in_step=next_stage)


@scenario()
def lightning_finding_unused_parameters_allows_it():
    pair, batches = Pair(functools.partial(Net, 8)), torch.randn(len(STAGES), 12, 4)
    fit(pair, batches, "ddp_find_unused_parameters_true", manual=True, in_step=next_stage)
    train_alone(pair, batches, 1)
    pair.check()


@scenario(1, 2)
def accelerate(accumulate):
    from accelerate import Accelerator

    as_if_launched()
    pair, batches = Pair(FrozenInInit), torch.randn(len(STAGES), 12, 4)
    pair.optimize(pair.model, freezable.param_groups(pair.model))
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=accumulate)
    model, optimizer = accelerator.prepare(pair.model, pair.optimizers[pair.model])
    assert isinstance(model, DDP)
    for stage, x in zip(STAGES, batches):
        with accelerator.accumulate(train_only(model, stage)):
            accelerator.backward(model(share(x)).square().mean())
            optimizer.step()
            optimizer.zero_grad()
    train_alone(pair, batches, accumulate)
    pair.check()


@pytest.mark.slow
@pytest.mark.parametrize("name", scenario.names)
def test_on_two_ranks(name):
    scenario.check(name)


if __name__ == "__main__":
    scenario.main()
