"""What a module's `train` is apart from us: torch's, or an override by its class or instance."""

import functools
from collections.abc import Callable
from typing import Any

from torch import nn

from .._hooks._methods import without_overrides
from .._torch._compiler import constant_when_compiled

#: On the `train` of a `FreezableModule` class: the override that the class itself defined, if any.
GATE = "_freezable_gated"
_TRAIN = nn.Module.train


def is_gated(cls: type[nn.Module]) -> bool:
    """Whether the class sends `train()` to us, so that its instances need no override."""
    return cls.train is not _TRAIN and hasattr(cls.train, GATE)


@constant_when_compiled
def overrides(cls: type[nn.Module]) -> bool:
    """Whether a class has a `train` that is neither torch's nor ours."""
    methods = (vars(base).get("train") for base in cls.__mro__ if base is not nn.Module)
    return any(getattr(method, GATE, method) for method in methods)


def has_own_train(cls: type[nn.Module], attributes: dict[str, Any]) -> bool:
    """Whether changing a module's mode takes more than writing `training` into its `__dict__`."""
    if "train" in attributes and without_overrides(attributes["train"]) is not None:
        return True
    return "training" not in attributes or (cls.train is not _TRAIN and overrides(cls))


def own_train(module: nn.Module) -> Callable[..., Any]:
    """What `module.train` would be without our overrides."""
    method = without_overrides(module.__dict__.get("train"))
    return functools.partial(type(module).train, module) if method is None else method
