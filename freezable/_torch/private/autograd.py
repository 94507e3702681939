"""Storages, gradient hooks, autograd's nodes with what they saved, and the pass that is running."""

import ctypes
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack


def has_other_users(tensor: Tensor, known: int = 1) -> bool:
    """Whether more than `known` tensors, counting this one, use its storage."""
    # The count also includes the storage object through which `_users` reads it. So measure that
    # surplus on a new tensor, which is its storage's only user.
    surplus = _users(torch.empty(1, device="cpu")) - 1
    users = _users(tensor) - surplus
    return users > known


def _users(tensor: Tensor) -> int:
    """The reference count of a tensor's storage."""
    address = tensor.untyped_storage()._cdata
    if hasattr(torch._C, "_storage_Use_Count"):
        return torch._C._storage_Use_Count(address)
    # Before torch 2.8, CPU-only builds lack that function. The count that it reads is a storage's
    # first field, after the pointer to its virtual table.
    return ctypes.c_uint32.from_address(address + ctypes.sizeof(ctypes.c_void_p)).value


def gradient_hooks(param: torch.Tensor) -> Any:
    """The ordered dict of the hooks that run once a gradient has been accumulated, or None."""
    return param._post_accumulate_grad_hooks


def set_gradient_hooks(param: torch.Tensor, hooks: Any) -> None:
    """Connect that dict to autograd. Unlike the public call, this works on a frozen parameter."""
    param._post_accumulate_grad_hooks = hooks


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def after_backward(callback: Callable[[], None]) -> None:
    """Run `callback` at the very end of this backward pass, after DDP has written its results."""
    queue = torch.autograd.Variable._execution_engine.queue_callback
    # Queued callbacks run in order when the pass ends, and DDP may queue its own later than we do.
    # So our first callback only queues `callback`, which then comes after DDP's.
    queue(lambda: queue(callback))


def next_node_number() -> int:
    """The number that autograd's next node will get. Each thread counts its own nodes."""
    return torch._C._autograd._get_sequence_nr()


def node_number(node: Any) -> int:
    """The number that a node got when it was made."""
    number: int = node._sequence_nr()
    return number


def saved_setting(node: Node, name: str) -> Any:
    """An argument of the forward call that is no tensor, such as a convolution's `stride`."""
    return getattr(node, f"_saved_{name}")


def saved_tensor(node: Node, name: str) -> Tensor | None:
    """The tensor that the node saved under this name, or None if it is freed or overwritten.

    From torch 2.8, the result is also None if a saved-tensor hook has packed the tensor. Older
    versions do not show that, so there the tensor is unpacked and returned.
    """
    saved = getattr(node, f"_raw_saved_{name}")
    if getattr(saved, "unpack_hook", None):
        return None
    try:
        tensor: Tensor | None = getattr(node, f"_saved_{name}")
    except RuntimeError:  # freed, or changed in place: the backward pass will say so
        return None
    return tensor


def replace_saved(node: Node, name: str, restore: Callable[[], Tensor]) -> None:
    """Make the node let go of a saved tensor, and call `restore` to get the tensor back.

    This does nothing if the saved tensor has pack and unpack hooks already.
    """
    try:
        # The first hook packs the tensor as `restore`, and the second unpacks it by calling that.
        getattr(node, f"_raw_saved_{name}").register_hooks(lambda _: restore, _call)
    except RuntimeError:  # it has hooks already; before torch 2.8, callers cannot check that
        return


def _call(restore: Callable[[], Tensor]) -> Tensor:
    return restore()


def is_traced() -> bool:
    """Whether `make_fx` or one of its relatives is recording operations, or faking them."""
    # torch keeps the modes of `make_fx(pre_dispatch=True)` on a separate stack.
    if torch._ops._len_torch_dispatch_stack_pre_dispatch():  # type: ignore[no-untyped-call]
        return True
    if not torch._C._len_torch_dispatch_stack():  # no dispatch mode is active
        return False
    keys = torch._C._TorchDispatchModeKey
    tracing_keys = (keys.PROXY, keys.FAKE, keys.FUNCTIONAL)
    return any(torch._C._get_dispatch_mode(key) is not None for key in tracing_keys)


def autograd_is_ordinary() -> bool:
    """Whether autograd now builds its graph and saves tensors in the ordinary way.

    This is False under `torch.func`, under a tracer, and under saved-tensor hooks such as those of
    checkpointing. It is also False while such hooks are forbidden, as `replace_saved` needs them.
    """
    if torch._C._are_functorch_transforms_active() or torch._C._get_tracing_state() or is_traced():
        return False
    return not _saved_tensor_hooks_are_forbidden() and not _saved_tensor_hooks_are_active()


def _saved_tensor_hooks_are_forbidden() -> bool:
    """Whether this runs inside `torch.autograd.graph.disable_saved_tensors_hooks`."""
    return not torch._C._autograd._saved_tensors_hooks_is_enabled()  # type: ignore[attr-defined]


def _saved_tensor_hooks_are_active() -> bool:
    """Whether this runs under saved-tensor hooks, such as those of checkpointing.

    torch 2.6 has no way to ask. So we try to forbid such hooks, which raises while any are active.
    Afterwards we allow hooks again, so do not call this where the user has forbidden them.
    """
    try:
        torch._C._autograd._saved_tensors_hooks_disable("")
    except RuntimeError:
        return True
    finally:
        torch._C._autograd._saved_tensors_hooks_enable()
    return False


def is_fake(tensor: Tensor) -> bool:
    """Whether it was made under `FakeTensorMode`, and has a shape and a device but no data."""
    return isinstance(tensor, torch._subclasses.FakeTensor)


def has_storage(tensor: Tensor) -> bool:
    """False for sparse tensors, and for the batches that `vmap` passes off as one tensor."""
    return torch._C._has_storage(tensor)


def has_plain_memory(device: torch.device) -> bool:
    """Whether a storage on this device is bytes at an address.

    On MPS, a storage's pointer is the handle of a Metal buffer. XLA's tensors are nodes of a graph.
    """
    return device.type in ("cpu", "cuda", "xpu", torch._C._get_privateuse1_backend_name())


def version(tensor: Tensor) -> int:
    """A count that goes up when the tensor is changed in place. Inference tensors have none."""
    return 0 if tensor.is_inference() else tensor._version


def is_transformed() -> bool:
    """Whether a tracer, `torch.func`, forward-mode autograd or a dispatch mode sees each op.

    `cache_outputs` bypasses its cache if so. The dispatch mode of our own `measure` does not count,
    since it changes no value. That mode says so with `only_observes = True`.
    """
    modes = _get_current_dispatch_mode_stack()
    return bool(
        torch._C._get_tracing_state()
        or torch._C._are_functorch_transforms_active()
        or not all(getattr(mode, "only_observes", False) for mode in modes)
        or torch.autograd.forward_ad._current_level >= 0
    )


def written_by(operator: Any, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    """The tensors among its arguments that an operator declares that it writes to."""
    schema = operator._schema
    if not schema.is_mutable:
        return []
    found: list[Any] = []
    for position, declared in enumerate(schema.arguments):
        if declared.alias_info and declared.alias_info.is_write:
            value = args[position] if position < len(args) else kwargs.get(declared.name)
            found += value if isinstance(value, list | tuple) else [value]
    return [tensor for tensor in found if tensor is not None]
