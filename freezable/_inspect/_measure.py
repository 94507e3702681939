"""`measure`: the memory and the arithmetic of one training step."""

import weakref
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn
from torch.optim import Optimizer

from .._errors import FreezableError, check_type
from .._hooks import Handle, add_gradient_hook
from .._model._tensors import is_wrapper, tensors_in, unwrapped, wrapped_by
from .._model._tree import check_module
from .._questions import Question
from .._torch._autograd import has_storage, in_backward, next_node_number, node_number
from .._torch._fsdp import is_sharded
from .._torch._operators import (
    TorchDispatchMode,
    composite_kernel,
    flops,
    running_node,
    sparse_parts,
)


class Cost:
    """The bytes and the floating-point operations of a step. It prints as a table.

    >>> with freezable.measure(freezable.freeze(model, "head")) as cost:
    ...     model(torch.randn(3, 4)).sum().backward()
    >>> cost.gradients, cost.forward_flops, cost.backward_flops
    (224, 288, 288)
    >>> print(str(cost).splitlines()[-1])
    backward     288.0 FLOP, 33% through frozen layers

    Attributes:
        weights: The parameters and buffers, at the end.
        gradients: The largest total of the parameters' gradients.
        optimizer: The optimizer's state, at the end.
        activations: What the step has allocated and still holds when a backward pass starts,
            apart from the three above. Of several passes, the largest counts.
        peak: The largest total of weights, gradients, state and all that the step allocates.
        forward_flops: The operations outside backward passes.
        backward_flops: The operations in backward passes, with what checkpointing recomputes.
    """

    def __init__(self) -> None:
        self.weights = self.gradients = self.optimizer = self.activations = self.peak = 0
        self.forward_flops = self.backward_flops = self._frozen_flops = 0

    def __repr__(self) -> str:
        sizes = ("weights", "gradients", "optimizer", "activations", "peak")
        rows = {name: _scaled(getattr(self, name), 1024, "B KiB MiB GiB TiB") for name in sizes}
        for name, count in (("forward", self.forward_flops), ("backward", self.backward_flops)):
            rows[name] = _scaled(count, 1000, "FLOP kFLOP MFLOP GFLOP TFLOP PFLOP")
        if self.backward_flops:
            share = self._frozen_flops / self.backward_flops
            rows["backward"] += f", {share:.0%} through frozen layers"
        return "\n".join(f"{name:<12}{text}" for name, text in rows.items())


def _scaled(number: float, base: int, units: str) -> str:
    unit, _, larger = units.partition(" ")
    if number >= base and larger:
        return _scaled(number / base, base, larger)
    return f"{number:6.1f} {unit}"


def measure(module: nn.Module, optimizer: Optimizer | None = None) -> AbstractContextManager[Cost]:
    """Count the memory and the arithmetic of one training step, without altering it.

    >>> optimizer = torch.optim.AdamW(freezable.freeze(model, "encoder").parameters())
    >>> with freezable.measure(model, optimizer) as cost:
    ...     model(torch.randn(3, 4)).sum().backward()
    ...     optimizer.step()
    >>> cost.weights, cost.gradients, cost.optimizer
    (368, 72, 152)

    Most optimizers make their state in the first step, so the second step has the lasting peak.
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
    params = list(module.parameters())
    if any(is_sharded(param) or wrapped_by(param) for param in params):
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
    return _measure(module, optimizer)


@contextmanager
def _measure(module: nn.Module, optimizer: Optimizer | None) -> Iterator[Cost]:
    meter = _Meter(module, optimizer)
    # Code that the compiler first meets under a dispatch mode would never be compiled afterwards.
    with Handle() as hooks, torch.compiler.set_stance("force_eager"):
        for param in module.parameters():
            add_gradient_hook(param, hooks, meter.count_gradient, first=True)
            meter.count_gradient(param)
        meter.count_lasting()
        try:
            with meter:
                yield meter.cost
        finally:
            meter.count_lasting()
            meter.storages.clear()


class _Meter(TorchDispatchMode):
    """Sees each operator, and follows the storages that it allocates until they are freed.

    Saved-tensor hooks could not do that: they would displace those of checkpointing.
    """

    #: Tells `cache_outputs` that this mode changes no result.
    only_observes = True
    supports_higher_order_operators = True

    def __init__(self, module: nn.Module, optimizer: Optimizer | None) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.module, self.optimizer, self.cost = module, optimizer, Cost()
        #: By its `id`, the size of each live storage and the reference that reports its end.
        self.storages: dict[int, tuple[int, object]] = {}
        self._total = 0
        self._gradients: dict[Tensor, int] = {}
        #: The storages of parameters, and of what is computed from them alone, such as casts.
        self._weights = set(_storages(module.parameters()))
        #: An operator belongs to the layer whose weights were read last, and so does its node.
        self._in_frozen_layer = False
        self._node_is_frozen: dict[int, bool] = {}
        self._was_in_backward = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        inputs = tensors_in((args, kwargs))
        if any(map(is_wrapper, inputs)):
            return NotImplemented  # the subclass runs first, and this mode sees what it computes
        if torch.is_inference_mode_enabled() and (kernel := composite_kernel(func)):
            with self:
                return kernel(*args, **kwargs)
        if in_backward() and not self._was_in_backward:
            lasting = self.count_lasting()
            self.cost.activations = max(self.cost.activations, self._total - lasting)
        self._was_in_backward = in_backward()

        read = _storages(inputs)
        result = func(*args, **kwargs)
        written = _storages(tensors_in(result))
        # A view of a tensor from outside, such as a slice of the data set, allocates nothing.
        self._follow({k: s for k, s in written.items() if k in self.storages or k not in read})
        if weights := [t for t in inputs if self._weights.intersection(_storages([t]))]:
            self._in_frozen_layer = not any(weight.requires_grad for weight in weights)
            if len(weights) == len(inputs):
                self._weights.update(written)
        if count := flops(func, args, kwargs, result):
            self._count_flops(count)
        return result

    def _count_flops(self, count: int) -> None:
        is_frozen = self._in_frozen_layer
        if not in_backward() or torch.is_grad_enabled():  # a forward pass, or its recomputation
            self._node_is_frozen.setdefault(next_node_number() - 1, is_frozen)
        elif (node := running_node()) is not None:
            is_frozen = self._node_is_frozen.get(node_number(node), is_frozen)
        if in_backward():
            self.cost.backward_flops += count
            self.cost._frozen_flops += count if is_frozen else 0
        else:
            self.cost.forward_flops += count

    def count_gradient(self, param: Tensor) -> None:
        """Runs as each gradient arrives, since a hook of the user's may step and free it."""
        self._gradients = {p: size for p, size in self._gradients.items() if p.grad is not None}
        if param.grad is not None:
            self._gradients[param] = sum(part.nbytes for part in _parts([param.grad]))
        self.cost.gradients = max(self.cost.gradients, sum(self._gradients.values()))

    def count_lasting(self) -> int:
        """Follow the weights, the gradients and the optimizer's state, and return their size."""
        params = list(self.module.parameters())
        scales = [scale for param in params for scale in scales_of(param)]
        weights = _storages([*params, *scales, *self.module.buffers()])
        state = _storages(tensors_in(list(self.optimizer.state.values())) if self.optimizer else ())
        lasting = weights | state | _storages(p.grad for p in params if p.grad is not None)
        self._follow(lasting)
        self.cost.weights, self.cost.optimizer = _size(weights), _size(state)
        return _size(lasting)

    def _follow(self, storages: dict[int, UntypedStorage]) -> None:
        for key, storage in storages.items():
            before, reference = self.storages.get(key, (0, None))
            reference = reference or weakref.ref(storage, partial(self._forget, key))
            size = storage.nbytes()  # an operator may have resized it
            self.storages[key] = size, reference
            self._total += size - before
        self.cost.peak = max(self.cost.peak, self._total)

    def _forget(self, key: int, _: object) -> None:
        self._total -= self.storages.pop(key)[0]
        self._weights.discard(key)


@Question
def scales_of(param: Tensor) -> list[Tensor]:
    """The tensors that a quantised parameter keeps beside its codes, where no module lists them."""
    return []


def _parts(tensors: Iterable[Tensor]) -> Iterator[Tensor]:
    """The plain tensors in which these keep their data."""
    for tensor in tensors:
        if nn.parameter.is_lazy(tensor) or tensor.is_meta:
            continue
        if is_wrapper(tensor):
            yield from _parts(unwrapped(tensor)[0].values())
        elif tensor.is_sparse:
            yield from sparse_parts(tensor)
        elif has_storage(tensor):
            yield tensor


def _storages(tensors: Iterable[Tensor]) -> dict[int, UntypedStorage]:
    """By `id`, as fake ones have no address. torch keeps one Python object for each storage."""
    return {id(storage): storage for storage in map(Tensor.untyped_storage, _parts(tensors))}


def _size(storages: dict[int, UntypedStorage]) -> int:
    return sum(storage.nbytes() for storage in storages.values())
