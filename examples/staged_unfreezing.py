"""Unfreeze from the top down, stop half way, and resume to exactly the same weights."""

import tempfile
from pathlib import Path

import torch
from torch import nn
from torch.nn.functional import mse_loss

import freezable

STEPS = 90
STAGES = {0: ["head"], 30: ["head", "blocks.2"], 60: ["head", "blocks"]}


class Net(freezable.FreezableModule):
    def __init__(self):
        super().__init__()
        blocks = [nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Tanh()) for _ in range(3)]
        self.blocks, self.head = nn.Sequential(*blocks), nn.Linear(8, 1)

    def forward(self, x):
        return self.head(self.blocks(x))


def run(checkpoint, stop):
    torch.manual_seed(0)
    model = Net()
    rules = [([nn.BatchNorm1d, "*.bias"], {"weight_decay": 0.0})]
    rules += [(block, {"lr": 0.004 * 2**depth}) for depth, block in enumerate(model.blocks)]
    optimizer = torch.optim.AdamW(freezable.param_groups(model, rules), lr=0.03)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)

    if checkpoint.exists():
        saved = torch.load(checkpoint, weights_only=True)
        freezable.load_weights(model, saved)
        freezable.load_freeze_state(model, saved["freezes"])
        optimizer.load_state_dict(saved["optimizer"])
        scheduler.load_state_dict(saved["scheduler"])
        print(f"  step {scheduler.last_epoch:2}: resumed with {model.num_trainable} trainable")

    for step in range(scheduler.last_epoch, stop):
        if step in STAGES:
            print(f"  step {step:2}: {model.train_only(STAGES[step]).num_trainable} trainable")
        x = torch.randn(32, 8, generator=torch.Generator().manual_seed(step))
        optimizer.zero_grad()
        mse_loss(model(x), x[:, :1] - x[:, 1:2]).backward()
        optimizer.step()
        scheduler.step()

    state = {
        "model": model.state_dict(),
        "freezes": freezable.freeze_state(model),
        "optimizer": optimizer.state_dict(),
        "scheduler": scheduler.state_dict(),
    }
    torch.save(state, checkpoint)
    return freezable.fingerprint(model)


with tempfile.TemporaryDirectory() as folder:
    print("in one go")
    whole = run(Path(folder, "whole.pt"), STEPS)
    print("with a stop")
    run(Path(folder, "stopped.pt"), 45)
    print("bit-identical:", run(Path(folder, "stopped.pt"), STEPS) == whole)
