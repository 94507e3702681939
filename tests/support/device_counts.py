"""What the simulated device is asked to do: counts that stand in for timings on real hardware.

def test_a_forward_pass_does_not_wait(simulated):
    model, x = nn.Linear(4, 4).to(simulated), torch.ones(4, device=simulated)
    with counting() as counts:
        model(x)
    assert counts.waits == []
"""

import contextlib
import dataclasses
import traceback
from pathlib import Path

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
