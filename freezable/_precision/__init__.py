"""Training a half-precision model, with only what trains in float32."""

from ._casts import engine_of, fits
from ._rounding import compensates, rounded, warn_of_rounding
from ._upcast import is_upcast, prepare_to_load, prepare_upcast, round_back, upcast_trainable

__all__ = [
    "compensates",
    "engine_of",
    "fits",
    "is_upcast",
    "prepare_to_load",
    "prepare_upcast",
    "round_back",
    "rounded",
    "upcast_trainable",
    "warn_of_rounding",
]
