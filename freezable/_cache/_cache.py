"""The public call, and its handle, which decides between serving and computing."""

import collections
import contextlib
import functools
import inspect
import os
import weakref
from collections.abc import Callable, Container
from typing import Any

import torch
from torch import nn

from .._errors import FreezableError, check_type, listing, warn, warn_once
from .._hooks import Handle, on_remove
from .._model._paths import Paths
from .._model._tree import Tree
from .._modes._table import known
from .._overrides import AfterNextCall, Override, without_overrides
from .._select import Selector, find_layers
from .._state._listeners import Change, listener
from .._state._transaction import on_rollback, transaction
from .._torch._autograd import is_transformed
from .._torch._modules import REPLICATE
from ._call import Call, Part
from ._layers import Bound, Layers
from ._lookup import Lookup
from ._reasons import Bypass, Obstacle
from ._store import MIN_BYTES, Store

#: After this many calls that have all passed a cache by, the user is warned.
_PATIENCE = 100
_caches: "weakref.WeakKeyDictionary[OutputCache, weakref.ref[nn.Module]]" = (
    weakref.WeakKeyDictionary()
)


@transaction
def cache_outputs(
    module: nn.Module,
    *,
    layers: Selector | None = None,
    mask: str | None = None,
    check: bool = True,
    max_bytes: int = 2**32,
    path: str | os.PathLike[str] | None = None,
) -> "OutputCache":
    """Let a frozen module, or the frozen lower layers of one, compute each sample once.

    >>> _ = freezable.freeze(model, "encoder")
    >>> cache = freezable.cache_outputs(model.encoder)
    >>> data = torch.randn(12, 4)
    >>> for epoch in range(3):
    ...     for batch in torch.randperm(12).split(4):
    ...         model(data[batch]).sum().backward()
    >>> cache.hits, cache.misses
    (24, 12)

    A sample is one index of the first dimension of the tensor arguments. Each call also runs one
    kept sample. If the operations that this runs, the tensors that they read or the module's plain
    attributes have changed, the call misses. A change in a Python branch that the kept sample does
    not take may go unnoticed.

    While the cached part trains or is in training mode, or an input requires a gradient, calls just
    compute. A part that mixes samples, draws random numbers, has side effects or has forward hooks
    inside it gets a warning, and is not cached. Copies and pickles of the model have no cache.

    Args:
        module: The part to cache, or with `layers` the module that runs them. Only calls of its
            `forward` are answered.
        layers: A module that lists layers, or several layers that run one after another. The frozen
            ones at the start are cached as one. All that runs before them must be frozen too.
        mask: The name of an argument of shape (batch, length) that is zero for padding. A sample
            then hits whatever padding follows it. Outputs at masked positions may be zeros, so
            nothing must read them.
        check: False promises that nothing changes until the part is unfrozen. Hits then run no
            sample and need no weights, which may move to the CPU or the meta device.
        max_bytes: The most that the cache holds, in the CPU's memory or in the file. Once it is
            full, only entries from other weights or attributes make room.
        path: A file to keep the cache in, which later runs and the ranks of one machine share. It
            also holds the kept sample, which is one of your inputs.

    Returns:
        A handle, whose `hits` and `misses` count samples. Printing it shows why calls were not
        cached. Its `remove()`, or the end of its `with` block, restores the module and frees the
        memory. A file stays.
    """
    tree = Tree(module)
    module, named = tree.root, []
    check_type("mask", mask, str, type(None))
    check_type("check", check, bool)
    check_type("max_bytes", max_bytes, int)
    check_type("path", path, str, os.PathLike, type(None))
    if max_bytes < MIN_BYTES:
        raise FreezableError(
            f"max_bytes={max_bytes} leaves no room for any entry. It counts bytes, not samples: "
            f"pass at least {MIN_BYTES}, or 2**30 for a gibibyte."
        )
    if layers is not None:
        paths = Paths.of_tree(tree)
        named = [paths.objects[i] for i in find_layers(paths, layers, "cache_outputs()")]
    for one in (module, *named):
        has_none = type(one).forward is nn.Module.forward and "forward" not in vars(one)
        if has_none or isinstance(one, torch.jit.ScriptModule):
            raise FreezableError(
                f"A {type(one).__name__} has no forward() in Python to answer. Cache the module "
                "that it was scripted from, or name a list in layers= of the module that runs it."
            )
    read_mask = _reader(module, mask)
    store = Store(None if path is None else os.path.abspath(path), max_bytes)
    cache = OutputCache(module, Layers(named), read_mask, Lookup(store, check))
    on_rollback(cache.remove)
    forwards = [functools.partial(cache._layers.forward, i) for i in range(len(named))]
    for one, forward in zip([module, *named], [cache._forward, *forwards]):
        for override in (
            Override(one, "forward", forward),
            Override(one, REPLICATE, cache._replicate),
        ):
            on_remove(cache, override.remove_if_alive)
            override.install(one)
    if isinstance(module, nn.Sequential) and len(module):
        on_remove(cache, weakref.finalize(module, _warn_of_slice, weakref.ref(module[0])).detach)
    return cache


def _reader(module: nn.Module, name: str | None) -> Callable[[Bound], object]:
    """A function that finds the argument with this name in a call."""
    if name is None:
        return lambda _: None
    formals = inspect.signature(module.forward).parameters
    if name not in formals:
        raise FreezableError(
            f"mask={name!r} is no argument of {type(module).__name__}.forward(), which takes "
            f"{listing(formals, None)}. Name the one that is zero for padding."
        )
    names = list(formals)
    return lambda call: (dict(zip(names, call.args)) | call.keywords).get(name)


def _warn_of_slice(first: Callable[[], nn.Module | None]) -> None:
    """A `Sequential` is being freed. If its first layer still runs, it was a slice of another."""
    message = (
        "cache_outputs was given a Sequential that has since been freed, such as the slice "
        "model[:2], so nothing is cached. Name the layers instead: cache_outputs(model, layers='0, 1')."
    )
    if (layer := first()) is not None:
        AfterNextCall(layer, "forward", lambda _: warn(message)).install(layer)


def caches_on(modules: Container[nn.Module]) -> dict["OutputCache", nn.Module]:
    found = {cache: ref() for cache, ref in _caches.items()}
    return {cache: m for cache, m in found.items() if m is not None and m in modules}


@listener
def _notice_releases(change: Change) -> None:
    for cache, ref in list(_caches.items()):
        if (module := ref()) is not None:
            cache._lookup.notice_release(module)


class OutputCache(Handle):
    """The handle of `cache_outputs`. `hits` and `misses` count samples."""

    def __init__(
        self,
        module: nn.Module,
        layers: Layers,
        read_mask: Callable[[Bound], object],
        lookup: Lookup,
    ) -> None:
        super().__init__()
        self.hits = self.misses = 0
        self._name, self._layers, self._read_mask = type(module).__name__, layers, read_mask
        self._lookup = lookup
        #: How many calls have passed the cache by, for each reason.
        self._bypasses: collections.Counter[str] = collections.Counter()
        self._calls = 0
        self._unpadded: set[bytes] = set()
        _caches[self] = weakref.ref(module)
        on_remove(self, lookup.store.close)
        on_remove(self, _caches.pop, self)

    def __repr__(self) -> str:
        counts = f"{self.hits:,} hits, {self.misses:,} misses, {self._lookup.store.size():,} bytes"
        notes = [f"; {n:,} calls passed it by because {why}" for why, n in self._bypasses.items()]
        never = "" if self._calls else "; no call of forward() has reached it"
        return f"<cache of {self._name}: {counts}{''.join(notes)}{never}>"

    def __reduce__(self) -> tuple[Any, ...]:
        """The idle handle of a copied model has these counts too."""
        return *super().__reduce__(), {"hits": 0, "misses": 0}

    def _forward(
        self, module: nn.Module, original: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        # Another library may wrap our `forward`, and go on calling it after `remove()`.
        if torch.compiler.is_compiling() or self not in _caches:
            return original(*args, **kwargs)
        self._calls += 1
        forward, call = functools.partial(original, *args, **kwargs), None
        try:
            self._lookup.notice_release(module)
            if is_transformed():
                raise Bypass("a tracer, a dispatch mode or torch.func was watching")
            call = Call(
                forward, self._frozen_part(module), self._read_mask(forward), self._unpadded
            )
            answer = self._lookup.answer(module, call)
        except Bypass as reason:
            self._note(str(reason), isinstance(reason, Obstacle))
            self._lookup.check_has_weights(module, forward, str(reason))
        else:
            self.hits += answer.hits
            self.misses += call.inputs.size - answer.hits
            if answer.trouble:
                self._note(*answer.trouble)
            if not call.returned:
                result, has_run = call.serve(answer.rows, answer.like)
                if has_run:
                    self._note("the outputs of the skipped layers were read", False)
                return result
        return call.returned[0] if call and call.returned else forward()

    def _frozen_part(self, module: nn.Module) -> Part:
        """The quick look, which is all that a module pays while it trains."""
        depth, modules, reason = 0, [], "a layer was replaced"
        for layer in [ref() for ref in self._layers.refs] or [module]:
            if layer is None or (reason := _why_live(tree := Tree(layer))):
                break
            depth += 1
            modules += tree.modules
        if not depth:
            raise Bypass(reason)
        return Part(self._layers, depth, modules)

    def _replicate(self, module: nn.Module, original: Callable[[], nn.Module]) -> nn.Module:
        """A replica on another device must run its own weights, so it gets no cache."""
        replica = original()
        for name in ("forward", REPLICATE):
            if (method := without_overrides(vars(replica).pop(name, None))) is not None:
                vars(replica)[name] = method
        if self in caches_on([module]):
            self._calls += 1
            self._note("DataParallel ran a replica", False)
        return replica

    def _note(self, reason: str, warns: bool) -> None:
        self._bypasses[reason.partition(". ")[0]] += 1
        if warns:
            message = f"cache_outputs does not cache this {self._name}, because {reason}."
            warn_once([self], reason, message)
        elif self._bypasses[reason] == self._calls == _PATIENCE:
            warn(
                f"cache_outputs has saved nothing in {_PATIENCE} calls of this {self._name}, because "
                f"{reason}. It caches only what is frozen and in eval mode. If just the lower layers "
                "are, name the layers in layers=."
            )


def _why_live(tree: Tree) -> str:
    if any(param.requires_grad for _, _, param in tree.slots):
        return "a parameter requires a gradient"
    for part in tree.modules:
        if part.training and not known(type(part)).keeps_mode:
            return f"a {type(part).__name__} is in training mode"
    return ""
