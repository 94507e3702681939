"""Many parameters as one vector."""

from ._flatten import flatten_params
from ._parameter import FlatParameter, parts_of

__all__ = ["FlatParameter", "flatten_params", "parts_of"]
