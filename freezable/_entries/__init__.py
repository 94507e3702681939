"""Freezing some entries of a tensor. The core knows of it only through the two slots below."""

from .._freeze import Edit
from .._record import Record
from ._cells import Cells, cells_of, frozen_entries
from ._index import entries
from ._pieces import cut_into_pieces
from ._stored import cells_from_data, cells_to_data
from ._watch import follow, link_replaced, set_cells, watch_optimizers, watch_owners

Edit.cut, Record.follow = cut_into_pieces, follow

__all__ = [
    "Cells",
    "cells_from_data",
    "cells_of",
    "cells_to_data",
    "entries",
    "frozen_entries",
    "link_replaced",
    "set_cells",
    "watch_optimizers",
    "watch_owners",
]
