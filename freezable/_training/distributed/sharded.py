"""Sharded models: FSDP2 is told of each change, and engines that cannot follow get a warning.

FSDP2 computes with temporary, gathered copies of the sharded parameters, and those have
`requires_grad` *flags* of their own. Other *engines*, such as FSDP1, read the flags only once, when
they wrap the model.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ..._core.listeners import Change, listener
from ..._core.record import record_of
from ..._errors import FreezableError, listing, warn_once, was_warned
from ..._torch.hooks import FSDP2_GRADIENT, add_gradient_hook
from ..._torch.paths import Paths
from ..._torch.private import fsdp
from ..._torch.tensors import partitioned_by, taken_over_by
from ..._torch.tree import Tree

_LATE_CHANGE = "change after wrapping"


def check_whole(module: nn.Module) -> None:
    """Refuse a call that would read or write this rank's shards as if they were the weights."""
    tree = Tree(module)
    pieces = {}
    for param in tree.params:
        engine = partitioned_by(param)
        if engine:
            pieces[param] = engine
    if pieces:
        engine = list(pieces.values())[-1]
        raise FreezableError(
            f"{listing(map(Paths.of_tree(tree).name_of, pieces))} are partitioned over the ranks, "
            "and this call needs whole tensors. Make it before wrapping the model, or gather "
            f"them: with {engine.to_gather}."
        )


@listener
def _warn_of_late_change(change: Change) -> None:
    """Warn, once, if a call has changed flags under an engine that will not read them again."""
    if (
        not change.is_freeze_or_unfreeze
    ):  # only a call such as `freeze` or `unfreeze` records the earlier flags
        return
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return
    late = {}
    for param in change.new_flags():
        engine = taken_over_by(param)  # FSDP1, if it has taken the parameter over
        if engine:
            late[param] = engine
    owners = [owner for owner, param, _ in change.recorded if param in late]
    if not all(was_warned(owner, _LATE_CHANGE) for owner in owners):
        names = [name for name, param in change.tree.root.named_parameters() if param in late]
        engine = list(late.values())[-1]
        warn_once(
            change.tree.modules,
            _LATE_CHANGE,
            f"{listing(names)} were frozen or unfrozen after {engine.name} wrapped "
            "the model, and it goes by what was trainable then. Make the change on a new model, "
            "with these weights, and wrap that. DistributedDataParallel and fully_shard follow "
            "such changes.",
        )


@listener
def _update_groups(change: Change) -> None:
    """Bring FSDP2's gathered parameters and its parameter groups into line with the flags."""
    groups = fsdp.fsdp_groups()
    if not groups:
        return
    for temporary, sharded in fsdp.gathered_parameters().items():
        temporary.requires_grad = sharded.requires_grad
    modules = set(change.tree.modules)
    for group in groups:
        if not modules.isdisjoint(fsdp.owners(group)):
            fsdp.update_gradient_dtype(group)
            # While gradient sync is off, FSDP2 keeps gradients aside. Drop those of what is now
            # frozen, and convert those of what has just begun to train.
            fsdp.drop_waiting_gradients(group, _is_frozen)
            for i, temporary in fsdp.late_parameters(group).items():
                convert = functools.partial(_convert_gradient, weakref.ref(group), i)
                add_gradient_hook(temporary, FSDP2_GRADIENT, convert)


def _convert_gradient(group: Callable[[], Any], i: int, _: object) -> None:
    """The gradient hook of a parameter that was unfrozen in the middle of an accumulation.

    It gives the gradient the dtype of those accumulated so far. `group` is a weak reference to an
    FSDP2 group, and `i` is the parameter's position in it.
    """
    fsdp.convert_late_gradient(group(), i)


def _is_frozen(param: nn.Parameter) -> bool:
    """Whether `freeze` or `train_only` has switched it off, so that its gradient is to be dropped.

    One that is off only under `as_frozen`, or was switched off by hand, keeps its gradient.
    """
    record = record_of(param)
    return record is not None and bool(record.freezes) and not record.trains_outside_blocks(param)
