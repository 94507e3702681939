"""The training branch of a frozen part whose class has no row in the table.

Losses, straight-through gradients and checkpointing are often written under `if self.training`.
So a part that was frozen from a module which trains is in training mode for each call through which
a gradient passes. What lies inside it stays held, and its tensors are as before when the call ends.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from .._errors import silence, warn_once, was_warned
from .._model._tree import own_buffers, own_parameters, statistics_of
from .._overrides import set_override, stack_of
from .._state._grad_map import mapped_record
from .._state._hold import HOLD, Hold
from .._torch._fsdp import is_sharded
from .._torch._modules import REPLICATE
from ._for_call import TensorName, gradients_pass, is_in_call, put_back, replace_for_call
from ._source import names_in_reach

#: The cause of the warning that a module predicts, although it may be a part of one that trains.
OWN_CALL = "frozen by its own call"
_KEY = "branch"


def fit_branch(module: nn.Module, hold: Hold) -> None:
    """Override the methods that read `training`, while a freeze keeps them from training mode."""
    if hold.lasting and hold.mode is False:
        silence([module], OWN_CALL)  # `eval()` came before the freeze
    is_on = hold.lasting and bool(hold.mode) and not statistics_of(module)
    _set_overrides(module, hold.known.mode_readers, is_on)


def _set_overrides(module: nn.Module, names: tuple[str, ...], on: bool) -> None:
    for name in names:
        set_override(module, name, in_training_branch, on)
    set_override(module, REPLICATE, replicate, on)
    set_override(module, "__prepare_scriptable__", without_branch, on)


def in_training_branch(
    module: nn.Module, method: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    if is_in_call(module, _KEY) or not gradients_pass(args, kwargs) or not _takes_branch(module):
        return method(*args, **kwargs)
    try:
        replace_for_call(module, {"training": True}, _tensors_in_reach(module), _KEY)
        return method(*args, **kwargs)
    finally:
        put_back(module, key=_KEY)


def replicate(module: nn.Module, original: Callable[[], nn.Module]) -> nn.Module:
    """The overrides that `DataParallel` has copied to a replica would act on the original."""
    replica, names = original(), getattr(module, HOLD).known.mode_readers
    for name in (*names, REPLICATE, "__prepare_scriptable__"):
        vars(replica).pop(name, None)
    _set_overrides(replica, names, True)
    return replica


def without_branch(module: nn.Module, original: Callable[[], Any] | None) -> Any:
    """TorchScript cannot compile an override. The next `train()` restores them."""
    _set_overrides(module, getattr(module, HOLD).known.mode_readers, False)
    return original() if original else module


def has_branch(module: nn.Module) -> bool:
    """Whether this is a part that takes its training branch while its model trains."""
    is_fitted = any(o.function is replicate for o in stack_of(vars(module).get(REPLICATE)))
    return is_fitted and bool(callers := frozen_from(module)) and None not in callers


def frozen_from(module: nn.Module) -> list[nn.Module | None]:
    """The modules on which the calls were made that hold this one for good.

    None stands for one that is gone or is held itself, so that the whole of it was frozen.
    """
    hold: Any = getattr(module, HOLD, None)
    if not getattr(hold, "lasting", False):
        return []
    tokens = [claim.by for claim in hold.claims if claim.eval]
    for name in [] if tokens else own_parameters(module):  # a selector may name just those
        record = mapped_record(module, name)
        tokens += [freeze.by for freeze in record.freezes if freeze.eval] if record else []
    callers = [token.module() if hasattr(token, "module") else None for token in tokens]
    return [None if _is_held_for_good(caller) else caller for caller in callers]


def _is_held_for_good(module: nn.Module | None) -> bool:
    return getattr(getattr(module, HOLD, None), "lasting", False)


def _takes_branch(module: nn.Module) -> bool:
    callers = frozen_from(module)
    if not callers or getattr(module, HOLD).block_claims:
        return False
    if all(caller is not None for caller in callers):
        return all(caller is not None and caller.training for caller in callers)
    if not torch.compiler.is_compiling() and not was_warned(module, OWN_CALL):
        _warn_of_own_call(module)
    return False


def _warn_of_own_call(module: nn.Module) -> None:
    claims = getattr(module, HOLD).claims
    # A critic may have many such layers, and one warning for the call that froze them is enough.
    calls = [claim.by for claim in claims if hasattr(claim.by, "module")]
    warn_once(
        calls or [module],
        OWN_CALL,
        f"A gradient passes through a frozen {type(module).__name__}, whose code reads `training`. "
        "It was frozen by a call on itself, or on a module that is frozen whole, so it predicts, "
        "without any loss or gradient that only training mode has. If it is a part of a model "
        "that trains, freeze it from there, as in freeze(model, 'part'). If it is meant to "
        "predict, call eval() on it before freeze().",
    )
    silence([module], OWN_CALL)


def _tensors_in_reach(module: nn.Module) -> list[TensorName]:
    """Its own buffers, and the other tensors under it that its training branch may write to."""
    parts = list(module.modules())
    names, writes_parameters = names_in_reach(*dict.fromkeys([type(part) for part in parts]))
    found: list[TensorName] = []
    for part in parts:
        tensors = {}
        for name, buffer in own_buffers(part).items():
            if part is module or name in names or "buffers" in names:
                tensors[name] = buffer
        for name, param in own_parameters(part).items() if writes_parameters else ():
            if name in names or "parameters" in names:
                tensors[name] = param
        found += [(part, name) for name, tensor in tensors.items() if _can_copy(tensor)]
    return found


def _can_copy(tensor: torch.Tensor | None) -> bool:
    """FSDP2 puts other tensors in the place of sharded ones, when their owner is called."""
    if tensor is None or torch.compiler.is_compiling():
        return tensor is not None
    return not (is_sharded(tensor) or nn.parameter.is_lazy(tensor))
