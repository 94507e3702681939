"""Zeroing the gradient of frozen entries as soon as it is made, so that clipping misses it."""

from torch import Tensor

from .._internals._autograd import is_alone
from .._internals._distributed import is_sharded
from ._cells import cells_of


def mask_gradient(param: Tensor) -> None:
    cells, grad = cells_of(param), param.grad
    if cells is None or grad is None:
        return
    cells.check_shape(param)
    if grad.is_sparse:
        grad = grad.coalesce()
        mask = cells.frozen.mask(grad.device)
        mask = mask.expand(*grad.shape[: grad.sparse_dim()], *mask.shape[grad.sparse_dim() :])
        grad.values().masked_fill_(mask[tuple(grad.indices())], 0)
        param.grad = grad
        return
    frozen, local = cells.frozen_here(grad)
    frozen.zero(local)


def mask_new_gradient(param: Tensor) -> None:
    """Autograd may have kept as `.grad` a view of a tensor that other nodes have yet to read."""
    grad = param.grad
    if grad is not None and (grad.is_sparse or not (is_sharded(grad) or is_alone(grad))):
        param.grad = grad.clone()
    mask_gradient(param)
