"""The dotted names of everything in a model."""

from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise
from typing import Any

from torch import Tensor, nn

from ._errors import FreezableError, listing
from ._tree import Tree, own_modules, own_parameters, present, saved_buffers, unwrap

MAX_PATHS = 1_000_000


def join(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix and name else prefix or name


class Paths:
    """Every path, in model order. An object that is shared or tied has several.

    A path is referred to by its index in `names`, and its subtree is `range(i, ends[i])`.
    """

    def __init__(self, entries: Iterable[tuple[str, Any, int]]) -> None:
        """Takes the name, the object and the parent's index of each path, in preorder."""
        self.names: tuple[str, ...]
        self.objects: tuple[Any, ...]
        self.parents: tuple[int, ...]
        self.names, self.objects, self.parents = zip(*entries)
        self.ends = ends = list(range(1, len(self.names) + 1))
        for i in range(len(ends) - 1, 0, -1):
            if ends[i] > ends[self.parents[i]]:
                ends[self.parents[i]] = ends[i]

    @classmethod
    def of_tree(cls, tree: Tree, *, buffers: bool = False) -> "Paths":
        if tree.other_parents:
            _check_finite(tree)
        entries: list[tuple[str, Any, int]] = []
        stack = [("", tree.root, -1)]
        while stack:
            path, module, _ = entry = stack.pop()
            here, prefix = len(entries), path and path + "."
            entries.append(entry)
            for name, param in own_parameters(module).items():
                if param is not None:
                    real = tree.gathered.get(param, param) if tree.gathered else param
                    entries.append((prefix + name, real, here))
            if buffers:
                entries += [(prefix + name, b, here) for name, b in saved_buffers(module).items()]
            if own_modules(module):
                for name, child in reversed(present(own_modules(module)).items()):
                    stack.append((prefix + name, tree.wrappers.get(child, child), here))
        return cls(entries)

    @classmethod
    def of_names(cls, named: Mapping[str, Any]) -> "Paths":
        """The tree that dotted names imply. Placeholders stand for its modules."""
        entries: list[tuple[str, Any, int]] = [("", named.get("", object()), -1)]
        index = {"": 0}
        for parts in sorted(name.split(".") for name in named):
            path = ""
            for part in parts:
                parent, path = index[path], join(path, part)
                if path not in index:
                    index[path] = len(entries)
                    entries.append((path, named.get(path, object()), parent))
        return cls(entries)

    @cached_property
    def by_name(self) -> dict[str, int]:
        return {name: i for i, name in enumerate(self.names)}

    @cached_property
    def by_id(self) -> dict[int, list[int]]:
        found: dict[int, list[int]] = {}
        for i, entry in enumerate(self.objects):
            found.setdefault(id(entry), []).append(i)
        return found

    def names_of(self, entry: object) -> list[str]:
        return [self.names[i] for i in self.by_id[id(entry)]]

    def name_of(self, entry: object) -> str:
        return self.names[self.by_id[id(entry)][0]]

    def lineage(self, i: int) -> Iterator[int]:
        """A path and its ancestors, without the root."""
        while i > 0:
            yield i
            i = self.parents[i]

    def children(self, i: int) -> Iterator[int]:
        child = i + 1
        while child < self.ends[i]:
            yield child
            child = self.ends[child]

    def tensors(self) -> dict[str, nn.Parameter]:
        """Each tensor once, under its first name."""
        return self._distinct(Tensor)

    def modules(self) -> dict[str, nn.Module]:
        """Each module once, under its first name."""
        return self._distinct(nn.Module)

    def _distinct(self, kind: type) -> dict[str, Any]:
        first = (paths[0] for paths in self.by_id.values())
        return {self.names[i]: self.objects[i] for i in first if isinstance(self.objects[i], kind)}


def _check_finite(tree: Tree) -> None:
    """Count the paths before building them: sharing can multiply them without end."""
    parents = {i: tree.parents_of(i) for i in range(len(tree.modules))}
    try:
        order = list(TopologicalSorter(parents).static_order())
    except CycleError as error:
        loop = [tree.modules[i] for i in error.args[1]]
        names = [
            next(n for n, c in present(own_modules(parent)).items() if unwrap(c) is child)
            for parent, child in pairwise(loop)
        ]
        raise FreezableError(
            f"A {type(loop[0]).__name__} contains itself as {'.'.join(names)!r}, so its parts have "
            "no end of names. Keep the reference back in a list or a weakref."
        ) from None
    counts = {0: 1}
    for i in order[1:]:
        counts[i] = sum(counts[parent] for parent in parents[i])
    if sum(counts.values()) + sum(counts[i] for i in tree.owners) > MAX_PATHS:
        shared = sorted({type(tree.modules[i]).__name__ for i in tree.other_parents})
        raise FreezableError(
            f"Shared submodules ({listing(shared)}) give this model more than {MAX_PATHS:,} paths. "
            "Register each of them once, or make this call on a part of the model."
        )
