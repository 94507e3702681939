"""The one call by which the core says that flags have changed."""

from .._internals._distributed import gathered_parameters
from .._tree import Tree
from ._ddp import watch_wrappers


def flags_changed(tree: Tree) -> None:
    watch_wrappers()
    for temporary, sharded in gathered_parameters().items():  # FSDP2 computes with the first
        temporary.requires_grad = sharded.requires_grad
