"""Tokens, by which a freeze says which module it was called on.

A freeze cannot refer to that module itself: a copy or a pickle of one frozen layer would then take
the whole model along. So it refers to the module's `Token`, a small object that stands for it.

Only freezes and claims (their counterparts on modules) keep a token alive, so a module loses its
token with its last freeze. A copy of a model has new tokens, so that its freezes are its own.
"""

import functools
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from torch import nn

from .grad_map import PICKLE_AS_PLACEHOLDER

_TOKEN = "_freezable_token"


class Token:
    __slots__ = ("__weakref__", "module")
    #: A weak reference to the module. A copied token lacks it until the module's copy links to it.
    module: Callable[[], Any]

    def __reduce__(self) -> tuple[Any, ...]:
        return Token, ()


class TokenLink:
    """The attribute by which a module knows its token. It removes itself when that is freed."""

    def __init__(self, module: nn.Module | None, token: Token) -> None:
        """The module is None in a copy of a shallow copy whose original has been freed."""
        self.module: Callable[[], object] = lambda: None
        if module is not None:
            self.module = weakref.ref(module)
            if not hasattr(token, "module"):  # a shared token stays with its first module
                token.module = self.module
        self.token = weakref.ref(token, functools.partial(_remove_link, self.module))

    def __reduce__(self) -> tuple[Any, ...]:
        token = self.token()
        if token is None:
            return PICKLE_AS_PLACEHOLDER  # an empty placeholder, which loads without this package
        return object.__new__, (TokenLink,), (self.module(), token)

    def __setstate__(self, state: tuple[nn.Module | None, Token]) -> None:
        TokenLink.__init__(self, *state)


def _remove_link(module_reference: Callable[[], object], token_reference: object) -> None:
    """Runs when a token is freed. The module may have a newer token by then, which must stay."""
    attributes = getattr(module_reference(), "__dict__", {})
    if getattr(attributes.get(_TOKEN), "token", None) is token_reference:
        del attributes[_TOKEN]


def _existing_token(module: nn.Module) -> object:
    link = module.__dict__.get(_TOKEN)
    if type(link) is TokenLink:
        return link.token()
    if type(link) is object:  # versions 0.1 and 0.2 pickled a bare object as the token
        return link
    return None


def token_of(module: nn.Module) -> object:
    """The module's token, which is made if it has none."""
    found = _existing_token(module)
    if found is None:
        found = Token()
        vars(module)[_TOKEN] = TokenLink(module, found)
    return found


def module_of(token: object) -> nn.Module | None:
    """The module that a token stands for, or None if that is gone or was not copied along."""
    reference = getattr(token, "module", None)
    module: nn.Module | None = reference() if reference else None
    return module


def share_token(module: nn.Module, heir: nn.Module) -> None:
    """Give `heir` the token of `module`, so that freezes called on `module` count as its own."""
    found = _existing_token(module)
    if type(found) is Token:
        vars(heir)[_TOKEN] = TokenLink(heir, found)
    elif found is not None:  # a bare object, from a pickle of version 0.1 or 0.2
        vars(heir)[_TOKEN] = found


def modules_by_token(modules: Iterable[nn.Module]) -> dict[object, nn.Module]:
    """Those of the modules on which an open freeze was called, by token."""
    by_token = {_existing_token(module): module for module in modules if _TOKEN in module.__dict__}
    by_token.pop(None, None)
    return by_token
