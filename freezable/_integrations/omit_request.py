"""What the two trainers' `omit=` remember of each model, outside the callback that must pickle."""

from typing import Any, NamedTuple
from weakref import ref

from .._checkpoints.omit import Omission


class OmitRequest(NamedTuple):
    """A callback's `omit=` for one model. It applies only to runs that have that callback."""

    callback: ref[Any]
    omission: Omission
