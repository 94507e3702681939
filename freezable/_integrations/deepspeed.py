"""DeepSpeed: its wrapper, and the marks that it leaves on the parameters that it takes over."""

import sys

from torch import Tensor

from .._torch.private.modules import add_wrapper
from .._torch.tensors import Engine, partitioned_by, whole_size, wrapped_by

_ENGINE = Engine(
    "DeepSpeed",
    "deepspeed.zero.GatheredParameters(list(model.parameters()))",
    'Set "bf16": {"enabled": true} in its config, or "fp16", and it keeps float32 master weights '
    "itself.",
    has_master_weights=True,
)

add_wrapper("deepspeed", "DeepSpeedEngine", "module")


@wrapped_by.answer
def _wrapped_by(param: Tensor) -> Engine | None:
    marks = vars(param)
    # ZeRO 1 and 2 mark only what they train, and the names are those of the latest engine.
    named = getattr(sys.modules.get("deepspeed.utils.debug"), "param_names", ())
    is_taken = "_hp_mapping" in marks or marks.get("_z3_optimizer") is not None or param in named
    return _ENGINE if is_taken else None


@partitioned_by.answer
def _partitioned_by(param: Tensor) -> Engine | None:
    status = vars(param).get("ds_status")
    return _ENGINE if status is not None and status.name != "AVAILABLE" else None


@whole_size.answer
def _whole_size(param: Tensor) -> int | None:
    return vars(param).get("ds_numel")
