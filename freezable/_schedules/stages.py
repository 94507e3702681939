"""`FreezeSchedule`: what trains, as a function of how far the run has come.

A loop that unfreezes a layer `if epoch == 2` never does so when it resumes at epoch 3. A schedule
says all that trains at each position, so a resumed run gets the same flags and modes as one that
was never stopped.

A *position* is the number of an epoch or a step, and a *stage* is all that trains from one position
on. To *release* is to unfreeze.
"""

import bisect
import operator
import re
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias
from weakref import WeakKeyDictionary

from torch import nn

from .._checkpoints.freeze_state import freeze_state
from .._core.arguments import parse_eval
from .._core.eval_mode.switch import set_mode_now_or_after_hold
from .._core.grad_map import PICKLE_VERSION, check_pickle_version
from .._core.record import trains_outside_blocks, upgrade_saved_eval
from .._core.train_only import set_trainable
from .._core.transaction import transaction
from .._errors import FreezableError, check_type, listing, warn_once
from .._memory.hashes.digest import digest
from .._memory.trial import on_trial
from .._selectors import Difference, Indexed, MayBeAbsent, Selection, Selector, parse
from .._torch.paths import Paths
from .._torch.tree import Tree, check_module, own_modules, unwrap
from .._training.optim.step import watch_steps
from .offloaded import check_can_train

Stages: TypeAlias = Mapping[Any, Any] | Callable[[int], Any]
#: The single selectors of one stage. Unlike a generator, they can be used again.
Stage: TypeAlias = list[Any]


class FreezeSchedule:
    """Train in stages, by saying what trains from which epoch or step on.

    >>> schedule = freezable.FreezeSchedule({0: "head", 2: ["head", "encoder.1"], 3: "*"})
    >>> for epoch in range(4):
    ...     if schedule.apply(model, epoch):
    ...         print(epoch, model.num_trainable)
    0 18
    2 34
    3 74

    A position is the number of an epoch or a step, whichever you pass to `apply`. For a model that
    is built and frozen in the same way, the result depends only on the position. So there is
    nothing to save for a resumed run.

    Args:
        stages: Maps each position to a selector of all that trains from there on. One position must
            be 0, and they may be strings, as in JSON. Or a function from position to selector.
        exclude: What stays frozen in every stage.
        eval: Which frozen modules to keep in eval mode. `freeze` explains the default, None.
        partial: With False, what a stage selects trains even if it was switched off by hand or
            frozen by another call. See `train_only`.
    """

    _partial = True  # for the pickles of version 0.2, which lack it

    def __init__(
        self,
        stages: Stages,
        *,
        exclude: Selector | None = (),
        eval: bool | Selector | None = None,
        partial: bool = True,
    ) -> None:
        check_type("partial", partial, bool)
        self._function: Any = None
        self._stages: dict[int, Stage] = {}
        # A module or a class is callable too, but is a mistake, which `_by_position` refuses.
        if callable(stages) and not isinstance(stages, Mapping | nn.Module | type):
            self._function = stages
        else:
            self._stages = _by_position(stages)
        self._starts = sorted(self._stages)
        self._exclude = [] if exclude is None else parse(exclude)
        self._eval = parse_eval(eval)
        self._partial = partial
        #: For each model, the stage that is in force.
        self._applied: WeakKeyDictionary[nn.Module, Stage] = WeakKeyDictionary()

    def apply(self, module: nn.Module, position: int) -> bool:
        """Make the stage at this position the only part that trains, and say if that is a change.

        >>> schedule = freezable.FreezeSchedule({0: "head", 1000: "*"})
        >>> [schedule.apply(model, step) for step in (998, 999, 1000)]
        [True, False, True]

        A change puts the stage in training mode. Until the next one, calls leave the model alone.
        The first call checks every stage. If a stage names a submodule that was frozen by a call
        of its own, the schedule undoes that freeze, and from then on decides when it trains.

        Args:
            module: The model.
            position: The number of the current epoch or step, counted from 0.

        Returns:
            True on the first call for this model, and whenever what is frozen has changed.
        """
        check_module(module)
        module = unwrap(module)
        position = checked_position(position)
        stage = self._stage_at(position)
        latest = self._applied.get(module)
        if latest is not None and _is_same_stage(stage, latest):
            return False
        return self._change(module, position, stage, latest)

    @transaction
    def _change(self, module: nn.Module, position: int, stage: Stage, latest: Stage | None) -> bool:
        """Go from `latest`, which is None at first, to `stage`. Say if that changes anything."""
        is_first = latest is None
        before = None if is_first else freeze_state(module)

        if is_known_ahead(self):  # the stages are a mapping
            if is_first:
                self._catch_up(module, position)
            self._train_only(module, stage)
        else:
            self._begin_computed_stage(module, position, stage, latest)
        self._set_training(module, [stage])

        has_changed = is_first or before != freeze_state(module)
        self._applied[module] = stage
        return has_changed

    def _catch_up(self, module: nn.Module, position: int) -> None:
        """Check every stage, and set the modes that the stages before `position` would leave."""
        release_stages(self, module)  # the two checks go by the flags
        check_can_train(module)  # refuses offloaded weights
        self._warn_of_idle_stages(module, {start: self._stages[start] for start in self._starts})
        earlier = [self._stages[start] for start in self._starts if start < position]
        self._set_training(module, earlier)

    def _begin_computed_stage(
        self, module: nn.Module, position: int, stage: Stage, latest: Stage | None
    ) -> None:
        """Train a stage from the user's function, which could not be checked ahead of time."""
        # An earlier stage may have trained only some rows of a parameter. A resumed optimizer then
        # has state for only those rows, which our hook on its steps must deal with.
        watch_steps()
        if latest is None and not self._partial:  # any earlier stage may have undone other freezes
            release_stages(self, module)
        self._train_only(module, stage)
        check_can_train(module)  # refuses offloaded weights
        if latest is not None:  # the first stage given is only compared with, so -1 is never shown
            self._warn_of_idle_stages(module, {-1: latest, position: stage})

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_applied": None, "_version": PICKLE_VERSION}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _applied=WeakKeyDictionary())
        version = vars(self).pop("_version", 2)
        check_pickle_version(version)
        if not isinstance(self._eval, list):  # not a selector; older versions had another default
            self._eval = upgrade_saved_eval(self._eval, version)

    def _stage_at(self, position: int) -> Stage:
        if self._function is not None:
            return parse(self._function(position))
        stages_begun = bisect.bisect(self._starts, position)
        return self._stages[self._starts[stages_begun - 1]]

    def _train_only(self, module: nn.Module, *stages: Stage) -> None:
        """Call `train_only` on all these stages together, with this schedule's options."""
        set_trainable(
            module, stages, self._exclude, self._eval, self._partial, keeps_eval_mode=False
        )

    def _warn_of_idle_stages(self, module: nn.Module, stages: dict[int, Stage]) -> None:
        """Warn of a stage that adds only parameters which stay frozen.

        It goes by the current flags, so call it while the later stages are unfrozen.
        """
        paths = Paths.of_tree(Tree(module))
        previous = None
        for position, stage in stages.items():
            selected = Selection(
                paths, [stage], self._exclude, allow_entries=True, quiet=True
            ).tensors()
            added: dict[str, nn.Parameter] = {}
            if previous is not None:
                added = {name: param for name, param in selected.items() if name not in previous}
            # `trains_outside_blocks` is the `requires_grad` that applies outside any temporary
            # freeze.
            if added and not any(map(trains_outside_blocks, added.values())):
                warn_once(
                    [self, module],
                    "idle stage",
                    f"The stage at {position} releases nothing more than the one before it. It "
                    f"adds {listing(added, 4)}, which were switched off by hand, or frozen by a "
                    "call on a submodule that no stage names. To train them, pass partial=False.",
                )
            previous = selected

    def _set_training(self, module: nn.Module, stages: list[Stage]) -> None:
        """Put the stages in training mode, except for parts that stay frozen, such as a teacher."""
        tree = Tree(module)
        # `above` adds all ancestors, and `below` all descendants. So `frozen` is each module whose
        # parameters are all frozen, with everything inside it.
        with_params = tree.with_ancestors(owner for owner, _, _ in tree.slots)
        with_trainable = tree.with_ancestors(
            owner for owner, _, param in tree.slots if trains_outside_blocks(param)
        )
        frozen = tree.with_descendants(with_params - with_trainable)
        selection = Selection(tree, [stages], self._exclude, allow_entries=True, quiet=True)
        for part in selection.filter(tree.modules):
            if part not in frozen:
                set_mode_now_or_after_hold(part, True)  # this module alone, and not its children


def release_stages(schedule: FreezeSchedule, module: nn.Module) -> None:
    """Unfreeze everything that any stage trains. The next `apply` counts as a first one."""
    stages = list(schedule._stages.values()) or [["*"]]  # a function may pick anything
    with on_trial():  # so that features such as an upcast take no memory for this release
        schedule._train_only(module, *stages)
    schedule._applied.pop(unwrap(module), None)


def train_turn(schedule: FreezeSchedule, module: nn.Module, stage: Stage) -> bool:
    """Train only `stage`, and say if that is a change.

    A `Rotation` calls this whenever the next of its layers are to train. `stage` need not be one of
    the schedule's own.
    """
    # A turn has no position in the schedule. With this one, every stage counts as an earlier one.
    after_all_stages = schedule._starts[-1] + 1
    return schedule._change(module, after_all_stages, stage, schedule._applied.get(module))


def stage_in_force(schedule: FreezeSchedule, module: nn.Module) -> Stage | None:
    """The stage that was last applied to the module, unless `release_stages` came after it."""
    return schedule._applied.get(unwrap(module))


def is_known_ahead(schedule: FreezeSchedule) -> bool:
    """Whether the stages were given as a mapping, and not as a function of the position."""
    return schedule._function is None


def _by_position(stages: object) -> dict[int, Stage]:
    """Check the user's mapping, and parse its positions and selectors."""
    if not isinstance(stages, Mapping):
        raise TypeError(
            "`stages` must map positions to selectors, as in {0: 'head', 2: '*'}, or be a function "
            f"of the position, not {type(stages).__name__}."
        )
    found: dict[int, Stage] = {}
    for key, selector in stages.items():
        if isinstance(key, str) and not key.isdecimal():
            raise FreezableError(
                f"The key {key!r} is not a position. Write the epoch or step at which each stage "
                "begins, then what trains from there on, as in {0: 'head', 2: '*'}."
            )
        position = int(key) if isinstance(key, str) else checked_position(key)
        if position in found:
            raise FreezableError(f"Two stages begin at {position}. Merge them, or move one.")
        found[position] = parse(selector)
    if 0 not in found:
        raise FreezableError(
            f"No stage begins at 0, among [{listing(stages)}]. Add one that says what trains "
            "first, as in {0: 'head', 2: '*'}."
        )
    return found


def checked_position(value: Any) -> int:
    """The value as an `int`, if it is a whole number that is not negative."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"A position is a whole number of epochs or steps, not {value!r}.")
    position = operator.index(value)
    if position < 0:
        raise FreezableError(f"Positions count from 0, so there is no position {position}.")
    return position


def _is_same_stage(stage: Stage, other: Stage) -> bool:
    """Whether two stages select the same, as far as that shows without a walk of the model."""
    return stage is other or _comparable(stage) == _comparable(other)


def _comparable(selector: Any) -> object:
    """A value that is equal for two selectors that are written in the same way."""
    if isinstance(selector, list):
        return list(map(_comparable, selector))
    if isinstance(selector, nn.Sequential | nn.ModuleList):  # a slice is new each time
        return list(own_modules(selector).values())
    if isinstance(selector, MayBeAbsent):
        return "optional", _comparable(selector.singles)
    if isinstance(selector, Difference):
        return "difference", _comparable(selector.include), _comparable(selector.exclude)
    if isinstance(selector, Indexed):
        return "entries", _comparable(selector.singles), digest(selector.index)  # a hash of it
    if isinstance(selector, str | re.Pattern):
        return selector
    return id(selector)
