"""Warnings for calls that work, but probably not as their author meant. None changes a result.

A parameter is *off by hand* if something other than a freeze has switched `requires_grad` off.
"""

from weakref import WeakSet

from torch import nn

from .._errors import listing, warn, warn_once
from .._selectors import Selection
from .._torch.hooks import on_any_submodule_assigned
from .._torch.paths import Paths
from .._torch.tensors import is_quantised, pairs_sharing_memory
from .._torch.tree import Tree, own_modules, own_parameters, without_none
from .listeners import Change, listener
from .record import Freeze, Record, flags_outside_as_frozen, record_of, trains_outside_as_frozen
from .transaction import defer

#: The layers that took the place of a frozen one, and came with their flags off.
_replacements: WeakSet[nn.Module] = WeakSet()


def warn_of_repeat(records: list[Record], by: object, site: tuple[str, int]) -> None:
    """Warn the second time that one line freezes the same parameters, and not again.

    `records` has one record for each parameter, with the freezes that are open before this call.
    `by` identifies the module that `freeze` was called on, and `site` is the call's file and line.
    """
    if not records or not all(record.freezes for record in records):
        return
    stacks = {record.freezes for record in records}  # most parameters have equal stacks
    # Take the lowest count, since an earlier call counts only if it froze all these parameters.
    earlier_calls = min(_count_freezes_from(stack, by, site) for stack in stacks)
    if earlier_calls == 1:
        # `defer` holds the warning back until `freeze` has done its work.
        defer(
            warn,
            "This line has frozen the same parameters before, and that freeze is still open. "
            "Freezes stack, so each needs its own unfreeze(). Use train_only() to state what "
            "trains, or as_frozen() to freeze for a while.",
        )


def _count_freezes_from(stack: tuple[Freeze, ...], by: object, site: tuple[str, int]) -> int:
    return sum(freeze.by is by and freeze.site == site for freeze in stack)


def warn_of_quantised(selection: Selection, tree: Tree) -> None:
    """Warn if `unfreeze` or `train_only` has selected quantised weights, which cannot train.

    There is no warning if another selected weight or an adapter trains, since the selection can
    then still learn, as in QLoRA. A temporary freeze by `as_frozen` is ignored.
    """
    initialised = [param for _, _, param in tree.slots if not nn.parameter.is_lazy(param)]
    params = selection.filter(initialised)
    # Weights and adapters have two or more dimensions, whereas biases and norms have one.
    if any(trains_outside_as_frozen(param) and param.dim() > 1 for param in params):
        return
    stuck = [
        param for param in params if not trains_outside_as_frozen(param) and is_quantised(param)
    ]
    if stuck:
        names = listing(map(selection.paths.name_of, stuck))
        warn_once(
            subjects=[tree.root],
            cause=names,
            message=f"{names} are quantised and take no gradient, so at most biases and norms "
            "train in this selection. Add adapters to these layers, or leave them out of the "
            "quantisation.",
        )


@listener
def _warn_of_overlaps(change: Change) -> None:
    """Warn if a call leaves a frozen parameter sharing memory with a parameter that trains.

    The call must have switched `requires_grad` of one of the two. Otherwise each later call would
    warn of the same pair again. The warning names only the first such pair.
    """
    if not change.is_freeze_or_unfreeze:  # `as_frozen` or a rollback leaves no lasting change
        return
    # The `requires_grad` of each of the model's parameters, ignoring any open `as_frozen` block.
    flags = flags_outside_as_frozen(change.recorded)
    is_mixed = any(flags) and not all(flags)
    if flags == change.flags_before or not is_mixed:
        return
    params = [param for _owner, param, _record in change.recorded]
    trains = dict(zip(params, flags))
    switched = change.switched_params()
    for first, second in pairs_sharing_memory(list(trains)):
        if trains[first] != trains[second] and (first in switched or second in switched):
            trainable, frozen = (first, second) if trains[first] else (second, first)
            paths = Paths.of_tree(change.tree)
            warn(
                f"{paths.name_of(frozen)!r} is frozen, but shares memory with "
                f"{paths.name_of(trainable)!r}, which trains and will move it. Freeze both, or "
                "give it memory of its own with p.data = p.data.clone()."
            )
            return


def warn_of_replacements(selection: Selection, tree: Tree) -> None:
    """Warn that `unfreeze` does not make a layer train, if the layer has replaced a frozen one.

    transformers' `resize_token_embeddings` builds a new output layer, and copies `requires_grad`
    from the old one. The new layer has no freeze to undo, so it counts as off by hand. We must not
    switch such layers on, because some are meant to be off, as from `nn.Embedding.from_pretrained`.
    """
    if not _replacements:
        return
    left_off = []
    for owner, _, param in tree.slots:
        if owner in _replacements and param in selection and _is_off_by_hand(param):
            left_off.append((owner, param))
    if left_off:
        names = listing(selection.paths.name_of(param) for _, param in left_off)
        layers = ", ".join(dict.fromkeys(selection.paths.name_of(owner) for owner, _ in left_off))
        warn(
            f"{names} stay frozen. Their layer replaced a frozen one after freeze(), as in "
            "resize_token_embeddings(), and came with requires_grad off. To train them, call "
            f"unfreeze({layers!r}, partial=False), or replace the layer before you freeze."
        )
        # Warn only once of each layer.
        _replacements.difference_update(owner for owner, _ in left_off)


def _is_off_by_hand(param: nn.Parameter) -> bool:
    record = record_of(param)
    is_frozen = record is not None and bool(record.freezes)
    return not (is_frozen or trains_outside_as_frozen(param) or is_quantised(param))


def watch_replacements() -> None:
    """From now on, note the layers that `warn_of_replacements` speaks of."""
    on_any_submodule_assigned(_note_replacement)


def _note_replacement(parent: nn.Module, name: str, new: nn.Module) -> None:
    """Note `new` if it replaces a frozen child of `parent`, and comes with a flag switched off."""
    # This runs just before `new` is assigned, so `parent` still has the old child under `name`.
    children = own_modules(parent)
    if name not in children or children[name] is None:
        return
    old_params = without_none(own_parameters(children[name]))
    for param_name, param in without_none(own_parameters(new)).items():
        # A parameter with a record is one that we have seen before, so we know why it is off.
        is_new_and_off = not param.requires_grad and record_of(param) is None
        old = old_params.get(param_name)
        if is_new_and_off and old is not None and _is_off_only_by_freeze(old):
            _replacements.add(new)


def _is_off_only_by_freeze(param: nn.Parameter) -> bool:
    record = record_of(param)
    return bool(record and record.freezes and record.trains_once_unfrozen(param))
