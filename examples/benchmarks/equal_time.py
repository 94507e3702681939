"""How much a `Rotation` and LoRA teach all of SmolLM2-135M in the same time, at several rates.

    python equal_time.py [seconds for each run] [tiny]

Each run trains on Python's manual, 256 tokens a step, while its rate falls linearly to zero. Time
is that of the CPU, on one thread. The result is the fall in loss on text that was held out.
"""

import copy
import itertools
import sys
import time

import torch
from rotation import Run, load

SECONDS = float(sys.argv[1]) if len(sys.argv) > 1 else 60
HELD_OUT, EVERY = 24, 4
#: The method, how many layers train at a time, and the rates to try.
CASES = [
    ("LoRA", None, [5e-4, 1e-3, 2e-3, 4e-3]),
    ("Rotation", 1, [3e-4, 1e-3, 3e-3]),
    ("Rotation", 5, [1e-4, 3e-4, 1e-3, 3e-3]),
]


@torch.no_grad()
def loss_on(model, pieces):
    model.float().eval()
    return torch.stack([model(input_ids=ids, labels=ids).loss for ids in pieces]).mean().item()


def train(run, pieces, rate):
    """Take steps until the time is up."""
    start = time.process_time()
    for ids in itertools.cycle(pieces):
        share = (time.process_time() - start) / SECONDS
        if share >= 1:
            return
        for group in run.optimizer.param_groups:
            group["lr"] = rate * (1 - share)
        run.step(input_ids=ids, labels=ids)


def main():
    torch.set_num_threads(1)
    base, pieces = load()
    held_out, training = pieces[:HELD_OUT], pieces[HELD_OUT:]
    before = loss_on(copy.deepcopy(base), held_out)
    print(f"{len(training)} pieces to train on; the held-out loss starts at {before:.3f}")
    for kind, count, rates in CASES:
        name = f"{kind}, count={count}" if count else kind
        for rate in rates:
            run = Run(kind, copy.deepcopy(base), EVERY, rate, count)
            train(run, training, rate)
            if run.rotation:
                run.upcast.remove()
            fall = before - loss_on(run.model, held_out)
            print(f"{name:<18} at {rate:.0e}: {run.steps:4} steps, fall {fall:.3f}", flush=True)


if __name__ == "__main__":
    main()
