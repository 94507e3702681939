"""`select`: trying a selector, and narrowing a selection."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor, nn

from .._errors import FreezableError, check_type
from .._paths import Paths
from .._tree import Tree
from ._forms import Selector, members
from ._selection import Selection


def select(
    source: nn.Module | Mapping[str, nn.Parameter] | Iterable[tuple[str, nn.Parameter]],
    *include: Selector,
    exclude: Selector | None = (),
    trainable: bool | None = None,
) -> dict[str, nn.Parameter]:
    """Return the selected parameters by name, each once, in model order.

    >>> biases = freezable.select(model, "*.bias", exclude=nn.BatchNorm1d)
    >>> list(biases)
    ['encoder.0.bias', 'head.bias']
    >>> list(freezable.select(biases, "head"))
    ['head.bias']

    Args:
        source: A module, or named parameters as a mapping or as pairs.
        include: What to pick. With none, everything.
        exclude: What to leave out, even if it is included.
        trainable: If given, keep only the parameters whose `requires_grad` has this value.
    """
    check_type("trainable", trainable, bool, type(None))
    if isinstance(source, nn.Module):
        chosen = Selection(Tree(source), include, exclude).tensors()
    else:
        named = _named_parameters(source)
        selection = Selection(Paths.of_names(named), include, exclude)
        first = {id(p): name for name, p in reversed(named.items()) if p in selection}
        chosen = {name: p for name, p in named.items() if first.get(id(p)) == name}
    return {name: p for name, p in chosen.items() if trainable in (None, p.requires_grad)}


def _named_parameters(source: object) -> dict[str, nn.Parameter]:
    pairs = source.items() if isinstance(source, Mapping) else source
    named: dict[str, Any] = {}
    for pair in members(pairs) if isinstance(pairs, Iterable) else [pairs]:
        match pair:
            case (str(name), Tensor() as param):
                if named.setdefault(name, param) is not param:
                    raise FreezableError(
                        f"Two parameters are both called {name!r}. Give each model a prefix, "
                        "as in named_parameters(prefix='critic')."
                    )
            case _:
                raise TypeError(
                    "select() takes a module, a mapping of names to parameters, or (name, "
                    f"parameter) pairs such as named_parameters(), but found {type(pair).__name__}."
                )
    return named
