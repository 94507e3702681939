"""One line of a summary. A pickled `Summary` has these."""

from typing import NamedTuple


class Row(NamedTuple):
    """One line of the table."""

    #: How far its name is indented.
    level: int
    cells: tuple[str, ...]
    #: Whether it has parameters, and none of them trains.
    frozen: bool
