"""Training a half-precision model, with only what trains in float32."""

from . import _optimizer_state  # noqa: F401, as it adds a planner
from ._casts import engine_of, fits, has_upcasts
from ._rounding import ROUND_TO_NEAREST, rounded, rounds_to_nearest, warn_of_rounding
from ._upcast import (
    is_upcast,
    methods_while_upcast,
    prepare_to_load,
    prepare_upcast,
    round_back,
    upcast_trainable,
)

__all__ = [
    "ROUND_TO_NEAREST",
    "engine_of",
    "fits",
    "has_upcasts",
    "is_upcast",
    "methods_while_upcast",
    "prepare_to_load",
    "prepare_upcast",
    "round_back",
    "rounded",
    "rounds_to_nearest",
    "upcast_trainable",
    "warn_of_rounding",
]
