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
    """Set `is_lasting` on the holds of the modules in `lasting`, and clear it on all other holds.

    This also updates which holds watch `train()`, and which keep their modules alive. It changes no
    module's mode: the caller begins and ends the holds afterwards.
    """
    newly_lasting = {module for module in lasting if not holds[module].is_lasting}
    for module in newly_lasting:
        # For a BatchNorm, this lets a later `train()` see whether its statistics have been reset.
        holds[module].statistics_version = statistics_version(module)
    for module, hold in holds.items():
        hold.is_lasting = module in lasting

    to_watch: set[nn.Module] = set()
    all_are_lasting = len(lasting) >= len(holds)
    if not all_are_lasting:  # this only saves time, since a lasting hold never watches
        to_watch = _modules_to_watch(recorded) - lasting
    _update_watching(holds, to_watch)
    _update_keepalive_refs(tree, holds, lasting, newly_lasting)


def _modules_to_watch(recorded: Recorded) -> set[nn.Module]:
    """The modules that may need holding later, even if the user never freezes them again.

    `recorded` lists each parameter with the module that owns it, and the record of its freezes.
    """
    # Loading weights replaces frozen meta parameters by trainable ones. The owner's next `train()`
    # is our chance to freeze the new parameters.
    frozen_on_meta = {
        owner for owner, _, record in recorded if record.freezes and record.frozen_on_meta
    }
    return frozen_on_meta | _parents_with_all_own_params_frozen(recorded)


def _parents_with_all_own_params_frozen(recorded: Recorded) -> set[nn.Module]:
    """The modules that have children, and also parameters of their own that are all frozen.

    A later `freeze(parent.child)` may freeze the rest of such a parent, which should then be held.
    That call cannot reach the parent from the child, so the parent has to watch its own `train()`.

    A parameter that is frozen with `eval=False` counts as one that may train, since such a freeze
    does not ask for eval mode.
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
            # A held module still needs its `train` intercepted. So does a module whose hold has
            # just become lasting, since the caller is about to hold it.
            if not hold.is_lasting and not hold.is_held:
                hold.restore_train(module)


def _update_keepalive_refs(
    tree: Tree, holds: Holds, lasting: set[nn.Module], newly_lasting: set[nn.Module]
) -> None:
    """Have a hold keep its module alive where that is needed, and nowhere else.

    In `make_model().train()`, only the bound method `train` keeps the model alive for the call. A
    watching or lasting hold takes the place of that method, so it needs a `keepalive_ref` to the
    module. But that reference makes a cycle, so `del model` has to wait for the garbage collector.

    A held `FreezableModule` keeps its bound method, which keeps its submodules alive too. So the
    lasting holds of that module and its submodules need no `keepalive_ref`.
    """
    held_freezables = [module for module in lasting if holds[module].is_freezable_module]
    in_held_freezable = tree.with_descendants(held_freezables)
    # If the root is held, it may be a submodule of a held `FreezableModule` that is not in `tree`.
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
