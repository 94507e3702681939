"""The record of each parameter's freezes, and the per-module maps that keep records alive.

A `Record` can be reached in two ways, because neither survives everything:

- From its parameter. This is the truth. It finds ties between modules that know nothing of each
  other, and follows a parameter that `prune` or `parametrize` moves.
- From each owner's `GradMap`, by local name. When torch replaces a parameter (`to_empty`,
  `assign=True`, FSDP2), the new one starts from a copy of the record that it finds there.
"""

import threading
from collections import OrderedDict
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList

from ._errors import FreezableError, check_version
from ._follow import watch_wrappers
from ._internals._distributed import gathered_parameters
from ._tree import Tree, own_modules, own_parameters, present

#: Guards all records and holds. Reentrant, because a `train()` override may freeze.
LOCK = threading.RLock()

PICKLE_VERSION = 1
#: What state with nothing to say pickles as, so that such a pickle loads without this package.
NOTHING = (OrderedDict, ())

_MAP = "_freezable_grad_map"
_TOKEN = "_freezable_token"


class Freeze(NamedTuple):
    """One lasting freeze of one parameter."""

    #: The token of the module that the call was made on.
    owner: object
    eval: bool
    #: The `requires_grad` that this freeze found.
    flag: bool
    site: tuple[str, int] | None = None


class Block:
    """One open `as_frozen()` block."""

    __slots__ = ("eval", "roots")

    def __init__(self, eval: bool) -> None:
        self.eval = eval
        #: The modules whose modes have come to depend on this block.
        self.roots: dict[nn.Module, None] = {}


class Record:
    """Everything that keeps one parameter frozen."""

    __slots__ = ("blocks", "flag", "freezes", "on_meta")

    def __init__(
        self,
        freezes: tuple[Freeze, ...] = (),
        on_meta: bool = False,
        blocks: tuple[Block, ...] = (),
        flag: bool = False,
    ) -> None:
        self.freezes = freezes
        #: Whether the parameter was on the meta device when it was last frozen.
        self.on_meta = on_meta
        #: Those with `eval=True` come first.
        self.blocks = blocks
        #: While there are blocks, the `requires_grad` that applies after them.
        self.flag = flag

    def lasting_flag(self, param: Tensor) -> bool:
        return self.flag if self.blocks else param.requires_grad

    def set_lasting_flag(self, param: Tensor, flag: bool) -> None:
        if self.blocks:
            self.flag = flag
        elif flag:
            switch_on(param)
        else:
            param.requires_grad = False

    def unfrozen_flag(self, param: Tensor) -> bool:
        return self.lasting_flag(param) or any(freeze.flag for freeze in self.freezes)

    def holds_eval(self, param: Tensor) -> bool:
        """Whether the parameter is off under a lasting freeze with `eval=True`."""
        if not self.freezes or (self.flag if self.blocks else param.requires_grad):
            return False
        return self.freezes[-1].eval or any(freeze.eval for freeze in self.freezes)

    def undo(self, param: Tensor, position: int) -> None:
        """Take one freeze out of the stack. The flag that it found passes to the one above."""
        freezes = self.freezes
        undone, above = freezes[position], freezes[position + 1 :]
        if undone.flag and above:
            above = (above[0]._replace(flag=True), *above[1:])
        elif undone.flag and self.blocks:  # `set_lasting_flag`, inlined on this hot path
            self.flag = True
        elif undone.flag:
            switch_on(param)
        self.freezes = freezes[:position] + above if position else above


def can_train(param: Tensor) -> bool:
    return param.dtype.is_floating_point or param.dtype.is_complex


def switch_on(param: Tensor) -> None:
    try:
        param.requires_grad = True
    except RuntimeError:  # made under inference mode, or quantised since it was frozen
        with torch.inference_mode():
            param.requires_grad = can_train(param)


class _Attributes(dict[str, Any]):
    """A parameter's `__dict__`, with room for its record outside the keys.

    An ordinary attribute would be saved with the parameter, and would break the libraries that
    rebuild parameters as `cls(data, **vars(parameter))`.
    """

    __slots__ = ("record",)
    record: Record

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return OrderedDict, (), None, None, iter(self.items())


def record_of(param: Tensor) -> Record | None:
    return getattr(param.__dict__, "record", None)


def _attach(param: Tensor, record: Record) -> Record:
    param.__dict__ = attributes = _Attributes(param.__dict__)
    attributes.record = record
    return record


class GradMap(dict[str, Record]):
    """The records of the parameters that one module owns, by local name."""

    __slots__ = ("params",)

    def __init__(self, params: dict[str, Any]) -> None:
        self.params = params

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        """Copies and pickles get the state that applies once all blocks have ended."""
        live = present(self.params)
        entries = []
        for name in {**self, **live}:
            param = live.get(name)
            linked = None if param is None else record_of(param)
            record = linked or self.get(name)
            if record and (record.freezes or record.blocks):
                freezes = [freeze[:3] for freeze in record.freezes]
                flag = record.flag if record.blocks else None
                entries.append((name, freezes, flag, record.on_meta))
        return (restore_grad_map, (PICKLE_VERSION, self.params, entries)) if entries else NOTHING


def check_pickle_version(version: int) -> None:
    check_version("This model was pickled", version, PICKLE_VERSION)


def restore_grad_map(version: int, params: dict[str, Any], entries: list[Any]) -> GradMap:
    """Stored pickles call this function by its name and module."""
    check_pickle_version(version)
    watch_wrappers()
    grad_map = GradMap(params)
    for name, freezes, flag, on_meta in entries:
        record = Record(tuple(Freeze(*freeze) for freeze in freezes), on_meta)
        if (param := params.get(name)) is not None:
            if flag is not None:
                record.set_lasting_flag(param, flag)
            if not (on_meta and not param.is_meta):  # else `link` has yet to switch it off
                record = record_of(param) or _attach(param, record)
        grad_map[name] = record
    return grad_map


def token(module: nn.Module) -> object:
    """What marks a freeze as this module's own. A copy of the module has a token of its own."""
    return vars(module).setdefault(_TOKEN, object())


def tokens(modules: Iterable[nn.Module]) -> dict[object, nn.Module]:
    return {vars(module)[_TOKEN]: module for module in modules if _TOKEN in module.__dict__}


def attached(params: Iterable[Tensor]) -> list[Record] | None:
    """The records of these parameters, if they all have one."""
    try:
        return [param.__dict__.record for param in params]  # type: ignore[attr-defined]
    except AttributeError:
        return None


def link(tree: Tree) -> list[Record] | None:
    """The record of each entry in `tree.params`, made where it is missing.

    Returns None while `functional_call` has put other tensors in the parameters' places.
    """
    records = attached(tree.params)
    with suppress(KeyError):
        if records == tree.stored(_MAP):
            return records
    return _relink(tree)


def require_link(tree: Tree) -> list[Record]:
    records = link(tree)
    if records is None:
        raise FreezableError(
            "The model holds plain tensors in place of its parameters, as it does during "
            "functional_call. Make this call outside it; as_frozen() works inside."
        )
    return records


def _relink(tree: Tree) -> list[Record] | None:
    places = [(param, *place) for param, place in zip(tree.params, tree.places())]
    new = [place for place in places if record_of(place[0]) is None]
    for param, owner, _ in new:
        is_parameter = type(param) is nn.Parameter or isinstance(param, nn.Parameter)
        if not is_parameter and not isinstance(tree.modules[owner], torch.jit.ScriptModule):
            return None

    inherited: dict[int, Record] = {}
    for param, owner, name in new:
        old = _predecessor(tree, owner, name)
        if old and len(old.freezes) >= len(inherited.get(id(param), old).freezes):
            inherited[id(param)] = old  # of newly tied parameters, the most frozen one counts
    records = []
    for param, owner, name in places:
        record = record_of(param) or _attach(param, _inherit(param, inherited.get(id(param))))
        _grad_map(tree.modules[owner])[name] = record
        if former := _former_place(tree, owner, name):  # for when the rewrite is removed again
            _grad_map(former[0])[former[1]] = record
        records.append(record)
    return records


def _grad_map(module: nn.Module) -> GradMap:
    grad_map = module.__dict__.get(_MAP)
    if not isinstance(grad_map, GradMap):
        grad_map = module.__dict__[_MAP] = GradMap(own_parameters(module))
    return grad_map


def _predecessor(tree: Tree, owner: int, name: str) -> Record | None:
    record: Record | None = tree.modules[owner].__dict__.get(_MAP, {}).get(name)
    if record is None and (former := _former_place(tree, owner, name)):
        record = former[0].__dict__.get(_MAP, {}).get(former[1])
    return record


def _former_place(tree: Tree, owner: int, name: str) -> tuple[nn.Module, str] | None:
    """Where a parameter stood before `parametrize`, `prune` or a weight normalisation."""
    module = tree.modules[owner]
    if name.endswith(("_orig", "_g", "_v")):
        base = name.rpartition("_")[0]
        return (module, base) if isinstance(vars(module).get(base), Tensor) else None
    if type(module) is ParametrizationList and tree.parents[owner] > 0:
        lists = tree.parents[owner]
        base = next(key for key, m in own_modules(tree.modules[lists]).items() if m is module)
        return tree.modules[tree.parents[lists]], base
    return None


def _inherit(param: Tensor, old: Record | None) -> Record:
    """Each heir gets a copy, since parameters that were tied may no longer be."""
    if old is None:
        return Record()
    if old.on_meta and old.freezes:
        # `from_pretrained` swaps meta parameters for trainable ones. That is no user's choice.
        param.requires_grad = False
    return Record(old.freezes, old.on_meta and param.is_meta, old.blocks, old.flag)


def lasting_flag(param: Tensor) -> bool:
    """The `requires_grad` that applies once all blocks have ended. Call `link` first."""
    record = record_of(param)
    return record.lasting_flag(param) if record else param.requires_grad


def publish_flags() -> None:
    """Pass changed flags on to the temporary parameters that FSDP2 is computing with."""
    for temporary, sharded in gathered_parameters().items():
        temporary.requires_grad = sharded.requires_grad
