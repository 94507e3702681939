"""`freeze`: push one freeze on each selected parameter, and one claim on each selected module.

A *claim* records that the call has selected a module. It lets the module be *held*, that is, kept
in eval mode whatever `train()` asks for.

A *target* is a group of the selected parameters and modules that all get the same `eval`. A call
has one target, or two if its `eval` is a selector. An `Edit` has the *record* of each parameter,
which is its stack of freezes. `Edit.update_modes_and_notify` puts the modules in the modes that the
new freezes call for.
"""

from typing import TypeVar

from torch import nn

from .._errors import call_site
from .._selectors import Selector
from .._torch.tree import Tree
from .arguments import parse_eval, resolve_eval_selector, select_for_edit, selected_targets
from .edit import Edit
from .pitfalls import warn_of_repeat
from .transaction import LOCK, defer, transaction

M = TypeVar("M", bound=nn.Module)


@transaction
def freeze(
    module: M,
    *include: Selector,
    exclude: Selector | None = (),
    eval: bool | Selector | None = None,
) -> M:
    """Freeze the selected parameters until `unfreeze` undoes it, and return the module.

    >>> _ = freezable.freeze(model, "encoder").train()
    >>> model.encoder[0].weight.requires_grad, model.encoder.training, model.head.training
    (False, False, True)

    Their `requires_grad` is recorded and switched off, and their `.grad` is dropped so that no
    momentum or weight decay moves them. Freezes stack: each one takes its own `unfreeze`.

    Args:
        module: Any module. The freeze belongs to this module, so an `unfreeze()` of the whole
            parent leaves the freeze in place.
        include: What to freeze. With none, everything.
        exclude: What to leave alone, even if it is included.
        eval: Whether to hold wholly frozen modules in eval mode, which `train()` cannot undo.
            True holds them. False leaves their modes alone. A selector means True for the parts
            that it selects, and False for the rest. None holds them too, but raises an error
            where eval mode may spoil training, as in a module that adds a loss only under
            `if self.training`. The error comes later, when a gradient is about to pass through
            that module in training, and asks you to pass True or False.
    """
    parsed_eval = parse_eval(eval)
    site = call_site()
    tree = Tree(module)
    selection = select_for_edit(tree, include, exclude)
    eval_choice = resolve_eval_selector(tree, parsed_eval)
    with LOCK:
        edit = Edit(tree, selection, eval_choice)
        params_in_tree = list(edit.records)
        params = selection.filter(params_in_tree)
        # Once the freeze is done, warn if a tied parameter was picked by only some of its names.
        defer(selection.warn_of_ties)
        # Warn if this line of the user's code has already frozen these parameters, as in a loop.
        warn_of_repeat([edit.records[param] for param in params], edit.root_token, site)
        for target in selected_targets(tree, selection, params, eval_choice):
            edit.add_freezes(target, site)
        edit.update_modes_and_notify()
    return module
