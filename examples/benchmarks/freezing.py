"""Freezing against the hand-written loops.

python examples/benchmarks/freezing.py [rounds] [--device cuda]
"""

import sys

import torch
from timing import compare, take_device
from torch import nn

import freezable

DEVICE = take_device()
ROUNDS = int(sys.argv[1]) if len(sys.argv) > 1 else 200


def define(base):
    class Model(base):
        def __init__(self):
            super().__init__()
            layer = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True)
            self.encoder = nn.TransformerEncoder(layer, 48)  # 576 tensors

        def forward(self, x):
            return self.encoder(x)

    return Model


Plain, Freezable = define(nn.Module), define(freezable.FreezableModule)
plain, ours, foreign = Plain().to(DEVICE), Freezable().to(DEVICE), Plain().to(DEVICE)


def by_hand(model=plain):
    flags = {name: p.requires_grad for name, p in model.named_parameters()}
    model.requires_grad_(False)
    model.eval()
    for name, p in model.named_parameters():
        p.requires_grad = flags[name]
    model.train()


def block(model):
    with freezable.as_frozen(model):
        pass


params, attributes = list(foreign.parameters()), [vars(m) for m in foreign.modules()]


def bare_writes():
    for value in (False, True):
        for p in params:
            p.requires_grad = value
        for own in attributes:
            own["training"] = value


compare("as_frozen(), FreezableModule", by_hand, lambda: block(ours), ROUNDS)
compare("as_frozen(), plain module", by_hand, lambda: block(foreign), ROUNDS)
small = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 1)).to(DEVICE)
compare("as_frozen(), 4 tensors", lambda: by_hand(small), lambda: block(small), 10 * ROUNDS)
compare("  the floor: bare writes to prepared lists", by_hand, bare_writes, ROUNDS)
compare("freeze() and unfreeze()", by_hand, lambda: ours.freeze().unfreeze(), ROUNDS)
try:
    from lightning import LightningModule
except ImportError:
    print("  (install lightning to compare with its pair)")
else:
    lit = define(LightningModule)().to(DEVICE)
    compare(
        "  against Lightning's freeze() and unfreeze()",
        lambda: (lit.freeze(), lit.unfreeze()),
        lambda: ours.freeze().unfreeze(),
        ROUNDS,
    )
compare(
    "num_trainable",
    lambda: sum(p.numel() for p in plain.parameters() if p.requires_grad),
    lambda: ours.num_trainable,
    ROUNDS,
)

ours.freeze(ours.encoder.layers[:24])
compare("train(), half frozen", plain.train, ours.train, ROUNDS)
freezable.freeze(foreign, foreign.encoder.layers[:24])
compare("train(), half frozen, plain module", plain.train, foreign.train, ROUNDS)

for theirs, mine in zip(plain.parameters(), ours.parameters()):
    theirs.requires_grad = mine.requires_grad
for theirs, mine in zip(plain.modules(), ours.modules()):
    theirs.training = mine.training
x = torch.randn(4, 8, 32, device=DEVICE)


def stepper(model):
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)

    def step():
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()

    return step


compare("a training step, half frozen", stepper(plain), stepper(ours), ROUNDS, DEVICE)
compare("building the model", Plain, Freezable, max(ROUNDS // 4, 1))
