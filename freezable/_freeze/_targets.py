"""What a call freezes, split by the value of `eval` that applies to it."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import nn

from .._errors import check_type, silence
from .._model._tree import Tree
from .._modes import DOUBTFUL_HOLD, NAMED_IN_EVAL
from .._select import Selection, parse
from .._state._record import Claim


class Target(NamedTuple):
    params: list[nn.Parameter]
    modules: list[nn.Module]
    #: What a selector hit itself, not as part of a subtree.
    direct: set[Any]
    eval: bool
    #: The modules that a selector in `eval=` has picked. Holding them gives no warning.
    picked_for_eval: list[nn.Module]
    in_eval: Selection | None = None

    def silence_doubts(self) -> None:
        """Note the modules that `eval=` names, so that nothing warns of holding them.

        A selector that picks the root, which is path 0, and leaves some modules out names nothing.
        """
        if self.in_eval is not None:
            silence(self.picked_for_eval, DOUBTFUL_HOLD)
            matches = self.in_eval.included
            naming = [one for one in matches if not one.spared or 0 not in (*one.hits, *one.spared)]
            named = set(self.in_eval.reached_by(naming))
            silence([module for module in self.modules if module in named], NAMED_IN_EVAL)

    def claims(self, by: object) -> Iterator[tuple[nn.Module, tuple[Claim]]]:
        """Each module, with the claim to add to its stack."""
        by_directness = [(Claim(by, self.eval, direct),) for direct in (False, True)]
        return zip(self.modules, [by_directness[m in self.direct] for m in self.modules])


def parse_eval(eval: object) -> bool | list[Any]:
    if eval is None or isinstance(eval, (int, float)):
        check_type("eval", eval, bool)
        return bool(eval)
    return parse(eval)


def split_by_eval(
    tree: Tree,
    params: list[nn.Parameter],
    modules: list[nn.Module],
    direct: set[Any],
    eval: bool | Selection,
) -> list[Target]:
    if isinstance(eval, bool):
        return [Target(params, modules, direct, eval, [])]
    held = eval.among(modules)
    picked = held + [owner for owner, _, param in tree.slots if param in eval]
    rest = [p for p in params if p not in eval], [m for m in modules if m not in eval]
    return [
        Target(eval.among(params), held, {*direct, *eval.direct(tree.root)}, True, picked, eval),
        Target(rest[0], rest[1], direct, False, []),
    ]
