"""The state of FSDP2 and DDP."""

import sys
from typing import Any

from torch import nn


def _loaded(module: str, name: str) -> Any:
    return getattr(sys.modules.get(module), name, None)


def is_sharded(tensor: object) -> bool:
    return _loaded("torch.distributed.tensor", "DTensor") in type(tensor).__mro__


def gathered_parameters() -> dict[nn.Parameter, nn.Parameter]:
    """FSDP2's temporary parameters that now stand in modules, each with the real, sharded one.

    They stay in place after a forward pass that has no backward pass, and whatever is set on
    them is lost at the next resharding.
    """
    gathered = {}
    for reference in (
        _loaded("torch.distributed._composable_state", "_module_state_mapping") or {}
    ).values():
        state = reference()
        groups = getattr(state, "_fsdp_param_groups", None)
        for group in groups if groups is not None else [getattr(state, "_fsdp_param_group", None)]:
            if group is not None and group.is_unsharded:
                gathered.update({p.unsharded_param: p.sharded_param for p in group.fsdp_params})
    return gathered
