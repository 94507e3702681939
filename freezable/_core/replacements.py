"""Saying why `unfreeze` leaves off a layer that has replaced a frozen one.

transformers' `resize_token_embeddings` builds a new output layer, and copies `requires_grad` from
the old one. The new layer is then off by hand, and not by a freeze. We cannot switch it on, since
`nn.Embedding.from_pretrained` also gives a layer that is off, and that one is meant to stay so.
"""

from weakref import WeakSet

from torch import nn

from .._errors import listing, warn
from .._selectors import Selection
from .._torch.hooks import watch_submodules
from .._torch.tensors import is_quantised
from .._torch.tree import Tree, own_modules, own_parameters, present
from .record import lasting_flag, record_of

#: The layers that took the place of a frozen one, and came with their flags off.
_replacements: WeakSet[nn.Module] = WeakSet()


def watch_replacements() -> None:
    watch_submodules(_note_replacement)


def _note_replacement(parent: nn.Module, name: str, new: nn.Module) -> None:
    siblings = own_modules(parent)
    if name not in siblings or siblings[name] is None:
        return
    old_params = present(own_parameters(siblings[name]))
    for param_name, param in present(own_parameters(new)).items():
        if param_name not in old_params or param.requires_grad or record_of(param):
            continue
        old = old_params[param_name]
        record = record_of(old)
        if record and record.freezes and record.unfrozen_flag(old):
            _replacements.add(new)


def warn_of_replacements(selection: Selection, tree: Tree) -> None:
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
        _replacements.difference_update(owner for owner, _ in left_off)


def _is_off_by_hand(param: nn.Parameter) -> bool:
    record = record_of(param)
    is_frozen = record is not None and bool(record.freezes)
    return not (is_frozen or lasting_flag(param) or is_quantised(param))
