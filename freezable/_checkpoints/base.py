"""Turning compact changes back into a whole state dict.

*Compact changes* are a checkpoint that stores only what differs from the *base*, which is the model
before it trained. They may leave out a whole tensor, or store only some of its rows. In both cases
they have an `Omitted` with a hash of the values that were left out.

Usually the model has the omitted values already. If the model's tensor has another hash, a file may
have the values. If no file has them, the load is refused, since the result would be a model that
nobody has trained.

A *part* is a tensor or a module of the model.
"""

from collections.abc import Container, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._core.transaction import on_rollback
from .._errors import listing
from .._torch.paths import Paths
from .._torch.tensors import groups_sharing_memory, has_no_values, is_wrapper_subclass
from .compact import Omitted
from .fetch import Fetcher
from .names import tensor_or_module_for
from .rows import can_index_rows, cast_if_float, put_rows, take_rows
from .source import gather_if_sharded
from .values import is_same_view


class _Verdicts(NamedTuple):
    """The names whose omitted values neither the model nor a file has, as allowed or refused."""

    other_values_allowed: list[str]
    other_shape_allowed: list[str]
    refused: dict[str, Omitted]


class OmittedValueFinder:
    """Compares a model with the base on which some compact changes were saved.

    The constructor hashes the model's tensors. Where a tensor differs from the base, it reads the
    base's values from a file. Only `with_omitted_filled_in` may write to the model.

    Args:
        paths: The model's paths, with its buffers.
        changes: The unpacked changes, under the model's names.
        model_state: The model's `state_dict`.
        fetcher: Looks in files for what the model does not have.
        selection: The parts of the model to check. By default, all of them.
        allow_missing: The parts that may keep other values than the base had.
        allow_mismatched: The parts that may keep another shape than the base had.
    """

    def __init__(
        self,
        paths: Paths,
        changes: Mapping[str, Any],
        model_state: Mapping[str, Any],
        fetcher: Fetcher,
        *,
        selection: Container[object] | None = None,
        allow_missing: Container[object] = (),
        allow_mismatched: Container[object] = (),
    ) -> None:
        self._paths = paths
        self._changes = changes
        self._model_state = model_state
        self._fetcher = fetcher

        selected = self._omitted_within(selection)
        differing = self._find_differing(selected)
        #: The base's values that were read from files, since the model has others.
        self.fetched = self._fetch(differing)
        unavailable = {name: differing[name] for name in differing if name not in self.fetched}
        #: The names whose stored rows are to be written into the base's values.
        self.names_with_stored_rows = {
            name
            for name, omitted in selected.items()
            if omitted.stored_rows is not None and name not in unavailable
        }
        self._verdicts = self._judge(unavailable, allow_missing, allow_mismatched)

    @property
    def names_excused_for_differing(self) -> list[str]:
        """The names that keep other values than the base had, as `allow_missing` permits."""
        return self._verdicts.other_values_allowed

    @property
    def names_allowed_other_shape(self) -> list[str]:
        """The names that keep another shape than the base had, as `allow_mismatched` permits."""
        return self._verdicts.other_shape_allowed

    def keeps_model_value(self, name: str) -> bool:
        """Whether the changes leave this name out, and no rows or file give it a new value."""
        is_omitted = isinstance(self._changes.get(name), Omitted)
        return is_omitted and name not in self.names_with_stored_rows and name not in self.fetched

    def _part_for(self, name: str) -> Any:
        return tensor_or_module_for(name, self._paths)

    def _omitted_within(self, selection: Container[object] | None) -> dict[str, Omitted]:
        """What the changes leave out of the selected parts, or of the whole model for None."""
        return {
            name: omitted
            for name, omitted in self._changes.items()
            if isinstance(omitted, Omitted) and name in self._model_state
            if selection is None or self._part_for(name) in selection
        }

    def _find_differing(self, selected: dict[str, Omitted]) -> dict[str, Omitted]:
        """The entries of `selected` for which the model does not have the omitted values."""
        differing = {}
        matches: dict[tuple[Omitted, int], bool] = {}  # so that a tied tensor is hashed once
        for name, omitted in selected.items():
            key = omitted, id(self._part_for(name))
            if key not in matches:
                matches[key] = _has_omitted_values(self._model_state[name], omitted)
            if not matches[key]:
                differing[name] = omitted
        return differing

    def _fetch(self, differing: dict[str, Omitted]) -> dict[str, Tensor]:
        """Read the base's values for the names in `differing` from files, where a file has them.

        A name is skipped if the model's tensor has no data, or has another shape than the base had.
        The values could not be copied into such a tensor.
        """
        wanted = {
            name: omitted
            for name, omitted in differing.items()
            if _has_data_of_saved_shape(self._model_state[name], omitted)
        }
        tensor_by_omitted = self._fetcher.fetch(wanted)
        return {
            name: tensor_by_omitted[omitted]
            for name, omitted in wanted.items()
            if omitted in tensor_by_omitted
        }

    def _judge(
        self,
        unavailable: dict[str, Omitted],
        allow_missing: Container[object],
        allow_mismatched: Container[object],
    ) -> _Verdicts:
        """Allow or refuse each name whose omitted values neither the model nor a file has."""
        verdicts = _Verdicts(other_values_allowed=[], other_shape_allowed=[], refused={})
        for name, omitted in unavailable.items():
            part = self._part_for(name)
            # `allow_missing` does not excuse a tensor of which the changes store some rows. Those
            # rows would come from one model, and the remaining rows from another.
            is_omitted_whole = omitted.stored_rows is None
            if part in allow_mismatched and _shape(self._model_state[name]) != omitted.shape:
                verdicts.other_shape_allowed.append(name)
            elif part in allow_missing and is_omitted_whole:
                verdicts.other_values_allowed.append(name)
            else:
                verdicts.refused[name] = omitted
        return verdicts

    def problems(self) -> Iterator[str]:
        """Sentences for the error message, one for each group of names that share a remedy."""
        by_remedy: dict[str, list[str]] = {}
        for name, omitted in self._verdicts.refused.items():
            by_remedy.setdefault(self._remedy(name, omitted), []).append(name)
        for remedy, names in by_remedy.items():
            yield (
                f"The changes were saved on a base with other values in {listing(names)}. {remedy}"
            )

    def _remedy(self, name: str, omitted: Omitted) -> str:
        """What the user should mend: the file that ought to hold the values, or else the model."""
        value = self._model_state[name]
        if not _has_data_of_saved_shape(value, omitted):  # no file would have helped
            return _remedy_for_model(value, omitted)
        return self._fetcher.remedy_for_file(omitted) or _remedy_for_model(value, omitted)

    def with_omitted_filled_in(self, *, may_write_to_model: bool) -> dict[str, Any]:
        """The changes as a whole state dict, in which a value has replaced each `Omitted`.

        Args:
            may_write_to_model: Whether stored rows may be written straight into the model's tensor,
                which avoids copying that tensor. The caller must then be in a transaction, so that
                an error undoes the write.
        """
        with_stored_rows = self._write_stored_rows(may_write_to_model=may_write_to_model)
        state = dict(self._changes)
        for name, entry in self._changes.items():
            if name in with_stored_rows:
                state[name] = with_stored_rows[name]
            elif isinstance(entry, Omitted):
                state[name] = self._value_to_load(name, entry)
        return state

    def _value_to_load(self, name: str, omitted: Omitted) -> Any:
        """What to load for an omitted name that has no stored rows to be written."""
        if name not in self._model_state:  # the key will be reported as unexpected
            return torch.empty(omitted.shape or (), dtype=omitted.dtype, device="meta")
        if name in self.fetched:
            return self._fetched_rounded_to_nearest(name)
        return self._value_that_loads_nothing(name)

    def _fetched_rounded_to_nearest(self, name: str) -> Any:
        """The base's value from a file, in the dtype that the model has for `name`.

        `load_weights` assumes that every float32 value in compact changes has trained, and rounds
        it stochastically for a model in half precision. The base's values have not trained, so they
        are rounded to the nearest beforehand, as an ordinary load would round them.
        """
        return cast_if_float(self.fetched[name], self._model_state[name].dtype)

    def _value_that_loads_nothing(self, name: str) -> Any:
        """The model's present value for `name`, so that loading it leaves the model as it is.

        `load_weights` does not copy a value that shares its memory with the model's tensor, as the
        detached tensors in a `state_dict` do. But it cannot compare the memory of a wrapper
        subclass, such as a quantised weight. So for a subclass, return the model's tensor itself.
        """
        part = self._part_for(name)
        if isinstance(part, Tensor) and is_wrapper_subclass(part):
            return part
        return self._model_state[name]

    def _write_stored_rows(self, *, may_write_to_model: bool) -> dict[str, Tensor]:
        """Return a whole tensor for each name of which the changes store only some rows.

        Each is the base's value, *patched* by writing the stored rows over it. The model's own
        tensor is patched in place where that is allowed and safe. Any other result is a copy.
        """
        if not self.names_with_stored_rows:
            return {}
        groups = groups_sharing_memory(self._paths.tensors().values())
        sharing_memory = {tensor for group in groups for tensor in group}
        by_name = {}
        done: dict[tuple[Omitted, int], Tensor] = {}  # so that a tied tensor is patched once
        for name, omitted in self._changes.items():
            if name not in self.names_with_stored_rows:
                continue
            key = omitted, id(self._part_for(name))
            if key not in done:
                if may_write_to_model and self._can_patch_in_place(name, omitted, sharing_memory):
                    done[key] = _patch_in_place(self._base_value(name), omitted)
                else:
                    done[key] = _patched_copy(self._base_value(name), omitted)
            by_name[name] = done[key]
        return by_name

    def _base_value(self, name: str) -> Tensor:
        """The tensor that has the omitted values: from a file, or else the model's own."""
        value: Tensor = self.fetched.get(name, self._model_state[name])
        return value

    def _can_patch_in_place(self, name: str, omitted: Omitted, sharing_memory: set[Any]) -> bool:
        """Whether the stored rows may be written straight into the model's tensor for `name`.

        `sharing_memory` has the model's tensors that overlap with another of its tensors.
        """
        part, base_value = self._part_for(name), self._base_value(name)
        if part in sharing_memory:  # the write might change the other tensor too
            return False
        # Writing rows of another dtype might round them. Leave that conversion to `load_weights`,
        # which may round stochastically, or upcast the model's tensor instead.
        if base_value.dtype != omitted.dtype:
            return False
        is_models_own_tensor = is_same_view(base_value, part)  # False if it came from a file, say
        return is_models_own_tensor and self._tied_names_agree(name, omitted)

    def _tied_names_agree(self, name: str, omitted: Omitted) -> bool:
        """Whether the changes have this one `omitted` object under all their names for the tensor.

        Names that were tied when the changes were saved share one `Omitted`. But the model may tie
        two names that were separate then. The load refuses such names if their values differ, and
        writing both sets of rows into the model's one tensor would hide that difference.
        """
        tied_names = self._paths.names_of(self._part_for(name))
        entries = [self._changes[tied] for tied in tied_names if tied in self._changes]
        return all(entry is omitted for entry in entries)


def _patch_in_place(tensor: Tensor, omitted: Omitted) -> Tensor:
    """Write the stored rows into the model's `tensor`, and return it. A rollback undoes this."""
    rows, row_values = omitted.stored_rows, omitted.stored_values
    assert rows is not None
    assert row_values is not None
    old_row_values = take_rows(tensor, rows)
    on_rollback(put_rows, tensor, rows, old_row_values)
    put_rows(tensor, rows, row_values)
    return tensor


def _patched_copy(base_value: Tensor, omitted: Omitted) -> Tensor:
    """A copy of `base_value` that has the stored rows, in a dtype that rounds no value."""
    rows, row_values = omitted.stored_rows, omitted.stored_values
    assert rows is not None
    assert row_values is not None
    dtype = _exact_common_dtype(base_value.dtype, row_values.dtype)
    copy: Tensor = gather_if_sharded(base_value).to(dtype, copy=True)
    put_rows(copy, rows, row_values)
    return copy


def _exact_common_dtype(first: torch.dtype, second: torch.dtype) -> torch.dtype:
    """A dtype that holds the values of both dtypes exactly. If they differ, both must be floats."""
    if first == second:
        return first
    return torch.float64 if torch.float64 in (first, second) else torch.float32


def _remedy_for_model(value: object, omitted: Omitted) -> str:
    """What to tell a user whose model has `value` in place of what was left out."""
    if has_no_values(value):
        return "The model has none, being lazy or on the meta device. Load the base first."
    if _shape(value) != omitted.shape:
        return (
            f"The shape was {omitted.shape}, and is {_shape(value)} in the model. Build or resize "
            "the model as it was then."
        )
    if isinstance(value, Tensor) and value.dtype != omitted.dtype:
        return (
            f"The model has {value.dtype}, which may be the only cause. Build it as "
            f"{omitted.dtype}, load the changes, and convert it afterwards."
        )
    return (
        "Build the model as the run that saved them did, from the same file and with the same "
        "seed. If this model has trained since, pass a newly built one."
    )


def _shape(value: object) -> tuple[int, ...] | None:
    if not isinstance(value, Tensor) or nn.parameter.is_lazy(value):
        return None
    return tuple(value.shape)


def _has_data_of_saved_shape(value: object, omitted: Omitted) -> bool:
    """Whether the model's value has data, and has the shape of what was left out."""
    return not has_no_values(value) and _shape(value) == omitted.shape


def _has_omitted_values(value: object, omitted: Omitted) -> bool:
    """Whether the model's value is what was left out, apart from any stored rows."""
    if not _has_data_of_saved_shape(value, omitted):
        return False
    value = gather_if_sharded(value)
    # If some rows are stored, the hash covers only the other rows. We cannot pick those rows out of
    # a sparse or quantised tensor, say, so such a tensor counts as different.
    if omitted.stored_rows is not None and not can_index_rows(value):
        return False
    return omitted.hash_matches(value)
