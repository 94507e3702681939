"""The marks that DeepSpeed and FSDP1 leave on the parameters that they take over."""

import sys

import torch
from torch import Tensor

from ._heap import instances_of


def wrapped_by(param: Tensor) -> str | None:
    """Which of the two has wrapped this parameter's model, if either has."""
    marks = vars(param)
    if "_fsdp_flattened" in marks:
        return "FullyShardedDataParallel"
    # ZeRO 1 and 2 mark only what they train, and the names are those of the latest engine.
    named = getattr(sys.modules.get("deepspeed.utils.debug"), "param_names", ())
    if "_hp_mapping" in marks or marks.get("_z3_optimizer") is not None or param in named:
        return "DeepSpeed"
    return None


def is_partitioned(param: Tensor) -> bool:
    """Whether this rank has, just now, only a piece of the parameter or a flattened one."""
    marks = vars(param)
    if "ds_status" in marks:
        return bool(marks["ds_status"].name != "AVAILABLE")
    if "_fsdp_flattened" in marks:
        return "_is_flat_param" in marks or param.shape != _shape_before_fsdp1(param)
    return False


def whole_size(param: Tensor) -> int:
    """`numel()`, over all ranks."""
    marks = vars(param)
    if "_fsdp_flattened" not in marks:
        return int(marks.get("ds_numel", param.numel()))
    if "_is_flat_param" in marks:
        return int(sum(marks["_numels"]))
    return _shape_before_fsdp1(param).numel()


def _shape_before_fsdp1(param: Tensor) -> torch.Size:
    """Only FSDP1's flat parameter knows this shape, and a parameter has no reference to that."""
    if "_freezable_shape" not in vars(param):
        for flat in instances_of(torch.nn.Parameter):
            if "_is_flat_param" in vars(flat):
                for part, shape in zip(vars(flat).get("_params") or (), vars(flat)["_shapes"]):
                    vars(part)["_freezable_shape"] = tuple(shape)
    return torch.Size(vars(param).setdefault("_freezable_shape", tuple(param.shape)))
