"""An optimizer's parameter groups: building them from rules, and reading them.

torch wants a list of groups, with each parameter in just one. Users think in rules that overlap,
such as "a higher rate for the head" and "no decay for biases". `param_groups` turns such rules into
groups. `model_params_in_groups_of` reads any optimizer's groups, to find the parameters that it
trains.
"""

from collections.abc import Hashable, Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias

from torch import Tensor, nn
from torch.optim import Optimizer

from ..._core.grad_map import ensure_records
from ..._core.record import trains_outside_as_frozen
from ..._core.transaction import LOCK
from ..._errors import FreezableError, check_type, listing
from ..._selectors import Match, Selection, Selector, covered_positions, describe
from ..._torch.extension_points import extension_point
from ..._torch.paths import Paths
from ..._torch.tree import Tree
from .keep_still import install_step_guard_for_frozen
from .options import parse_numeric_option, warn_of_misspelt_options

Group: TypeAlias = dict[str, Any]
Options: TypeAlias = dict[str, Any]
Rules = Mapping[Any, Mapping[str, Any]] | Iterable[tuple[Selector, Mapping[str, Any]]]


class _Rule(NamedTuple):
    selector: object
    options: Mapping[str, Any]


class OverridableOptions(dict[str, Any]):
    """The options of a rule that `param_groups` accepts even if earlier rules set them all.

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
        # Make sure that each parameter has the record that `trains_outside_as_frozen` reads. This
        # also refuses a model inside `functional_call`, where plain tensors replace the parameters.
        ensure_records(tree)
        paths = Paths.of_tree(tree)
        params = paths.tensors()
        if trainable_only:
            # A parameter that is frozen only by a `with as_frozen()` block stays in.
            params = {
                name: param for name, param in params.items() if trains_outside_as_frozen(param)
            }

    checked_rules = _checked_rules(rules)
    options_by_id = _options_from_rules(tree, paths, checked_rules)
    option_names = dict.fromkeys(name for rule in checked_rules for name in rule.options)
    warn_of_misspelt_options(option_names)
    groups = _group_by_options(params, options_by_id)
    if not trainable_only:
        # The groups include frozen parameters, and some optimizers move a parameter even if it has
        # no gradient. This installs a lasting hook on optimizer steps, which discards such writes.
        install_step_guard_for_frozen(tree.modules)
    return groups


def _options_from_rules(tree: Tree, paths: Paths, rules: list[_Rule]) -> dict[int, Options]:
    """The options of each parameter, by its `id`. The first rule that sets an option wins."""
    options_by_id: dict[int, Options] = {id(param): {} for param in tree.params}
    for rule in rules:
        matches = Selection(paths, [rule.selector]).included
        options_so_far = [options_by_id[id(param)] for param in _params_picked_by(matches, paths)]
        _refuse_rule_with_no_effect(rule, matches, options_so_far)
        for name, written in rule.options.items():
            value = parse_numeric_option(name, written)
            for options in options_so_far:
                options.setdefault(name, value)
    return options_by_id


def _params_picked_by(matches: list[Match], paths: Paths) -> list[Tensor]:
    """The parameters that a selector has matched, directly or by matching a module above them."""
    picked = (paths.objects[i] for i in covered_positions(paths, matches))
    return [part for part in picked if isinstance(part, Tensor)]


def _refuse_rule_with_no_effect(
    rule: _Rule, matches: list[Match], options_so_far: list[Options]
) -> None:
    """Raise if a rule would set nothing new.

    `options_so_far` has what earlier rules have set, for each parameter that this one picks.
    """
    if not matches:  # the selector may match nothing, as `optional(...)` does
        return
    # `layer_decay` makes a rule for the head, say, which the user may override with an earlier one.
    if isinstance(rule.options, OverridableOptions):
        return
    # This is also True if the rule picks no parameters, or has no options.
    sets_nothing_new = all(rule.options.keys() <= options.keys() for options in options_so_far)
    if not sets_nothing_new:
        return
    if not options_so_far:
        why = "it has no parameters. Give it some"
    elif not rule.options:
        why = "it has no options. Give it some"
    else:
        why = f"earlier rules set {listing(rule.options)} for all that it picks. Put it before them"
    label = ", ".join(describe(match.selector) for match in matches[:3])
    raise FreezableError(f"The rule for {label} has no effect: {why}, or remove it.")


def _group_by_options(
    params: Mapping[str, Tensor], options_by_id: dict[int, Options]
) -> list[Group]:
    """One group for each distinct set of options, in the order of their first parameters."""
    groups: dict[Hashable, Group] = {}
    for name, param in params.items():
        options = options_by_id[id(param)]
        group = groups.setdefault(_as_key(options), {"params": [], "param_names": [], **options})
        group["params"].append(param)
        group["param_names"].append(name)
    return list(groups.values())


def _checked_rules(rules: Rules) -> list[_Rule]:
    """The user's rules as a list. Anything but a mapping or an iterable of pairs is refused."""
    pairs: Iterable[object]
    if isinstance(rules, Mapping):
        pairs = rules.items()
    elif isinstance(rules, Iterable):
        pairs = rules
    else:
        pairs = [rules]  # `_checked_rule` refuses it, and says what rules look like
    return [_checked_rule(rule) for rule in pairs]


def _checked_rule(rule: object) -> _Rule:
    """Refuse anything but a pair of a selector and its options."""
    match rule:
        case (selector, Mapping() as options) if all(isinstance(key, str) for key in options):
            reserved = sorted(options.keys() & {"params", "param_names"})
            if reserved:
                raise FreezableError(
                    f"A rule cannot set {listing(reserved)}: its selector decides that. Write "
                    "rules as {'head': {'lr': 1e-3}}."
                )
            return _Rule(selector, options)
        case _:
            raise TypeError(
                "Each rule is a selector with a dict of options, as in {'head': {'lr': 1e-3}} "
                "or [('head', {'lr': 1e-3})]."
            )


def _as_key(value: object) -> Hashable:
    """Turn a dict of options, or one value in it, into a key that is equal for equal options."""
    if isinstance(value, Mapping):
        return frozenset((name, _as_key(item)) for name, item in value.items())
    if isinstance(value, list | tuple):
        return tuple(map(_as_key, value))
    if isinstance(value, Hashable) and not isinstance(value, Tensor):
        return value
    # Compare by identity, since the value is unhashable, or is a tensor, whose `==` is elementwise.
    # The function `id` is only a tag here, which keeps the key from equalling a numeric option.
    return id, id(value)


def params_with_groups(optimizer: Optimizer) -> list[tuple[Tensor, Group]]:
    """Each tensor that the optimizer was given, with its group."""
    return [(param, group) for group in optimizer.param_groups for param in group["params"]]


def with_wrapped_optimizers(optimizers: Iterable[Optimizer]) -> list[Optimizer]:
    """These optimizers, and every optimizer that one of them wraps in an attribute."""
    found = list(optimizers)
    for optimizer in found:  # the list grows, so wrappers of wrappers are opened too
        inner = [value for value in vars(optimizer).values() if isinstance(value, Optimizer)]
        found += [wrapped for wrapped in inner if wrapped not in found]
    return found


def model_params_behind(tensor: Tensor) -> list[Tensor]:
    """The model's parameters that a tensor stands for: itself, or the parts of a flat vector."""
    # Only the flat vector that `flatten_params` makes has this method.
    list_parts = getattr(tensor, "_model_params_behind", None)
    if list_parts is None:
        return [tensor]
    return list(list_parts())


@extension_point
def originals_of_copies_in(optimizer: Optimizer) -> Mapping[Tensor, Tensor]:
    """Map each copy of a parameter in the optimizer's groups to the model's own parameter.

    This body is the default, for an optimizer without copies. Our torchao integration registers an
    implementation for `CPUOffloadOptimizer`, which keeps copies on the host.
    """
    return {}


def model_params_in_groups_of(*optimizers: Optimizer) -> dict[Tensor, Group]:
    """Map each model parameter that these optimizers have in a group to that group.

    If a group has a flat vector or a copy, the model's parameters behind that tensor are listed.
    """
    originals: dict[Tensor, Tensor] = {}
    # A trainer may wrap an optimizer that keeps copies. The wrapper's groups then have the copies,
    # but only the inner optimizer knows their originals.
    for optimizer in with_wrapped_optimizers(optimizers):
        originals.update(originals_of_copies_in(optimizer))
    groups: dict[Tensor, Group] = {}
    for optimizer in optimizers:
        for given, group in params_with_groups(optimizer):
            for part in model_params_behind(originals.get(given, given)):
                groups[part] = group
    return groups
