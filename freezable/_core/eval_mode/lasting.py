"""Marking the holds that are *lasting*: those that stay once all `as_frozen()` blocks have ended.

A module is *held* while it is kept in eval mode, whatever `train()` asks for, and its `Hold` has
that state. Two more things follow from which holds are lasting, and are kept up to date here:

- A hold *watches* if it intercepts `train()` although its module is not held. Each `train()` that
  we see is a chance to notice that the module should be held by now.
- A hold that stands in for `train` has a `strong_ref` to its module. Otherwise, in
  `make_model().train()`, Python would free the model before the call.
"""

from torch import nn

from ..._torch.tree import Tree, own_modules
from ..record import Recorded
from .hold import Holds
from .statistics import statistics_version


def marked_as_lasting(holds: Holds) -> set[nn.Module]:
    return {module for module, hold in holds.items() if hold.is_lasting}


def mark_as_lasting(tree: Tree, recorded: Recorded, holds: Holds, lasting: set[nn.Module]) -> None:
    """Mark the holds of exactly the modules in `lasting`. This changes no module's mode."""
    newly_lasting = {module for module in lasting if not holds[module].is_lasting}
    for module in newly_lasting:
        holds[module].statistics_version = statistics_version(module)
    for module, hold in holds.items():
        hold.is_lasting = module in lasting

    to_watch: set[nn.Module] = set()
    if len(lasting) < len(holds):  # otherwise all are held, and none needs watching
        to_watch = _modules_to_watch(recorded) - lasting
    _update_watching(holds, to_watch)
    _update_strong_refs(tree, holds, lasting, newly_lasting)


def _modules_to_watch(recorded: Recorded) -> set[nn.Module]:
    """The modules that may come to need holding with no call of ours on them."""
    frozen = [(owner, record) for owner, _, record in recorded if record.freezes]
    # A loader replaces meta parameters by trainable ones, which we then have to freeze again.
    frozen_on_meta = {owner for owner, record in frozen if record.frozen_on_meta}

    # Say that all of a parent's own parameters are frozen. Then `freeze(parent.child)` may leave it
    # wholly frozen, but that call cannot see the parent.
    parents = {owner for owner, _ in frozen if own_modules(owner)}
    parents_that_may_train = {
        owner
        for owner, param, record in recorded
        if owner in parents and not record.is_frozen_with_eval(param)
    }
    return frozen_on_meta | (parents - parents_that_may_train)


def _update_watching(holds: Holds, to_watch: set[nn.Module]) -> None:
    """Intercept the `train` of the modules in `to_watch`, and stop watching all others."""
    for module, hold in holds.items():
        # The class of a `FreezableModule` intercepts every `train()` anyway.
        if module in to_watch and not hold.is_freezable_module:
            hold.is_watching = True
            hold.install(module)
        elif hold.is_watching:
            hold.is_watching = False
            if not hold.is_lasting and not hold.is_held:
                hold.remove(module)


def _update_strong_refs(
    tree: Tree, holds: Holds, lasting: set[nn.Module], newly_lasting: set[nn.Module]
) -> None:
    """Give each watching or lasting hold a strong reference to its module, and the others none.

    That is a reference cycle, so `del model` frees nothing until the garbage collector runs. A held
    `FreezableModule` and its parts are spared it: its `train` is a bound method, which keeps it
    alive.
    """
    held_freezables = [module for module in lasting if holds[module].is_freezable_module]
    spared = tree.with_descendants(held_freezables)
    # A wholly held tree may lie inside a held `FreezableModule`, which we cannot see from here. So
    # its older holds keep what they have.
    may_be_spared_from_above = tree.root in lasting

    for module, hold in holds.items():
        if hold.is_watching:
            hold.strong_ref = module
        elif not hold.is_lasting or module in spared:
            hold.strong_ref = None
        elif module in newly_lasting or not may_be_spared_from_above:
            hold.strong_ref = module
