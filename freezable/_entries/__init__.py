"""Freezing some entries of a tensor. The core knows this package as `Entries` and `Cutter`."""

from . import _pieces, _step  # noqa: F401, as they add their cutter and planner
from ._cells import Cells, cells_from_data, cells_of, cells_to_data, frozen_entries, set_cells
from ._index import entries
from ._watch import record_replacements

__all__ = [
    "Cells",
    "cells_from_data",
    "cells_of",
    "cells_to_data",
    "entries",
    "frozen_entries",
    "record_replacements",
    "set_cells",
]
