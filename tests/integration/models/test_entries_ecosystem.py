"""Frozen entries with other libraries, compilers and processes."""

import copy
import re

import bitsandbytes
import peft
import pytest
import timm.optim
import torch
import transformers
from support.entries_ranks import Tied, scenario
from support.models import assert_equal
from support.scripts import run_example
from support.tokens import TOKENS, config, moved_rows
from torch import nn

import freezable
from freezable import FreezableError, FreezableWarning, entries, freeze, train_only, unfreeze


def train(model, optimizer, call=None):
    before = model.embed.weight.detach().clone()
    for _ in range(2):
        optimizer.zero_grad()
        (model if call is None else call)(TOKENS).backward()
        optimizer.step()
    return moved_rows(model.embed.weight, before)


def new_rows(model):
    return train_only(model, entries(model.embed.weight, slice(9, None)), "fc")


@pytest.mark.parametrize("name", scenario.names)
def test_on_two_ranks(name):
    scenario.check(name)


@pytest.mark.parametrize("name", ["Lion", "Lamb", "AdamP", "MADGRAD"])
def test_third_party_optimizers(name):
    model = Tied()
    optimizer = getattr(timm.optim, name)(model.parameters(), lr=0.01, weight_decay=0.1)
    assert len(train(model, optimizer)) == 11
    assert train(new_rows(model), optimizer) == [9, 10]


def test_a_third_party_optimizer_treats_the_rows_as_a_tensor():
    model = new_rows(Tied())
    rows = nn.Parameter(model.embed.weight[9:].clone())
    optimizer = timm.optim.Lion([model.embed.weight, rows], lr=0.01, weight_decay=0.1)
    for _ in range(3):
        optimizer.zero_grad()
        weight = torch.cat([model.embed.weight[:9].detach(), rows])
        torch.func.functional_call(model, {"embed.weight": weight}, TOKENS).backward()
        model(TOKENS).backward()
        optimizer.step()
    assert_equal(model.embed.weight[9:], rows)


@pytest.mark.parametrize("steps_before", [0, 4])
@pytest.mark.parametrize("inner", [torch.optim.AdamW, torch.optim.SGD, torch.optim.RMSprop])
def test_lookahead(inner, steps_before):
    model = Tied()
    optimizer = timm.optim.Lookahead(inner(model.parameters(), lr=0.01, weight_decay=0.1), k=3)
    for _ in range(steps_before // 2):
        train(model, optimizer)
    new_rows(model)
    for _ in range(4):
        assert train(model, optimizer) == [9, 10]
        optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    assert len(train(unfreeze(model), optimizer)) == 11


def test_bitsandbytes_gives_a_weight_new_memory():
    conv = freeze(nn.Conv2d(4, 8, 3).to(memory_format=torch.channels_last), "weight[:6]")
    before = conv.weight.detach().clone()
    optimizer = bitsandbytes.optim.AdamW8bit(conv.parameters(), weight_decay=0.1)
    conv(torch.randn(1, 4, 3, 3)).sum().backward()
    optimizer.step()
    assert moved_rows(conv.weight.flatten(1), before.flatten(1)) == [6, 7]


def untied():
    settings = config()
    settings.tie_word_embeddings = False
    return transformers.GPT2LMHeadModel(settings)


def test_resizing_an_embedding_whose_rows_are_all_frozen():
    model = freeze(untied(), "transformer.wte.weight[:11]")
    model.resize_token_embeddings(14, mean_resizing=False)
    with pytest.raises(FreezableError, match=r"Embedding.weight.*shape was \(11, 8\)"):
        model(TOKENS[None])
    unfreeze(model, "transformer.wte", partial=False)
    freeze(model, "transformer.wte.weight[:11]")(TOKENS[None])
    assert freezable.num_trainable(model, "transformer.wte") == 3 * 8


@pytest.mark.parametrize("rows", [5, 11])
def test_resizing_an_output_layer_with_frozen_rows(rows):
    model = freeze(untied(), f"lm_head.weight[:{rows}]")
    with pytest.warns(FreezableWarning, match="'lm_head.weight' were frozen, but.*replaced"):
        model.resize_token_embeddings(14, mean_resizing=False)


def test_a_compiled_model_and_step():
    model = new_rows(Tied())
    twin, optimizer = copy.deepcopy(model), torch.optim.AdamW(model.parameters())
    optimizer.step = torch.compile(optimizer.step, backend="eager")
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert train(model, optimizer, compiled) == [9, 10]
    assert not model.embed.weight.grad[:9].any()
    train(twin, torch.optim.AdamW(twin.parameters()))
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


@pytest.mark.parametrize(
    "convert",
    [
        torch.jit.script,
        torch.fx.symbolic_trace,
        lambda model: torch.jit.trace(model, TOKENS),
        lambda model: torch.export.export(model, (TOKENS,)).module(),
    ],
)
def test_scripting_tracing_and_export(convert):
    model = new_rows(Tied())
    assert_equal(convert(model)(TOKENS), model(TOKENS))
    assert train(model, torch.optim.AdamW(model.parameters())) == [9, 10]


def test_scripting_a_module_that_has_had_the_hooks_of_a_hold_too():
    attention, x = freeze(nn.MultiheadAttention(4, 2), "in_proj_weight[:2]"), torch.randn(2, 1, 4)
    held, released = (freeze(copy.deepcopy(attention)) for _ in range(2))
    for module in (held, freezable.unfreeze(released, "in_proj_weight[4:]")):
        torch.testing.assert_close(torch.jit.script(module)(x, x, x), attention(x, x, x))


def test_new_tokens_with_lora_under_trainer(tmp_path):
    lora = peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True)
    model = peft.get_peft_model(transformers.GPT2LMHeadModel(config()), lora)
    weight = model.get_input_embeddings().weight
    before = weight.detach().clone()
    with pytest.warns(freezable.FreezableWarning, match="belong to no adapter"):
        freezable.unfreeze(model, entries(weight, slice(9, None)), partial=False)
    with model.disable_adapter():
        pass
    arguments = transformers.TrainingArguments(
        tmp_path, max_steps=3, weight_decay=0.1, use_cpu=True, report_to=[], save_strategy="no"
    )
    data = [{"input_ids": TOKENS, "labels": TOKENS}] * 8
    trainer = transformers.Trainer(model, arguments, train_dataset=data)
    trainer.train()
    assert trainer.optimizer.state[weight]["exp_avg"].shape == (2, 8)
    assert moved_rows(weight, before) == [9, 10]


@pytest.mark.parametrize(
    "call",
    [
        lambda m: freeze(m, "transformer.wte.weight[:9]"),
        lambda m: freeze(m, exclude="lm_head.weight[9:]"),
        lambda m: train_only(m, "transformer.wte.weight[9:]"),
    ],
)
@pytest.mark.filterwarnings("ignore:Tied parameters")
def test_entries_frozen_in_init_outlast_from_pretrained(call, tmp_path):
    class Model(transformers.GPT2LMHeadModel):
        def __init__(self, config):
            super().__init__(config)
            call(self)

    built = Model(config())
    built.save_pretrained(tmp_path)
    model = Model.from_pretrained(tmp_path)
    model(TOKENS[None], labels=TOKENS[None]).loss.backward()
    assert moved_rows(model.lm_head.weight.grad, 0) == [9, 10]
    assert freezable.num_trainable(model) == freezable.num_trainable(built)


@pytest.mark.slow
def test_the_benchmark_runs():
    output = run_example("benchmarks/entries.py", "1", "2000")
    assert re.search(r"(?s)entries\(\) +\d+\.\d+x +\d+\.\d+x +5.00% +True.*peft", output)


@pytest.mark.download
def test_the_example():
    output = run_example("new_tokens.py")
    assert "old rows unchanged: True" in output
    assert re.search(r"saved \d+ KB\nrestored exactly: True(?s:.*)resumed exactly: True", output)
