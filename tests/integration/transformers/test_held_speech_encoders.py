"""In training mode, the feature encoder of a speech model marks its input for checkpointing."""

import copy

import pytest
import torch
import transformers as hf
from support.trimmed_backward import assert_same, checkpointed, step, with_hand_flags

from freezable import as_frozen, train_only

SIZES = {
    "hidden_size": 16,
    "intermediate_size": 8,
    "num_attention_heads": 2,
    "num_hidden_layers": 2,
}
CONVOLUTIONS = {"conv_dim": (8, 8), "conv_kernel": (4, 4), "conv_stride": (2, 2)}
NOISES = (
    "hidden_dropout",
    "activation_dropout",
    "attention_dropout",
    "layerdrop",
    "mask_time_prob",
)
AUDIO, LABELS = torch.linspace(-1, 1, 160).view(2, 80), torch.tensor([0, 1])


def build(family):
    config = getattr(hf, f"{family}Config")(**SIZES, **CONVOLUTIONS, **dict.fromkeys(NOISES, 0.0))
    model = getattr(hf, f"{family}ForSequenceClassification")(config)
    return model, [f"{model.base_model_prefix}.encoder.layers.1", "classifier"]


def losses(model):
    return {"loss": model(AUDIO, labels=LABELS).loss}


@pytest.mark.parametrize("family", ["Wav2Vec2", "Hubert", "Data2VecAudio", "UniSpeech"])
def test_a_layer_behind_a_held_encoder_trains_under_reentrant_checkpointing(family):
    model, trained = build(family)
    loop = with_hand_flags(copy.deepcopy(checkpointed(model, reentrant=True)), *trained)
    expected, _ = step(loop, losses)
    assert any(name.startswith(trained[0]) for name in expected)
    with as_frozen(model, exclude=trained):
        assert_same(step(model, losses)[0], expected)
    assert_same(step(train_only(model, trained), losses)[0], expected)


def test_with_the_other_kind_no_frozen_layer_runs_backward():
    model, trained = build("Wav2Vec2")
    assert step(checkpointed(train_only(model, trained)), losses)[1] == {trained[0]}
