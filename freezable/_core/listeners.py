"""Telling the rest of the package that flags have changed."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import NamedTuple, TypeAlias

from torch import nn

from .._torch.private.compiler import MISSES_FLAGS, touch_parameters
from .._torch.tree import Tree
from .record import Recorded


class Change(NamedTuple):
    """One change of the flags under a module. Listeners also hear of it when it is rolled back."""

    tree: Tree
    #: Empty unless the change is a lasting one, which no block is.
    recorded: Recorded = ()
    #: For each of those, the lasting flag before the change. Empty after a rollback.
    before: Sequence[bool] = ()
    #: Whether nothing will train under these flags. A schedule sets such flags to check its stages.
    is_trial: bool = False

    def switched(self) -> dict[nn.Parameter, bool]:
        """The parameters whose lasting flag is now another, with that flag."""
        return {
            param: not flag
            for (_, param, record), flag in zip(self.recorded, self.before)
            if record.lasting_flag(param) is not flag
        }


Listener: TypeAlias = Callable[[Change], None]
_listeners: list[Listener] = []
_waiting_for_first_use: list[Callable[[], None]] = []
_on_trial = ContextVar("on_trial", default=False)


def listener(function: Listener) -> Listener:
    """Call a function after each change, without the lock. If it raises, the change is undone.

    `on_rollback` can be used if `change.before` is set; other changes may be in no transaction. A
    listener hears of every model, so it has to return at once for those that do not concern it.
    """
    _listeners.append(function)
    return function


def listen_first(function: Listener) -> None:
    """Add a listener, unless it is there already, which hears of each change before the others."""
    if function not in _listeners:
        _listeners.insert(0, function)


def on_first_use(function: Callable[[], None]) -> Callable[[], None]:
    """Call a function once, when this process first changes a flag or unpickles a freeze."""
    _waiting_for_first_use.append(function)
    return function


def note_use() -> None:
    while _waiting_for_first_use:
        _waiting_for_first_use.pop()()


@contextlib.contextmanager
def on_trial() -> Iterator[None]:
    """Tell listeners that the calls in this block only check stages or help build optimizers."""
    token = _on_trial.set(True)
    try:
        yield
    finally:
        _on_trial.reset(token)


def notify(change: Change) -> None:
    note_use()
    if _on_trial.get():
        change = change._replace(is_trial=True)
    for function in _listeners:
        function(change)


@listener
def _tell_compiler(change: Change) -> None:
    if MISSES_FLAGS:
        touch_parameters(change.tree.modules)
