"""Finding the parameters that an optimizer trains although they are not in its groups.

A schedule has to know that some optimizer will train what it unfreezes. Most optimizers show that
in their groups, but some step from gradient hooks, or step copies of the parameters.
"""

from collections.abc import Mapping

from torch import Tensor, nn
from torch.optim import Optimizer

from ..._torch.hooks import is_ours
from ..._torch.private.autograd import gradient_hooks
from .groups import model_params_in_groups_of


def maybe_trained_outside_groups(
    params: set[nn.Parameter], optimizers: list[Optimizer]
) -> set[Tensor]:
    """The tensors that may be trained although no optimizer has them in its groups.

    `params` are the model's parameters. An optimizer with any of them in its groups is assumed to
    be an ordinary one, which trains only its groups. If all optimizers are ordinary, the result is
    empty. If one is not, or if there is no optimizer at all, there are two explanations:

    - A gradient hook steps its parameter during the backward pass. So if any of `params` have
      gradient hooks that are not ours, the result is those parameters.
    - An optimizer steps copies, and keeps the originals in its attributes. So if there is no such
      hook, the result is every tensor in the attributes of the optimizers that have none of
      `params` in their groups. That may include tensors that are not in `params`.
    """
    optimizers_without_params = [
        optimizer for optimizer in optimizers if not _has_any_in_groups(optimizer, params)
    ]
    is_suspected = not optimizers or bool(optimizers_without_params)
    if not is_suspected:
        return set()
    hooked: set[Tensor] = {param for param in params if _has_foreign_gradient_hook(param)}
    if hooked:
        return hooked
    return _tensors_in(optimizers_without_params)


def _has_any_in_groups(optimizer: Optimizer, params: set[nn.Parameter]) -> bool:
    return not params.isdisjoint(model_params_in_groups_of(optimizer))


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
