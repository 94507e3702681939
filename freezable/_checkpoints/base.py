"""Turning compact changes back into a whole state dict.

*Compact changes* are a checkpoint that stores only what differs from the *base*, which is the model
before it trained. For each tensor that they leave out, wholly or but for some rows, they have an
`Omitted` with a hash. Usually the model has that tensor already. If its own has another hash, the
right one may be in a file. If it is nowhere, the load is refused, since the result would be a model
that nobody has trained.

A *part* is a tensor or a module of the model.
"""

from collections.abc import Container, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .._core.transaction import on_rollback
from .._errors import listing
from .._torch.paths import Paths
from .._torch.tensors import groups_sharing_memory, has_no_values, is_wrapper_subclass
from .compact import Omitted
from .fetch import Fetcher
from .names import owner_of
from .rows import as_dtype, has_rows, put_rows, take_rows
from .source import whole
from .values import is_same_view


class BaseCheck:
    """Compares what `values` leave out with `own`, the model's `state_dict`.

    What differs is asked of `fetcher`. Nothing is written until `completed` is called.

    Args:
        paths: The model's paths, with its buffers.
        values: The unpacked changes, under the model's names.
        own: The model's `state_dict`.
        fetcher: Looks in files for what the model does not have.
        selection: The parts of the model to check. By default, all of them.
        may_lack: The parts that may have other values than the base, by `allow_missing=`.
        may_differ: The parts that may have another shape, by `allow_mismatched=`.
    """

    def __init__(
        self,
        paths: Paths,
        values: Mapping[str, Any],
        own: Mapping[str, Any],
        fetcher: Fetcher,
        selection: Container[object] | None = None,
        may_lack: Container[object] = (),
        may_differ: Container[object] = (),
    ) -> None:
        self._paths = paths
        self._values = values
        self._own = own
        self._fetcher = fetcher
        #: The names that differ from the base, and that `may_lack` excuses.
        self.excused: list[str] = []
        #: The names that have another shape, and that `may_differ` excuses.
        self.mismatched: list[str] = []
        #: The names into which stored rows are to be written.
        self.patched: set[str] = set()
        self._refused: dict[str, Omitted] = {}

        selected = {
            name: omitted
            for name, omitted in values.items()
            if isinstance(omitted, Omitted) and name in own
            if selection is None or owner_of(name, paths) in selection
        }
        differing = self._differing(selected)
        #: The values from files, for the names in which the model differs.
        self.fetched = self._fetch(differing)
        for name, omitted in selected.items():
            part = owner_of(name, paths)
            if name not in differing or name in self.fetched:  # the base's values are at hand
                if omitted.rows is not None:
                    self.patched.add(name)
            elif part in may_differ and _shape(own[name]) != omitted.shape:
                self.mismatched.append(name)
            elif part in may_lack and omitted.rows is None:  # stored rows need their own base
                self.excused.append(name)
            else:
                self._refused[name] = omitted

    def _differing(self, selected: dict[str, Omitted]) -> dict[str, Omitted]:
        """The entries of `selected` for which the model does not have the omitted values."""
        differing = {}
        matches: dict[tuple[Omitted, int], bool] = {}  # so that a tied tensor is hashed once
        for name, omitted in selected.items():
            key = omitted, id(owner_of(name, self._paths))
            if key not in matches:
                matches[key] = _has_omitted_values(self._own[name], omitted)
            if not matches[key]:
                differing[name] = omitted
        return differing

    def _fetch(self, differing: dict[str, Omitted]) -> dict[str, Tensor]:
        """The values that files have for these names."""
        wanted = {
            name: omitted
            for name, omitted in differing.items()
            if _has_room(self._own[name], omitted)
        }
        found = self._fetcher.fetch(wanted)
        return {name: found[omitted] for name, omitted in wanted.items() if omitted in found}

    def problems(self) -> Iterator[str]:
        """Sentences for the error message, one for each group of names that share a remedy."""
        by_remedy: dict[str, list[str]] = {}
        for name, omitted in self._refused.items():
            value = self._own[name]
            remedy = None
            if _has_room(value, omitted):  # otherwise no file would have helped
                remedy = self._fetcher.remedy(omitted)
            if remedy is None:
                remedy = _remedy(value, omitted)
            by_remedy.setdefault(remedy, []).append(name)
        for remedy, names in by_remedy.items():
            yield (
                f"The changes were saved on a base with other values in {listing(names)}. {remedy}"
            )

    def completed(self, *, in_place: bool) -> dict[str, Any]:
        """A whole state dict, in which a value has replaced each `Omitted`.

        With `in_place`, stored rows may be written straight into the model's tensor, which avoids
        copying it. The caller must then be in a transaction, so that an error undoes the write.
        """
        made: dict[tuple[Omitted, int], Tensor] = {}  # so that a tied tensor is patched once
        overlapping: set[Tensor] = set()
        if self.patched:
            for group in groups_sharing_memory(self._paths.tensors().values()):
                overlapping.update(group)

        result = dict(self._values)
        for name, omitted in self._values.items():
            if not isinstance(omitted, Omitted):
                continue
            part = owner_of(name, self._paths)
            if name not in self._own:  # the loader reports it as unexpected
                result[name] = torch.empty(omitted.shape or (), dtype=omitted.dtype, device="meta")
            elif name in self.patched:
                key = omitted, id(part)
                if key not in made:
                    may_write = in_place and part not in overlapping
                    made[key] = self._with_rows(name, omitted, part, may_write)
                result[name] = made[key]
            elif name in self.fetched:
                # Cast it now, as torch would. The loader rounds without bias, which is meant only
                # for values that have trained.
                result[name] = as_dtype(self.fetched[name], self._own[name].dtype)
            elif isinstance(part, Tensor) and is_wrapper_subclass(part):
                # A subclass, such as a quantised weight. The loader skips it if given the very
                # same object, but cannot tell that the one in `state_dict` is a view of it.
                result[name] = part
            else:
                result[name] = self._own[name]
        return result

    def _with_rows(self, name: str, omitted: Omitted, part: Any, may_write: bool) -> Tensor:
        """The base's tensor for `name`, with the stored rows written into it.

        `part` is the model's tensor or module for that name. The rows go into the model's own
        tensor if `may_write` is true, the dtypes agree, and its tied names have no other values.
        Otherwise they go into a copy.
        """
        assert omitted.rows is not None
        assert omitted.values is not None
        value = self.fetched.get(name, self._own[name])
        dtype = omitted.values.dtype
        names = self._paths.names_of(part)
        if (
            may_write
            and value.dtype == dtype
            and is_same_view(value, part)
            and all(self._values.get(other, omitted) is omitted for other in names)
        ):
            # Keep the old rows, so that a failed load can put them back.
            on_rollback(put_rows, value, omitted.rows, take_rows(value, omitted.rows))
        else:
            if value.dtype != dtype:
                # Take a dtype in which both the old rows and the new ones are exact.
                dtype = torch.float64 if torch.float64 in (value.dtype, dtype) else torch.float32
            value = whole(value).to(dtype, copy=True)
        put_rows(value, omitted.rows, omitted.values)
        return value


def _remedy(value: object, omitted: Omitted) -> str:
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


def _has_room(value: object, omitted: Omitted) -> bool:
    """Whether the model's value has data, and has the shape of what was left out."""
    return not has_no_values(value) and _shape(value) == omitted.shape


def _has_omitted_values(value: object, omitted: Omitted) -> bool:
    """Whether the model's value is what was left out, apart from any stored rows."""
    if not _has_room(value, omitted):
        return False
    value = whole(value)
    if omitted.rows is not None and not has_rows(value):
        return False
    return omitted.is_in(value)
