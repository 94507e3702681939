"""The record of everything that keeps one parameter frozen."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

import torch
from torch import Tensor, nn

from .transaction import LOCK, on_rollback


class Freeze(NamedTuple):
    """One lasting freeze of one parameter."""

    #: The token of the module that the call was made on.
    by: object
    #: The call's `eval=`. None holds eval mode as True does, but the user has not said so.
    eval: bool | None
    #: The `requires_grad` that this freeze found.
    flag: bool
    #: The file and line of the call.
    site: tuple[str, int] | None = None


class Claim(NamedTuple):
    """One call's selection of one module. Claims stack and are undone as freezes are."""

    #: The token of the module that the call was made on, or the block.
    by: object
    #: As in `Freeze`. If False, the claim holds nothing, but is there for `unfreeze` to take off.
    eval: bool | None
    #: Whether a selector picked this very module, and not only one of its ancestors.
    direct: bool
    #: Whether `eval` is False because the claim has lapsed, and not because the user said so.
    has_lapsed: bool = False


class Block:
    """What a record knows of an open `as_frozen()` block."""

    def __init__(self, eval: bool) -> None:
        self.eval = eval
        #: The modules whose modes have come to depend on this block.
        self.roots: dict[nn.Module, None] = {}


class Entries(Protocol):
    """The one extension of a record: the freezes of a parameter whose entries differ in them.

    The `_entries` package implements it. The core only stores it, and copies and pickles it with
    the record. `_freeze._edit.Cutter` is how the verbs edit it.
    """

    @property
    def digest(self) -> int:
        """24 bits by which processes compare the entries that stay still, or 0 if none do."""

    def protect(self, param: Tensor) -> None:
        """Keep the frozen entries of a parameter still, and zero them in its present gradient."""


class Record:
    """A stack of lasting freezes, and the open blocks over it.

    It has no reference to its parameter, which torch must be free to replace.
    """

    __slots__ = ("blocks", "entries", "flag", "freezes", "on_meta", "undone")

    def __init__(self, freezes: tuple[Freeze, ...] = (), on_meta: bool = False) -> None:
        self.freezes = freezes
        #: Set while its entries have different freezes. `freezes` is then what all of them have.
        self.entries: Entries | None = None
        #: Whether the parameter was on the meta device when it was last frozen.
        self.on_meta = on_meta
        #: The freezes that were undone on that device. If the parameter is tied to another when it
        #: is loaded, they count as undone for both.
        self.undone: tuple[Freeze, ...] = ()
        self.blocks: tuple[Block, ...] = ()
        #: While there are blocks, the `requires_grad` that applies after them.
        self.flag = False

    def lasting_flag(self, param: Tensor) -> bool:
        """The `requires_grad` that applies once all blocks have ended."""
        return self.flag if self.blocks else param.requires_grad

    def set_lasting_flag(self, param: Tensor, flag: bool) -> None:
        if self.blocks:
            self.flag = flag
        else:
            set_flag(param, flag)

    def unfrozen_flag(self, param: Tensor) -> bool:
        """The `requires_grad` that applies once all freezes are undone too."""
        return self.lasting_flag(param) or any(freeze.flag for freeze in self.freezes)

    def set_unfrozen_flag(self, param: Tensor, flag: bool) -> None:
        """Set the flag that a frozen parameter gets once all its freezes and blocks have ended."""
        self.freezes = tuple(f._replace(flag=flag and i == 0) for i, f in enumerate(self.freezes))
        self.set_lasting_flag(param, flag and not self.freezes)

    def freeze_holds_eval(self, param: Tensor) -> bool:
        """Whether the parameter is off under a lasting freeze that holds eval mode."""
        for freeze in self.freezes:
            if freeze.eval is not False:
                return not self.lasting_flag(param)
        return False

    def push(self, param: Tensor, freeze: Freeze) -> None:
        self.freezes += (freeze,)
        self.on_meta = param.is_meta
        self.flag = param.requires_grad = False
        param.grad = None

    def undo(self, param: Tensor, position: int) -> None:
        """Take one freeze out of the stack. The flag that it found passes to the one above."""
        undone, above = self.freezes[position], self.freezes[position + 1 :]
        if undone.flag and above:
            above = (above[0]._replace(flag=True), *above[1:])
        elif undone.flag:
            self.set_lasting_flag(param, True)
        self.freezes = self.freezes[:position] + above
        if self.on_meta:
            self.undone += (undone,)


#: For each slot of a tree: the owner, the parameter and its record.
Recorded: TypeAlias = Sequence[tuple[nn.Module, nn.Parameter, Record]]


def stored_eval(eval: bool | None, version: int) -> bool | None:
    """An `eval` from a freeze state or a pickle. Before version 3, True was also the default."""
    if eval is True and version < 3:
        return None
    return eval


def holds_eval(stack: Sequence[Claim | Block]) -> bool:
    for entry in stack:  # noqa: SIM110, as `any` would take three times as long
        if entry.eval is not False:
            return True
    return False


# The steps of these two functions are ordered so that `leave_block` repairs either after a Ctrl-C.


def enter_block(recorded: Iterable[tuple[object, Tensor, Record]], block: Block) -> None:
    alone = (block,)
    for _, param, record in recorded:
        if not record.blocks:
            record.flag, record.blocks = param.requires_grad, alone
        elif block not in record.blocks:  # a tied parameter comes up once for each owner
            record.blocks += alone
        param.requires_grad = False


def leave_block(recorded: Iterable[tuple[object, Tensor, Record]], block: Block) -> None:
    alone = (block,)
    for _, param, record in recorded:
        if record.blocks == alone:
            set_flag(param, record.flag)
            record.blocks = ()
        elif record.blocks:
            record.blocks = tuple(other for other in record.blocks if other is not block)


def lasting_flags(recorded: Recorded) -> list[bool]:
    return [record.lasting_flag(param) for _, param, record in recorded]


def save_records(recorded: Recorded) -> list[bool]:
    """Have a rollback restore these records, flags and gradients. Returns the lasting flags."""
    flags = lasting_flags(recorded)
    saved = [(r.freezes, r.entries, r.on_meta, r.undone, p.grad) for _, p, r in recorded]
    on_rollback(_restore_records, recorded, flags, saved)
    return flags


def _restore_records(recorded: Recorded, flags: list[bool], saved: list[Any]) -> None:
    with LOCK:
        for (_, param, record), flag, state in zip(recorded, flags, saved):
            record.freezes, record.entries, record.on_meta, record.undone, grad = state
            record.set_lasting_flag(param, flag)
            if param.grad is not grad:
                param.grad = grad


def can_train(param: Tensor) -> bool:
    return param.dtype.is_floating_point or param.dtype.is_complex


def set_flag(param: Tensor, flag: bool) -> None:
    try:
        param.requires_grad = flag
    except RuntimeError:  # made under inference mode, or quantised since it was frozen
        with torch.inference_mode():
            param.requires_grad = flag and can_train(param)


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


def attach(param: Tensor, record: Record) -> Record:
    attributes = _Attributes(param.__dict__)
    attributes.record = record
    param.__dict__ = attributes
    if record.entries:
        record.entries.protect(param)
    return record


def lasting_flag(param: Tensor) -> bool:
    """The `requires_grad` that applies once all blocks have ended. Call `find_records` first."""
    record = record_of(param)
    return record.lasting_flag(param) if record else param.requires_grad
