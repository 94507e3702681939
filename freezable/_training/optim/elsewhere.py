"""Finding the parameters that an optimizer trains although they are not in its groups.

A schedule has to know that some optimizer will train what it unfreezes. Most optimizers show that
in their groups, but some step from gradient hooks, or step copies of the parameters.
"""

from collections.abc import Mapping

from torch import Tensor, nn
from torch.optim import Optimizer

from ..._torch.hooks import is_ours
from ..._torch.private.autograd import gradient_hooks
from .groups import trained_by


def maybe_trained_outside_groups(
    params: set[nn.Parameter], optimizers: list[Optimizer]
) -> set[Tensor]:
    """The tensors that may be trained although no optimizer has them in its groups.

    `params` are the model's parameters. The result is for tests of membership, since it may also
    have tensors that are not among them. There are two signs of such training:

    - A parameter has a gradient hook, from which it may be stepped during the backward pass. The
      trainer then has no optimizer, or a dummy with none of `params` in its groups.
    - Failing that, an optimizer with none of `params` in its groups has one in an attribute, as it
      does if it steps copies.
    """
    without_model_params = [
        optimizer for optimizer in optimizers if params.isdisjoint(trained_by(optimizer))
    ]
    all_are_ordinary = bool(optimizers) and not without_model_params
    if all_are_ordinary:
        return set()
    hooked: set[Tensor] = {param for param in params if _has_foreign_gradient_hook(param)}
    if hooked:
        return hooked
    return _tensors_in(without_model_params)


def _has_foreign_gradient_hook(param: nn.Parameter) -> bool:
    hooks = gradient_hooks(param) or ()
    return not all(map(is_ours, hooks))


def _tensors_in(optimizers: list[Optimizer]) -> set[Tensor]:
    """Every tensor in the optimizers' attributes, however deep in containers it lies."""
    pending: list[object] = list(optimizers)
    seen: dict[int, object] = {}
    while pending:
        value = pending.pop()
        if id(value) in seen:
            continue
        seen[id(value)] = value
        if isinstance(value, Optimizer):
            pending += vars(value).values()
        elif isinstance(value, Mapping):
            pending += [*value.keys(), *value.values()]
        elif isinstance(value, list | tuple | set):
            pending += value
    return {value for value in seen.values() if isinstance(value, Tensor)}
