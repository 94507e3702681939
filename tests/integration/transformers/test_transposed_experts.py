"""Files whose tensors have the model's names, but another layout."""

import pytest
import transformers
from safetensors.torch import save_file
from support.models import assert_equal, refused, weights

from freezable import changed_state_dict, load_weights

pytest.importorskip("transformers", "5")


def qwen(experts=2):
    sizes = {"hidden_size": 8, "intermediate_size": 8}
    text = {
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "vocab_size": 8,
        "num_experts": experts,
        "num_experts_per_tok": 1,
        "moe_intermediate_size": 3,
    }
    vision = {"depth": 1, "num_heads": 2, "out_hidden_size": 8, "deepstack_visual_indexes": []}
    config = transformers.Qwen3VLMoeConfig(
        text_config={**sizes, **text}, vision_config={**sizes, **vision}
    )
    return transformers.Qwen3VLMoeForConditionalGeneration(config)


@pytest.mark.parametrize("is_transposed", [False, True])
def test_qwen3_vl_moe_loads_as_with_from_pretrained(tmp_path, is_transposed):
    source = qwen()
    saved = weights(source)
    for name in saved:
        if is_transposed and ".experts." in name:
            saved[name] = saved[name].transpose(1, 2).contiguous()
    source.config.save_pretrained(tmp_path)
    save_file(saved, tmp_path / "model.safetensors", {"format": "pt"})

    load_weights(model := qwen(), tmp_path)
    assert_equal(weights(model), weights(source))
    assert_equal(weights(model), weights(type(model).from_pretrained(tmp_path)))
    assert changed_state_dict(model, tmp_path) == {}
    with refused(larger := qwen(experts=4), "experts.gate_up_proj' has shape"):
        load_weights(larger, tmp_path)
