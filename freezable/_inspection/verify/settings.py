"""The checks for flags, modes and caches that do not act as the user meant.

Other code may overrule a freeze by assigning `requires_grad` or `training`, and a model may be left
in eval mode by the library that loaded it. torch objects to neither.

A parameter's *flag* is its `requires_grad`. Its *record* lists the `freeze` calls and the open
`as_frozen()` *blocks* that cover it. A module is *held* if we keep it in eval mode, whatever
`train()` asks for.
"""

import re
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import nn
from torch.optim import Optimizer

from ..._core.eval_mode.hold import is_held
from ..._memory.cache.cache import CACHES
from ..._torch.hooks import Handle, add_global_hook
from ..._torch.paths import join
from ..._torch.tree import statistics_of
from .check import Check, StateCheck
from .snapshot import Snapshot

#: `requires_grad` and its misspellings, such as `require_grad` and `requiresGrad`.
_LIKE_THE_FLAG = re.compile(r"requi?re[sd]?_?grad(ient)?s?_?", re.IGNORECASE)


class FlagOverruled(StateCheck):
    message = (
        "Parameters under a freeze have requires_grad switched on: {}. Use unfreeze() to train "
        "them, or remove the code that switches them on."
    )

    def faulty_paths_in(self, snapshot: Snapshot) -> Iterator[str]:
        for _, param, record in snapshot.recorded:
            if param.requires_grad and (record.freezes or record.blocks):
                yield snapshot.paths.name_of(param)


class ModeOverruled(StateCheck):
    message = (
        "Frozen modules were put in training mode: {}. Remove the code that assigns .training, or "
        "leave them out of the freeze with exclude=."
    )

    def faulty_paths_in(self, snapshot: Snapshot) -> Iterator[str]:
        for module in snapshot.tree.modules:
            if is_held(module) and module.training:
                yield snapshot.paths.name_of(module)


class FreezesNothing(StateCheck):
    """Attributes such as `module.requires_grad = False`, which torch accepts and ignores."""

    message = "These attributes freeze nothing: {}. Delete them, and call freeze()."

    def faulty_paths_in(self, snapshot: Snapshot) -> Iterator[str]:
        """The path of each such attribute on a trainable parameter, or on a module containing one.

        On any other parameter or module the attribute does no harm, since nothing trains there.
        """
        with_trainable_params = snapshot.modules_with_trainable_params
        modules = [module for module in snapshot.tree.modules if module in with_trainable_params]
        for param_or_module in [*snapshot.trainable_params.values(), *modules]:
            for name, value in vars(param_or_module).items():
                if value is False and _LIKE_THE_FLAG.fullmatch(name):
                    yield join(snapshot.paths.name_of(param_or_module), name)


class LeftInEval(Check):
    """Modules that should be in training mode, and are in eval mode all through the step."""

    warns = True
    message = (
        "{} have dropout or statistics and lie in a part that trains, but are in eval mode, as "
        "from_pretrained() leaves them. Call model.train(). If you mean it, hold them with "
        "freeze_stats() or freeze(nn.Dropout), or name them in ignore=."
    )

    def watch(self, handle: Handle) -> None:
        """Note the modules that are wrongly in eval mode, and watch whether they stay in it.

        A trainer may switch to training mode and back within the step, which the snapshots before
        and after the step would miss. So a hook looks at the modes in every forward call, until
        `handle` removes the hook at the end of the step.
        """
        self._stayed_in_eval = set(_modules_wrongly_in_eval(self.before))
        if self._stayed_in_eval:
            add_global_hook("forward", handle, self._on_forward)

    def _on_forward(self, module: nn.Module, _: object) -> None:
        """Remove the called module and its children from `_stayed_in_eval`, if in training mode.

        A `forward` may skip one of its children, such as a dropout layer in an unused branch. This
        hook never runs for that child, so the child's mode is read when its parent is called.
        """
        if not torch.compiler.is_compiling():  # keep this bookkeeping out of compiled code
            self._stayed_in_eval -= {part for part in (module, *module.children()) if part.training}

    def faulty_paths(self, after: Snapshot) -> Iterable[str]:
        stayed_in_eval = set(map(self.before.paths.name_of, self._stayed_in_eval))
        in_eval_now = map(after.paths.name_of, _modules_wrongly_in_eval(after))
        return [path for path in in_eval_now if path in stayed_in_eval]


def _modules_wrongly_in_eval(snapshot: Snapshot) -> Iterator[nn.Module]:
    """The modules with dropout or statistics that are in eval mode, inside a part that trains.

    A held module does not count, since the user has asked for its eval mode.
    """
    in_training_part = _modules_in_training_parts(snapshot)
    for module in snapshot.tree.modules:
        if module not in in_training_part or module.training or is_held(module):
            continue
        if statistics_of(module) or _has_dropout(module):
            yield module


def _modules_in_training_parts(snapshot: Snapshot) -> set[nn.Module]:
    """The modules that contain a trainable parameter, and some that contain no parameter.

    A module with no parameters, such as a dropout layer, counts if its parent counts.
    """
    tree = snapshot.tree
    with_params = snapshot.modules_with_params()
    found = set(snapshot.modules_with_trainable_params)
    for module in tree.modules:  # each comes after its parent
        if module not in with_params and tree.parent(module) in found:
            found.add(module)
    return found


def _has_dropout(module: nn.Module) -> bool:
    """Whether the module has a dropout rate above zero.

    Modules such as `nn.LSTM` keep the rate in an attribute whose name ends in "dropout". Layers
    such as `nn.Dropout2d` keep it in `p`. These names are only a guess for other classes, so a
    value that is not a float, such as `use_dropout=True`, is not taken for a rate.
    """
    rates = [rate for name, rate in vars(module).items() if name.endswith("dropout")]
    if "Dropout" in type(module).__name__:
        rates.append(getattr(module, "p", None))
    return any(isinstance(rate, float) and rate > 0 for rate in rates)


class UnusedCache(Check):
    """Caches from `cache_outputs` that counted neither a hit nor a miss during the step."""

    warns = True
    message = (
        "The step never used the cache of {}. Print the handle that cache_outputs() returned to "
        "see why. It answers only calls of forward(), outside compiled code, for what is frozen."
    )

    def __init__(self, before: Snapshot, optimizers: Sequence[Optimizer]) -> None:
        super().__init__(before, optimizers)
        self._calls_before = {cache: cache.hits + cache.misses for cache in CACHES}

    def faulty_paths(self, after: Snapshot) -> Iterator[str]:
        for cache, calls in self._calls_before.items():
            was_removed = cache not in CACHES
            was_used = cache.hits + cache.misses != calls
            if was_removed or was_used:
                continue
            module = CACHES[cache]()  # a weak reference
            if after.has_module(module):  # `CACHES` has the caches of other models too
                yield after.paths.name_of(module)
