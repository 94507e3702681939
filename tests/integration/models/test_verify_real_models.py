"""`verify` on real models whose code reads `training`."""

import pytest
import torch
import transformers
from support import the_loop
from support.architectures import TEXT, text
from support.particular_architectures import BUILDERS

from freezable import freeze, verify

pytestmark = pytest.mark.filterwarnings("ignore:::transformers", "ignore:::timm")


def test_it_passes_on_the_experts_of_nllb():
    model, step = BUILDERS["nllb moe"]()
    with verify(freeze(model, "model.decoder.layers"), ignore="model.encoder"):
        the_loop.train(model, step)


def test_it_passes_on_a_frozen_i_bert():
    model = transformers.IBertForMaskedLM(transformers.IBertConfig(quant_mode=True, **TEXT))
    model(**text())  # This gives the activations their ranges.
    query = freeze(model, "ibert.encoder").ibert.encoder.layer[0].attention.self.query
    with torch.no_grad():
        query.bias.fill_(1)
        model.ibert.embeddings.LayerNorm.weight.mul_(2)  # as training would change the scale
    before = query.bias_integer
    with verify(model, ignore="ibert.embeddings.LayerNorm.bias"):  # I-BERT detaches it
        model(**text()).loss.backward()
    assert not torch.equal(query.bias_integer, before)


def test_it_passes_on_a_table_of_positions_that_grows():
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    config = transformers.LlamaConfig(**TEXT | {"max_position_embeddings": 2}, rope_parameters=rope)
    model = freeze(transformers.LlamaForCausalLM(config), "model")
    before = model.model.rotary_emb.inv_freq
    with verify(model):
        model(**text()).loss.backward()
    assert not torch.equal(model.model.rotary_emb.inv_freq, before)
