"""From the arguments of a call to what it freezes.

`eval=` may be a selector, as in `freeze(model, "encoder", eval="class:*Norm*")`. Such a call acts
as two: one with `eval=True` for what that selector covers, and one with `eval=False` for the rest.
Each of the two is a `Target`.

A *lasting* call is `freeze`, `unfreeze` or `train_only`, as opposed to `as_frozen`. A *claim*
records that a call has selected a module, so that the module may be kept in eval mode.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

from torch import nn

from .._errors import check_type
from .._selectors import Selection, parse
from .._torch.tree import Tree, ties_pending_from_loader
from .record import Claim

#: An `eval=` that has been checked. A selector has become a list of single selectors.
ParsedEval: TypeAlias = bool | list[Any] | None


class Target(NamedTuple):
    """What a call freezes with one value of `eval`."""

    params: list[nn.Parameter]
    modules: list[nn.Module]
    #: The modules that a selector picked themselves, and not as part of a subtree. A dropout layer
    #: among these stays in eval mode even when its parent trains again.
    picked_directly: set[Any]
    eval: bool | None

    def claims(self, by: object) -> Iterator[tuple[nn.Module, Claim]]:
        """Pair each module with a new claim on it.

        `by` says who makes the claims. For `freeze(model, ...)`, it is a token that stands for
        `model`. For `with as_frozen(...)`, it is the object that represents that block.
        """
        # The modules share two `Claim` objects, which is faster than making one for each module.
        direct = Claim(by, self.eval, picked_directly=True)
        indirect = Claim(by, self.eval, picked_directly=False)
        claims = [direct if module in self.picked_directly else indirect for module in self.modules]
        return zip(self.modules, claims)


def parse_eval(eval: object) -> ParsedEval:
    """Check an `eval=`. A selector becomes a list, and a number such as 1 is refused."""
    if eval is None:
        return None
    if isinstance(eval, (int, float)):  # True and False are ints too
        check_type("eval", eval, bool)  # raises for any other number
        return bool(eval)
    return parse(eval)


def select_for_edit(tree: Tree, include: Sequence[object], exclude: object) -> Selection:
    """What a lasting call selects. It may pick some entries of a parameter.

    A model may call `freeze` in its `__init__`, before `from_pretrained` has tied its weights. If
    the call selects one weight of a future tie, it selects the others too, as it would afterwards.
    """
    selection = Selection(tree, include, exclude, allow_entries=True)
    selection.treat_as_tied(ties_pending_from_loader(tree))
    return selection


def resolve_eval_selector(tree: Tree, eval: ParsedEval) -> bool | Selection | None:
    """What `eval=` selects in the tree, if it is a selector. A bool or None passes through.

    Weights that `from_pretrained` is about to tie are selected together, as if already tied.
    """
    if eval is None or isinstance(eval, bool):
        return eval
    # `eval=[]` has to select nothing, but `include=[]` selects everything. So wrap `eval` in a
    # second list: `include=[[]]` selects nothing.
    selection = Selection(tree, include=[eval])
    selection.treat_as_tied(ties_pending_from_loader(tree))
    return selection


def selected_targets(
    tree: Tree, selection: Selection, params: list[nn.Parameter], eval: bool | Selection | None
) -> list[Target]:
    """The targets of a call that freezes `selection`, whose parameters are `params`."""
    modules = selection.filter(tree.modules)
    return targets_by_eval_setting(
        tree, params, modules, selection.picked_directly(tree.root), eval
    )


def targets_by_eval_setting(
    tree: Tree,
    params: list[nn.Parameter],
    modules: list[nn.Module],
    picked_directly: set[Any],
    eval: bool | Selection | None,
) -> list[Target]:
    """Make one target of what a call freezes, or two if `eval` is a selection."""
    if not isinstance(eval, Selection):
        return [Target(params, modules, picked_directly, eval)]
    # Naming a dropout layer in `eval=` picks it just as naming it in `include` does.
    picked_by_either = {*picked_directly, *eval.picked_directly(tree.root)}
    with_eval = Target(eval.filter(params), eval.filter(modules), picked_by_either, eval=True)

    other_params = [param for param in params if param not in eval]
    other_modules = [module for module in modules if module not in eval]
    without_eval = Target(other_params, other_modules, picked_directly, eval=False)
    return [with_eval, without_eval]
