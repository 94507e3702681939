"""The per-module maps that keep records through copies, pickles and new parameters.

A `Record` lists what keeps one parameter frozen: its freezes, and the open `as_frozen()` blocks. A
parameter's *owner* is a module in which it is registered. A record can be reached in two ways,
because neither survives everything:

- From its parameter. This is the truth. It finds ties between modules that know nothing of each
  other, and stays with a parameter that `prune` or `parametrize` moves.
- From each owner's `GradMap`, by local name. When torch replaces a parameter (`to_empty`,
  `assign=True`, FSDP2), the new one starts from a copy of the record that it finds there.

The metaclass of `FreezableModule` records the maps when a model is built, and they stay for good. A
plain module has its map only while something in it is frozen. At other times the map is *idle*.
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
from .._torch.tree import Tree, own_modules, own_parameters, without_none
from .listeners import note_use
from .record import Freeze, Record, Recorded, attach, record_of, upgrade_saved_eval

PICKLE_VERSION = 3
#: State that need not be stored pickles as this, which loads without this package.
PICKLE_AS_PLACEHOLDER = (OrderedDict, ())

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
        # A parameter's own record is newer than the one that the map has under its name.
        live = {name: record_of(param) for name, param in without_none(params).items()}
        saved = []
        for name, record in {**self.records, **without_none(live)}.items():
            if record.freezes or record.blocks or record.entry_freezes:
                freezes = [
                    (freeze.by, freeze.eval, freeze.was_trainable) for freeze in record.freezes
                ]
                # The parameter is copied with its flag off, so save what the blocks would restore.
                flag_after_blocks = record.flag_after_blocks if record.blocks else None
                saved.append(
                    (name, freezes, flag_after_blocks, record.frozen_on_meta, record.entry_freezes)
                )
        if not saved:
            return PICKLE_AS_PLACEHOLDER
        return restore_grad_map, (PICKLE_VERSION, params, saved)


def check_pickle_version(version: int) -> None:
    check_version("This model was pickled", version, PICKLE_VERSION)


def restore_grad_map(version: int, params: dict[str, Any], saved: list[Any]) -> GradMap:
    """Rebuild what `GradMap.__reduce_ex__` has stored, and give the parameters their records."""
    check_pickle_version(version)
    note_use()  # this may be the first freeze in the process, which sets up some features
    grad_map = GradMap(params)
    for name, freezes, flag_after_blocks, on_meta, *since_version_2 in saved:
        stack = tuple(
            Freeze(by, upgrade_saved_eval(eval, version), flag) for by, eval, flag in freezes
        )
        record = Record(stack, on_meta)
        if since_version_2:
            record.entry_freezes = since_version_2[0]
        param = params.get(name)
        if param is not None:
            if flag_after_blocks is not None:
                record.set_trains_outside_blocks(param, flag_after_blocks)
            # A parameter that a loader has put in the place of a meta one must have no record yet,
            # so that `ensure_records` sees it as new and switches it off.
            was_loaded = on_meta and not param.is_meta
            if not was_loaded:
                record = record_of(param) or attach(param, record)
        grad_map.records[name] = record
    return grad_map


def mapped_record(owner: nn.Module, name: str) -> Record | None:
    """The record that an owner keeps under this name."""
    grad_map = getattr(owner, _MAP, None)  # compiled code would not notice a new key in `__dict__`
    return grad_map.records.get(name) if type(grad_map) is GradMap else None


def ensure_records(tree: Tree) -> Recorded | None:
    """Find the record of each parameter, and make those that are missing.

    Returns None while `functional_call` has put other tensors in the parameters' places.

    Every call and block runs this, so it is written for speed. It only checks that each parameter
    and its owner's map still agree, and leaves everything else to `_make_records`.
    """
    # In a `FreezableModule` an idle map counts as missing, so that it is made permanent.
    idle_maps = {} if id(tree.root) in _permanent else _idle_maps
    recorded: list[tuple[nn.Module, nn.Parameter, Record]] = []
    mapped: dict[str, Record] = {}
    previous_owner = None
    for owner, name, param in tree.slots:
        if owner is not previous_owner:
            previous_owner = owner
            grad_map = idle_maps.get(id(owner)) or owner.__dict__.get(_MAP)
            # A map that has just been copied or unpickled does not know its module yet.
            if type(grad_map) is not GradMap or grad_map.ref() is None:
                return _make_records(tree)
            mapped = grad_map.records
        record = record_of(param)
        if record is None or record is not mapped.get(name):
            return _make_records(tree)
        recorded.append((owner, param, record))
    return recorded


def require_records(tree: Tree) -> Recorded:
    """As `ensure_records`, but raise where that returns None."""
    recorded = ensure_records(tree)
    if recorded is None:
        raise FreezableError(
            "The model holds plain tensors in place of its parameters, as it does during "
            "functional_call. Make this call outside it; as_frozen() works inside."
        )
    return recorded


def attach_or_detach_maps(tree: Tree, recorded: Recorded) -> None:
    """Put the maps that are in use on their modules, and take the others off."""
    if id(tree.root) in _permanent:  # a `FreezableModule` keeps its maps on for good
        return
    in_use = {
        owner
        for owner, _, record in recorded
        if record.blocks or record.freezes or record.entry_freezes or record.undone_on_meta
    }
    if ParametrizationList in map(type, in_use):  # the layer above such a list has a map too
        in_use.update([layer for owner in in_use for layer, _ in _places(tree, owner, "")])
    for module in in_use:
        grad_map = _idle_maps.pop(id(module), None)
        if grad_map is not None:
            module.__dict__[_MAP] = grad_map
    for module in tree.modules:
        if module not in in_use and _MAP in module.__dict__:
            _make_idle(module)


def _make_idle(module: nn.Module) -> None:
    """Take the module's map off it and keep it in `_idle_maps`, unless the map is permanent."""
    grad_map = module.__dict__[_MAP]
    # A copy has a placeholder, a map that knows no module yet, or the map of its original.
    came_with_a_copy = type(grad_map) is not GradMap or grad_map.ref() is not module
    if came_with_a_copy:
        _new_idle_map(module).records.update(getattr(grad_map, "records", {}))
    elif not grad_map.is_permanent:
        _idle_maps[id(module)] = module.__dict__.pop(_MAP)


def record_grad_maps(root: nn.Module) -> None:
    """Record the maps of a new `FreezableModule`, which stay on their modules for good."""
    _permanent[id(root)] = _permanent.reference(root)
    # Parts that were finished earlier are skipped, or nesting would take quadratic time.
    _make_records(Tree(root, skip=lambda part: id(part) in _permanent))


def _map_of(module: nn.Module) -> GradMap | None:
    grad_map = vars(module).get(_MAP)
    return grad_map if type(grad_map) is GradMap else _idle_maps.get(id(module))


def _new_idle_map(module: nn.Module) -> GradMap:
    """Give the module an empty idle map, and drop any map that it has as an attribute."""
    vars(module).pop(_MAP, None)
    grad_map = GradMap({})
    grad_map.ref = _idle_maps.reference(module)
    _idle_maps[id(module)] = grad_map
    return grad_map


def _make_records(tree: Tree) -> Recorded | None:
    """Give each parameter a record, and enter it in the maps of all its owners.

    Returns None while `functional_call` has put plain tensors in the parameters' places.
    """
    # Find what each new parameter has replaced first, since the second pass overwrites the maps.
    predecessors: dict[Tensor, list[Record]] = {}
    for owner, name, param in tree.slots:
        if record_of(param) is None:
            # A scripted module keeps plain tensors as its parameters.
            if not (isinstance(param, nn.Parameter) or isinstance(owner, torch.jit.ScriptModule)):
                return None
            predecessors.setdefault(param, [])
            predecessor = _record_in_place(tree, owner, name)
            if predecessor is not None:
                predecessors[param].append(predecessor)

    is_permanent = id(tree.root) in _permanent
    recorded = []
    for owner, name, param in tree.slots:
        record = record_of(param) or attach(param, _inherit(param, predecessors[param]))
        for module, local_name in _places(tree, owner, name):
            _own_map(module, is_permanent).records[local_name] = record
        recorded.append((owner, param, record))
    attach_or_detach_maps(tree, recorded)
    return recorded


def _record_in_place(tree: Tree, owner: nn.Module, name: str) -> Record | None:
    """The record of whichever parameter `owner` last had under this name."""
    for module, local_name in _places(tree, owner, name):
        grad_map = _map_of(module)
        if grad_map is not None and local_name in grad_map.records:
            return grad_map.records[local_name]
    return None


def _own_map(module: nn.Module, is_permanent: bool) -> GradMap:
    """The module's map, which is made if it has none."""
    grad_map = _map_of(module) or _new_idle_map(module)
    if grad_map.ref() is None:  # it has just been copied or unpickled
        grad_map.ref = _idle_maps.reference(module)
        grad_map.params = {}
    if is_permanent:
        grad_map.is_permanent = True
        vars(module)[_MAP] = _idle_maps.pop(id(module), grad_map)
    return grad_map


def _places(tree: Tree, owner: nn.Module, name: str) -> list[tuple[nn.Module, str]]:
    """The module and name under which a parameter is registered, followed by any earlier ones.

    It has earlier ones if `parametrize`, `prune` or the like has moved it.
    """
    places = [(owner, name)]
    if name.endswith(("_orig", "_g", "_v")):
        # `prune` and `weight_norm` rename "weight" so, and leave a plain tensor under the old name.
        old_name = name.rpartition("_")[0]
        if isinstance(vars(owner).get(old_name), Tensor):
            places.append((owner, old_name))
    elif type(owner) is ParametrizationList:
        # `parametrize` moves `layer.weight` to `layer.parametrizations.weight.original`.
        parametrizations = tree.parent(owner)
        layer = None if parametrizations is None else tree.parent(parametrizations)
        if parametrizations is not None and layer is not None:
            for old_name, child in own_modules(parametrizations).items():
                if child is owner:
                    places.append((layer, old_name))
    return places


def _inherit(param: Tensor, predecessors: list[Record]) -> Record:
    """Make the record of a new parameter from `predecessors`, the records of those it replaces.

    The result is a copy, since parameters that shared a record while tied may no longer be tied.
    """
    if not predecessors:
        return Record()
    # If several parameters are now one, the one with the most freezes counts. A freeze that was
    # undone on any of them is left out.
    undone = {id(freeze) for old in predecessors for freeze in old.undone_on_meta}
    heirs = [copy.copy(old) for old in reversed(predecessors)]
    for heir in heirs:
        heir.freezes = tuple(freeze for freeze in heir.freezes if id(freeze) not in undone)
        heir.undone_on_meta = ()
    record = max(heirs, key=lambda heir: (len(heir.freezes), bool(heir.entry_freezes)))
    if record.frozen_on_meta and record.freezes:
        # A loader replaces meta parameters by trainable ones, which no user asked for.
        param.requires_grad = False
    if record.freezes and is_quantised(param) and not param.requires_grad:
        # It was quantised while it was frozen, and would take no gradient once it is released.
        record.set_trains_once_unfrozen(param, False)
    record.frozen_on_meta = record.frozen_on_meta and param.is_meta
    return record
