"""`summary`: what trains, what is frozen and why, as a table."""

import html
import textwrap
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer

from .._core.eval_mode.hold import hold_of, is_held
from .._core.grad_map import require_records
from .._core.record import Record
from .._core.transaction import LOCK
from .._errors import FreezableError, check_type
from .._memory.storage.calls import describe_storage
from .._torch.paths import Paths
from .._torch.tensors import size
from .._torch.tree import Tree
from .._training.entries.cells import frozen_entries
from .._training.optim.groups import trained_by

_WIDTH = 100
_FOLD_FROM = 5  # like siblings in a row
_MOST_SIBLINGS = 16
_MOST_TIES = 4
_NUMERIC = ("Params", "Trainable")


class Row(NamedTuple):
    level: int
    cells: tuple[str, ...]
    frozen: bool


@dataclass(frozen=True, repr=False)
class Summary:
    """A table that prints as text, and shows as HTML in a notebook.

    >>> print(str(freezable.summary(model)).splitlines()[-1])
    74 parameters: 74 trainable (100%), 0 frozen
    """

    _header: tuple[str, ...]
    _rows: tuple[Row, ...]
    _notes: tuple[str, ...]

    def __repr__(self) -> str:
        table = [
            self._header,
            *(("  " * row.level + row.cells[0], *row.cells[1:]) for row in self._rows),
        ]
        widths = _fit([max(map(len, column)) for column in zip(*table)])
        lines = [
            "  ".join(
                cell.rjust(width) if title in _NUMERIC else _shorten(cell, width).ljust(width)
                for title, cell, width in zip(self._header, cells, widths)
                if width
            ).rstrip()
            for cells in table
        ]
        rule = "-" * max(map(len, lines))
        notes = [textwrap.fill(note, _WIDTH, subsequent_indent="  ") for note in self._notes]
        return "\n".join([lines[0], rule, *lines[1:], rule, *notes])

    def _repr_html_(self) -> str:
        def line(tag: str, cells: tuple[str, ...], level: int, style: str) -> str:
            indents = [0.7 + 1.2 * level] + [0.7] * len(cells)
            inner = "".join(
                f'<{tag} style="text-align:{"right" if title in _NUMERIC else "left"};'
                f'padding:.2em .7em .2em {indent:g}em">{html.escape(cell)}</{tag}>'
                for title, cell, indent in zip(self._header, cells, indents)
            )
            return f'<tr style="{style}">{inner}</tr>'

        # Translucent colours suit both light and dark notebooks.
        rule, ice = "1px solid #8888", "background:#3b9ae124"
        body = "".join(line("td", r.cells, r.level, ice if r.frozen else "") for r in self._rows)
        notes = "<br>".join(map(html.escape, self._notes))
        return (
            '<table style="border-collapse:collapse;font-variant-numeric:tabular-nums">'
            f"<thead>{line('th', self._header, 0, f'border-bottom:{rule}')}</thead>"
            f'<tbody>{body}</tbody><tfoot><tr><td colspan="{len(self._header)}" '
            f'style="text-align:left;padding:.4em .7em;border-top:{rule}">{notes}</td></tr></tfoot>'
            "</table>"
        )


def _fit(widths: list[int]) -> list[int]:
    """Narrow the first two columns, names and classes, to fit the page. Classes go first."""
    names, classes, *rest = widths
    room = _WIDTH - sum(width + 2 for width in rest)
    classes = min(classes, max(room - min(names, 32) - 2, 0))
    if classes < min(widths[1], 12):
        return [min(names, max(room, 12)), 0, *rest]
    return [min(names, room - classes - 2), classes, *rest]


def _shorten(text: str, width: int) -> str:
    keep = (width - 2) // 3
    return text if len(text) <= width else f"{text[: width - 2 - keep]}..{text[-keep:]}"


def summary(module: nn.Module, optimizer: Optimizer | None = None, *, depth: int = 2) -> Summary:
    """Tabulate each submodule's size, trainable share and mode, and why it is frozen.

    >>> freezable.summary(freezable.freeze(model, "encoder"), depth=1)
    Module     Class       Params  Trainable  Mode         Frozen by
    -----------------------------------------------------------------------
    (model)    Model           74        24%  train        partly: freeze()
      encoder  Sequential      56         0%  eval (held)  freeze()
      head     Linear          18       100%  train
    -----------------------------------------------------------------------
    74 parameters: 18 trainable (24%), 56 frozen

    It runs no forward pass, and folds long runs of like layers into one row.

    Args:
        module: Any module.
        optimizer: Adds columns for its learning rates and weight decay.
        depth: How many levels of submodules to show.
    """
    check_type("optimizer", optimizer, Optimizer, type(None))
    check_type("depth", depth, int)
    if depth < 0:
        raise FreezableError(f"depth counts levels of submodules, so it is 0 or more, not {depth}.")
    header: tuple[str, ...] = ("Module", "Class", *_NUMERIC, "Mode", "Frozen by")
    with LOCK:
        survey = _Survey(Tree(module), optimizer)
        rows = tuple(survey.rows(depth))
        return Summary(header + (("LR", "Decay") if optimizer else ()), rows, tuple(survey.notes()))


class _Survey:
    """Describes sets of sibling paths, one set to a row."""

    def __init__(self, tree: Tree, optimizer: Optimizer | None) -> None:
        self._paths = Paths.of_tree(tree)
        self._reasons = {id(p): _reason(p, r) for _, p, r in require_records(tree)}
        self._groups = None if optimizer is None else trained_by(optimizer)

    def _params(self, members: Iterable[int]) -> list[Tensor]:
        paths = self._paths
        entries = (entry for i in members for entry in paths.objects[i : paths.ends[i]])
        return list({id(entry): entry for entry in entries if id(entry) in self._reasons}.values())

    def _mode(self, i: int) -> str:
        entry = self._paths.objects[i]
        if not isinstance(entry, nn.Module):
            return ""
        return "train" if entry.training else "eval (held)" if is_held(entry) else "eval"

    def rows(self, depth: int) -> Iterator[Row]:
        """A chain of lone children, as in nested wrappers, is one row and uses up no depth."""
        stack = [(0, depth, 0, [0])]
        while stack:
            level, depth, parent, members = stack.pop()
            yield self._row(level, parent, members)
            here = members[0]
            if len(members) > 1 or not depth or (level and not self._has_parts(here)):
                continue
            end = here
            while len(children := list(self._paths.children(end))) == 1 and self._has_parts(
                end + 1
            ):
                end += 1
            if end != here:
                stack.append((level + 1, depth, here, [end]))
            else:
                stack += [(level + 1, depth - 1, here, run) for run in self._fold(children)[::-1]]

    def _has_parts(self, i: int) -> bool:
        return any(isinstance(self._paths.objects[c], nn.Module) for c in self._paths.children(i))

    def _fold(self, siblings: list[int]) -> list[list[int]]:
        """Join numbered siblings that are alike, then coarser and coarser ones until they fit."""

        def status(i: int) -> object:
            return frozenset(self._reasons[id(p)] for p in self._params([i]))

        def likeness(i: int) -> object:
            stem = self._paths.names[i].rstrip("0123456789")
            return stem, type(self._paths.objects[i]), self._mode(i), status(i)

        runs: list[list[int]] = []
        for _, alike in groupby(siblings, likeness):
            run = list(alike)
            runs += [run] if len(run) >= _FOLD_FROM else [[i] for i in run]
        if len(runs) > _MOST_SIBLINGS:
            runs, current = [], None
            for i in siblings:  # a layer without parameters goes with the one before it
                if not runs or (status(i) and status(i) != current):
                    runs.append([])
                current = status(i) or current
                runs[-1].append(i)
        if len(runs) > _MOST_SIBLINGS:
            runs[6:-6] = [[i for run in runs[6:-6] for i in run]]
        return runs

    def _row(self, level: int, parent: int, members: list[int]) -> Row:
        paths, params = self._paths, self._params(members)
        prefix = paths.names[parent] + "." if parent else ""
        first, last = (paths.names[i].removeprefix(prefix) for i in (members[0], members[-1]))
        label = (first or "(model)") if len(members) == 1 else f"{first}..{last} (x{len(members)})"
        classes = list(dict.fromkeys(type(paths.objects[i]).__name__ for i in members))
        modes = {self._mode(i) for i in members} - {""}
        reasons = list(dict.fromkeys(self._reasons[id(param)] for param in params))
        parts = (part for i in members for part in paths.objects[i : paths.ends[i]])
        if any(
            isinstance(p, nn.Module) and (hold := hold_of(p)) and hold.keeps_statistics
            for p in parts
        ):
            reasons.append("freeze_stats()")
        why = ", ".join(filter(None, reasons))
        why = why if len(why) <= 24 else "several causes"
        cells = [
            "".join(c if c.isprintable() else repr(c)[1:-1] for c in label),
            ", ".join(classes[:3]) + (", ..." if len(classes) > 3 else ""),
            f"{sum(map(size, params)):,}",
            _share(params) if params else "",
            "mixed" if len(modes) > 1 else "".join(modes),
            f"partly: {why}" if why and any(p.requires_grad for p in params) else why,
        ]
        if self._groups is not None:
            groups = [self._groups[param] for param in params if param in self._groups]
            cells += [_span(groups, option) if params else "" for option in ("lr", "weight_decay")]
        return Row(level, tuple(cells), bool(params) and not any(p.requires_grad for p in params))

    def notes(self) -> Iterator[str]:
        params = self._paths.tensors()
        ties = [names for p in params.values() if len(names := self._paths.names_of(p)) > 1]
        for names in ties[:_MOST_TIES]:
            more = f" and {len(names) - 3} more" if len(names) > 3 else ""
            yield f"Tied: {' = '.join(names[:3])}{more}"
        if len(ties) > _MOST_TIES:
            yield f"Tied: {len(ties) - _MOST_TIES} more parameters"
        flagged = {"Lazy, counted as 0": [n for n, p in params.items() if nn.parameter.is_lazy(p)]}
        if (groups := self._groups) is not None:
            lacking = [n for n, p in params.items() if p.requires_grad and p not in groups]
            flagged["Trainable, but not in the optimizer"] = lacking
        for title, names in flagged.items():
            if names:
                more = f" and {len(names) - 3} more" if len(names) > 3 else ""
                yield f"{title}: {', '.join(names[:3])}{more}"
        if stored := describe_storage(params.values()):
            yield f"Stored: {stored}"
        total = sum(map(size, params.values()))
        trainable = _trainable(params.values())
        yield (
            f"{total:,} parameters: {trainable:,} trainable ({_share(list(params.values()))}), "
            f"{total - trainable:,} frozen"
        )


def _reason(param: Tensor, record: Record) -> str:
    """Why a parameter is frozen; empty if it trains."""
    if param.requires_grad:
        return "freeze() of entries" if frozen_entries(param) else ""
    count = len(record.freezes)
    causes = {
        "hand": not record.unfrozen_flag(param),
        "freeze()" + (f" x{count}" if count > 1 else ""): count,
        "as_frozen()": record.blocks,
    }
    return "+".join(cause for cause, applies in causes.items() if applies)


def _trainable(params: Iterable[Tensor]) -> int:
    return sum(size(param) - frozen_entries(param) for param in params if param.requires_grad)


def _share(params: list[Tensor]) -> str:
    """The trainable percentage. Only nothing reads as 0%, and only everything as 100%."""
    total, trainable = sum(map(size, params)), _trainable(params)
    if not total:  # lazy or empty parameters
        total, trainable = len(params), sum(param.requires_grad for param in params)
    if trainable in (0, total):
        return "100%" if trainable else "0%"
    percent = 100 * trainable / total
    return "<1%" if percent < 1 else ">99%" if percent > 99 else f"{percent:.0f}%"


def _span(groups: list[dict[str, Any]], option: str) -> str:
    values = sorted({float(g[option]) for g in groups if g.get(option) is not None})
    ends = dict.fromkeys(map(_number, values[:1] + values[-1:]))
    return "..".join(ends) or "-"


def _number(value: float) -> str:
    mantissa, exponent = f"{value:.2e}".split("e")
    return f"{float(mantissa):g}e{int(exponent)}" if 0 < value < 1e-3 else f"{value:.3g}"
