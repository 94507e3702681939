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
    """Where one parameter lies in a vector, in elements.

    Its values run from `start` to `stop`, and its padding from `stop` to `end`.
    """

    name: str
    start: int
    stop: int
    end: int
    shape: torch.Size
    stride: tuple[int, ...]

    def view(self, vector: Tensor) -> Tensor:
        """This part of `vector`, in the parameter's shape and with its strides."""
        return self.shaped(vector[self.start : self.stop])

    def shaped(self, part: Tensor) -> Tensor:
        """Give the parameter's shape and strides to `part`, its elements in memory order."""
        outermost_first = sorted(range(len(self.shape)), key=lambda dim: -self.stride[dim])
        dense = part.view([self.shape[dim] for dim in outermost_first])
        return dense.permute([outermost_first.index(dim) for dim in range(len(self.shape))])


def lay_out(params: dict[str, nn.Parameter], align: int | None) -> list[Place]:
    """Place the parameters one after another, each padded to a multiple of `align` bytes."""
    places = []
    start = 0
    for name, param in params.items():
        # Strides that leave gaps or overlap become dense; all others stay.
        stride = torch.empty_like(param, device="meta").stride()
        stop = start + param.numel()
        padding = -param.numel() % _alignment_in_elements(align, param)
        places.append(Place(name, start, stop, stop + padding, param.shape, stride))
        start = stop + padding
    return places


def _alignment_in_elements(align: int | None, param: Tensor) -> int:
    return max((align or 1) // param.element_size(), 1)


class Layout:
    """Moves `params` into one buffer, and can tell later whether they are still there.

    `left_out` has the parameters that were selected but are not moved, because they are frozen.
    Each parameter starts on a multiple of `align` bytes, if that is given.
    """

    def __init__(
        self,
        tree: Tree,
        params: dict[str, nn.Parameter],
        left_out: dict[str, nn.Parameter],
        align: int | None,
    ) -> None:
        self.params = list(params.values())
        names = {id(param): name for name, param in left_out.items()}
        #: With each goes its owner's dict and its key there, by which to find a replacement.
        self._left_out = [
            (names[id(param)], own_parameters(owner), key, param)
            for owner, key, param in tree.slots
            if id(param) in names
        ]
        self.places = lay_out(params, align)
        self.size = self.places[-1].end
        #: Users never get this tensor, as resizing or sharing it would free its slices' memory.
        self.vector = _aligned_vector(self.params[0], self.size, align)
        with torch.no_grad():
            for param, place in zip(self.params, self.places):  # one by one, to free as we go
                moved = _alias(self.vector, place.start, place.shape, place.stride)
                param.data = moved.copy_(param)
                if place.stop < place.end:
                    self.vector[place.stop : place.end] = 0
        self._pointers = [param.data_ptr() for param in self.params]
        self._root = weakref.ref(tree.root)
        self._remember_holders(tree)

    def _remember_holders(self, tree: Tree) -> None:
        """Note each dict entry on the way from the root to a parameter, for a quick check."""
        ours = set(map(id, self.params))
        slots = [(owner, name, param) for owner, name, param in tree.slots if id(param) in ours]
        entries: list[tuple[dict[str, Any], str, object]]
        entries = [(own_parameters(owner), name, param) for owner, name, param in slots]
        on_the_way = tree.with_ancestors(owner for owner, _, _ in slots)
        for module in on_the_way:
            children = own_modules(module)
            for name, child in children.items():
                # A wrapper, such as that of `torch.compile`, counts as the module inside it.
                if tree.wrappers.get(child, child) in on_the_way:
                    entries.append((children, name, child))
        self._dicts, self._keys, self._values = zip(*entries)

    def _holders_are_unchanged(self) -> bool:
        """Whether the dict entries noted by `_remember_holders` still have the same objects.

        Each step asks this, so it has no Python loop.
        """
        values_now = map(operator.getitem, self._dicts, self._keys)
        try:
            return all(map(operator.is_, values_now, self._values))
        except KeyError:
            return False

    def named_params(self) -> Iterator[tuple[str, nn.Parameter]]:
        return zip([place.name for place in self.places], self.params)

    def left_out(self) -> list[tuple[str, nn.Parameter]]:
        """By name, each parameter that was selected but frozen, or the one that has replaced it."""
        found = []
        for name, owners_params, key, original in self._left_out:
            current = owners_params.get(key)
            found.append((name, original if current is None else current))
        return found

    def is_in_place(self, i: int) -> bool:
        """Whether parameter number `i` still lies in the buffer."""
        return self.params[i].data_ptr() == self._pointers[i]

    def unlinked(self) -> list[str]:
        """The names of the parameters that have left the buffer or the model."""
        if list(map(Tensor.data_ptr, self.params)) != self._pointers:
            return [place.name for i, place in enumerate(self.places) if not self.is_in_place(i)]
        if self._holders_are_unchanged():
            return []
        root = self._root()
        if root is None:  # the model has been freed, so there is nothing to compare with
            return []
        tree = Tree(root)  # `prune`, `parametrize` and wrappers move a parameter and keep it
        kept = set(map(id, tree.params))
        gone = [name for name, param in self.named_params() if id(param) not in kept]
        if not gone:
            self._remember_holders(tree)
        return gone


def _aligned_vector(like: Tensor, size: int, align: int | None) -> Tensor:
    """An uninitialised vector whose address is a multiple of `align` bytes."""
    alignment = _alignment_in_elements(align, like)
    buffer = like.new_empty(size + alignment - 1)
    elements_to_skip = (-buffer.data_ptr() // buffer.element_size()) % alignment
    return _alias(buffer, elements_to_skip, (size,), (1,))


def _alias(buffer: Tensor, start: int, shape: tuple[int, ...], stride: tuple[int, ...]) -> Tensor:
    """A tensor over part of `buffer` whose storage is that part alone.

    With plain views, savers would take the parameters for ties and drop all but one, or write the
    whole buffer for any of them. A storage slice keeps its base alive.
    """
    first = start * buffer.element_size()
    last = first + torch.Size(shape).numel() * buffer.element_size()
    storage: Any = buffer.untyped_storage()
    return buffer.new_empty(0).set_(storage[first:last], 0, shape, stride)


def public_alias(layout: Layout) -> Tensor:
    """The whole vector with a storage object of its own, which is safe to give to users."""
    return _alias(layout.vector, 0, (layout.size,), (1,))
