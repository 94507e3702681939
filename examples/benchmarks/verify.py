"""How fast `verify` reads frozen weights.

    python examples/benchmarks/verify.py [--quick] [--device cuda]

Each line compares it with hashing the same tensors twice on the host, as `fingerprint` does.
"""

import sys

import torch
from timing import medians, take_device
from torch import nn

import freezable

QUICK = "--quick" in sys.argv
DEVICE = take_device()


def measure(layers, width, dtype):
    model = nn.Sequential(*(nn.Linear(width, width, device=DEVICE) for _ in range(layers)))
    freezable.freeze(model.to(dtype))

    def hash_twice():
        freezable.fingerprint(model)
        freezable.fingerprint(model)

    def verify():
        with freezable.verify(model):
            pass

    times = medians({"host": hash_twice, "verify": verify}, rounds=3 if QUICK else 5, device=DEVICE)
    count = freezable.num_frozen(model)
    title = f"{2 * layers} tensors, {count / 1e6:.1f}M, {dtype}"
    print(
        f"{title:<42}{times['host'] / times['verify']:6.2f}x  "
        f"({times['host'] * 1e3:.1f} ms -> {times['verify'] * 1e3:.1f} ms; "
        f"{times['verify'] * 1e12 / count:,.0f} ms for a billion parameters)"
    )


print(f"On {DEVICE}, with {torch.get_num_threads()} CPU threads")
if QUICK:
    measure(4, 256, torch.bfloat16)
else:
    measure(24 if DEVICE.type == "cpu" else 120, 2048, torch.bfloat16)
    measure(48, 768, torch.float32)
    measure(500, 32, torch.float32)
