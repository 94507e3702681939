"""The shared buffer: where each parameter lies in it, and whether it still does.

Nothing tells us when `model.to(...)` gives a parameter new memory, or when a layer is replaced. The
vector would then go on training values that the model no longer uses. So a `Layout` remembers the
address of each parameter and its way from the root, and each step compares them.
"""

import operator
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..._torch.tree import Tree, own_modules, own_parameters


class Place(NamedTuple):
    """Where one parameter lies in a vector, in elements."""

    name: str
    start: int
    #: Where its values stop.
    stop: int
    #: Where the padding after its values stops, and the next parameter starts.
    padded_stop: int
    shape: torch.Size
    stride: tuple[int, ...]

    @property
    def size(self) -> int:
        return self.stop - self.start

    @property
    def padding(self) -> int:
        return self.padded_stop - self.stop

    def view(self, vector: Tensor) -> Tensor:
        """This part of `vector`, in the parameter's shape and with its strides."""
        return self.shaped(vector[self.start : self.stop])

    def shaped(self, part: Tensor) -> Tensor:
        """View `part` in the parameter's shape. `part` is 1-D, with the elements in memory order.

        This uses `view` and `permute`, because `as_strided` would misread a `part` that is not
        contiguous, such as a slice of `x[::2]`.
        """
        dims = range(len(self.shape))
        # For a weight in channels-last format, this is [0, 2, 3, 1].
        memory_order = sorted(dims, key=lambda dim: -self.stride[dim])
        as_in_memory = part.view([self.shape[dim] for dim in memory_order])
        back_to_logical_order = [memory_order.index(dim) for dim in dims]
        return as_in_memory.permute(back_to_logical_order)


def lay_out(params: dict[str, nn.Parameter], align: int | None) -> list[Place]:
    """Place the parameters one after another, each padded to a multiple of `align` bytes."""
    places = []
    start = 0
    for name, param in params.items():
        # `empty_like` keeps the strides of a dense parameter, such as one in channels-last format.
        # For a parameter with gaps or overlaps, such as `x[::2]`, it gives dense strides.
        stride = torch.empty_like(param, device="meta").stride()
        stop = start + param.numel()
        padding = _gap_to_multiple(param.numel(), _alignment_in_elements(align, param))
        places.append(Place(name, start, stop, stop + padding, param.shape, stride))
        start = stop + padding
    return places


def _alignment_in_elements(align: int | None, param: Tensor) -> int:
    return max((align or 1) // param.element_size(), 1)


def _gap_to_multiple(number: int, unit: int) -> int:
    """What to add to `number` to reach a multiple of `unit`. For 13 and 8, that is 3."""
    return -number % unit


class _Skipped(NamedTuple):
    """A parameter that was selected, but was not moved into the vector because it was frozen."""

    name: str
    original: nn.Parameter
    #: The parameters of the module that owns it, and its key among them.
    owners_params: dict[str, Any]
    key: str

    def current(self) -> nn.Parameter:
        """The parameter that the module now has under this key, or the original if it has none."""
        param = self.owners_params.get(self.key)
        return self.original if param is None else param


def _locate_skipped(tree: Tree, skipped: dict[str, nn.Parameter]) -> list[_Skipped]:
    """Find where each parameter is registered. A tied parameter is listed once for each owner."""
    name_by_id = {id(param): name for name, param in skipped.items()}
    return [
        _Skipped(name_by_id[id(param)], param, own_parameters(owner), key)
        for owner, key, param in tree.slots
        if id(param) in name_by_id
    ]


class _Registrations:
    """Each entry of `_modules` and `_parameters` on the way from the root to some parameters.

    While all these entries are unchanged, the model still has those parameters. Checking the
    entries is quicker than walking the model.
    """

    def __init__(self, tree: Tree, params: list[nn.Parameter]) -> None:
        ids = set(map(id, params))
        slots = [(owner, key, param) for owner, key, param in tree.slots if id(param) in ids]
        # Each is a dict, a key in it, and the object under that key.
        entries: list[tuple[dict[str, Any], str, object]]
        entries = [(own_parameters(owner), key, param) for owner, key, param in slots]
        on_the_way = tree.with_ancestors(owner for owner, _, _ in slots)
        for module in on_the_way:
            children = own_modules(module)
            for key, child in children.items():
                # If the child is a wrapper, such as `torch.compile` makes, then `on_the_way` has
                # the module inside the wrapper.
                unwrapped = tree.wrappers.get(child, child)
                if unwrapped in on_the_way:
                    entries.append((children, key, child))
        self._dicts, self._keys, self._values = zip(*entries)

    def are_unchanged(self) -> bool:
        """Whether each dict still has the same object under its key.

        This runs in every step, and `map` is quicker than a loop.
        """
        values_now = map(operator.getitem, self._dicts, self._keys)
        try:
            return all(map(operator.is_, values_now, self._values))
        except KeyError:
            return False


class Layout:
    """Moves `params` into one buffer, and can tell later whether they are still there.

    Each parameter starts on a multiple of `align` bytes, if that is given. The parameters in
    `skipped_as_frozen` are not moved. They are remembered so that a step can raise if they are
    unfrozen later, and get gradients that the optimizer would never apply.
    """

    def __init__(
        self,
        tree: Tree,
        params: dict[str, nn.Parameter],
        skipped_as_frozen: dict[str, nn.Parameter],
        align: int | None,
    ) -> None:
        self.params = list(params.values())
        self._skipped = _locate_skipped(tree, skipped_as_frozen)
        self.places = lay_out(params, align)
        self.size = self.places[-1].padded_stop
        #: The buffer. `share_memory_` on this tensor would free the memory that the parameters
        #: point into. So users get only aliases, each of which has a storage object of its own.
        self.vector = _aligned_vector(self.params[0], self.size, align)
        self._move_params_into_vector()
        self._addresses = [param.data_ptr() for param in self.params]
        self.root_ref = weakref.ref(tree.root)
        self._registrations = _Registrations(tree, self.params)

    @torch.no_grad()
    def _move_params_into_vector(self) -> None:
        """Move the parameters one by one, so that each frees its old memory before the next."""
        for param, place in zip(self.params, self.places):
            new_data = _alias(self.vector, place.start, place.shape, place.stride)
            new_data.copy_(param)
            param.data = new_data
            if place.padding:
                self.vector[place.stop : place.padded_stop] = 0

    def new_alias_of_vector(self) -> Tensor:
        """The whole vector with a storage object of its own, which is safe to give to users."""
        return _alias(self.vector, start=0, shape=(self.size,), stride=(1,))

    def named_params(self) -> Iterator[tuple[str, nn.Parameter]]:
        return zip([place.name for place in self.places], self.params)

    def skipped_as_frozen(self) -> list[tuple[str, nn.Parameter]]:
        """The names and parameters that were selected, but left out because they were frozen.

        If such a parameter has been replaced in its module, the replacement is listed.
        """
        return [(skipped.name, skipped.current()) for skipped in self._skipped]

    def still_has_param(self, i: int) -> bool:
        """Whether parameter number `i` still lies in the buffer."""
        return self.params[i].data_ptr() == self._addresses[i]

    def names_of_lost_params(self) -> list[str]:
        """The names of the parameters that a step on the vector would no longer train in the model.

        A parameter is lost if it gets new memory, as from `model.to(...)`, or if it leaves the
        model, as when its layer is replaced. If any have new memory, only those are named.
        """
        some_left_buffer = list(map(Tensor.data_ptr, self.params)) != self._addresses
        if some_left_buffer:
            return [
                place.name for i, place in enumerate(self.places) if not self.still_has_param(i)
            ]
        if self._registrations.are_unchanged():
            return []
        return self._search_model_for_params()

    def _search_model_for_params(self) -> list[str]:
        """Walk the model, and return the names of our parameters that it no longer has.

        `prune`, `parametrize` and wrappers keep a parameter, but register it elsewhere. So if the
        model still has all our parameters, their new registrations are noted for the next check.
        """
        root = self.root_ref()
        if root is None:  # the model has been freed, so there is nothing to compare with
            return []
        tree = Tree(root)
        ids_in_model = set(map(id, tree.params))
        missing = [name for name, param in self.named_params() if id(param) not in ids_in_model]
        if not missing:
            self._registrations = _Registrations(tree, self.params)
        return missing


def _aligned_vector(like: Tensor, size: int, align: int | None) -> Tensor:
    """An uninitialised vector whose address is a multiple of `align` bytes."""
    alignment = _alignment_in_elements(align, like)
    # The vector starts at the buffer's first aligned element, so allow for those before that one.
    most_skipped = alignment - 1
    buffer = like.new_empty(size + most_skipped)
    address_in_elements = buffer.data_ptr() // buffer.element_size()
    first_aligned = _gap_to_multiple(address_in_elements, alignment)
    return _alias(buffer, start=first_aligned, shape=(size,), stride=(1,))


def _alias(buffer: Tensor, start: int, shape: tuple[int, ...], stride: tuple[int, ...]) -> Tensor:
    """A tensor over part of `buffer` whose storage is that part alone.

    Plain views would share one storage. Code that saves a model would then take the parameters for
    tied weights and drop all but one, or would write the whole buffer for each parameter. The
    slice of the storage keeps the whole buffer alive.
    """
    start_byte = start * buffer.element_size()
    stop_byte = start_byte + torch.Size(shape).numel() * buffer.element_size()
    storage: Any = buffer.untyped_storage()
    part = storage[start_byte:stop_byte]
    return buffer.new_empty(0).set_(part, storage_offset=0, size=shape, stride=stride)
