"""Train a denoiser against a frozen VGG-16's features, in a fraction of the memory."""

import torch
import torchvision
from torch import nn
from torch.nn.functional import l1_loss

import freezable


class PerceptualLoss(nn.Module):
    def __init__(self):
        super().__init__()
        # Random weights spare a download. For real use: torchvision.models.vgg16(weights="DEFAULT")
        features = torchvision.models.vgg.make_layers(torchvision.models.vgg.cfgs["D"])
        self.features = freezable.freeze(features[:23])  # up to relu4_3

    def forward(self, image, target):
        return l1_loss(self.features(image), self.features(target))


torch.manual_seed(0)
denoiser, criterion = nn.Conv2d(3, 3, 5, padding=2), PerceptualLoss()
clean = torch.rand(2, 3, 64, 64)
noisy = clean + 0.1 * torch.randn_like(clean)


def step(title):
    denoiser.zero_grad()
    # On a GPU, compare torch.cuda.memory_allocated() before and after.
    with torch.profiler.profile(profile_memory=True) as profile:
        loss = criterion(denoiser(noisy), clean)
    held = sum(event.self_cpu_memory_usage for event in profile.events())
    print(f"{title}: {held / 2**20:.1f} MiB held for the backward pass")
    loss.backward()
    return denoiser.weight.grad


plain = step("frozen")
freezable.trim_activations(criterion)
trimmed = step("frozen and trimmed")
print("gradients bit-identical:", torch.equal(plain, trimmed))
