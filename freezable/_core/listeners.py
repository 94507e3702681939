"""Telling the rest of the package that flags have changed.

Some features have to follow a freeze: DDP must rebuild its buckets, and an upcast must convert what
is unfrozen. The core knows none of them. Each registers a listener, which gets a `Change`.

A *lasting* freeze comes from `freeze` or `train_only`, and a *block* from `with as_frozen()`.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from torch import nn

from .._torch.private.compiler import COMPILER_MISSES_FLAG_CHANGES, make_compiled_code_recheck_flags
from .._torch.tree import Tree
from .record import Recorded


class Change(NamedTuple):
    """One change of the flags under a module. Listeners also hear of it when it is rolled back."""

    tree: Tree
    #: Each parameter, with its owner and its record of freezes. It is empty for a block, and set
    #: for a lasting call and for its rollback.
    recorded: Recorded = ()
    #: For each of those parameters, whether it trained outside blocks before the call. Empty for a
    #: rollback.
    flags_before: Sequence[bool] = ()

    @property
    def is_freeze_or_unfreeze(self) -> bool:
        """Whether a call such as `freeze` made this change, and not a block or a rollback.

        Only such a call passes `flags_before`.
        """
        return bool(self.flags_before)

    def switched_params(self) -> dict[nn.Parameter, bool]:
        """The parameters that the call has switched, each with whether it now trains."""
        switched = {}
        for (_, param, record), trained_before in zip(self.recorded, self.flags_before):
            trains_now = record.trains_outside_as_frozen(param)
            if trains_now != trained_before:
                switched[param] = trains_now
        return switched


Listener: TypeAlias = Callable[[Change], None]
_listeners: list[Listener] = []
_waiting_for_first_use: list[Callable[[], None]] = []


def listener(function: Listener) -> Listener:
    """From now on, call a function after each change. If it raises, the change is undone.

    Registering the same function again has no effect. A listener hears of every model, so it has
    to return quickly for a model that does not use its feature. It may run the user's code, because
    it is called after the lock on the freeze state has been released.

    If `change.is_freeze_or_unfreeze`, the listener runs inside that call's transaction. It can then
    use `transaction.on_rollback` to have its own work undone if the call fails. For any other
    change it must not, since there may be no transaction.
    """
    if function not in _listeners:
        _listeners.append(function)
    return function


def listen_first(function: Listener) -> None:
    """As `listener`, for one that has to hear of each change before the others."""
    if function not in _listeners:
        _listeners.insert(0, function)


def on_first_use(function: Callable[[], None]) -> Callable[[], None]:
    """Call a function once, when this process first changes a flag or unpickles a freeze."""
    _waiting_for_first_use.append(function)
    return function


def note_use() -> None:
    """Run the functions that were given to `on_first_use` and have not run yet."""
    while _waiting_for_first_use:
        function = _waiting_for_first_use.pop()
        function()


def notify(change: Change) -> None:
    """Tell every listener of a change, and make compiled code check the flags again."""
    note_use()
    # Older versions of torch would reuse the graph that they compiled for the old flags.
    if COMPILER_MISSES_FLAG_CHANGES:
        make_compiled_code_recheck_flags(change.tree.modules)
    for function in _listeners:
        function(change)


def announce_model_to_listeners(tree: Tree) -> None:
    """Call every listener for a model, and make compiled code check the flags. Freeze nothing.

    Call this in either of two cases:

    - You have set `requires_grad` directly, so the listeners have not heard of the new flags.
    - You need our DDP support for a model that may never have been through `freeze`. That support
      is a listener, and it looks for a model's DDP wrapper when it is notified of the model.
    """
    notify(Change(tree))
