"""The cache, the upcast, compact changes, `measure` and the callbacks, on a CPU and elsewhere."""

import copy

import lightning
import pytest
import torch
from support.device_counts import waits_in
from support.models import assert_equal, weights
from support.staged_runs import QUIET, llama, make_trainer
from support.trainers_on_devices import lightning_on, show_to_trainer
from torch import nn
from torch.utils.data import DataLoader

import freezable
import freezable.lightning
import freezable.transformers
from freezable import freeze, train_only

pytestmark = [
    pytest.mark.filterwarnings("ignore:::lightning", "ignore:::transformers", "ignore:.*LeafSpec"),
    pytest.mark.filterwarnings("error::freezable.FreezableWarning"),
]


def net(device):
    torch.manual_seed(0)
    body = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.ReLU())
    return nn.Sequential(body, nn.Linear(8, 4)).to(device)


def train(model, device, steps=3, autocast=False):
    optimizer = torch.optim.AdamW(model.parameters())
    torch.manual_seed(1)
    for x in torch.randn(steps, 6, 8).to(device, model[0][0].weight.dtype):
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            loss = model(x).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return optimizer


def moved(model, before):
    return {name for name, t in weights(model).items() if not torch.equal(t.cpu(), before[name])}


@pytest.mark.parametrize("in_file", [False, True])
def test_the_cache(device, in_file, tmp_path):
    body, data = freeze(net(device))[0], torch.randn(12, 8, device=device)
    twin = copy.deepcopy(body)
    with freezable.cache_outputs(body, path=tmp_path / "cache" if in_file else None) as cache:
        for _ in range(3):
            for batch in torch.randperm(12).split(4):
                torch.testing.assert_close(body(data[batch]), twin(data[batch]))
        assert (cache.hits, cache.misses) == (24, 12)
        for module in (body, twin):
            module[0].weight.data.mul_(2)
        torch.testing.assert_close(body(data[:4]), twin(data[:4]))


def test_the_upcast(device):
    ours, by_hand = (freeze(net(device).bfloat16(), "0") for _ in range(2))
    handle = freezable.upcast_trainable(ours)
    by_hand[1].float()
    for model in (ours, by_hand):
        train(model, device, autocast=True)
    assert_equal(weights(ours), weights(by_hand))
    handle.remove()
    assert {(p.dtype, p.device.type) for p in ours.parameters()} == {(torch.bfloat16, device)}
    torch.testing.assert_close(ours[1].weight.float(), by_hand[1].weight, rtol=2**-7, atol=0)


@pytest.mark.parametrize("make_base", [freezable.fingerprint, weights])
def test_compact_changes(device, make_base, tmp_path):
    model, base = train_only(net(device), "1.weight[2:]"), make_base(net("cpu"))
    train(model, device)
    torch.save(freezable.changed_state_dict(model, base, compact=True), tmp_path / "changes.pt")
    for target in (net("cpu"), net(device)):
        assert freezable.load_weights(target, tmp_path / "changes.pt").loaded_keys == ["1.weight"]
        assert_equal(weights(target.to(device)), weights(model))


def test_measure(device):
    model = train_only(net(device), "0.0.weight")
    with freezable.measure(model) as cost:
        model(torch.randn(6, 8, device=device)).sum().backward()
    assert cost.gradients == 8 * 8 * 4
    assert cost.forward_flops == cost.backward_flops == 2 * 6 * 8 * (8 + 4)
    assert str(cost).endswith("33% through frozen layers")


class Task(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.body, self.head = net("cpu").bfloat16()

    def training_step(self, batch):
        return self.head(self.body(batch)).square().mean()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


@pytest.mark.filterwarnings("ignore:.*in eval mode at the start")
def test_lightnings_callback(device):
    task, stages = Task(), {0: "head", 1: "head, body.0"}
    before = weights(task)
    trainer = lightning.Trainer(
        **lightning_on(device, "bf16-mixed"),
        max_epochs=2,
        enable_checkpointing=False,
        callbacks=[freezable.lightning.FreezeCallback(stages, unit="epoch", upcast=True)],
        **QUIET,
    )
    trainer.fit(task, DataLoader(torch.randn(8, 8), batch_size=4))
    assert moved(task, before) == {"head.weight", "head.bias", "body.0.weight", "body.0.bias"}
    assert task.body[0].weight.dtype == torch.float32


class FlatTask(lightning.LightningModule):
    """Its first layer trains for one step only, so the vector's parts differ in their steps."""

    def __init__(self):
        super().__init__()
        self.net = net("cpu")

    def training_step(self, batch):
        if self.global_step == 1:
            freeze(self.net, "0.0")
        return self.net(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.AdamW([freezable.flatten_params(self, trainable_only=False)])


def test_a_flat_vector_waits_for_nothing_after_lightnings_resume(accelerator, tmp_path):
    def fit(task, epochs, checkpoint=None):
        options = {**lightning_on(accelerator), **QUIET}
        trainer = lightning.Trainer(max_epochs=epochs, enable_checkpointing=False, **options)
        trainer.fit(task, DataLoader(torch.randn(8, 8), batch_size=4), ckpt_path=checkpoint)
        return trainer

    class Resumed(FlatTask):
        def optimizer_step(self, epoch, index, optimizer, closure):
            waits.append(waits_in(lambda: optimizer.step(closure), accelerator))

    waits = []
    fit(FlatTask(), epochs=1).save_checkpoint(tmp_path / "first.ckpt")
    fit(freeze(Resumed(), "net.0.0"), epochs=3, checkpoint=tmp_path / "first.ckpt")
    assert waits[1:] == [[], [], []]  # the first step brings the counts back to the host


def test_the_callback_for_trainer(device, tmp_path, monkeypatch):
    show_to_trainer(device, monkeypatch)
    model, stages = llama().bfloat16(), {0: "lm_head", 2: "lm_head, model.norm"}
    before = weights(model)
    callback = freezable.transformers.FreezeCallback(stages, unit="step", upcast=True)
    arguments = {"max_steps": 3, "eval_strategy": "no", "bf16": True, "use_cpu": device == "cpu"}
    make_trainer(model, tmp_path, callback, arguments=arguments).train()
    assert moved(model, before) == {"lm_head.weight", "model.norm.weight"}
    assert (model.lm_head.weight.dtype, model.device.type) == (torch.float32, device)
