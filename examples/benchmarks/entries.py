"""AdamW on an embedding of width 256 in which 100 rows train, by four methods.

    python examples/benchmarks/entries.py [ROUNDS [ROWS]] [--device cuda]

Needs peft. Speed-ups are against the same embedding with nothing frozen: of the optimizer's step,
and of a whole iteration over 512 tokens.
"""

import sys

import peft
import torch
from timing import medians, take_device
from torch import nn

import freezable

DEVICE = take_device()
ROUNDS = int(sys.argv[1]) if len(sys.argv) > 1 else 30
ROWS = int(sys.argv[2]) if len(sys.argv) > 2 else 32000
OLD = ROWS - 100


def masked(model):
    def mask(weight):
        weight.grad[:OLD] = 0

    model[0].weight.register_post_accumulate_grad_hook(mask)
    return model


METHODS = {
    "nothing frozen": lambda model: model,
    "a gradient mask": masked,
    "entries()": lambda model: freezable.train_only(model, f"0.weight[{OLD}:]"),
    "peft's trainable tokens": lambda model: peft.get_peft_model(
        model,
        peft.TrainableTokensConfig(target_modules=["0"], token_indices=list(range(OLD, ROWS))),
    ),
}


class Run:
    def __init__(self, method):
        torch.manual_seed(0)
        embedding = nn.Embedding(ROWS, 256, device=DEVICE)
        self.weight, self.start = embedding.weight, embedding.weight.detach().clone()
        self.model = method(nn.Sequential(embedding))
        self.tokens = torch.randint(ROWS, (512,), device=DEVICE)
        self.optimizer = torch.optim.AdamW(self.model.parameters())

    def iterate(self):
        self.optimizer.zero_grad()
        self.model(self.tokens).square().mean().backward()
        self.optimizer.step()

    def state_bytes(self):
        values = (value for state in self.optimizer.state.values() for value in state.values())
        return sum(value.nbytes for value in values if torch.is_tensor(value))


runs = {name: Run(method) for name, method in METHODS.items()}
timing = {"lead_in": True, "device": DEVICE}
iterations = medians({name: run.iterate for name, run in runs.items()}, ROUNDS, **timing)
steps = medians({name: run.optimizer.step for name, run in runs.items()}, ROUNDS, **timing)
base = "nothing frozen"
print(f"{'':<24}{'step':>9}{'iteration':>11}{'state':>9}  old rows unchanged")
for name, run in runs.items():
    print(
        f"{name:<24}{steps[base] / steps[name]:8.1f}x{iterations[base] / iterations[name]:10.1f}x"
        f"{run.state_bytes() / runs[base].state_bytes():9.2%}"
        f"  {torch.equal(run.weight[:OLD], run.start[:OLD])}"
    )
print(
    f"With {base}: step {steps[base] * 1e3:.0f} ms, iteration {iterations[base] * 1e3:.0f} ms, "
    f"state {runs[base].state_bytes() / 1e6:.0f} MB"
)
