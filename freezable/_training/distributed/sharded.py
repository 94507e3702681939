"""Sharded models: FSDP2 is told of each change, and engines that cannot follow get a warning.

FSDP2 computes with temporary, gathered copies of the sharded parameters, and those have
`requires_grad` *flags* of their own. Other *engines*, such as FSDP1, read the flags only once, when
they wrap the model.

A *block* is the temporary freeze of a `with as_frozen()` statement.
"""

import functools
import weakref
from collections.abc import Callable, Container, Iterable
from typing import Any

import torch
from torch import nn

from ..._core.listeners import Change, listener
from ..._core.record import record_of
from ..._errors import FreezableError, listing, warn_once, was_warned
from ..._torch.hooks import FSDP2_GRADIENT, add_gradient_hook
from ..._torch.paths import Paths
from ..._torch.private import fsdp
from ..._torch.tensors import Engine, engine_that_took_over, partitioned_by
from ..._torch.tree import Tree

_CHANGE_AFTER_WRAPPING = "change after wrapping"


def refuse_partitioned_params(module: nn.Module) -> None:
    """Refuse a call that would read or write this rank's shards as if they were the weights."""
    tree = Tree(module)
    engines = _engines_of(tree.params, partitioned_by)
    if engines:
        engine = _engine_to_name_in_message(engines)
        raise FreezableError(
            f"{listing(map(Paths.of_tree(tree).name_of, engines))} are partitioned over the ranks, "
            "and this call needs whole tensors. Make it before wrapping the model, or gather "
            f"them: with {engine.to_gather}."
        )


def _engines_of(
    params: Iterable[nn.Parameter], find_engine: Callable[[nn.Parameter], Engine | None]
) -> dict[nn.Parameter, Engine]:
    """The parameters for which `find_engine` finds an engine, each with that engine."""
    engines = {}
    for param in params:
        engine = find_engine(param)
        if engine:
            engines[param] = engine
    return engines


def _engine_to_name_in_message(engines: dict[nn.Parameter, Engine]) -> Engine:
    """One of these engines. A model rarely has several, and then any of them will do."""
    return list(engines.values())[-1]


@listener
def _warn_of_change_after_wrapping(change: Change) -> None:
    """Warn, once, if a call has changed flags under an engine that will not read them again."""
    if not change.is_freeze_or_unfreeze:  # a block or a rollback, which leaves no lasting change
        return
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return
    engine_by_param = _engines_of(change.switched_params(), engine_that_took_over)
    if not engine_by_param or _has_warned_of_all(engine_by_param, change):
        return
    named_params = change.tree.root.named_parameters()
    names = [name for name, param in named_params if param in engine_by_param]
    engine = _engine_to_name_in_message(engine_by_param)
    warn_once(
        change.tree.modules,
        _CHANGE_AFTER_WRAPPING,
        f"{listing(names)} were frozen or unfrozen after {engine.name} wrapped "
        "the model, and it goes by what was trainable then. Make the change on a new model, "
        "with these weights, and wrap that. DistributedDataParallel and fully_shard follow "
        "such changes.",
    )


def _has_warned_of_all(params: Container[nn.Parameter], change: Change) -> bool:
    """Whether earlier warnings have covered every module that owns one of these parameters.

    A warning covers all modules under the one that the call was made on. Say `freeze(model.head)`
    has warned, and `unfreeze(model, "head")` follows. `warn_once` alone would warn of the head
    again, since the rest of the model is not covered yet.
    """
    owners = [owner for owner, param, _record in change.recorded if param in params]
    return all(was_warned(owner, _CHANGE_AFTER_WRAPPING) for owner in owners)


@listener
def _update_fsdp2(change: Change) -> None:
    """Copy the flags to FSDP2's gathered parameters, and update the groups that the call affects.

    A *group* is a set of parameters that FSDP2 gathers together.
    """
    groups = fsdp.fsdp_groups()
    if not groups:
        return
    for temporary, sharded in fsdp.gathered_parameters().items():
        temporary.requires_grad = sharded.requires_grad
    changed_modules = set(change.tree.modules)
    for group in groups:
        if not changed_modules.isdisjoint(fsdp.owners(group)):
            # FSDP2 took the gradients' dtype from what was trainable in the first forward pass.
            fsdp.update_gradient_dtype(group)
            _update_accumulated_gradients(group)


def _update_accumulated_gradients(group: Any) -> None:
    """Adjust the gradients that an FSDP2 group keeps aside while its gradient sync is off.

    The gradients of frozen parameters are dropped. A parameter that was unfrozen in the middle of
    the accumulation gets a hook, which gives its first gradient the dtype of the accumulated ones.
    """
    fsdp.drop_waiting_gradients(group, _is_frozen_by_lasting_call)
    for position, temporary in fsdp.unfrozen_during_accumulation(group).items():
        convert = functools.partial(_convert_gradient, weakref.ref(group), position)
        add_gradient_hook(temporary, key=FSDP2_GRADIENT, hook=convert)


def _convert_gradient(group_ref: Callable[[], Any], position: int, _param: object) -> None:
    """Give the gradient at this position in an FSDP2 group the dtype of the accumulated ones."""
    fsdp.convert_late_gradient(group_ref(), position)


def _is_frozen_by_lasting_call(param: nn.Parameter) -> bool:
    """Whether `freeze` or `train_only` keeps the parameter off, so that its gradient is dropped.

    A parameter that is off only in a block, or was switched off by hand, keeps its gradient.
    """
    record = record_of(param)
    if record is None or not record.freezes:
        return False
    # The user may have set `requires_grad = True` by hand after the freeze.
    trains_despite_freeze = record.trains_outside_as_frozen(param)
    return not trains_despite_freeze
