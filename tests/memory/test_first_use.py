"""The features that save memory or time cost a program nothing until it uses them."""

import subprocess
import sys

PROGRAM = """
import sys

import torch
from torch import nn

import freezable


def record(frame, event, argument):
    called.add(frame.f_globals.get("__name__") or "")


called = set()
model = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64)).bfloat16()
sys.setprofile(record)
freezable.freeze(model)
freezable.unfreeze(model, "1")
sys.setprofile(None)
assert "freezable._core.freeze" in called
assert not [name for name in called if name.startswith("freezable._memory")], called

freezable.upcast_trainable(model)
freezable.offload_frozen(model)
freezable.unfreeze(model)
assert type(model[0].weight) is nn.Parameter
assert model[0].weight.dtype == torch.float32
"""


def test_a_plain_freeze_runs_none_of_their_code_and_a_later_use_is_followed():
    subprocess.run([sys.executable, "-c", PROGRAM], check=True)
