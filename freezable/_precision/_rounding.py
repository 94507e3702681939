"""Whether an optimizer lets small updates of half-precision weights round away."""

import re
from collections.abc import Iterable

import torch
from torch import nn
from torch.optim import Optimizer

from .._errors import listing, warn_once, was_warned
from .._model._tensors import wrapped_by
from .._optim._groups import trained_by

_COMPENSATION = re.compile(r"kahan|compensat|stochastic_?round|master", re.IGNORECASE)
_ROUNDING = "bfloat16 without master weights"


def compensates(optimizer: Optimizer) -> bool:
    """Whether its class, options or state speak of Kahan sums, stochastic rounding or masters."""
    names = {type(optimizer).__name__}
    for options in (vars(optimizer), *optimizer.param_groups):  # None may stand for "as needed"
        names.update(name for name, value in options.items() if value is not False)
    for state in optimizer.state.values():
        if isinstance(state, dict):
            names.update(name for name, value in state.items() if value is not None)
    inner = vars(optimizer).get("optimizer")  # Accelerate wraps it
    return any(_COMPENSATION.search(str(name)) for name in names) or (
        isinstance(inner, Optimizer) and compensates(inner)
    )


def warn_of_rounding(module: nn.Module, optimizers: Iterable[Optimizer]) -> None:
    """A callback's warning, once for each model, of a stage that trains in bfloat16."""
    if was_warned(module, _ROUNDING):
        return
    half = {
        name: param
        for name, param in module.named_parameters()
        if param.requires_grad and param.dtype == torch.bfloat16
        if not ((engine := wrapped_by(param)) and engine.has_master_weights)
    }
    stepped = trained_by(*(o for o in optimizers if not compensates(o))) if half else {}
    if names := [name for name, param in half.items() if param in stepped]:
        warn_once(
            [module],
            _ROUNDING,
            f"This stage trains {listing(names, 4)} in bfloat16 with no master weights, so small "
            "updates will round away. Pass upcast=True to FreezeCallback, and train with autocast: "
            "bf16=True for Hugging Face, precision='bf16-mixed' for Lightning. Under FSDP, load "
            "the model in float32 and use its mixed precision.",
        )
