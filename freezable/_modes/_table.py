"""The table of known classes. It goes by name, so that it imports none of them.

A hold is meant to silence noise and statistics. In most of these classes eval mode does more.
`tests/support/census.txt` lists such classes of the large libraries, and why some have no row.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from . import _fused, _repairs

#: Two values for `Known.spared`. No class matches the first, so the module is always spared. Every
#: class matches the second, so the module is held only together with its host.
ALWAYS, WITHOUT_HOST = "-", "*"


class Known(NamedTuple):
    #: If set, a hold leaves the module's own mode alone, unless its *host* is held too. The host is
    #: the nearest ancestor whose class matches this glob, or else the nearest of the user's own.
    #: So a part keeps training mode, and a whole network predicts. Its children are held anyway.
    spared: str = ""
    #: A forward pre-hook for while it is held, in a model that would otherwise train.
    hook: Callable[..., Any] | None = None
    #: Whether the hook is there in a model in eval mode too.
    hook_in_eval: bool = False
    #: Its methods that write `requires_grad`.
    flag_setters: tuple[str, ...] = ()
    #: The method by which it first writes the flags of a model that it is built around.
    adopts_by: str = ""
    #: Whether it seems to compute a loss in training mode only.
    may_drop_loss: bool = False
    #: Whether, while wholly held, it runs its layers on a path on which none of them can train.
    has_inference_path: bool = False
    #: Whether it can take no forward hook, or would lose a fast path to one and give other outputs.
    takes_no_hooks: bool = False
    #: Whether cuDNN wants its weights in one buffer of its own.
    has_cudnn_weights: bool = False

    def hook_for(self, mode: bool | None) -> Callable[..., Any] | None:
        """`mode` is the one that the module returns to, or None if it is not held."""
        return self.hook if mode or (mode is not None and self.hook_in_eval) else None


def _rows(package: str, names: str, row: Known) -> dict[tuple[str, str], Known]:
    return {(package, name): row for name in names.split()}


ORDINARY = Known()
_SPARED = Known(spared=ALWAYS)
_PART = Known(spared=WITHOUT_HOST)
_DETR_PART = Known(spared="*ForObjectDetection")
_YOLO_PART = Known(spared="BaseModel")
_QUANTIZER = Known(spared="AutoEncoder", hook=_repairs.let_gradients_pass)

#: NEFTune sets this attribute on an embedding of any class, and then adds noise only while that
#: module is in training mode. The user has asked for that noise, so such a module is always spared.
WANTS_NOISE = "neftune_noise_alpha"

#: By package, the keywords that its modules pass down, though only a loss reads them.
LOSS_KEYWORDS = {"transformers": ("num_items_in_batch",)}

#: By package and class. A name may be a glob, and may begin with that of the class's file. A
#: subclass goes by the nearest of its bases that has a row.
TABLE = {
    # In eval mode these two take an inference path, after which later layers cannot train.
    ("torch", "TransformerEncoder"): Known(hook=_fused.open_fused_kernel, has_inference_path=True),
    ("torch", "TransformerEncoderLayer"): Known(spared=WITHOUT_HOST, takes_no_hooks=True),
    ("torch", "ScriptModule"): Known(takes_no_hooks=True),
    ("torch", "MultiheadAttention"): Known(hook=_repairs.keep_attention_finite),
    ("torch", "RNNBase"): Known(
        hook=_repairs.let_cudnn_run_backward, hook_in_eval=True, has_cudnn_weights=True
    ),
    ("transformers", "GradientCheckpointingLayer"): Known(hook=_repairs.keep_checkpointing),
    ("transformers", "PreTrainedModel"): Known(hook=_repairs.prepare_for_backward),
    # These return losses in training mode and detections in eval mode, as their detector does.
    **_rows("torchvision", "RegionProposalNetwork RoIHeads GeneralizedRCNNTransform", _PART),
    # A wholly frozen detector is meant to predict.
    **_rows("torchvision", "GeneralizedRCNN RetinaNet FCOS SSD", ORDINARY),
    # In training mode these add queries and outputs, which their detector's loss expects.
    **_rows("transformers", "RTDetrModel RTDetrV2Model DFineModel Deimv2Model", _DETR_PART),
    **_rows("transformers", "LwDetrModel LwDetrAttention RfDetrModel RfDetrAttention", _DETR_PART),
    **_rows("transformers", "DFineDecoder Deimv2Decoder OmDetTurboDecoder", _DETR_PART),
    **_rows("ultralytics", "Detect Classify Depth SemanticSegment Proto26", _YOLO_PART),
    **_rows("ultralytics", "RTDETRDecoder DeformableTransformerDecoder", _YOLO_PART),
    ("timm", "RepVitClassifier"): _PART,
    # In eval mode these drop their position embedding, if the config has an `eval_size`.
    **_rows("transformers", "*AIFILayer OmDetTurboHybridEncoder", _DETR_PART),
    # In eval mode these may pick another mask.
    **_rows("transformers", "Sam2*MaskDecoder Sam3Tracker*MaskDecoder EdgeTam*MaskDecoder", _PART),
    ("ultralytics", "SAM2MaskDecoder"): _PART,
    # In eval mode these round their output, and pass no gradient or lose a loss. The `Codebook`
    # under a `VectorQuantize` must stay held, as must a `ResidualVQ`, since both move the codes.
    **_rows("transformers", "*GumbelVectorQuantizer FastSpeech2ConformerDurationPredictor", _PART),
    **_rows("vector_quantize_pytorch", "VectorQuantize LatentQuantize", _QUANTIZER),
    **_rows("vector_quantize_pytorch", "LFQ BinaryMapper", _QUANTIZER),
    # These seem to drop a loss in eval mode, but keep it, or compute one that nothing uses.
    **_rows("vector_quantize_pytorch", "*ResidualVQ *ResidualLFQ ResidualSimVQ FSP", ORDINARY),
    ("diffusers", "MoEGate"): ORDINARY,
    # In eval mode it scales its output, to make up for its dropout, which a hold switches off.
    ("transformers", "NllbMoeExperts"): ORDINARY,
    # In eval mode these pick other delays, route more tokens, and skip a normalisation.
    ("transformers", "AutoformerAttention"): Known(spared="*ForPrediction"),
    ("transformers", "NllbMoeTop2Router"): Known(spared="*ForConditionalGeneration"),
    ("transformers", "YosoSelfAttention"): Known(spared="YosoFor*"),
    # In eval mode these cache their attention biases, and miss a later change of the weights.
    ("transformers", "LevitAttention*"): _SPARED,
    **_rows("timm", "levit.Attention* tiny_vit.Attention CascadedGroupAttention", _SPARED),
    **_rows("timm", "efficientformer.Attention efficientformer_v2.Attention2d*", _SPARED),
    ("ultralytics", "tiny_encoder.Attention"): _SPARED,
    # In eval mode these refuse a backward pass, or compute some of their output without gradients.
    **_rows("transformers", "ReformerLayer xLSTMModel xLSTMForCausalLM", _SPARED),
    ("diffusers", "MOEFeedForwardSwiGLU"): _SPARED,
    # In eval mode it rescales its weights.
    ("transformers", "RwkvModel"): _SPARED,
    # On some CPUs, it repacks its weight in eval mode for a kernel that has no backward pass.
    ("bitsandbytes", "Linear4bit"): _SPARED,
    # Its `eval()` adds the adapter into the weight, which a checkpoint would then have twice.
    ("loralib", "LoRALayer"): _SPARED,
    # The base of `YOLO`. Its `train()` sets no mode, but starts a training run.
    ("ultralytics", "engine.model.Model"): _SPARED,
    **_rows(
        "peft",
        "BaseTunerLayer AuxiliaryTrainingWrapper",
        Known(flag_setters=("set_adapter", "enable_adapters", "set_requires_grad")),
    ),
    ("peft", "BaseTuner"): Known(adopts_by="inject_adapter"),
    ("peft", "AdaptionPromptModel"): Known(adopts_by="_mark_only_adaption_prompts_as_trainable"),
    ("peft", "PeftModel"): Known(adopts_by="_setup_prompt_encoder"),
}
