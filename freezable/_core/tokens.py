"""Tokens, by which a freeze says which module it was called on.

Only freezes and claims keep a token alive. Its module has it for as long as one of those is left.
A copy of a model has new tokens, so that its freezes are its own.
"""

import functools
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from torch import nn

from .grad_map import NOTHING

_TOKEN = "_freezable_token"


class Token:
    __slots__ = ("__weakref__", "module")
    #: A weak reference. A copy lacks it until a copy of that module has taken the token.
    module: Callable[[], Any]

    def __reduce__(self) -> tuple[Any, ...]:
        return Token, ()


class Mark:
    """The attribute by which a module knows its token. It removes itself when that is freed."""

    def __init__(self, module: nn.Module | None, token: Token) -> None:
        """The module is None in a copy of a shallow copy whose original has been freed."""
        self.module: Callable[[], object] = (
            (lambda: None) if module is None else weakref.ref(module)
        )
        self.token = weakref.ref(token, functools.partial(_remove_mark, self.module))
        if module is not None and not hasattr(token, "module"):
            token.module = self.module

    def __reduce__(self) -> tuple[Any, ...]:
        state = (self.module(), self.token())
        return NOTHING if state[1] is None else (object.__new__, (Mark,), state)

    def __setstate__(self, state: tuple[nn.Module | None, Token]) -> None:
        Mark.__init__(self, *state)


def _remove_mark(module: Callable[[], object], token: object) -> None:
    attributes = getattr(module(), "__dict__", {})
    if getattr(attributes.get(_TOKEN), "token", None) is token:
        del attributes[_TOKEN]


def _existing_token(module: nn.Module) -> object:
    mark = module.__dict__.get(_TOKEN)
    if type(mark) is Mark:
        return mark.token()
    return mark if type(mark) is object else None  # versions 0.1 and 0.2 pickled it bare


def token(module: nn.Module) -> object:
    if (found := _existing_token(module)) is None:
        found = Token()
        vars(module)[_TOKEN] = Mark(module, found)
    return found


def share_token(module: nn.Module, heir: nn.Module) -> None:
    """Make the freezes that were called on a module those of the module that replaces it."""
    if (found := _existing_token(module)) is not None:
        vars(heir)[_TOKEN] = Mark(heir, found) if type(found) is Token else found


def tokens(modules: Iterable[nn.Module]) -> dict[object, nn.Module]:
    """Those of the modules that have freezes or claims of their own, by token."""
    marked = [module for module in modules if _TOKEN in module.__dict__]
    return {found: module for module in marked if (found := _existing_token(module)) is not None}
