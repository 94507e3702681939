"""`layer_decay` on models that register their parts in another order than they run them."""

import pytest
import torch
import transformers

from freezable import layer_decay, param_groups

SIZES = {"hidden_size": 8, "num_attention_heads": 2, "num_hidden_layers": 2}
TEXT = {"input_ids": torch.tensor([[4, 5, 6]])}


def opt():
    config = transformers.OPTConfig(vocab_size=8, ffn_dim=8, word_embed_proj_dim=4, **SIZES)
    return transformers.OPTModel(config), "decoder.layers", TEXT


def bart():
    sizes = {"layers": 2, "attention_heads": 2, "ffn_dim": 8}
    sizes = {f"{side}_{key}": sizes[key] for side in ("encoder", "decoder") for key in sizes}
    model = transformers.MBartModel(transformers.MBartConfig(vocab_size=8, d_model=8, **sizes))
    return model, "encoder.layers, decoder.layers", TEXT


def deberta():
    options = {"relative_attention": True, "norm_rel_ebd": "layer_norm", "intermediate_size": 8}
    config = transformers.DebertaV2Config(vocab_size=8, **options, **SIZES)
    return transformers.DebertaV2Model(config), "encoder.layer", TEXT


def wav2vec2(stable):
    convolutions = {"conv_dim": [8], "conv_kernel": [2], "conv_stride": [2], "intermediate_size": 8}
    options = {"do_stable_layer_norm": stable, "num_conv_pos_embedding_groups": 2}
    model = transformers.Wav2Vec2Model(
        transformers.Wav2Vec2Config(**convolutions, **options, **SIZES)
    )
    return model, "encoder.layers", {"input_values": torch.randn(1, 16)}


MODELS = {
    "opt": opt,
    "mbart": bart,
    "deberta": deberta,
    "wav2vec2": lambda: wav2vec2(False),
    "stable wav2vec2": lambda: wav2vec2(True),
}


def rates(model, layers):
    groups = param_groups(model, layer_decay(model, layers, lr=1.0, decay=0.5))
    return {param: group["lr"] for group in groups for param in group["params"]}


@pytest.mark.parametrize("build", MODELS.values(), ids=MODELS)
def test_the_rates_rise_in_the_order_in_which_the_modules_run(build):
    model, layers, inputs = build()
    rate_of, in_order = rates(model, layers), {}
    for module in model.modules():
        module.register_forward_pre_hook(
            lambda module, _: in_order.update({p: rate_of[p] for p in module.parameters(False)})
        )
    model.eval()(**inputs)
    assert list(in_order.values()) == sorted(in_order.values())
    assert len(set(in_order.values())) >= 3


def test_the_final_norm_of_opt_gets_the_top_rate():
    model, layers, _ = opt()
    rate_of = rates(model, layers)
    assert rate_of[model.decoder.final_layer_norm.weight] == 1.0
    assert rate_of[model.decoder.layers[0].final_layer_norm.weight] == 0.25
    assert rate_of[model.decoder.project_in.weight] == 0.125


def test_the_relative_embeddings_of_deberta_get_the_lowest_rate():
    model, layers, _ = deberta()
    assert rates(model, layers)[model.encoder.rel_embeddings.weight] == 0.125
