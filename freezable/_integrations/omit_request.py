"""What our callbacks for Lightning and transformers remember of each model under `omit=`.

It is kept outside the callback, because that has to be picklable.
"""

from typing import Any, NamedTuple
from weakref import ref

from .._checkpoints.omit import Omission


class OmitRequest(NamedTuple):
    """A callback's `omit=` for one model. It applies only to runs that have that callback."""

    callback: ref[Any]
    omission: Omission
