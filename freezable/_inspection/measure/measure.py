"""`measure`: the memory and the arithmetic of one training step.

Parameter counts do not tell what a step costs, since gradients also pass through frozen layers. So
a dispatch mode watches the step's operators. It shows each one to `memory`, which counts bytes,
and to `work`, which counts FLOPs by the formulas of `flops`.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..._errors import FreezableError, check_type
from ..._memory.storage.tensor import StoredTensor
from ..._torch.hooks import Handle, add_gradient_hook
from ..._torch.private.autograd import in_backward, is_fake
from ..._torch.private.fsdp import is_sharded
from ..._torch.private.operators import ThreadSafeMode, composite_kernel, force_eager, operator_name
from ..._torch.tensors import engine_that_took_over, is_wrapper_subclass, tensors_in
from ..._torch.tree import check_module
from .cost import Cost
from .extension_points import FAKE_TENSOR_REPAIRS
from .flops import FORMULAS
from .memory import MemoryCounter, storages_of
from .work import WorkCounter
from .workspace import resize_fake_lstm_workspace

__all__ = ["Cost", "measure"]


def measure(module: nn.Module, optimizer: Optimizer | None = None) -> AbstractContextManager[Cost]:
    """Count the memory and the arithmetic of one training step, without altering it.

    >>> optimizer = torch.optim.AdamW(freezable.freeze(model, "encoder").parameters())
    >>> with freezable.measure(model, optimizer) as cost:
    ...     model(torch.randn(3, 4)).sum().backward()
    ...     optimizer.step()
    >>> cost.weights, cost.gradients, cost.optimizer
    (368, 72, 152)

    Most optimizers make their state in the first step, so measure the second for the usual peak.
    Under `FakeTensorMode`, this measures a model that does not fit on the machine. Compiled code
    runs eagerly inside the block.

    Args:
        module: Any module that is not sharded.
        optimizer: The one that trains it.

    Returns:
        A context manager. It gives a `Cost`, which is complete when the block ends.
    """
    check_module(module)
    check_type("optimizer", optimizer, Optimizer, type(None))
    _check_measurable(module)
    return _measure(module, optimizer)


def _check_measurable(module: nn.Module) -> None:
    params = list(module.parameters())
    if any(is_sharded(param) or engine_that_took_over(param) for param in params):
        raise FreezableError(
            "Cannot measure a model that is sharded or wrapped by an engine, which allocates "
            "memory where no operator shows it. Measure the plain model, under FakeTensorMode if "
            "it does not fit."
        )
    if params and all(param.is_meta for param in params):
        raise FreezableError(
            "This model is on the meta device, where tensors take no memory. Build it and measure "
            "it under FakeTensorMode."
        )


@contextmanager
def _measure(module: nn.Module, optimizer: Optimizer | None) -> Iterator[Cost]:
    """Count the memory and the FLOPs of all that runs inside the `with` statement."""
    cost = Cost()
    memory = MemoryCounter(cost, module, optimizer)
    with ExitStack() as stack:
        # Run compiled code eagerly. If the compiler first met a function under our dispatch mode,
        # it would skip that function, and would not compile it after the measurement either.
        stack.enter_context(force_eager())
        if any(map(is_fake, module.parameters())):
            # Libraries such as transformers run other code for fake tensors than for real ones.
            # Each repair keeps one library on the code that a real step would run.
            for repair in FAKE_TENSOR_REPAIRS:
                stack.enter_context(repair())

        stack.enter_context(_counting_gradients(module, memory))
        memory.count_weights_gradients_and_state()  # what exists before the step
        stack.callback(memory.finish)  # counts them again after the step

        with _Meter(memory, WorkCounter(cost, module)):
            yield cost


@contextmanager
def _counting_gradients(module: nn.Module, memory: MemoryCounter) -> Iterator[None]:
    """Count the gradients that exist, and each that arrives inside the `with` statement."""
    with Handle() as handle:  # on exit, it removes the hooks that were added with it
        for param in module.parameters():
            # Our hook runs first, since a hook of the user's may free the gradient.
            add_gradient_hook(param, handle, memory.update_gradient_peak, first=True)
            memory.update_gradient_peak(param)  # it may have one from an earlier step
        yield


class _Meter(ThreadSafeMode):
    """Shows each operator to the counters.

    We do not find the activations with saved-tensor hooks, because such hooks would displace the
    hooks that activation checkpointing relies on.
    """

    #: Tells `cache_outputs` that this mode changes no value that the model computes.
    only_observes = True
    supports_higher_order_operators = True

    def __init__(self, memory: MemoryCounter, work: WorkCounter) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._memory = memory
        self._work = work
        self._was_in_backward = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Run and count the operator `func`, or have it split into operators that we can count."""
        kwargs = kwargs or {}
        inputs = tensors_in((args, kwargs))
        # Given `NotImplemented`, torch lets a tensor subclass run the operator, and this mode then
        # sees the plain operators that the subclass calls.
        if any(isinstance(tensor, StoredTensor) for tensor in inputs):
            # The FLOP counter totals the frozen layers' share, and this compressed or offloaded
            # weight is frozen. Tell the counter now, since the plain operators get an unpacked
            # copy, which the counter cannot recognise as a weight.
            self._work.mark_current_layer_frozen()
            return NotImplemented
        if any(map(is_wrapper_subclass, inputs)):
            # This subclass keeps its data in inner tensors, as a quantised weight does. The FLOP
            # counter needs no telling, since it recognises the inner tensors of a weight.
            return NotImplemented

        kernel = _kernel_that_decomposes(func)
        if kernel is not None:
            with self:  # so that this mode sees the operators that the kernel calls
                return kernel(*args, **kwargs)
        return self._run_and_count(func, args, kwargs, inputs)

    def _run_and_count(
        self, operator: Any, args: Any, kwargs: dict[str, Any], inputs: list[Tensor]
    ) -> Any:
        """Run one operator, and count its bytes and FLOPs. `inputs` are its tensor arguments."""
        backward_pass_starts = in_backward() and not self._was_in_backward
        if backward_pass_starts:  # what the forward pass has kept is all still alive
            self._memory.count_activations()
        self._was_in_backward = in_backward()

        read = storages_of(inputs)
        result = operator(*args, **kwargs)
        # A fake LSTM returns an empty tensor in place of its activations, so correct that size.
        result = resize_fake_lstm_workspace(operator, args, result)
        written = storages_of(tensors_in(result))

        self._memory.count_allocations(read, written)
        # To total the frozen layers' share of the FLOPs, the counter needs this operator's layer.
        # It takes that to be the layer whose weights were read last. It gets `written` because a
        # result that comes from weights alone, such as a transpose, counts as a weight too.
        self._work.update_current_layer(inputs, written)
        self._work.count(operator, args, kwargs, result)
        return result


def _kernel_that_decomposes(operator: Any) -> Callable[..., Any] | None:
    """The kernel that splits an operator into simpler ones to count, or None to count it whole.

    Some operators, such as `einsum`, only call other operators. Autograd normally splits them
    before a dispatch mode sees them. In inference mode it does not, so we split them ourselves.
    """
    if not torch.is_inference_mode_enabled():
        return None
    if operator_name(operator) in FORMULAS:
        # The formula counts the operator whole. Splitting it could change what the step runs: on
        # MPS, `linear` runs a kernel of its own, and not the `addmm` that splitting would give.
        return None
    return composite_kernel(operator)
