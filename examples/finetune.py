"""Fine-tune a conv net in stages, and check that its frozen backbone really stays put.

It is pretrained on the handwritten digits 0-4 that ship with scikit-learn (UCI's optical
recognition set), and then adapted to the digits 5-9, turned in four directions. Upright digits
have not taught it the features for those, so a new head alone falls short. Pass a seed to vary it.
"""

import copy
import sys

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.functional import cross_entropy

import freezable


def block(inputs, outputs):
    conv = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2))


class Net(freezable.FreezableModule):
    def __init__(self):
        super().__init__()
        self.backbone = nn.Sequential(block(1, 16), block(16, 32), nn.Flatten(), nn.Dropout(0.2))
        self.head = nn.Linear(128, 5)

    def forward(self, images):
        return self.head(self.backbone(images))


def digits(first, turned=False):
    """Training and held-out data for five digits."""
    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    keep = (first <= labels) & (labels < first + 5)
    images, labels = images[keep].float().view(-1, 1, 8, 8) / 16, labels[keep] - first
    if turned:
        images = torch.stack([image.rot90(i, (1, 2)) for i, image in enumerate(images)])
    return (images[:600], labels[:600]), (images[600:], labels[600:])


def step(model, optimizer, images, labels):
    optimizer.zero_grad()
    cross_entropy(model(images), labels).backward()
    optimizer.step()


def train(model, optimizer, images, labels, epochs=8):
    for _ in range(epochs):
        model.train()  # frozen parts stay in eval mode
        for batch in torch.randperm(len(images)).split(50):
            step(model, optimizer, images[batch], labels[batch])


def report(stage, model, images, labels):
    with model.as_frozen():  # afterwards, every flag and mode is as it was
        accuracy = (model(images).argmax(1) == labels).float().mean()
    print(f"{stage:<20}{model.num_trainable:>6,} trainable   {accuracy:.1%} held-out accuracy")


def drift(module, before):
    changed = freezable.changed_state_dict(module, before)
    if not changed:
        return "bit-identical, statistics included"
    largest = max((t - before[n]).abs().max() for n, t in changed.items() if t.is_floating_point())
    return f"{len(changed)} tensors drifted, by up to {largest:.2f}"


torch.manual_seed(int(sys.argv[1]) if sys.argv[1:] else 0)
model = Net()
training, held_out = digits(0)
train(model, torch.optim.AdamW(model.parameters(), lr=3e-3), *training)
report("pretrained on 0-4", model, *held_out)

training, held_out = digits(5, turned=True)
model.head = nn.Linear(128, 5)
pretrained = copy.deepcopy(model.backbone.state_dict())
by_hand = copy.deepcopy(model)

# One optimizer serves every stage, because its groups include what is frozen for now.
rules = {"head": {"lr": 1e-2}, nn.BatchNorm2d: {"weight_decay": 0.0}}
optimizer = torch.optim.AdamW(freezable.param_groups(model, rules), lr=2e-3)

model.freeze("backbone")
with freezable.verify(model, optimizer):  # raises if anything in the step fails silently
    step(model, optimizer, *training)
train(model, optimizer, *training)
report("new head for 5-9", model, *held_out)
frozen_drift = drift(model.backbone, pretrained)

control = copy.deepcopy((model, optimizer))  # a copy keeps its freezes
train(*control, *training)
report("more of the same", control[0], *held_out)

model.unfreeze("backbone.1")
train(model, optimizer, *training)
report("or the last block", model, *held_out)
print(f"\n{freezable.summary(model, optimizer)}\n")

# The same first stage, frozen the usual way.
for parameter in by_hand.backbone.parameters():
    parameter.requires_grad = False
train(by_hand, torch.optim.AdamW(by_hand.head.parameters(), lr=1e-2), *training)
print("backbone under freeze():             ", frozen_drift)
print("backbone under requires_grad = False:", drift(by_hand.backbone, pretrained))
