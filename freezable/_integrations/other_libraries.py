"""The libraries that need nothing but an `EvalModePolicy` for some of their classes.

Each comment says what the classes below it do in eval mode, besides stopping noise and statistics.

A freeze *holds* a module by keeping it in eval mode. A policy changes that rule for a class.
`NEVER_HELD` never holds a module. `FOLLOWS_PARENT` holds a module only together with the module
that calls it. `ORDINARY` holds a module like any other. A policy with `unless_inside="Network"`
holds a module only if a `Network` around the module is held too.
"""

from .._core.eval_mode.policies import (
    FOLLOWS_PARENT,
    NEVER_HELD,
    ORDINARY,
    EvalModePolicy,
    register_policy,
    register_surveyed,
)
from .._core.eval_mode.repairs import let_gradients_pass

register_surveyed("torchvision", "diffusers", "ultralytics", "vector_quantize_pytorch")

# These return losses in training mode and detections in eval mode, as their detector does.
register_policy(
    "torchvision", "RegionProposalNetwork RoIHeads GeneralizedRCNNTransform", FOLLOWS_PARENT
)
# A wholly frozen detector is meant to predict.
register_policy("torchvision", "GeneralizedRCNN RetinaNet FCOS SSD", ORDINARY)

# The gate seems to drop a loss in eval mode, but nothing uses that loss.
register_policy("diffusers", "MoEGate", ORDINARY)
# In eval mode it computes its output without gradients.
register_policy("diffusers", "MOEFeedForwardSwiGLU", NEVER_HELD)

# In training mode these add queries and outputs, which their detector's loss expects.
_YOLO_PART = EvalModePolicy(is_exempt=True, unless_inside="BaseModel")
register_policy("ultralytics", "Detect Classify Depth SemanticSegment Proto26", _YOLO_PART)
register_policy("ultralytics", "RTDETRDecoder DeformableTransformerDecoder", _YOLO_PART)
# In eval mode it may pick another mask.
register_policy("ultralytics", "SAM2MaskDecoder", FOLLOWS_PARENT)
# In eval mode it caches its attention biases, and misses a later change of the weights.
register_policy("ultralytics", "tiny_encoder.Attention", NEVER_HELD)
# This is the base of `YOLO`. Its `train()` sets no mode, but starts a training run.
register_policy("ultralytics", "engine.model.Model", NEVER_HELD)

# In eval mode these round their output, and pass no gradient or lose a loss. The `Codebook` under
# a `VectorQuantize` must stay held, as must a `ResidualVQ`, since both move the codes.
_QUANTIZER = EvalModePolicy(
    is_exempt=True, unless_inside="AutoEncoder", pre_hook=let_gradients_pass
)
register_policy(
    "vector_quantize_pytorch", "VectorQuantize LatentQuantize LFQ BinaryMapper", _QUANTIZER
)
# These seem to drop a loss in eval mode, but keep it.
register_policy("vector_quantize_pytorch", "*ResidualVQ *ResidualLFQ ResidualSimVQ FSP", ORDINARY)

# Its `eval()` adds the adapter into the weight, which a checkpoint would then have twice.
register_policy("loralib", "LoRALayer", NEVER_HELD)

# In eval mode these keep results whose graph has been freed, or leave out a term of the loss. They
# read `training` in `__call__`, or in a method that gets no tensor.
register_policy("gpytorch", "_VariationalStrategy InducingPointKernel", FOLLOWS_PARENT)
register_policy("torch_geometric", "SuperGATConv", FOLLOWS_PARENT)
