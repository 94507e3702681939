"""Train a head on a frozen backbone that computes each image once, and then train both."""

import time

import torch
from torch import nn

import freezable

torch.manual_seed(0)
images = torch.randn(500, 3, 16, 16)
labels = (images[:, 0].mean((1, 2)) > 0).long()
backbone = nn.Sequential(
    *(nn.Conv2d(3, 64, 3), nn.BatchNorm2d(64), nn.ReLU(), nn.Conv2d(64, 64, 3)),
    *(nn.AdaptiveAvgPool2d(1), nn.Flatten()),
)
model = nn.Sequential(backbone, nn.Linear(64, 2))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)

freezable.freeze(backbone)
cache = freezable.cache_outputs(backbone)  # with path="features.cache", later runs hit too

for epoch in range(4):
    if epoch == 3:
        freezable.unfreeze(backbone)  # from now on, it computes
    start = time.perf_counter()
    for batch in torch.randperm(len(images)).split(32):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(images[batch]), labels[batch])
        loss.backward()
        optimizer.step()
    seconds = time.perf_counter() - start
    print(f"epoch {epoch}: {cache.hits} hits, {cache.misses} misses so far, {seconds:.2f} s")
