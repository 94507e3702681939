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

from .grad_map import PICKLE_AS_EMPTY_DICT

_TOKEN = "_freezable_token"


class Token:
    __slots__ = ("__weakref__", "module_ref")
    #: A weak reference to the module. A copied token lacks it until the module's copy links to it.
    module_ref: Callable[[], Any]

    def __reduce__(self) -> tuple[Any, ...]:
        return Token, ()


class TokenLink:
    """The attribute by which a module knows its token. It removes itself when that is freed."""

    def __init__(self, module: nn.Module, token: Token) -> None:
        self.module_ref: Callable[[], object] = weakref.ref(module)
        self.token_ref = weakref.ref(token, functools.partial(_remove_link, self.module_ref))
        # `share_freeze_ownership` links a second module to a token that has a module already. The
        # token then goes on referring to the first module.
        if not hasattr(token, "module_ref"):
            token.module_ref = self.module_ref

    def __reduce__(self) -> tuple[Any, ...]:
        """Copy or pickle the link with its module and its token, both by strong references."""
        token = self.token_ref()
        if token is None:
            # A shallow copy of the module still has this link after the token has been freed. Such
            # a link loads as an empty dict, which `_existing_token` treats as no token.
            return PICKLE_AS_EMPTY_DICT
        # Have pickle make an empty link with `object.__new__`, and fill it in with `__setstate__`.
        # Passing the module to `__init__` would be circular, since its `__dict__` has this link.
        state = (self.module_ref(), token)
        return object.__new__, (TokenLink,), state

    def __setstate__(self, state: tuple[nn.Module | None, Token]) -> None:
        """Link the copied module to the copied token.

        `module` is None in one case. `copy.copy(model)` shares the link of `model`, and that copy
        may be pickled after `model` has been freed. The copy must still find its token.
        """
        module, token = state
        if module is None:
            self.module_ref = lambda: None
            self.token_ref = weakref.ref(token)
        else:
            TokenLink.__init__(self, module, token)


def _remove_link(module_ref: Callable[[], object], token_ref: object) -> None:
    """Remove the module's link when its token is freed, unless it links to a newer token."""
    attributes = getattr(module_ref(), "__dict__", {})
    link = attributes.get(_TOKEN)
    if type(link) is TokenLink and link.token_ref is token_ref:
        del attributes[_TOKEN]


def _existing_token(module: nn.Module) -> object:
    link = module.__dict__.get(_TOKEN)
    if type(link) is TokenLink:
        return link.token_ref()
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
    reference = getattr(token, "module_ref", None)
    module: nn.Module | None = reference() if reference else None
    return module


def share_freeze_ownership(module: nn.Module, heir: nn.Module) -> None:
    """Give `heir` the token of `module`, so that a `freeze(module)` also counts as `freeze(heir)`.

    The heir is a shallow copy of `module`, or a replacement such as a `SyncBatchNorm`.
    """
    found = _existing_token(module)
    if type(found) is Token:
        vars(heir)[_TOKEN] = TokenLink(heir, found)
    elif found is not None:  # a bare object, from a pickle of version 0.1 or 0.2
        vars(heir)[_TOKEN] = found


def modules_by_token(modules: Iterable[nn.Module]) -> dict[object, nn.Module]:
    """Those of the modules that have a token, each under its token.

    A module has a token while a freeze that was called on it has not been undone.
    """
    by_token = {_existing_token(module): module for module in modules if _TOKEN in module.__dict__}
    # The attribute may lead to no token. A shallow copy of a module, say, shares the original's
    # link, and only the original loses that link when the token is freed.
    by_token.pop(None, None)
    return by_token
