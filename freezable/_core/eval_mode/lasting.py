"""Marking the holds that are *lasting*: those that stay once all `as_frozen()` blocks have ended.

A module is *held* while it is kept in eval mode, whatever `train()` asks for, and its `Hold` has
that state. Two more things follow from which holds are lasting, and are kept up to date here:

- A hold *watches* if it intercepts `train()` although its module is not held. Each `train()` that
  we see is a chance to notice that the module should be held by now.
- A lasting or watching hold usually has a `keepalive_ref` to its module. Otherwise, in
  `make_model().train()`, Python would free the model before the call.
"""

from torch import nn

from ..._torch.tree import Tree, own_modules
from ..record import Recorded
from .hold import Holds
from .statistics import statistics_version


def modules_with_lasting_holds(holds: Holds) -> set[nn.Module]:
    return {module for module, hold in holds.items() if hold.is_lasting}


def set_lasting_holds(
    tree: Tree, recorded: Recorded, holds: Holds, lasting: set[nn.Module]
) -> None:
    """Make the holds of exactly the modules in `lasting` lasting. This changes no module's mode.

    It also updates the two things that follow, as this file's docstring describes.
    """
    newly_lasting = {module for module in lasting if not holds[module].is_lasting}
    for module in newly_lasting:
        # For a BatchNorm, this lets a later `train()` see whether its statistics have been reset.
        holds[module].statistics_version = statistics_version(module)
    for module, hold in holds.items():
        hold.is_lasting = module in lasting

    to_watch: set[nn.Module] = set()
    if len(lasting) < len(holds):  # otherwise all are held, and none needs watching
        to_watch = _modules_to_watch(recorded) - lasting
    _update_watching(holds, to_watch)
    _update_keepalive_refs(tree, holds, lasting, newly_lasting)


def _modules_to_watch(recorded: Recorded) -> set[nn.Module]:
    """The modules that may have to be held later, although no call of ours is made on them."""
    # A loader replaces meta parameters by trainable ones, which we then have to freeze again.
    frozen_on_meta = {
        owner for owner, _, record in recorded if record.freezes and record.frozen_on_meta
    }
    return frozen_on_meta | _parents_with_all_own_params_frozen(recorded)


def _parents_with_all_own_params_frozen(recorded: Recorded) -> set[nn.Module]:
    """The modules with both children and parameters, if those parameters are all frozen.

    `freeze(parent.child)` may leave such a parent wholly frozen, but that call cannot see it.
    """
    parents = {owner for owner, _, record in recorded if record.freezes and own_modules(owner)}
    with_a_param_that_may_train = {
        owner
        for owner, param, record in recorded
        if owner in parents and not record.is_frozen_with_eval(param)
    }
    return parents - with_a_param_that_may_train


def _update_watching(holds: Holds, to_watch: set[nn.Module]) -> None:
    """Intercept the `train` of the modules in `to_watch`, and stop watching all others."""
    for module, hold in holds.items():
        # The class of a `FreezableModule` intercepts every `train()` anyway.
        if module in to_watch and not hold.is_freezable_module:
            hold.watches_train_calls = True
            hold.intercept_train(module)
        elif hold.watches_train_calls:
            hold.watches_train_calls = False
            # A hold that has just become lasting is not held yet, but is about to be.
            if not hold.is_lasting and not hold.is_held:
                hold.restore_train(module)


def _update_keepalive_refs(
    tree: Tree, holds: Holds, lasting: set[nn.Module], newly_lasting: set[nn.Module]
) -> None:
    """Have a hold keep its module alive where that is needed, and nowhere else.

    A watching or lasting hold needs to, so that `make_model().train()` works. But that makes a
    reference cycle, so `del model` frees nothing until the garbage collector runs. A held
    `FreezableModule` and its parts do without: its `train` is a bound method, which keeps it alive.
    """
    held_freezables = [module for module in lasting if holds[module].is_freezable_module]
    in_held_freezable = tree.with_descendants(held_freezables)
    # A wholly held tree may lie inside a held `FreezableModule`, which we cannot see from here.
    may_be_in_unseen_freezable = tree.root in lasting

    for module, hold in holds.items():
        if hold.watches_train_calls:
            hold.keepalive_ref = module
        elif not hold.is_lasting or module in in_held_freezable:
            hold.keepalive_ref = None
        elif may_be_in_unseen_freezable and module not in newly_lasting:
            continue  # an earlier call may have seen more of the model, so its decision stands
        else:
            hold.keepalive_ref = module
