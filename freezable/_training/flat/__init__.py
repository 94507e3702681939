"""Many parameters as one vector."""

from . import step  # noqa: F401, as it adds its planner
