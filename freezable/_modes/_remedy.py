"""What to tell a user whose module needs its own training mode while it is frozen."""

import re
from collections.abc import Mapping

from torch import nn

from .._model._paths import Paths
from .._model._tree import Tree, own_parameters, present
from .._state._hold import hold_of
from .._state._record import Block
from .._state._tokens import tokens

#: Noted of each module that a selector in `eval=` has named, so that `verify` does not doubt it.
NAMED_IN_EVAL = "named in eval="


def frozen_from(tree: Tree, module: nn.Module) -> nn.Module:
    """The module on which the call was made that holds this one, or failing that the root."""
    hold, above = hold_of(module), tree.above([module])
    callers = tokens(above)
    for claim in (*hold.claims, *hold.block_claims) if hold else ():
        if isinstance(claim.by, Block):
            caller = next(iter(claim.by.roots), None)
        else:
            caller = callers.get(claim.by)
        if claim.eval and caller in above:
            return caller
    return tree.root


def how_to_spare(paths: Paths, callers: Mapping[nn.Module, nn.Module]) -> str:
    """Sentences that give the `eval=` for these modules, each of which maps to `frozen_from`."""
    advice = []
    for caller in dict.fromkeys(callers.values()):
        pattern = _all_but(caller, [module for module in callers if callers[module] is caller])
        where = repr(name) if (name := paths.name_of(caller)) else f"the {type(caller).__name__}"
        advice.append(f"eval={pattern!r} to the call on {where}")
    return (
        "To leave just the module's own mode alone, with everything under it still held, pass "
        f"{', and '.join(advice)}. A schedule or a callback takes eval= too. If eval= has such a "
        "pattern already, add these names to it."
    )


def _all_but(root: nn.Module, modules: list[nn.Module]) -> str:
    """A selector for everything but these modules themselves.

    What a lookaround rejects is left out without its subtree. The modules' own parameters are left
    out too, because a module is held whenever all the parameters under it ask for that.
    """
    paths = Paths.of_tree(Tree(root))
    params = [param for module in modules for param in present(own_parameters(module)).values()]
    known = [part for part in [*modules, *params] if part in paths.by_object]
    names = dict.fromkeys(name for part in known for name in paths.names_of(part))
    either = "|".join(re.escape(name).replace(r"\.", ".") for name in names)
    return f"{'optional:' if '' in names else ''}re:(?!({either})$).*"
