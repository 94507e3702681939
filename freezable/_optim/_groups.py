"""`param_groups`: optimizer groups from rules."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from .._errors import FreezableError, check_type, listing, warn
from .._model._paths import Paths
from .._model._tree import Tree
from .._select import Selection, Selector, covered, describe
from .._state._grad_map import require_records
from .._state._lock import LOCK
from .._state._record import lasting_flag
from ._options import warn_of_near_misses, with_numbers

Rules = Mapping[Any, Mapping[str, Any]] | Iterable[tuple[Selector, Mapping[str, Any]]]


class Fallback(dict[str, Any]):
    """Options that `layer_decay` adds unasked. It is no error if earlier rules set them all."""

    #: The modules that get this rate only because of where they were registered, and their rate.
    misplaced: Sequence[nn.Module] = ()
    right_lr = 0.0


def param_groups(
    module: nn.Module, rules: Rules = (), *, trainable_only: bool = False
) -> list[dict[str, Any]]:
    """Build an optimizer's parameter groups from rules.

    >>> rules = {"head": {"lr": 1e-2}, "*.bias": {"weight_decay": 0.0}}
    >>> optimizer = torch.optim.AdamW(freezable.param_groups(model, rules), lr=1e-4)
    >>> [(g["param_names"], g["lr"], g["weight_decay"]) for g in optimizer.param_groups[2:]]
    [(['head.weight'], 0.01, 0.01), (['head.bias'], 0.01, 0.0)]

    There is one group for each distinct set of options, in the order of their first parameters.

    Args:
        module: Any module.
        rules: Selectors with their options, as a mapping or as pairs. For each option of each
            parameter, the first rule that sets it wins. Torch's numeric options may be strings,
            as YAML leaves `1e-3`.
        trainable_only: Leave frozen parameters out. By default they are in, at no cost, so that a
            later `unfreeze` changes nothing about the optimizer, its scheduler or its checkpoints.
    """
    check_type("trainable_only", trainable_only, bool)
    tree = Tree(module)
    with LOCK:
        require_records(tree)
        paths = Paths.of_tree(tree)
        params = {n: p for n, p in paths.tensors().items() if not trainable_only or lasting_flag(p)}

    chosen: dict[int, dict[str, Any]] = {id(param): {} for param in tree.params}
    pairs = _checked(rules)
    for selector, options in pairs:
        matches = Selection(paths, [selector]).included
        reached = (paths.objects[i] for i in covered(paths, matches))
        targets = [chosen[id(entry)] for entry in reached if isinstance(entry, Tensor)]
        is_idle = all(options.keys() <= target.keys() for target in targets)
        if matches and is_idle and not isinstance(options, Fallback):
            why = f"earlier rules set {listing(options)} for all that it picks. Put it before them"
            if not targets or not options:
                why = f"it has no {'options' if targets else 'parameters'}. Give it some"
            label = ", ".join(describe(found.selector) for found in matches[:3])
            raise FreezableError(f"The rule for {label} decides nothing: {why}, or remove it.")
        if isinstance(options, Fallback) and options.misplaced:
            open_to_it = {p for p in params.values() if "lr" not in chosen[id(p)]}
            _warn_of_misplaced(paths, options, open_to_it)
        for option, written in options.items():
            value = with_numbers(option, written)
            for target in targets:
                target.setdefault(option, value)
    warn_of_near_misses({option: None for _, options in pairs for option in options})

    groups: dict[Hashable, dict[str, Any]] = {}
    for name, param in params.items():
        options = chosen[id(param)]
        group = groups.setdefault(_key(options), {"params": [], "param_names": [], **options})
        group["params"].append(param)
        group["param_names"].append(name)
    return list(groups.values())


def _warn_of_misplaced(paths: Paths, options: Fallback, open_to_it: set[nn.Parameter]) -> None:
    parts = [part for part in options.misplaced if not open_to_it.isdisjoint(part.parameters())]
    if names := [paths.name_of(part) for part in parts if "lr" in options]:
        rule = f"({', '.join(names)!r}, {{'lr': {options.right_lr:.12g}}})"
        warn(
            f"layer_decay() gives {listing(names)} the rate {options['lr']:.3g}, because the model "
            "registers them on the other side of its layers from where they run. To correct that, "
            f"put the rule {rule} before its rules. A run that resumes an optimizer saved without "
            "that rule must go on without it."
        )


def _checked(rules: Rules) -> list[tuple[object, Mapping[str, Any]]]:
    pairs = rules.items() if isinstance(rules, Mapping) else rules
    checked: list[tuple[object, Mapping[str, Any]]] = []
    for rule in pairs if isinstance(pairs, Iterable) else [pairs]:
        match rule:
            case (selector, Mapping() as options) if all(isinstance(key, str) for key in options):
                if reserved := sorted(options.keys() & {"params", "param_names"}):
                    raise FreezableError(
                        f"A rule cannot set {listing(reserved)}: its selector decides that. Write "
                        "rules as {'head': {'lr': 1e-3}}."
                    )
                checked.append((selector, options))
            case _:
                raise TypeError(
                    "Each rule is a selector with a dict of options, as in {'head': {'lr': 1e-3}} "
                    "or [('head', {'lr': 1e-3})]."
                )
    return checked


def _key(value: object) -> Hashable:
    """Equal for equal options. Tensors and other unhashable values go by identity."""
    if isinstance(value, Mapping):
        return frozenset((name, _key(item)) for name, item in value.items())
    if isinstance(value, list | tuple):
        return tuple(map(_key, value))
    return (
        value if isinstance(value, Hashable) and not isinstance(value, Tensor) else (id, id(value))
    )
