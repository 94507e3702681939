"""A GAN for a 2-D Gaussian, whose generator step leaves the discriminator without gradients."""

import torch
from torch import nn
from torch.nn.functional import softplus

import freezable

torch.manual_seed(0)
target = torch.tensor([2.0, -1.0])
generator = nn.Linear(2, 2)
discriminator = nn.Sequential(nn.Linear(2, 32), nn.LeakyReLU(), nn.Linear(32, 1))
optimize_g = torch.optim.Adam(generator.parameters(), lr=5e-3, betas=(0.5, 0.99))
optimize_d = torch.optim.Adam(discriminator.parameters(), lr=5e-3, betas=(0.5, 0.99))

for _ in range(1000):
    real, fake = target + torch.randn(64, 2), generator(torch.randn(64, 2))
    (softplus(-discriminator(real)) + softplus(discriminator(fake.detach()))).mean().backward()
    optimize_d.step()
    optimize_d.zero_grad()

    # Gradients flow through the discriminator, but not into it. Its mode stays as it is.
    with freezable.as_frozen(discriminator, eval=False):
        softplus(-discriminator(fake)).mean().backward()
    optimize_g.step()
    optimize_g.zero_grad()

print("target mean:   ", target.tolist())
print("generated mean:", [round(value, 1) for value in generator.bias.tolist()])
print("discriminator got no gradient:", all(p.grad is None for p in discriminator.parameters()))
