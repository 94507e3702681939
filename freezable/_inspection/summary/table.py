"""Printing a summary: as text that is at most 100 characters wide, or as HTML in a notebook."""

import html
import textwrap
from dataclasses import dataclass

from .row import Row

#: The columns that are aligned to the right.
NUMERIC_COLUMNS = ("Params", "Trainable")
_WIDTH = 100
_GAP = "  "
#: The column of classes is narrowed to leave up to this many characters for the column of names.
_RESERVED_FOR_NAMES = 32
_NARROWEST_COLUMN = 12
# Translucent colours suit both light and dark notebooks.
_BORDER = "1px solid #8888"
_FROZEN_STYLE = "background:#3b9ae124"


@dataclass(frozen=True, repr=False)
class Summary:
    """The table that `summary` returns. It prints as text, and shows as HTML in a notebook.

    >>> print(str(freezable.summary(model)).splitlines()[-1])
    74 parameters: 74 trainable (100%), 0 frozen
    """

    _header: tuple[str, ...]
    _rows: tuple[Row, ...]
    _notes: tuple[str, ...]

    def __repr__(self) -> str:
        table = [self._header]
        for row in self._rows:
            name, *rest = row.cells
            table.append(("  " * row.level + name, *rest))
        full_widths = [max(map(len, column)) for column in zip(*table)]
        widths = _narrowed(full_widths)

        lines = [self._text_line(cells, widths) for cells in table]
        header, *body = lines
        rule = "-" * max(map(len, lines))
        notes = [textwrap.fill(note, _WIDTH, subsequent_indent="  ") for note in self._notes]
        return "\n".join([header, rule, *body, rule, *notes])

    def _text_line(self, cells: tuple[str, ...], widths: list[int]) -> str:
        padded = []
        for title, cell, width in zip(self._header, cells, widths):
            if width == 0:  # there is no room for this column
                continue
            if title in NUMERIC_COLUMNS:
                padded.append(cell.rjust(width))
            else:
                padded.append(_shorten(cell, width).ljust(width))
        return _GAP.join(padded).rstrip()

    def _repr_html_(self) -> str:
        head = self._html_line("th", self._header, level=0, style=f"border-bottom:{_BORDER}")
        body = ""
        for row in self._rows:
            style = _FROZEN_STYLE if row.frozen else ""
            body += self._html_line("td", row.cells, row.level, style)
        notes = "<br>".join(map(html.escape, self._notes))
        return (
            '<table style="border-collapse:collapse;font-variant-numeric:tabular-nums">'
            f"<thead>{head}</thead><tbody>{body}</tbody>"
            f'<tfoot><tr><td colspan="{len(self._header)}" '
            f'style="text-align:left;padding:.4em .7em;border-top:{_BORDER}">'
            f"{notes}</td></tr></tfoot></table>"
        )

    def _html_line(self, tag: str, cells: tuple[str, ...], level: int, style: str) -> str:
        inner = ""
        for column, (title, cell) in enumerate(zip(self._header, cells)):
            align = "right" if title in NUMERIC_COLUMNS else "left"
            indent = 0.7
            if column == 0:
                indent += 1.2 * level
            cell_style = f"text-align:{align};padding:.2em .7em .2em {indent:g}em"
            inner += f'<{tag} style="{cell_style}">{html.escape(cell)}</{tag}>'
        return f'<tr style="{style}">{inner}</tr>'


def _narrowed(widths: list[int]) -> list[int]:
    """Narrow the first two columns, names and classes, until the table is no wider than the page.

    The names get up to `_RESERVED_FOR_NAMES` characters first. The classes take what they need of
    the remaining room, and the names get the rest. If the classes would have to be cut to fewer
    than `_NARROWEST_COLUMN` characters, their column gets width 0 and is not shown.
    """
    name_width, class_width, *other_widths = widths
    gap = len(_GAP)
    room_for_both = _WIDTH - sum(width + gap for width in other_widths)
    reserved_for_names = min(name_width, _RESERVED_FOR_NAMES)
    room_for_classes = max(room_for_both - reserved_for_names - gap, 0)
    shows_classes = room_for_classes >= class_width or room_for_classes >= _NARROWEST_COLUMN

    if shows_classes:
        shown_class_width = min(class_width, room_for_classes)
        room_for_names = room_for_both - shown_class_width - gap
    else:
        shown_class_width = 0
        room_for_names = max(room_for_both, _NARROWEST_COLUMN)  # even if the table is then too wide
    return [min(name_width, room_for_names), shown_class_width, *other_widths]


def _shorten(text: str, width: int) -> str:
    """Replace the middle of a text that is too long with two dots."""
    if len(text) <= width:
        return text
    kept = width - len("..")
    tail_length = kept // 3
    head_length = kept - tail_length
    return f"{text[:head_length]}..{text[-tail_length:]}"
