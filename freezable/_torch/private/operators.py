"""What a dispatch mode needs in order to count the work and the memory of each operator."""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode


def operator_name(operator: Any) -> str:
    """Such as "aten::mm", for any overload. A higher-order operator's name has no namespace."""
    name: str = operator.name()
    return name.partition(".")[0]


def named_arguments(operator: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments of a call by their names in the schema, and in its order."""
    names = [argument.name for argument in operator._schema.arguments]
    return dict(zip(names, args)) | kwargs


def registered_formula(operator: Any) -> Callable[..., int] | None:
    """The FLOP formula that torch has for an operator, or that a user has registered with it."""
    from torch.utils import flop_counter  # this imports Triton, if that is installed

    # The registry has one key for all overloads: `aten.mm` for `aten.mm.default`. A higher-order
    # operator has no overloads, and is its own key.
    packet = getattr(operator, "overloadpacket", operator)
    return flop_counter.flop_registry.get(packet)


def nested_lengths(tensor: Tensor) -> list[int]:
    """The first dimension of each tensor in a nested one."""
    return [shape[0] for shape in tensor._nested_tensor_size().tolist()]


def real_tensors() -> AbstractContextManager[object]:
    """A `with` block in which new tensors are real, also under `FakeTensorMode`."""
    return torch._subclasses.fake_tensor.unset_fake_temporarily()


@functools.cache
def composite_kernel(operator: Any) -> Callable[..., Any] | None:
    """The function that runs a composite aten operator, or None for any other operator.

    A *composite* operator only calls other operators, as `linear` calls `t` and `addmm`. A dispatch
    mode usually sees only those inner calls. Under `inference_mode` it sees `linear` itself, and
    can call this function to get the inner calls.
    """
    keys = torch._C.DispatchKey
    # We leave custom operators whole. A higher-order one, such as `cond`, has no `_op_dk` to call.
    if operator.namespace != "aten":
        return None
    has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, operator.name())
    # An operator with a CPU kernel does not count, since on a CPU torch runs that kernel instead.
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
    """A dispatch mode whose instances may be active in several threads at once.

    torch has process-wide flags for "inside a mode", which each mode saves on entry and restores on
    exit. Say that mode A enters, B enters, A exits and B exits. B then restores the "on" that it
    found, which switches the compiler off for good. So our modes save the flags on shared stacks,
    and the last mode to exit restores what the first one found.
    """

    _lock = threading.Lock()
    _shared_flag_stacks: ClassVar[dict[str, Any]] = {}

    def __enter__(self) -> Any:
        with self._lock:
            # torch pushes the saved values on stacks, in attributes such as
            # `old_dispatch_mode_flags`. Replace each stack by the one that all our modes share.
            for name, value in list(vars(self).items()):
                if name.startswith("old_") and name.endswith("_flags"):
                    vars(self)[name] = self._shared_flag_stacks.setdefault(name, value)
            return super().__enter__()  # type: ignore[no-untyped-call]

    def __exit__(self, *exception: Any) -> None:
        with self._lock:
            super().__exit__(*exception)  # type: ignore[no-untyped-call]


def entered_once_across_threads(
    change: Callable[[], AbstractContextManager[object]],
) -> Callable[[], AbstractContextManager[None]]:
    """Decorate a context manager that changes the whole process, so that threads can share it.

    The change lasts from the start of the first `with` block to the end of the last. If each block
    saved and restored the state, two that overlap would leave the change in force.
    """
    lock = threading.Lock()
    undo = ExitStack()
    blocks = 0

    @contextmanager
    def block() -> Iterator[None]:
        nonlocal blocks
        with lock:
            if blocks == 0:
                undo.enter_context(change())
            blocks += 1
        try:
            yield
        finally:
            with lock:
                blocks -= 1
                if blocks == 0:
                    undo.close()

    return block


@entered_once_across_threads
def force_eager() -> AbstractContextManager[object]:
    """A block in which compiled code runs eagerly."""
    stance: AbstractContextManager[object] = torch.compiler.set_stance("force_eager")
    return stance
