"""What a dispatch mode needs in order to count the work and the memory of each operator."""

import functools
import threading
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

__all__ = ["TorchDispatchMode", "composite_kernel", "flops", "running_node", "sparse_parts"]


def flops(operator: Any, args: Any, kwargs: Any, result: Any) -> int:
    """By torch's formulas, which cover matrix products, convolutions and attention."""
    from torch.utils import flop_counter  # this imports Triton, if that is installed

    aten, packet = torch.ops.aten, getattr(operator, "overloadpacket", operator)
    # torch has no formula for the CPU's attention. As on a GPU, it is two products of every query
    # with every key in the forward pass, and five in the backward pass.
    if packet is aten._scaled_dot_product_flash_attention_for_cpu:
        return 4 * int(args[0].numel() * args[1].shape[-2])
    if packet is aten._scaled_dot_product_flash_attention_for_cpu_backward:
        return 10 * int(args[1].numel() * args[2].shape[-2])
    formula = flop_counter.flop_registry.get(packet)
    return int(formula(*args, **kwargs, out_val=result)) if formula else 0


@functools.cache
def composite_kernel(operator: Any) -> Callable[..., Any] | None:
    """The kernel of an operator that only calls others, as `linear` does.

    Autograd runs it before a mode sees the operator, except under `inference_mode`.
    """
    keys = torch._C.DispatchKey
    if operator.namespace != "aten":
        return None
    has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, operator.name())
    if not has_kernel(keys.CompositeImplicitAutograd) or has_kernel(keys.CPU):
        return None
    return functools.partial(operator._op_dk, keys.CompositeImplicitAutograd)


def running_node() -> Any:
    """The node of autograd's graph that the backward pass is in, or None."""
    return torch._C._current_autograd_node()


def sparse_parts(tensor: Tensor) -> list[Tensor]:
    """The indices and values of a sparse tensor, without the copy that coalescing makes."""
    return [tensor._indices(), tensor._values()]


class ThreadSafeMode(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """A dispatch mode of which several threads may each be inside one.

    torch has process-wide flags for "inside a mode", which each mode saves and restores. Modes that
    overlap would leave them on, and so switch the compiler off. Ours share their saved values.
    """

    _lock = threading.Lock()
    _saved: ClassVar[dict[str, Any]] = {}

    def __enter__(self) -> Any:
        with self._lock:
            for name, value in list(vars(self).items()):
                if name.startswith("old_") and name.endswith("_flags"):
                    vars(self)[name] = self._saved.setdefault(name, value)
            return super().__enter__()  # type: ignore[no-untyped-call]

    def __exit__(self, *exception: Any) -> None:
        with self._lock:
            super().__exit__(*exception)  # type: ignore[no-untyped-call]
