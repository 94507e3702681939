"""Tiny random models of real architectures. Each builder returns a model and its step.

A step takes the model, and returns its losses by name.
"""

import timm
import torch
import transformers as hf
from torch import nn
from torchvision import models
from torchvision.models import detection, segmentation
from torchvision.models.vision_transformer import VisionTransformer

BUILDERS = {}


def losses_of(output):
    """Every loss in an output; or, where a model leaves that to its user, one for each result."""
    if isinstance(output, torch.Tensor):
        output = {"output": output}
    named = output._asdict() if hasattr(output, "_asdict") else dict(output)
    tensors = {name: value for name, value in named.items() if isinstance(value, torch.Tensor)}
    losses = {name: value for name, value in tensors.items() if "loss" in name}
    return losses or {name: value.float().square().mean() for name, value in tensors.items()}


def images(size=32):
    return torch.rand(2, 3, size, size)


def classifier(name, build, size=32):
    BUILDERS[name] = lambda: (build(), lambda model: losses_of(model(images(size))))


def small_resnet():
    return models.ResNet(models.resnet.BasicBlock, [1, 1, 1, 1], num_classes=3)


def backbone():
    body = nn.Sequential(nn.Conv2d(3, 8, 8, 8), nn.BatchNorm2d(8), nn.ReLU())
    body.out_channels = 8
    return body


def segmenter(cls, head):
    body = nn.Sequential()
    body.aux, body.out = backbone(), nn.Conv2d(8, 8, 1)
    getter = models._utils.IntermediateLayerGetter(body, {"aux": "aux", "out": "out"})
    return cls(getter, head(8, 3), segmentation.fcn.FCNHead(8, 3))


classifier("resnet", small_resnet, 64)
classifier("mobilenet_v3", lambda: models.mobilenet_v3_small(width_mult=0.25, num_classes=3), 64)
classifier("densenet", lambda: models.DenseNet(4, (1, 1), 8, drop_rate=0.1, num_classes=3))
classifier("convnext", lambda: models.ConvNeXt([models.convnext.CNBlockConfig(8, None, 2)], 0.1))
classifier("vit", lambda: VisionTransformer(32, 16, 2, 2, 8, 8, 0.1, 0.1, num_classes=3))
classifier("swin", lambda: models.SwinTransformer([4, 4], 8, [1, 1], [1, 2], [4, 4], num_classes=3))
classifier("fcn", lambda: segmenter(segmentation.FCN, segmentation.fcn.FCNHead))
classifier("deeplab", lambda: segmenter(segmentation.DeepLabV3, segmentation.deeplabv3.DeepLabHead))
for name in ("test_efficientnet", "test_convnext", "test_byobnet", "test_nfnet", "test_mambaout"):
    classifier(f"timm {name[5:]}", lambda n=name: timm.create_model(n, drop_path_rate=0.1), 64)
TINY_VIT = {"img_size": 32, "embed_dim": 8, "depth": 2, "num_heads": 2, "num_classes": 3}
classifier("timm vit", lambda: timm.models.VisionTransformer(patch_drop_rate=0.3, **TINY_VIT))


def distilled_deit():
    model = timm.models.VisionTransformerDistilled(**TINY_VIT)
    model.set_distilled_training()
    return model, lambda model: losses_of(dict(zip("ab", model(images()))))


BUILDERS["timm deit"] = distilled_deit


def detect(model):
    target = {
        "boxes": torch.tensor([[4.0, 4, 20, 20]]),
        "labels": torch.tensor([1]),
        "masks": torch.ones(1, 32, 32, dtype=torch.uint8),
        "keypoints": torch.tensor([[[8.0, 8, 1], [12, 12, 1]]]),
    }
    return model(list(images()), [target, target])


def anchors():
    return detection.rpn.AnchorGenerator(((16,),), ((1.0,),))


def rcnn(cls, **parts):
    return cls(
        backbone(),
        rpn_anchor_generator=anchors(),
        box_head=detection.faster_rcnn.TwoMLPHead(8 * 49, 8),
        box_predictor=detection.faster_rcnn.FastRCNNPredictor(8, 2),
        min_size=(32, 40),
        max_size=48,
        **parts,
    )


def one_stage(cls):
    wide = nn.Sequential(backbone(), nn.Conv2d(8, 32, 1))
    wide.out_channels = 32
    return cls(wide, 2, min_size=32, max_size=32, anchor_generator=anchors())


DETECTORS = {
    "faster r-cnn": lambda: rcnn(detection.FasterRCNN),
    "mask r-cnn": lambda: rcnn(
        detection.MaskRCNN,
        mask_head=detection.mask_rcnn.MaskRCNNHeads(8, [8], 1, nn.BatchNorm2d),
        mask_predictor=detection.mask_rcnn.MaskRCNNPredictor(8, 8, 2),
    ),
    "keypoint r-cnn": lambda: rcnn(
        detection.KeypointRCNN,
        keypoint_head=detection.keypoint_rcnn.KeypointRCNNHeads(8, [8]),
        keypoint_predictor=detection.keypoint_rcnn.KeypointRCNNPredictor(8, 2),
    ),
    "retinanet": lambda: one_stage(detection.RetinaNet),
    "fcos": lambda: one_stage(detection.FCOS),
    "ssd": lambda: detection.ssd.SSD(
        backbone(),
        detection.anchor_utils.DefaultBoxGenerator([[2]]),
        (32, 32),
        2,
        head=detection.ssd.SSDHead([8], [4], 2),
    ),
}
BUILDERS.update({name: lambda b=build: (b(), detect) for name, build in DETECTORS.items()})

SIZES = {
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 8,
}
TOKENS = {"vocab_size": 32, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
TEXT = {**SIZES, **TOKENS}
VISION = {**SIZES, "image_size": 32, "patch_size": 16}
EXPERTS = {**TEXT, "num_key_value_heads": 2, "output_router_logits": True}
SEQUENCES = {
    "d_model": 16,
    **{f"{side}_layers": 1 for side in ("encoder", "decoder")},
    **{f"{side}_attention_heads": 2 for side in ("encoder", "decoder")},
    **{f"{side}_ffn_dim": 8 for side in ("encoder", "decoder")},
}
T5 = {**TOKENS, "d_model": 16, "d_ff": 8, "d_kv": 8, "num_heads": 2, "decoder_start_token_id": 0}
SPEECH = {
    **TEXT,
    "conv_dim": (8, 8),
    "conv_kernel": (4, 2),
    "conv_stride": (4, 2),
    "num_conv_pos_embeddings": 4,
    "num_conv_pos_embedding_groups": 2,
    "mask_time_length": 2,
}
RESNET = {"embedding_size": 8, "hidden_sizes": [8, 8], "depths": [1, 1]}


def ids():
    return torch.randint(3, 31, (2, 8))


def text():
    return {"input_ids": ids(), "labels": ids()}


def pictures():
    return {"pixel_values": images(), "labels": torch.tensor([0, 1])}


def sound():
    return {"input_values": torch.randn(2, 160), "labels": ids()[:, :3]}


def boxes():
    label = {"class_labels": torch.tensor([1]), "boxes": torch.tensor([[0.5, 0.5, 0.2, 0.2]])}
    return {"pixel_values": images(64), "labels": [label, label]}


def captions():
    tokens = torch.cat([torch.full((2, 4), 31), ids()], 1)
    return {"input_ids": tokens, "labels": tokens, "pixel_values": images()}


def pretrained(name, cls, inputs, **settings):
    def build():
        model_class = getattr(hf, cls)
        model = model_class(model_class.config_class(**settings))
        return model, lambda model: losses_of(model(**inputs()))

    BUILDERS[name] = build


def backbone_of(*stages):
    return {"model_type": "resnet", "out_indices": list(stages), **RESNET}


pretrained("bert", "BertForMaskedLM", text, **TEXT)
pretrained("gpt2", "GPT2LMHeadModel", text, n_embd=16, n_layer=2, n_head=2, **TOKENS)
pretrained("llama", "LlamaForCausalLM", text, **TEXT)
pretrained("opt", "OPTForCausalLM", text, ffn_dim=8, word_embed_proj_dim=16, **TEXT)
pretrained("mamba", "MambaForCausalLM", text, **TEXT)
pretrained("rwkv", "RwkvForCausalLM", text, **{**TEXT, "rescale_every": 1})
pretrained("mixtral", "MixtralForCausalLM", text, router_jitter_noise=0.1, **EXPERTS)
pretrained(
    "qwen2 moe",
    "Qwen2MoeForCausalLM",
    text,
    moe_intermediate_size=8,
    num_experts=4,
    shared_expert_intermediate_size=8,
    **EXPERTS,
)
pretrained("t5", "T5ForConditionalGeneration", text, num_layers=2, **T5)
pretrained(
    "switch",
    "SwitchTransformersForConditionalGeneration",
    text,
    num_layers=2,
    num_decoder_layers=2,
    num_sparse_encoder_layers=1,
    num_sparse_decoder_layers=1,
    num_experts=2,
    **T5,
)
pretrained("bart", "BartForConditionalGeneration", text, **SEQUENCES, **TOKENS)
pretrained("hf vit", "ViTForImageClassification", pictures, **VISION)
pretrained("hf resnet", "ResNetForImageClassification", pictures, **RESNET)
pretrained(
    "vit mae",
    "ViTMAEForPreTraining",
    lambda: {"pixel_values": images()},
    decoder_hidden_size=16,
    decoder_num_hidden_layers=1,
    decoder_num_attention_heads=2,
    decoder_intermediate_size=8,
    **VISION,
)
pretrained(
    "detr",
    "DetrForObjectDetection",
    boxes,
    backbone_config=backbone_of(2),
    num_queries=4,
    auxiliary_loss=True,
    **{**SEQUENCES, "decoder_layers": 2},
)
REAL_TIME = {
    "backbone_config": {**backbone_of(1, 2), "model_type": "rt_detr_resnet"},
    "encoder_in_channels": [8, 8],
    "feat_strides": [4, 8],
    "encoder_hidden_dim": 16,
    "encode_proj_layers": [1],
    "decoder_in_channels": [16, 16],
    "num_feature_levels": 2,
    "num_queries": 4,
    "num_denoising": 4,
    "num_labels": 2,
    **SEQUENCES,
    "decoder_layers": 2,
}
pretrained("rt-detr", "RTDetrForObjectDetection", boxes, **REAL_TIME)
pretrained("d-fine", "DFineForObjectDetection", boxes, **REAL_TIME)
pretrained(
    "lw-detr",
    "LwDetrForObjectDetection",
    boxes,
    backbone_config={
        "model_type": "lw_detr_vit",
        **SIZES,
        "image_size": 64,
        "num_windows": 1,
        "window_block_indices": [],
        "out_indices": [1],
    },
    projector_scale_factors=[1.0],
    d_model=16,
    decoder_ffn_dim=8,
    decoder_layers=2,
    decoder_self_attention_heads=2,
    decoder_cross_attention_heads=2,
    num_queries=4,
    group_detr=2,
)
pretrained(
    "reformer",
    "ReformerForMaskedLM",
    text,
    hidden_size=16,
    attn_layers=["local"],
    feed_forward_size=8,
    attention_head_size=4,
    axial_pos_shape=[2, 4],
    axial_pos_embds_dim=[8, 8],
    local_attn_chunk_length=4,
    **TOKENS,
)
pretrained(
    "xlstm",
    "xLSTMForCausalLM",
    text,
    hidden_size=128,
    num_hidden_layers=1,
    num_heads=2,
    chunk_size=4,
    max_inference_chunksize=4,
    use_cache=False,
    **TOKENS,
)
pretrained("wav2vec2", "Wav2Vec2ForCTC", sound, **SPEECH)
pretrained(
    "whisper",
    "WhisperForConditionalGeneration",
    lambda: {"input_features": torch.randn(2, 4, 16), "labels": ids()},
    num_mel_bins=4,
    max_source_positions=8,
    decoder_start_token_id=1,
    **SEQUENCES,
    **TOKENS,
)
pretrained(
    "clip",
    "CLIPModel",
    lambda: {"input_ids": ids(), "pixel_values": images(), "return_loss": True},
    text_config=TEXT,
    vision_config=VISION,
    projection_dim=8,
)
pretrained(
    "llava",
    "LlavaForConditionalGeneration",
    captions,
    text_config={"model_type": "llama", **TEXT},
    vision_config={"model_type": "clip_vision_model", **VISION},
    image_token_index=31,
)
