"""The shared buffer: where each parameter lies in it, and whether it still does."""

import operator
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..._torch.tree import Tree, own_modules, own_parameters


class Place(NamedTuple):
    """Where one parameter lies in a vector, in elements. The padding runs up to `end`."""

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
        order = sorted(range(len(self.shape)), key=lambda dim: -self.stride[dim])
        dense = part.view([self.shape[dim] for dim in order])
        return dense.permute([order.index(dim) for dim in range(len(order))])


def lay_out(params: dict[str, nn.Parameter], align: int | None) -> list[Place]:
    places, size = [], 0
    for name, param in params.items():
        # Strides that leave gaps or overlap become dense; all others stay.
        stride = torch.empty_like(param, device="meta").stride()
        step = _elements_in(align, param)
        end = size - (-param.numel() // step) * step
        places.append(Place(name, size, size + param.numel(), end, param.shape, stride))
        size = end
    return places


def _elements_in(align: int | None, param: Tensor) -> int:
    return max((align or 1) // param.element_size(), 1)


class Layout:
    """Moves parameters into one buffer, and keeps track of the link."""

    def __init__(
        self,
        tree: Tree,
        params: dict[str, nn.Parameter],
        left_out: dict[str, nn.Parameter],
        align: int | None,
    ) -> None:
        self.params = list(params.values())
        names = {id(param): name for name, param in left_out.items()}
        self._left_out = [
            (names[id(param)], own_parameters(owner), key, param)
            for owner, key, param in tree.slots
            if id(param) in names
        ]
        self.places = lay_out(params, align)
        self.size = size = self.places[-1].end
        step = _elements_in(align, self.params[0])

        # Users never get this tensor, as resizing or sharing it would free its slices' memory.
        buffer = self.params[0].new_empty(size + step - 1)
        skip = -buffer.data_ptr() // buffer.element_size() % step
        self.vector = _alias(buffer, skip, (size,), (1,))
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
        slots = [(owner, name, p) for owner, name, p in tree.slots if id(p) in ours]
        entries: list[tuple[dict[str, Any], str, object]]
        entries = [(own_parameters(owner), name, p) for owner, name, p in slots]
        on_the_way = tree.above(owner for owner, _, _ in slots)
        for module in on_the_way:
            children = own_modules(module)
            for name, child in children.items():
                if tree.wrappers.get(child, child) in on_the_way:
                    entries.append((children, name, child))
        self._dicts, self._keys, self._values = zip(*entries)

    def left_out(self) -> list[tuple[str, nn.Parameter]]:
        """What was selected but frozen, or whatever has replaced it."""
        now = ((name, own.get(key), param) for name, own, key, param in self._left_out)
        return [(name, param if current is None else current) for name, current, param in now]

    def is_in_place(self, i: int) -> bool:
        return self.params[i].data_ptr() == self._pointers[i]

    def unlinked(self) -> list[str]:
        """The parameters that have left the buffer or the model."""
        pointers = list(map(Tensor.data_ptr, self.params))
        if pointers != self._pointers:
            return [p.name for p, a, b in zip(self.places, pointers, self._pointers) if a != b]
        try:
            if all(map(operator.is_, map(operator.getitem, self._dicts, self._keys), self._values)):
                return []
        except KeyError:
            pass
        root = self._root()
        if root is None:
            return []
        tree = Tree(root)  # `prune`, `parametrize` and wrappers move a parameter and keep it
        kept = set(map(id, tree.params))
        gone = [place.name for place, p in zip(self.places, self.params) if id(p) not in kept]
        if not gone:
            self._remember_holders(tree)
        return gone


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
    return _alias(layout.vector, 0, (layout.size,), (1,))
