"""Walking a module, through the private dicts in which it keeps its parts.

`named_parameters()` builds a name for everything, and tells neither a parameter's owner nor a
module's parent. Every freeze needs those two and few need names, so `Tree` does a walk of its own.

`torch.compile` traces this file for `as_frozen`. See docs/design.md for what it can trace.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from .extension_points import extension_point
from .private.fsdp import gathered_parameters, note_fsdp1_shapes
from .private.modules import WRAPPED_CHILD_NAMES, wrapped_name

#: Where a parameter is registered: the owner, the name in it, and the parameter. It is a plain
#: tuple, because the walk makes one for each parameter.
Slot: TypeAlias = tuple[nn.Module, str, nn.Parameter]


def own_modules(module: nn.Module) -> dict[str, Any]:
    return module._modules


def own_parameters(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def own_buffers(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def saved_buffers(module: nn.Module) -> dict[str, Tensor]:
    """The module's own buffers that go into its `state_dict`."""
    skipped = module._non_persistent_buffers_set
    buffers = without_none(module._buffers)
    return {name: buffer for name, buffer in buffers.items() if name not in skipped}


def without_none(entries: Mapping[str, Any]) -> dict[str, Any]:
    """The entries that are not None. `bias=False` and the like register None."""
    return {name: entry for name, entry in entries.items() if entry is not None}


def check_module(module: object) -> None:
    if not isinstance(module, nn.Module):
        raise TypeError(
            f"Expected an nn.Module, not {type(module).__name__}. Pass the model first, and pick "
            "its parts with selectors, as in freeze(model, 'encoder')."
        )


def unwrap(module: nn.Module) -> nn.Module:
    """The module inside any `torch.compile`, DDP, `DataParallel` and checkpoint wrappers."""
    children = module._modules
    # Only a module with a child such as "module" or "_orig_mod" can be a wrapper. Testing for those
    # names first is quicker than `wrapped_name`, which searches the bases of the module's class.
    for name in WRAPPED_CHILD_NAMES:
        if name in children and name == wrapped_name(type(module)):
            return unwrap(own_modules(module)[name])
    return module


class Tree:
    """The distinct modules under a root, and the parameters that they own.

    A wrapper, such as DDP, is replaced by the module inside it. The children for which `skip` is
    true are left out. The walk builds no names, which is what makes freezing cheap.
    """

    def __init__(self, root: nn.Module, skip: Callable[[nn.Module], bool] | None = None) -> None:
        check_module(root)
        self.root = unwrap(root)
        #: Each wrapper, with the module inside it.
        self.wrappers = {} if self.root is root else {root: self.root}
        #: The parents of each module. Only a shared module has several. Each module is listed after
        #: its first parent.
        self.parents: dict[nn.Module, list[nn.Module]] = {self.root: []}
        #: Each place where a parameter is registered. A tied parameter has several.
        self.slots: list[Slot] = []
        self._walk(skip)
        self.modules = list(self.parents)

        #: Maps each whole parameter that FSDP2 has gathered for the moment to the real, sharded
        #: parameter. `slots` lists the sharded one.
        self.gathered: dict[nn.Parameter, nn.Parameter] = {}
        # Our code for FSDP uses `vars()`, which the compiler of torch 2.6 cannot trace.
        if not torch.compiler.is_compiling():
            self._see_through_fsdp()

    def _walk(self, skip: Callable[[nn.Module], bool] | None) -> None:
        """Fill `parents`, `slots` and `wrappers`, one level of the model after another."""
        # Every freeze runs this loop, so it is written for speed and skips work for leaf modules.
        parents, slots = self.parents, self.slots
        level = [(self.root, self.root._modules)]
        while level:
            next_level = []
            for module, children in level:
                for name, param in module._parameters.items():
                    if param is not None:
                        slots.append((module, name, param))
                if not children:
                    continue
                for child in children.values():
                    if child is None:
                        continue
                    grandchildren = child._modules
                    if grandchildren:  # a leaf cannot be a wrapper
                        child = self._look_through_wrapper(child)
                        grandchildren = child._modules
                    if child in parents:  # a shared module, which is walked only once
                        parents[child].append(module)
                    elif skip is None or not skip(child):
                        parents[child] = [module]
                        next_level.append((child, grandchildren))
            level = next_level

    def _look_through_wrapper(self, module: nn.Module) -> nn.Module:
        """The module itself or, if it is a wrapper, the one inside it. Wrappers are noted."""
        inner = unwrap(module)
        if inner is not module:
            self.wrappers[module] = inner
        return inner

    def _see_through_fsdp(self) -> None:
        """Note the original shapes of FSDP1's parameters, and put FSDP2's real ones in `slots`."""
        # FSDP1 flattens each parameter, and only its wrapper knows the original shape. Store that
        # shape on the parameter. This does nothing for other kinds of wrapper.
        for wrapper in self.wrappers:
            note_fsdp1_shapes(wrapper)
        # FSDP2 puts temporary, whole parameters in the modules. List the real ones in their place.
        self.gathered = gathered_parameters()
        if self.gathered:
            self.slots = [
                (owner, name, self.gathered.get(param, param)) for owner, name, param in self.slots
            ]

    @property
    def params(self) -> list[nn.Parameter]:
        """Each parameter once."""
        return list({id(param): param for _, _, param in self.slots}.values())

    def has_replaced_parameters(self) -> bool:
        """Whether `slots` is out of date, because a module has replaced or removed a parameter.

        A whole parameter that FSDP2 has put in place of the sharded one counts as a replacement.
        """
        for owner, name, param in self.slots:
            own = owner._parameters
            if name not in own or own[name] is not param:
                return True
        return False

    def parent(self, module: nn.Module) -> nn.Module | None:
        """The parent through which a module was first reached."""
        return None if module is self.root else self.parents[module][0]

    def with_ancestors(self, modules: Iterable[nn.Module]) -> set[nn.Module]:
        """These modules and all their ancestors."""
        found = set(modules)
        pending = list(found)
        while pending:
            for parent in self.parents[pending.pop()]:
                if parent not in found:
                    found.add(parent)
                    pending.append(parent)
        return found

    def with_descendants(self, modules: Iterable[nn.Module]) -> set[nn.Module]:
        """These modules and all their descendants.

        A module with several parents counts as a child of its first parent only. So a dropout layer
        that an encoder shares with a later decoder is a descendant of the encoder alone.
        """
        found = set(modules)
        if not found:
            return found
        for module in self.modules[1:]:  # each comes after its first parent
            if self.parents[module][0] in found:
                found.add(module)
        return found


def statistics_of(module: nn.Module) -> dict[str, Tensor]:
    """The running statistics of BatchNorm, and of the layers that name theirs as it does."""
    buffers = without_none(own_buffers(module))
    return {name: buffer for name, buffer in buffers.items() if name.startswith("running_")}


@extension_point
def ties_pending_from_loader(tree: Tree) -> list[set[Tensor]]:
    """The sets of parameters that a loader will tie once it has built the model.

    A call such as `freeze` treats each set as tied already, so that selecting one parameter selects
    the others too. The integration of transformers implements this for `from_pretrained`.
    """
    return []
