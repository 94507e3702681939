"""The public call, its forward hooks and its handle."""

from functools import partial

import torch
from torch import nn
from typing_extensions import Self

from .._errors import FreezableError
from .._internals._saved import Uncopied, hook_dicts, new_hook_key
from .._select import Selection, Selector
from .._tree import Tree
from ._walk import Walk

#: These can take no hook, or would lose a fast path to one and give other outputs. What they and
#: their parts compute counts as the work of the module that calls them.
_NO_HOOKS = (torch.jit.ScriptModule, nn.TransformerEncoderLayer)


def trim_activations(
    module: nn.Module, *include: Selector, exclude: Selector | None = ()
) -> "Trimming":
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
        A handle. Its `remove()`, or the end of its `with` block, restores the model.
    """
    tree = Tree(module)
    selection = Selection(tree, include, exclude)
    unhooked = {part for m in tree.modules if isinstance(m, _NO_HOOKS) for part in m.modules()}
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
    return Trimming(selected)


class Trimming:
    """The hooks of one `trim_activations` call."""

    def __init__(self, selected: dict[nn.Module, bool]) -> None:
        # All modules share a key and the hooks, so that like blocks can share compiled code.
        walk, self._key = Walk(), new_hook_key()
        before = {flag: partial(_before, walk, flag) for flag in (False, True)}
        after = partial(_after, walk)
        self._entries = [
            Uncopied.add(hooks, self._key, entry)
            for module, flag in selected.items()
            for hooks, entry in zip(hook_dicts(module), (before[flag], after, True))
        ]

    def remove(self) -> None:
        """Stop trimming. Forward passes that have already run can still be differentiated."""
        while self._entries:
            self._entries.pop().remove(self._key)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()


def _before(walk: Walk, selected: bool, module: nn.Module, args: object) -> None:
    if not torch.compiler.is_compiling() and torch.is_grad_enabled():
        walk.enter(module, selected)


def _after(walk: Walk, module: nn.Module, args: object, output: object) -> None:
    if not torch.compiler.is_compiling() and walk.calls:
        walk.leave(module, output)
