"""`trim_activations` with real architectures, the compiler and several processes."""

import copy
import re

import peft
import pytest
import torch
import torchvision
import transformers
from support.activation_ranks import scenario
from support.activations import (
    assert_same_bits,
    assert_unchanged,
    bfloat16,
    held,
    net,
    saving,
    step,
)
from support.scripts import run_example
from torch import nn

from freezable import freeze, select, trim_activations


@pytest.mark.slow
@pytest.mark.parametrize("name", scenario.names)
def test_on_two_ranks(name):
    scenario.check(name)


@pytest.mark.parametrize(
    ("name", "less"), [("resnet18", 20), ("mobilenet_v2", 40), ("squeezenet1_1", 10)]
)
def test_torchvision(name, less):
    model = freeze(torchvision.models.get_model(name, num_classes=2))
    image = torch.randn(1, 3, 65, 47, requires_grad=True)
    assert_unchanged(model, image)
    assert saving(model, lambda: model(image)) > less


@pytest.mark.parametrize(
    ("kind", "target"),
    [("llama", {"target_modules": ["q_proj"]}), ("gpt2", {"fan_in_fan_out": True})],
)
def test_lora_under_autocast_holds_no_copy_of_a_frozen_weight(kind, target):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "vocab_size": 50}
    config = transformers.AutoConfig.for_model(
        kind, num_attention_heads=2, tie_word_embeddings=False, **sizes
    )
    model = transformers.AutoModelForCausalLM.from_config(config)
    model = peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=False, **target)).eval()
    x = torch.randn(2, 3, 32, requires_grad=True)
    forward = bfloat16()(lambda: model(inputs_embeds=x, use_cache=False).logits.sum())
    leaves = [x, *select(model, trainable=True).values()]
    layers = select(model, exclude=nn.Embedding, trainable=False).values()

    plain, gradients = held(forward), torch.autograd.grad(forward(), leaves)
    with trim_activations(model):
        assert plain - held(forward) == sum(2 * w.numel() for w in layers if w.ndim == 2)
        assert_same_bits(torch.autograd.grad(forward(), leaves), gradients)


class Broken(nn.Module):
    def forward(self, x):
        torch._dynamo.graph_break()
        return x.relu()


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # the compiler's own, at a graph break
@pytest.mark.parametrize("fullgraph", [True, False])
def test_compiled(fullgraph):
    torch.compiler.reset()
    model = nn.Sequential(net()) if fullgraph else nn.Sequential(net(), Broken())
    twin, x = copy.deepcopy(model), torch.randn(1, 3, 12, 12)
    with trim_activations(model):
        ours, theirs = (
            step(torch.compile(m, backend="eager", fullgraph=fullgraph), x) for m in (model, twin)
        )
        assert_same_bits(ours, theirs)
        if fullgraph:
            assert torch.equal(torch.export.export(model, (x,)).module()(x), twin(x))


@pytest.mark.filterwarnings("ignore:The .grad attribute")
def test_like_blocks_share_compiled_code():
    torch.compiler.reset()
    graphs, x = [], torch.randn(2, 4, requires_grad=True)
    blocks = [Block() for _ in range(3)]
    model = freeze(nn.Sequential(*blocks))
    plain = torch.autograd.grad(model(x).sum(), x)
    trim_activations(model)
    backend = lambda graph, inputs: graphs.append(graph) or graph  # noqa: E731
    for block in blocks:
        block.compile(backend=backend)
    assert_same_bits(torch.autograd.grad(model(x).sum(), x), plain)
    assert len(graphs) == 1


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)

    def forward(self, x):
        return self.fc(x).relu() + x


def test_example():
    output = run_example("perceptual_loss.py")
    plain, trimmed = map(float, re.findall(r"([\d.]+) MiB", output))
    assert plain > 8 * trimmed > 0
    assert "bit-identical: True" in output


@pytest.mark.slow
def test_benchmark_runs():
    output = run_example("benchmarks/activations.py", "1", "quick")
    assert len(re.findall(r"trim_activations .*\dx +bit-identical", output)) == 3
