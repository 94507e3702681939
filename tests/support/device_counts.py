"""What the simulated device is asked to do: counts that stand in for timings on real hardware.

`counting` and `live_bytes` are for the simulation alone. `waits_in` and `allocated_bytes` also ask
a real accelerator, so that a GPU checks what the simulation claims.
"""

import contextlib
import dataclasses
import traceback
import warnings
from pathlib import Path

import pytest
import torch

_TORCH = str(Path(torch.__file__).parent)
_SIMULATION = (__file__, str(Path(__file__).with_name("simulated_device.py")))


@dataclasses.dataclass(eq=False)
class Counts:
    #: The operator of each kernel. A `_foreach` operator launches one for each tensor.
    kernels: list[str] = dataclasses.field(default_factory=list)
    #: For each time that the host would wait for the device, the "file:line" that called torch.
    waits: list[str] = dataclasses.field(default_factory=list)
    bytes_to_device: int = 0
    bytes_to_host: int = 0
    #: The most that the device held at once, with what it held before the block.
    peak_bytes: int = 0


class Meter:
    """The simulated device reports here, from any thread."""

    def __init__(self):
        self.live_bytes = 0
        self.peak_bytes = 0
        self.open_counts = []

    def launch(self, name):
        for counts in self.open_counts:
            counts.kernels.append(name)

    def wait(self):
        for counts in self.open_counts:
            counts.waits.append(_caller())

    def copy(self, size, to_host):
        for counts in self.open_counts:
            if to_host:
                counts.bytes_to_host += size
            else:
                counts.bytes_to_device += size

    def allocate(self, size):
        self.live_bytes += size
        self.peak_bytes = max(self.peak_bytes, self.live_bytes)
        for counts in self.open_counts:
            counts.peak_bytes = max(counts.peak_bytes, self.live_bytes)

    def free(self, size):
        self.live_bytes -= size


meter = Meter()


def _caller():
    for frame, line in traceback.walk_stack(None):
        file = frame.f_code.co_filename
        if not file.startswith((_TORCH, *_SIMULATION)):
            return f"{file}:{line}"
    return "the backward pass"


def live_bytes():
    """The size of all storages on the simulated device. Take differences: tests share it."""
    return meter.live_bytes


@contextlib.contextmanager
def counting():
    """Count what the simulated device does inside the block."""
    assert hasattr(torch, "sim"), "Only a test that takes the fixture `simulated` can count."
    counts = Counts(peak_bytes=meter.live_bytes)
    meter.open_counts.append(counts)
    try:
        yield counts
    finally:
        meter.open_counts.remove(counts)


def allocated_bytes(accelerator):
    if accelerator == "mps":
        return torch.mps.current_allocated_memory()
    return torch.get_device_module(accelerator).memory_allocated()


def waits_in(function, accelerator):
    """Call the function, and return the "file:line" of each wait for the accelerator."""
    if accelerator == "sim":
        with counting() as counts:
            function()
        return counts.waits
    if accelerator != "cuda":
        pytest.skip("of real accelerators, only CUDA reports its waits")
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        warnings.filterwarnings("always", "called a synchronizing CUDA operation")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            function()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return [f"{warning.filename}:{warning.lineno}" for warning in caught]
