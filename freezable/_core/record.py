"""The record of everything that keeps one parameter frozen.

`requires_grad` alone cannot say what to restore, so each freeze remembers the flag that it found.
For a parameter of `model.encoder` that trains at first::

    freeze(model.encoder)   [Freeze(by=encoder, was_trainable=True)]
    freeze(model)           [Freeze(by=encoder, ...), Freeze(by=model, was_trainable=False)]
    unfreeze(model)         [Freeze(by=encoder, was_trainable=True)], so the flag stays off

So there are three answers to whether a parameter trains, which differ only while it is frozen:

- `param.requires_grad`, which autograd sees now;
- `trains_outside_as_frozen`, once all `with as_frozen()` *blocks* have ended;
- `trains_once_unfrozen`, once all freezes are undone too.

A `Freeze` is *lasting*: it comes from `freeze` or `train_only`, and only a later call ends it. To
*hold* a module is to keep it in eval mode, whatever `train()` asks for. A *token* is a small object
that stands for a module, so that a freeze need not refer to the module itself.
"""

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
    was_trainable: bool
    #: The file and line of the call.
    site: tuple[str, int] | None = None


class Claim(NamedTuple):
    """One call's selection of one module. Claims stack and are undone as freezes are."""

    #: The token of the module that the call was made on, or the block.
    by: object
    #: As in `Freeze`. If False, the claim holds nothing, but is there for `unfreeze` to take off.
    eval: bool | None
    #: Whether a selector picked this very module, and not only one of its ancestors.
    picked_directly: bool
    #: Whether `eval` is False because the claim has lapsed, and not because the user said so.
    #: The claim on a dropout layer, say, lapses when that on its parent ends.
    has_lapsed: bool = False


class Block:
    """What a record knows of an open `as_frozen()` block."""

    def __init__(self, eval: bool) -> None:
        self.eval = eval
        #: The modules on which a call such as `train()` was made while this block was open. Such a
        #: call may hold further modules in eval mode because of the block, and those holds have to
        #: end with the block. The dict serves as an ordered set.
        self.roots_to_update_on_exit: dict[nn.Module, None] = {}

    def update_holds_of_on_exit(self, module: nn.Module) -> None:
        self.roots_to_update_on_exit[module] = None


class EntryFreezes(Protocol):
    """The freezes of a parameter of which only some entries are frozen, such as some rows.

    `_training.entries` implements this. The core only stores it, and copies and pickles it with
    the record. Calls change it through `edit.cut_into_pieces`.
    """

    @property
    def frozen_entries_hash(self) -> int:
        """24 bits by which processes compare the entries that stay still, or 0 if none do."""

    def protect(self, param: Tensor) -> None:
        """Keep the frozen entries of a parameter still, and zero them in its present gradient."""


class Record:
    """A stack of lasting freezes, and the open blocks over it.

    It has no reference to its parameter, which torch must be free to replace.
    """

    __slots__ = (
        "blocks",
        "entry_freezes",
        "flag_after_blocks",
        "freezes",
        "freezes_undone_on_meta",
        "frozen_on_meta",
    )

    def __init__(self, freezes: tuple[Freeze, ...] = (), on_meta: bool = False) -> None:
        self.freezes = freezes
        #: Set while some entries of the parameter, such as some rows, have more or other freezes
        #: than the rest. `freezes` then has only the freezes that all the entries share.
        self.entry_freezes: EntryFreezes | None = None
        #: Whether the parameter was on the meta device when it was last frozen.
        self.frozen_on_meta = on_meta
        #: The freezes that were undone while `frozen_on_meta` was true. If a loader later ties this
        #: parameter to another, `grad_map._merged` counts these freezes as undone for both.
        self.freezes_undone_on_meta: tuple[Freeze, ...] = ()
        self.blocks: tuple[Block, ...] = ()
        #: While there are blocks, the `requires_grad` that applies after them.
        self.flag_after_blocks = False

    def trains_outside_as_frozen(self, param: Tensor) -> bool:
        """The `requires_grad` that applies once all blocks have ended."""
        return self.flag_after_blocks if self.blocks else param.requires_grad

    def set_trains_outside_as_frozen(self, param: Tensor, flag: bool) -> None:
        """Set `requires_grad`: now, or when the last block ends if any is open."""
        if self.blocks:
            self.flag_after_blocks = flag
        else:
            set_requires_grad(param, flag)

    def trains_once_unfrozen(self, param: Tensor) -> bool:
        """The `requires_grad` that applies once all freezes are undone too.

        Undoing freezes never switches a flag off. So the parameter will train if its flag is on
        already, or if any freeze found the flag on and will therefore restore it.
        """
        return self.trains_outside_as_frozen(param) or any(
            freeze.was_trainable for freeze in self.freezes
        )

    def set_trains_once_unfrozen(self, param: Tensor, flag: bool) -> None:
        """Set the flag that a frozen parameter gets once all its freezes and blocks have ended."""
        if not self.freezes:
            self.set_trains_outside_as_frozen(param, flag)
            return
        # Rewrite the record as if the parameter had had `flag` before its first freeze, and had
        # been off ever since. The flag then comes back only when the last freeze is undone.
        first, *later = self.freezes
        self.freezes = (
            first._replace(was_trainable=flag),
            *[one._replace(was_trainable=False) for one in later],
        )
        self.set_trains_outside_as_frozen(param, False)

    def is_frozen_with_eval(self, param: Tensor) -> bool:
        """Whether the parameter is off under a lasting freeze that holds eval mode."""
        return any_keeps_eval_mode(self.freezes) and not self.trains_outside_as_frozen(param)

    def push(self, param: Tensor, freeze: Freeze) -> None:
        """Add a freeze to the stack, switch the parameter off and drop its gradient."""
        self.freezes += (freeze,)
        self.frozen_on_meta = param.is_meta
        self.flag_after_blocks = False  # so that it stays off when any open blocks end
        param.requires_grad = False
        param.grad = None  # or momentum and weight decay would go on moving it

    def undo(self, param: Tensor, position: int) -> None:
        """Take the freeze at `position` out of the stack.

        If that freeze found the parameter trainable, the freeze above it inherits `was_trainable`.
        If no freeze is above it, the parameter is switched on instead. The parameter is never
        switched off here, so a flag that the user has switched on by hand stays on.
        """
        undone = self.freezes[position]
        above = self.freezes[position + 1 :]
        if undone.was_trainable and above:
            above = (above[0]._replace(was_trainable=True), *above[1:])
        elif undone.was_trainable:
            self.set_trains_outside_as_frozen(param, True)
        self.freezes = self.freezes[:position] + above
        if self.frozen_on_meta:
            # Say that a model is frozen on the meta device, and its head is then unfrozen. A loader
            # may later tie the head to the embedding, which still has this freeze. The tied weight
            # should train, so remember that the freeze was undone.
            self.freezes_undone_on_meta += (undone,)


#: For each place where a parameter is registered: the owning module, the parameter and its record.
Recorded: TypeAlias = Sequence[tuple[nn.Module, nn.Parameter, Record]]


def upgrade_saved_eval(eval: bool | None, version: int) -> bool | None:
    """What an `eval` that was saved in format `version` means today.

    Before version 3 the default was True, so a True from then is read as today's default, None.
    """
    if eval is True and version < 3:
        return None
    return eval


def any_keeps_eval_mode(stack: Sequence[Freeze | Claim | Block]) -> bool:
    """Whether any of these keeps its module in eval mode, as `eval=True` and `eval=None` do."""
    for entry in stack:  # noqa: SIM110, as `any` would take three times as long
        if entry.eval is not False:
            return True
    return False


# The steps of the next two functions are ordered so that, if a Ctrl-C interrupts either of them,
# a call of `leave_block` still restores the flags.


def enter_block(recorded: Iterable[tuple[object, Tensor, Record]], block: Block) -> None:
    """Switch these parameters off. The first block over each one remembers its flag."""
    alone = (block,)
    for _, param, record in recorded:
        if not record.blocks:
            record.flag_after_blocks = param.requires_grad
            record.blocks = alone
        elif block not in record.blocks:  # a tied parameter comes up once for each owner
            record.blocks += alone
        param.requires_grad = False


def leave_block(recorded: Iterable[tuple[object, Tensor, Record]], block: Block) -> None:
    """Take the block off these parameters. One that is under no other block gets its flag back."""
    alone = (block,)
    for _, param, record in recorded:
        if record.blocks == alone:
            set_requires_grad(param, record.flag_after_blocks)
            record.blocks = ()
        elif record.blocks:
            record.blocks = tuple(other for other in record.blocks if other is not block)


def flags_outside_as_frozen(recorded: Recorded) -> list[bool]:
    return [record.trains_outside_as_frozen(param) for _, param, record in recorded]


def restore_records_on_rollback(recorded: Recorded, flags: list[bool]) -> None:
    """Have a rollback restore these records and their parameters' gradients to what they are now.

    `flags` must be `flags_outside_as_frozen(recorded)`, which the caller has computed already.
    Those flags are restored too.
    """
    saved = [
        (
            record.freezes,
            record.entry_freezes,
            record.frozen_on_meta,
            record.freezes_undone_on_meta,
            p.grad,
        )
        for _, p, record in recorded
    ]
    on_rollback(_restore_records, recorded, flags, saved)


def _restore_records(recorded: Recorded, flags: list[bool], saved: list[Any]) -> None:
    """Put back what `restore_records_on_rollback` has saved, because the call has failed."""
    with LOCK:
        for (_, param, record), flag, state in zip(recorded, flags, saved):
            (
                record.freezes,
                record.entry_freezes,
                record.frozen_on_meta,
                record.freezes_undone_on_meta,
                grad,
            ) = state
            record.set_trains_outside_as_frozen(param, flag)
            if param.grad is not grad:  # as after `Record.push`, which drops the gradient
                param.grad = grad


def can_train(param: Tensor) -> bool:
    """Whether its dtype allows a gradient."""
    return param.dtype.is_floating_point or param.dtype.is_complex


def set_requires_grad(param: Tensor, flag: bool) -> None:
    """Assign `requires_grad`, and handle two cases in which torch refuses to switch it on.

    A parameter that was made under inference mode takes the flag only under inference mode. A
    parameter whose data has been replaced by integers cannot train, so its flag is left off.
    """
    try:
        param.requires_grad = flag
    except RuntimeError:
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
        # A pickle gets the keys alone, in a class that `torch.load` accepts by default.
        return OrderedDict, (), None, None, iter(self.items())


def record_of(param: Tensor) -> Record | None:
    return getattr(param.__dict__, "record", None)


def attach(param: Tensor, record: Record) -> Record:
    """Give a parameter this record, and return the record."""
    attributes = _Attributes(param.__dict__)
    attributes.record = record
    param.__dict__ = attributes
    if record.entry_freezes:
        # The record was copied, loaded or inherited from another parameter. This parameter needs a
        # hook of its own to zero the gradient of the frozen entries.
        record.entry_freezes.protect(param)
    return record


def trains_outside_as_frozen(param: Tensor) -> bool:
    """The `requires_grad` that applies once all blocks have ended.

    Without a record, that is the present flag. If a parameter has just replaced another in its
    module, it has no record yet, and the answer may be wrong. So first call
    `ensure_records_outside_functional_call`, which makes a record from that of the old parameter.
    """
    record = record_of(param)
    return record.trains_outside_as_frozen(param) if record else param.requires_grad
