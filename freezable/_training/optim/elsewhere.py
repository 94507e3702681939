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


def stepped_elsewhere(params: set[nn.Parameter], optimizers: list[Optimizer]) -> set[Tensor]:
    """What is trained by optimizers whose groups have none of `params`, the model's parameters.

    Such an optimizer either stands in for others that step during the backward pass, from a hook
    on each parameter, or it steps copies and keeps the model's parameters in an attribute.
    With no optimizers at all, only such hooks are looked for.
    """
    stand_ins = [optimizer for optimizer in optimizers if params.isdisjoint(trained_by(optimizer))]
    if optimizers and not stand_ins:
        return set()
    hooked: set[Tensor] = {param for param in params if _has_foreign_gradient_hook(param)}
    return hooked or _tensors_in(stand_ins)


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
