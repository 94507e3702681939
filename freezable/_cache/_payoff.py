"""Telling the user when a cache saves nothing."""

import math
import time

from ._call import Call

#: How many calls make a long run. A first epoch has no hits either, so the first number is large.
#: The second is for calls that could store nothing of use, and for calls that hit.
_MANY, _SEVERAL = 1000, 100


class Payoff:
    def __init__(self) -> None:
        self._calls = self._futile = self._served = self._idle = 0
        self._owner = b""
        #: The least seconds that a sample has taken, which other programs can hardly disturb.
        self._hit = self._computed = math.inf

    def note(self, call: Call, had_room: bool) -> None:
        self._calls += 1
        self._futile += not had_room or call.owner != self._owner
        self._owner = call.owner
        self._computed = min(self._computed, call.seconds / call.inputs.size)
        if call.hits == call.inputs.size:
            self._served += 1
            self._hit = min(self._hit, (time.perf_counter() - call.start) / call.hits)

    def note_idle(self, name: str, hits: int) -> str | None:
        """Count a call that computed only because a module of this class is in training mode."""
        self._idle += 1
        if self._idle < _MANY or hits:
            return None
        return (
            f"has served nothing in {self._idle:,} calls. Nothing in it trains, but a {name} is in "
            "training mode. Freeze the whole module with eval=True, or call its eval()."
        )

    def complaint(self, hits: int, misses: int) -> str | None:
        if (self._calls >= _MANY or self._futile >= _SEVERAL) and 20 * hits < misses:
            return (
                f"has served only {hits:,} of {hits + misses:,} samples. Unless this is still the "
                "first epoch, the usual causes are random augmentation, padding to the longest "
                "sample of each batch, too small a max_bytes or a full disk, and weights or "
                "attributes that keep changing. Remove the cause, or the cache."
            )
        if self._served >= _SEVERAL and self._hit >= self._computed:
            return (
                "is no faster than computing, because each call reads all the weights to see that "
                "they are unchanged. That does not pay for too small a batch or too cheap a "
                "module. Use larger batches, or remove the cache."
            )
        return None
