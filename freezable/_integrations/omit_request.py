"""What our callbacks for Lightning and transformers remember of each model under `omit=`.

A request has weak references, which cannot be pickled. So it is kept outside the callback.
"""

from typing import Any, NamedTuple
from weakref import ref

from .._checkpoints.omit import OmitTracker


class OmitRequest(NamedTuple):
    """A callback's `omit=` for one model. It applies only to runs that have that callback."""

    callback: ref[Any]
    omit_tracker: OmitTracker
