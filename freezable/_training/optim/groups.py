"""An optimizer's parameter groups: building them from rules, and reading them.

torch wants a list of groups, with each parameter in just one. Users think in rules that overlap,
such as "a higher rate for the head" and "no decay for biases". `param_groups` turns the second into
the first. `trained_by` goes the other way, from any optimizer to the parameters that it trains.
"""

from collections.abc import Hashable, Iterable, Mapping
from typing import Any, TypeAlias

from torch import Tensor, nn
from torch.optim import Optimizer

from ..._core.grad_map import require_records
from ..._core.record import trains_outside_blocks
from ..._core.transaction import LOCK
from ..._errors import FreezableError, check_type, listing
from ..._selectors import Selection, Selector, covered_positions, describe
from ..._torch.extension_points import extension_point
from ..._torch.paths import Paths
from ..._torch.tree import Tree
from .keep_still import keep_frozen_still
from .options import warn_of_near_misses, with_numbers

Group: TypeAlias = dict[str, Any]
Rules = Mapping[Any, Mapping[str, Any]] | Iterable[tuple[Selector, Mapping[str, Any]]]


class Fallback(dict[str, Any]):
    """The options of a rule that may have no effect, because earlier rules set them all.

    `layer_decay` uses it for the parameters before and after the layers.
    """


def param_groups(
    module: nn.Module, rules: Rules = (), *, trainable_only: bool = False
) -> list[dict[str, Any]]:
    """Build an optimizer's parameter groups from rules, such as a higher rate for the head.

    >>> rules = {"head": {"lr": 1e-2}, "*.bias": {"weight_decay": 0.0}}
    >>> optimizer = torch.optim.AdamW(freezable.param_groups(model, rules), lr=1e-4)
    >>> [(g["param_names"], g["lr"], g["weight_decay"]) for g in optimizer.param_groups[2:]]
    [(['head.weight'], 0.01, 0.01), (['head.bias'], 0.01, 0.0)]

    Args:
        module: Any module.
        rules: Selectors with their options, as a mapping or as pairs. For each option of each
            parameter, the first rule that sets it wins. Torch's numeric options may be strings,
            because YAML reads `1e-3` as one.
        trainable_only: Leave frozen parameters out. By default they are in, at no cost, so that a
            later `unfreeze` changes nothing about the optimizer, its scheduler or its checkpoints.

    Returns:
        One group for each distinct set of options, in the order of their first parameters.

    Raises:
        FreezableError: If a rule has no effect, for example because earlier ones set all that it
            would set.
    """
    check_type("trainable_only", trainable_only, bool)
    tree = Tree(module)
    with LOCK:
        require_records(
            tree
        )  # `trains_outside_blocks` reads the records of freezes that this finds
        paths = Paths.of_tree(tree)
        params = paths.tensors()
        if trainable_only:
            # A parameter that is off only for the length of an `as_frozen()` stays in.
            params = {name: param for name, param in params.items() if trains_outside_blocks(param)}

    chosen: dict[int, dict[str, Any]] = {id(param): {} for param in tree.params}
    pairs = _checked_rules(rules)
    for selector, options in pairs:
        _apply_rule(paths, selector, options, chosen)
    warn_of_near_misses(dict.fromkeys(option for _, options in pairs for option in options))

    groups: dict[Hashable, Group] = {}
    for name, param in params.items():
        options = chosen[id(param)]
        group = groups.setdefault(_key(options), {"params": [], "param_names": [], **options})
        group["params"].append(param)
        group["param_names"].append(name)
    if not trainable_only:
        keep_frozen_still(tree.modules)  # some optimizers move even what has no gradient
    return list(groups.values())


def _apply_rule(
    paths: Paths, selector: object, options: Mapping[str, Any], chosen: dict[int, dict[str, Any]]
) -> None:
    """Add a rule's options to `chosen`, which has those of each parameter so far, by its `id`."""
    # `targets` gets the options so far of each parameter that the selector picks.
    matches = Selection(paths, [selector]).included
    reached = (paths.objects[i] for i in covered_positions(paths, matches))
    targets = [chosen[id(entry)] for entry in reached if isinstance(entry, Tensor)]

    sets_nothing = all(options.keys() <= target.keys() for target in targets)
    if matches and sets_nothing and not isinstance(options, Fallback):
        if not targets:
            why = "it has no parameters. Give it some"
        elif not options:
            why = "it has no options. Give it some"
        else:
            why = f"earlier rules set {listing(options)} for all that it picks. Put it before them"
        label = ", ".join(describe(found.selector) for found in matches[:3])
        raise FreezableError(f"The rule for {label} has no effect: {why}, or remove it.")

    for option, written in options.items():
        value = with_numbers(option, written)
        for target in targets:
            target.setdefault(option, value)


def _checked_rules(rules: Rules) -> list[tuple[object, Mapping[str, Any]]]:
    """The rules as pairs of a selector and its options. Any other form is refused."""
    pairs: Iterable[object]
    if isinstance(rules, Mapping):
        pairs = rules.items()
    elif isinstance(rules, Iterable):
        pairs = rules
    else:
        pairs = [rules]
    return [_checked_rule(rule) for rule in pairs]


def _checked_rule(rule: object) -> tuple[object, Mapping[str, Any]]:
    """One rule as a pair of a selector and its options."""
    match rule:
        case (selector, Mapping() as options) if all(isinstance(key, str) for key in options):
            reserved = sorted(options.keys() & {"params", "param_names"})
            if reserved:
                raise FreezableError(
                    f"A rule cannot set {listing(reserved)}: its selector decides that. Write "
                    "rules as {'head': {'lr': 1e-3}}."
                )
            return selector, options
        case _:
            raise TypeError(
                "Each rule is a selector with a dict of options, as in {'head': {'lr': 1e-3}} "
                "or [('head', {'lr': 1e-3})]."
            )


def _key(value: object) -> Hashable:
    """A dict key that is equal for equal options. Tensors and unhashable values go by identity."""
    if isinstance(value, Mapping):
        return frozenset((name, _key(item)) for name, item in value.items())
    if isinstance(value, list | tuple):
        return tuple(map(_key, value))
    if isinstance(value, Hashable) and not isinstance(value, Tensor):
        return value
    return id, id(value)  # a pair, so that it cannot equal an option that is a number


def params_with_groups(optimizer: Optimizer) -> list[tuple[Tensor, Group]]:
    """Each tensor that the optimizer was given, with its group."""
    return [(param, group) for group in optimizer.param_groups for param in group["params"]]


def with_inner(optimizers: Iterable[Optimizer]) -> list[Optimizer]:
    """These optimizers, and those that they wrap."""
    found = list(optimizers)
    for optimizer in found:  # the list grows, so wrappers of wrappers are opened too
        inner = [value for value in vars(optimizer).values() if isinstance(value, Optimizer)]
        found += [one for one in inner if one not in found]
    return found


def parts_of(tensor: Tensor) -> list[Tensor]:
    """The model's parameters that a tensor stands for: itself, or the parts of a flat vector."""
    # Only a `FlatParameter` has this method.
    linked_parameters = getattr(tensor, "_linked_parameters", None)
    if linked_parameters is None:
        return [tensor]
    return list(linked_parameters())


@extension_point
def originals_in(optimizer: Optimizer) -> Mapping[Tensor, Tensor]:
    """If an optimizer has copies in its groups, the parameter that each of them stands for.

    This is the default. `_integrations` registers answers for other libraries' optimizers.
    """
    return {}


def trained_by(*optimizers: Optimizer) -> dict[Tensor, Group]:
    """Each parameter of a model that these optimizers step, with its group."""
    originals: dict[Tensor, Tensor] = {}
    for optimizer in with_inner(optimizers):  # a trainer's wrapper shows the inner one's groups
        originals.update(originals_in(optimizer))
    groups: dict[Tensor, Group] = {}
    for optimizer in optimizers:
        for given, group in params_with_groups(optimizer):
            for part in parts_of(originals.get(given, given)):
                groups[part] = group
    return groups
