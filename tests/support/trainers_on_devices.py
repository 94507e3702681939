"""Lightning and `Trainer` know their devices by name, and have to be told of the simulated one."""

import torch
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import SingleDeviceStrategy

from support.simulated_device import NAME


class SimulatedAccelerator(CPUAccelerator):
    def setup_device(self, device):
        """The CPU's refuses any other device."""


def lightning_on(device, precision=None):
    """The arguments with which a `lightning.Trainer` uses one device of this type."""
    if device != NAME:
        return {"accelerator": device, "devices": 1, "precision": precision}
    return {
        "accelerator": SimulatedAccelerator(),
        "strategy": SingleDeviceStrategy(torch.device(NAME, 0)),
        "plugins": [MixedPrecision(precision, NAME)] if precision else [],
    }


def show_to_trainer(device, monkeypatch):
    """Let `TrainingArguments(use_cpu=False, bf16=True)` find this device."""
    if device == NAME:
        monkeypatch.setenv("ACCELERATE_TORCH_DEVICE", NAME)
        monkeypatch.setattr("transformers.training_args.is_torch_bf16_gpu_available", lambda: True)
