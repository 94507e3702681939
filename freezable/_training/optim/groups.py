"""An optimizer's parameter groups: building them from rules, and reading them."""

import difflib
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from torch import Tensor, nn
from torch.optim import Optimizer

from ..._core.grad_map import require_records
from ..._core.record import lasting_flag
from ..._core.transaction import LOCK
from ..._errors import FreezableError, check_type, listing, warn
from ..._selectors import Selection, Selector, covered, describe
from ..._torch.paths import Paths
from ..._torch.questions import Question
from ..._torch.tree import Tree
from .keep_still import keep_frozen_still

Rules = Mapping[Any, Mapping[str, Any]] | Iterable[tuple[Selector, Mapping[str, Any]]]


class Fallback(dict[str, Any]):
    """Options that `layer_decay` adds unasked. It is no error if earlier rules set them all."""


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
            raise FreezableError(f"The rule for {label} has no effect: {why}, or remove it.")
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
    if not trainable_only:
        keep_frozen_still(tree.modules)
    return list(groups.values())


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


#: The options of torch's optimizers that are floats, or tuples of them.
_NUMERIC = (
    *("lr", "weight_decay", "momentum", "betas", "eps", "dampening", "alpha", "rho", "lr_decay"),
    *("initial_accumulator_value", "lambd", "t0", "momentum_decay", "etas", "step_sizes", "d"),
    *("beta2_decay", "ns_coefficients", "tolerance_grad", "tolerance_change", "initial_lr"),
)
_SPELLINGS = {name: name for name in _NUMERIC} | {
    "learning_rate": "lr",
    "wd": "weight_decay",
    "epsilon": "eps",
}


def with_numbers(option: str, value: Any) -> Any:
    """The value of an option, with floats for the strings that YAML makes of `1e-3`."""
    if option not in _NUMERIC:
        return value
    if isinstance(value, str):
        return number(option, value)
    if isinstance(value, Sequence) and any(isinstance(item, str) for item in value):
        return tuple(with_numbers(option, item) for item in value)
    return value


def number(option: str, text: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise FreezableError(
            f"`{option}` is {text!r}, which is not a number. Write one such as 1e-3, or several as "
            "a list, [0.9, 0.99]."
        ) from None


def warn_of_near_misses(options: Collection[str]) -> None:
    for option in options:
        if meant := _meant(option):
            warn(
                f"A rule sets {option!r}, which torch's optimizers ignore. Did you mean {meant!r}? "
                "If your own code reads it, set it on the groups that param_groups() returns."
            )


def _meant(option: str) -> str | None:
    # Other libraries' optimizers number their options: `beta1`, `momentum2`.
    if option in _NUMERIC or option[-1:].isdigit():
        return None
    name = option.lower()
    near = [spelling for spelling in _SPELLINGS if sorted(spelling) == sorted(name)]
    near += difflib.get_close_matches(name, _SPELLINGS, n=1, cutoff=0.87)
    return _SPELLINGS[near[0]] if near else None


Group: TypeAlias = dict[str, Any]


def params_with_groups(optimizer: Optimizer) -> list[tuple[Tensor, Group]]:
    """Each tensor that the optimizer was given, with its group."""
    return [(param, group) for group in optimizer.param_groups for param in group["params"]]


def with_inner(optimizers: Iterable[Optimizer]) -> list[Optimizer]:
    """These optimizers, and those that they wrap."""
    found = list(optimizers)
    for optimizer in found:
        found += [v for v in vars(optimizer).values() if isinstance(v, Optimizer) if v not in found]
    return found


def parts_of(held: Tensor) -> list[Tensor]:
    """The model's parameters that a tensor stands for: itself, or the parts of a flat vector."""
    parts = getattr(held, "_linked_parameters", None)
    return [held] if parts is None else list(parts())


@Question
def originals_in(optimizer: Optimizer) -> Mapping[Tensor, Tensor]:
    """If an optimizer has copies in its groups, the parameter that each of them stands for."""
    return {}


def trained_by(*optimizers: Optimizer) -> dict[Tensor, Group]:
    """Each parameter of a model that these optimizers step, with its group."""
    originals: dict[Tensor, Tensor] = {}
    for optimizer in with_inner(optimizers):  # a trainer's wrapper shows the inner one's groups
        originals.update(originals_in(optimizer))
    groups: dict[Tensor, Group] = {}
    for optimizer in optimizers:
        for held, group in params_with_groups(optimizer):
            for part in parts_of(originals.get(held, held)):
                groups[part] = group
    return groups
