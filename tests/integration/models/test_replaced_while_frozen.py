"""Weights that another library replaces between a freeze and its `unfreeze`."""

import pytest
import torch
import transformers
from support.models import trainable
from torch import nn
from torchao import quantization as ao

from freezable import FreezableWarning, freeze, num_trainable, unfreeze


@pytest.mark.parametrize("config", [ao.Int8WeightOnlyConfig, ao.Float8WeightOnlyConfig])
def test_a_weight_that_is_quantised_while_frozen_stays_off(config):
    model = freeze(nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64)))
    ao.quantize_(model, config())
    with pytest.warns(FreezableWarning, match="'0.weight', '1.weight' are quantised"):
        unfreeze(model)
    assert trainable(model) == {"0.bias", "1.bias"}
    assert num_trainable(model) == 128


def llama(is_tied):
    sizes = {"vocab_size": 8, "hidden_size": 4, "intermediate_size": 4, "num_attention_heads": 1}
    config = transformers.LlamaConfig(num_hidden_layers=1, tie_word_embeddings=is_tied, **sizes)
    return transformers.LlamaForCausalLM(config)


def test_unfreeze_says_why_a_resized_head_stays_frozen_and_its_remedy_works():
    model = freeze(llama(is_tied=False))
    model.resize_token_embeddings(10, mean_resizing=False)
    with pytest.warns(FreezableWarning, match=r"unfreeze\('lm_head', partial=False\)"):
        unfreeze(model.train())
    assert not model.lm_head.weight.requires_grad
    assert trainable(unfreeze(model, "lm_head", partial=False)) == trainable(llama(is_tied=False))


def test_a_resized_head_that_is_tied_trains_again():
    model = freeze(llama(is_tied=True))
    model.resize_token_embeddings(10, mean_resizing=False)
    assert trainable(unfreeze(model)) == trainable(llama(is_tied=True))


def test_pretrained_vectors_that_replace_a_frozen_table_stay_off():
    model = freeze(nn.Sequential(nn.Embedding(3, 2), nn.Linear(2, 1)))
    model[0] = nn.Embedding.from_pretrained(torch.ones(3, 2))
    with pytest.warns(FreezableWarning, match="'0.weight' stay frozen"):
        assert trainable(unfreeze(model)) == {"1.weight", "1.bias"}
