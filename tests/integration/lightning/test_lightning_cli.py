"""Config files, the manual's recipe among them, under the real LightningCLI."""

import re
import sys

import pytest
from lightning.pytorch.cli import LightningCLI
from support.models import ENCODER, HEAD
from support.scripts import ROOT
from support.staged_runs import QUIET, Task
from torch.utils.data import DataLoader

if not hasattr(pytest.importorskip("jsonargparse").ArgumentParser, "add_instantiator"):
    pytest.skip("LightningCLI needs jsonargparse<5", allow_module_level=True)
pytestmark = pytest.mark.filterwarnings("ignore:::lightning", "ignore:::jsonargparse")


class Model(Task):
    def __init__(self):
        super().__init__()
        self.encoder.requires_grad_(False)

    def train_dataloader(self):
        return DataLoader(range(1))


RECIPE = re.search(
    r"```yaml\n(.*?)```", (ROOT / "docs" / "integrations.md").read_text("utf-8"), re.DOTALL
)[1]
STAGES = "{0: head, 1: {include: [head, encoder], exclude: encoder.fc}, 2: '*'}"
SCHEDULE = (
    f"stages: {STAGES}, partial: false, eval: [encoder.norm], "
    "exclude: {include: [teacher, head], exclude: head}"
)


def config(arguments):
    callback = f"class_path: freezable.lightning.FreezeCallback, init_args: {{{arguments}}}"
    return f"trainer: {{max_epochs: 3, callbacks: [{{{callback}}}]}}"


CONFIGS = {
    "the recipe": RECIPE,
    "lists and mappings": config(f"unit: epoch, omit: [teacher], {SCHEDULE}"),
    "a schedule": config(
        f"unit: epoch, stages: {{class_path: freezable.FreezeSchedule, init_args: {{{SCHEDULE}}}}}"
    ),
}


@pytest.mark.parametrize("case", CONFIGS)
def test_a_config_runs_and_so_does_the_copy_that_it_saves(case, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["train.py"])
    (tmp_path / "given.yaml").write_text(CONFIGS[case])
    for name in ("given.yaml", "config.yaml"):
        model = LightningCLI(
            Model,
            args=["fit", "--config", name],
            trainer_defaults={"accelerator": "cpu", "enable_checkpointing": False, **QUIET},
            save_config_kwargs={"overwrite": True},
            seed_everything_default=False,
        ).model
        norm = {name for name in ENCODER if "norm" in name}
        assert [flags for flags, _ in model.seen.values()] == [HEAD, HEAD | norm, HEAD | ENCODER]
        assert {name for name in model.seen[0, 0][1] if "encoder" in name} == {"encoder.norm"}
