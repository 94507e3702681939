"""Staged fine-tuning under Lightning's Trainer. Needs the `lightning` extra."""

import torch
from lightning import LightningModule, Trainer
from torch import nn
from torch.nn.functional import mse_loss
from torch.utils.data import DataLoader

import freezable
from freezable.lightning import FreezeCallback


class Model(LightningModule):
    def __init__(self):
        super().__init__()
        self.backbone = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Tanh())
        self.head = nn.Linear(8, 1)

    def training_step(self, x):
        return mse_loss(self.head(self.backbone(x)), x[:, :1] - x[:, 1:2])

    def validation_step(self, x):
        self.print(f"epoch {self.current_epoch}: validation loss {self.training_step(x):.3f}")

    def configure_optimizers(self):
        return torch.optim.AdamW(freezable.param_groups(self, {"backbone": {"lr": 5e-3}}), lr=2e-2)


if __name__ == "__main__":
    torch.manual_seed(0)
    training, held_out = DataLoader(torch.randn(512, 8), 32), DataLoader(torch.randn(256, 8), 256)
    stages = FreezeCallback({0: "head", 2: "*"}, unit="epoch")  # also under DDP, and after a resume
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    Trainer(max_epochs=4, devices=1, callbacks=[stages], **quiet).fit(Model(), training, held_out)
