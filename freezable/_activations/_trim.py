"""The public call and its forward hooks."""

from functools import partial

import torch
from torch import nn

from .._errors import FreezableError
from .._hooks._forward import add_hooks
from .._hooks._handle import Handle
from .._model._tree import Tree
from .._modes import known
from .._select import Selection, Selector
from .._state._transaction import on_rollback, transaction
from ._walk import Walk


@transaction
def trim_activations(
    module: nn.Module, *include: Selector, exclude: Selector | None = ()
) -> Handle:
    """Make frozen layers keep only what the gradient of their input needs.

    >>> critic = freezable.freeze(nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.MaxPool2d(2)))
    >>> image = torch.rand(1, 3, 32, 32, requires_grad=True)
    >>> with freezable.trim_activations(critic):
    ...     score = critic(image).sum()  # holds bits and short indices, where torch holds floats
    >>> score.backward()
    >>> image.grad.shape
    torch.Size([1, 3, 32, 32])

    Each forward pass goes by the flags that it finds, so this follows every freeze and block.
    Outputs and gradients are bit-identical. Copies and pickles of the model are not trimmed.

    Args:
        module: Any module.
        include: The submodules to trim, with the functions that they call. With none, all.
        exclude: The submodules to leave as they are.

    Returns:
        A handle. Its `remove()`, or the end of its `with` block, restores the model. Forward
        passes that have already run can still be differentiated.
    """
    tree = Tree(module)
    selection = Selection(tree, include, exclude)
    # What these modules compute counts as the work of the module that calls them.
    unhooked = {part for m in tree.modules if known(type(m)).takes_no_hooks for part in m.modules()}
    selected = {
        part: all(entry in selection for entry in (part, *part.parameters(recurse=False)))
        for part in tree.modules
        if part not in unhooked and type(part).forward is not nn.Module.forward
    }
    if not any(selected.values()):
        raise FreezableError(
            "There is no module to trim. Select modules, not parameters. For a scripted module or "
            "a TransformerEncoderLayer, select the module that calls it, or wrap it in "
            "nn.Sequential."
        )
    # All modules share these hooks, so that like layers can share compiled code.
    walk, handle = Walk(), Handle()
    on_rollback(handle.remove)
    before = {flag: partial(_before, walk, flag) for flag in (False, True)}
    after = partial(_after, walk)
    for part, is_selected in selected.items():
        add_hooks(part, handle, before[is_selected], after)
    return handle


def _before(walk: Walk, selected: bool, module: nn.Module, args: object) -> None:
    if not torch.compiler.is_compiling() and torch.is_grad_enabled():
        walk.enter(module, selected)


def _after(walk: Walk, module: nn.Module, args: object, output: object) -> None:
    if not torch.compiler.is_compiling() and walk.calls:
        walk.leave(module, output)
