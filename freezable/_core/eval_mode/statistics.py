"""A held BatchNorm under `swa_utils.update_bn`, which would leave it at a mean of 0 for good.

That function resets the statistics, calls `train()`, sets `momentum` to None, and runs the model.
The held statistics are gone by the time that we hear of it, so the module gathers new ones, as it
would under a freeze by hand. The function's last `train()` holds it again.

*Held* means kept in eval mode by a freeze, whatever `train()` asks for.
"""

from collections.abc import Callable
from typing import Any

from torch import nn

from ..._torch.overrides import Override, overrides_of
from ..._torch.private.autograd import version
from ..._torch.private.stack import running_frame
from ..._torch.tree import own_buffers
from .hold import Hold

_COUNT = "num_batches_tracked"


def statistics_version(module: nn.Module) -> int | None:
    """A number that changes when a BatchNorm's statistics are written to. Reading it is free."""
    buffers = own_buffers(module)
    if _COUNT not in buffers or buffers[_COUNT] is None:  # a scripted module's dict has no `get`
        return None
    return version(buffers[_COUNT])


def notice_reset(module: nn.Module, hold: Hold) -> None:
    """Runs in `train()`. If the statistics have just been reset, watch the next forward pass."""
    before = hold.statistics_version
    hold.statistics_version = statistics_version(module)
    was_written = hold.statistics_version not in (before, None)
    if not (hold.is_lasting and was_written and _is_reset(module)):
        return
    # Programs copy `update_bn` to pass it other inputs, so we know it by its change of `momentum`.
    # Where that is None already, a fresh `state_dict` that was just loaded looks the same.
    has_momentum = getattr(module, "momentum", None) is not None
    if has_momentum or running_frame("torch.optim.swa_utils", "update_bn"):
        Override(module, "forward", _gather_if_asked).install(module)


def _is_reset(module: Any) -> bool:
    """Whether the batch count and the running mean are all zero. Meta tensors have no values."""
    count = own_buffers(module)[_COUNT]
    if count.is_meta:
        return False
    return not count and not module.running_mean.any()


def _gather_if_asked(module: Any, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Override `forward` for one pass, and switch to training mode if `update_bn` is calling."""
    for override in overrides_of(module, "forward"):
        if override.function is _gather_if_asked:
            override.remove(module)
    if module.momentum is None and _is_reset(module):
        module.training = True
    return forward(*args, **kwargs)
