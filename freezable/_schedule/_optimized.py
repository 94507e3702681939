"""Checking that something will move each parameter that a stage trains."""

from collections.abc import Iterable, Mapping

from torch import Tensor, nn
from torch.optim import Optimizer

from .._errors import FreezableError, listing
from .._hooks._handle import is_ours
from .._model._optimizers import trained_by
from .._select import select
from .._torch._autograd import gradient_hooks


def check_optimized(module: nn.Module, optimizers: Iterable[Optimizer]) -> None:
    optimizers, params = list(optimizers), select(module)
    optimized = trained_by(*optimizers)
    missing = {name: p for name, p in params.items() if p.requires_grad and p not in optimized}
    if missing:
        elsewhere = _stepped_elsewhere(set(params.values()), optimizers)
        missing = {name: param for name, param in missing.items() if param not in elsewhere}
    if missing:
        raise FreezableError(
            f"A stage trains {listing(missing)}, but no optimizer has them, so they would never "
            "move. Build the optimizer from freezable.param_groups(model), which includes what is "
            "frozen for now, or leave them out with exclude=."
        )


def _stepped_elsewhere(params: set[nn.Parameter], optimizers: list[Optimizer]) -> set[Tensor]:
    """What is trained by optimizers whose groups have none of the model's parameters.

    Such an optimizer either stands in for others that step during the backward pass, from a hook
    on each parameter, or it steps copies and keeps the model's parameters in an attribute.
    """
    stand_ins = [optimizer for optimizer in optimizers if params.isdisjoint(trained_by(optimizer))]
    if optimizers and not stand_ins:
        return set()
    hooked: set[Tensor] = {p for p in params if not all(map(is_ours, gradient_hooks(p) or ()))}
    return hooked or _tensors_in(stand_ins)


def _tensors_in(optimizers: list[Optimizer]) -> set[Tensor]:
    pending: list[object] = list(optimizers)
    seen: dict[int, object] = {}
    while pending:
        if id(value := pending.pop()) not in seen:
            seen[id(value)] = value
            if isinstance(value, Optimizer):
                pending += vars(value).values()
            elif isinstance(value, Mapping):
                pending += [*value, *value.values()]
            elif isinstance(value, list | tuple | set):
                pending += value
    return {value for value in seen.values() if isinstance(value, Tensor)}
