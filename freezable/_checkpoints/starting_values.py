"""Telling whether a tensor still has the values that it started with, without keeping a copy.

Under `omit=`, every save has to know which of the selected tensors are unchanged. Hashing them all
each time would take longer than writing them, so a whole tensor is recognised by a quick checksum.
The hash that a checkpoint's manifest needs is computed only once.

A tensor may have several starting values: as it was built, as the trainer converts it, and as a
checkpoint has restored it.
"""

import torch
from torch import Tensor

from .._memory.hashes.checksum import checksums
from .base_files import Omittable
from .compact import manifest_hash
from .rows import cast_if_float


class _WholeTensor:
    """The starting values of a tensor that is compared as a whole."""

    def __init__(self) -> None:
        self._hash_by_checksum: dict[object, str] = {}

    def add(self, value: Tensor) -> None:
        checksum = _checksum(value)
        if checksum not in self._hash_by_checksum:
            self._hash_by_checksum[checksum] = manifest_hash(value)

    def omittable_if_unchanged(self, keys: list[str], value: Tensor) -> Omittable | None:
        known_hash = self._hash_by_checksum.get(_checksum(value))
        if known_hash is None:
            return None
        return Omittable(keys, value, rows_to_store=None, omitted_hash=known_hash)


class _FrozenRows:
    """The starting values of the frozen rows of a parameter whose other rows train."""

    def __init__(self, trainable_rows: list[int]) -> None:
        #: In ascending order.
        self._trainable_rows = trainable_rows
        self._hashes: set[str] = set()

    def add(self, value: Tensor) -> None:
        for dtype in {value.dtype, torch.float32}:  # `upcast_trainable` may convert it later
            self._hashes.add(manifest_hash(value, dtype=dtype, except_rows=self._trainable_rows))

    def omittable_if_unchanged(self, keys: list[str], value: Tensor) -> Omittable | None:
        """An `Omittable` that stores only the trainable rows, or None if the others changed."""
        last_trainable_row = self._trainable_rows[-1]
        if last_trainable_row >= len(value):  # the tensor has shrunk since tracking began
            return None
        frozen_hash = manifest_hash(value, except_rows=self._trainable_rows)
        if frozen_hash not in self._hashes:
            return None
        return Omittable(keys, value, rows_to_store=self._trainable_rows, omitted_hash=frozen_hash)


class StartingValues:
    """For each tracked key of a model's `state_dict`, hashes of the values that count as unchanged.

    A *run* is one training of the model, such as one call of a trainer's `fit`. `earlier` has the
    starting values from the model's previous run in this process, if there was one.
    """

    def __init__(self, earlier: "StartingValues | None" = None) -> None:
        self._whole: dict[str, _WholeTensor] = {}
        self._by_rows: dict[str, _FrozenRows] = {}
        self._whole_in_earlier_run: dict[str, _WholeTensor] = earlier._whole if earlier else {}

    def track_by_hash(
        self, key: str, value: Tensor, trainable_rows: list[int], future_dtype: torch.dtype | None
    ) -> None:
        """Start to track a key, and remember the hash of `value` as its starting value.

        Say that a layer trained in the earlier run, and is frozen now. Checkpoints still have to
        store the layer, so its key keeps the earlier run's starting values, and `value` is ignored.

        A key that has `trainable_rows` in either run starts afresh, since the runs may hash
        different rows. Nothing is lost by that: what a checkpoint omits is still kept in a file.

        Args:
            key: A key of the `state_dict`.
            value: The present value under that key.
            trainable_rows: The rows to ignore. It is empty if the tensor is compared as a whole.
            future_dtype: The dtype to which the trainer is going to convert the model, if any.
                The converted value then counts as a starting value too.
        """
        if not trainable_rows and key in self._whole_in_earlier_run:
            self._whole[key] = self._whole_in_earlier_run[key]
            return

        if trainable_rows:
            self._by_rows[key] = _FrozenRows(trainable_rows)
        else:
            self._whole[key] = _WholeTensor()
        self.add_starting_value(key, value)
        if future_dtype is not None:
            self.add_starting_value(key, cast_if_float(value, future_dtype))

    def add_starting_value(self, key: str, value: Tensor) -> None:
        """Let `value` count as unchanged too. This does nothing if the key is not tracked."""
        tracked = self._find(key)
        if tracked is not None:
            tracked.add(value)

    def omittable_if_unchanged(self, keys: list[str], value: Tensor) -> Omittable | None:
        """What a checkpoint may leave out of a tensor, or None if it is changed or untracked.

        `keys` are the tensor's keys in the `state_dict`. A tied tensor has several, and we look up
        its starting values under the first.
        """
        tracked = self._find(keys[0])
        if tracked is None:
            return None
        return tracked.omittable_if_unchanged(keys, value)

    def _find(self, key: str) -> _FrozenRows | _WholeTensor | None:
        return self._by_rows.get(key) or self._whole.get(key)


def _checksum(value: Tensor) -> object:
    """The checksum of one tensor, in a form that can be the key of a dict."""
    by_name = checksums([("value", value)])
    return tuple(by_name["value"])
