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

_OFFLOADER = Engine(
    "CPUOffloadOptimizer",
    to_gather="",  # it partitions nothing
    to_keep_float32="Or call upcast_trainable() before you build that optimizer.",
)

# Its optimizers leave a parameter with no gradient alone, so we need not watch their steps. They
# compile those steps, and would compile them once more if we did.
PACKAGES_KNOWN_TO_SKIP_FROZEN.add("torchao")


@engine_that_took_over.register
def _offloader_if_partly_frozen(param: Tensor) -> Engine | None:
    """The offloading optimizer, if it steps a copy of this parameter and only a part is frozen.

    Only then does that optimizer count as having taken the parameter over, since a whole parameter
    can be frozen and unfrozen as usual under it.
    """
    hooks = gradient_hooks(param)
    if not hooks:
        return None
    has_frozen_entries = bool(
        frozen_cells_of(param)
    )  # as when only some rows of an embedding are frozen
    if not has_frozen_entries:
        return None
    # The hook that sends its gradient to the host is the only trace that it leaves on a parameter.
    for hook in hooks.values():
        if getattr(hook, "__qualname__", "").startswith("CPUOffloadOptimizer."):
            return _OFFLOADER
    return None


@originals_of_copies_in.register
def _parameters_on_device(optimizer: Optimizer) -> Mapping[Tensor, Tensor] | None:
    """For each copy on the host that the optimizer steps, the model's parameter."""
    if not is_a(optimizer, "CPUOffloadOptimizer"):
        return None
    return {copy: param for param, copy in vars(optimizer)["param_d2h_map"].items()}


@why_state_cannot_be_freed.register
def _why_host_copies_stay(optimizer: Optimizer) -> str | None:
    """Why a `Rotation`, which trains layers in turns, cannot free this optimizer's state."""
    if not is_a(optimizer, "CPUOffloadOptimizer"):
        return None
    return "keeps every layer on the host too. Use an ordinary optimizer, or a FreezeSchedule."
