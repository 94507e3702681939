"""Training a half-precision model, with only what trains in float32."""

from . import optimizer_state  # noqa: F401, as it adds a planner
