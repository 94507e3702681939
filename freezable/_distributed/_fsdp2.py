"""Telling FSDP2's groups of parameters that flags have changed."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

from torch import nn

from .._hooks._gradients import FSDP2_GRADIENT, add_gradient_hook
from .._state._listeners import Change, listener
from .._state._record import record_of
from .._torch import _fsdp2 as fsdp


@listener
def _update_groups(change: Change) -> None:
    if not (groups := fsdp.fsdp_groups()):
        return
    for temporary, sharded in fsdp.gathered_parameters().items():
        temporary.requires_grad = sharded.requires_grad
    modules = set(change.tree.modules)
    for group in groups:
        if not modules.isdisjoint(fsdp.owners(group)):
            fsdp.update_gradient_dtype(group)
            fsdp.drop_waiting_gradients(group, _is_frozen)
            for i, temporary in fsdp.late_parameters(group).items():
                convert = functools.partial(_convert_gradient, weakref.ref(group), i)
                add_gradient_hook(temporary, FSDP2_GRADIENT, convert)


def _convert_gradient(group: Callable[[], Any], i: int, _: object) -> None:
    fsdp.convert_late_gradient(group(), i)


def _is_frozen(param: nn.Parameter) -> bool:
    """Whether a lasting freeze has it off. A block, or a flag set by hand, keeps its gradient."""
    record = record_of(param)
    return record is not None and bool(record.freezes) and not record.lasting_flag(param)
