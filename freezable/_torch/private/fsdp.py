"""The state of FSDP2, which keeps its parameters in groups, and the marks that FSDP1 leaves."""

import sys
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from ..._errors import FreezableError

_SHAPE = "_freezable_shape"


def _loaded(module: str, name: str) -> Any:
    return getattr(sys.modules.get(module), name, None)


def is_sharded(tensor: object) -> bool:
    return _loaded("torch.distributed.tensor", "DTensor") in type(tensor).__mro__


def local_part(tensor: Any) -> Tensor:
    """This rank's part of a tensor, detached. That is all of it, unless it is sharded."""
    part: Tensor = tensor.detach().to_local() if is_sharded(tensor) else tensor.detach()
    return part


def fsdp_groups() -> list[Any]:
    """The groups of all sharded models in this process."""
    groups: list[Any] = []
    states = _loaded("torch.distributed._composable_state", "_module_state_mapping")
    for reference in states.values() if states else ():
        state = reference()
        several = getattr(state, "_fsdp_param_groups", None)
        groups += [getattr(state, "_fsdp_param_group", None)] if several is None else several
    return [group for group in groups if group is not None]


def owners(group: Any) -> list[nn.Module]:
    return [part._module_info.module for part in group.fsdp_params]


def gathered_parameters() -> dict[nn.Parameter, nn.Parameter]:
    """FSDP2's temporary parameters that now stand in modules, each with the real, sharded one.

    They stay in place after a forward pass that has no backward pass, and whatever is set on
    them is lost at the next resharding.
    """
    gathered = {}
    for group in fsdp_groups():
        if not group.is_sharded:  # an integer `reshard_after_forward` makes the second kind
            kind = "unsharded_param" if group.is_unsharded else "_sharded_post_forward_param"
            gathered.update({getattr(p, kind): p.sharded_param for p in group.fsdp_params})
    return gathered


def update_gradient_dtype(group: Any) -> None:
    """FSDP2 sets this dtype at the first forward pass, when nothing may have been trainable."""
    dtypes = {p.sharded_param.dtype for p in group.fsdp_params if p.sharded_param.requires_grad}
    has_run = hasattr(group, "_orig_dtype")
    if has_run and len(dtypes) == 1 and group._orig_dtype not in dtypes:
        group._init_mp_dtypes()


def drop_waiting_gradients(group: Any, is_frozen: Callable[[nn.Parameter], bool]) -> None:
    """While gradient sync is off, FSDP2 keeps gradients in places other than `.grad`."""
    frozen = [part for part in group.fsdp_params if is_frozen(part.sharded_param)]
    for part in frozen:
        if hasattr(part, "_unsharded_param"):
            part.unsharded_accumulated_grad = part.unsharded_param.grad = None
    if len(frozen) == len(group.fsdp_params):
        group._partial_reduce_output = None


def late_parameters(group: Any) -> dict[int, nn.Parameter]:
    """By position, the temporary parameters that began to train in mid-accumulation."""
    parts = group.fsdp_params if _has_waiting_gradients(group) else ()
    return {
        i: part.unsharded_param
        for i, part in enumerate(parts)
        if part.sharded_param.requires_grad and part.unsharded_accumulated_grad is None
    }


def _has_waiting_gradients(group: Any) -> bool:
    return any(part.unsharded_accumulated_grad is not None for part in group.fsdp_params)


def convert_late_gradient(group: Any, i: int) -> None:
    """Waiting gradients are in `reduce_dtype`, and FSDP2 refuses a new one in another dtype."""
    if group.fsdp_params[i].unsharded_accumulated_grad is None and _has_waiting_gradients(group):
        group.fsdp_params[i].to_accumulated_grad_if_needed()


def is_in_fsdp1(param: Tensor) -> bool:
    return "_fsdp_flattened" in vars(param)


def note_fsdp1_shapes(wrapper: nn.Module) -> None:
    """Only FSDP1's wrapper knows the shapes that its parameters had. Tell the parameters."""
    flat = getattr(vars(wrapper).get("_handle"), "flat_param", None)
    if flat is not None:
        for part, shape in zip(flat._params or (), flat._shapes):
            vars(part)[_SHAPE] = tuple(shape)


def shape_before_fsdp1(param: Tensor) -> tuple[int, ...]:
    marks = vars(param)
    if "_is_flat_param" in marks:  # it stands for several, and has no padding in this count
        return (1, sum(marks["_numels"]))
    if _SHAPE not in marks:
        raise FreezableError(
            "FullyShardedDataParallel has flattened these parameters, and only its wrapper knows "
            "their sizes. Make this call on the wrapped model."
        )
    return tuple(marks[_SHAPE])
