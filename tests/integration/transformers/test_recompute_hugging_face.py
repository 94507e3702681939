"""Hugging Face's gradient checkpointing, with the backward pass after the block."""

import copy

import pytest
import torch
import transformers
from support.models import observe
from support.trimmed_backward import HOOKS_RUN_INSIDE, checkpointed

from freezable import as_frozen

SIZES = {"vocab_size": 20, "hidden_size": 8, "num_hidden_layers": 3, "num_attention_heads": 2}
MODELS = {
    "layers": transformers.LlamaConfig(**SIZES, intermediate_size=8, attention_dropout=0.5),
    "h": transformers.GPT2Config(**SIZES, bos_token_id=0, eos_token_id=0),
    "decoder.layers": transformers.OPTConfig(**SIZES, ffn_dim=8),
    "encoder.layer": transformers.BertConfig(**SIZES, intermediate_size=8),
}


@pytest.mark.parametrize("layers", MODELS)
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("eval", [False, True])
@pytest.mark.parametrize("part", ["*", "{}.1", "*.weight"])
def test_backward_after_the_block(layers, reentrant, eval, part):
    plain = transformers.AutoModel.from_config(copy.deepcopy(MODELS[layers])).train()
    model = copy.deepcopy(plain)
    checkpointed(model, reentrant)
    before = [dict(vars(layer)) for layer in model.get_submodule(layers)]
    results, runs = [], []
    next(model.get_submodule(layers)[1].children()).register_forward_pre_hook(
        lambda *_: runs.append(None)
    )
    for one in (model, plain):
        torch.manual_seed(1)
        x = torch.randn(2, 5, 8, requires_grad=True)
        with as_frozen(one, part.format(layers), eval=eval):
            output = one(inputs_embeds=x, use_cache=False).last_hidden_state
        (output * torch.randn_like(output)).sum().backward()
        results.append([x.grad, *(p.grad for p in one.parameters())])
    torch.testing.assert_close(*results)
    assert observe(model) == observe(plain)
    is_held = eval and part != "*.weight"
    assert len(runs) == (1 if is_held and HOOKS_RUN_INSIDE else 2)  # 2 if it was recomputed
    for layer, attributes in zip(model.get_submodule(layers), before):
        assert layer._gradient_checkpointing_func is attributes["_gradient_checkpointing_func"]
