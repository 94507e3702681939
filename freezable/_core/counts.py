"""Reading off what is frozen: `num_trainable`, `num_frozen` and `grad_map`."""

from torch import nn

from .._errors import listing, warn
from .._selectors import Selection, Selector
from .._torch.extension_points import extension_point
from .._torch.paths import Paths
from .._torch.tensors import size
from .._torch.tree import Tree
from .grad_map import ensure_records
from .transaction import LOCK


def num_trainable(module: nn.Module, *include: Selector, exclude: Selector | None = ()) -> int:
    """Count the selected scalars that train right now.

    >>> freezable.num_trainable(freezable.freeze(model, "encoder"))
    18
    >>> freezable.num_trainable(model, "*.bias")
    2

    A tied parameter counts once, and a sharded one in full. Frozen entries are left out.
    """
    tree = Tree(module)
    selected = Selection(tree, include, exclude).filter(tree.params)
    # A parameter that is frozen only in some entries, such as rows, still has `requires_grad` on.
    frozen_entries = count_frozen_entries(selected)
    requiring_grad = [param for param in selected if param.requires_grad]
    return _total_size(tree, requiring_grad) - frozen_entries


def num_frozen(module: nn.Module, *include: Selector, exclude: Selector | None = ()) -> int:
    """Count the selected scalars that are frozen right now, for whatever reason.

    >>> freezable.num_frozen(freezable.freeze(model, "encoder"))
    56
    """
    tree = Tree(module)
    selected = Selection(tree, include, exclude).filter(tree.params)
    # A parameter that is frozen only in some entries, such as rows, still has `requires_grad` on.
    frozen_entries = count_frozen_entries(selected)
    wholly_frozen = [param for param in selected if not param.requires_grad]
    return _total_size(tree, wholly_frozen) + frozen_entries


def grad_map(module: nn.Module) -> dict[str, dict[str, bool]]:
    """Show the `requires_grad` that each parameter returns to once all its freezes are undone.

    >>> _ = model.head.bias.requires_grad_(False)
    >>> freezable.grad_map(freezable.freeze(model))["head"]
    {'weight': True, 'bias': False}

    There is an entry for each submodule that owns parameters, and `""` is the root.
    """
    with LOCK:
        tree = Tree(module)
        flags_by_owner: dict[nn.Module, dict[str, bool]] = {}
        # A parameter's record lists its freezes, and whether it trained before each of them.
        records = {param: record for _, param, record in ensure_records(tree)}
        for owner, name, param in tree.slots:
            flag = records[param].trains_once_unfrozen(param)
            flags_by_owner.setdefault(owner, {})[name] = flag
    paths = Paths.of_tree(tree)
    return {
        path: dict(flags_by_owner[part])
        for path, part in zip(paths.names, paths.objects)
        if isinstance(part, nn.Module) and part in flags_by_owner
    }


def _total_size(tree: Tree, params: list[nn.Parameter]) -> int:
    """How many scalars these parameters have. Warns of any lazy parameter, which counts as 0."""
    sizes = list(map(size, params))
    if 0 in sizes:
        _warn_of_lazy(tree, params)
    return sum(sizes)


@extension_point
def count_frozen_entries(params: list[nn.Parameter]) -> int:
    """How many scalars are frozen in the partly frozen `params`, such as one with frozen rows.

    This default runs until the process first freezes a part of a parameter. `_training.entries`
    then registers a function that really counts, and which runs instead.
    """
    return 0


def _warn_of_lazy(tree: Tree, params: list[nn.Parameter]) -> None:
    lazy = [param for param in params if nn.parameter.is_lazy(param)]
    if lazy:
        warn(
            f"{listing(map(Paths.of_tree(tree).name_of, lazy))} are lazy and not initialised, so "
            "they count as 0. Run one forward pass before counting."
        )
