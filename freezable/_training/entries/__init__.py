"""Freezing some entries of a tensor, such as the old rows of an embedding.

torch has one `requires_grad` for a whole tensor. So such a parameter keeps its flag on, the
gradient of its frozen entries is zeroed, and they are kept still through each optimizer step.

Read in this order:

1. `region`: a set of entries. `index` has the public `entries`, and makes a region of an index.
2. `cells`: which regions of a parameter have which freezes.
3. `pieces`: how `freeze` and `unfreeze` edit those. `overlay` finds where to cut.
4. `watch`: the hooks that a parameter with frozen entries needs.
5. `step`: an optimizer's step. `row_state` keeps state for only the rows that train.
"""

from . import pieces  # noqa: F401, as importing it implements `cut_into_pieces`
