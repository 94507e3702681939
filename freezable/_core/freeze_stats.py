"""`freeze_stats`: keep running statistics still, in modules whose parameters go on training.

To *hold* a module is to keep it in eval mode, whatever `train()` asks for.
"""

from collections.abc import Sequence
from typing import TypeVar

from torch import nn

from .._errors import FreezableError
from .._selectors import Selection, Selector
from .._torch.tree import Tree, statistics_of
from .edit import Edit
from .transaction import LOCK, transaction

M = TypeVar("M", bound=nn.Module)


def freeze_stats(module: M, *include: Selector, exclude: Selector | None = ()) -> M:
    """Hold the selected modules that have running statistics in eval mode, and return the module.

    >>> norm = freezable.freeze_stats(model).train().encoder[1]
    >>> norm.training, norm.weight.requires_grad, model.encoder[2].training
    (False, True, True)

    Those modules stay in eval mode even after `train()`, but their parameters go on training. One
    `unfreeze_stats` or `unfreeze(partial=False)` undoes any number of `freeze_stats` calls. A plain
    `unfreeze()` undoes none.

    Args:
        module: Any module.
        include: Where to look for statistics. With none, everywhere.
        exclude: What to leave alone, even if it is included.
    """
    _set_stats(module, include, exclude, frozen=True)
    return module


def unfreeze_stats(module: M, *include: Selector, exclude: Selector | None = ()) -> M:
    """End `freeze_stats` for the selection, and return the module.

    >>> freezable.unfreeze_stats(freezable.freeze_stats(model)).encoder[1].training
    True

    A module that `freeze` also holds in eval mode stays in eval mode until you unfreeze it.
    """
    _set_stats(module, include, exclude, frozen=False)
    return module


@transaction
def _set_stats(module: nn.Module, include: Sequence[object], exclude: object, frozen: bool) -> None:
    """Freeze or unfreeze the running statistics of the selected modules. Raise if none has any."""
    tree = Tree(module)
    selected = Selection(tree, include, exclude).filter(tree.modules)
    parts = [part for part in selected if statistics_of(part)]
    if not parts:
        raise FreezableError(
            "Nothing in this selection has running statistics. Select BatchNorm modules or "
            "their parents, not parameters. LayerNorm and GroupNorm keep no statistics."
        )
    with LOCK:
        edit = Edit(tree)  # `edit.holds` has each module's reasons to stay in eval mode
        for part in parts:
            edit.holds[part].has_frozen_stats = frozen
        # Switch the modules' modes to match, and tell other features, such as our DDP support.
        edit.update_modes_and_notify()
