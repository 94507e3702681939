"""The mode state of one module, and what its class does with `train`."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ._rules import Claims

HOLD = "_freezable_hold"
GATE = "_freezable_gated"  # on a class's gated `train`: the override behind it, if any


class Hold:
    """Whether and why one module is held in eval mode."""

    __slots__ = (
        "blocks",
        "claims",
        "encoder",
        "forced",
        "lasting",
        "mode",
        "pin",
        "ref",
        "shadowed",
    )

    def __init__(self) -> None:
        self.ref: Callable[[], nn.Module | None] = lambda: None
        #: The mode to return to, or None if the module is not held.
        self.mode: bool | None = None
        #: Whether the module stays held once all blocks have ended.
        self.lasting = False
        self.claims: Claims = ()
        self.blocks: Claims = ()
        #: Whether the module's own `train` failed to switch its flag off, so we own the flag.
        self.forced = False
        #: An instance-level `train` that was there before ours.
        self.shadowed: Callable[..., Any] | None = None
        #: The module again, so that `make_model().train()` finds it alive. This is a reference
        #: cycle, so it is left off inside a held `FreezableModule`, which `del` must free.
        self.pin: nn.Module | None = None
        #: The wholly held `TransformerEncoder` that the module is part of.
        self.encoder: Callable[[], nn.Module | None] | None = None

    def guard(self, attributes: dict[str, Any]) -> None:
        current = attributes.get("train")
        if current is not self:
            self.shadowed, attributes["train"] = current, self

    def unguard(self, attributes: dict[str, Any]) -> None:
        self.pin = None
        if attributes.get("train") is self:
            if self.shadowed is None:
                del attributes["train"]
            else:
                attributes["train"], self.shadowed = self.shadowed, None


def hold_of(module: nn.Module) -> Hold | None:
    return module.__dict__.get(HOLD) or None


def is_held(module: nn.Module) -> bool:
    hold = hold_of(module)
    return hold is not None and hold.mode is not None


def is_gated(cls: type[nn.Module]) -> bool:
    return hasattr(cls.train, GATE)


def overrides(cls: type[nn.Module]) -> bool:
    """Whether changing the mode of an instance takes more than writing its flag."""
    if hasattr(cls, "training") or issubclass(cls, torch.jit.ScriptModule):
        return True
    methods = (vars(base).get("train") for base in cls.__mro__ if base is not nn.Module)
    return any(getattr(method, GATE, method) for method in methods)


def own_train(module: nn.Module) -> Callable[..., Any]:
    """What `module.train` would be without the stand-in."""
    method = vars(module).get("train")
    if isinstance(method, Hold):
        method = method.shadowed
    return method or functools.partial(type(module).train, module)


def is_custom(module: nn.Module) -> bool:
    method = vars(module).get("train")
    return bool(method.shadowed if isinstance(method, Hold) else method) or overrides(type(module))
