"""`FreezeSchedule`: what trains, as a function of how far the run has come.

A loop that unfreezes a layer `if epoch == 2` never does so when it resumes at epoch 3. A schedule
says all that trains at each position, so a resumed run gets the same flags and modes as one that
was never stopped.

A *position* is the number of an epoch or a step, and a *stage* is all that trains from one position
on. The stages are *listed* if the user gave a mapping, and *computed* if the user gave a function.

A *block* is the temporary freeze of a `with as_frozen()` statement.
`trains_outside_as_frozen(param)` is the parameter's `requires_grad`, ignoring any such freeze.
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
from .._core.record import trains_outside_as_frozen, upgrade_saved_eval
from .._core.train_only import set_trainable
from .._core.transaction import transaction
from .._errors import FreezableError, check_type, listing, warn_once
from .._memory.hashes.digest import digest
from .._memory.setup_unfreeze import unfreezing_for_setup
from .._selectors import Difference, Indexed, MayBeAbsent, Selection, Selector, parse
from .._torch.paths import Paths
from .._torch.tree import Tree, check_module, own_modules, unwrap
from .._training.optim.step import install_step_hook
from .offloaded import refuse_trainable_offloaded

Stages: TypeAlias = Mapping[Any, Any] | Callable[[int], Any]
#: The selectors of one stage, as a flat list. Unlike a user's generator, a list can be used again.
Stage: TypeAlias = list[Any]
#: The format of a pickled schedule that has no "_version". Later formats state their version.
_UNVERSIONED_PICKLE_FORMAT = 2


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
        # A module or a class is callable too, but is a mistake, which `_parse_stages` refuses.
        is_function = callable(stages) and not isinstance(stages, Mapping | nn.Module | type)
        if is_function:
            self._function = stages
        else:
            self._stages = _parse_stages(stages)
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

        When a stage begins, its modules are put in training mode. Further calls in the same stage
        leave the model alone. If the stages are a mapping, the first call checks all of them.

        A stage that names a submodule, such as "encoder", undoes an earlier
        `freeze(model.encoder)`. From then on, the schedule decides when that submodule trains.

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
        previous = self._applied.get(module)
        if previous is not None and _is_same_stage(stage, previous):
            return False
        if not has_listed_stages(self):
            return self._begin_computed_stage(module, stage, position)
        # What a run applies before it gets here. In the middle of a stage, that includes `stage`.
        earlier_stages = [self._stages[start] for start in self._starts if start < position]
        return self._begin_listed_stage(module, stage, earlier_stages)

    @transaction
    def _begin_listed_stage(
        self, module: nn.Module, stage: Stage, earlier_stages: list[Stage]
    ) -> bool:
        """Train only `stage`, and say if that is a change. The first call checks every stage."""
        is_first = module not in self._applied
        state_before = None if is_first else freeze_state(module)
        if is_first:
            self._unfreeze_and_check_all_stages(module)
            # A run that was never stopped would have put the earlier stages in training mode. Do so
            # here, so that a resumed run has the same modes.
            self._put_in_training_mode(module, earlier_stages)
        self._train_only(module, [stage])
        self._put_in_training_mode(module, [stage])

        has_changed = is_first or state_before != freeze_state(module)
        self._applied[module] = stage
        return has_changed

    @transaction
    def _begin_computed_stage(self, module: nn.Module, stage: Stage, position: int) -> bool:
        """Train only `stage`, which the user's function returned, and say if that is a change.

        Such stages are not known in advance, so each is checked when it begins.
        """
        previous = self._applied.get(module)
        is_first = previous is None
        state_before = None if is_first else freeze_state(module)
        self._allow_for_unseen_earlier_stages(module, is_first_call=is_first)
        self._train_only(module, [stage])
        refuse_trainable_offloaded(module)  # weights that Accelerate has offloaded cannot train
        if previous is not None:
            self._warn_of_idle_stages(
                module, baseline=previous, stages_by_position={position: stage}
            )
        self._put_in_training_mode(module, [stage])

        has_changed = is_first or state_before != freeze_state(module)
        self._applied[module] = stage
        return has_changed

    def _allow_for_unseen_earlier_stages(self, module: nn.Module, *, is_first_call: bool) -> None:
        """Prepare for what earlier stages from the user's function may have done before a resume.

        A resumed run asks the function only for the current stage, so it never sees earlier stages.
        """
        # An earlier stage may have trained only some rows of a parameter. The optimizer has then
        # loaded state for only those rows, and needs our hook around `step` to use that state.
        install_step_hook()
        # With `partial=False`, an earlier stage may have undone the freezes of other calls. We
        # cannot know which, so every run, resumed or not, begins by undoing them all.
        if is_first_call and not self._partial:
            unfreeze_all_stages(self, module)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_applied": None, "_version": PICKLE_VERSION}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _applied=WeakKeyDictionary())
        version = vars(self).pop("_version", _UNVERSIONED_PICKLE_FORMAT)
        check_pickle_version(version)
        # `_eval` is True, False, None, or a list of selectors. Older formats had True as the
        # default, which has to become today's default. A list means the same in every format.
        if not isinstance(self._eval, list):
            self._eval = upgrade_saved_eval(self._eval, version)

    def _stage_at(self, position: int) -> Stage:
        if self._function is not None:
            return parse(self._function(position))
        stages_begun = bisect.bisect(self._starts, position)
        return self._stages[self._starts[stages_begun - 1]]

    def _train_only(self, module: nn.Module, stages: list[Stage]) -> None:
        """Freeze all but these stages, as the public `train_only` does with our options.

        There is one difference. After a `model.eval()`, the public function keeps the modules that
        it unfreezes in eval mode. This method does not, because a stage begins in training mode
        even if the loop has just called `model.eval()` to validate.
        """
        set_trainable(
            module,
            include=stages,
            exclude=self._exclude,
            eval=self._eval,
            partial=self._partial,
            may_release_into_eval=False,
        )

    def _select(self, model: Tree | Paths, selectors: list[Any]) -> Selection:
        """What these selectors pick, less `exclude`. Warnings are left to `_train_only`."""
        # As one argument, an empty list picks nothing. A `Selection` with no arguments picks all.
        return Selection(model, [selectors], self._exclude, allow_entries=True, quiet=True)

    def _unfreeze_and_check_all_stages(self, module: nn.Module) -> None:
        """Unfreeze every listed stage, and check that each stage can train what it selects.

        The checks read `requires_grad`, so the stages have to be unfrozen first.
        """
        unfreeze_all_stages(self, module)
        refuse_trainable_offloaded(module)  # weights that Accelerate has offloaded cannot train
        later = {start: self._stages[start] for start in self._starts[1:]}
        self._warn_of_idle_stages(module, baseline=self._stages[0], stages_by_position=later)

    def _warn_of_idle_stages(
        self, module: nn.Module, baseline: Stage, stages_by_position: dict[int, Stage]
    ) -> None:
        """Warn if a stage selects new parameters, but can train none of those new parameters.

        Each stage is compared with the stage before it, and the first with `baseline`. The caller
        must have unfrozen the stages, since any parameter that is frozen now counts as untrainable.
        """
        paths = Paths.of_tree(Tree(module))
        previous = self._select(paths, baseline).tensors()
        for position, stage in stages_by_position.items():
            selected = self._select(paths, stage).tensors()
            added = {name: param for name, param in selected.items() if name not in previous}
            if added and not any(map(trains_outside_as_frozen, added.values())):
                warn_once(
                    [self, module],
                    "idle stage",
                    f"The stage at {position} releases nothing more than the one before it. It "
                    f"adds {listing(added, 4)}, which were switched off by hand, or frozen by a "
                    "call on a submodule that no stage names. To train them, pass partial=False.",
                )
            previous = selected

    def _put_in_training_mode(self, module: nn.Module, stages: list[Stage]) -> None:
        """Put the stages in training mode, except for parts that stay frozen, such as a teacher."""
        tree = Tree(module)
        frozen_params = {param for param in tree.params if not trains_outside_as_frozen(param)}
        wholly_frozen = modules_with_only_these_params(tree, frozen_params)
        selection = self._select(tree, stages)
        for part in selection.filter(tree.modules):
            if part not in wholly_frozen:
                # Unlike `part.train()`, this sets the mode of `part` alone. If a freeze is keeping
                # `part` in eval mode, the new mode takes effect only when that ends.
                set_mode_now_or_after_hold(part, mode=True)


def modules_with_only_these_params(tree: Tree, params: set[nn.Parameter]) -> set[nn.Module]:
    """The modules that have parameters, all of which are in `params`, and their submodules.

    So a module with no parameters, such as a dropout layer, counts if it lies in such a module.
    """
    owners = [owner for owner, _, _ in tree.slots]
    owners_of_other_params = [owner for owner, _, param in tree.slots if param not in params]
    having_params = tree.with_ancestors(owners)
    having_other_params = tree.with_ancestors(owners_of_other_params)
    return tree.with_descendants(having_params - having_other_params)


def unfreeze_all_stages(schedule: FreezeSchedule, module: nn.Module) -> None:
    """Unfreeze everything that any stage trains, and freeze the rest.

    This is done while a run is set up, so that optimizers and DDP take in every parameter that will
    ever train. The next `apply` counts as a first call, and freezes what its stage does not train.
    """
    everything = ["*"]  # the user's function may pick anything
    stages = list(schedule._stages.values()) if has_listed_stages(schedule) else [everything]
    # Some features spend memory on each weight that is unfrozen, say by casting it to a wider
    # dtype. This `with` tells them not to, because no step is taken in this state.
    with unfreezing_for_setup():
        schedule._train_only(module, stages)
    schedule._applied.pop(unwrap(module), None)


def unfreeze_only(schedule: FreezeSchedule, module: nn.Module, selectors: list[Any]) -> bool:
    """Train only what these selectors pick, and say if that is a change.

    The selectors are treated as an extra stage, which follows all of the schedule's own stages.

    This is for `Rotation`, which lets layers take turns at training. It keeps a schedule whose one
    stage has all the layers, and passes the layers whose turn it is as `selectors`.
    """
    own_stages = list(schedule._stages.values())
    return schedule._begin_listed_stage(module, selectors, earlier_stages=own_stages)


def last_applied_selectors(schedule: FreezeSchedule, module: nn.Module) -> Stage | None:
    """The stage from the latest `apply` or `unfreeze_only` on this module.

    The result is None if neither has been called yet, or if `unfreeze_all_stages` was called since.
    """
    return schedule._applied.get(unwrap(module))


def has_listed_stages(schedule: FreezeSchedule) -> bool:
    """Whether the stages were given as a mapping, and not as a function of the position."""
    return schedule._function is None


def _parse_stages(stages: object) -> dict[int, Stage]:
    """Check the user's mapping, and parse its positions and selectors."""
    if not isinstance(stages, Mapping):
        raise TypeError(
            "`stages` must map positions to selectors, as in {0: 'head', 2: '*'}, or be a function "
            f"of the position, not {type(stages).__name__}."
        )
    parsed: dict[int, Stage] = {}
    for key, selector in stages.items():
        if isinstance(key, str) and not key.isdecimal():
            raise FreezableError(
                f"The key {key!r} is not a position. Write the epoch or step at which each stage "
                "begins, then what trains from there on, as in {0: 'head', 2: '*'}."
            )
        position = int(key) if isinstance(key, str) else checked_position(key)
        if position in parsed:
            raise FreezableError(f"Two stages begin at {position}. Merge them, or move one.")
        parsed[position] = parse(selector)
    if 0 not in parsed:
        raise FreezableError(
            f"No stage begins at 0, among [{listing(stages)}]. Add one that says what trains "
            "first, as in {0: 'head', 2: '*'}."
        )
    return parsed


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
    """A value that is equal for two selectors that are written in the same way.

    The user's function may build new selector objects on each call, for a stage that has not
    changed. So a selector that wraps others is compared by its contents, such as its `singles`.
    """
    if isinstance(selector, list):
        return list(map(_comparable, selector))
    if isinstance(selector, nn.Sequential | nn.ModuleList):
        # `model.layers[-2:]` builds a new container each time, so compare the layers in it.
        return list(own_modules(selector).values())
    if isinstance(selector, MayBeAbsent):
        return "optional", _comparable(selector.singles)
    if isinstance(selector, Difference):
        return "difference", _comparable(selector.include), _comparable(selector.exclude)
    if isinstance(selector, Indexed):
        return "entries", _comparable(selector.singles), digest(selector.index)  # the index, hashed
    if isinstance(selector, str | re.Pattern):
        return selector
    return id(selector)  # any other module, or a tensor, class or predicate, equals only itself
