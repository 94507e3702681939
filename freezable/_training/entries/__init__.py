"""Freezing some entries of a tensor.

An index (`_index`) picks a `Region`. A parameter's `Cells` record which regions have which freezes,
and `_pieces` edits them. Hooks (`_watch`) zero the gradient of frozen entries, and `_step` keeps
them still through an optimizer's step, with state for only the rows that train (`_row_state`).
"""

from . import pieces, step, watch  # noqa: F401, as importing them registers their functions
