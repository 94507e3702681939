"""Changing state all or nothing.

A call that changes something is decorated with `transaction`, and takes three steps:

1. It checks its arguments and runs its selectors, without the lock.
2. Under the lock, it notes how to undo its edit with `on_rollback`, and makes the edit.
3. What may run a user's code, it leaves for later with `defer`: calls of `train()`,
   listeners and warnings.

An exception in any step undoes them all. A transaction inside another is undone with it.
"""

import contextlib
import functools
import os
import threading
from collections import deque
from collections.abc import Callable
from contextvars import ContextVar
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")


class _Transaction:
    """What one running call has registered with `on_rollback` and with `defer`."""

    def __init__(self) -> None:
        self.undo: list[Callable[[], object]] = []
        self.deferred: deque[Callable[[], object]] = deque()

    def roll_back(self) -> None:
        """Drop the steps that the failed call has deferred, and run its undos, the latest first.

        An undo may itself call `defer`. Those new steps run before the next undo does.
        """
        self.deferred.clear()
        while self.undo:
            undo = self.undo.pop()
            undo()
            self._run_steps_deferred_by_undo()

    def _run_steps_deferred_by_undo(self) -> None:
        """Run the deferred steps, ignoring their errors, which would hide the call's own error."""
        while self.deferred:
            step = self.deferred.popleft()
            with contextlib.suppress(BaseException):
                step()


_current: ContextVar[_Transaction | None] = ContextVar("transaction", default=None)


def transaction(function: Callable[P, R]) -> Callable[P, R]:
    """Make a function all or nothing.

    When the function returns, the steps that it has passed to `defer` run. If the function or such
    a step raises, the undos that it has passed to `on_rollback` run, and the error is raised again.
    """

    # A context manager would be less safe than this decorator: a Ctrl-C that came just as its
    # `__exit__` started would skip the rollback.
    @functools.wraps(function)
    def all_or_nothing(*args: P.args, **kwargs: P.kwargs) -> R:
        outer = _current.get()
        this = _Transaction()
        try:
            _current.set(this)
            result = function(*args, **kwargs)
            while this.deferred:
                step = this.deferred.popleft()
                step()
            if outer is not None:  # if the outer call fails later, it has to undo this call too
                outer.undo += this.undo
            return result
        except BaseException:
            this.roll_back()
            raise
        finally:
            _current.set(outer)

    return all_or_nothing


def on_rollback(function: Callable[..., object], *args: object) -> None:
    """Call a function if the running transaction fails. The latest one is called first."""
    _running().undo.append(functools.partial(function, *args))


def defer(function: Callable[..., object], *args: object) -> None:
    """Call a function when the body of the running transaction has returned.

    Such functions are called in the order in which they were registered.
    """
    _running().deferred.append(functools.partial(function, *args))


def in_transaction() -> bool:
    """Whether one of this package's calls is changing something, as opposed to the user."""
    return _current.get() is not None


def _running() -> _Transaction:
    running = _current.get()
    assert running is not None, "This has to be called inside a function with @transaction."
    return running


#: Guards the freeze state of all parameters and the eval-mode state of all modules, in all models.
#: A user's code never runs under it: no selector, no `train()`, and no handler of warnings.
LOCK = threading.RLock()


def _free_in_child() -> None:
    """In a forked process, reset `LOCK` if another thread held it at the time of the fork.

    That thread does not exist in the new process, and so would never release the lock.
    """
    is_available = LOCK.acquire(blocking=False)
    if is_available:
        LOCK.release()
    else:
        LOCK._at_fork_reinit()  # type: ignore[attr-defined]


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_free_in_child)
