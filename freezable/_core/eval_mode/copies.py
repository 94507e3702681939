"""What a copy or a pickle of a module gets of its hold.

A `Hold` is the object that keeps a frozen module in eval mode. The copy's hold gets the state that
applies once all `as_frozen()` blocks have ended, since no `with` statement will ever end a block on
the copy. So a best model that is copied during a validation can still train.

A hold is *lasting* if it outlives those blocks. It is *watching* if it intercepts `train()`
although its module is not being kept in eval mode. Its `mode_after_hold` is the mode to return to,
or None if the module is not being kept so. `PICKLE_AS_PLACEHOLDER` pickles as an empty placeholder.
"""

import copy
from typing import Any

from torch import nn
from typing_extensions import Self

from ..._torch.overrides import overrides_of, when_filled
from ..._torch.tree import Tree
from ..grad_map import PICKLE_AS_PLACEHOLDER, PICKLE_VERSION, check_pickle_version
from ..record import Claim, upgrade_saved_eval
from ..tokens import share_token
from ..transaction import LOCK
from .doubt import doubtful_modules, stop_asking
from .hold import HOLD, Hold, attach_or_detach_holds, hold_of
from .own_train import is_freezable_class
from .policies import policy_for
from .policy_hooks import sync_eval_hooks
from .statistics import statistics_version
from .switch import set_mode_now_or_after_hold


class CopyableHold(Hold):
    """A hold that follows its module through `copy`, `deepcopy` and `pickle`."""

    def __init__(self, module: nn.Module | None = None) -> None:
        """Pickle makes one without a module, and then calls `__setstate__`."""
        if module is not None:
            self._bind(module)

    def _bind(self, module: nn.Module) -> None:
        Hold.__init__(self, module, policy_for(type(module)), is_freezable_class(type(module)))
        if self.policy.methods_in_doubt:  # it may come to ask the user for an `eval=`
            doubtful_modules[self.key] = module

    @classmethod
    def attach_to(cls, module: nn.Module, original: Hold | None) -> Self:
        """Give a module a new hold, in the state of `original` if there is one.

        That is the hold of the module of which this one is a shallow copy, or which it replaces.
        """
        hold = cls(module)
        attributes = vars(module)
        if original is not None:
            hold.claims = original.claims
            hold.has_frozen_stats = original.has_frozen_stats
            hold.mode_after_hold = original.mode_after_hold
            hold.is_lasting = original.is_lasting
            hold.is_watching = original.is_watching
            hold.requested_mode = original.requested_mode
            hold.statistics_version = original.statistics_version
            # A shallow copy came with the original's hold as its `train`, which this one replaces.
            if "train" in attributes and attributes["train"] is original:
                attributes["train"] = hold
                hold.previous_method = original.previous_method
                hold.strong_ref = module
        attributes[HOLD] = hold
        attach_or_detach_holds({module: hold})
        return hold

    def copy_to(self, twin: nn.Module) -> None:
        """Give a shallow copy of the module a hold of its own."""
        share_token(self.module_ref(), twin)  # freezes called on the module count as the twin's own
        hold = self.attach_to(twin, self)
        hold.strong_ref = twin if hold.is_lasting or hold.is_watching else None
        hold.install(twin)
        if not hold.is_lasting:
            # End a block's hold on the twin, but leave the hooks: the original shares their dicts.
            hold._end_block(twin)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        module = self.module_ref()
        if module is None:
            return PICKLE_AS_PLACEHOLDER
        is_in_use = self.claims or self.is_watching or self.mode_after_hold is not None
        # A hold that is still installed as `train` is stored even if it is not in use.
        if not is_in_use and self not in overrides_of(module, "train"):
            return PICKLE_AS_PLACEHOLDER
        # Stored pickles rely on this order.
        state = (
            PICKLE_VERSION,
            module,
            [tuple(claim) for claim in self.claims],
            self.mode_after_hold,
            self.is_lasting,
            self.is_watching,
            self.previous_method,
            self.has_frozen_stats,
            self.requested_mode,
        )
        return type(self), (), state

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        check_pickle_version(state[0])
        module = self._read_state(state)
        when_filled(module, self._finish_copy)

    def __deepcopy__(self, memo: dict[int, Any]) -> object:
        """As pickling would do it, but this also works for modules that copy themselves."""
        reduced = self.__reduce_ex__(None)
        if (
            reduced is PICKLE_AS_PLACEHOLDER
        ):  # the hold is not in use, so the copy gets an empty placeholder
            make_placeholder, _ = PICKLE_AS_PLACEHOLDER
            return make_placeholder()
        cls, _, original_state = reduced
        twin = cls()
        memo[id(self)] = twin
        # Parametrized and fx modules copy their `__dict__` themselves. We know them by finding
        # that dict among what is being copied.
        copied_attributes = memo.get(id(vars(self.module_ref())))
        state = copy.deepcopy(original_state, memo)
        if copied_attributes is None:
            twin.__setstate__(state)
            return twin
        # Such a module's `__setstate__` is never called, and `_finish_copy` would wait for it
        # in vain. So end the hold of a block here, by putting the mode back in the copied dict.
        twin._read_state(state)
        if twin.mode_after_hold is not None and not twin.is_lasting:
            copied_attributes["training"] = twin.mode_after_hold
            twin.mode_after_hold = None
        return twin

    def _read_state(self, state: tuple[Any, ...]) -> nn.Module:
        """Take on what `__reduce_ex__` has stored. The module may have no attributes yet."""
        version = state[0]
        module: nn.Module = state[1]
        claims = state[2]
        self._bind(module)
        self.claims = tuple(
            Claim(by, upgrade_saved_eval(eval, version), *rest) for by, eval, *rest in claims
        )
        self.mode_after_hold, self.is_lasting, self.is_watching, self.previous_method = state[3:7]
        self.has_frozen_stats = state[7] if version >= 2 else False
        self.requested_mode = state[8] if version >= 3 else bool(self.mode_after_hold)
        if self.is_lasting or self.is_watching:
            self.strong_ref = module
        return module

    def _finish_copy(self, module: nn.Module) -> None:
        """Runs once the new module has its attributes."""
        self.statistics_version = statistics_version(module)
        # Drop the stored overrides that ask for an `eval=`, as the class may have changed.
        # `sync_eval_hooks` puts them on the methods that read `training` now.
        stop_asking(module)
        if self in overrides_of(module, "train"):
            self.add_copier_after_load(module)  # so that the copy can be copied in turn
        if not self.is_lasting:
            self._end_block(module)
        elif self.is_freezable_module:  # it is a `FreezableModule`
            _drop_reference_cycles(module)
        sync_eval_hooks(module, self)

    def _end_block(self, module: nn.Module) -> None:
        """End the hold that a block had on the original."""
        with LOCK:
            mode = self.mode_after_hold
            self.mode_after_hold = None
            if not self.is_watching:
                self.remove(module)
            attach_or_detach_holds({module: self})
        if mode:
            set_mode_now_or_after_hold(module, mode)


def _drop_reference_cycles(root: nn.Module) -> None:
    """Clear `strong_ref` in the holds under a held `FreezableModule`.

    That module keeps its parts alive, so their holds need not.
    """
    with LOCK:
        for module in Tree(root, skip=lambda part: is_freezable_class(type(part))).modules:
            hold = hold_of(module)
            if hold is not None:
                hold.strong_ref = None
