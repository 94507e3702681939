"""`load_weights`: all of it, or nothing."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from .._core.transaction import afterwards, transaction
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
    """What `load_weights` did, by the model's names.

    >>> report = freezable.load_weights(model, {"head.bias": torch.ones(2)}, allow_missing="*")
    >>> report.loaded_keys, report.missing_keys[:1], report.unexpected_keys
    (['head.bias'], ['encoder.0.weight'], [])
    """

    #: What was copied.
    loaded_keys: list[str]
    #: What the source lacked, and has kept its value.
    missing_keys: list[str]
    #: What `allow_unexpected` dropped.
    unexpected_keys: list[str]
    #: What has another shape in the source, and has kept its value by `allow_mismatched`.
    mismatched_keys: list[str] = field(default_factory=list)
    #: The nested entry of the checkpoint that was read, or None for the top level.
    key: str | None = None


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

    Parameters keep their identity, ties, freezes and flat links.

    Compact changes load only onto their base: all that they leave out must be as it was then.
    That is reported neither as loaded nor as missing. Where they have float32 and the model has
    half precision, they are rounded without bias. Any other source is cast as torch does.

    A checkpoint that was saved with `omit=` also loads onto other values. What differs is then
    taken from the run's shared file or from the model's pretrained files, and reported as loaded.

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
            out such a tensor, and the model's differs from their base, that is only a warning.
        allow_unexpected: Which keys of the source to drop, after renaming.
        allow_mismatched: What may have another shape in the source. It then keeps its values.
    """
    tree = Tree(module)
    check_whole(module)
    paths = Paths.of_tree(tree, buffers=True)
    selection = Selection(paths, include, exclude)
    may_lack = Selection(paths, [allow_missing], strict=False)
    may_differ = Selection(paths, [allow_mismatched], strict=False)
    droppable = parse(allow_unexpected)
    check_not_offloaded(paths, selection)
    weights = read_weights(source, paths, key, rename)
    base = None
    if weights.is_compact:
        own = state_of(module)
        beside = folders_beside(weights.path) if weights.path else []
        fetcher = fetcher_for(module, paths, beside)
        base = BaseCheck(
            paths, weights.values, own.values, fetcher, selection, may_lack, may_differ
        )
        weights = weights._replace(metadata=weights.metadata or own.metadata)
        _refuse(list(base.problems()), weights)

    @transaction
    def check() -> tuple[Plan, dict[str, None]]:
        completed = weights._replace(values=base.completed(in_place=True)) if base else weights
        plan = Plan(paths, selection, may_differ, completed)
        missing, rebuilt = plan.missing, never_saved(paths)
        unexpected = plan.unexpected if selection.is_everything else []
        dropped = _dropped(plan.unexpected, completed, droppable)
        problems = _mismatches(
            [
                name
                for name, entry in missing.items()
                if entry not in may_lack and not is_optional(name) and name not in rebuilt
            ],
            [name for name in unexpected if name not in dropped],
            {name: completed.values.get(name) for name in plan.unexpected},
            paths,
        )
        problems += plan.problems
        if not problems and not plan.loaded and weights.values:
            problems.append(
                f"Nothing would be loaded: the source has {listing(weights.values, 4)}, and the "
                f"selection has {listing(missing, 4) or 'no weights that fit'}. Check the "
                "selectors, or map the names with rename=."
            )
        _refuse(problems, weights)
        if base:
            _report_omitted(plan, base, weights)
        prepare_to_load(tree, plan.copies)
        if not base:
            _warn_of_rounding(plan, paths, weights)
        return plan, dropped

    with torch.no_grad():
        plan, dropped = check()
        for target, value in plan.copies:
            if nn.parameter.is_lazy(target):
                target.materialize(value.shape)
            copy_into(target, value)
        for finish in plan.finishes:
            finish()
    omission = omission_of(module)
    if base and omission:
        omission.note_loaded(weights.values, state_of(module).values)
    for part in reversed(tree.modules):
        if part in plan.touched:
            run_load_post_hooks(part, list(plan.missing), list(dropped))
    return LoadReport(
        plan.loaded, list(plan.missing), list(dropped), list(plan.mismatched), weights.key
    )


def _refuse(problems: list[str], weights: Weights) -> None:
    if problems:
        where = f" in {weights.key!r}" if weights.key else ""
        file = f" from '{weights.path}'" if weights.path else ""
        heading = f"The weights{where} do not fit; none were loaded{file}."
        raise FreezableError("\n- ".join([heading, *problems]))


def _report_omitted(plan: Plan, base: BaseCheck, weights: Weights) -> None:
    """The plan was given the model's own values for what compact changes leave out."""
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
        afterwards(
            warn,
            f"The changes were saved on a base with other values in {listing(base.excused)}. "
            "They keep the model's values, as allow_missing= permits, so this is not the model "
            "that was saved. Load that base first, or skip them with exclude=.",
        )


def _warn_of_rounding(plan: Plan, paths: Paths, weights: Weights) -> None:
    """A source that mixes the two precisions has trained in float32, often by very little."""
    if not any(getattr(value, "dtype", None) in HALF for value in weights.values.values()):
        return
    if rounded := [
        paths.name_of(target)
        for target, value in plan.copies
        if target.dtype in HALF
        and value.dtype == torch.float32
        and not is_exact_in(value, target.dtype)
    ]:
        warn(
            f"The source has {listing(dict.fromkeys(rounded))} in float32, and the model has them "
            "in half precision, so much of what they have learned may round away. Load into a "
            "float32 model. Or call upcast_trainable(model) before loading, and then run the model "
            "under autocast, or remove that handle to round without bias."
        )


def _dropped(unexpected: list[str], weights: Weights, selectors: list[Any]) -> dict[str, None]:
    # A tensor of its own for each key, so that tied keys stay apart and predicates apply.
    values = (weights.values.get(name) for name in unexpected)
    keys = {
        n: v.detach() if isinstance(v, Tensor) else torch.empty(0)
        for n, v in zip(unexpected, values)
    }
    selection = Selection(Paths.of_names(keys), [selectors], strict=False)
    return {name: None for name, stand_in in keys.items() if stand_in in selection}


def _mismatches(
    missing: list[str], unexpected: list[str], unused: dict[str, Any], paths: Paths
) -> list[str]:
    problems = []
    if missing:
        guess, hint = guess_prefix(unused, paths), ""
        if guess.hits > len(missing) / 2:
            hint = f" They fit under another prefix: pass rename={guess.rename!r}."
        elif near := closest(missing[0], unused):
            hint = f" The source has {near[0]!r}: map such names with rename=."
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
