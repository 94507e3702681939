"""Reading off what is frozen, and checking that it stays so."""

from ._count import grad_map, num_frozen, num_trainable
from ._measure import Cost, measure
from ._summary import Summary, summary
from ._verify import verify

__all__ = [
    "Cost",
    "Summary",
    "grad_map",
    "measure",
    "num_frozen",
    "num_trainable",
    "summary",
    "verify",
]
