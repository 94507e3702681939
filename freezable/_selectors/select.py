"""`select`, which shows a user what selectors pick, and changes nothing."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor, nn

from .._errors import FreezableError, check_type
from .._torch.paths import Paths
from .._torch.tree import Tree
from .forms import Selector, list_or_raise_if_exhausted
from .selection import Selection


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

    Returns:
        A dict from names to parameters. A tied parameter appears under its first name.

    Raises:
        FreezableError: If a selector matches nothing, and is not `optional`.
    """
    check_type("trainable", trainable, bool, type(None))
    if isinstance(source, nn.Module):
        chosen = Selection(Tree(source), include, exclude).tensors()
    else:
        named = _named_parameters(source)
        selection = Selection(Paths.of_names(named), include, exclude)
        chosen = _selected_by_first_name(named, selection)
    if trainable is None:
        return chosen
    return {name: param for name, param in chosen.items() if param.requires_grad == trainable}


def _selected_by_first_name(
    named: dict[str, nn.Parameter], selection: Selection
) -> dict[str, nn.Parameter]:
    """The selected parameters in the order given, each under its first name."""
    chosen = {}
    seen = set()
    for name, param in named.items():
        if param in selection and id(param) not in seen:
            seen.add(id(param))
            chosen[name] = param
    return chosen


def _named_parameters(source: object) -> dict[str, nn.Parameter]:
    """Check a mapping or pairs of names and parameters, and return them as a dict."""
    items = source.items() if isinstance(source, Mapping) else source
    # A generator that is used up raises here, since it would silently select nothing. A source that
    # is not iterable, such as 3, becomes `[3]`, so that the loop raises its `TypeError` for it.
    pairs = list_or_raise_if_exhausted(items) if isinstance(items, Iterable) else [items]
    named: dict[str, Any] = {}
    for pair in pairs:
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
