"""`load_weights`, which loads everything or nothing.

`load_state_dict` copies as it goes, so an error leaves a model half loaded, and `strict=False`
excuses every missing key at once. Here all is checked first, in a transaction, and the user names
each exception. Only then are the values copied.

A *transaction* undoes its writes to the model if an exception ends it. *Compact changes* are a
checkpoint that stores only what differs from the *base*, which is the model before it trained. A
*target* is the model's tensor that a value goes into.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._core.transaction import defer, transaction
from .._errors import FreezableError, closest, listing, warn
from .._memory.precision.casts import is_exact_in
from .._memory.precision.upcast import prepare_to_load
from .._selectors import Selection, Selector, parse
from .._torch.paths import Paths
from .._torch.private.modules import run_load_post_hooks
from .._torch.tensors import HALF
from .._torch.tree import Tree
from .._training.distributed.sharded import check_whole
from .base import BaseCheck
from .compact import Omitted
from .fetch import folders_beside
from .names import Rename, guess_prefix
from .omit import fetcher_for, omission_of
from .plan import Plan, is_optional
from .source import Source, Weights, check_not_offloaded, never_saved, read_weights, state_of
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
    #: These select among the source's keys, so they are only parsed.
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

    The result of `changed_state_dict(..., compact=True)` loads only into a model that has the same
    values as its base in all that it leaves out. Those keys are reported neither as loaded nor as
    missing. If it has float32 where the model has half precision, it is rounded without bias.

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
        allow_missing: What the source may lack. It keeps its values. Where compact changes leave
            out the whole of such a tensor, and the model's differs from their base, that is only
            a warning.
        allow_unexpected: Which keys of the source to drop, after renaming.
        allow_mismatched: What may have another shape in the source. It then keeps its values.

    Returns:
        A `LoadReport` with the keys that were loaded and those that were skipped.

    Raises:
        FreezableError: If the source cannot be read, or does not match the model. The message
            lists all that does not match.
    """
    tree = Tree(module)
    check_whole(module)  # refuses a model of which this rank has only pieces
    paths = Paths.of_tree(tree, buffers=True)
    selection = Selection(paths, include, exclude)
    allowed = _Allowed(
        missing=Selection(paths, [allow_missing], strict=False),
        mismatched=Selection(paths, [allow_mismatched], strict=False),
        unexpected=parse(allow_unexpected),
    )
    check_not_offloaded(paths, selection)
    weights = read_weights(source, paths, key, rename)

    base = None
    if weights.is_compact:
        own = state_of(module)
        beside = folders_beside(weights.path) if weights.path else []
        fetcher = fetcher_for(module, paths, beside)
        base = BaseCheck(
            paths,
            weights.values,
            own.values,
            fetcher,
            selection,
            allowed.missing,
            allowed.mismatched,
        )
        # If the changes lack the modules' versions, assume that they have the model's.
        weights = weights._replace(metadata=weights.metadata or own.metadata)
        _refuse_if_any(list(base.problems()), weights)

    with torch.no_grad():
        plan, dropped = _checked_plan(tree, selection, allowed, weights, base)
        for target, value in plan.copies:
            if nn.parameter.is_lazy(target):
                target.materialize(value.shape)
            copy_into(target, value)
        for finish in plan.finishes:
            finish()

    # If a callback saves this model with `omit=`, it should go on leaving out the same tensors.
    omission = omission_of(module)
    if base and omission:
        omission.note_loaded(weights.values, state_of(module).values)
    for part in reversed(tree.modules):  # children first, as in `load_state_dict`
        if part in plan.touched:
            run_load_post_hooks(part, list(plan.missing), list(dropped))
    return LoadReport(plan.loaded, list(plan.missing), dropped, list(plan.mismatched), weights.key)


@transaction
def _checked_plan(
    tree: Tree, selection: Selection, allowed: _Allowed, weights: Weights, base: BaseCheck | None
) -> tuple[Plan, list[str]]:
    """A plan without problems, and the keys that `allow_unexpected` drops.

    `base` is None unless the weights are compact changes. Planning may write to the model. If the
    weights are refused, the transaction undoes that.
    """
    paths = selection.paths
    completed = weights
    if base:
        completed = weights._replace(values=base.completed(in_place=True))
    plan = Plan(paths, selection, allowed.mismatched, completed)

    rebuilt = never_saved(paths)  # tables that a library leaves out of its files
    missing = [
        name
        for name, part in plan.missing.items()
        if part not in allowed.missing and not is_optional(name) and name not in rebuilt
    ]
    unused = {name: completed.values.get(name) for name in plan.unexpected}
    dropped = _selected_keys(unused, allowed.unexpected)
    unexpected = []
    if selection.is_everything:  # with selectors, the source's other keys are ignored
        droppable = set(dropped)
        unexpected = [name for name in plan.unexpected if name not in droppable]

    problems = _problems_with_keys(missing, unexpected, unused, paths)
    problems += plan.problems
    if not problems and not plan.loaded and weights.values:
        problems.append(
            f"Nothing would be loaded: the source has {listing(weights.values, 4)}, and the "
            f"selection has {listing(plan.missing, 4) or 'no weights that fit'}. Check the "
            "selectors, or map the names with rename=."
        )
    _refuse_if_any(problems, weights)

    if base:
        _report_omitted(plan, base, weights)
    # Under `upcast_trainable`, convert to float32 the targets that would otherwise lose precision.
    prepare_to_load(tree, plan.copies)
    if not base:  # compact changes are rounded without bias, so need no warning
        _warn_of_rounding(plan, paths, weights)
    return plan, dropped


def _refuse_if_any(problems: list[str], weights: Weights) -> None:
    """Raise one error with all the problems."""
    if not problems:
        return
    where = f" in {weights.key!r}" if weights.key else ""
    file = f" from '{weights.path}'" if weights.path else ""
    heading = f"The weights{where} do not fit; none were loaded{file}."
    raise FreezableError("\n- ".join([heading, *problems]))


def _report_omitted(plan: Plan, base: BaseCheck, weights: Weights) -> None:
    """Correct the plan's lists of keys for what compact changes leave out.

    The plan was given the model's own values for those, and so it counts them as loaded.
    """
    plan.loaded = [
        name
        for name in plan.loaded
        if name in base.patched
        or name in base.fetched
        or not isinstance(weights.values.get(name), Omitted)
    ]
    plan.missing.update(dict.fromkeys(base.excused))
    plan.mismatched.update(dict.fromkeys(base.mismatched))
    if base.excused:
        defer(
            warn,
            f"The changes were saved on a base with other values in {listing(base.excused)}. "
            "They keep the model's values, as allow_missing= permits, so this is not the model "
            "that was saved. Load that base first, or skip them with exclude=.",
        )


def _warn_of_rounding(plan: Plan, paths: Paths, weights: Weights) -> None:
    """Warn if float32 values from a source that mixes precisions go into half precision.

    In such a source, the float32 tensors are those that have trained, and often by very little.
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
    """Apply selectors to some of the source's keys, as if they were a model's."""
    # A tensor of its own for each key, so that tied keys stay apart and predicates apply.
    stand_ins = {
        name: value.detach() if isinstance(value, Tensor) else torch.empty(0)
        for name, value in values.items()
    }
    selection = Selection(Paths.of_names(stand_ins), [selectors], strict=False)
    return [name for name, stand_in in stand_ins.items() if stand_in in selection]


def _problems_with_keys(
    missing: list[str], unexpected: list[str], unused: dict[str, Any], paths: Paths
) -> list[str]:
    """Describe missing and unexpected keys.

    `unused` has the source's values whose keys the model lacks, from which a `rename` is guessed.
    """
    problems = []
    if missing:
        hint = _hint_for_rename(missing, unused, paths)
        problems.append(
            f"Missing from the source: {listing(missing, None)}.{hint} If they are new, name them "
            "in allow_missing=."
        )
    if unexpected:
        problems.append(
            f"Not in the model: {listing(unexpected, None)}. Map them with rename=, or drop them "
            "with allow_unexpected=."
        )
    return problems


def _hint_for_rename(missing: list[str], unused: dict[str, Any], paths: Paths) -> str:
    """A sentence for the message, if the source seems to have missing keys under other names."""
    guess = guess_prefix(unused, paths)
    if guess.hits > len(missing) / 2:
        return f" They fit under another prefix: pass rename={guess.rename!r}."
    near = closest(missing[0], unused)
    if near:
        return f" The source has {near[0]!r}: map such names with rename=."
    return ""
