"""Saving only what fine-tuning has changed."""

import copy
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from .._digest import digest
from .._errors import FreezableError, listing
from .._paths import Paths
from .._tree import Tree
from ._source import Source, read_weights, state_of, whole


def _state(module: nn.Module) -> dict[str, Any]:
    state = state_of(module).values
    tensors = {name: value for name, value in state.items() if isinstance(value, Tensor)}
    if empty := [name for name, t in tensors.items() if nn.parameter.is_lazy(t) or t.is_meta]:
        raise FreezableError(
            f"{listing(empty)} have no values to compare, being lazy or on the meta device. Run a "
            "forward pass or load the weights first."
        )
    return state


def fingerprint(module: nn.Module) -> dict[str, str]:
    """Hash every entry of the model's `state_dict`, as a base for `changed_state_dict`.

    >>> base = freezable.fingerprint(model)
    >>> len(base["head.weight"])
    32

    A hash covers dtype, shape and bits, and is the same on any device and in any process.
    """
    return {name: digest(whole(value)) for name, value in _state(module).items()}


def changed_state_dict(module: nn.Module, base: Source) -> dict[str, Tensor]:
    """Return a copy of each parameter and buffer that differs from `base` or is absent from it.

    >>> base = freezable.fingerprint(model)
    >>> _ = nn.init.ones_(model.head.bias)
    >>> list(freezable.changed_state_dict(model, base))
    ['head.bias']

    It goes by values, not flags, so it includes statistics that moved and layers that were trained
    and frozen again. Apply it with `load_weights(model, changes, allow_missing="*")`.

    Args:
        module: Any module.
        base: An earlier `fingerprint`, or any source that `load_weights` reads.
    """
    state = _state(module)
    paths = Paths.of_tree(Tree(module), buffers=True)
    is_fingerprint = isinstance(base, Mapping) and all(isinstance(v, str) for v in base.values())
    old: Mapping[str, Any] = base if is_fingerprint else read_weights(base, paths).values  # type: ignore[assignment]

    changes: dict[str, Any] = {}
    done: set[str] = set()
    for name, value in state.items():
        if name in done:
            continue
        # Tied names change together and share one copy. The base needs only one of them.
        tied = (
            paths.names_of(paths.objects[paths.by_name[name]]) if name in paths.by_name else [name]
        )
        done.update(tied)
        value = whole(value)
        before = {old[n] if is_fingerprint else _as_loaded(old[n], value) for n in tied if n in old}
        if before != {digest(value)}:
            kept = value.detach().clone() if isinstance(value, Tensor) else copy.deepcopy(value)
            changes.update(dict.fromkeys(tied, kept))
    return {name: changes[name] for name in state if name in changes}


def _as_loaded(old: object, new: object) -> str:
    """The digest that `old` would have after `load_weights` has converted it."""
    old = whole(old)
    if isinstance(old, Tensor) and isinstance(new, Tensor):
        old = old.to(new.dtype) if old.is_floating_point() and new.is_floating_point() else old
    return digest(old)
