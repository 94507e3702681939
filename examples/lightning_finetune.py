"""Staged fine-tuning under Lightning's Trainer, with the freezes in its checkpoints.

Needs the `integrations` extra.
"""

import torch
from lightning import LightningModule, Trainer
from torch import nn
from torch.nn.functional import mse_loss
from torch.utils.data import DataLoader, TensorDataset

import freezable


class Model(freezable.FreezableModule, LightningModule):  # in this order
    def __init__(self):
        super().__init__()
        self.backbone = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Tanh())
        self.head = nn.Linear(8, 1)
        self.freeze("backbone")

    def training_step(self, batch):
        x, y = batch
        return mse_loss(self.head(self.backbone(x)), y)

    def validation_step(self, batch):
        self.log("loss", self.training_step(batch))

    def on_train_epoch_end(self):  # not a validation hook: Lightning resets modes after those
        loss = self.trainer.callback_metrics["loss"]
        print(f"epoch {self.current_epoch}: {self.num_trainable} trainable, loss {loss:.3f}")
        if self.current_epoch == 1:
            self.unfreeze("backbone")

    def configure_optimizers(self):
        return torch.optim.AdamW(freezable.param_groups(self, {"backbone": {"lr": 5e-3}}), lr=2e-2)

    def on_save_checkpoint(self, checkpoint):
        checkpoint["freezes"] = freezable.freeze_state(self)

    def on_load_checkpoint(self, checkpoint):
        freezable.load_freeze_state(self, checkpoint["freezes"])


def loader():
    x = torch.randn(512, 8)
    return DataLoader(TensorDataset(x, x[:, :1] - x[:, 1:2]), batch_size=32)


if __name__ == "__main__":
    torch.manual_seed(0)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    Trainer(max_epochs=4, devices=1, **quiet).fit(Model(), loader(), loader())
