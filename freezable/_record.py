"""The record of everything that keeps one parameter frozen."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn


class Freeze(NamedTuple):
    """One lasting freeze of one parameter."""

    #: The token of the module that the call was made on.
    owner: object
    eval: bool
    #: The `requires_grad` that this freeze found.
    flag: bool
    site: tuple[str, int] | None = None


class Block:
    """What a record knows of an open `as_frozen()` block."""

    def __init__(self, eval: bool) -> None:
        self.eval = eval
        #: The modules whose modes have come to depend on this block.
        self.roots: dict[nn.Module, None] = {}


class Record:
    """A stack of lasting freezes, and the open blocks over it.

    It has no reference to its parameter, which torch must be free to replace.
    """

    __slots__ = ("blocks", "entries", "flag", "freezes", "on_meta", "undone")
    #: Called for a parameter that has come by a record with `entries`. `_entries` sets it.
    follow: ClassVar[Callable[[Tensor], None]]

    def __init__(self, freezes: tuple[Freeze, ...] = (), on_meta: bool = False) -> None:
        self.freezes = freezes
        #: Set while its entries have different freezes. `freezes` is then what all of them have.
        self.entries: Any = None
        #: Whether the parameter was on the meta device when it was last frozen.
        self.on_meta = on_meta
        #: The freezes that were undone there, for when the parameter turns out to be tied.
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
        """Change what a parameter that is off returns to."""
        self.freezes = tuple(f._replace(flag=flag and i == 0) for i, f in enumerate(self.freezes))
        self.set_lasting_flag(param, flag and not self.freezes)

    def freeze_holds_eval(self, param: Tensor) -> bool:
        """Whether the parameter is off under a lasting freeze with `eval=True`."""
        for freeze in self.freezes:
            if freeze.eval:
                return not self.lasting_flag(param)
        return False

    def block_holds_eval(self) -> bool:
        for block in self.blocks:  # noqa: SIM110, as `any` would take three times as long
            if block.eval:
                return True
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

    # The order of the steps in these two lets `leave` mend either of them after a Ctrl-C.

    def enter(self, param: Tensor, block: Block) -> None:
        if block not in self.blocks:  # a tied parameter comes up again
            self.flag = self.lasting_flag(param)
            self.blocks += (block,)
            param.requires_grad = False

    def leave(self, param: Tensor, block: Block) -> None:
        if self.blocks == (block,):
            set_flag(param, self.flag)
            self.blocks = ()
        elif self.blocks:
            self.blocks = tuple(other for other in self.blocks if other is not block)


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
        Record.follow(param)
    return record


def lasting_flag(param: Tensor) -> bool:
    """The `requires_grad` that applies once all blocks have ended. Call `link` first."""
    record = record_of(param)
    return record.lasting_flag(param) if record else param.requires_grad
