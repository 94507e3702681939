"""Editing the freezes and claims under a module, and then bringing all else into line."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import ClassVar

from torch import nn

from .._errors import warn
from .._follow import flags_changed, settled_flags, warn_of_late_change
from .._grad_map import require_link, token
from .._modes import Claim, Claims, holds_of, protect_flags, refresh, update_after_call
from .._paths import Paths
from .._record import Freeze
from .._select import Selection
from .._targets import Target
from .._tensors import sharing_memory
from .._tree import Tree


class Edit:
    """What one lasting call does to a tree. It takes effect on modes at `finish`."""

    #: Replaces each parameter whose entries differ by pieces, in `records` and in the selections,
    #: and returns what joins them again. `_entries` sets it.
    cut: ClassVar[Callable[["Edit", Sequence[Selection]], Callable[[], None]]]

    def __init__(self, tree: Tree, *selections: Selection) -> None:
        self.tree, self.token = tree, token(tree.root)
        self.links = require_link(tree)
        self.records = {param: record for _, param, record in self.links}
        self.holds = holds_of(tree)
        self._lost: Claims = {}
        self._settled = settled_flags(tree)
        #: The lasting flag that each slot had before this call.
        self._before = [record.lasting_flag(param) for _, param, record in self.links]
        self._join = None
        if selections and (selections[0].indexed or any(r.entries for _, _, r in self.links)):
            self._join = self.cut(selections)

    def push(self, target: Target, site: tuple[str, int] | None) -> None:
        """Put a freeze on each of its parameters, and a claim on each of its modules."""
        by_flag = [Freeze(self.token, target.eval, flag, site) for flag in (False, True)]
        for param in target.params:
            record = self.records[param]
            record.push(param, by_flag[record.lasting_flag(param)])
        by_directness = [(Claim(self.token, target.eval, flag),) for flag in (False, True)]
        for module in target.modules:
            self.holds[module].claims += by_directness[module in target.direct]
        for module in target.picked_for_eval:
            self.holds[module].warned = True

    def keep_claims(self, module: nn.Module, kept: tuple[Claim, ...]) -> None:
        """Take a module's other claims off."""
        hold = self.holds[module]
        if len(kept) < len(hold.claims):
            lost = tuple(Counter(hold.claims) - Counter(kept)) if kept else hold.claims
            self._lost[module], hold.claims = lost, kept

    def finish(self) -> None:
        if self._join:
            self._join()
        flags_changed(self.tree)
        protect_flags(self.tree, self.links)
        hold = self.holds[self.tree.root]
        encoder = hold.encoder and hold.encoder()
        update_after_call(self.tree, self.links, self.holds, self._lost)
        if encoder is not None and hold.encoder is None:
            refresh(encoder)  # a part of it trains now, so its layers must leave the fast path
        warn_of_late_change(self.tree, self._settled)
        self._warn_of_overlaps()

    def _warn_of_overlaps(self) -> None:
        """Warn when this call leaves a frozen parameter in the memory of one that trains."""
        now = [record.lasting_flag(param) for _, param, record in self.links]
        if now == self._before or len(set(now)) < 2:
            return
        states = {param: both for (_, param, _), *both in zip(self.links, self._before, now)}
        for pair in sharing_memory(states):
            before, flags = zip(*(states[param] for param in pair))
            if flags != before and flags[0] != flags[1]:
                names = [Paths.of_tree(self.tree).name_of(param) for param in pair]
                frozen, other = names[::-1] if flags[0] else names
                warn(
                    f"{frozen!r} is frozen, but shares memory with {other!r}, which trains and "
                    "will move it. Freeze both, or give it memory of its own with "
                    "p.data = p.data.clone()."
                )
                return

    @contextmanager
    def undone_on_error(self) -> Iterator[None]:
        """Put everything back if a module's own `train` rejects eval mode."""
        records = self.records | {p: r for _, p, r in self.links} if self._join else self.records
        params = [(p, r, r.freezes, r.lasting_flag(p), p.grad) for p, r in records.items()]
        modules = [(hold, hold.claims, hold.stats, hold.mode) for hold in self.holds.values()]
        try:
            yield
        except BaseException:
            for param, record, freezes, flag, grad in params:
                record.freezes, param.grad = freezes, grad
                record.set_lasting_flag(param, flag)
            for hold, claims, stats, _ in modules:
                hold.claims, hold.stats = claims, stats
            self._lost = {}
            try:
                self.finish()
            finally:
                for hold, _, _, mode in modules:
                    hold.mode = hold.mode if mode is None else mode
            raise
