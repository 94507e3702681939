"""Autograd's nodes, and the tensors that they have saved."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node


def next_node_number() -> int:
    """Each thread numbers its nodes in the order in which it makes them."""
    return torch._C._autograd._get_sequence_nr()


def node_number(node: Any) -> int:
    number: int = node._sequence_nr()
    return number


def saved_setting(node: Node, name: str) -> Any:
    return getattr(node, f"_saved_{name}")


def saved_tensor(node: Node, name: str) -> Tensor | None:
    """What the node saved under this name, or None if it is packed, freed or overwritten."""
    if getattr(getattr(node, f"_raw_saved_{name}"), "unpack_hook", None):  # from torch 2.8
        return None
    try:
        tensor: Tensor | None = getattr(node, f"_saved_{name}")
    except RuntimeError:  # freed, or changed in place: the backward pass will say so
        return None
    return tensor


def replace_saved(node: Node, name: str, restore: Callable[[], Tensor]) -> None:
    """Make the node let go of a saved tensor, and call `restore` when it needs one."""
    try:
        getattr(node, f"_raw_saved_{name}").register_hooks(lambda _: restore, _call)
    except RuntimeError:  # it has hooks already, which torch before 2.8 shows in no other way
        return


def _call(restore: Callable[[], Tensor]) -> Tensor:
    return restore()


def is_traced() -> bool:
    """Whether `make_fx` or one of its relatives is recording operations, or faking them."""
    keys = torch._C._TorchDispatchModeKey
    if torch._ops._len_torch_dispatch_stack_pre_dispatch():  # type: ignore[no-untyped-call]
        return True
    return bool(torch._C._len_torch_dispatch_stack()) and any(
        torch._C._get_dispatch_mode(key) is not None
        for key in (keys.PROXY, keys.FAKE, keys.FUNCTIONAL)
    )


def graph_is_plain() -> bool:
    """False under saved-tensor hooks, as in checkpointing, `torch.func` and any tracer."""
    if torch._C._are_functorch_transforms_active() or torch._C._get_tracing_state() or is_traced():
        return False
    if not torch._C._autograd._saved_tensors_hooks_is_enabled():  # type: ignore[attr-defined]
        return False
    try:  # the one way to ask that torch 2.6 has
        torch._C._autograd._saved_tensors_hooks_disable("")
    except RuntimeError:
        return False
    finally:
        torch._C._autograd._saved_tensors_hooks_enable()
    return True


def has_storage(tensor: Tensor) -> bool:
    """False for sparse tensors, and for the batches that `vmap` passes off as one tensor."""
    return torch._C._has_storage(tensor)


def version(tensor: Tensor) -> int:
    """A count that goes up when the tensor is changed in place. Inference tensors have none."""
    return 0 if tensor.is_inference() else tensor._version
