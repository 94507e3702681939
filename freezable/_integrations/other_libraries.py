"""The libraries for which we have nothing but rows in the table of known classes."""

from .._core.eval_mode.policies import KEEPS_MODE, ORDINARY, PART, Known, add_rows, add_surveyed
from .._core.eval_mode.repairs import let_gradients_pass

add_surveyed("torchvision", "diffusers", "ultralytics", "vector_quantize_pytorch")

# These return losses in training mode and detections in eval mode, as their detector does.
add_rows("torchvision", "RegionProposalNetwork RoIHeads GeneralizedRCNNTransform", PART)
# A wholly frozen detector is meant to predict.
add_rows("torchvision", "GeneralizedRCNN RetinaNet FCOS SSD", ORDINARY)

# It seems to drop a loss in eval mode, but nothing uses that loss.
add_rows("diffusers", "MoEGate", ORDINARY)
# In eval mode it computes its output without gradients.
add_rows("diffusers", "MOEFeedForwardSwiGLU", KEEPS_MODE)

# In training mode these add queries and outputs, which their detector's loss expects.
_YOLO_PART = Known(keeps_mode=True, network="BaseModel")
add_rows("ultralytics", "Detect Classify Depth SemanticSegment Proto26", _YOLO_PART)
add_rows("ultralytics", "RTDETRDecoder DeformableTransformerDecoder", _YOLO_PART)
# In eval mode it may pick another mask.
add_rows("ultralytics", "SAM2MaskDecoder", PART)
# In eval mode it caches its attention biases, and misses a later change of the weights.
add_rows("ultralytics", "tiny_encoder.Attention", KEEPS_MODE)
# This is the base of `YOLO`. Its `train()` sets no mode, but starts a training run.
add_rows("ultralytics", "engine.model.Model", KEEPS_MODE)

# In eval mode these round their output, and pass no gradient or lose a loss. The `Codebook` under
# a `VectorQuantize` must stay held, as must a `ResidualVQ`, since both move the codes.
_QUANTIZER = Known(keeps_mode=True, network="AutoEncoder", hook=let_gradients_pass)
add_rows("vector_quantize_pytorch", "VectorQuantize LatentQuantize LFQ BinaryMapper", _QUANTIZER)
# These seem to drop a loss in eval mode, but keep it.
add_rows("vector_quantize_pytorch", "*ResidualVQ *ResidualLFQ ResidualSimVQ FSP", ORDINARY)

# Its `eval()` adds the adapter into the weight, which a checkpoint would then have twice.
add_rows("loralib", "LoRALayer", KEEPS_MODE)

# In eval mode these keep results whose graph has been freed, or leave out a term of the loss. They
# read `training` in `__call__`, or in a method that gets no tensor.
add_rows("gpytorch", "_VariationalStrategy InducingPointKernel", PART)
add_rows("torch_geometric", "SuperGATConv", PART)
