"""The bytes of a step, found by following each storage from its allocation until it is freed.

The allocator's own statistics would not do: the CPU has none, and fake tensors allocate nothing.

To *follow* a storage is to count its bytes in a running total for as long as it lives. The
*lasting* storages are those of the weights, the gradients and the optimizer's state.
"""

import weakref
from collections.abc import Iterable, Iterator
from functools import partial

from torch import Tensor, UntypedStorage, nn
from torch.optim import Optimizer

from ..._memory.storage.tensor import weight_of
from ..._torch.extension_points import extension_point
from ..._torch.private.autograd import has_storage
from ..._torch.private.operators import sparse_parts
from ..._torch.tensors import is_wrapper_subclass, tensors_in, unwrapped
from .cost import Cost

#: By `id`, as fake storages have no address. torch keeps one Python object for each storage.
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
        self._total = 0
        self._gradients: dict[Tensor, int] = {}

    def count_allocations(self, read: Storages, written: Storages) -> None:
        """Follow what an operator has allocated or resized.

        `read` has the storages of its arguments, and `written` those of its results.
        """
        for key, storage in written.items():
            # A view of a tensor from outside, such as a slice of the data set, allocates nothing.
            if key in self._sizes or key not in read:
                self._follow(storage)

    def count_activations(self) -> None:
        """As a backward pass starts, count all but the lasting storages as activations."""
        lasting = self.count_lasting()
        self._cost.activations = max(self._cost.activations, self._total - lasting)

    def count_gradient(self, param: Tensor) -> None:
        """Update the largest total of the gradients with that of `param`.

        This runs as each gradient arrives, since a hook of the user's may step and free it at once.
        """
        self._gradients = {p: size for p, size in self._gradients.items() if p.grad is not None}
        if param.grad is not None:
            self._gradients[param] = sum(part.nbytes for part in _parts([param.grad]))
        self._cost.gradients = max(self._cost.gradients, sum(self._gradients.values()))

    def count_lasting(self) -> int:
        """Follow the weights, the gradients and the optimizer's state, and return their size."""
        params = list(self._module.parameters())
        scales = [scale for param in params for scale in scales_of(param)]
        weights = storages_of([*params, *scales, *self._module.buffers()])
        gradients = storages_of(param.grad for param in params if param.grad is not None)
        state: Storages = {}
        if self._optimizer is not None:
            state = storages_of(tensors_in(list(self._optimizer.state.values())))

        self._cost.weights = _size(weights)
        self._cost.optimizer = _size(state)
        lasting = weights | gradients | state
        for storage in lasting.values():
            self._follow(storage)
        return _size(lasting)

    def finish(self) -> None:
        """Take the final sizes, and stop following storages."""
        self.count_lasting()
        self._references.clear()

    def _follow(self, storage: UntypedStorage) -> None:
        key = id(storage)
        if key not in self._references:
            self._references[key] = weakref.ref(storage, partial(self._forget, key))
        size = storage.nbytes()  # an operator may have resized it
        self._total += size - self._sizes.get(key, 0)
        self._sizes[key] = size
        self._cost.peak = max(self._cost.peak, self._total)

    def _forget(self, key: int, _: object) -> None:
        self._total -= self._sizes.pop(key)
        del self._references[key]


@extension_point
def scales_of(param: Tensor) -> list[Tensor]:
    """The scales that a quantised parameter keeps beside its data, where no module lists them.

    By default there are none. `_integrations` answers this for other libraries.
    """
    return []


def storages_of(tensors: Iterable[Tensor]) -> Storages:
    storages = map(Tensor.untyped_storage, _parts(tensors))
    return {id(storage): storage for storage in storages}


def _parts(tensors: Iterable[Tensor]) -> Iterator[Tensor]:
    """The plain tensors in which these keep their data."""
    for tensor in tensors:
        if nn.parameter.is_lazy(tensor) or tensor.is_meta:
            continue  # these take no memory
        stored = weight_of(tensor)
        if stored is not None:  # a compressed or offloaded weight: count what is on the device
            yield from stored.on_device
        elif is_wrapper_subclass(tensor):
            inner, _ = unwrapped(tensor)
            yield from _parts(inner.values())
        elif tensor.is_sparse:
            yield from sparse_parts(tensor)
        elif has_storage(tensor):
            yield tensor


def _size(storages: Storages) -> int:
    return sum(storage.nbytes() for storage in storages.values())
