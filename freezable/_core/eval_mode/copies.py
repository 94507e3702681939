"""What a copy or a pickle of a module gets of its hold.

A `Hold` is the object that keeps a frozen module in eval mode. The copy's hold gets the state that
applies once all `as_frozen()` blocks have ended, since no `with` statement will ever end a block on
the copy. So a best model that is copied during a validation can still train.

A hold is *lasting* if it outlives those blocks. It is *watching* if it intercepts `train()`
although its module is not being kept in eval mode. In a plain module, either kind stands in the
`__dict__` as `train`, and has a `keepalive_ref` so that `copy.copy(model).train()` finds the copy
alive.
"""

import copy
from collections import OrderedDict
from typing import Any, NamedTuple

from torch import nn
from typing_extensions import Self

from ..._torch.overrides import overrides_of, when_filled
from ..._torch.tree import Tree
from ..grad_map import PICKLE_AS_EMPTY_DICT, PICKLE_VERSION, check_pickle_version
from ..record import Claim, upgrade_saved_eval
from ..tokens import share_freeze_ownership
from ..transaction import LOCK
from .doubt import doubtful_modules, remove_asking_overrides
from .hold import HOLD, Hold, detach_hold_if_unused, hold_of
from .own_train import is_freezable_class
from .policies import policy_for
from .policy_hooks import sync_eval_hooks
from .statistics import UNKNOWN_VERSION, statistics_version
from .switch import set_mode_now_or_after_hold


class _SavedHold(NamedTuple):
    """A hold in a pickle, where it is a plain tuple. Stored pickles rely on this order."""

    version: int
    module: nn.Module
    #: The fields of each `Claim`.
    claims: list[tuple[Any, ...]]
    mode_after_hold: bool | None
    is_lasting: bool
    watches_train_calls: bool
    previous_method: Any
    #: Version 1 lacks this.
    has_frozen_stats: bool = False
    #: Before version 3, this place was empty or had something else in it.
    last_requested_mode: bool = False


class CopyableHold(Hold):
    """A hold that follows its module through `copy`, `deepcopy` and `pickle`."""

    def __init__(self, module: nn.Module | None = None) -> None:
        """Pickle makes one without a module, and then calls `__setstate__`."""
        if module is not None:
            self._bind(module)

    def _bind(self, module: nn.Module) -> None:
        """Become a new hold for this module, which may have no attributes yet."""
        cls = type(module)
        Hold.__init__(self, module, policy_for(cls), is_freezable_class(cls))
        if self.policy.methods_needing_explicit_eval:
            # The class has methods that may use `training` for more than dropout. A call of one may
            # later raise an error that asks the user to choose an `eval=`. The code that writes
            # that error has only the module's id, and finds the module in this dict.
            doubtful_modules[self.module_id] = module

    @classmethod
    def attach_to(cls, module: nn.Module, original: Hold | None) -> Self:
        """Give a module a new hold, in the state of `original` if there is one.

        `original` is the hold of another module. `module` is a shallow copy of that other module,
        or replaces it as a `SyncBatchNorm` replaces a BatchNorm.
        """
        hold = cls(module)
        if original is not None:
            hold._take_state_of(original)
            has_originals_train = vars(module).get("train") is original  # as a shallow copy has
            if has_originals_train:
                hold._replace_as_train(module, original)
        vars(module)[HOLD] = hold
        # If the hold has nothing to remember, move it from the module to a table of idle holds.
        # The module then copies and pickles like one that was never frozen.
        detach_hold_if_unused(module, hold)
        return hold

    def _take_state_of(self, original: Hold) -> None:
        """Copy the state of another hold, except the `block_claims` of open `as_frozen()` blocks.

        `claims` has only the lasting calls, such as `freeze`, that have selected the module.
        """
        self.claims = original.claims
        self.has_frozen_stats = original.has_frozen_stats
        self.mode_after_hold = original.mode_after_hold
        self.is_lasting = original.is_lasting
        self.watches_train_calls = original.watches_train_calls
        self.last_requested_mode = original.last_requested_mode
        self.statistics_version = original.statistics_version

    def _replace_as_train(self, module: nn.Module, original: Hold) -> None:
        """Become the module's `train` in place of `original`, which would act on another module."""
        vars(module)["train"] = self
        self.previous_method = original.previous_method
        self.keepalive_ref = module

    def _keep_alive_if_needed(self, module: nn.Module) -> None:
        self.keepalive_ref = module if self.is_lasting or self.watches_train_calls else None

    def _is_installed_on(self, module: nn.Module) -> bool:
        return self in overrides_of(module, "train")

    def copy_to(self, twin: nn.Module) -> None:
        """Give `twin`, a shallow copy of the module, a hold of its own.

        If only an `as_frozen()` block holds the module, the twin is released at once, since no
        `with` statement would ever do that.

        We never take our forward hooks for eval mode off the twin here. A shallow copy shares its
        dicts of hooks with the original, so the original would lose those hooks too.
        """
        # Freezes that were called on the module count as called on the twin too.
        share_freeze_ownership(self.module_ref(), twin)
        hold = self.attach_to(twin, original=self)
        hold._keep_alive_if_needed(twin)
        hold.intercept_train(twin)
        if not hold.is_lasting:
            hold._end_hold_of_block(twin)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        state = self._state_to_save()
        if state is None:
            return PICKLE_AS_EMPTY_DICT  # a placeholder, which loads without this package
        return type(self), (), state

    def _state_to_save(self) -> tuple[Any, ...] | None:
        """The fields of a `_SavedHold`, or None if a copy of the module needs no hold."""
        module = self.module_ref()
        if module is None:
            return None
        # `is_held` also covers `is_lasting` and `has_frozen_stats`, since each of those implies it.
        has_state = self.is_held or self.claims or self.watches_train_calls
        # If the hold is the module's `train`, the copy's `train` must not become a mere
        # placeholder.
        if not has_state and not self._is_installed_on(module):
            return None
        saved = _SavedHold(
            version=PICKLE_VERSION,
            module=module,
            claims=[tuple(claim) for claim in self.claims],
            mode_after_hold=self.mode_after_hold,
            is_lasting=self.is_lasting,
            watches_train_calls=self.watches_train_calls,
            previous_method=self.previous_method,
            has_frozen_stats=self.has_frozen_stats,
            last_requested_mode=self.last_requested_mode,
        )
        return tuple(saved)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        check_pickle_version(state[0])
        saved = _SavedHold(*state)
        self._restore(saved)
        # The new module may still be empty. This calls `_finish_copy` once it has its attributes.
        when_filled(saved.module, self._finish_copy)

    def __deepcopy__(self, memo: dict[int, Any]) -> object:
        """Make the hold for a deep copy of the module.

        Usually this works like unpickling: `_finish_copy` runs after the new module's
        `__setstate__`. But parametrized and fx modules call `deepcopy(self.__dict__)` themselves,
        and never call `__setstate__`. So for those we skip `_finish_copy`, and end the hold of an
        `as_frozen()` block by setting `training` directly in the copied dict.
        """
        state = self._state_to_save()
        if state is None:
            return OrderedDict()  # the same placeholder as in a pickle
        new_hold = type(self)()
        memo[id(self)] = new_hold
        # Tell the two cases apart. `deepcopy` enters a dict in `memo` as it starts to copy it, so
        # after `deepcopy(self.__dict__)` we find the copy there. For an ordinary module we find
        # None, since `deepcopy` works on a separate dict that `nn.Module.__getstate__` has made.
        copy_of_dict = memo.get(id(vars(self.module_ref())))
        new_state = copy.deepcopy(state, memo)
        if copy_of_dict is None:
            new_hold.__setstate__(new_state)
        else:
            new_hold._restore(_SavedHold(*new_state))
            new_hold._end_hold_of_block_in_dict(copy_of_dict)
            if self.statistics_version is not None:  # a BatchNorm, whose copy has no buffers yet
                new_hold.statistics_version = UNKNOWN_VERSION
        return new_hold

    def _restore(self, saved: _SavedHold) -> None:
        """Take on the saved state. The module may have no attributes yet."""
        self._bind(saved.module)
        claims = [Claim(*fields) for fields in saved.claims]
        # Before version 3, the default `eval` was True. Read such a True as today's default, None.
        self.claims = tuple(
            claim._replace(eval=upgrade_saved_eval(claim.eval, saved.version)) for claim in claims
        )
        self.mode_after_hold = saved.mode_after_hold
        self.is_lasting = saved.is_lasting
        self.watches_train_calls = saved.watches_train_calls
        self.previous_method = saved.previous_method
        self.has_frozen_stats = saved.has_frozen_stats
        if saved.version >= 3:
            self.last_requested_mode = saved.last_requested_mode
        else:  # older pickles lack this field, so assume the mode that the module will return to
            self.last_requested_mode = bool(saved.mode_after_hold)
        self._keep_alive_if_needed(saved.module)

    def _finish_copy(self, module: nn.Module) -> None:
        """Set up a deep-copied or unpickled module, now that it has its attributes."""
        # For a BatchNorm, this lets a later `train()` notice that the statistics were written to.
        self.statistics_version = statistics_version(module)
        # We override some methods that read `training`, to raise an error that asks for an `eval=`.
        # Which methods need that may have changed since the pickle was made. So take the overrides
        # off, and let `sync_eval_hooks` below put on the right ones.
        remove_asking_overrides(module)
        if self._is_installed_on(module):
            # Override `__reduce_ex__`, so that a shallow copy of this module gets its own hold.
            self.add_copier_after_load(module)
        if not self.is_lasting:
            self._end_hold_of_block(module)
        elif self.is_freezable_module:
            # `_restore` has given every lasting hold a `keepalive_ref`. Inside a held
            # `FreezableModule` those are needless, and would keep `del` from freeing the module.
            _drop_reference_cycles(module)
        sync_eval_hooks(module, self)

    def _end_hold_of_block(self, module: nn.Module) -> None:
        """Release a copy of a module that has no lasting hold, as if its `as_frozen()` had ended.

        The copy gets its own `train` back, unless this hold is watching.
        """
        with LOCK:
            mode = self.mode_after_hold
            self.mode_after_hold = None  # this ends the hold
            if not self.watches_train_calls:
                self.restore_train(module)
            detach_hold_if_unused(module, self)
        if mode:  # a held module is in eval mode, so only training mode needs a switch
            # The hold has ended, so this switches the mode now. It may call the module's own
            # `train`, which must not run under the lock.
            set_mode_now_or_after_hold(module, mode)

    def _end_hold_of_block_in_dict(self, attributes: dict[str, Any]) -> None:
        """If only a block was holding the original, give its copy the mode that follows the block.

        `attributes` will become the `__dict__` of the copy.
        """
        if self.mode_after_hold is not None and not self.is_lasting:
            attributes["training"] = self.mode_after_hold
            self.mode_after_hold = None


def _drop_reference_cycles(root: nn.Module) -> None:
    """Clear each `keepalive_ref` in `root`, a held `FreezableModule`, so that `del` frees `root`.

    A `keepalive_ref` points from a hold back to its module, and so makes a cycle. Its job is to
    keep the module alive during a call such as `copy.copy(model).train()`. Here it is needless,
    since `root.train` is an ordinary bound method, which keeps `root` and its submodules alive.

    A `FreezableModule` below `root` is skipped, because its own hold calls this function for it.
    """
    with LOCK:
        for module in Tree(root, skip=lambda part: is_freezable_class(type(part))).modules:
            hold = hold_of(module)
            if hold is not None:
                hold.keepalive_ref = None
