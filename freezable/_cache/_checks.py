"""The checks that a module, given one sample on its own, computes what the cache would serve."""

import torch

from ._batches import Layout, Uncacheable
from ._call import Call
from ._identity import Live
from ._store import Entry

#: A check comes with the first call, with this one, and each time that the count has doubled.
_SECOND_CHECK = 16
CHANGES_ITSELF = (
    "its forward() changes its own attributes or tensors, or a global variable, which a hit would "
    "not do. Keep counters and results in the caller, or cache a part of it"
)


class Mismatch(Exception):
    """A check has failed, so nothing that the cache has for this module can be trusted."""


class Checks:
    """What has been checked for one combination of module, shapes and other arguments."""

    def __init__(self, layout: Layout, writer: int) -> None:
        self.layout = layout
        #: Why a check could not be made, if one could not.
        self.obstacle = ""
        self._calls = 0
        #: The runs whose entries have matched. Another's may come from code that has changed.
        self._writers = {writer}
        #: A module may use a trainable tensor that it does not own, which `no_grad` hides.
        self._grad_modes: set[bool] = set()

    def is_settled(self) -> bool:
        """False while the first check runs, and if it was interrupted."""
        return bool(self._grad_modes or self.obstacle)

    def run(self, call: Call, fresh: dict[int, bytes], found: dict[int, Entry]) -> None:
        """Make the checks that are due, given the samples just computed and those looked up."""
        self._calls += 1
        served = [i for i in found if i not in fresh]
        by_writer = {found[i].writer: i for i in served}
        probes = {i for writer, i in by_writer.items() if writer not in self._writers}
        is_due = self._calls >= _SECOND_CHECK and self._calls.bit_count() == 1
        if is_due or torch.is_grad_enabled() not in self._grad_modes:
            # Two different samples, since one may be the very maximum that a module divides by.
            first, *rest = served or fresh
            unlike = [i for i in rest if call.samples[i] != call.samples[first]]
            probes.update([first, *(unlike or rest)[-1:]])
        pairs = [(self._alone(call, i), fresh[i] if i in fresh else found[i].data) for i in probes]
        if probes and call.has_changed_the_module():
            # The module's attributes now describe one sample. Dropping the output makes the whole
            # batch run again, which sets them as the caller expects.
            self.obstacle = CHANGES_ITSELF
            call.outputs.clear()
            raise Live
        pairs += [(fresh[i], entry.data) for i, entry in found.items() if i in fresh]
        others = [*fresh.values(), *(entry.data for entry in found.values())][:6]
        if not all(self.layout.agree([*pair, *others], call.epsilon) for pair in pairs):
            raise Mismatch
        self._writers.update(entry.writer for entry in found.values())
        self._grad_modes.add(torch.is_grad_enabled())

    def expect(self, layout: Layout) -> None:
        if layout.form != self.layout.form:
            self.obstacle = (
                "the shapes, the numbers or the strings in its output depend on the batch. Cache "
                "a part that gives tensors of one shape for all samples of one shape"
            )
            raise Uncacheable(self.obstacle)

    def _alone(self, call: Call, sample: int) -> bytes:
        try:
            layout, rows = call.compute([sample])
        except Uncacheable as reason:
            self.obstacle = str(reason)
            raise
        except Exception as error:
            self.obstacle = (
                f"it raises {type(error).__name__} for one sample on its own. Cache a part whose "
                "tensor arguments have the batch as their first dimension"
            )
            raise Uncacheable(self.obstacle) from error
        self.expect(layout)
        return rows[0]
