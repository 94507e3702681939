"""Unfreeze from the top down as a config file says, stop, and resume to the very same weights."""

import tempfile
from pathlib import Path

import torch
import yaml
from torch import nn
from torch.nn.functional import mse_loss

import freezable

config = yaml.safe_load(Path(__file__).with_suffix(".yaml").read_text())


def run(checkpoint, stop):
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Tanh()) for _ in range(3)]
    model = nn.ModuleDict({"blocks": nn.Sequential(*blocks), "head": nn.Linear(8, 1)})
    schedule = freezable.FreezeSchedule(config["stages"])
    rules = [*config["groups"].items(), *freezable.layer_decay(model, **config["layer_decay"])]
    optimizer = torch.optim.AdamW(freezable.param_groups(model, rules))
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, config["steps"])

    parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler}  # and no freezes
    if checkpoint.exists():
        for name, state in torch.load(checkpoint).items():
            parts[name].load_state_dict(state)

    for step in range(scheduler.last_epoch, stop):
        if schedule.apply(model, step):
            print(f"  step {step:2}: {freezable.num_trainable(model)} trainable")
        x = torch.randn(32, 8, generator=torch.Generator().manual_seed(step))
        optimizer.zero_grad()
        mse_loss(model.head(model.blocks(x)), x[:, :1] - x[:, 1:2]).backward()
        optimizer.step()
        scheduler.step()

    torch.save({name: part.state_dict() for name, part in parts.items()}, checkpoint)
    return freezable.fingerprint(model)


with tempfile.TemporaryDirectory() as folder:
    print("in one go")
    whole = run(Path(folder, "whole.pt"), config["steps"])
    print("with a stop")
    run(Path(folder, "stopped.pt"), config["steps"] // 2)
    print("bit-identical:", run(Path(folder, "stopped.pt"), config["steps"]) == whole)
