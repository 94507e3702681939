"""Tiny real models of diffusers, ultralytics and vector-quantize-pytorch.

They are built as in architectures.py. `.ci/libraries` installs these libraries, and sets the
variables that keep ultralytics off the network and out of the home folder.
"""

import diffusers
import torch
import vector_quantize_pytorch as vq
from torch import nn
from ultralytics.cfg import get_cfg
from ultralytics.models.sam.modules import decoders, transformer
from ultralytics.nn import tasks

BUILDERS = {}


class Autoencoder(nn.Module):
    def __init__(self, quantizer, codes=4):
        super().__init__()
        self.encoder, self.vq, self.decoder = nn.Linear(4, 4), quantizer, nn.Linear(codes, 4)

    def forward(self, x):
        codes, *_, loss = self.vq(self.encoder(x))
        return {"reconstruction": (self.decoder(codes) - x).square().mean(), "vq": loss.sum()}


def reconstruct(model):
    return model(torch.randn(2, 4, 4))


QUANTIZERS = {
    "vq": lambda: vq.VectorQuantize(4, 8),
    "projected vq": lambda: vq.VectorQuantize(4, 8, codebook_dim=2, dead_code_threshold_ratio=0.5),
    "residual vq": lambda: vq.ResidualVQ(
        dim=4, num_quantizers=2, codebook_size=8, shared_codebook=True
    ),
    "grouped vq": lambda: vq.GroupedResidualVQ(dim=4, groups=2, num_quantizers=2, codebook_size=8),
    "lfq": lambda: vq.LFQ(dim=4, codebook_size=8),
    "residual lfq": lambda: vq.ResidualLFQ(dim=4, num_quantizers=2, codebook_size=8),
    "residual sim vq": lambda: vq.ResidualSimVQ(dim=4, num_quantizers=2, codebook_size=8),
    "latent": lambda: vq.LatentQuantize([3, 3], dim=4),
}
for name, build in QUANTIZERS.items():
    BUILDERS[name] = lambda build=build: (Autoencoder(build()), reconstruct)
BUILDERS["binary mapper"] = lambda: (
    Autoencoder(vq.BinaryMapper(4, kl_loss_threshold=0.0, deterministic_on_eval=True), codes=16),
    reconstruct,
)


def labelled_images():
    return {
        "img": torch.rand(2, 3, 64, 64),
        "batch_idx": torch.tensor([0.0, 1.0]),
        "cls": torch.tensor([[0.0], [1.0]]),
        "bboxes": torch.tensor([[0.5, 0.5, 0.6, 0.6]] * 2),
        "masks": torch.ones(2, 16, 16),
        "sem_masks": torch.zeros(2, 16, 16),
        "semantic_mask": torch.randint(2, (2, 64, 64)),
        "keypoints": torch.tensor([[[0.5, 0.5, 1.0], [0.4, 0.6, 1.0]]] * 2),
        "depth": torch.rand(2, 64, 64) + 1,
    }


def yolo(name, cls, head, arguments, inputs=(2, 3, 4), **settings):
    """One of ultralytics' heads on five strided convolutions, with the model's own loss."""
    layers = [[-1, 1, "Conv", [16, 3, 2]] for _ in range(5)]
    layout = {"nc": 2, "backbone": layers, "head": [[list(inputs), 1, head, arguments]], **settings}

    def build():
        model = getattr(tasks, cls)(dict(layout), verbose=False)
        model.args, model.nc = get_cfg(), 2
        if head == "Depth":  # A trained head has a calibration, which only eval mode applies.
            model.model[-1].cal_a.fill_(3.0)
        return model, lambda model: dict(enumerate(model(labelled_images())[0].reshape(-1)))

    BUILDERS[name] = build


YOLO26 = {"end2end": True, "reg_max": 1}
yolo("yolo26", "DetectionModel", "Detect", ["nc"], **YOLO26)
yolo("yolov10", "DetectionModel", "v10Detect", ["nc"])
yolo("yolo26 segment", "SegmentationModel", "Segment26", ["nc", 8, 16], **YOLO26)
yolo("yolo26 pose", "PoseModel", "Pose26", ["nc", [2, 3]], kpt_shape=[2, 3], **YOLO26)
yolo("yolo26 semantic", "SemanticSegmentationModel", "SemanticSegment", ["nc"], inputs=(2, 3))
yolo("yolo26 depth", "DepthModel", "Depth", [16])
yolo("yolo rt-detr", "RTDETRDetectionModel", "RTDETRDecoder", ["nc", 16, 4, 2, 2, 2, 8])


def yolo_classifier():
    layers = {"backbone": [[-1, 1, "Conv", [16, 3, 2]]], "head": [[-1, 1, "Classify", ["nc"]]]}
    model = tasks.ClassificationModel({"nc": 2, **layers}, verbose=False)

    def step(model):
        output = model(torch.rand(2, 3, 8, 8))
        logits = output if model.training else output[1]
        return {"loss": nn.functional.cross_entropy(logits, torch.tensor([0, 1]))}

    return model, step


BUILDERS["yolo classify"] = yolo_classifier


class MaskPredictor(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Conv2d(3, 16, 1)
        attention = transformer.TwoWayTransformer(1, 16, 2, 8)
        self.decoder = decoders.SAM2MaskDecoder(16, attention, dynamic_multimask_via_stability=True)

    def forward(self, x):
        x = self.encoder(x)
        prompts = torch.randn(1, 16, 4, 4), torch.randn(2, 1, 16), torch.zeros_like(x)
        masks, *_ = self.decoder(x, *prompts, multimask_output=False, repeat_image=False)
        return {"masks": masks.square().mean()}


BUILDERS["ultralytics sam 2"] = lambda: (MaskPredictor(), lambda m: m(torch.rand(2, 3, 4, 4)))


def hidream():
    model = diffusers.HiDreamImageTransformer2DModel(
        patch_size=2,
        in_channels=2,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=8,
        num_attention_heads=2,
        caption_channels=[4, 4],
        text_emb_dim=4,
        axes_dims_rope=(4, 2, 2),
        max_resolution=(4, 4),
        llama_layers=(0, 1),
    )

    def step(model):
        texts = torch.randn(2, 3, 4), torch.randn(2, 2, 3, 4), torch.randn(2, 4)
        output = model(torch.randn(2, 2, 4, 4), torch.tensor([1, 2]), *texts)
        return {"loss": output.sample.square().mean()}

    return model, step


BUILDERS["hidream"] = hidream

#: A policy, as its package and pattern; then a model, and its part that needs the policy.
HARMED = [
    ("vector_quantize_pytorch", "VectorQuantize", "vq", "vq"),
    ("vector_quantize_pytorch", "VectorQuantize", "residual vq", "vq"),
    ("vector_quantize_pytorch", "LFQ", "lfq", "vq"),
    ("vector_quantize_pytorch", "LatentQuantize", "latent", "vq"),
    ("vector_quantize_pytorch", "BinaryMapper", "binary mapper", "vq"),
    ("ultralytics", "Detect", "yolo26", "model.5"),
    ("ultralytics", "Detect", "yolov10", "model.5"),
    ("ultralytics", "Detect", "yolo26 pose", "model.5"),
    ("ultralytics", "Proto26", "yolo26 segment", "model.5.proto"),
    ("ultralytics", "SemanticSegment", "yolo26 semantic", "model.5"),
    ("ultralytics", "Depth", "yolo26 depth", "model.5"),
    ("ultralytics", "Classify", "yolo classify", "model.1"),
    ("ultralytics", "RTDETRDecoder", "yolo rt-detr", "model.5"),
    ("ultralytics", "DeformableTransformerDecoder", "yolo rt-detr", "model.5.decoder"),
    ("ultralytics", "SAM2MaskDecoder", "ultralytics sam 2", "decoder"),
    ("diffusers", "MOEFeedForwardSwiGLU", "hidream", "double_stream_blocks"),
]
