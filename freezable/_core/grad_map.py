"""The per-module maps that keep records through copies, pickles and new parameters.

A `Record` can be reached in two ways, because neither survives everything:

- From its parameter. This is the truth. It finds ties between modules that know nothing of each
  other, and stays with a parameter that `prune` or `parametrize` moves.
- From each owner's `GradMap`, by local name. When torch replaces a parameter (`to_empty`,
  `assign=True`, FSDP2), the new one starts from a copy of the record that it finds there.
"""

import copy
import functools
import weakref
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList

from .._errors import FreezableError, check_version
from .._torch.tensors import is_quantised
from .._torch.tree import Tree, own_modules, own_parameters, present
from .listeners import note_use
from .record import Freeze, Record, Recorded, attach, record_of, stored_eval

PICKLE_VERSION = 3
#: State that need not be stored pickles as this, which loads without this package.
NOTHING = (OrderedDict, ())

_MAP = "_freezable_grad_map"
T = TypeVar("T")


class ByModule(dict[int, T]):
    """Values by the `id` of their module. A value must not keep that module alive."""

    def reference(self, module: nn.Module) -> Callable[[], Any]:
        """A weak reference for a value to keep. It drops the value when the module is freed."""
        return weakref.ref(module, functools.partial(self.pop, id(module)))


#: The maps of plain modules that have nothing frozen. Such a module has no attribute of ours, so it
#: copies and pickles as if this package were not installed. But building its map anew for each
#: `as_frozen()` block would be slow.
_idle_maps: ByModule["GradMap"] = ByModule()
#: The `FreezableModule`s whose maps the metaclass has recorded.
_permanent: ByModule[object] = ByModule()


class GradMap:
    """The records of the parameters that one module owns, by local name."""

    __slots__ = ("is_permanent", "params", "records", "ref")

    def __init__(self, params: dict[str, Any]) -> None:
        #: In a map that has just been unpickled, the module's dict of parameters. Other maps reach
        #: that dict through the weak `ref`, so that an idle map keeps nothing alive.
        self.params = params
        #: Whether the map stays on its module when nothing is frozen, as in a `FreezableModule`.
        self.is_permanent = False
        self.ref: Callable[[], nn.Module | None] = lambda: None
        self.records: dict[str, Record] = {}

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        """Copies and pickles get the state that applies once all blocks have ended."""
        module = self.ref()
        params = self.params if module is None else own_parameters(module)
        live = {name: record_of(param) for name, param in present(params).items()}
        saved = []
        for name, record in {**self.records, **present(live)}.items():
            if record.freezes or record.blocks or record.entries:
                freezes = [freeze[:3] for freeze in record.freezes]
                flag = record.flag if record.blocks else None
                saved.append((name, freezes, flag, record.on_meta, record.entries))
        return (restore_grad_map, (PICKLE_VERSION, params, saved)) if saved else NOTHING


def check_pickle_version(version: int) -> None:
    check_version("This model was pickled", version, PICKLE_VERSION)


def restore_grad_map(version: int, params: dict[str, Any], saved: list[Any]) -> GradMap:
    check_pickle_version(version)
    note_use()
    grad_map = GradMap(params)
    for name, freezes, flag, on_meta, *since_version_2 in saved:
        stack = tuple(Freeze(by, stored_eval(eval, version), found) for by, eval, found in freezes)
        record = Record(stack, on_meta)
        record.entries = since_version_2[0] if since_version_2 else None
        if (param := params.get(name)) is not None:
            if flag is not None:
                record.set_lasting_flag(param, flag)
            if not (on_meta and not param.is_meta):  # else `find_records` will switch it off
                record = record_of(param) or attach(param, record)
        grad_map.records[name] = record
    return grad_map


def mapped_record(owner: nn.Module, name: str) -> Record | None:
    """The record that an owner keeps under this name."""
    grad_map = getattr(owner, _MAP, None)  # compiled code would not notice a new key in `__dict__`
    return grad_map.records.get(name) if type(grad_map) is GradMap else None


def find_records(tree: Tree) -> Recorded | None:
    """Find the record of each parameter, and make those that are missing.

    Returns None while `functional_call` has put other tensors in the parameters' places.
    """
    recorded: list[tuple[nn.Module, nn.Parameter, Record]] = []
    records: dict[str, Record] = {}
    latest = None
    # In a `FreezableModule` an idle map counts as missing, so that it is made permanent.
    idle = {} if id(tree.root) in _permanent else _idle_maps
    for owner, name, param in tree.slots:
        if owner is not latest:
            grad_map, latest = idle.get(id(owner)) or owner.__dict__.get(_MAP), owner
            is_known = type(grad_map) is GradMap and grad_map.ref() is not None  # not just copied
            records = grad_map.records if is_known and grad_map else {}
        record = record_of(param)
        if record is None or record is not records.get(name):
            return _make_records(tree)
        recorded.append((owner, param, record))
    return recorded


def require_records(tree: Tree) -> Recorded:
    recorded = find_records(tree)
    if recorded is None:
        raise FreezableError(
            "The model holds plain tensors in place of its parameters, as it does during "
            "functional_call. Make this call outside it; as_frozen() works inside."
        )
    return recorded


def store_maps(tree: Tree, recorded: Recorded) -> None:
    """Put the maps that are in use on their modules, and take the others off."""
    if id(tree.root) in _permanent:
        return
    needed = {o for o, _, r in recorded if r.blocks or r.freezes or r.entries or r.undone}
    if ParametrizationList in map(type, needed):
        needed.update([layer for owner in needed for layer, _ in _places(tree, owner, "")])
    for module in needed:
        if grad_map := _idle_maps.pop(id(module), None):
            module.__dict__[_MAP] = grad_map
    for module in tree.modules:
        if module in needed or _MAP not in (attributes := module.__dict__):
            continue
        grad_map = attributes[_MAP]
        if type(grad_map) is not GradMap or grad_map.ref() is not module:  # it came with a copy
            _new_idle_map(module).records.update(getattr(grad_map, "records", {}))
        elif not grad_map.is_permanent:
            _idle_maps[id(module)] = attributes.pop(_MAP)


def keep_maps(root: nn.Module) -> None:
    """Record the maps of a new `FreezableModule`, which stay on their modules for good."""
    _permanent[id(root)] = _permanent.reference(root)
    # Parts that were finished earlier are skipped, or nesting would take quadratic time.
    _make_records(Tree(root, skip=lambda part: id(part) in _permanent))


def _map_of(module: nn.Module) -> GradMap | None:
    grad_map = vars(module).get(_MAP)
    return grad_map if type(grad_map) is GradMap else _idle_maps.get(id(module))


def _new_idle_map(module: nn.Module) -> GradMap:
    vars(module).pop(_MAP, None)
    grad_map = _idle_maps[id(module)] = GradMap({})
    grad_map.ref = _idle_maps.reference(module)
    return grad_map


def _make_records(tree: Tree) -> Recorded | None:
    predecessors: dict[Tensor, list[Record]] = {}
    for owner, name, param in tree.slots:
        if record_of(param) is None:
            if not (isinstance(param, nn.Parameter) or isinstance(owner, torch.jit.ScriptModule)):
                return None
            maps = [(_map_of(module), key) for module, key in _places(tree, owner, name)]
            old = [found.records[key] for found, key in maps if found and key in found.records]
            predecessors.setdefault(param, []).extend(old[:1])
    recorded = []
    for owner, name, param in tree.slots:
        record = record_of(param) or attach(param, _inherit(param, predecessors[param]))
        for module, key in _places(tree, owner, name):
            grad_map = _map_of(module) or _new_idle_map(module)
            if grad_map.ref() is None:
                grad_map.ref, grad_map.params = _idle_maps.reference(module), {}
            grad_map.records[key] = record
            if id(tree.root) in _permanent:
                grad_map.is_permanent = True
                vars(module)[_MAP] = _idle_maps.pop(id(module), grad_map)
        recorded.append((owner, param, record))
    store_maps(tree, recorded)
    return recorded


def _places(tree: Tree, owner: nn.Module, name: str) -> list[tuple[nn.Module, str]]:
    """Where a parameter stands, and where it did before `parametrize`, `prune` or the like."""
    places = [(owner, name)]
    if name.endswith(("_orig", "_g", "_v")):
        base = name.rpartition("_")[0]
        if isinstance(vars(owner).get(base), Tensor):
            places.append((owner, base))
    elif type(owner) is ParametrizationList:
        lists = tree.parent(owner)
        if lists is not None and (layer := tree.parent(lists)) is not None:
            places += [(layer, base) for base, m in own_modules(lists).items() if m is owner]
    return places


def _inherit(param: Tensor, predecessors: list[Record]) -> Record:
    """The record of a new parameter. It is a copy, as parameters that were tied may not be now."""
    if not predecessors:
        return Record()
    # If several parameters are now one, the one with the most freezes counts. A freeze that was
    # undone on any of them is left out.
    undone = {id(freeze) for old in predecessors for freeze in old.undone}
    heirs = list(map(copy.copy, reversed(predecessors)))
    for heir in heirs:
        heir.freezes = tuple(freeze for freeze in heir.freezes if id(freeze) not in undone)
        heir.undone = ()
    record = max(heirs, key=lambda heir: (len(heir.freezes), bool(heir.entries)))
    if record.on_meta and record.freezes:
        # A loader replaces meta parameters by trainable ones, which no user asked for.
        param.requires_grad = False
    if record.freezes and is_quantised(param) and not param.requires_grad:
        # It was quantised while it was frozen, and would take no gradient once it is released.
        record.set_unfrozen_flag(param, False)
    record.on_meta = record.on_meta and param.is_meta
    return record
