"""DeepSpeed: its wrapper, and how to recognise the parameters that it has taken over.

A model has no reference to the engine around it. But the engine leaves attributes on the
parameters, which also say whether ZeRO 3 has partitioned one, and how large it really is.
"""

import sys

from torch import Tensor

from .._torch.private.modules import add_wrapper
from .._torch.tensors import Engine, engine_that_took_over, partitioned_by, whole_size

_ENGINE = Engine(
    "DeepSpeed",
    to_gather="deepspeed.zero.GatheredParameters(list(model.parameters()))",
    to_keep_float32=(
        'Set "bf16": {"enabled": true} in its config, or "fp16", and it keeps float32 master '
        "weights itself."
    ),
    has_master_weights=True,
)

add_wrapper("deepspeed", "DeepSpeedEngine", "module")


@engine_that_took_over.register
def _engine_if_taken_over(param: Tensor) -> Engine | None:
    """The engine, if DeepSpeed has taken this parameter over."""
    attributes = vars(param)
    if "_hp_mapping" in attributes or attributes.get("_z3_optimizer") is not None:
        return _ENGINE
    # ZeRO 1 and 2 leave an attribute only on what they train. DeepSpeed's table of names for
    # debugging has the frozen parameters too, but only those of the latest engine.
    params_of_latest_engine = getattr(sys.modules.get("deepspeed.utils.debug"), "param_names", ())
    return _ENGINE if param in params_of_latest_engine else None


@partitioned_by.register
def _engine_if_partitioned(param: Tensor) -> Engine | None:
    """The engine, if ZeRO 3 has spread this parameter over the ranks and not gathered it."""
    status = vars(param).get("ds_status")
    return _ENGINE if status is not None and status.name != "AVAILABLE" else None


@whole_size.register
def _size_before_partitioning(param: Tensor) -> int | None:
    """How many elements the parameter has over all ranks, if it is under ZeRO 3."""
    return vars(param).get("ds_numel")
