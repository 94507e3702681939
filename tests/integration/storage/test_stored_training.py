"""Stored weights under both trainers and DDP. Offloaded runs must equal plain ones, bit for bit."""

import copy
import gc
import os
import sys
from pathlib import Path

import lightning
import pytest
import torch
import torch.distributed as dist
import transformers as hf
from lightning.pytorch.callbacks import ModelCheckpoint
from support.models import assert_equal, weights
from support.pair import assert_ranks_agree
from support.processes import Scenarios
from support.staged_runs import fit, make_trainer
from support.stored import WAYS, Net, assert_same_values, stored_names, tokens
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP

import freezable
import freezable.lightning
import freezable.transformers

pytestmark = pytest.mark.filterwarnings("ignore", "error::freezable.FreezableWarning")
scenario = Scenarios(__file__)


def llama():
    torch.manual_seed(0)
    sizes = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
    return hf.LlamaForCausalLM(hf.LlamaConfig(num_hidden_layers=3, **sizes)).bfloat16()


def in_memory(model):
    """The layers that have a matrix which is not stored."""
    names = {name for name, param in model.named_parameters() if param.dim() > 1}
    return {".".join(name.split(".")[:3]) for name in names - set(stored_names(model))}


class Watch(hf.TrainerCallback):
    """Sees the model as the optimizer has just been built, and in each step."""

    def __init__(self):
        self.most = 0

    def on_train_begin(self, args, state, control, model, **kwargs):
        self.most = max(self.most, len(in_memory(model)))

    on_pre_optimizer_step = on_train_begin


def check_trainer(folder, omit=(), **arguments):
    def run(way, checkpoint=None):
        model, watch = freezable.freeze(llama()), Watch()
        if way:
            WAYS[way](model)
        rotation = freezable.Rotation("model.layers", every=2, order="descending")
        callback = freezable.transformers.FreezeCallback(
            rotation, unit="step", upcast=True, omit=omit
        )
        options = {"bf16": True, "save_strategy": "steps", "save_steps": 3, **arguments}
        trainer = make_trainer(model, f"{folder}/{way}", watch, callback, arguments=options)
        trainer.train(checkpoint)
        assert not way or watch.most == 1
        return weights(model)

    assert_equal(run("offloaded"), run(None))
    whole = run("int8")
    assert_equal(run("int8", f"{folder}/int8/checkpoint-3"), whole)
    return whole


@pytest.mark.parametrize("omit", [(), "*"])
def test_a_rotation_under_trainer_trains_and_resumes(omit, tmp_path):
    check_trainer(tmp_path, omit, gradient_checkpointing=True)


def test_a_model_that_trainer_has_wrapped_can_be_copied_and_unwrapped(tmp_path):
    model, ids = freezable.train_only(llama(), "lm_head"), tokens() % 32
    handle = freezable.compress_frozen(model)
    trainer = make_trainer(model, tmp_path, arguments={"bf16": True, "max_steps": 1})
    trainer.train()
    expected, other = model.eval()(ids).logits, copy.deepcopy(model)
    other.lm_head.weight.data.zero_()
    assert not other(ids).logits.any()
    trainer.accelerator.unwrap_model(model, keep_fp32_wrapper=False)
    assert torch.equal(model(ids).logits.float(), expected)
    handle.remove()
    assert stored_names(model) == []


class Task(lightning.LightningModule):
    def __init__(self, way):
        super().__init__()
        torch.manual_seed(0)
        self.net = Net()
        freezable.freeze(self)
        if way:
            WAYS[way](self)
        self.stored = []

    def training_step(self, _, index):
        loss = self.net(tokens() + index + self.global_rank).square().mean()
        self.stored.append(len(stored_names(self)))
        return loss

    def validation_step(self, _):
        self.net(tokens())

    def configure_optimizers(self):
        return torch.optim.AdamW([p for p in self.parameters() if p.requires_grad], lr=0.05)


def check_lightning(folder):
    def run(way, checkpoint=None):
        stages = {0: "net.layers[2]", 1: "net.layers[1:]", 3: "net.layers[0]"}
        callback, task = freezable.lightning.FreezeCallback(stages, unit="epoch"), Task(way)
        saving = ModelCheckpoint(f"{folder}/{way}", "{epoch}", save_top_k=-1)
        fit(task, callback, saving, checkpoint=checkpoint)
        return task

    offloaded = run("offloaded")
    assert offloaded.stored == [3] * 4 + [2] * 8 + [3] * 4
    assert_same_values(offloaded, run(None))
    assert_same_values(run("int8"), run("int8", f"{folder}/int8/epoch=1.ckpt"))


def test_stages_under_lightning_train_and_resume(tmp_path):
    check_lightning(tmp_path)


@scenario("int8", "offloaded")
def ddp_broadcasts_the_exact_values(way):
    def build(seed):
        torch.manual_seed(seed)
        model = nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(3)))
        model[0].double()  # it is broadcast alone, and so without a copy
        return freezable.train_only(model, "2")

    model, first = build(dist.get_rank()), build(0)
    WAYS[way](model)
    DDP(model)
    assert_same_values(model, first)
    WAYS[way](first)
    x = torch.ones(64, dtype=torch.float64)
    assert torch.equal(model[0](x), first[0](x))
    model[1].weight.fill_(dist.get_rank() + 1)
    dist.all_reduce(model[1].weight.data)
    assert (model[1].weight == 3).all()


@scenario(None, "find_unused_parameters", "gradient_as_bucket_view")
def ddp_averages_what_leaves_and_comes_back(option):
    torch.manual_seed(0)
    model = Net()
    twin = copy.deepcopy(model)
    wrappers = [DDP(one, **{option: True} if option else {}) for one in (model, twin)]
    freezable.offload_frozen(model)
    for turn in (0, 1, 1, 0, "by hand", 2, 0):
        for wrapper in wrappers:
            if turn == "by hand":
                wrapper.module.embed.requires_grad_(True)
            else:
                freezable.train_only(wrapper, f"layers.{turn}")
            if dist.get_rank() == 0 and turn == 1:  # as when only one rank validates
                wrapper.module(tokens())
            wrapper(tokens() + dist.get_rank()).square().mean().backward()
            torch.optim.SGD(wrapper.parameters(), lr=0.01).step()
            wrapper.zero_grad()
        assert len(stored_names(model)) == (2 if turn == "by hand" else 3)
    assert_ranks_agree(model.parameters())
    assert_same_values(model, twin)


@scenario()
def sharded_parameters_are_refused():
    model = freezable.freeze(Net())
    fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    with pytest.raises(freezable.FreezableError, match="sharded"):
        freezable.compress_frozen(model)


@scenario()
def ranks_under_trainer():
    assert_ranks_agree(check_trainer(Path(sys.argv[1], "trainer")).values())


@scenario()
def ranks_under_lightning():
    check_lightning(Path(sys.argv[1], "lightning"))


@pytest.mark.slow
@pytest.mark.parametrize("name", scenario.names)
def test_on_two_ranks(name):
    scenario.check(name)


if __name__ == "__main__":
    # Both libraries take the process group as it is, once these say that there is one.
    os.environ.update(WORLD_SIZE="2", LOCAL_WORLD_SIZE="2", TORCHELASTIC_RUN_ID="test")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    gc.freeze()  # each run collects garbage, which is slow with these libraries loaded
    scenario.main()
