"""Many parameters as one vector."""

from . import _step  # noqa: F401, as it adds its planner
from ._flatten import flatten_params
from ._parameter import FlatParameter, flattened

__all__ = ["FlatParameter", "flatten_params", "flattened"]
