"""A `Rotation` in a config file of LightningCLI."""

import sys

import pytest
from lightning.pytorch.cli import LightningCLI
from support.models import ENCODER, HEAD
from support.staged_runs import QUIET, Task
from torch.utils.data import DataLoader

pytest.importorskip("jsonargparse")
pytestmark = pytest.mark.filterwarnings("ignore:::lightning", "ignore:::jsonargparse")

CONFIG = """
trainer:
  max_epochs: 3
  callbacks:
    - class_path: freezable.lightning.FreezeCallback
      init_args:
        unit: epoch
        stages:
          class_path: freezable.Rotation
          init_args: {layers: encoder, every: 1, order: descending, always: head}
"""


class Model(Task):
    def train_dataloader(self):
        return DataLoader(range(1))


def test_it_runs_and_so_does_the_copy_that_it_saves(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["train.py"])
    (tmp_path / "given.yaml").write_text(CONFIG)
    norm = {name for name in ENCODER if "norm" in name}
    for name in ("given.yaml", "config.yaml"):
        model = LightningCLI(
            Model,
            args=["fit", "--config", name],
            trainer_defaults={"accelerator": "cpu", "enable_checkpointing": False, **QUIET},
            save_config_kwargs={"overwrite": True},
            seed_everything_default=False,
        ).model
        assert [flags - HEAD for flags, _ in model.seen.values()] == [norm, ENCODER - norm, norm]
