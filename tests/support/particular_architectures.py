"""More models for the `BUILDERS` of architectures.py, one for each family of known classes."""

import timm
import torch
import transformers as hf

from support.architectures import (
    BUILDERS,
    REAL_TIME,
    SEQUENCES,
    SPEECH,
    TEXT,
    TOKENS,
    boxes,
    ids,
    images,
    losses_of,
    pictures,
    pretrained,
    text,
)


def masked_sound():
    mask = (torch.arange(20) % 2).expand(2, 20).bool()
    negatives = torch.randint(0, 40, (2, 20, 2))
    return {
        "input_values": torch.randn(2, 160),
        "mask_time_indices": mask,
        "sampled_negative_indices": negatives,
    }


CODES = {"num_codevectors_per_group": 4, "codevector_dim": 8, "proj_codevector_dim": 8}
pretrained("wav2vec2 pretraining", "Wav2Vec2ForPreTraining", masked_sound, **CODES, **SPEECH)


def speech():
    return {
        "input_ids": ids(),
        "spectrogram_labels": torch.randn(2, 16, 4),
        "duration_labels": torch.full((2, 8), 2),
        "pitch_labels": torch.randn(2, 8, 1),
        "energy_labels": torch.randn(2, 8, 1),
    }


pretrained(
    "fastspeech2",
    "FastSpeech2ConformerModel",
    speech,
    hidden_size=8,
    num_mel_bins=4,
    speech_decoder_postnet_layers=2,
    speech_decoder_postnet_units=8,
    **{f"{side}_layers": 1 for side in ("encoder", "decoder")},
    **{f"{side}_linear_units": 8 for side in ("encoder", "decoder")},
    **{f"{name}_predictor_layers": 1 for name in ("duration", "energy", "pitch")},
    **{f"{name}_predictor_channels": 8 for name in ("duration", "energy", "pitch")},
)


def clicks():
    return {
        "pixel_values": images(64),
        "input_points": torch.full((2, 1, 1, 2), 20.0),
        "multimask_output": False,
    }


pretrained(
    "sam 2",
    "Sam2Model",
    clicks,
    vision_config={
        "backbone_config": {
            "model_type": "sam2_hiera_det_model",
            "hidden_size": 4,
            "image_size": [64, 64],
            "blocks_per_stage": [1, 1, 1, 1],
            "embed_dim_per_stage": [4, 8, 16, 32],
            "num_attention_heads_per_stage": [1, 1, 1, 1],
            "global_attention_blocks": [],
        },
        "backbone_channel_list": [32, 16, 8, 4],
        "backbone_feature_sizes": [[16, 16], [8, 8], [4, 4]],
        "fpn_hidden_size": 16,
    },
    prompt_encoder_config={"hidden_size": 16, "image_size": 64},
    mask_decoder_config={
        "hidden_size": 16,
        "mlp_dim": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "iou_head_hidden_dim": 8,
    },
)
pretrained(
    "rt-detr v2",
    "RTDetrV2ForObjectDetection",
    boxes,
    eval_size=64,
    decoder_n_levels=2,
    **REAL_TIME,
)


def prompts():
    return {
        "pixel_values": images(64),
        "classes_input_ids": ids(),
        "classes_attention_mask": torch.ones(2, 8, dtype=torch.long),
        "tasks_input_ids": ids(),
        "tasks_attention_mask": torch.ones(2, 8, dtype=torch.long),
        "classes_structure": torch.tensor([1, 1]),
    }


def omdet():
    swin = {"embed_dim": 8, "depths": [1, 1], "num_heads": [1, 1], "window_size": 4}
    config = hf.OmDetTurboConfig(
        text_config={"model_type": "clip_text_model", **TEXT, "hidden_size": 8},
        backbone_config={"model_type": "swin", "out_indices": [1, 2], **swin},
        apply_layernorm_after_vision_backbone=False,
        image_size=64,
        eval_size=64,
        encoder_in_channels=[8, 16],
        vision_features_channels=[16, 16],
        encoder_projection_indices=[1],
        num_feature_levels=2,
        num_queries=4,
        decoder_num_layers=2,
        text_projection_in_dim=8,
        text_projection_out_dim=8,
        **{f"{part}_hidden_dim": 16 for part in ("task_encoder", "encoder", "decoder")},
        **{f"{part}_dim_feedforward": 8 for part in ("encoder", "decoder")},
        class_embed_dim=8,
    )

    def step(model):
        output = model(**prompts())
        return losses_of({name: output[f"decoder_{name}_logits"] for name in ("coord", "class")})

    return hf.OmDetTurboForObjectDetection(config), step


BUILDERS["omdet-turbo"] = omdet


def series():
    return {
        "past_values": torch.randn(2, 10),
        "past_time_features": torch.randn(2, 10, 1),
        "past_observed_mask": torch.ones(2, 10),
        "future_values": torch.randn(2, 4),
        "future_time_features": torch.randn(2, 4, 1),
    }


pretrained(
    "autoformer",
    "AutoformerForPrediction",
    series,
    prediction_length=4,
    context_length=8,
    label_length=4,
    lags_sequence=[1, 2],
    num_time_features=1,
    moving_average=3,
    autocorrelation_factor=1,
    **SEQUENCES,
)
pretrained(
    "nllb moe",
    "NllbMoeForConditionalGeneration",
    text,
    num_experts=4,
    expert_capacity=2,
    encoder_sparse_step=1,
    decoder_sparse_step=1,
    **SEQUENCES,
    **TOKENS,
)
pretrained(
    "hf levit",
    "LevitForImageClassification",
    lambda: {**pictures(), "pixel_values": images(64)},
    image_size=64,
    hidden_sizes=[16, 16, 16],
    num_attention_heads=[1, 1, 1],
    depths=[1, 1, 1],
    key_dim=[8, 8, 8],
)


def repvit():
    model = timm.models.RepVit(embed_dim=(8, 16), depth=(1, 1), num_classes=3)
    model.set_distilled_training()
    return model, lambda model: losses_of(dict(zip("ab", model(images()))))


BUILDERS["timm repvit"] = repvit

#: A policy, as its package and pattern; then a model, and its part that needs the policy.
HARMED = [
    ("torchvision", "RegionProposalNetwork", "faster r-cnn", "rpn"),
    ("torchvision", "RoIHeads", "faster r-cnn", "roi_heads"),
    ("timm", "RepVitClassifier", "timm repvit", "head"),
    ("transformers", "RTDetrV2Model", "rt-detr v2", "model"),
    ("transformers", "*AIFILayer", "rt-detr v2", "model.encoder"),
    ("transformers", "DFineDecoder", "d-fine", "model.decoder"),
    ("transformers", "LwDetrAttention", "lw-detr", "model.decoder"),
    ("transformers", "OmDetTurboDecoder", "omdet-turbo", "decoder"),
    ("transformers", "OmDetTurboHybridEncoder", "omdet-turbo", "encoder"),
    ("transformers", "Sam2*MaskDecoder", "sam 2", "mask_decoder"),
    ("transformers", "*GumbelVectorQuantizer", "wav2vec2 pretraining", "quantizer"),
    ("transformers", "FastSpeech2ConformerDurationPredictor", "fastspeech2", "duration_predictor"),
    ("transformers", "AutoformerAttention", "autoformer", "model.decoder"),
    ("transformers", "NllbMoeTop2Router", "nllb moe", "model.decoder"),
    ("transformers", "ReformerLayer", "reformer", "reformer.encoder"),
    ("transformers", "RwkvModel", "rwkv", "rwkv"),
    ("transformers", "xLSTMModel", "xlstm", "backbone"),
]
