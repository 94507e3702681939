"""DeepSpeed: its wrapper, and how to recognise the parameters that it has taken over.

A model has no reference to the engine around it. But the engine leaves attributes on the
parameters. The attributes also say whether ZeRO 3 has partitioned a parameter, and how large the
whole parameter is.
"""

import sys

from torch import Tensor

from .._torch.private.modules import add_wrapper
from .._torch.tensors import Engine, engine_that_took_over, partitioned_by, whole_size

#: The name and the advice that our error messages give for DeepSpeed.
_DEEPSPEED = Engine(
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
    """The description of DeepSpeed, if a DeepSpeed engine manages this parameter."""
    attributes = vars(param)
    is_trained_by_zero_1_or_2 = "_hp_mapping" in attributes  # even if the value is None
    has_zero_3_optimizer = attributes.get("_z3_optimizer") is not None
    if is_trained_by_zero_1_or_2 or has_zero_3_optimizer:
        return _DEEPSPEED
    # ZeRO 1 and 2 leave no attribute on a frozen parameter. So we look the parameter up in a table
    # that DeepSpeed keeps for debugging. Each new engine replaces the table's contents with its own
    # parameters, so we cannot recognise the frozen parameters of an earlier engine.
    params_of_latest_engine = getattr(sys.modules.get("deepspeed.utils.debug"), "param_names", ())
    return _DEEPSPEED if param in params_of_latest_engine else None


@partitioned_by.register
def _engine_if_partitioned(param: Tensor) -> Engine | None:
    """The description of DeepSpeed, if ZeRO 3 has spread this parameter and not gathered it."""
    status = vars(param).get("ds_status")
    return _DEEPSPEED if status is not None and status.name != "AVAILABLE" else None


@whole_size.register
def _size_before_partitioning(param: Tensor) -> int | None:
    """How many elements the parameter has over all ranks, if it is under ZeRO 3."""
    return vars(param).get("ds_numel")
