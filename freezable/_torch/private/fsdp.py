"""The state of FSDP2, which keeps its parameters in groups, and the marks that FSDP1 leaves.

A *group* is an `FSDPParamGroup`: the parameters that FSDP2 gathers together. For each parameter it
has an `FSDPParam`, here called a *part*. That has the real, sharded parameter, and a temporary
whole one that stands in the module during a pass.
"""

import math
import sys
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from ..._errors import FreezableError

#: The attribute in which `note_fsdp1_shapes` leaves a parameter's shape.
_SHAPE = "_freezable_shape"


def _loaded(module: str, name: str) -> Any:
    """A name from a module, or None if nobody has imported that module."""
    return getattr(sys.modules.get(module), name, None)


def is_sharded(tensor: object) -> bool:
    """Whether this is a `DTensor`, as FSDP2's parameters are."""
    return _loaded("torch.distributed.tensor", "DTensor") in type(tensor).__mro__


def local_part(tensor: Any) -> Tensor:
    """This rank's part of a tensor, detached. That is all of it, unless it is sharded."""
    part: Tensor = tensor.detach().to_local() if is_sharded(tensor) else tensor.detach()
    return part


def fsdp_groups() -> list[Any]:
    """The groups of all sharded models in this process."""
    # This maps modules to weak references to their states. FSDP2's states have the groups.
    states = _loaded("torch.distributed._composable_state", "_module_state_mapping")
    if not states:
        return []
    groups: list[Any] = []
    for reference in states.values():
        state = reference()
        several = getattr(state, "_fsdp_param_groups", None)
        if several is None:  # torch 2.6 has one group for each state
            groups.append(getattr(state, "_fsdp_param_group", None))
        else:
            groups += several
    return [group for group in groups if group is not None]


def owners(group: Any) -> list[nn.Module]:
    """The module that owns each of the group's parameters."""
    return [part._module_info.module for part in group.fsdp_params]


def gathered_parameters() -> dict[nn.Parameter, nn.Parameter]:
    """FSDP2's temporary parameters that now stand in modules, each with the real, sharded one.

    The temporary parameters are the keys. They stay in place after a forward pass that has no
    backward pass, and whatever is set on them is lost at the next resharding.
    """
    gathered = {}
    for group in fsdp_groups():
        if group.is_sharded:
            continue
        # There is a third state. With an integer `reshard_after_forward`, a forward pass leaves
        # temporary parameters that are sharded over that many ranks.
        attribute = "unsharded_param" if group.is_unsharded else "_sharded_post_forward_param"
        for part in group.fsdp_params:
            gathered[getattr(part, attribute)] = part.sharded_param
    return gathered


def update_gradient_dtype(group: Any) -> None:
    """Have FSDP2 work out the dtype of a group's gradients again, if it is out of date.

    FSDP2 takes that dtype, `_orig_dtype`, from the parameters that train in the first forward pass.
    If the group was all frozen then, the dtype may not suit the parameters that train now.
    """
    params = [part.sharded_param for part in group.fsdp_params]
    dtypes = {param.dtype for param in params if param.requires_grad}
    has_run = hasattr(group, "_orig_dtype")
    # `_init_mp_dtypes` would raise if the trainable parameters had several dtypes.
    if has_run and len(dtypes) == 1 and group._orig_dtype not in dtypes:
        group._init_mp_dtypes()


def drop_waiting_gradients(group: Any, is_frozen: Callable[[nn.Parameter], bool]) -> None:
    """Drop the gradients of frozen parameters that FSDP2 keeps aside while gradient sync is off."""
    frozen = [part for part in group.fsdp_params if is_frozen(part.sharded_param)]
    for part in frozen:
        if hasattr(part, "_unsharded_param"):  # it has been gathered at least once
            part.unsharded_accumulated_grad = None  # a gradient that was cast to `reduce_dtype`
            part.unsharded_param.grad = None  # a gradient that needed no cast
    # With all-reduce off, hybrid sharding keeps one more sum, in a single tensor for the whole
    # group. We cannot drop a part of it, so the manual says to freeze only whole groups then.
    if len(frozen) == len(group.fsdp_params):
        group._partial_reduce_output = None


def unfrozen_during_accumulation(group: Any) -> dict[int, nn.Parameter]:
    """The temporary parameters that train, but have no accumulated gradient while others have one.

    Each of them was unfrozen during the accumulation, or has merely been unused so far. Its first
    gradient may need a cast to `reduce_dtype`, to match the others. So the result is empty if FSDP2
    has cast none of the others. The keys are positions in `group.fsdp_params`.
    """
    if not _has_cast_gradients(group):
        return {}
    return {
        i: part.unsharded_param
        for i, part in enumerate(group.fsdp_params)
        if part.sharded_param.requires_grad and part.unsharded_accumulated_grad is None
    }


def _has_cast_gradients(group: Any) -> bool:
    """Whether FSDP2 has cast gradients to `reduce_dtype`, to accumulate them while sync is off."""
    return any(part.unsharded_accumulated_grad is not None for part in group.fsdp_params)


def convert_late_gradient(group: Any, i: int) -> None:
    """Give the first gradient of a newly unfrozen parameter the dtype of the accumulated ones.

    Those are in `reduce_dtype`, and FSDP2 refuses to reduce gradients of several dtypes together.
    A hook calls this function whenever the parameter at position `i` of the group gets a gradient.
    """
    part = group.fsdp_params[i]
    has_nothing_accumulated = part.unsharded_accumulated_grad is None
    if has_nothing_accumulated and _has_cast_gradients(group):
        # FSDP2 casts the gradient to `reduce_dtype`, and keeps it as the accumulated gradient.
        part.to_accumulated_grad_if_needed()


def is_in_fsdp1(param: Tensor) -> bool:
    return "_fsdp_flattened" in vars(param)


def note_fsdp1_shapes(wrapper: nn.Module) -> None:
    """Note on each parameter the shape that it had before this wrapper of FSDP1 flattened it.

    Only the wrapper knows those shapes. Any other kind of wrapper is left alone.
    """
    flat = getattr(vars(wrapper).get("_handle"), "flat_param", None)
    if flat is not None:
        # Without `use_orig_params=True`, `_params` is None. The model's only parameters are then
        # the flat vectors, which know their own sizes and need no note.
        for param, shape in zip(flat._params or (), flat._shapes):
            vars(param)[_SHAPE] = tuple(shape)


def is_partitioned_by_fsdp1(param: Tensor) -> bool:
    """Whether FSDP1 has left this rank with only a shard or a flat form of the parameter."""
    if not is_in_fsdp1(param):
        return False
    return _is_fsdp1_vector(param) or param.shape != _shape_before_fsdp1(param)


def size_before_fsdp1(param: Tensor) -> int:
    """The number of scalars that one of FSDP1's parameters stands for, over all ranks."""
    if _is_fsdp1_vector(param):
        return int(sum(vars(param)["_numels"]))  # the sizes of its parts, without padding
    return math.prod(_shape_before_fsdp1(param))


def _is_fsdp1_vector(param: Tensor) -> bool:
    """Whether this is FSDP1's own flat vector, which stands for several parameters."""
    return "_is_flat_param" in vars(param)


def _shape_before_fsdp1(param: Tensor) -> tuple[int, ...]:
    if _SHAPE not in vars(param):
        raise FreezableError(
            "FullyShardedDataParallel has flattened these parameters, and only its wrapper knows "
            "their sizes. Make this call on the wrapped model."
        )
    return tuple(vars(param)[_SHAPE])
