"""The bytes of a step, found by following each storage from its allocation until it is freed.

The allocator's own statistics would not do: the CPU has none, and fake tensors allocate nothing.

To *follow* a storage is to count its bytes in a running total for as long as it lives.
"""

import weakref
from collections.abc import Iterable, Iterator
from functools import partial

from torch import Tensor, UntypedStorage, nn
from torch.optim import Optimizer

from ..._memory.storage.tensor import stored_weight_of
from ..._torch.private.autograd import has_storage
from ..._torch.private.operators import sparse_parts
from ..._torch.tensors import is_wrapper_subclass, tensors_in, unwrapped
from .cost import Cost
from .extension_points import quantisation_scales_of

#: Storages by their `id`, since fake storages have no address. The `id` is stable, because torch
#: keeps one Python object for each storage.
Storages = dict[int, UntypedStorage]


class MemoryCounter:
    """Fills in the sizes of a `Cost`."""

    def __init__(self, cost: Cost, module: nn.Module, optimizer: Optimizer | None) -> None:
        self._cost = cost
        self._module = module
        self._optimizer = optimizer
        #: For each live storage, its size and the weak reference that reports its end.
        self._sizes: dict[int, int] = {}
        self._references: dict[int, object] = {}
        self._live_bytes = 0
        #: For each parameter that has a gradient, the size of the gradient.
        self._gradient_bytes: dict[Tensor, int] = {}

    def count_allocations(self, read: Storages, written: Storages) -> None:
        """Follow what an operator has allocated or resized.

        `read` has the storages of its arguments, and `written` those of its results.
        """
        for key, storage in written.items():
            # A view of an argument allocates nothing. If we followed its storage, a batch that is
            # sliced from a data set would count as the whole data set.
            is_view_of_argument = key in read
            is_followed_already = key in self._sizes  # then its size may have changed
            if not is_view_of_argument or is_followed_already:
                self._follow(storage)

    def count_activations(self) -> None:
        """Measure the activations: all live bytes except weights, gradients and optimizer state.

        Call this as a backward pass starts. If a step has several, the largest result counts.
        """
        other_bytes = self.count_weights_gradients_and_state()
        self._cost.activations = max(self._cost.activations, self._live_bytes - other_bytes)

    def update_gradient_peak(self, param: Tensor) -> None:
        """Add the gradient of `param` to the live gradients, and note their largest total so far.

        This runs as each gradient arrives, since a user's hook may step the parameter and free its
        gradient at once.
        """
        self._forget_freed_gradients()
        if param.grad is not None:
            self._gradient_bytes[param] = sum(part.nbytes for part in _plain_tensors([param.grad]))
        self._cost.gradients = max(self._cost.gradients, sum(self._gradient_bytes.values()))

    def _forget_freed_gradients(self) -> None:
        self._gradient_bytes = {
            param: size for param, size in self._gradient_bytes.items() if param.grad is not None
        }

    def count_weights_gradients_and_state(self) -> int:
        """Follow the weights, the gradients and the optimizer's state, and return their bytes.

        This also updates the cost's figures for the weights and the optimizer.
        """
        params = list(self._module.parameters())
        scales = [scale for param in params for scale in quantisation_scales_of(param)]
        weights = storages_of([*params, *scales, *self._module.buffers()])
        gradients = storages_of(param.grad for param in params if param.grad is not None)
        state: Storages = {}
        if self._optimizer is not None:
            state = storages_of(tensors_in(list(self._optimizer.state.values())))

        self._cost.weights = _total_bytes(weights)
        self._cost.optimizer = _total_bytes(state)
        storages = weights | gradients | state
        for storage in storages.values():
            self._follow(storage)
        return _total_bytes(storages)

    def finish(self) -> None:
        """Take the final sizes, and stop following storages."""
        self.count_weights_gradients_and_state()
        self._references.clear()

    def _follow(self, storage: UntypedStorage) -> None:
        """Count the storage at its present size until it is freed, and update the peak."""
        key = id(storage)
        if key not in self._references:
            self._references[key] = weakref.ref(storage, partial(self._on_storage_freed, key))
        size = storage.nbytes()  # an operator may have resized it
        self._live_bytes += size - self._sizes.get(key, 0)
        self._sizes[key] = size
        self._cost.peak = max(self._cost.peak, self._live_bytes)

    def _on_storage_freed(self, key: int, _: object) -> None:
        self._live_bytes -= self._sizes.pop(key)
        del self._references[key]


def storages_of(tensors: Iterable[Tensor]) -> Storages:
    """The storages in which these tensors keep their data, each once."""
    storages = map(Tensor.untyped_storage, _plain_tensors(tensors))
    return {id(storage): storage for storage in storages}


def _plain_tensors(tensors: Iterable[Tensor]) -> Iterator[Tensor]:
    """The plain tensors that hold the data of `tensors`, which may be sparse or subclasses."""
    for tensor in tensors:
        if nn.parameter.is_lazy(tensor) or tensor.is_meta:
            continue  # these take no memory
        stored = stored_weight_of(tensor)
        if stored is not None:  # a compressed or offloaded weight: count what is on the device
            yield from stored.tensors_on_device
        elif is_wrapper_subclass(tensor):
            inner_by_name, _settings = unwrapped(tensor)
            yield from _plain_tensors(inner_by_name.values())
        elif tensor.is_sparse:
            yield from sparse_parts(tensor)
        elif has_storage(tensor):  # a batched tensor inside `vmap` has none, and is skipped
            yield tensor


def _total_bytes(storages: Storages) -> int:
    return sum(storage.nbytes() for storage in storages.values())
