"""The public call, and the decision between serving and computing."""

import contextlib
import inspect
import os
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from .._errors import FreezableError, check_type, warn_once
from .._hooks import Handle, on_remove
from .._model._tree import Tree
from .._overrides import Override, without_overrides
from .._state._transaction import on_rollback, transaction
from .._torch._autograd import is_transformed
from .._torch._modules import REPLICATE
from ._batches import Layout, Uncacheable
from ._call import Call
from ._checks import CHANGES_ITSELF, Checks, Mismatch
from ._identity import InTrainingMode, Live
from ._payoff import Payoff
from ._store import MIN_BYTES, Store

_MAX_COMBINATIONS, _MAX_CHANGES = 4096, 8


@transaction
def cache_outputs(
    module: nn.Module, *, max_bytes: int = 2**32, path: str | os.PathLike[str] | None = None
) -> "OutputCache":
    """Let a frozen module compute each sample once.

    >>> _ = freezable.freeze(model, "encoder")
    >>> cache = freezable.cache_outputs(model.encoder)
    >>> data = torch.randn(12, 4)
    >>> for epoch in range(3):
    ...     for batch in torch.randperm(12).split(4):
    ...         model(data[batch]).sum().backward()
    >>> cache.hits, cache.misses
    (24, 12)

    A sample is one index of the first dimension of the tensor arguments. While anything in the
    module trains or is in training mode, or an input requires a gradient, calls just compute. Any
    change of the module's tensors, attributes or methods means a miss. What it reads from outside
    itself, such as a file or an environment variable, may go unnoticed. Prefer attributes.

    Now and then two samples are computed on their own, as a check. A module that mixes samples,
    draws random numbers or has forward hooks inside it gets a warning, and is not cached. Copies
    and pickles of the model have no cache.

    Args:
        module: The part to cache. Only its `forward` is answered, not its other methods.
        max_bytes: The most that the cache holds, in the CPU's memory or in the file. Once it is
            full, only entries from before a change of the module make room.
        path: A file to keep the cache in, which later runs and the ranks of one machine share.

    Returns:
        A handle, whose `hits` and `misses` count the samples that were looked up. Its `remove()`,
        or the end of its `with` block, restores the module and frees the memory. A file stays.
    """
    module = Tree(module).root
    check_type("max_bytes", max_bytes, int)
    check_type("path", path, str, os.PathLike, type(None))
    if max_bytes < MIN_BYTES:
        raise FreezableError(
            f"max_bytes={max_bytes} leaves no room for any entry. It counts bytes, not samples: "
            f"pass at least {MIN_BYTES}, or 2**30 for a gibibyte."
        )
    if isinstance(module, torch.jit.ScriptModule) or (
        type(module).forward is nn.Module.forward and "forward" not in vars(module)
    ):
        raise FreezableError(
            f"A {type(module).__name__} has no forward() in Python to answer. Cache the module "
            "that it was scripted from, or the modules that it contains."
        )
    store = Store(None if path is None else os.path.abspath(path), max_bytes)
    cache = OutputCache(store, type(module).__name__)
    on_rollback(cache.remove)
    forward = Override(module, "forward", cache._forward)
    # Trainers read the signature, to choose the columns of a data set, and exporters the code.
    with contextlib.suppress(ValueError, AttributeError):
        vars(forward)["__signature__"] = inspect.signature(module.forward)
        vars(forward)["__code__"] = module.forward.__code__
    for override in (forward, Override(module, REPLICATE, _replicate)):
        on_remove(cache, override.remove_if_alive)
        override.install(module)
    return cache


def _replicate(module: nn.Module, original: Callable[[], nn.Module]) -> nn.Module:
    """A replica on another device must run its own weights, so it gets no cache."""
    replica = original()
    for name in ("forward", REPLICATE):
        if (method := without_overrides(vars(replica).pop(name, None))) is not None:
            vars(replica)[name] = method
    return replica


class OutputCache(Handle):
    """The handle of `cache_outputs`. `hits` and `misses` count samples."""

    def __init__(self, store: Store, name: str) -> None:
        super().__init__()
        self.hits = self.misses = 0
        self._store, self._name, self._payoff = store, name, Payoff()
        self._checks: dict[object, Checks] = {}
        #: Another library may wrap our `forward`, and go on calling it after `remove()`.
        self._is_on = True
        #: How many computations in a row have changed the module.
        self._changes = 0
        on_remove(self, self._stop)

    def __repr__(self) -> str:
        return f"<cache of {self._name}: {self.hits:,} hits, {self.misses:,} misses>"

    def __reduce__(self) -> tuple[Any, ...]:
        """The idle handle of a copied model has these counts too."""
        return *super().__reduce__(), {"hits": 0, "misses": 0}

    def _stop(self) -> None:
        self._is_on = False
        self._checks.clear()
        self._store.close()

    def _forward(
        self, module: nn.Module, original: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        if torch.compiler.is_compiling() or not self._is_on or is_transformed():
            return original(*args, **kwargs)
        call = None
        try:
            call = Call(module, original, args, kwargs)
            self._answer(call)
        except InTrainingMode as mode:
            if complaint := self._payoff.note_idle(str(mode), self.hits):
                self._warn("payoff", f"on this {self._name} {complaint}")
        except Live:
            pass
        except Uncacheable as reason:
            self._warn(str(reason), f"does not cache this {self._name}, because {reason}.")
        except Mismatch:
            self._distrust(call)
        if call:
            self.hits += call.hits
            self.misses += call.inputs.size - call.hits
            if complaint := self._payoff.complaint(self.hits, self.misses):
                self._warn("payoff", f"on this {self._name} {complaint}")
        return call.outputs[0] if call and call.outputs else original(*args, **kwargs)

    def _answer(self, call: Call) -> None:
        checks, fresh = self._checks_for(call)
        keys = call.keys(checks.layout)
        found = self._store.read(keys)
        if not fresh and len(found) < len(keys):
            layout, fresh = self._compute(call, [i for i in range(len(keys)) if i not in found])
            checks.expect(layout)
        checks.run(call, fresh, found)
        if not call.outputs:
            rows = [fresh[i] if i in fresh else found[i].data for i in range(len(keys))]
            call.outputs.append(checks.layout.output(rows))
            call.hits = len(found)
        new = {keys[i]: row for i, row in fresh.items() if i not in found}
        self._payoff.note(call, had_room=not new or self._store.write(call.owner, new))

    def _checks_for(self, call: Call) -> tuple[Checks, dict[int, bytes]]:
        """Also returns the samples that it has computed, which are all for a new combination."""
        # A batch of equal samples cannot show that the module keeps samples apart, so its checks
        # vouch only for other such batches of its size.
        wide, narrow = (call.combination, None), (call.combination, call.inputs.size)
        scopes = [wide] if len(set(call.samples)) > 1 else [wide, narrow]
        for checks in map(self._checks.get, scopes):
            if checks and checks.is_settled():
                if checks.obstacle:
                    raise Uncacheable(checks.obstacle)
                return checks, {}
        layout, fresh = self._compute(call, list(range(call.inputs.size)))
        if len(self._checks) >= _MAX_COMBINATIONS:
            self._checks.clear()
        checks = self._checks[scopes[-1]] = Checks(layout, self._store.writer)
        return checks, fresh

    def _compute(self, call: Call, samples: list[int]) -> tuple[Layout, dict[int, bytes]]:
        if len(samples) == call.inputs.size:
            layout, rows = call.compute()
        else:
            try:
                layout, rows = call.compute(samples)
            except Uncacheable:
                raise
            except Exception as error:  # the whole batch shows the error as the caller knows it
                raise Live from error
        # A module may well fill a table of its own in its first call, or for a longer input.
        self._changes = self._changes + 1 if call.has_changed_the_module() else 0
        if self._changes >= _MAX_CHANGES:
            raise Uncacheable(CHANGES_ITSELF)
        if self._changes:
            raise Live
        return layout, dict(zip(samples, rows))

    def _distrust(self, call: Any) -> None:
        with contextlib.suppress(Uncacheable):
            self._store.drop(call.owner)
        self._stop()
        self._warn(
            "mismatch",
            f"no longer caches this {self._name}, because a sample that was computed again gave "
            "another output. The module mixes the samples of a batch, draws noise, or depends on "
            "code or a global variable that has changed. Its entries are dropped, and it has had "
            f"{self.hits:,} hits. After a change of code, call cache_outputs again. Otherwise "
            "cache a part that treats each sample alone, with the batch as the first dimension.",
        )

    def _warn(self, cause: str, message: str) -> None:
        warn_once([self], cause, f"cache_outputs {message}")
