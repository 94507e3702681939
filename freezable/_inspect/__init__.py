"""Reading off what is frozen, and checking that it stays so."""

from ._count import grad_map, num_frozen, num_trainable
from ._summary import Summary, summary
from ._verify import verify

__all__ = ["Summary", "grad_map", "num_frozen", "num_trainable", "summary", "verify"]
