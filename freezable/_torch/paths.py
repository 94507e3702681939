"""The dotted names of everything in a model.

Unlike `named_parameters()`, this lists a shared object under all its names, and has modules and
parameters in one list. The order is depth first, so a subtree is a range of positions:

    i   names[i]        parents[i]   subtree_ends[i]
    0   ""              -1           4
    1   "head"           0           4
    2   "head.weight"    1           3
    3   "head.bias"      1           4

`torch.compile` traces this file for `as_frozen`. See docs/design.md for what it can trace.
"""

from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

from torch import Tensor, nn

from .._errors import FreezableError, listing
from .tree import Tree, own_modules, own_parameters, saved_buffers, unwrap, without_none

MAX_PATHS = 1_000_000
#: The position of the model itself, whose path is "".
ROOT = 0
#: One path: its name, its object, and the position of its parent.
Entry: TypeAlias = tuple[str, Any, int]


def join(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix and name else prefix or name


class Paths:
    """Every path, in model order. An object that is shared or tied has several.

    A path is referred to by its index in `names`, and its subtree is `range(i, subtree_ends[i])`.
    """

    def __init__(self, entries: list[Entry]) -> None:
        """`entries` has each path before those that lie under it."""
        self.names = [name for name, _, _ in entries]
        self.objects = [part for _, part, _ in entries]
        self.parents = [parent for _, _, parent in entries]
        self.by_name = {name: i for i, name in enumerate(self.names)}
        #: Where selectors keep what they have worked out about these paths.
        self.memo: dict[object, Any] = {}
        #: The positions of each object.
        self.positions_of: dict[Any, list[int]] = {}
        for i, part in enumerate(self.objects):
            if part in self.positions_of:
                self.positions_of[part].append(i)
            else:
                self.positions_of[part] = [i]
        # At first each subtree has only its own path. Then each child extends its parent's subtree.
        self.subtree_ends = list(range(1, len(entries) + 1))
        for i in range(len(entries) - 1, 0, -1):  # backwards, so children come before parents
            parent = self.parents[i]
            self.subtree_ends[parent] = max(self.subtree_ends[parent], self.subtree_ends[i])

    @staticmethod
    def of_tree(tree: Tree, *, buffers: bool = False) -> "Paths":
        """The paths of a model's modules and parameters, and if asked, of its saved buffers."""
        # Each module but the root has one parent, unless a module is shared or contains itself.
        parent_count = sum([len(parents) for parents in tree.parents.values()])
        has_shared_modules = parent_count > len(tree.modules) - 1
        if has_shared_modules:
            _refuse_too_many_paths(tree)
        entries: list[Entry] = []
        stack = [("", tree.root, -1)]
        while stack:
            path, module, parent = stack.pop()
            here = len(entries)
            prefix = path + "." if path else ""
            entries.append((path, module, parent))
            for name, param in without_none(own_parameters(module)).items():
                # `tree.gathered` maps FSDP2's temporary parameters to the real ones. It is usually
                # empty, and skipping the lookup then saves time.
                real = tree.gathered.get(param, param) if tree.gathered else param
                entries.append((prefix + name, real, here))
            if buffers:
                for name, buffer in saved_buffers(module).items():
                    entries.append((prefix + name, buffer, here))
            for name, child in _children(module)[::-1]:  # reversed, so the first is popped first
                stack.append((prefix + name, child, here))
        return Paths(entries)

    @staticmethod
    def of_names(named: Mapping[str, Any]) -> "Paths":
        """The paths that the dotted keys of a mapping, such as a state dict, imply.

        The key "head.bias" implies the paths "", "head" and "head.bias". Each path needs an object,
        so a path for which the mapping has no tensor gets a new `object()`.
        """

        def object_at(path: str) -> object:
            return named[path] if isinstance(named.get(path), Tensor) else object()

        entries: list[Entry] = [("", object_at(""), -1)]
        index = {"": 0}
        # Sorting puts keys with the same prefix together, so that each subtree is a range.
        for parts in sorted((name.split(".") for name in named), key=_numbers_in_order):
            path = ""
            for part in parts:
                parent = index[path]
                path = join(path, part)
                if path not in index:
                    index[path] = len(entries)
                    entries.append((path, object_at(path), parent))
        return Paths(entries)

    def names_of(self, entry: object) -> list[str]:
        return [self.names[i] for i in self.positions_of[entry]]

    def name_of(self, entry: object) -> str:
        """The first name of a module or a tensor."""
        return self.names[self.positions_of[entry][0]]

    def own_name(self, i: int) -> str:
        """The last component of a path."""
        return self.names[i].rpartition(".")[2]

    def up_to_root(self, i: int) -> Iterator[int]:
        """A path and its ancestors, without the root."""
        while i > 0:
            yield i
            i = self.parents[i]

    def subtree(self, i: int) -> range:
        """A path and all that lie under it."""
        return range(i, self.subtree_ends[i])

    def children(self, i: int) -> Iterator[int]:
        """The paths directly under this one: its own tensors, and then its submodules."""
        child = i + 1
        while child < self.subtree_ends[i]:
            yield child
            child = self.subtree_ends[child]

    def tensors(self) -> dict[str, nn.Parameter]:
        """Each tensor once, under its first name."""
        return self._distinct(Tensor)

    def modules(self) -> dict[str, nn.Module]:
        """Each module once, under its first name."""
        return self._distinct(nn.Module)

    def _distinct(self, kind: type) -> dict[str, Any]:
        return {
            self.name_of(entry): entry for entry in self.positions_of if isinstance(entry, kind)
        }


def _numbers_in_order(parts: list[str]) -> list[tuple[int, str]]:
    """A sort key for the components of a path, by which "layers.2" comes before "layers.10"."""
    return [(len(part) if part.isdecimal() else 0, part) for part in parts]


def _children(module: nn.Module) -> list[tuple[str, nn.Module]]:
    children = own_modules(module).items()
    return [(name, unwrap(child)) for name, child in children if child is not None]


def _count_paths_to_each_module(tree: Tree) -> dict[nn.Module, int]:
    """How many paths lead to each module. A module in or under a cycle is left out.

    The root has one path, and any other module has as many as its parents have together. So a
    module can be counted once all its parents have been, which never happens in a cycle.
    """
    counts: dict[nn.Module, int] = {}
    uncounted_parents = {module: len(parents) for module, parents in tree.parents.items()}
    is_root_in_cycle = uncounted_parents[tree.root] > 0
    ready = [] if is_root_in_cycle else [tree.root]
    while ready:
        module = ready.pop()
        through_parents = sum([counts[parent] for parent in tree.parents[module]])
        counts[module] = 1 if module is tree.root else through_parents
        for _, child in _children(module):
            uncounted_parents[child] -= 1
            if not uncounted_parents[child]:
                ready.append(child)
    return counts


def _refuse_too_many_paths(tree: Tree) -> None:
    """Raise if a cycle or shared modules give the model too many paths to build."""
    counts = _count_paths_to_each_module(tree)
    has_cycle = len(counts) < len(tree.modules)
    if has_cycle:
        raise FreezableError(
            f"A module in this {type(tree.root).__name__} contains itself, so it has infinitely "
            "many paths. Keep the reference to the parent in a list or a weakref."
        )
    module_paths = sum(list(counts.values()))
    # Each path to a module gives one path to each of that module's own parameters.
    parameter_paths = sum([counts[module] for module, _name, _param in tree.slots])
    if module_paths + parameter_paths > MAX_PATHS:
        shared = {
            type(module).__name__ for module, parents in tree.parents.items() if len(parents) > 1
        }
        raise FreezableError(
            f"Shared submodules ({listing(sorted(shared))}) give this model more than "
            f"{MAX_PATHS:,} paths. Register each of them once, or make this call on a part of the "
            "model."
        )


def paths_as_constants(paths: Paths) -> list[Entry]:
    """The entries of `paths`, with each module or tensor replaced by a constant *stand-in*.

    `torch.compile` cannot trace the code that matches a selector such as "layers.*". So that code
    runs untraced, and the compiler can pass it only constants. The untraced code builds a new
    `Paths` from these entries.

    A stand-in has what matching needs of an object: its class, and the names of the children that
    "layers[1]" can index. For a list of two layers, it is `(nn.ModuleList, ("0", "1"))`.
    """
    stand_ins = [(type(part), _indexable_names(part)) for part in paths.objects]
    return list(zip(paths.names, stand_ins, paths.parents))


def _indexable_names(part: object) -> tuple[str, ...]:
    """The names of the children that an index in a selector, as in "layers[2]", chooses from."""
    if isinstance(part, tuple):  # a stand-in from `paths_as_constants`
        names: tuple[str, ...] = part[1]
        return names
    if isinstance(part, (nn.ParameterList, nn.ParameterDict)):
        return tuple(own_parameters(part).keys())
    if isinstance(part, nn.Module):
        return tuple(own_modules(part).keys())
    return ()


def class_of(paths: Paths, i: int) -> type:
    """The class of a path's object, also if `paths_as_constants` has put a stand-in there."""
    part = paths.objects[i]
    return part[0] if isinstance(part, tuple) else type(part)


def is_tensor(paths: Paths, i: int) -> bool:
    return issubclass(class_of(paths, i), Tensor)


def has_model(paths: Paths) -> bool:
    """Whether these are the paths of a module, and not those that `Paths.of_names` makes."""
    return issubclass(class_of(paths, ROOT), nn.Module)


def indexable_children(paths: Paths, i: int) -> list[int | None]:
    """The children of path `i` that an index in a selector, as in "layers[2]", chooses from.

    As in a `Sequential`, a child that is None takes up a position. It has no path, so it is None
    in the result too.
    """
    if not has_model(paths):  # the keys of a mapping have no modules to ask
        return list(paths.children(i))
    key = ("indexable children", i)
    if key not in paths.memo:
        names = _indexable_names(paths.objects[i])
        paths.memo[key] = [paths.by_name.get(join(paths.names[i], name)) for name in names]
    children: list[int | None] = paths.memo[key]
    return children
