"""The base classes of the checks. To add one, subclass `Check` and list it in `step.CHECKS`.

`verify` runs the checks around one training step. A `Snapshot` notes the model's state before or
after that step. A *path* is the dotted name of a module or a tensor.
"""

from collections.abc import Iterable, Sequence
from typing import ClassVar

from torch import Tensor
from torch.optim import Optimizer

from ..._core.record import record_of
from ..._errors import listing
from ..._torch.hooks import Handle
from .snapshot import Snapshot


class Check:
    """One thing that can go wrong in a step.

    `verify` makes an instance and calls `watch` before the step, and `faulty_paths` after it.
    """

    #: What is wrong and what to do about it, with `{}` where the paths go.
    message: ClassVar[str]
    #: Whether a finding is only a warning.
    warns: ClassVar[bool] = False

    def __init__(self, before: Snapshot, optimizers: Sequence[Optimizer]) -> None:
        self.before = before
        self.optimizers = optimizers

    def watch(self, handle: Handle) -> None:
        """Add hooks for the length of the step, if the two snapshots do not show enough.

        Register them with `handle`, which removes them when the step ends.
        """

    def faulty_paths(self, after: Snapshot) -> Iterable[str]:
        """The paths of what was wrong in the step. `verify` calls this once, after the step."""
        raise NotImplementedError

    def describe(self, paths: list[str]) -> str:
        """The message for these faulty paths."""
        limit = 8 if self.warns else 20
        return self.message.format(listing(paths, limit))


class StateCheck(Check):
    """A fault that one snapshot shows by itself. Both snapshots are searched for the fault."""

    def __init__(self, before: Snapshot, optimizers: Sequence[Optimizer]) -> None:
        super().__init__(before, optimizers)
        self._faulty_before = list(self.faulty_paths_in(before))

    def faulty_paths(self, after: Snapshot) -> Iterable[str]:
        return [*self._faulty_before, *self.faulty_paths_in(after)]

    def faulty_paths_in(self, snapshot: Snapshot) -> Iterable[str]:
        """The paths of what is wrong in one snapshot."""
        raise NotImplementedError


def is_in_block(param: Tensor) -> bool:
    """Whether an open `as_frozen()` block covers this parameter."""
    record = record_of(param)
    return record is not None and bool(record.blocks)
