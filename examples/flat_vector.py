"""Train a model through one vector: with a freeze mid-run, an EMA and a Hessian-vector product."""

import torch
from torch import nn
from torch.autograd.functional import hvp
from torch.func import functional_call
from torch.nn.functional import mse_loss

import freezable

torch.manual_seed(0)
x = torch.randn(256, 4)
y = x.sin().sum(1, keepdim=True)
model = nn.Sequential(
    nn.Sequential(nn.Linear(4, 16), nn.Tanh()),
    nn.Sequential(nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 1)),
)

flat = freezable.flatten_params(model)
for name, parameter in model.named_parameters():
    start = (parameter.data_ptr() - flat.data_ptr()) // flat.element_size()
    print(f"{name:<11} is flat[{start}:{start + parameter.numel()}]")

optimizer = torch.optim.SGD([flat], lr=0.02, momentum=0.9, weight_decay=1e-4)
ema = flat.detach().clone()
for step in range(300):
    if step == 150:
        freezable.freeze(model, "0")
        first_layer = model[0][0].weight.clone()
    optimizer.zero_grad()
    loss = mse_loss(model(x), y)
    loss.backward()
    flat.clip_grad_norm_(1.0)
    optimizer.step()
    ema.lerp_(flat.detach(), 0.05)
    if step % 100 == 99:
        print(f"step {step + 1}: loss {loss:.4f}")
print("frozen layer unchanged:", torch.equal(model[0][0].weight, first_layer))


def loss_at(vector):
    return mse_loss(functional_call(model, flat.named_views(vector), x), y)


direction = nn.functional.normalize(torch.randn_like(ema), dim=0)
_, product = hvp(loss_at, ema, direction)
print(f"at the EMA: loss {loss_at(ema):.4f}, curvature in one direction {direction @ product:.4f}")
