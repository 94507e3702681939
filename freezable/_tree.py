"""Walking a module: the one place that reads `nn.Module`'s private dicts.

`Tree` visits each module once and builds no strings, which is what makes freezing cheap.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property
from itertools import count
from typing import Any

from torch import Tensor, nn

from ._internals import WRAPPER_NAMES, gathered_parameters, wrapped_name


def own_modules(module: nn.Module) -> dict[str, Any]:
    return module._modules


def own_parameters(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def own_buffers(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def saved_buffers(module: nn.Module) -> dict[str, Tensor]:
    skipped = module._non_persistent_buffers_set
    return {name: b for name, b in present(module._buffers).items() if name not in skipped}


def present(entries: Mapping[str, Any]) -> dict[str, Any]:
    """Without the placeholders that `bias=False` and the like register."""
    return {name: entry for name, entry in entries.items() if entry is not None}


def check_module(module: object) -> None:
    if not isinstance(module, nn.Module):
        raise TypeError(
            f"Expected an nn.Module, not {type(module).__name__}. Pass the model first, and pick "
            "its parts with selectors, as in freeze(model, 'encoder')."
        )


def unwrap(module: nn.Module) -> nn.Module:
    """The module inside any `torch.compile`, DDP, `DataParallel` and checkpoint wrappers."""
    for name in WRAPPER_NAMES:
        if name in module._modules and name == wrapped_name(type(module)):
            return unwrap(own_modules(module)[name])
    return module


class Tree:
    """The distinct modules under a root, parents first, and the parameters that they own.

    Modules are referred to by their index in `modules`. Wrappers are left out. `params` has an
    entry for each place that holds a parameter, so a tied parameter has several, and `owners` is
    parallel to it. Children for which `skip` is true are not entered. What the hot paths do not
    need is worked out on demand.
    """

    def __init__(self, root: nn.Module, skip: Callable[[nn.Module], bool] | None = None) -> None:
        check_module(root)
        self.root = unwrap(root)
        self.wrappers = {} if self.root is root else {root: self.root}
        self.modules = [self.root]
        self.classes = {type(self.root)}
        seen, level = {None, self.root}, [self.root]
        while level:
            found: list[Any] = [
                child for m in level if (own := m._modules) for child in own.values()
            ]
            classes = set(map(type, found))
            if any(map(wrapped_name, classes - self.classes)):
                wrappers = {c: unwrap(c) for c in found if c is not None and wrapped_name(type(c))}
                self.wrappers.update(wrappers)
                found = [wrappers.get(child, child) for child in found]
                classes = set(map(type, found))
            level = [child for child in dict.fromkeys(found) if child not in seen]
            if skip:
                level = [child for child in level if not skip(child)]
            seen.update(level)
            self.modules += level
            self.classes |= classes - {type(None)}

        self._owned: list[tuple[int, dict[str, Any]]]
        self._owned = [(i, ps) for i, m in enumerate(self.modules) if (ps := m._parameters)]
        self.params = self.current_parameters()
        self.gathered = gathered_parameters()
        if self.gathered:
            self.params = [self.gathered.get(param, param) for param in self.params]

    def current_parameters(self) -> list[nn.Parameter]:
        """What stands now in the places where `params` was found."""
        return [p for _, own in self._owned for p in own.values() if p is not None]

    def places(self) -> Iterator[tuple[int, str]]:
        """The owner and the local name of each entry in `params`."""
        return ((i, name) for i, own in self._owned for name, p in own.items() if p is not None)

    def stored(self, key: str) -> list[Any]:
        """For each entry in `params`, what its owner's dict `key` has under its name."""
        modules = self.modules
        return [
            modules[i].__dict__[key][name]
            for i, own in self._owned
            for name, param in own.items()
            if param is not None
        ]

    @cached_property
    def owners(self) -> list[int]:
        return [i for i, own in self._owned for p in own.values() if p is not None]

    @cached_property
    def index(self) -> dict[nn.Module, int]:
        return dict(zip(self.modules, count()))

    @cached_property
    def _edges(self) -> tuple[list[int], dict[int, list[int]]]:
        first, index, wrappers = [-1], self.index, self.wrappers
        others: dict[int, list[int]] = {}
        for parent, module in enumerate(self.modules):
            if own := own_modules(module):
                for child in own.values():
                    i = index.get(wrappers.get(child, child) if wrappers else child)
                    if i == len(first):  # modules stand in the order in which they are first met
                        first.append(parent)
                    elif i is not None:
                        others.setdefault(i, []).append(parent)
        return first, others

    @property
    def parents(self) -> list[int]:
        """For each module, the parent through which it was first reached; -1 for the root."""
        return self._edges[0]

    @property
    def other_parents(self) -> dict[int, list[int]]:
        """The further parents of shared modules."""
        return self._edges[1]

    def of_class(self, test: Callable[[type[nn.Module]], bool]) -> list[int]:
        """The modules whose class passes `test`, which runs once for each class."""
        classes = set(filter(test, self.classes))
        return [i for i, m in enumerate(self.modules) if type(m) in classes] if classes else []

    def parents_of(self, module: int) -> list[int]:
        first = [self.parents[module]] if module else []
        return first + self.other_parents.get(module, [])

    def above(self, modules: Iterable[int]) -> set[int]:
        """These modules and all their ancestors."""
        found = level = set(modules)
        while level:
            parents = set(map(self.parents.__getitem__, level))
            for shared in level & self.other_parents.keys():
                parents.update(self.other_parents[shared])
            level = parents - found - {-1}
            found |= level
        return found

    def below(self, modules: Iterable[int]) -> set[int]:
        """These modules and all that were reached through them."""
        found = set(modules)
        if found:
            for child, parent in enumerate(self.parents):
                if parent in found:
                    found.add(child)
        return found
