"""A whole AdamW step, over the parameters and over a flat vector.

python examples/benchmarks/flat_step.py [rounds [model ...]] [--device cuda]
"""

import copy
import sys
from statistics import median

import torch
from timing import clock, medians, take_device
from torch import nn

import freezable

DEVICE = take_device()


def mlp():
    layers = [part for _ in range(200) for part in (nn.Linear(32, 32), nn.Tanh())]
    model = nn.Sequential(*layers)
    for layer in model[::2]:  # keeps gradients far from the slow subnormal range
        nn.init.orthogonal_(layer.weight)
        nn.init.zeros_(layer.bias)
    return model, torch.randn(16, 32), 100


def transformer(width, depth, batch, rounds):
    layer = nn.TransformerEncoderLayer(width, 4, 4 * width, dropout=0.0, batch_first=True)
    return nn.TransformerEncoder(layer, depth), torch.randn(batch, 16, width), rounds


def resnet18_size():
    widths = [3, *[64] * 5, *[128] * 4, *[256] * 4, *[512] * 4]
    layers = []
    for before, after in zip(widths, widths[1:]):  # noqa: RUF007
        conv = nn.Conv2d(before, after, 3, 1 + (before != after), 1, bias=False)
        layers += [conv, nn.BatchNorm2d(after), nn.ReLU()]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 1000)]
    return nn.Sequential(*layers, *head), torch.randn(8, 3, 64, 64), 30


def distilgpt2_size():
    body, _, rounds = transformer(768, 6, 2, 12)
    embedding, head = nn.Embedding(50257, 768), nn.Linear(768, 50257, bias=False)
    head.weight = embedding.weight
    return nn.Sequential(embedding, body, head), torch.randint(50257, (2, 32)), rounds


MODELS = {
    "mlp": mlp,
    "transformer": lambda: transformer(64, 12, 8, 100),
    "resnet18-size": resnet18_size,
    "distilgpt2-size": distilgpt2_size,
}


class Step:
    """One training step, in phases."""

    def __init__(self, model, x, params, clip, fused=None, set_to_none=True):
        optimizer = torch.optim.AdamW(params, lr=1e-5, fused=fused)
        self.phases = {
            "zero_grad": lambda: optimizer.zero_grad(set_to_none),
            "forward and backward": lambda: model(x).square().mean().backward(),
            "clip": lambda: clip(1.0),
            "step": optimizer.step,
        }

    def __call__(self):
        for phase in self.phases.values():
            phase()

    def profile(self, rounds):
        """Each phase's time. This waits for the device after each, which a real step does not."""
        times = {name: [] for name in self.phases}
        for _ in range(rounds):
            for name, phase in self.phases.items():
                start = clock(DEVICE)
                phase()
                times[name].append(clock(DEVICE) - start)
        return ", ".join(f"{name} {median(t) * 1e3:.1f}" for name, t in times.items())


def per_tensor(model, x, fused):
    params = list(model.parameters())
    return Step(model, x, params, lambda limit: nn.utils.clip_grad_norm_(params, limit), fused)


def flat(model, x, fused):
    vector = freezable.flatten_params(model)
    return Step(model, x, [vector], vector.clip_grad_norm_, fused)


def contiguous(model, x):
    """The `contiguous-params` package, which trains only with `set_to_none=False`."""
    from contiguous_params import ContiguousParams

    params = ContiguousParams(model.parameters()).contiguous()
    return Step(model, x, params, lambda n: nn.utils.clip_grad_norm_(params, n), None, False)


for name in sys.argv[2:] or MODELS:
    torch.manual_seed(0)
    model, x, rounds = MODELS[name]()
    model, x = model.to(DEVICE), x.to(DEVICE)
    if len(sys.argv) > 1:
        rounds = int(sys.argv[1])
    contenders = {
        (build.__name__, fused): build(copy.deepcopy(model), x, fused)
        for build in (per_tensor, flat)
        for fused in (None, True)
    }
    if name == "mlp":
        try:
            contenders["contiguous", None] = contiguous(copy.deepcopy(model), x)
        except ImportError:
            print("(install contiguous-params to compare with it)")
    t = medians(contenders, rounds, lead_in=True, device=DEVICE)
    base = t["per_tensor", None]
    print(
        f"{name}: {len(list(model.parameters()))} tensors, "
        f"{freezable.num_trainable(model) / 1e6:.1f}M parameters, {base * 1e3:.0f} ms a step\n"
        f"  flat against per-tensor              {base / t['flat', None]:5.2f}x\n"
        f"  flat against per-tensor, both fused  {t['per_tensor', True] / t['flat', True]:5.2f}x\n"
        f"  per-tensor, fused against default    {base / t['per_tensor', True]:5.2f}x"
    )
    if ("contiguous", None) in t:
        print(f"  contiguous-params against per-tensor {base / t['contiguous', None]:5.2f}x")
    for (kind, fused), step in contenders.items():
        print(f"    ms, {kind + ', fused' * bool(fused):<18}{step.profile(min(rounds, 5))}")
