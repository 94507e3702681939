"""Lasting freezes: `freeze`, `unfreeze` and `train_only`."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

from torch import Tensor, nn

from ._errors import FreezableError, call_site, check_type, listing, warn
from ._follow import watch_wrappers
from ._grad_map import (
    LOCK,
    Freeze,
    Record,
    can_train,
    publish_flags,
    require_link,
    token,
    tokens,
)
from ._modes import Claim, change_mode, holds_of, refresh, settle
from ._select import Match, Selection, Selector, covered, describe
from ._tree import Tree

M = TypeVar("M", bound=nn.Module)


class _Call:
    """One lasting call: what it selects, and which freezes it may undo."""

    def __init__(self, module: nn.Module, include: Sequence[object], exclude: object) -> None:
        self.tree = tree = Tree(module)
        self.selection = selection = Selection(tree, include, exclude)
        self.records = require_link(tree)
        self.holds = holds_of(tree)
        self.token = token(tree.root)
        self.all_params = self.params = dict(zip(self.records, tree.params))
        self.modules: Sequence[int] = range(len(tree.modules))
        if not selection.is_everything:
            self.params = {record: p for record, p in self.params.items() if p in selection}
            self.modules = [i for i, m in enumerate(tree.modules) if m in selection]
        #: The claims that this call has taken off, by module.
        self.lost: dict[int, tuple[Claim, ...]] = {}
        self._submodules: dict[object, nn.Module] | None = None
        self._named: dict[int, set[object]] = {}
        watch_wrappers()

    def may_undo(self, owner: object, target: object) -> bool:
        """A submodule's own freeze is out of reach, unless a selector names that submodule."""
        if owner is self.token:
            return True
        return owner not in self.submodules or owner in self._named.get(id(target), ())

    @property
    def submodules(self) -> dict[object, nn.Module]:
        if self._submodules is None:
            self._submodules = tokens(self.tree.modules[1:])
            for found in self.selection.included if self._submodules else ():
                self._note_named(found)
        return self._submodules

    def _note_named(self, found: Match) -> None:
        paths = self.selection.paths
        for hit in found.hits if found.spelled else ():
            spelled = (i for i in paths.lineage(hit) if len(paths.names[i]) <= found.spelled)
            if owners := tokens(paths.objects[i] for i in spelled):
                for target in paths.objects[hit : paths.ends[hit]]:
                    self._named.setdefault(id(target), set()).update(owners)

    def next_undo(self, stack: Sequence[Freeze | Claim], target: object) -> int | None:
        """The latest entry that is this module's own, else the latest other one within reach."""
        if stack[-1].owner is self.token:
            return len(stack) - 1
        reachable = [i for i, entry in enumerate(stack) if self.may_undo(entry.owner, target)]
        return max(reachable, key=lambda i: (stack[i].owner is self.token, i), default=None)

    def protectors(self, params: dict[Record, nn.Parameter]) -> list[str]:
        """The paths of the submodules whose own freezes lie on these parameters."""
        owners = {freeze.owner for record in params for freeze in record.freezes}
        modules = [module for owner, module in self.submodules.items() if owner in owners]
        return [self.selection.paths.name_of(module) for module in modules]

    def push(
        self, params: dict[Record, nn.Parameter], eval: bool, site: tuple[str, int] | None
    ) -> None:
        entries = [(Freeze(self.token, eval, flag, site),) for flag in (False, True)]
        for record, param in params.items():
            record.freezes += entries[record.flag if record.blocks else param.requires_grad]
            record.on_meta = param.is_meta
            record.flag = param.requires_grad = False
            param.grad = None

    def claim(self, modules: Sequence[int], eval: bool, direct: set[int]) -> None:
        entries = [(Claim(self.token, eval, flag),) for flag in (False, True)]
        holds, parts = self.holds, self.tree.modules
        for i in modules:
            holds[i].claims += entries[id(parts[i]) in direct]

    def keep_claims(self, i: int, kept: tuple[Claim, ...]) -> None:
        """Take a module's other claims off."""
        hold = self.holds[i]
        if len(kept) < len(hold.claims):
            self.lost[i] = tuple(Counter(hold.claims) - Counter(kept)) if kept else hold.claims
            hold.claims = kept

    @contextmanager
    def undone_on_error(self) -> Iterator[None]:
        """Put everything back if a module's own `train` rejects eval mode."""
        params = [  # `lasting_flag`, without a call for each parameter
            (r.freezes, r.flag if r.blocks else p.requires_grad, p.grad)
            for r, p in self.all_params.items()
        ]
        claims, modes = [hold.claims for hold in self.holds], [hold.mode for hold in self.holds]
        try:
            yield
        except BaseException:
            for (record, param), (freezes, flag, grad) in zip(self.all_params.items(), params):
                record.freezes, param.grad = freezes, grad
                record.set_lasting_flag(param, flag)
            for hold, stack in zip(self.holds, claims):
                hold.claims = stack
            self.lost = {}
            try:
                self.finish()
            finally:
                for hold, mode in zip(self.holds, modes):
                    if mode is not None:
                        hold.mode = mode
            raise

    def finish(self) -> None:
        publish_flags()
        encoder = self.holds[0].encoder
        settle(self.tree, self.records, self.holds, lost=self.lost)
        if encoder and not self.holds[0].encoder and (above := encoder()) is not None:
            refresh(above)  # a part of it trains now, so its first layers must leave the fast path


def freeze(module: M, *include: Selector, exclude: Selector = (), eval: bool = True) -> M:
    """Freeze the selected parameters until `unfreeze` undoes it, and return the module.

    >>> _ = freezable.freeze(model, "encoder").train()
    >>> model.encoder[0].weight.requires_grad, model.encoder.training, model.head.training
    (False, False, True)

    Their `requires_grad` is recorded and switched off, and their `.grad` is dropped so that no
    momentum or weight decay moves them. Freezes stack: each one takes its own `unfreeze`.

    Args:
        module: Any module. The freeze is its own, and outlasts an `unfreeze()` of its parent.
        include: What to freeze. With none, everything.
        exclude: What to leave alone, even if it is included.
        eval: Whether to hold wholly frozen modules in eval mode, which `train()` cannot undo.
    """
    check_type("eval", eval, bool)
    with LOCK:
        call, site = _Call(module, include, exclude), call_site()
        call.selection.warn_of_ties()
        if _repeats(call, site) == 1:
            warn(
                "This line has frozen the same parameters before, and that freeze is still open. "
                "Freezes stack, so each needs its own unfreeze(). Use train_only() to state what "
                "trains, or as_frozen() to freeze for a while."
            )
        with call.undone_on_error():
            call.push(call.params, eval, site)
            call.claim(call.modules, eval, call.selection.direct_ids(call.tree.root))
            call.finish()
    return module


def _repeats(call: _Call, site: tuple[str, int]) -> int:
    """How often this line has frozen the whole selection already."""
    if not all(record.freezes for record in call.params):
        return 0
    stacks = {record.freezes for record in call.params}
    counts = (sum(f.owner is call.token and f.site == site for f in stack) for stack in stacks)
    return min(counts, default=0)


def unfreeze(
    module: M, *include: Selector | bool, exclude: Selector = (), partial: bool = True
) -> M:
    """Undo one freeze of each selected parameter, and return the module.

    >>> _ = freezable.freeze(model.encoder)  # the encoder's own freeze
    >>> _ = freezable.unfreeze(freezable.freeze(model))
    >>> list(freezable.select(model, trainable=True))
    ['head.weight', 'head.bias']

    It is the latest freeze that was called on this module, or else the latest other one. A freeze
    that was called on a submodule is undone only if a selector names that submodule or something
    in it. A call with nothing to undo is refused.

    Args:
        module: Any module.
        include: What to unfreeze. With none, everything. A lone bool stands for `partial`.
        exclude: What to leave alone, even if it is included.
        partial: With False, drop every freeze of the selection, make all of it trainable whatever
            it was before, and put it in training mode.
    """
    check_type("partial", partial, bool)
    if len(include) == 1 and isinstance(include[0], bool):
        partial = partial and include[0]
        include = ()
    with LOCK:
        call = _Call(module, include, exclude)
        if partial:
            _undo_one(call)
        else:
            _undo_all(call)
    return module


def _undo_one(call: _Call) -> None:
    modules, holds = call.tree.modules, call.holds
    freezes = [
        (record, param, position)
        for record, param in call.params.items()
        if record.freezes and (position := call.next_undo(record.freezes, param)) is not None
    ]
    claims = [
        (i, stack[:position] + stack[position + 1 :] if len(stack) > 1 else ())
        for i in call.modules
        if (stack := holds[i].claims)
        and (position := call.next_undo(stack, modules[i])) is not None
    ]
    if not freezes and not claims and (call.params or call.modules):
        raise FreezableError(
            f"unfreeze() has nothing to undo: {_why_not(call, call.params, 'unfreeze')}"
        )
    call.selection.warn_of_ties()
    for record, param, position in freezes:
        record.undo(param, position)
    for i, kept in claims:
        call.keep_claims(i, kept)
    call.finish()


def _undo_all(call: _Call) -> None:
    call.selection.warn_of_ties()
    for record, param in call.params.items():
        flag = record.unfrozen_flag(param) or (can_train(param) and not _is_inference(param))
        record.freezes = ()
        record.set_lasting_flag(param, flag)
    for i in call.modules:
        call.keep_claims(i, ())
        if call.holds[i].mode is not None:
            call.holds[i].mode = True
    call.finish()
    for i in call.modules:
        change_mode(call.tree.modules[i], True)


def _is_inference(param: Tensor) -> bool:
    return not isinstance(param, nn.UninitializedParameter) and param.is_inference()


def _why_not(call: _Call, params: dict[Record, nn.Parameter], function: str) -> str:
    """Why a call cannot make these parameters train, and what would."""
    if owners := call.protectors(params):
        return (
            f"freeze() was called on {listing(owners)} directly, and such a freeze is left alone "
            f"unless it is named. Write {function}({owners[0]!r}), or unfreeze(partial=False)."
        )
    if off := [p for record, p in params.items() if not record.unfrozen_flag(p)]:
        return (
            f"{listing(map(call.selection.paths.name_of, off))} had requires_grad switched off by "
            "hand, not by freeze(). Use unfreeze(..., partial=False) to switch it on."
        )
    if any(record.blocks for record in params):
        return "only an as_frozen() block freezes this selection, and it ends with its `with`."
    return (
        "nothing in this selection is frozen. To make it trainable whatever its state, pass "
        "partial=False."
    )


def train_only(module: M, *include: Selector, exclude: Selector = (), eval: bool = True) -> M:
    """Make the selection the only part that trains, and return the module.

    >>> for stage in (["head"], ["head", "encoder.1"]):
    ...     print(freezable.num_trainable(freezable.train_only(model, stage)))
    18
    34

    It releases the selection, and replaces this module's earlier freezes with one freeze of
    everything else. Repeating it changes nothing, so it suits schedules and the top of an epoch.
    Parameters that were switched off by hand stay off.

    Args:
        module: Any module.
        include: What trains. Each selector must leave something trainable.
        exclude: What to freeze even if it is included.
        eval: Whether to hold wholly frozen modules in eval mode.
    """
    check_type("eval", eval, bool)
    with LOCK:
        call = _Call(module, include, exclude)
        if not include:
            raise FreezableError(
                "train_only() needs a selector for what trains, as in train_only('head'). For "
                "everything but a part, write train_only('*', exclude=...)."
            )
        _check_something_trains(call)
        call.selection.warn_of_ties()
        with call.undone_on_error():
            _keep_only(call, eval)
    return module


def _keep_only(call: _Call, eval: bool) -> None:
    def drops(owner: object, target: object) -> bool:
        return owner is call.token or (target in call.selection and call.may_undo(owner, target))

    for record, param in call.all_params.items():
        for position in reversed(range(len(record.freezes))):
            if drops(record.freezes[position].owner, param):
                record.undo(param, position)
    for i, (part, hold) in enumerate(zip(call.tree.modules, call.holds)):
        call.keep_claims(i, tuple(c for c in hold.claims if not drops(c.owner, part)))
    call.push({r: p for r, p in call.all_params.items() if r not in call.params}, eval, None)
    rest = [i for i, part in enumerate(call.tree.modules) if part not in call.selection]
    call.claim(rest, eval, set())
    call.finish()


def _check_something_trains(call: _Call) -> None:
    paths = call.selection.paths
    records = {id(param): record for record, param in call.params.items()}
    for label, matches in _selectors(call.selection):
        reached = (paths.objects[i] for i in covered(paths, matches))
        params = {records[id(p)]: p for p in reached if id(p) in records}
        if not any(
            record.unfrozen_flag(p)
            and (record.lasting_flag(p) or all(call.may_undo(f.owner, p) for f in record.freezes))
            for record, p in params.items()
        ):
            why = "it picks no parameter. Remove it, or check `exclude`."
            raise FreezableError(
                f"train_only() would leave nothing trainable in {label}: "
                + (_why_not(call, params, "train_only") if params else why)
            )


def _selectors(selection: Selection) -> Iterator[tuple[str, list[Match]]]:
    """Each selector by itself, except that the objects in one list are judged together."""
    for matches in selection.arguments:
        objects = [m for m in matches if isinstance(m.selector, nn.Module | Tensor)]
        if objects or not matches:
            yield ", ".join(describe(m.selector) for m in objects[:3]) or "[]", objects
        for found in matches:
            if not isinstance(found.selector, nn.Module | Tensor):
                yield describe(found.selector), [found]
