"""`measure` on real architectures and quantised weights, with real and with fake tensors."""

import contextlib
import re
import runpy

import bitsandbytes as bnb
import pytest
import torch
import transformers
from support.scripts import ROOT, run_example
from torch import nn
from torch._subclasses import FakeTensorMode
from torchao import quantization as ao
from transformers import masking_utils
from transformers.integrations import moe

import freezable

COUNTS = runpy.run_path(str(ROOT / "examples" / "benchmarks" / "counts.py"))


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
    assert cost.forward_flops == cost.backward_flops == 2 * 64 * 256 * 256
    assert "100% through frozen layers" in str(cost)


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
        for name, figure in vars(real).items():
            assert getattr(fake, name) == pytest.approx(figure, rel=0.05)


@pytest.mark.parametrize("name", ["resnet", "mobilenet", "vit", "lstm", "llama", "mixtral"])
def test_flops_are_a_count_by_hand_and_fake_bytes_are_the_real_ones(name):
    ratios = COUNTS["ratios"](COUNTS[name])
    assert ratios == pytest.approx(dict.fromkeys(ratios, 1), rel=0.1)
    assert ratios["real forward"] == ratios["fake forward"] == 1


def test_experts_count_where_torch_has_no_grouped_product(monkeypatch):
    monkeypatch.setattr(moe, "_can_use_grouped_mm", lambda *args: False)
    ratios = COUNTS["ratios"](COUNTS["mixtral"])
    assert ratios == pytest.approx(dict.fromkeys(ratios, 1), rel=0.02)


def cost_on_1024_tokens(mode, variant):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    family = transformers.Qwen2Config if variant == "qwen" else transformers.LlamaConfig
    config = family(vocab_size=32, use_cache=variant == "cache", **sizes, **heads)
    with mode:
        model = transformers.AutoModelForCausalLM.from_config(config)
        tokens, mask = torch.zeros(1, 1024, dtype=torch.long), None
        if variant == "checkpointed":
            name = "activation" if hasattr(model, "activation_checkpointing_enable") else "gradient"
            getattr(model, f"{name}_checkpointing_enable")()
        if variant == "padded":
            mask = (torch.arange(1024) >= 10)[None]
        with freezable.measure(model) as cost:
            model(tokens, mask, labels=tokens).loss.backward()
    return cost


@pytest.mark.parametrize("variant", ["plain", "cache", "checkpointed", "padded", "qwen"])
def test_a_fake_language_model_builds_a_mask_only_if_a_real_one_does(variant):
    find_packed = masking_utils.find_packed_sequence_indices
    real = cost_on_1024_tokens(contextlib.nullcontext(), variant)
    fake = cost_on_1024_tokens(FakeTensorMode(), variant)
    assert fake.activations == pytest.approx(real.activations, rel=0.01)
    assert fake.peak == pytest.approx(real.peak, rel=0.1)
    assert masking_utils.find_packed_sequence_indices is find_packed


@pytest.mark.parametrize(("features", "hidden"), [(16, 256), (300, 50)])
def test_a_fake_lstm_has_the_activations_of_a_real_one(features, hidden):
    """The size of the workspace is that of a recent torch, which the integration tests have."""
    costs = []
    for mode in (contextlib.nullcontext, FakeTensorMode):
        with mode():
            model = nn.LSTM(features, hidden, batch_first=True)
            with freezable.measure(model) as cost:
                model(torch.zeros(8, 30, features))[0].sum().backward()
        costs.append(cost)
    real, fake = costs
    assert fake.activations == pytest.approx(real.activations, rel=0.05)


@pytest.mark.slow
def test_the_benchmark_runs():
    output = run_example("benchmarks/costs.py", "tiny")
    assert re.search(r"full fine-tuning, checkpointed( +\d+\.\d+){6}", output)
