"""`cache_outputs`, and its handle, which stands in front of the module's `forward`.

The handle offers each call to a `Lookup`. If that raises a `Bypass`, the call is computed as if
there were no cache, and the handle counts the reason.
"""

import collections
import inspect
import os
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from ..._core.listeners import Change, listener
from ..._core.transaction import on_rollback, transaction
from ..._errors import FreezableError, check_type, listing, warn, warn_once
from ..._selectors import Selector, find_layers
from ..._torch.hooks import Handle, on_remove
from ..._torch.overrides import AfterNextCall, Override, without_overrides
from ..._torch.paths import Paths
from ..._torch.private.modules import REPLICATE
from ..._torch.tree import Tree
from .call import Call
from .layers import BoundForward, Layers
from .lookup import Answer, Lookup
from .padding import PaddingTracker
from .reasons import CALLS_BEFORE_WARNING, Bypass, BypassWithWarning
from .store import MIN_BYTES, Store

#: Each cache that is on, with a weak reference to its module.
CACHES: "weakref.WeakKeyDictionary[OutputCache, Any]" = weakref.WeakKeyDictionary()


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
    """Let a frozen module, or the frozen lower layers of one, compute each sample only once.

    >>> _ = freezable.freeze(model, "encoder")
    >>> cache = freezable.cache_outputs(model.encoder)
    >>> data = torch.randn(12, 4)
    >>> for epoch in range(3):
    ...     for batch in torch.randperm(12).split(4):
    ...         model(data[batch]).sum().backward()
    >>> cache.hits, cache.misses
    (24, 12)

    A sample is one index of the first dimension of the tensor arguments.

    To notice changes, the cache keeps one of your samples and runs it in each call. If the
    operations of that run, the tensors that they read or the module's plain attributes have
    changed, the outputs are computed anew. A change in a Python branch that the kept sample does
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
            is then found in the cache however much padding follows it, and its output has zeros at
            the masked positions. Batches with padding are computed until a backward pass has shown
            that the loss does not read those positions. A frozen module that only runs under
            `no_grad` has no backward pass, so there you promise that nothing reads them.
        check: Pass False to promise that nothing changes until the part is unfrozen. Hits then do
            not run the kept sample. After the first call, a hit needs no weights, so you may move
            the weights to the CPU or the meta device.
        max_bytes: The most that the cache holds, in the CPU's memory or in the file. Once it is
            full, it deletes outputs that were computed with other weights or attributes than the
            present ones. If there are none, new outputs are not stored.
        path: A file to keep the cache in, which later runs and the ranks of one machine share. It
            also holds the kept sample, which is one of your inputs.

    Returns:
        A handle, whose `hits` and `misses` count samples. Printing it shows why calls were not
        cached. Its `remove()`, or the end of its `with` statement, restores the module and frees
        the memory. A file stays.

    Raises:
        FreezableError: If the module or a layer has no `forward` in Python, `mask` is none of the
            arguments of `forward`, `max_bytes` is too small for an empty cache, or `path` cannot be
            opened as a cache.
    """
    module = Tree(module).root  # the module inside any wrapper, such as DDP
    check_type("check", check, bool)
    check_type("max_bytes", max_bytes, int)
    check_type("path", path, str, os.PathLike, type(None))
    if max_bytes < MIN_BYTES:
        raise FreezableError(f"max_bytes counts bytes, not samples. Pass at least {MIN_BYTES}.")
    named_layers = [] if layers is None else _layers_in(Paths.of_tree(Tree(module)), layers)
    for part in (module, *named_layers):
        _check_has_forward(part)
    if mask is not None:
        _check_is_argument(mask, module)

    store = Store(None if path is None else os.path.abspath(path), max_bytes)
    cache = OutputCache(module, named_layers, mask, Lookup(store, check=check))
    on_rollback(cache.remove)
    _override_forward(cache, module, cache._forward)
    # With `layers=`, the module's own `forward` still runs on a hit. So each layer gets an override
    # too, by which the cache can skip that layer.
    for number, layer in enumerate(named_layers):
        _override_forward(cache, layer, partial(cache._layers.forward_of_layer, number))
    _warn_later_if_slice(cache, module)
    return cache


def _check_has_forward(module: nn.Module) -> None:
    is_scripted = isinstance(module, torch.jit.ScriptModule)
    if is_scripted or _inherits_default_forward(module):
        raise FreezableError(
            f"A {type(module).__name__} has no forward() in Python. For a list of layers, cache "
            "the module that runs it, and pass the list as layers=. For a scripted module, cache "
            "the one that it was scripted from."
        )


def _inherits_default_forward(module: nn.Module) -> bool:
    """Whether the module has only `nn.Module.forward`, which raises. A `ModuleList` is such."""
    return vars(module).get("forward", type(module).forward) is nn.Module.forward


def _check_is_argument(mask: str, module: nn.Module) -> None:
    names = inspect.signature(module.forward).parameters
    if mask not in names:
        raise FreezableError(f"mask={mask!r} is none of forward()'s arguments, {listing(names)}.")


def _override_forward(cache: "OutputCache", module: nn.Module, forward: Callable[..., Any]) -> None:
    """Send the module's calls to `forward`, until the cache is removed.

    The method named `REPLICATE` is overridden too. `DataParallel` copies a module with that method,
    and the copies would otherwise get the cache's `forward`.
    """
    methods: dict[str, Callable[..., Any]] = {"forward": forward, REPLICATE: cache._replicate}
    for name, method in methods.items():
        override = Override(module, name, method)
        on_remove(cache, override.remove_if_alive)
        override.install(module)


def _layers_in(paths: Paths, layers: Selector) -> list[nn.Module]:
    """The modules that `layers=` selects, in model order.

    `find_layers` leaves out modules with no parameters, such as a ReLU. But a `Sequential` runs all
    its children, so there every child between the first and the last layer is added.
    """
    indices = find_layers(paths, layers, "cache_outputs()")  # into the lists of `paths`
    first, last = indices[0], indices[-1]
    parent = paths.parents[first]
    if isinstance(paths.objects[parent], nn.Sequential):
        indices += [i for i in paths.children(parent) if first < i < last]
    modules = [paths.objects[i] for i in sorted(indices)]
    return list(dict.fromkeys(modules))  # each only once


def _warn_later_if_slice(cache: "OutputCache", module: nn.Module) -> None:
    """Arrange a warning for `cache_outputs(model[:2])`, which would cache nothing.

    A slice is a new `Sequential`, which the model never calls. So the warning comes if the cached
    `Sequential` is freed, and its first layer is called after that.
    """
    if isinstance(module, nn.Sequential) and len(module):
        finalizer = weakref.finalize(module, _warn_if_called_again, weakref.ref(module[0]))
        on_remove(cache, finalizer.detach)


def _warn_if_called_again(first_layer_ref: Callable[[], nn.Module | None]) -> None:
    """Runs when a cached `Sequential` is freed. Makes the next call of its first layer warn."""
    message = "cache_outputs was given a slice such as model[:2], which is gone. Use layers=."
    layer = first_layer_ref()
    if layer is not None:
        AfterNextCall(layer, "forward", lambda _: warn(message)).install(layer)


def _distrust_unfrozen_weights(change: Change) -> None:
    """Have each cache with `check=False` read its weights anew, if one of them has been unfrozen.

    Such a cache otherwise trusts that its weights never change. This function runs after every
    freeze and unfreeze. `OutputCache._forward` makes the same test, but would miss weights that are
    unfrozen, trained and frozen again between two of its calls.
    """
    for cache, module_ref in list(CACHES.items()):
        module = module_ref()
        if module is not None:
            cache._lookup.distrust_if_unfrozen(module)


class OutputCache(Handle):
    """The handle that `cache_outputs` returns. Print it to see why calls were not cached.

    >>> cache = freezable.cache_outputs(freezable.freeze(model.encoder))
    >>> x = torch.randn(3, 4)
    >>> outputs = model(x), model(x)
    >>> cache.misses, cache.hits
    (3, 3)

    Attributes:
        hits: The number of samples that came from the cache.
        misses: The number of samples that were looked up, but had to be computed.
    """

    def __init__(self, module: Any, layers: list[Any], mask: str | None, lookup: Lookup) -> None:
        super().__init__()
        self.hits = 0
        self.misses = 0
        self._calls = 0
        self._name = type(module).__name__
        self._lookup = lookup
        self._layers = Layers(weakref.ref(module), [weakref.ref(layer) for layer in layers])
        self._padding = PaddingTracker()
        self._mask_name = mask
        #: The names of `forward`'s parameters, to find a mask that is passed by position.
        self._parameter_names = list(inspect.signature(module.forward).parameters) if mask else []
        #: How many calls have passed the cache by, for each cause.
        self._bypasses: collections.Counter[str] = collections.Counter()
        listener(_distrust_unfrozen_weights)  # from now on, it runs after every freeze and unfreeze
        CACHES[self] = weakref.ref(module)
        on_remove(self, CACHES.pop, self)
        on_remove(self, lookup.close)

    def __repr__(self) -> str:
        notes = [f"{self.hits:,} hits, {self.misses:,} misses, {self._lookup.store.size():,} bytes"]
        for cause, count in self._bypasses.items():
            notes.append(f"{count:,} calls passed it by because {cause}")
        if not self._calls:
            notes.append("no call of forward() has reached it")
        return f"<cache of {self._name}: {'; '.join(notes)}>"

    def __reduce__(self) -> tuple[Any, ...]:
        """Copy or pickle this as a plain `Handle`, since a copy of the model has no cache.

        A model may keep its handle in an attribute and read `hits` or `misses` from it. So the
        plain handle gets those two attributes, as zeros.
        """
        plain_handle_class, args = super().__reduce__()
        zeroed_counts = {"hits": 0, "misses": 0}
        return plain_handle_class, args, zeroed_counts

    def _forward(self, module: nn.Module, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Answer a call from the cache, or else run `original`, the module's real `forward`."""
        # A compiler cannot trace a lookup in the cache's database. And a removed cache can still be
        # called, if another library has wrapped our `forward` and keeps that wrapper.
        if torch.compiler.is_compiling() or self not in CACHES:
            return original(*args, **kwargs)
        self._calls += 1
        # With `check=False`, have the weights read anew if one of them has been unfrozen.
        self._lookup.distrust_if_unfrozen(module)
        # `forward.args` must have only the caller's arguments. `original` is usually
        # `partial(method, module)`, and Python flattens a `partial` of a `partial`, which would put
        # `module` into `forward.args`. Wrapping `original.__call__` prevents that.
        forward = partial(original.__call__, *args, **kwargs)

        call = self._try_to_take_apart(forward)
        if call is None:
            return forward()
        answer = self._try_to_answer(call)
        # For a new kind of input, the lookup calls `forward()` itself and puts the result on
        # `call`, even if it then gives no answer. `forward()` must not run a second time.
        if call.has_real_result:
            return call.real_result
        if answer is None:
            return forward()
        # A module that is cached whole just returns `answer.output`. With `layers=`, the module's
        # `forward` runs, and its last cached layer returns `answer.output`.
        return self._layers.run_skipping_cached_layers(forward, answer.output_form, answer.output)

    def _try_to_take_apart(self, forward: BoundForward) -> Call | None:
        """Make a `Call`, which finds the batch of samples among the arguments of `forward`.

        If the cache cannot serve this call, count the reason and return None.
        """
        try:
            return Call(forward, self._layers, self._mask_argument(forward), self._padding)
        except Bypass as reason:
            self._count_bypass(reason)
            return None

    def _mask_argument(self, forward: BoundForward) -> object:
        """The value of the argument that `mask=` names, or None."""
        if self._mask_name is None:
            return None
        arguments = dict(zip(self._parameter_names, forward.args)) | forward.keywords
        return arguments.get(self._mask_name)

    def _try_to_answer(self, call: Call) -> Answer | None:
        """Look a call up and count its samples, or return None if it has to pass the cache by."""
        try:
            answer = self._lookup.answer(call)
        except Bypass as reason:
            self._count_bypass(reason)
            return None
        self.hits += answer.hits
        self.misses += call.inputs.size - answer.hits
        return answer

    def _replicate(self, module: nn.Module, original: Callable[[], nn.Module]) -> nn.Module:
        """Make `DataParallel`'s replica without the cache, since it must run its own weights."""
        replica = original()  # it has a copy of the module's `__dict__`, and so our overrides
        for name in ("forward", REPLICATE):
            copied_override = vars(replica).pop(name, None)
            # If other code had set this method on the instance before we did, put that one back.
            earlier_method = without_overrides(copied_override)
            if earlier_method is not None:
                vars(replica)[name] = earlier_method
        # This method also runs for each layer in `layers=`. Count the bypass only once, for the
        # module that `cache_outputs` was given.
        if module is self._layers.root_ref():
            reason = "DataParallel runs replicas of it. Use DistributedDataParallel"
            self._count_bypass(BypassWithWarning(reason))
        return replica

    def _count_bypass(self, reason: Bypass) -> None:
        """Count a call that passed the cache by, and warn if the user should know.

        A `BypassWithWarning` warns straight away, once for each cause. A plain `Bypass` is normal
        for a while, as when the module trains before it is frozen. So it warns only at call number
        `CALLS_BEFORE_WARNING`, and only if the cache has not worked for any call until then.
        """
        cause, _, _remedy = str(reason).partition(". ")
        self._bypasses[cause] += 1
        message = f"cache_outputs does not cache this {self._name}, because {reason}."
        if isinstance(reason, BypassWithWarning):
            warn_once([self], cause, message)
            return
        has_never_answered = self.hits + self.misses == 0
        if has_never_answered and self._calls == CALLS_BEFORE_WARNING:
            warn(f"{message} Freeze it, or name its frozen lower layers in layers=.")
