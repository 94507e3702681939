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

    Their parameters go on training. It does not stack, and only `unfreeze_stats` and
    `unfreeze(partial=False)` end it.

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

    A module whose parameters are frozen stays held for that reason.
    """
    _set_stats(module, include, exclude, frozen=False)
    return module


@transaction
def _set_stats(module: nn.Module, include: Sequence[object], exclude: object, frozen: bool) -> None:
    """Say for each selected module with running statistics whether those are kept still."""
    tree = Tree(module)
    selected = Selection(tree, include, exclude).filter(tree.modules)
    parts = [part for part in selected if statistics_of(part)]
    if not parts:
        raise FreezableError(
            "Nothing in this selection has running statistics. Select BatchNorm modules or "
            "their parents, not parameters. LayerNorm and GroupNorm keep no statistics."
        )
    with LOCK:
        edit = Edit(tree)
        for part in parts:
            edit.holds[part].has_frozen_stats = frozen
        edit.update_modes_and_notify()
