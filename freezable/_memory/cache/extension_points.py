"""What other libraries and features tell the cache. They can do so without importing the rest."""

from typing import Any

from torch import Tensor, nn

from ..._torch.extension_points import extension_point
from ..._torch.private.modules import BOOKKEEPING

#: Keyword arguments that a trainer passes to every part of a model, but that only the loss needs.
#: The integration of transformers adds `num_items_in_batch`. They are not hashed with the other
#: arguments. If a cached module does compute with one, the trace of its operations puts the value
#: into the keys.
LOSS_ONLY_KEYWORDS: set[str] = set()
#: The attributes that say nothing about what a module computes.
IGNORED_ATTRIBUTES = {*BOOKKEEPING, "_buffers"}


@extension_point
def is_skippable_hook(hook: Any) -> bool:
    """Whether a forward hook or pre-hook has no side effect that a cache hit would miss.

    A hit skips the module's hooks along with the module. By default, only our own hooks and those
    of `torch.nn.utils`, such as pruning's, may be skipped. The integration of transformers adds the
    hooks that collect hidden states or make an output require a gradient.
    """
    function = getattr(hook, "func", hook)  # it may be a `partial`
    defined_in = getattr(function, "__module__", None) or ""
    return defined_in.startswith(("freezable.", "torch.nn.utils."))


@extension_point
def lossy_copy_name(tensor: Tensor) -> str | None:
    """The name of a lossy copy that a forward pass reads in place of this tensor, if there is one.

    `_memory.storage.keeper` implements this, and returns "int8" for a weight that `compress_frozen`
    keeps in int8. The name goes into the cache's keys, so that an output of the int8 copy is never
    taken for an output of the exact weight.
    """
    return None


@extension_point
def scratch_tensors_of(module: nn.Module) -> list[Tensor]:
    """The tensors from its last call that a module still holds, but that nothing reads again.

    The cache bypasses a module that keeps a tensor computed from its inputs, since a hit would not
    update that tensor. The tensors listed here are exempt from that rule. The integration of
    bitsandbytes lists the outlier columns that an 8-bit layer keeps.
    """
    return []
