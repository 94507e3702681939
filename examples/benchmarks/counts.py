"""How `measure` compares with a count by hand, with real and with fake tensors.

    python examples/benchmarks/counts.py

Needs transformers and torchvision. Each figure is a ratio, and should be near 1.

The counts by hand are the textbook's, from the sizes of each architecture. A multiplication and its
addition are two FLOPs. The backward pass is twice the forward pass, less the gradient of the data.
`measure` is a little above that for attention, whose fused kernel computes its scores again.
"""

import contextlib
from collections.abc import Callable
from typing import NamedTuple

import torch
import torchvision
import transformers
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode, unset_fake_temporarily

import freezable

BATCH, PIXELS, CLASSES = 2, 64, 10
WIDTH, INNER, LAYERS, HEADS, KEY_HEADS, VOCABULARY, TOKENS = 64, 256, 2, 4, 2, 96, 32


class Case(NamedTuple):
    model: nn.Module
    #: Runs the forward pass.
    output: Callable[[], torch.Tensor]
    #: By hand, the multiplications for one sample: all, and those that read the data.
    products: int
    products_with_data: int = 0


def images():
    return torch.randn(BATCH, 3, PIXELS, PIXELS)


def resnet():
    """ResNet-18: a stem, and four stages of four 3x3 convolutions."""
    stem = (PIXELS // 2) ** 2 * 7 * 7 * 3 * 64
    products = stem + 512 * CLASSES
    before = 64
    for channels, stride in [(64, 4), (128, 8), (256, 16), (512, 32)]:
        positions = (PIXELS // stride) ** 2
        products += positions * 9 * channels * (before + 3 * channels)
        if channels != before:  # the shortcut
            products += positions * before * channels
        before = channels
    model, x = torchvision.models.resnet18(num_classes=CLASSES), images()
    return Case(model, lambda: model(x), products, stem)


def mobilenet():
    """MobileNetV2: each block widens, filters each channel by itself, and narrows."""
    stages = [  # the expansion, the channels, the blocks, and the first block's stride
        (1, 16, 1, 1),
        (6, 24, 2, 2),
        (6, 32, 3, 2),
        (6, 64, 4, 2),
        (6, 96, 3, 1),
        (6, 160, 3, 2),
        (6, 320, 1, 1),
    ]
    side, before = PIXELS // 2, 32
    products = stem = side**2 * 9 * 3 * before
    for expansion, channels, blocks, stride in stages:
        for block in range(blocks):
            inner = expansion * before
            if expansion > 1:
                products += side**2 * before * inner
            if block == 0:
                side //= stride
            products += side**2 * inner * (9 + channels)
            before = channels
    products += side**2 * before * 1280 + 1280 * CLASSES
    model, x = torchvision.models.mobilenet_v2(num_classes=CLASSES), images()
    return Case(model, lambda: model(x), products, stem)


def vit():
    patch = 16
    tokens = (PIXELS // patch) ** 2 + 1
    embedding = PIXELS**2 * 3 * WIDTH
    layer = tokens * WIDTH * (4 * WIDTH + 2 * tokens + 2 * INNER)
    products = embedding + LAYERS * layer + WIDTH * CLASSES
    sizes = (PIXELS, patch, LAYERS, HEADS, WIDTH, INNER)
    # Its `trunc_normal_` reads values, which fake tensors lack. No count depends on the values.
    with unset_fake_temporarily(), torch.device("meta"):
        model = torchvision.models.VisionTransformer(*sizes, num_classes=CLASSES)
    model.to_empty(device="cpu")
    x = images()
    return Case(model, lambda: model(x), products, embedding)


def lstm():
    """Two layers in two directions. Each of four gates reads the input and the state."""
    features = 16
    first = 2 * TOKENS * 4 * WIDTH * (features + WIDTH)
    second = 2 * TOKENS * 4 * WIDTH * (2 * WIDTH + WIDTH)
    model = nn.LSTM(features, WIDTH, 2, bidirectional=True)
    x = torch.randn(TOKENS, BATCH, features)
    return Case(model, lambda: model(x)[0], first + second, 2 * TOKENS * 4 * WIDTH * features)


def language_model(config_class, feed_forward, **options):
    """`feed_forward` is the multiplications of that part of a layer, for one token."""
    projections = 2 * WIDTH * WIDTH + 2 * WIDTH * (WIDTH * KEY_HEADS // HEADS)
    layer = projections + 2 * TOKENS * WIDTH + feed_forward
    products = TOKENS * (LAYERS * layer + WIDTH * VOCABULARY)
    config = config_class(
        vocab_size=VOCABULARY,
        hidden_size=WIDTH,
        intermediate_size=INNER,
        num_hidden_layers=LAYERS,
        num_attention_heads=HEADS,
        num_key_value_heads=KEY_HEADS,
        use_cache=False,
        **options,
    )
    # With fake tensors, torch has no grouped product in float32.
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    tokens = torch.randint(VOCABULARY, (BATCH, TOKENS))
    return Case(model, lambda: model(tokens).logits, products)


def llama():
    return language_model(transformers.LlamaConfig, 3 * WIDTH * INNER)


def mixtral():
    """A router sends each token to two of eight experts."""
    feed_forward = 8 * WIDTH + 2 * 3 * WIDTH * INNER
    experts = {"num_local_experts": 8, "num_experts_per_tok": 2}
    return language_model(transformers.MixtralConfig, feed_forward, **experts)


def ratios(build):
    """The FLOPs that are measured over those by hand, and fake bytes over real ones."""
    found, costs = {}, {}
    modes = {"real": contextlib.nullcontext(), "fake": FakeTensorMode(allow_non_fake_inputs=True)}
    for kind, mode in modes.items():
        with mode:
            case = build()
            with freezable.measure(case.model) as cost:
                case.output().sum().backward()
        forward = 2 * BATCH * case.products
        backward = 2 * forward - 2 * BATCH * case.products_with_data
        found[f"{kind} forward"] = cost.forward_flops / forward
        found[f"{kind} backward"] = cost.backward_flops / backward
        costs[kind] = cost
    found["activations"] = costs["fake"].activations / costs["real"].activations
    found["peak"] = costs["fake"].peak / costs["real"].peak
    return found


if __name__ == "__main__":
    print("FLOPs are measured over counted by hand. Activations and peak are fake over real.")
    for build in (resnet, mobilenet, vit, lstm, llama, mixtral):
        row = ratios(build)
        if build is resnet:
            print(" " * 10, *(f"{title:>14}" for title in row))
        print(f"{build.__name__:<10}", *(f"{ratio:14.3f}" for ratio in row.values()), flush=True)
