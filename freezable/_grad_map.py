"""The per-module maps that keep records through copies, pickles and new parameters.

A `Record` can be reached in two ways, because neither survives everything:

- From its parameter. This is the truth. It finds ties between modules that know nothing of each
  other, and follows a parameter that `prune` or `parametrize` moves.
- From each owner's `GradMap`, by local name. When torch replaces a parameter (`to_empty`,
  `assign=True`, FSDP2), the new one starts from a copy of the record that it finds there.
"""

import copy
from collections import OrderedDict
from collections.abc import Iterable
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList

from ._errors import FreezableError, check_version
from ._follow import watch_wrappers
from ._record import Freeze, Record, attach, record_of
from ._tree import Tree, own_modules, own_parameters, present

PICKLE_VERSION = 2
#: What state with nothing to say pickles as, so that such a pickle loads without this package.
NOTHING = (OrderedDict, ())

_MAP = "_freezable_grad_map"
_TOKEN = "_freezable_token"

#: For each slot of a tree: the owner, the parameter and its record.
Links: TypeAlias = list[tuple[nn.Module, nn.Parameter, Record]]


class GradMap:
    """The records of the parameters that one module owns, by local name."""

    __slots__ = ("params", "records")

    def __init__(self, params: dict[str, Any]) -> None:
        self.params = params
        self.records: dict[str, Record] = {}

    def __getitem__(self, name: str) -> Record:
        return self.records[name]

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        """Copies and pickles get the state that applies once all blocks have ended."""
        live = {name: record_of(param) for name, param in present(self.params).items()}
        saved = []
        for name, record in {**self.records, **present(live)}.items():
            if record.freezes or record.blocks or record.entries:
                freezes = [freeze[:3] for freeze in record.freezes]
                flag = record.flag if record.blocks else None
                saved.append((name, freezes, flag, record.on_meta, record.entries))
        return (restore_grad_map, (PICKLE_VERSION, self.params, saved)) if saved else NOTHING


def check_pickle_version(version: int) -> None:
    check_version("This model was pickled", version, PICKLE_VERSION)


def restore_grad_map(version: int, params: dict[str, Any], saved: list[Any]) -> GradMap:
    """Stored pickles call this function by its name and module."""
    check_pickle_version(version)
    watch_wrappers()
    grad_map = GradMap(params)
    for name, freezes, flag, on_meta, *since_version_2 in saved:
        record = Record(tuple(Freeze(*freeze) for freeze in freezes), on_meta)
        record.entries = since_version_2[0] if since_version_2 else None
        if (param := params.get(name)) is not None:
            if flag is not None:
                record.set_lasting_flag(param, flag)
            if not (on_meta and not param.is_meta):  # else `link` has yet to switch it off
                record = record_of(param) or attach(param, record)
        grad_map.records[name] = record
    return grad_map


def token(module: nn.Module) -> object:
    """What marks a freeze as this module's own. A copy of the module has a token of its own."""
    return vars(module).setdefault(_TOKEN, object())


def share_token(module: nn.Module, heir: nn.Module) -> None:
    vars(heir)[_TOKEN] = token(module)


def tokens(modules: Iterable[nn.Module]) -> dict[object, nn.Module]:
    return {vars(module)[_TOKEN]: module for module in modules if _TOKEN in module.__dict__}


def mapped_record(owner: nn.Module, name: str) -> Record | None:
    """The record that an owner keeps under this name."""
    grad_map = getattr(owner, _MAP, None)  # compiled code would not notice a new key in `__dict__`
    return grad_map.records.get(name) if type(grad_map) is GradMap else None


def link(tree: Tree) -> Links | None:
    """Find the record of each parameter, and make those that are missing.

    Returns None while `functional_call` has put other tensors in the parameters' places.
    """
    links = []
    for owner, name, param in tree.slots:
        record = record_of(param)
        if record is None or record is not mapped_record(owner, name):
            return _relink(tree)
        links.append((owner, param, record))
    return links


def require_link(tree: Tree) -> Links:
    links = link(tree)
    if links is None:
        raise FreezableError(
            "The model holds plain tensors in place of its parameters, as it does during "
            "functional_call. Make this call outside it; as_frozen() works inside."
        )
    return links


def _relink(tree: Tree) -> Links | None:
    predecessors: dict[Tensor, list[Record]] = {}
    for owner, name, param in tree.slots:
        if record_of(param) is None:
            if not (isinstance(param, nn.Parameter) or isinstance(owner, torch.jit.ScriptModule)):
                return None
            places = _places(tree, owner, name)
            old = [mapped_record(module, key) for module, key in places if _MAP in vars(module)]
            predecessors.setdefault(param, []).extend([record for record in old if record][:1])
    links = []
    for owner, name, param in tree.slots:
        record = record_of(param) or attach(param, _inherit(param, predecessors[param]))
        for module, key in _places(tree, owner, name):
            if type(vars(module).get(_MAP)) is not GradMap:
                vars(module)[_MAP] = GradMap(own_parameters(module))
            vars(module)[_MAP].records[key] = record
        links.append((owner, param, record))
    return links


def _places(tree: Tree, owner: nn.Module, name: str) -> list[tuple[nn.Module, str]]:
    """Where a parameter stands, and where it did before `parametrize`, `prune` or the like."""
    places = [(owner, name)]
    if name.endswith(("_orig", "_g", "_v")):
        base = name.rpartition("_")[0]
        if isinstance(vars(owner).get(base), Tensor):
            places.append((owner, base))
    elif type(owner) is ParametrizationList:
        lists = tree.parent(owner)
        if lists is not None and (host := tree.parent(lists)) is not None:
            places += [(host, base) for base, m in own_modules(lists).items() if m is owner]
    return places


def _inherit(param: Tensor, predecessors: list[Record]) -> Record:
    """The record of a new parameter. It is a copy, as parameters that were tied may not be now."""
    if not predecessors:
        return Record()
    # Of newly tied parameters the most frozen one counts, without what was undone on another.
    undone = {id(freeze) for old in predecessors for freeze in old.undone}
    heirs = list(map(copy.copy, reversed(predecessors)))
    for heir in heirs:
        heir.freezes = tuple(freeze for freeze in heir.freezes if id(freeze) not in undone)
        heir.undone = ()
    record = max(heirs, key=lambda heir: (len(heir.freezes), bool(heir.entries)))
    if record.on_meta and record.freezes:
        # `from_pretrained` swaps meta parameters for trainable ones. That is no user's choice.
        param.requires_grad = False
    record.on_meta = record.on_meta and param.is_meta
    return record
