"""Torch's elementwise optimizers, with options that give them state, and two of a user's."""

import functools

import torch
from torch import optim

OPTIMIZERS = {
    "SGD": functools.partial(optim.SGD, lr=0.1),
    "SGD with momentum": functools.partial(
        optim.SGD, lr=0.1, momentum=0.9, dampening=0.1, weight_decay=0.1
    ),
    "Adam": functools.partial(optim.Adam, amsgrad=True, weight_decay=0.1),
    "Adam foreach": functools.partial(optim.Adam, foreach=True),
    "AdamW": optim.AdamW,
    "Adadelta": optim.Adadelta,
    "Adagrad": functools.partial(optim.Adagrad, lr_decay=0.1, initial_accumulator_value=0.1),
    "Adamax": optim.Adamax,
    "ASGD": functools.partial(optim.ASGD, t0=2),
    "NAdam": optim.NAdam,
    "RAdam": optim.RAdam,
    "RMSprop": functools.partial(optim.RMSprop, momentum=0.5, centered=True),
    "Rprop": optim.Rprop,
}


class TakesMissingForZeros(optim.Optimizer):
    """Momentum and weight decay, applied to every parameter as the reference Muon does."""

    def __init__(self, params, lr=0.1):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self, closure=None):
        if closure:
            with torch.enable_grad():
                closure()
        for group in self.param_groups:
            for param in group["params"]:
                self.step_one(param, group["lr"])

    def step_one(self, param, lr):
        if param.grad is None:
            param.grad = torch.zeros_like(param)
        momentum = self.state[param].setdefault("momentum", torch.zeros_like(param))
        momentum.lerp_(param.grad, 0.1)
        param.mul_(1 - lr * 0.1).add_(momentum, alpha=-lr)


class SkipsMissing(TakesMissingForZeros):
    def step_one(self, param, lr):
        if param.grad is not None:
            super().step_one(param, lr)
