"""A held BatchNorm under `swa_utils.update_bn`, which would leave it at a mean of 0 for good.

That function resets the statistics, calls `train()`, sets `momentum` to None, and runs the model.
The held statistics are gone by the time that we hear of it, so the module gathers new ones, as it
would under a freeze by hand. The function's last `train()` holds it again.

*Held* means kept in eval mode by a freeze, whatever `train()` asks for.
"""

from collections.abc import Callable
from typing import Any

from torch import nn

from ..._torch.overrides import ensure_override, remove_override
from ..._torch.private.autograd import version
from ..._torch.private.stack import running_frame
from ..._torch.tree import own_buffers
from .hold import Hold

_COUNT = "num_batches_tracked"
#: No tensor has this version, so the next `train()` checks whether the statistics were reset.
UNKNOWN_VERSION = -1


def statistics_version(module: nn.Module) -> int | None:
    """A number that changes when a BatchNorm is reset, or None if the module has no batch count.

    torch counts the in-place writes to each tensor, and this is that number for the batch count.
    Other writes, such as a load, change it too. Reading it does not wait for the GPU.
    """
    buffers = own_buffers(module)
    if _COUNT not in buffers or buffers[_COUNT] is None:  # a scripted module's dict has no `get`
        return None
    return version(buffers[_COUNT])


def watch_for_update_bn(module: nn.Module, hold: Hold) -> None:
    """If `update_bn` may just have reset this held BatchNorm, arrange for it to gather statistics.

    This runs in each `train()` of the module. `hold` is our record of the held module, and has the
    version of the statistics from the previous `train()`, or from the freeze.
    """
    version_before = hold.statistics_version
    version_now = statistics_version(module)
    hold.statistics_version = version_now
    was_written = version_now is not None and version_now != version_before
    if was_written and _is_reset(module) and _may_be_update_bn(module):
        ensure_override(module, "forward", _gather_if_asked)


def watch_for_update_bn_in_block(module: nn.Module) -> None:
    """If `update_bn` has just reset this held module, arrange for it to gather statistics.

    This runs in `train()` if the module is held only by an `as_frozen()` block. To stay quick, a
    block records no version of the statistics, so we look for `update_bn` on the call stack.
    """
    is_batch_norm = statistics_version(module) is not None
    if is_batch_norm and _is_inside_update_bn() and _is_reset(module):
        ensure_override(module, "forward", _gather_if_asked)


def _may_be_update_bn(module: nn.Module) -> bool:
    """Whether the reset may be that of `update_bn`, and not the loading of a fresh `state_dict`.

    `update_bn` sets the momentum to None after its `train()`, as does a user's own version of it.
    So if the module has a momentum, say yes, and let `_gather_if_asked` look for that change in the
    next forward pass. A momentum that is None already will show no change, so in that case look for
    `update_bn` on the call stack.
    """
    forward_pass_can_tell = getattr(module, "momentum", None) is not None
    if forward_pass_can_tell:
        return True
    return _is_inside_update_bn()


def _is_inside_update_bn() -> bool:
    return running_frame("torch.optim.swa_utils", "update_bn") is not None


def _is_reset(module: Any) -> bool:
    """Whether the batch count and the running mean are all zero. Meta tensors have no values."""
    count = own_buffers(module)[_COUNT]
    if count.is_meta:
        return False
    return not count and not module.running_mean.any()


def _gather_if_asked(module: Any, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """An override of `forward` that runs once, and enters training mode if `update_bn` is running.

    The signs of `update_bn` are a momentum of None and statistics that are still reset. The module
    then gathers statistics until `update_bn` ends with a call of `train`, which holds it again.
    """
    remove_override(module, "forward", _gather_if_asked)
    if module.momentum is None and _is_reset(module):
        module.training = True
    return forward(*args, **kwargs)
