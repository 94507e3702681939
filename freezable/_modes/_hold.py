"""The mode state of one module, and what its class does with `train`."""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

from torch import nn

from .._internals._wrappers import constant_when_compiled
from ._known import ORDINARY
from ._rules import Claim

HOLD = "_freezable_hold"
GATE = "_freezable_gated"  # on a class's gated `train`: the override behind it, if any
_TRAIN = nn.Module.train


class Hold:
    """Whether and why one module is held in eval mode."""

    def __init__(self) -> None:
        self.ref: Callable[[], nn.Module | None] = lambda: None
        #: The mode to return to, or None if the module is not held.
        self.mode: bool | None = None
        #: The mode that it was last told, in vain, by `train()` or `eval()`.
        self.last_told = True
        #: Whether the module stays held once all blocks have ended.
        self.lasting = False
        #: Whether the module has to hear of `train()` although no lasting freeze holds it.
        self.watching = False
        #: Whether `freeze_stats` holds it, whatever its parameters do.
        self.stats = False
        #: What is particular about its class.
        self.known = ORDINARY
        #: Whether the user is aware that holding it may drop a loss.
        self.warned = False
        self.claims: tuple[Claim, ...] = ()
        self.block_claims: tuple[Claim, ...] = ()
        #: Whether we switched the flag off, because the module's own `train` did not.
        self.wrote_flag = False
        #: An instance-level `train` that was there before ours.
        self.shadowed: Callable[..., Any] | None = None
        #: The module again, so that `make_model().train()` finds it alive. This is a reference
        #: cycle, so it is left off inside a held `FreezableModule`, which `del` must free.
        self.keep_alive: nn.Module | None = None
        #: The wholly held `TransformerEncoder` that the module is part of.
        self.encoder: Callable[[], nn.Module | None] | None = None

    def guard(self, module: nn.Module) -> None:
        """Stand in for `module.train`, unless its class already sends that call to us."""
        attributes = module.__dict__
        current = attributes.get("train")
        if current is not self and (current is not None or not is_gated(type(module))):
            self.shadowed, attributes["train"] = current, self

    def unguard(self, module: nn.Module) -> None:
        if module.__dict__.get("train") is self and not self.watching:
            if self.shadowed is None:
                del module.__dict__["train"]
            else:
                module.__dict__["train"], self.shadowed = self.shadowed, None


Holds: TypeAlias = dict[nn.Module, Hold]


def hold_of(module: nn.Module) -> Hold | None:
    hold = module.__dict__.get(HOLD)
    return hold if isinstance(hold, Hold) else None


def is_held(module: nn.Module) -> bool:
    hold = hold_of(module)
    return hold is not None and hold.mode is not None


def is_gated(cls: type[nn.Module]) -> bool:
    return cls.train is not _TRAIN and hasattr(cls.train, GATE)


@constant_when_compiled
def overrides(cls: type[nn.Module]) -> bool:
    """Whether a class has a `train` that is neither torch's nor ours."""
    methods = (vars(base).get("train") for base in cls.__mro__ if base is not nn.Module)
    return any(getattr(method, GATE, method) for method in methods)


def has_own_train(module: nn.Module) -> bool:
    """Whether changing its mode takes more than writing the flag into its `__dict__`."""
    attributes, cls = module.__dict__, type(module)
    method = attributes.get("train")
    if method is not None and (not isinstance(method, Hold) or method.shadowed is not None):
        return True
    return "training" not in attributes or (cls.train is not _TRAIN and overrides(cls))


def own_train(module: nn.Module) -> Callable[..., Any]:
    """What `module.train` would be without the stand-in."""
    method = module.__dict__.get("train")
    if isinstance(method, Hold):
        method = method.shadowed
    return functools.partial(type(module).train, module) if method is None else method
