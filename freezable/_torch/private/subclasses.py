"""What a tensor subclass needs that has no memory of its own, and answers each operator itself.

A frozen weight that is stored smaller, or elsewhere, becomes such a tensor. Optimizers and users
keep references to the parameter, so it has to stay the same Python object throughout.
"""

import contextlib
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves

from .autograd import gradient_hooks, set_gradient_hooks

T = TypeVar("T", bound=Tensor)

#: As a class's `__torch_function__`, this leaves everything to its `__torch_dispatch__`.
NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl
#: The attribute by which an instance of a tensor subclass passes for an `nn.Parameter`.
IS_PARAMETER = "_is_param"
#: The method that `state_dict` calls on each module.
SAVE_METHOD = "_save_to_state_dict"
#: A library's kernels last as long as the library does.
_libraries: list[torch.library.Library] = []


class Layout(NamedTuple):
    """How a tensor reads its memory."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int


def layout_of(tensor: Tensor) -> Layout:
    return Layout(tensor.dtype, tensor.shape, tensor.stride(), int(tensor.storage_offset()))


def make_wrapper(cls: type[T], layout: Layout, device: torch.device) -> T:
    """An instance of `cls` that reports this layout and device, and has no data."""
    dtype, shape, strides, offset = layout
    return Tensor._make_wrapper_subclass(cls, shape, strides, offset, dtype=dtype, device=device)


def swap_contents(first: Tensor, second: Tensor) -> None:
    """Swap the classes and the data of two tensors.

    `first` keeps its hooks. It also keeps `requires_grad` unless the new dtype cannot have a
    gradient, and keeps its gradient if that has the new shape, dtype and device.

    We cannot use `torch.utils.swap_tensors`, which raises while an autograd graph refers to either
    tensor. In any training loop, the last step's loss keeps such a graph alive. After our swap,
    that graph goes on using the old data of `first`, which `second` now has.
    """
    requires_grad = first.requires_grad
    grad = first.grad
    torch.clear_autocast_cache()  # its weak references to parameters would make the swap raise
    first.__class__, second.__class__ = second.__class__, first.__class__
    try:
        torch._C._swap_tensor_impl(first, second)
    except RuntimeError:  # the data was not swapped, so swap the classes back
        first.__class__, second.__class__ = second.__class__, first.__class__
        raise
    # `requires_grad` and the gradient went with the data, so give them back to `first`.
    # An inference tensor can be made to require a gradient only in inference mode.
    with torch.inference_mode(first.is_inference()):
        can_train = first.is_floating_point() or first.is_complex()
        set_flag_directly(first, requires_grad and can_train)
    if grad is not None and _kind(grad) == _kind(first):
        first.grad = grad
    # `first` still has its dicts of hooks, but autograd does not know of them for the new data.
    # Assigning each dict again registers it with autograd.
    if first._backward_hooks:  # from `register_hook`
        first._backward_hooks = first._backward_hooks
    if gradient_hooks(first):  # the hooks that run once a gradient is accumulated
        set_gradient_hooks(first, gradient_hooks(first))


def drop_hooks(tensor: Tensor) -> None:
    """Disconnect the hooks of `register_hook`, which `swap_contents` leaves on the old data too."""
    tensor._backward_hooks = OrderedDict()


def _kind(tensor: Tensor) -> tuple[object, ...]:
    """What a gradient must have in common with its tensor."""
    return tensor.shape, tensor.dtype, tensor.device


def set_flag_directly(tensor: Tensor, flag: bool) -> None:
    """Set `requires_grad`, past any property of that name in the tensor's class."""
    vars(torch._C.TensorBase)["requires_grad"].__set__(tensor, flag)


def install_data_assignment_check(check: Callable[[Tensor, Tensor], None]) -> None:
    """From now on, call `check(target, value)` when `target.data = value` involves a subclass.

    After `plain.data = wrapper`, torch 2.6 to 2.14 leave the plain tensor with the wrapper's null
    pointer, and crash at its next use. The assignment calls no hook of the subclass. It does call
    the operator `_has_compatible_shallow_copy_type`, so we register a kernel for that operator.
    """

    def is_compatible(target: Tensor, value: Tensor) -> bool:
        check(target, value)
        # Get torch's own answer. Without this guard, the operator would call `is_compatible` again.
        with torch._C._DisableTorchDispatch():
            return bool(torch.ops.aten._has_compatible_shallow_copy_type(target, value))

    library: Any = torch.library.Library("aten", "IMPL")  # type: ignore[no-untyped-call]
    # This dispatch key is on only for calls that involve a subclass or a dispatch mode.
    library.impl("_has_compatible_shallow_copy_type", is_compatible, "PythonTLSSnapshot")
    _libraries.append(library)  # the kernel lasts only as long as the library


def hidden_from_dispatch_modes() -> contextlib.AbstractContextManager[object]:
    """A block whose operators no dispatch mode sees."""
    return _disable_current_modes()


def is_collective(operator: Any) -> bool:
    """Whether `torch.distributed` owns it. Those write to tensors without declaring that."""
    return bool(operator.namespace == "c10d")


def finish_collective(result: object) -> None:
    """Wait until the collective that returned this has written its tensors."""
    for leaf in tree_leaves(result):
        if isinstance(leaf, torch.ScriptObject):  # the collective's `Work`, in boxed form
            torch.distributed.Work.unbox(leaf).wait()
