"""`verify` on real models whose code reads `training`."""

import contextlib
import copy
import re

import pytest
import torch
import transformers
from support import the_loop
from support.architectures import TEXT, text
from support.particular_architectures import BUILDERS

from freezable import FreezableWarning, freeze, verify

pytestmark = pytest.mark.filterwarnings("ignore:::transformers", "ignore:::timm")


def test_it_finds_a_class_without_its_row_and_the_remedy_gives_the_loops_results():
    original, step = the_loop.prepared(BUILDERS["wav2vec2 pretraining"])

    def with_remedy(model, part):
        freeze(model, part, eval=re.search("pass eval='(.*?)'", str(caught[0].message))[1]).train()
        return contextlib.nullcontext()

    with the_loop.without_rows(("transformers", "*GumbelVectorQuantizer")):
        model = freeze(copy.deepcopy(original), "quantizer")
        with (
            pytest.warns(FreezableWarning, match="Wav2Vec2GumbelVectorQuantizer") as caught,
            verify(model),
        ):
            the_loop.train(model, step)
        the_loop.compare(original, step, "quantizer", with_remedy)


def test_it_does_not_advise_to_spare_the_experts_of_nllb():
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
