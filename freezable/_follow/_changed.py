"""The one call by which the core says that flags have changed."""

from torch import nn

from .._internals import _distributed as fsdp
from .._internals._compiler import MISSES_FLAGS, touch_parameters
from .._record import record_of
from .._tree import Tree
from ._ddp import watch_wrappers


def flags_changed(tree: Tree) -> None:
    watch_wrappers()  # DDP compares the flags itself, at each pass
    if MISSES_FLAGS:
        touch_parameters(tree.modules)
    if groups := fsdp.fsdp_groups():
        for temporary, sharded in fsdp.gathered_parameters().items():
            temporary.requires_grad = sharded.requires_grad
        modules = set(tree.modules)
        for group in groups:
            if not modules.isdisjoint(fsdp.owners(group)):
                fsdp.update_gradient_dtype(group)
                fsdp.drop_waiting_gradients(group, _is_frozen)
                fsdp.admit_late_gradients(group)


def _is_frozen(param: nn.Parameter) -> bool:
    """Whether a lasting freeze has it off. A block, or a flag set by hand, keeps its gradient."""
    record = record_of(param)
    return record is not None and bool(record.freezes) and not record.lasting_flag(param)
