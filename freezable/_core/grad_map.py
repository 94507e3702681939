"""The per-module maps that keep records through copies, pickles and new parameters.

A `Record` lists what keeps one parameter frozen: its freezes, those of only some of its entries,
and the open `as_frozen()` blocks. A parameter's *owner* is a module in which it is registered. A
record can be reached in two ways, because neither survives everything:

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
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList

from .._errors import FreezableError, check_version
from .._torch.tensors import is_quantised
from .._torch.tree import Tree, own_modules, own_parameters, without_none
from .listeners import note_use
from .record import EntryFreezes, Freeze, Record, Recorded, attach, record_of, upgrade_saved_eval

PICKLE_VERSION = 3
#: What `__reduce__` returns for state that need not be stored. It loads as a *placeholder*: an
#: empty dict, which needs nothing of this package.
PICKLE_AS_EMPTY_DICT = (OrderedDict, ())

_MAP = "_freezable_grad_map"
T = TypeVar("T")


class ByModule(dict[int, T]):
    """Values by the `id` of their module. A value must not keep that module alive."""

    def weakref_that_evicts(self, module: nn.Module) -> Callable[[], Any]:
        """A weak reference to the module, which drops its entry when the module is freed."""
        return weakref.ref(module, functools.partial(self.pop, id(module)))


#: The maps of plain modules that have nothing frozen. Such a module has no attribute of ours, so it
#: copies and pickles as if this package were not installed. But building its map anew for each
#: `as_frozen()` block would be slow.
_idle_maps: ByModule["GradMap"] = ByModule()
#: The `FreezableModule`s whose maps the metaclass has recorded.
_permanent: ByModule[object] = ByModule()


class GradMap:
    """The records of the parameters that one module owns, by local name."""

    __slots__ = ("is_permanent", "module_ref", "params_until_bound", "records")

    def __init__(self, params: dict[str, Any]) -> None:
        #: A map that has just been copied or unpickled does not know its module until `bind`. It
        #: may be copied again before then, and needs the module's dict of parameters for that.
        self.params_until_bound = params
        #: A weak reference to the module. Until `bind`, it acts as a dead one.
        self.module_ref: Callable[[], nn.Module | None] = lambda: None
        #: Whether the map stays on its module when nothing is frozen, as in a `FreezableModule`.
        self.is_permanent = False
        self.records: dict[str, Record] = {}

    def bind(self, module: nn.Module) -> None:
        """Tell the map which module it belongs to. From then on it keeps no parameter alive."""
        self.module_ref = _idle_maps.weakref_that_evicts(module)
        self.params_until_bound = {}

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        """Save the records that keep something frozen, for a copy or a pickle of the module.

        The copy is in no `as_frozen()` block. So of an open block we save only the `requires_grad`
        that the parameter would get back when the block ends.

        The parameters are saved too, so that `restore_grad_map` can give their copies the records.
        """
        module = self.module_ref()
        params = self.params_until_bound if module is None else own_parameters(module)
        # A parameter's own record is newer than the one that the map has under its name.
        own_records = {name: record_of(param) for name, param in without_none(params).items()}
        records = {**self.records, **without_none(own_records)}
        saved = [
            tuple(_save(name, record))
            for name, record in records.items()
            if record.freezes or record.blocks or record.entry_freezes
        ]
        if not saved:
            return PICKLE_AS_EMPTY_DICT
        return restore_grad_map, (PICKLE_VERSION, params, saved)


class _SavedRecord(NamedTuple):
    """One record in a pickle, where it is a plain tuple. Stored pickles rely on this order."""

    name: str
    #: The `by`, `eval` and `was_trainable` of each freeze.
    freezes: list[tuple[object, bool | None, bool]]
    #: If blocks were open, the flag to give the parameter, which is pickled with its flag off.
    flag_after_blocks: bool | None
    frozen_on_meta: bool
    #: Version 1 lacks this.
    entry_freezes: EntryFreezes | None = None


def _save(name: str, record: Record) -> _SavedRecord:
    return _SavedRecord(
        name=name,
        freezes=[(freeze.by, freeze.eval, freeze.was_trainable) for freeze in record.freezes],
        flag_after_blocks=record.flag_after_blocks if record.blocks else None,
        frozen_on_meta=record.frozen_on_meta,
        entry_freezes=record.entry_freezes,
    )


def check_pickle_version(version: int) -> None:
    check_version("This model was pickled", version, PICKLE_VERSION)


def restore_grad_map(version: int, params: dict[str, Any], saved: list[Any]) -> GradMap:
    """Rebuild what `GradMap.__reduce_ex__` has stored, and give the parameters their records."""
    check_pickle_version(version)
    # The first freeze in a process sets up features such as DDP support. An unpickled freeze may
    # be that first one.
    note_use()
    grad_map = GradMap(params)
    for fields in saved:
        one = _SavedRecord(*fields)
        grad_map.records[one.name] = _restore_record(one, version, params.get(one.name))
    return grad_map


def _restore_record(saved: _SavedRecord, version: int, param: Tensor | None) -> Record:
    """Rebuild one record, attach it to `param`, and return the record that the map should have.

    A tied parameter may have got a record from another owner already. It then keeps that record.
    """
    record = _record_from(saved, version)
    if param is None:  # the module no longer has a parameter of this name
        return record
    if saved.flag_after_blocks is not None:
        # `as_frozen()` had switched `requires_grad` off. The copy is in no block, so restore it.
        record.set_trains_outside_as_frozen(param, saved.flag_after_blocks)

    # A model may be frozen on the meta device, get real parameters from a loader, and be pickled
    # before we have seen those. Such a parameter gets no record here. `_make_records` then treats
    # it as a replacement: it inherits the map's record, and its `requires_grad` is switched off.
    is_unseen_replacement = saved.frozen_on_meta and not param.is_meta
    if is_unseen_replacement:
        return record
    record_from_tied_owner = record_of(param)
    return record_from_tied_owner or attach(param, record)


def _record_from(saved: _SavedRecord, version: int) -> Record:
    freezes = tuple(
        Freeze(by, upgrade_saved_eval(eval, version), was_trainable)
        for by, eval, was_trainable in saved.freezes
    )
    record = Record(freezes, saved.frozen_on_meta)
    record.entry_freezes = saved.entry_freezes
    return record


def record_by_owner_and_name(owner: nn.Module, name: str) -> Record | None:
    """The record that an owner keeps under this name."""
    grad_map = getattr(owner, _MAP, None)  # compiled code would not notice a new key in `__dict__`
    return grad_map.records.get(name) if type(grad_map) is GradMap else None


def ensure_records_outside_functional_call(tree: Tree) -> Recorded | None:
    """Find the record of each parameter, and make those that are missing.

    Returns None while `functional_call` has put other tensors in the parameters' places.
    """
    recorded = _records_if_up_to_date(tree)
    return _make_records(tree) if recorded is None else recorded


def _records_if_up_to_date(tree: Tree) -> Recorded | None:
    """The records, if each parameter has one and its owner's map has the same. Otherwise None.

    This is the usual case, and every call and block runs it. So it is written for speed.
    """
    # The maps of a `FreezableModule` have to be on their modules, so there an idle map will not do.
    usable_idle_maps = {} if id(tree.root) in _permanent else _idle_maps
    recorded: list[tuple[nn.Module, nn.Parameter, Record]] = []
    records_of_owner: dict[str, Record] = {}
    previous_owner = None
    for owner, name, param in tree.slots:
        if owner is not previous_owner:  # an owner's parameters come in a row, so look up once
            previous_owner = owner
            grad_map = usable_idle_maps.get(id(owner)) or owner.__dict__.get(_MAP)
            # A map that has just been copied or unpickled does not know its module yet.
            if type(grad_map) is not GradMap or grad_map.module_ref() is None:
                return None
            records_of_owner = grad_map.records
        record = record_of(param)
        if record is None or record is not records_of_owner.get(name):
            return None
        recorded.append((owner, param, record))
    return recorded


def ensure_records(tree: Tree) -> Recorded:
    """As `ensure_records_outside_functional_call`, but raise where that returns None."""
    recorded = ensure_records_outside_functional_call(tree)
    if recorded is None:
        raise FreezableError(
            "The model holds plain tensors in place of its parameters, as it does during "
            "functional_call. Make this call outside it; as_frozen() works inside."
        )
    return recorded


def attach_only_maps_in_use(tree: Tree, recorded: Recorded) -> None:
    """Put the maps that have something to remember on their modules, and make the others idle."""
    if id(tree.root) in _permanent:  # a `FreezableModule` keeps its maps on for good
        return
    in_use = _modules_whose_maps_are_in_use(tree, recorded)
    for module in in_use:
        grad_map = _idle_maps.pop(id(module), None)
        if grad_map is not None:
            module.__dict__[_MAP] = grad_map
    for module in tree.modules:
        if module not in in_use and _MAP in module.__dict__:
            _make_idle(module)


def _modules_whose_maps_are_in_use(tree: Tree, recorded: Recorded) -> set[nn.Module]:
    """The owners of the parameters whose records have anything in them."""
    in_use = {
        owner
        for owner, _, record in recorded
        if record.blocks or record.freezes or record.entry_freezes or record.freezes_undone_on_meta
    }
    # `parametrize` moves a layer's weight into a `ParametrizationList`. The layer's map has that
    # weight's record too, under the weight's old name.
    if ParametrizationList in map(type, in_use):  # this quick test is false for most models
        layers = [layer for owner in in_use for layer, _ in _before_parametrize(tree, owner)]
        in_use.update(layers)
    return in_use


def _make_idle(module: nn.Module) -> None:
    """Move the module's map from its attributes to `_idle_maps`, unless the map is permanent.

    In a copied or unpickled module, the attribute may not be a map that is bound to that module.
    `_new_idle_map` then takes the attribute off, and gives the module an idle map of its own.
    """
    grad_map = module.__dict__[_MAP]
    if type(grad_map) is not GradMap:  # a map with nothing to save was copied as an empty dict
        _new_idle_map(module)
    elif grad_map.module_ref() is not module:
        # A shallow copy shares its original's map, and a deep copy's map is not bound yet.
        own_map = _new_idle_map(module)
        own_map.records.update(grad_map.records)
    elif not grad_map.is_permanent:
        _idle_maps[id(module)] = module.__dict__.pop(_MAP)


def record_grad_maps(root: nn.Module) -> None:
    """Make the records and maps of a new `FreezableModule`. These maps never become idle."""
    _permanent[id(root)] = _permanent.weakref_that_evicts(root)
    # Skip the `FreezableModule`s inside it that have been through this function already. Walking
    # them again at each level of nesting would take quadratic time. `Tree` never skips its root.
    _make_records(Tree(root, skip=lambda part: id(part) in _permanent))


def _map_of(module: nn.Module) -> GradMap | None:
    grad_map = vars(module).get(_MAP)
    return grad_map if type(grad_map) is GradMap else _idle_maps.get(id(module))


def _new_idle_map(module: nn.Module) -> GradMap:
    """Give the module an empty idle map, and drop any map that it has as an attribute."""
    vars(module).pop(_MAP, None)
    grad_map = GradMap({})
    grad_map.bind(module)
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
            # A plain tensor is a sign of `functional_call`, except in a scripted module, whose
            # parameters are plain tensors anyway.
            if not (isinstance(param, nn.Parameter) or isinstance(owner, torch.jit.ScriptModule)):
                return None
            predecessors.setdefault(param, [])
            predecessor = _record_in_place(tree, owner, name)
            if predecessor is not None:
                predecessors[param].append(predecessor)

    is_permanent = id(tree.root) in _permanent
    recorded = []
    for owner, name, param in tree.slots:
        record = record_of(param) or attach(param, _inherited_record(param, predecessors[param]))
        for module, local_name in _places(tree, owner, name):
            _ensure_map(module, is_permanent).records[local_name] = record
        recorded.append((owner, param, record))
    attach_only_maps_in_use(tree, recorded)
    return recorded


def _record_in_place(tree: Tree, owner: nn.Module, name: str) -> Record | None:
    """The record of whichever parameter `owner` last had under this name."""
    for module, local_name in _places(tree, owner, name):
        grad_map = _map_of(module)
        if grad_map is not None and local_name in grad_map.records:
            return grad_map.records[local_name]
    return None


def _ensure_map(module: nn.Module, is_permanent: bool) -> GradMap:
    """Find or make the module's map. If `is_permanent`, also put it on the module for good."""
    grad_map = _map_of(module) or _new_idle_map(module)
    if grad_map.module_ref() is None:  # it has just been copied or unpickled
        grad_map.bind(module)
    if is_permanent:
        grad_map.is_permanent = True
        _idle_maps.pop(id(module), None)
        vars(module)[_MAP] = grad_map
    return grad_map


def _places(tree: Tree, owner: nn.Module, name: str) -> list[tuple[nn.Module, str]]:
    """The module and name under which a parameter is registered, followed by any earlier ones.

    It has an earlier place if `parametrize`, `prune`, `weight_norm` or `spectral_norm` moved it.
    """
    places = [(owner, name)]
    if name.endswith(("_orig", "_g", "_v")):
        # `prune` and `spectral_norm` rename "weight" to "weight_orig", and `weight_norm` splits it
        # into "weight_g" and "weight_v". Each leaves a plain tensor under the old name.
        old_name = name.rpartition("_")[0]
        if isinstance(vars(owner).get(old_name), Tensor):
            places.append((owner, old_name))
    elif type(owner) is ParametrizationList:
        places += _before_parametrize(tree, owner)
    return places


def _before_parametrize(tree: Tree, owner: nn.Module) -> list[tuple[nn.Module, str]]:
    """The layer and name from which `parametrize` has moved a parameter into `owner`, if it has.

    It moves `layer.weight` to `layer.parametrizations.weight.original`.
    """
    parametrizations = tree.parent(owner)
    if type(owner) is not ParametrizationList or parametrizations is None:
        return []
    layer = tree.parent(parametrizations)
    if layer is None:
        return []
    siblings = own_modules(parametrizations)
    return [(layer, name) for name, sibling in siblings.items() if sibling is owner]


def _inherited_record(param: Tensor, predecessors: list[Record]) -> Record:
    """The record for a new parameter, with the freezes of the parameters that it has replaced.

    The new parameter keeps the `requires_grad` that it came with, unless it replaces a parameter
    that was frozen on the meta device.
    """
    if not predecessors:
        return Record()
    record = _merged(predecessors)
    if record.frozen_on_meta and record.freezes:
        # A loader replaces meta parameters by trainable ones, which no user asked for.
        param.requires_grad = False
    if record.freezes and is_quantised(param) and not param.requires_grad:
        # It was quantised while it was frozen, and can take no gradient. So `unfreeze` must not
        # switch it on.
        record.set_trains_once_unfrozen(param, False)
    if not param.is_meta:  # it has been loaded, so a later replacement is not a loader's doing
        record.frozen_on_meta = False
    return record


def _merged(records: list[Record]) -> Record:
    """One record for a parameter that replaces several, as when a loader ties weights.

    Say that `freeze(model)` has put the same `Freeze` object on an embedding and a head, both still
    on the meta device, and `unfreeze(model, "head")` has undone it on the head. The tied weight
    then has to train. So a freeze that was undone in any of the records is left out of all of them.

    Of the results, we pick the one with the most freezes. Adding them up would count the one
    `freeze(model)` twice, and so need two `unfreeze` calls. Among equals we prefer a record that
    has frozen entries. Any further choice is arbitrary.
    """
    undone_ids = {id(freeze) for record in records for freeze in record.freezes_undone_on_meta}
    copies = [_copy_without(undone_ids, record) for record in records]
    return max(reversed(copies), key=lambda one: (len(one.freezes), bool(one.entry_freezes)))


def _copy_without(freeze_ids: set[int], record: Record) -> Record:
    """A copy of the record, without the freezes that have these ids, and with no undone freezes.

    The record itself must stay as it is. If the old parameter was tied and has been replaced in
    only one of its owners, the other owners still use that parameter and its record.
    """
    result = copy.copy(record)
    result.freezes = tuple(freeze for freeze in record.freezes if id(freeze) not in freeze_ids)
    result.freezes_undone_on_meta = ()
    return result
