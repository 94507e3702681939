"""Describing a model of any size in a table that fits on a screen.

A model may have thousands of modules, so one line can stand for a run of siblings::

    layers.0..layers.23 (x24)

In this file, a module or a parameter is known by its index in a `Paths`, which lists them depth
first. A line's *members* are the siblings that it stands for.
"""

from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer

from ..._core.eval_mode.hold import hold_of, is_held
from ..._core.grad_map import ensure_records
from ..._core.record import Record
from ..._core.transaction import LOCK
from ..._errors import FreezableError, check_type
from ..._memory.storage.calls import describe_storage
from ..._torch.paths import ROOT, Paths
from ..._torch.tensors import size
from ..._torch.tree import Tree
from ..._training.entries.cells import num_frozen_entries
from ..._training.optim.groups import model_params_in_groups_of
from .row import Row
from .table import NUMERIC_COLUMNS, Summary

#: Neighbouring siblings that are alike share a line if there are at least this many.
_FOLD_FROM = 5
#: The most lines for the children of one module.
_MOST_SIBLINGS = 16
#: If the children need more lines, this many lines stay at each end, and the rest become one line.
_LINES_AT_EACH_END = 6
_MOST_TIES = 4
_MOST_NAMES = 3
_LONGEST_REASON = 24
_USUAL_REASON = "1 freeze"

__all__ = ["Summary", "summary"]


def summary(module: nn.Module, optimizer: Optimizer | None = None, *, depth: int = 2) -> Summary:
    """Tabulate each submodule's size, trainable share and mode, and why it is frozen.

    >>> freezable.summary(freezable.freeze(model, "encoder"), depth=1)
    Module     Class       Params  Trainable  Mode         Frozen
    -------------------------------------------------------------
    (model)    Model           74        24%  train        partly
      encoder  Sequential      56         0%  eval (held)  yes
      head     Linear          18       100%  train
    -------------------------------------------------------------
    74 parameters: 18 trainable (24%), 56 frozen

    "eval (held)" means that the module stays in eval mode when you call `train()`. Long runs of
    similar layers share one line. No forward pass is run.

    Args:
        module: Any module.
        optimizer: Adds columns for its learning rates and weight decay.
        depth: How many levels of submodules to show.

    Returns:
        A table, which you can print or show in a notebook.
    """
    check_type("optimizer", optimizer, Optimizer, type(None))
    check_type("depth", depth, int)
    if depth < 0:
        raise FreezableError(f"depth counts levels of submodules, so it is 0 or more, not {depth}.")
    header: tuple[str, ...] = ("Module", "Class", *NUMERIC_COLUMNS, "Mode", "Frozen")
    if optimizer:
        header += ("LR", "Decay")
    with LOCK:
        survey = _Survey(Tree(module), optimizer)
        rows = tuple(survey.rows(depth))
        return Summary(header, rows, tuple(survey.notes()))


class _Line(NamedTuple):
    """A line of the table that is yet to be described."""

    level: int
    #: How many more levels may be shown below it.
    levels_left: int
    #: The module under which this line is indented. Names are shown relative to that module.
    parent: int
    #: The siblings that share the line.
    members: list[int]


class _Survey:
    """Makes the lines of the table, and the notes under it."""

    def __init__(self, tree: Tree, optimizer: Optimizer | None) -> None:
        self._paths = Paths.of_tree(tree)
        # Each parameter comes with its owner, and with its record of the freezes that cover it.
        recorded = ensure_records(tree)
        #: Maps the id of each parameter to the reason why it is frozen, or to '' if it trains.
        self._reasons = {
            id(param): _why_param_is_frozen(param, record) for _, param, record in recorded
        }
        #: The optimizer's group for each parameter, or None if there is no optimizer.
        self._group_of = None if optimizer is None else model_params_in_groups_of(optimizer)

    def rows(self, depth: int) -> Iterator[Row]:
        """The lines of the table, from top to bottom."""
        stack = [_Line(level=0, levels_left=depth, parent=ROOT, members=[ROOT])]
        while stack:
            line = stack.pop()
            yield self._row_for(line)
            stack += reversed(self._lines_under(line))

    def _lines_under(self, line: _Line) -> list[_Line]:
        """The lines one level below this one, or none if it is not to be expanded."""
        if len(line.members) > 1 or line.levels_left == 0:
            return []
        here = line.members[0]
        if here != ROOT and not self._has_submodules(here):
            return []  # a layer's parameters get no lines, unless that layer is the whole model

        # Suppose that `here` contains only `base`, and `base` contains only `model`, which has the
        # layers. Then the only line under `here` is "base.model", and it uses up none of `depth`.
        innermost = self._end_of_lone_children(here)
        if innermost != here:
            return [_Line(line.level + 1, line.levels_left, parent=here, members=[innermost])]
        runs = self._fold(list(self._paths.children(here)))
        return [_Line(line.level + 1, line.levels_left - 1, here, members=run) for run in runs]

    def _end_of_lone_children(self, index: int) -> int:
        """Go down from a module for as long as it has one child, and that child has submodules."""
        children = list(self._paths.children(index))
        while len(children) == 1 and self._has_submodules(children[0]):
            index = children[0]
            children = list(self._paths.children(index))
        return index

    def _has_submodules(self, index: int) -> bool:
        paths = self._paths
        return any(isinstance(paths.objects[child], nn.Module) for child in paths.children(index))

    def _fold(self, siblings: list[int]) -> list[list[int]]:
        """Divide siblings into runs of neighbours. Each run gets one line of the table.

        A run normally holds layers that are alike. If that gives too many lines, a run holds any
        layers that are frozen alike. If there are still too many, the middle runs become one.
        """
        runs = self._runs_of_like_layers(siblings)
        if len(runs) > _MOST_SIBLINGS:
            runs = self._runs_frozen_alike(siblings)
        if len(runs) > _MOST_SIBLINGS:
            middle = slice(_LINES_AT_EACH_END, -_LINES_AT_EACH_END)
            joined = [index for run in runs[middle] for index in run]
            runs[middle] = [joined]
        return runs

    def _runs_of_like_layers(self, siblings: list[int]) -> list[list[int]]:
        """Join neighbours that differ only in the number at the end of their names.

        They must agree in class, in mode and in why they are frozen. A short run is not joined.
        """

        def likeness(index: int) -> object:
            stem = self._paths.names[index].rstrip("0123456789")
            cls = type(self._paths.objects[index])
            return stem, cls, self._mode(index), self._reasons_under(index)

        runs = []
        for _, alike in groupby(siblings, likeness):
            run = list(alike)
            if len(run) >= _FOLD_FROM:
                runs.append(run)
            else:
                runs += [[index] for index in run]
        return runs

    def _runs_frozen_alike(self, siblings: list[int]) -> list[list[int]]:
        """Join neighbours that all train, or are frozen for the same reasons."""
        runs: list[list[int]] = []
        reasons_of_run: frozenset[str] = frozenset()
        for index in siblings:
            reasons = self._reasons_under(index)
            # Even a trainable parameter has a reason, which is ''. So only a layer with no
            # parameters has no reasons, and such a layer joins the run before it.
            has_no_params = not reasons
            if runs and (has_no_params or reasons == reasons_of_run):
                runs[-1].append(index)
            else:
                runs.append([index])
                reasons_of_run = reasons
        return runs

    def _everything_under(self, members: Iterable[int]) -> Iterator[Any]:
        """These members, and all the modules and parameters inside them."""
        for index in members:
            yield from self._paths.objects[index : self._paths.subtree_ends[index]]

    def _params_under(self, members: Iterable[int]) -> list[Tensor]:
        """The parameters among and inside these members. A tied one is listed once."""
        parts = self._everything_under(members)
        # `_reasons` has an entry for every parameter, and for no module.
        by_id = {id(part): part for part in parts if id(part) in self._reasons}
        return list(by_id.values())

    def _reasons_under(self, index: int) -> frozenset[str]:
        """Why the parameters under this path are frozen. A trainable parameter gives ''."""
        return frozenset(self._reasons[id(param)] for param in self._params_under([index]))

    def _mode(self, index: int) -> str:
        """A module's mode, as the table shows it. Empty for a parameter."""
        part = self._paths.objects[index]
        if not isinstance(part, nn.Module):
            return ""
        if part.training:
            return "train"
        return "eval (held)" if is_held(part) else "eval"

    def _row_for(self, line: _Line) -> Row:
        """The table's row for this line."""
        params = self._params_under(line.members)
        any_trains = any(param.requires_grad for param in params)
        why = self._why_frozen(line.members, params)
        cells = [
            self._name_cell(line),
            self._class_cell(line.members),
            f"{sum(map(size, params)):,}",
            _trainable_share(params) if params else "",
            self._mode_cell(line.members),
            _frozen_cell(why, any_trains=any_trains),
        ]
        if self._group_of is not None:
            groups = [self._group_of[param] for param in params if param in self._group_of]
            for option in ("lr", "weight_decay"):
                cells.append(_range_of(option, groups) if params else "")
        return Row(line.level, tuple(cells), frozen=bool(params) and not any_trains)

    def _name_cell(self, line: _Line) -> str:
        names = self._paths.names
        prefix = "" if line.parent == ROOT else names[line.parent] + "."
        first = names[line.members[0]].removeprefix(prefix)
        last = names[line.members[-1]].removeprefix(prefix)
        if len(line.members) == 1:
            return _printable(first or "(model)")
        return _printable(f"{first}..{last} (x{len(line.members)})")

    def _class_cell(self, members: list[int]) -> str:
        names = [type(self._paths.objects[index]).__name__ for index in members]
        distinct = list(dict.fromkeys(names))
        if len(distinct) > _MOST_NAMES:
            distinct[_MOST_NAMES:] = ["..."]
        return ", ".join(distinct)

    def _mode_cell(self, members: list[int]) -> str:
        modes = {self._mode(index) for index in members} - {""}
        if len(modes) > 1:
            return "mixed"
        return next(iter(modes), "")

    def _why_frozen(self, members: list[int], params: list[Tensor]) -> str:
        """List the distinct reasons why anything under these members is frozen.

        `params` are the parameters under the members. A long list becomes "several causes".
        """
        reasons = list(dict.fromkeys(self._reasons[id(param)] for param in params))
        if any(map(_has_frozen_statistics, self._everything_under(members))):
            reasons.append("freeze_stats()")
        text = ", ".join(reason for reason in reasons if reason)
        if len(text) > _LONGEST_REASON:
            return "several causes"
        return text

    def notes(self) -> Iterator[str]:
        """The lines under the table. The last one has the totals."""
        named = self._paths.tensors()
        params: list[Tensor] = list(named.values())
        yield from self._notes_on_ties(params)

        lazy = [name for name, param in named.items() if nn.parameter.is_lazy(param)]
        if lazy:
            yield f"Lazy, counted as 0: {_first_few(lazy, ', ')}"
        lacking = self._trainable_but_not_in_optimizer(named)
        if lacking:
            yield f"Trainable, but not in the optimizer: {_first_few(lacking, ', ')}"
        stored = describe_storage(params)  # such as "2 weights offloaded, 32,768 bytes saved"
        if stored:
            yield f"Stored: {stored}"
        yield _note_on_totals(params)

    def _trainable_but_not_in_optimizer(self, named: dict[str, nn.Parameter]) -> list[str]:
        """The names of the trainable parameters that the optimizer lacks, if one was given."""
        if self._group_of is None:
            return []
        trainable = {name: param for name, param in named.items() if param.requires_grad}
        return [name for name, param in trainable.items() if param not in self._group_of]

    def _notes_on_ties(self, params: list[Tensor]) -> Iterator[str]:
        ties = [names for names in map(self._paths.names_of, params) if len(names) > 1]
        for names in ties[:_MOST_TIES]:
            yield f"Tied: {_first_few(names, ' = ')}"
        if len(ties) > _MOST_TIES:
            yield f"Tied: {len(ties) - _MOST_TIES} more parameters"


def _note_on_totals(params: list[Tensor]) -> str:
    total = sum(map(size, params))
    trainable = _count_trainable(params)
    return (
        f"{total:,} parameters: {trainable:,} trainable ({_trainable_share(params)}), "
        f"{total - trainable:,} frozen"
    )


def _frozen_cell(why: str, *, any_trains: bool) -> str:
    """Whether a part is frozen, and why if the reason is unusual, as in "partly: by hand"."""
    if not why:
        return ""
    answer = "partly" if any_trains else "yes"
    return answer if why == _USUAL_REASON else f"{answer}: {why}"


def _why_param_is_frozen(param: Tensor, record: Record) -> str:
    """The reason why a parameter is frozen, such as "by hand+1 freeze", or '' if it trains.

    `record` lists the freezes and the open `as_frozen()` blocks that cover the parameter. A freeze
    may come from `freeze`, `train_only` or a schedule, so the text names no function for it.
    """
    if param.requires_grad:
        # A parameter with only some entries frozen, such as rows, keeps `requires_grad` on.
        return "some entries" if num_frozen_entries(param) else ""
    causes = []
    # "By hand" means that `requires_grad` would be off even with all freezes and blocks ended.
    is_frozen_by_hand = not record.trains_once_unfrozen(param)
    if is_frozen_by_hand:
        causes.append("by hand")
    if len(record.freezes) == 1:
        causes.append(_USUAL_REASON)
    elif record.freezes:
        causes.append(f"{len(record.freezes)} freezes")
    if record.blocks:
        causes.append("as_frozen()")
    return "+".join(causes)


def _has_frozen_statistics(part: object) -> bool:
    """Whether this is a module under `freeze_stats`."""
    if not isinstance(part, nn.Module):
        return False
    hold = hold_of(part)
    return hold is not None and hold.has_frozen_stats


def _count_trainable(params: Iterable[Tensor]) -> int:
    return sum(size(param) - num_frozen_entries(param) for param in params if param.requires_grad)


def _trainable_share(params: list[Tensor]) -> str:
    """The trainable percentage. It is never rounded to 0% or 100%, but shown as "<1%" or ">99%"."""
    total = sum(map(size, params))
    trainable = _count_trainable(params)
    if total == 0:  # lazy or empty parameters have no entries, so count the tensors
        total = len(params)
        trainable = sum(param.requires_grad for param in params)
    if trainable == 0:
        return "0%"
    if trainable == total:
        return "100%"
    percent = 100 * trainable / total
    if percent < 1:
        return "<1%"
    if percent > 99:
        return ">99%"
    return f"{percent:.0f}%"


def _range_of(option: str, groups: list[dict[str, Any]]) -> str:
    """The values that an optimizer's groups have for an option, such as "1e-5..0.001"."""
    values = sorted({float(group[option]) for group in groups if group.get(option) is not None})
    if not values:
        return "-"
    lowest = _format_number(values[0])
    highest = _format_number(values[-1])
    return lowest if lowest == highest else f"{lowest}..{highest}"


def _format_number(value: float) -> str:
    """Round to three digits, and write a small number as a learning rate is written, as in 3e-4."""
    mantissa, exponent = f"{value:.2e}".split("e")
    if 0 < value < 1e-3:
        return f"{float(mantissa):g}e{int(exponent)}"
    return f"{value:.3g}"


def _first_few(names: list[str], separator: str) -> str:
    """List the first names and count the others, as in "a, b, c and 2 more"."""
    text = separator.join(names[:_MOST_NAMES])
    if len(names) > _MOST_NAMES:
        text += f" and {len(names) - _MOST_NAMES} more"
    return text


def _printable(text: str) -> str:
    """Escape characters such as a newline, which would break the table."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
