"""How time and memory grow with the model: python examples/benchmarks/scale.py [tensors ...]"""

import gc
import statistics
import sys
import time
import tracemalloc
from itertools import pairwise

import torch
from torch import nn

import freezable

SIZES = [int(size) for size in sys.argv[1:]] or [1_000, 10_000, 100_000]


class Stack(freezable.FreezableModule):
    def __init__(self, parts):
        super().__init__()
        self.parts = nn.ModuleList(parts)


def build(tensors):
    """Freezable classes nested three deep, with a level as wide as the model is large."""
    return Stack(Stack([Stack(nn.Linear(1, 1) for _ in range(5))]) for _ in range(tensors // 10))


def block(model):
    with model.as_frozen():
        pass


def verify(model):
    with freezable.verify(model, ignore="*"):
        pass


CALLS = {
    "(torch's own train())": lambda m: [part.train() for part in m.plain],
    "building": lambda m: build(m.tensors),
    "freeze, unfreeze": lambda m: m.freeze().unfreeze(),
    "train_only": lambda m: m.train_only("*.bias", "parts.0"),
    "as_frozen": block,
    "train": lambda m: m.train(),
    "num_trainable": lambda m: m.num_trainable,
    "grad_map": lambda m: m.grad_map,
    "select, each by name": lambda m: freezable.select(m, m.names),
    "param_groups": lambda m: freezable.param_groups(m, {"*.bias": {"lr": 1}}),
    "freeze_state, loaded": lambda m: freezable.load_freeze_state(m, freezable.freeze_state(m)),
    "load_weights": lambda m: freezable.load_weights(m, m),
    "changed_state_dict": lambda m: freezable.changed_state_dict(m, freezable.fingerprint(m)),
    "summary": lambda m: str(freezable.summary(m)),
    "verify": verify,
    "flatten_params": lambda m: m.flatten_params(trainable_only=False, align=next(m.aligns)),
}


def seconds(call, model):
    """With the collector paused, as in `timeit`: its passes cost by the size of the whole heap."""
    gc.disable()
    start = time.perf_counter()
    call(model)
    elapsed = time.perf_counter() - start
    gc.enable()
    return elapsed


def peak_bytes(call, model):
    tracemalloc.start()
    call(model)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def growth(values):
    return "".join(f"{after / before:7.1f}x" for before, after in pairwise(values))


torch.set_num_threads(1)
models = [build(size) for size in SIZES]
for size, model in zip(SIZES, models):
    model.tensors, model.names = size, list(freezable.select(model))
    model.aligns = iter([1, 2] * 9)  # a new argument each time, so that nothing is reused
    model.plain = [nn.Sequential(*(nn.Linear(1, 1) for _ in range(size // 2)))]

print(f"Growth over {SIZES} tensors: in time | in peak Python memory | seconds at the largest")
for name, call in CALLS.items():
    rounds = [[seconds(call, model) for model in models] for _ in range(3)]
    times = [statistics.median(column) for column in zip(*rounds)]
    memory = [peak_bytes(call, model) for model in models]
    print(f"{name:<24}{growth(times)}  |{growth(memory)}  |{times[-1]:7.2f}", flush=True)
