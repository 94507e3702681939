"""Each part of real architectures trains in float32, beside a frozen rest in half precision."""

import copy

import pytest
import torch
from support.architectures import BUILDERS
from support.models import assert_equal, weights
from torch import nn

import freezable

pytestmark = pytest.mark.filterwarnings("ignore:::transformers", "ignore:::timm")
#: A decoder, an encoder, an encoder-decoder, vision with language, audio, and convolutions.
KINDS = ["llama", "bert", "t5", "llava", "whisper", "hf resnet"]
MORE = ["gpt2", "opt", "bart", "clip", "wav2vec2", "hf vit", "vit", "convnext", "timm convnext"]
MORE += ["densenet", "swin", "timm vit", "mamba"]


def loss_of(model, step, half):
    torch.manual_seed(1)
    with torch.autocast("cpu", half):
        return sum(loss.float() for loss in step(model).values())


def parts_of(model):
    """The first module of each class and name that has parameters of its own."""
    parts = {}
    for path, module in model.named_modules():
        if own := list(module.parameters(recurse=False)):
            parts.setdefault((type(module), path.rpartition(".")[2]), own)
    return list(parts.values())


def some_parameters(model):
    """Every third one, and the embeddings, behind which each LayerNorm has to be float32."""
    embeddings = [m.weight for m in model.modules() if isinstance(m, nn.Embedding)]
    return [*embeddings, *list(model.parameters())[::3]]


def train(model, step, half):
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-5)
    for _ in range(2):
        optimizer.zero_grad()
        loss_of(model, step, half).backward()
        optimizer.step()


@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", KINDS)
def test_it_matches_an_upcast_by_hand(name, half):
    model, step = BUILDERS[name]()
    by_hand = copy.deepcopy(model.to(half))
    freezable.upcast_trainable(model)
    freezable.train_only(model, some_parameters(model), eval=False, partial=False)
    by_hand.requires_grad_(False)
    for param in some_parameters(by_hand):
        param.requires_grad_().data = param.data.float()
    for module in by_hand.modules():
        if isinstance(module, nn.LayerNorm) or (
            isinstance(module, nn.BatchNorm2d)
            and (module.weight.requires_grad or module.bias.requires_grad)
        ):
            module.float()
    train(model, step, half), train(by_hand, step, half)
    assert_equal(weights(model), weights(by_hand))


@pytest.mark.parametrize(
    ("name", "half"),
    [("bert", torch.bfloat16)]
    + [pytest.param(name, torch.float16, marks=pytest.mark.slow) for name in KINDS]
    + [
        pytest.param(n, torch.bfloat16, marks=pytest.mark.slow) for n in KINDS + MORE if n != "bert"
    ],
    ids=str,
)
def test_every_part_trains(name, half):
    model, step = BUILDERS[name]()
    freezable.upcast_trainable(model.to(half))
    trained = 0
    for part in parts_of(model):
        freezable.train_only(model, part, partial=False)
        matrices = {p for p in model.parameters() if p.dim() > 1 and p.dtype == torch.float32}
        assert matrices <= set(part)
        if (loss := loss_of(model, step, half)).requires_grad:
            loss.backward()
            gradients = [p.grad for p in part if p.grad is not None]
            assert all(g.dtype == torch.float32 and g.isfinite().all() for g in gradients)
            trained += 1
    assert trained >= len(parts_of(model)) - 2  # a loss may leave out a norm or a mask token
