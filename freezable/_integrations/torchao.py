"""torchao: its `CPUOffloadOptimizer` steps copies of the larger parameters, on the host."""

from collections.abc import Mapping

from torch import Tensor
from torch.optim import Optimizer

from .._schedules.rotation import why_state_cannot_be_freed
from .._torch.extension_points import is_a
from .._torch.private.autograd import gradient_hooks
from .._torch.tensors import Engine, engine_that_took_over
from .._training.entries.cells import frozen_cells_of
from .._training.optim.groups import originals_of_copies_in
from .._training.optim.step import PACKAGES_KNOWN_TO_SKIP_FROZEN

#: The name and the advice that our error messages give for this optimizer.
_OFFLOADER = Engine(
    "CPUOffloadOptimizer",
    to_gather="",  # it partitions nothing
    to_keep_float32="Or call upcast_trainable() before you build that optimizer.",
)

# torchao's optimizers leave a parameter with no gradient alone, so we need not watch their steps.
# They compile their steps, and watching would make them compile each step once more.
PACKAGES_KNOWN_TO_SKIP_FROZEN.add("torchao")


@engine_that_took_over.register
def _offloader_if_partly_frozen(param: Tensor) -> Engine | None:
    """Return `_OFFLOADER` if `param` is partly frozen and `CPUOffloadOptimizer` steps a copy of it.

    Suppose that only some rows of an embedding are frozen. Those rows would move in the optimizer's
    copy. So the code that freezes rows asks `engine_that_took_over`, and raises an error if it gets
    an engine. Freezing a whole parameter works under this optimizer, so it needs no such error.
    """
    hooks = gradient_hooks(param)
    if not hooks or not _has_frozen_entries(param):
        return None
    return _OFFLOADER if any(map(_is_offloader_hook, hooks.values())) else None


def _is_offloader_hook(hook: object) -> bool:
    """Whether this is the hook with which `CPUOffloadOptimizer` sends a gradient to the host.

    That hook is the only trace that the optimizer leaves on a parameter.
    """
    return getattr(hook, "__qualname__", "").startswith("CPUOffloadOptimizer.")


def _has_frozen_entries(param: Tensor) -> bool:
    """Whether a freeze such as `freeze(model, "weight[:2]")` covers entries of this parameter."""
    return bool(frozen_cells_of(param))


@originals_of_copies_in.register
def _parameters_on_device(optimizer: Optimizer) -> Mapping[Tensor, Tensor] | None:
    """Map each copy on the host to the model's parameter, or return None for another optimizer.

    `CPUOffloadOptimizer` has the copies in its groups. We need this map to tell which of the
    model's parameters it trains.
    """
    if not is_a(optimizer, "CPUOffloadOptimizer"):
        return None
    return {copy: param for param, copy in vars(optimizer)["param_d2h_map"].items()}


@why_state_cannot_be_freed.register
def _why_host_copies_stay(optimizer: Optimizer) -> str | None:
    """Why a `Rotation`, which trains layers in turns, cannot free this optimizer's state."""
    if not is_a(optimizer, "CPUOffloadOptimizer"):
        return None
    return "keeps every layer on the host too. Use an ordinary optimizer, or a FreezeSchedule."
