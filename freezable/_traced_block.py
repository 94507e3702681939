"""`as_frozen` where flags cannot change: under a compiler, and inside `functional_call`.

This block puts detached tensors in the parameters' places. `torch.compile` traces all of it, and
so guards on the model's structure; that is why it keeps to plain lists and loops, and shares only
the matching of names with the eager block.
"""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from ._errors import FreezableError
from ._internals._wrappers import constant_when_compiled
from ._modes import overrides
from ._paths import Paths, join
from ._select import match, no_match
from ._tree import own_buffers, own_modules, own_parameters, present, unwrap

Entries = list[tuple[str, Any]]


def open_detached(
    roots: list[nn.Module], include: Sequence[object], exclude: object, eval: bool
) -> Callable[[], None]:
    walks = [_walk(root, "") for root in roots]
    direct, inside = _pick(walks, _singles(include), False)
    _, outside = _pick(walks, _singles(exclude), True)
    if not include:
        direct = [entries[0][1] for entries in walks]
        inside = [entry for entries in walks for _, entry in entries]
    selected = {id(entry) for entry in inside} - {id(entry) for entry in outside}
    picked = {id(entry) for entry in direct}

    params, modes, held = [], [], []
    for entries in walks:
        for _, module in entries:
            if isinstance(module, nn.Module):
                modes.append((module, module.training))
                for name, param in present(own_parameters(module)).items():
                    if id(param) in selected:
                        params.append((module, name, param))
        if eval:
            held += _held(entries[0][1], selected, picked, False)
    held = [module for module in held if module.training]
    told = [module for module in held if _overrides(type(module))]
    restored = modes if told else [(module, True) for module in held]
    _set_modes(told, False, restored + [(module, False) for module in held])
    for module, name, param in params:
        own_parameters(module)[name] = param.detach()

    def close() -> None:
        for module, name, param in params:
            own_parameters(module)[name] = param
        _set_modes(told, True, restored)

    if any(getattr(module, name).requires_grad for module, name, _ in params):
        close()
        raise FreezableError(
            "as_frozen() cannot detach these parameters, because their modules do not look them "
            "up afresh. Export with strict=False, or freeze() them before tracing."
        )
    return close


def _set_modes(told: list[nn.Module], mode: bool, flags: list[tuple[nn.Module, bool]]) -> None:
    """Tell the modules that override `train`, then put right what that did to their children."""
    for module in told:
        module.train(mode)
    for module, flag in flags:
        module.training = flag


@constant_when_compiled
def _overrides(cls: type[nn.Module]) -> bool:
    return overrides(cls)


def _children(module: nn.Module) -> Entries:
    return [(name, unwrap(child)) for name, child in present(own_modules(module)).items()]


def _walk(module: nn.Module, path: str) -> Entries:
    module = unwrap(module)
    entries: Entries = [(path, module)]
    entries += [(join(path, name), p) for name, p in present(own_parameters(module)).items()]
    for name, child in _children(module):
        entries += _walk(child, join(path, name))
    return entries


def _singles(selector: Any) -> list[Any]:
    if isinstance(selector, (str, nn.Module, Tensor, type)) or not isinstance(selector, Iterable):
        return [selector]
    members = selector.values() if isinstance(selector, Mapping) else selector
    return [single for member in members for single in _singles(member)]


def _pick(
    walks: list[Entries], selectors: list[Any], may_be_outside: bool
) -> tuple[list[Any], list[Any]]:
    """What the selectors hit, and everything under that."""
    hits, under = [], []
    for selector in selectors:
        found = []
        for entries in walks:
            found += _hits(entries, selector)
        if isinstance(selector, nn.Module) and not found:  # a slice, or an excluded outsider
            found = [child for _, child in _children(selector)]
            found += list(present(own_parameters(selector)).values())
        elif not found and not (may_be_outside and isinstance(selector, Tensor)):
            if isinstance(selector, str):
                _refuse(selector, *[path for path, _ in walks[0]])
            raise FreezableError("A selector of as_frozen() matches nothing in the model.")
        for hit in found:
            hits.append(hit)
            under += [e for _, e in _walk(hit, "")] if isinstance(hit, nn.Module) else [hit]
    return hits, under


def _hits(entries: Entries, selector: Any) -> list[Any]:
    if isinstance(selector, (nn.Module, Tensor)):
        return [entry for _, entry in entries if entry is selector]
    if isinstance(selector, type):
        return [entry for _, entry in entries if isinstance(entry, selector)]
    if isinstance(selector, (str, re.Pattern)):
        flags = _match_names(selector, *[path for path, _ in entries])
        return [entry for (_, entry), flag in zip(entries, flags) if flag]
    return [p for path, p in entries if isinstance(p, Tensor) and selector(path, p)]


@constant_when_compiled
def _match_names(selector: object, *names: str) -> tuple[bool, ...]:
    paths = Paths.of_names(dict.fromkeys(names))
    hits = {paths.names[i] for i in match(paths, selector).hits}
    return tuple(name in hits for name in names)


@constant_when_compiled
def _refuse(selector: str, *names: str) -> None:
    raise no_match(Paths.of_names(dict.fromkeys(names)), selector)


def _held(
    module: nn.Module, selected: set[int], picked: set[int], parent_held: bool
) -> list[nn.Module]:
    """The modules to hold in eval mode, by the rules in `_modes`."""
    params = list(module.parameters())
    if params:
        chosen = id(module) in selected or len(present(own_parameters(module))) > 0
        off = [id(param) in selected for param in params]
        held = chosen and any(off) and all(o or not p.requires_grad for o, p in zip(off, params))
    else:
        reason = parent_held or id(module) in picked or len(present(own_buffers(module))) > 0
        held = id(module) in selected and reason
    spared = isinstance(module, nn.TransformerEncoderLayer)  # its flag only opens a fast path
    found = [module] if held and not spared else []
    for _, child in _children(module):
        found += _held(child, selected, picked, held)
    return found
