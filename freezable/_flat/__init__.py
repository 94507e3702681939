"""Many parameters as one vector."""

from . import _step  # noqa: F401, as it adds its planner
