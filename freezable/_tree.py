"""Walking a module: the one place that reads `nn.Module`'s private dicts.

`Tree` visits each module once and builds no strings, which is what makes freezing cheap.
"""

from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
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
    while not WRAPPER_NAMES.isdisjoint(module._modules.keys()) and (
        name := wrapped_name(type(module))
    ):
        module = own_modules(module)[name]
    return module


class Tree:
    """The distinct modules under a root, parents first, and the parameters that they own.

    Modules are referred to by their index in `modules`. Wrappers are left out. `params`,
    `owners` and `names` are parallel, with one entry for each place that holds a parameter, so
    a tied parameter has several. Children for which `skip` is true are not entered.
    """

    def __init__(self, root: nn.Module, skip: Callable[[nn.Module], bool] | None = None) -> None:
        check_module(root)
        self.root = unwrap(root)
        self.wrappers = {} if self.root is root else {root: self.root}
        self.modules = modules = [self.root]
        self.index = index = {self.root: 0}
        self.parents = parents = [-1]
        self.other_parents: dict[int, list[int]] = {}
        for parent, module in enumerate(modules):
            if not module._modules:
                continue
            for child in module._modules.values():
                if child is None or (skip and skip(child)):
                    continue
                if child._modules and (inner := unwrap(child)) is not child:
                    self.wrappers[child], child = inner, inner
                if child in index:
                    self.other_parents.setdefault(index[child], []).append(parent)
                else:
                    index[child] = len(modules)
                    modules.append(child)
                    parents.append(parent)
        self.read_parameters()

    def read_parameters(self) -> None:
        """Look afresh at what the modules own."""
        params: list[nn.Parameter] = []
        owners: list[int] = []
        names: list[str] = []
        for owner, module in enumerate(self.modules):
            if module._parameters:
                for name, param in module._parameters.items():
                    if param is not None:
                        params.append(param)
                        owners.append(owner)
                        names.append(name)
        self.gathered = gathered_parameters()
        if self.gathered:
            params = [self.gathered.get(param, param) for param in params]
        self.params, self.owners, self.names = params, owners, names

    @cached_property
    def classes(self) -> set[type[nn.Module]]:
        return set(map(type, self.modules))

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
