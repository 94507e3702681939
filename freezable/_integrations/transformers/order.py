"""The models of transformers that register their parts in another order than they run them.

Without these tables, `layer_decay` would give OPT's final norm the embeddings' learning rate, and
BART's first norm the head's rate. The tables follow each class's `__init__` and `forward` in
transformers 5.27.
"""

from collections.abc import Mapping
from typing import Literal

from torch import nn

from ..._torch.extension_points import package_of
from ..._training.optim.layer_decay import children_out_of_running_order

#: In every class, children with these names prepare the layers' input.
_ALWAYS_FIRST = (
    "layernorm_embedding embedding_layernorm embeddings_layer_norm embed_tokens embed_positions "
    "pos_emb position_emb post_conv_layernorm rel_embeddings relative_attention_bias "
    "relative_position_bias"
)
#: In every class, children with these names take the layers' output.
_ALWAYS_LAST = "final_layer_norm final_norm project_out pooler"

#: By class, further children that run first or last. Their names mean other things elsewhere.
_FIRST_BY_CLASS = {
    "DebertaV2Encoder": "LayerNorm conv",  # the norm is that of the relative embeddings
    "MvpEncoder": "self_attn_prompt",
    "MvpDecoder": "self_attn_prompt cross_attn_prompt",
    "ClapAudioEncoder": "batch_norm",
    "Qwen3ASREncoder": "conv2d1 conv2d2 conv2d3 conv_out",
    "Qwen3OmniMoeAudioEncoder": "conv2d1 conv2d2 conv2d3 conv_out",
}
_LAST_BY_CLASS = {
    "HubertEncoderStableLayerNorm": "layer_norm",
    "UniSpeechEncoderStableLayerNorm": "layer_norm",
    "UniSpeechSatEncoderStableLayerNorm": "layer_norm",
    "Wav2Vec2EncoderStableLayerNorm": "layer_norm",
    "WavLMEncoderStableLayerNorm": "layer_norm",
    "Wav2Vec2ConformerEncoder": "layer_norm",
    "GroundingDinoDecoder": "layer_norm",
    "MMGroundingDinoDecoder": "layer_norm",
    "EomtForUniversalSegmentation": "layernorm",
    "EomtDinov3ForUniversalSegmentation": "layernorm",
    "VideomtForUniversalSegmentation": "layernorm",
    "T5GemmaEncoder": "norm",
    "T5GemmaDecoder": "norm",
    "T5Gemma2TextEncoder": "norm",
    "T5Gemma2Decoder": "norm",
}


@children_out_of_running_order.register
def _children_run_first_or_last(module: nn.Module) -> Mapping[str, Literal["first", "last"]] | None:
    """For `layer_decay`, map a child's name to whether it runs before or after the module's layers.

    The result may have names that this module lacks. It is None if the module's class neither comes
    from transformers nor inherits from a class that does.
    """
    # Look at the base classes too, since the user or `fully_shard` may have made a subclass.
    classes = [cls for cls in type(module).__mro__ if package_of(cls) == "transformers"]
    if not classes:
        return None
    first = _ALWAYS_FIRST.split()
    last = _ALWAYS_LAST.split()
    for cls in classes:
        first += _FIRST_BY_CLASS.get(cls.__name__, "").split()
        last += _LAST_BY_CLASS.get(cls.__name__, "").split()
    places: dict[str, Literal["first", "last"]] = dict.fromkeys(first, "first")
    places.update(dict.fromkeys(last, "last"))
    return places
