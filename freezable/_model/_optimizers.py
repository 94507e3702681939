"""Which parameters an optimizer trains."""

from typing import Any, TypeAlias

from torch import Tensor
from torch.optim import Optimizer

Group: TypeAlias = dict[str, Any]


def held_by(optimizer: Optimizer) -> list[tuple[Tensor, Group]]:
    """Each tensor that the optimizer was given, with its group."""
    return [(param, group) for group in optimizer.param_groups for param in group["params"]]


def parts_of(held: Tensor) -> list[Tensor]:
    """The model's parameters that a tensor stands for: itself, or the parts of a flat vector."""
    parts = getattr(held, "_linked_parameters", None)
    return [held] if parts is None else list(parts())


def trained_by(*optimizers: Optimizer) -> dict[Tensor, Group]:
    """Each parameter of a model that these optimizers step, with its group."""
    pairs = (pair for optimizer in optimizers for pair in held_by(optimizer))
    return {part: group for held, group in pairs for part in parts_of(held)}
