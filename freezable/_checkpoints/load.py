"""`load_weights`, which loads everything or nothing.

`load_state_dict` copies as it goes, so an error leaves a model half loaded, and `strict=False`
excuses every missing key at once. Here all is checked first, in a transaction, and the user names
each key that may be skipped. Only then are the values copied.

A *transaction* undoes its writes to the model if an exception ends it. *Compact changes* are a
checkpoint that stores only what differs from the *base*, which is the model before it trained. A
*target* is the model's tensor that a value goes into.
"""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._core.transaction import defer, transaction
from .._errors import FreezableError, closest, listing, warn
from .._memory.precision.casts import is_exact_in
from .._memory.precision.upcast import upcast_targets_before_load
from .._selectors import Selection, Selector, parse
from .._torch.paths import Paths
from .._torch.private.modules import run_load_post_hooks
from .._torch.tensors import HALF
from .._torch.tree import Tree
from .._training.distributed.sharded import refuse_partitioned_params
from .base import OmittedValueFinder
from .fetch import folder_and_parent_of
from .names import Rename, guess_prefix
from .omit import omit_tracker_of, omitted_values_fetcher
from .plan import Plan, is_batch_norm_counter
from .source import (
    Source,
    Weights,
    builders_of_unsaved_tensors,
    check_not_offloaded,
    read_weights,
    state_without_wrappers,
)
from .values import copy_into


@dataclass(frozen=True)
class LoadReport:
    """What `load_weights` has loaded and skipped. The keys are the model's names.

    >>> report = freezable.load_weights(model, {"head.bias": torch.ones(2)}, allow_missing="*")
    >>> report.loaded_keys, report.missing_keys[:1], report.unexpected_keys
    (['head.bias'], ['encoder.0.weight'], [])

    Attributes:
        loaded_keys: What was copied.
        missing_keys: What the source lacked, and has kept its value.
        unexpected_keys: What `allow_unexpected` dropped.
        mismatched_keys: What has another shape in the source, and has kept its value by
            `allow_mismatched`.
        key: The nested entry of the checkpoint that was read, or None for the top level.
    """

    loaded_keys: list[str]
    missing_keys: list[str]
    unexpected_keys: list[str]
    mismatched_keys: list[str] = field(default_factory=list)
    key: str | None = None


class _Allowed(NamedTuple):
    """The `allow_...` arguments of one call."""

    missing: Selection
    mismatched: Selection
    #: Parsed selectors. They apply to the source's keys, so they are no `Selection` of the model.
    unexpected: list[Any]


def load_weights(
    module: nn.Module,
    source: Source,
    *include: Selector,
    exclude: Selector | None = (),
    key: str | None = None,
    rename: Rename | None = None,
    allow_missing: Selector = (),
    allow_unexpected: Selector = (),
    allow_mismatched: Selector = (),
) -> LoadReport:
    """Copy weights into a model in place. It loads everything, or refuses and changes nothing.

    >>> saved = {"backbone." + k: v for k, v in model.encoder.state_dict().items()}
    >>> report = freezable.load_weights(model, saved, "encoder", rename={"backbone": "encoder"})
    >>> len(report.loaded_keys)
    7

    The parameters stay the same objects, so optimizers, ties, freezes and `flatten_params` go on
    working. Values are converted to the model's dtype as torch does.

    Compact changes, from `changed_state_dict(..., compact=True)`, leave out the values that are the
    same as in their base. The model must already have those values, and their keys are reported
    neither as loaded nor as missing. A float32 value in compact changes is rounded without bias if
    the model's tensor is in half precision.

    A checkpoint that a callback has saved with `omit=` also loads into a model with other values.
    What differs is then taken from the run's `.shared` file or from the model's pretrained files,
    and reported as loaded.

    Args:
        module: Any module.
        source: A module, a state dict, a training checkpoint with one inside, or the path of a
            `torch.save` file, a safetensors file or a sharded folder.
        include: What to copy; buffers go with their module. With none, everything.
        exclude: What not to copy. With this or `include`, the source's other keys are ignored.
        key: Which entry of a checkpoint holds the weights, dotted if it lies deeper.
        rename: From the source's path prefixes to the model's, or from compiled patterns to
            their replacements, as in `re.sub`.
        allow_missing: What the source may lack. It keeps its values. If compact changes leave out
            the whole of such a tensor, and the model's values for it differ from the base's, you
            get a warning instead of an error.
        allow_unexpected: Which keys of the source to drop, after renaming.
        allow_mismatched: What may have another shape in the source. It then keeps its values.

    Returns:
        A `LoadReport` with the keys that were loaded and those that were skipped.

    Raises:
        FreezableError: If the source cannot be read, or does not match the model. The message
            lists all that does not match.
    """
    tree = Tree(module)
    refuse_partitioned_params(module)  # refuses a model of which this rank has only pieces
    paths = Paths.of_tree(tree, buffers=True)
    selection = Selection(paths, include, exclude)
    allowed = _Allowed(
        missing=Selection(paths, [allow_missing], strict=False),
        mismatched=Selection(paths, [allow_mismatched], strict=False),
        unexpected=parse(allow_unexpected),
    )
    check_not_offloaded(paths, selection)
    weights = read_weights(source, paths, key, rename)

    if weights.is_compact:
        plan, report = _load_compact_changes(module, tree, selection, allowed, weights)
    else:
        with torch.no_grad():
            plan, report = _plan_or_refuse(tree, selection, allowed, weights)
            _carry_out(plan)

    for part in reversed(tree.modules):  # children first, as in `load_state_dict`
        if part in plan.visited_modules:  # it is selected, or has something selected in it
            run_load_post_hooks(part, list(report.missing_keys), list(report.unexpected_keys))
    return report


@transaction
def _plan_or_refuse(
    tree: Tree, selection: Selection, allowed: _Allowed, weights: Weights
) -> tuple[Plan, LoadReport]:
    """Plan the load of ordinary weights, or raise an error if they do not fit the model.

    Planning already writes to some tensors, such as those of a module that has its own loading
    code. If the weights are refused, the transaction undoes those writes.
    """
    plan, report = _build_and_check_plan(selection, allowed, weights)
    # Under `upcast_trainable`, convert to float32 the targets that would otherwise lose precision.
    upcast_targets_before_load(tree, plan.copies)
    _warn_of_rounding(plan, selection.paths, weights)
    return plan, report


def _load_compact_changes(
    module: nn.Module, tree: Tree, selection: Selection, allowed: _Allowed, changes: Weights
) -> tuple[Plan, LoadReport]:
    """Check that the values which the changes leave out are at hand, and then load the changes."""
    model_state = state_without_wrappers(module)
    comparison = _compare_model_with_base(module, model_state, changes, selection, allowed)
    _refuse_if_any(list(comparison.problems()), changes)
    # `metadata` has the version of each module's format. If the changes lack it, use the model's.
    if not changes.metadata:
        changes = changes._replace(metadata=model_state.metadata)
    with torch.no_grad():
        plan, report = _plan_compact_or_refuse(tree, selection, allowed, changes, comparison)
        _carry_out(plan)
    _keep_omitting(module, changes)  # matters only if a callback saves this model with `omit=`
    return plan, report


def _compare_model_with_base(
    module: nn.Module,
    model_state: Weights,
    changes: Weights,
    selection: Selection,
    allowed: _Allowed,
) -> OmittedValueFinder:
    """Check whether the model has the base's values for the tensors that the changes leave out.

    The constructor of `OmittedValueFinder` does the work. Where the model has other values, it
    looks for the base's values in files, such as a `.shared` file beside the checkpoint.
    """
    folders_to_search = folder_and_parent_of(changes.path) if changes.path else []
    return OmittedValueFinder(
        selection.paths,
        changes.values,
        model_state.values,
        omitted_values_fetcher(module, selection.paths, folders_to_search),
        selection=selection,
        allow_missing=allowed.missing,
        allow_mismatched=allowed.mismatched,
    )


@transaction
def _plan_compact_or_refuse(
    tree: Tree,
    selection: Selection,
    allowed: _Allowed,
    changes: Weights,
    comparison: OmittedValueFinder,
) -> tuple[Plan, LoadReport]:
    """Plan the load of compact changes, or raise an error if they do not fit the model.

    If the changes are refused, the transaction undoes whatever planning has written to the model.
    """
    # Make a whole state dict, by filling in what the changes leave out from the model or a file.
    # Where the changes store only some rows of a tensor, this may write those rows straight into
    # the model's tensor, which saves copying a large table.
    whole_state = comparison.with_omitted_filled_in(may_write_to_model=True)
    plan, report = _build_and_check_plan(selection, allowed, changes._replace(values=whole_state))
    report = _corrected_for_omitted(report, comparison)
    _defer_warning_of_other_base(comparison.names_excused_for_differing)
    # Under `upcast_trainable`, convert to float32 the targets that would otherwise lose precision.
    upcast_targets_before_load(tree, plan.copies)
    # `_warn_of_rounding` is not needed here, since `Plan` rounds compact changes without bias.
    return plan, report


def _build_and_check_plan(
    selection: Selection, allowed: _Allowed, weights: Weights
) -> tuple[Plan, LoadReport]:
    """Build the plan and the report of what it loads. Raise one error with all its problems."""
    plan = Plan(weights, selection, allowed.mismatched)
    plan.build()
    # A module's own loading code may rename a key, so `weights` may lack an unexpected key.
    not_in_model = {name: weights.values.get(name) for name in plan.unexpected}
    report = LoadReport(
        loaded_keys=plan.loaded,
        missing_keys=list(plan.missing),
        unexpected_keys=_selected_keys(not_in_model, allowed.unexpected),
        mismatched_keys=list(plan.mismatched),
        key=weights.key,
    )
    problems = [
        *_problems_with_missing(plan, allowed.missing, not_in_model),
        *_problems_with_unexpected(plan, allowed_keys=set(report.unexpected_keys)),
        *plan.problems,
    ]
    _refuse_if_any(problems or _problems_if_nothing_loads(plan, weights), weights)
    return plan, report


def _carry_out(plan: Plan) -> None:
    """Copy the planned values into the model."""
    for target, value in plan.copies:
        if nn.parameter.is_lazy(target):
            target.materialize(value.shape)
        copy_into(target, value)
    for finish in plan.after_copies:  # such as loading the scales of a quantised weight
        finish()


def _keep_omitting(module: nn.Module, changes: Weights) -> None:
    """Let a callback's later checkpoints leave out the tensors that the loaded `changes` left out.

    A callback with `omit=` leaves out only the tensors that still have their starting values. Say
    that a resumed run builds a frozen layer with new random values, and the load restores the
    base's values from a file. That layer would now look changed, so we tell the callback's tracker
    to count the restored values as starting values.
    """
    omit_tracker = omit_tracker_of(module)
    if omit_tracker is None:  # no callback saves this model with `omit=`
        return
    state_after_load = state_without_wrappers(module).values
    omit_tracker.count_omitted_as_unchanged(changes.values, state_after_load)


def _refuse_if_any(problems: list[str], weights: Weights) -> None:
    """Raise one error with all the problems."""
    if not problems:
        return
    where = f" in {weights.key!r}" if weights.key else ""
    file = f" from '{weights.path}'" if weights.path else ""
    heading = f"The weights{where} do not fit; none were loaded{file}."
    raise FreezableError("\n- ".join([heading, *problems]))


def _corrected_for_omitted(report: LoadReport, comparison: OmittedValueFinder) -> LoadReport:
    """Correct the report of a plan for the keys that compact changes leave out.

    The plan counts those keys as loaded, because a value was filled in for each. Where that value
    was just the model's own, we take the key out of `loaded_keys`. If the model's value also
    differs from the base's, we report the key as missing or as mismatched, according to whether
    `allow_missing` or `allow_mismatched` excused the difference.
    """
    missing = [*report.missing_keys, *comparison.names_excused_for_differing]
    mismatched = [*report.mismatched_keys, *comparison.names_allowed_other_shape]
    return replace(
        report,
        loaded_keys=[key for key in report.loaded_keys if not comparison.keeps_model_value(key)],
        missing_keys=list(dict.fromkeys(missing)),
        mismatched_keys=list(dict.fromkeys(mismatched)),
    )


def _defer_warning_of_other_base(names: list[str]) -> None:
    """Warn, when the transaction ends, that these tensors of the model differ from the base's."""
    if names:
        defer(
            warn,
            f"The changes were saved on a base with other values in {listing(names)}. "
            "They keep the model's values, as allow_missing= permits, so this is not the model "
            "that was saved. Load that base first, or skip them with exclude=.",
        )


def _warn_of_rounding(plan: Plan, paths: Paths, weights: Weights) -> None:
    """Warn if float32 values from a source that mixes precisions go into half precision.

    In such a source, the float32 tensors are the tensors that have trained. They have often moved
    by so little that rounding would undo the training.
    """
    if not any(getattr(value, "dtype", None) in HALF for value in weights.values.values()):
        return
    rounded = [
        paths.name_of(target)
        for target, value in plan.copies
        if target.dtype in HALF
        and value.dtype == torch.float32
        and not is_exact_in(value, target.dtype)
    ]
    if rounded:
        warn(
            f"The source has {listing(dict.fromkeys(rounded))} in float32, and the model has them "
            "in half precision, so much of what they have learned may round away. Load into a "
            "float32 model. Or call upcast_trainable(model) before loading, and then run the model "
            "under autocast, or remove that handle to round without bias."
        )


def _selected_keys(values: dict[str, Any], selectors: list[Any]) -> list[str]:
    """The keys of `values` that the selectors match, when the keys are read as a model's paths."""
    # Give each key a tensor object of its own. Selecting one of two tied keys then does not select
    # the other, and a selector that is a function always gets a tensor.
    stand_ins = {
        name: value.detach() if isinstance(value, Tensor) else torch.empty(0)
        for name, value in values.items()
    }
    selection = Selection(Paths.of_names(stand_ins), [selectors], strict=False)
    return [name for name, stand_in in stand_ins.items() if stand_in in selection]


def _problems_with_missing(
    plan: Plan, allow_missing: Selection, not_in_model: dict[str, Any]
) -> list[str]:
    """One message for the keys that the source lacks and must have, or none.

    `not_in_model` has the source's values whose keys the model lacks, for guessing a `rename`.
    """
    paths = plan.selection.paths
    # A library may compute a tensor, such as a table of positions, and leave it out of its files.
    keys_that_libraries_never_save = builders_of_unsaved_tensors(paths).keys()
    # `plan.missing` maps a key to the model's tensor, or to the module for a key of extra state.
    missing = [
        name
        for name, tensor_or_module in plan.missing.items()
        if tensor_or_module not in allow_missing
        and not is_batch_norm_counter(name)  # old checkpoints predate the counter
        and name not in keys_that_libraries_never_save
    ]
    if not missing:
        return []
    hint = _hint_for_rename(missing, not_in_model, paths)
    return [
        f"Missing from the source: {listing(missing, limit=None)}.{hint} If they are new, name "
        "them in allow_missing=."
    ]


def _problems_with_unexpected(plan: Plan, allowed_keys: set[str]) -> list[str]:
    """One message for the source's keys that the model lacks and that are not allowed, or none."""
    if not plan.selection.is_everything:  # with selectors, the source's other keys are ignored
        return []
    unexpected = [name for name in plan.unexpected if name not in allowed_keys]
    if not unexpected:
        return []
    return [
        f"Not in the model: {listing(unexpected, limit=None)}. Map them with rename=, or drop them "
        "with allow_unexpected=."
    ]


def _problems_if_nothing_loads(plan: Plan, weights: Weights) -> list[str]:
    """One message if the source has values and none of them would be loaded, or else none."""
    if plan.loaded or not weights.values:
        return []
    return [
        f"Nothing would be loaded: the source has {listing(weights.values, limit=4)}, and the "
        f"selection has {listing(plan.missing, limit=4) or 'no weights that fit'}. Check the "
        "selectors, or map the names with rename=."
    ]


def _hint_for_rename(missing: list[str], not_in_model: dict[str, Any], paths: Paths) -> str:
    """A sentence for the message, if the source seems to have missing keys under other names."""
    # Try adding or dropping a prefix. `hits` counts the source's tensors that would then fit.
    guess = guess_prefix(not_in_model, paths)
    if guess.hits > len(missing) / 2:
        return f" They fit under another prefix: pass rename={guess.rename!r}."
    near = closest(missing[0], not_in_model)
    if near:
        return f" The source has {near[0]!r}: map such names with rename=."
    return ""
