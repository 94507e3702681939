"""`measure` on quantised weights, and on a language model with fake tensors."""

import re

import bitsandbytes as bnb
import pytest
import torch
import transformers
from support.scripts import run_example
from torch import nn
from torch._subclasses import FakeTensorMode
from torchao import quantization as ao

import freezable


def nf4():
    return bnb.nn.Linear4bit(256, 256, False, torch.float32, False, "nf4").to("cpu")


def int8():
    layer = nn.Linear(256, 256, bias=False)
    ao.quantize_(layer, ao.Int8WeightOnlyConfig())
    return layer


@pytest.mark.parametrize(
    ("build", "codes", "scales"), [(nf4, 256 * 128, 256 * 4 * 4), (int8, 256 * 256, 256 * 4)]
)
def test_quantised_weights_count_as_stored(build, codes, scales):
    layer = freezable.freeze(build())
    with freezable.measure(layer) as cost:
        layer(torch.randn(64, 256, requires_grad=True)).sum().backward()
    assert cost.weights == pytest.approx(codes + scales, abs=256)  # torchao may keep zero points
    assert cost.backward_flops == 2 * 64 * 256 * 256
    assert str(cost).endswith("100% through frozen layers")


def turns_of_a_llama():
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=64, num_hidden_layers=2, use_cache=False, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    optimizer, tokens = torch.optim.AdamW(model.parameters()), torch.zeros(2, 32, dtype=torch.long)
    rotation, costs = freezable.Rotation("model.layers", every=1, order="ascending"), []
    for step in range(2):
        rotation.apply(model, step, optimizer)
        freezable.upcast_trainable(model)
        with freezable.measure(model, optimizer) as cost:
            with torch.autocast("cpu", torch.bfloat16):
                loss = model(tokens, labels=tokens).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        costs.append(cost)
    return costs


def test_fake_tensors_give_the_costs_of_a_rotation():
    lower, upper = turns_of_a_llama()
    assert (lower.weights, lower.optimizer) == (upper.weights, upper.optimizer)
    assert lower.activations > upper.activations
    with FakeTensorMode():
        fakes = turns_of_a_llama()
    for fake, real in zip(fakes, (lower, upper)):
        assert vars(fake) == pytest.approx(vars(real), rel=0.05)


@pytest.mark.slow
def test_the_benchmark_runs():
    output = run_example("benchmarks/costs.py", "tiny")
    assert re.search(r"full fine-tuning, checkpointed( +\d+\.\d+){6}", output)
