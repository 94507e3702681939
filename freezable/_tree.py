"""Walking a module: the one place that reads `nn.Module`'s private dicts.

`Tree` visits each module once and builds no strings, which is what makes freezing cheap.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property
from itertools import compress, count, filterfalse
from typing import Any

from torch import Tensor, nn

from ._internals._distributed import gathered_parameters
from ._internals._wrappers import WRAPPER_NAMES, wrapped_name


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


def distinct_parameters(root: nn.Module) -> list[nn.Parameter]:
    """Each parameter once, in no set order, for callers that need nothing else of a `Tree`."""
    check_module(root)
    found: list[Any] = []
    seen: set[Any] = {None}
    level: set[Any] = {root}
    while level:
        seen |= level
        children: list[Any] = []
        for module in level:
            attributes = module.__dict__
            if attributes["_parameters"]:
                found += attributes["_parameters"].values()
            if attributes["_modules"]:
                children += attributes["_modules"].values()
        level = set(children) - seen
    params = dict(zip(map(id, found), found))
    params.pop(id(None), None)
    return list(params.values())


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
        self.modules: list[nn.Module] = []
        #: The `__dict__` of each module. Going through a module's own attribute access is slow.
        self.dicts: list[dict[str, Any]] = []
        self.classes = {type(self.root)}
        self._of_class: dict[object, set[int]] = {}
        seen: set[object] = {None}
        level: list[Any] = [self.root]
        while level:
            seen.update(level)
            self.modules += level
            dicts: list[Any] = list(map(vars, level))
            self.dicts += dicts
            level = [child for d in dicts if d["_modules"] for child in d["_modules"].values()]
            classes = set(map(type, level))
            if any(map(wrapped_name, classes - self.classes)):
                wrappers = {c: unwrap(c) for c in level if wrapped_name(type(c))}
                self.wrappers.update(wrappers)
                level = [wrappers.get(child, child) for child in level]
                classes = set(map(type, level))
            self.classes |= classes - {type(None)}
            level = list(filterfalse(seen.__contains__, dict.fromkeys(level)))
            if skip:
                level = list(filterfalse(skip, level))

        self._owned = [(i, d["_parameters"]) for i, d in enumerate(self.dicts) if d["_parameters"]]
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
        dicts = self.dicts
        return [
            dicts[i][key][name]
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
        for parent, attributes in enumerate(self.dicts):
            if own := attributes["_modules"]:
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

    def of_class(self, test: Callable[[type[nn.Module]], bool]) -> set[int]:
        """The modules whose class passes `test`, which runs once for each class."""
        if test not in self._of_class:
            classes = set(filter(test, self.classes))
            passes = map(classes.__contains__, map(type, self.modules)) if classes else ()
            self._of_class[test] = set(compress(count(), passes))
        return self._of_class[test]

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
