"""Loading where tensors share memory, so that writing one changes another.

Two of the model's tensors may be views of one buffer, and a source may give them values that
disagree. Or the source may be views of the model itself, as when two layers are swapped::

    load_weights(model, {"a.weight": model.b.weight, "b.weight": model.a.weight})
"""

from collections.abc import Container, Iterable, Mapping
from typing import Any

from torch import Tensor, nn

from .._core.transaction import on_rollback
from .._errors import listing
from .._memory.hashes.digest import digest
from .._torch.paths import Paths
from .._torch.private.fsdp import is_sharded
from .._torch.tensors import groups_sharing_memory
from .names import tensors_by_every_name
from .values import copy_into, is_misshapen, is_same_view


class OverlappingTensors:
    """The model's tensors that share memory.

    To see whether their new values agree, we write them all and read them back. Create this object
    before any of the tensors is written to. Do so inside a `@transaction`, which restores the old
    values if the load is refused.
    """

    def __init__(self, paths: Paths) -> None:
        self._paths = paths
        # Skip sharded tensors. Their new values are whole tensors, but this rank has only a shard.
        unsharded = [tensor for tensor in paths.tensors().values() if not is_sharded(tensor)]
        self._groups = groups_sharing_memory(unsharded)
        self._old_values: dict[Tensor, Tensor] = {
            tensor: tensor.detach().clone() for group in self._groups for tensor in group
        }
        for tensor, saved in self._old_values.items():
            on_rollback(copy_into, tensor, saved)

    def write_and_report_conflicts(
        self,
        new_values: Mapping[int, Tensor],
        *,
        being_loaded: Container[object],
        skipped_ids: set[int],
    ) -> list[str]:
        """Write the new values of the tensors that share memory, and then read the tensors back.

        Returns a message for each group in which writing one tensor has spoiled another tensor.

        Args:
            new_values: The values to write, by the ids of the model's tensors.
            being_loaded: The user's selection. Every other tensor must keep its values.
            skipped_ids: The ids of the tensors that `allow_mismatched` skips. These tensors must
                keep their values too.
        """
        must_keep = {
            tensor: old_value
            for tensor, old_value in self._old_values.items()
            if tensor not in being_loaded or id(tensor) in skipped_ids
        }
        must_get = self._converted_for_tensors(new_values)
        for tensor, value in must_get.items():
            copy_into(tensor, value)

        expected = {**must_keep, **must_get}
        return [
            f"{listing(map(self._paths.name_of, group))} share memory in the model, but "
            "would get different values. Give each its own with p.data = p.data.clone(), "
            "or load them all from a source in which they agree."
            for group in self._groups
            if _any_differs(group, expected)
        ]

    def _converted_for_tensors(self, new_values: Mapping[int, Tensor]) -> dict[Tensor, Tensor]:
        """Map each overlapping tensor to its new value, converted to the tensor's dtype and device.

        A tensor is left out if it has no new value. It is also left out if the value has another
        shape, which a module that does its own loading may accept, but which we cannot copy.
        """
        converted: dict[Tensor, Tensor] = {}
        for tensor, old_value in self._old_values.items():
            value = new_values.get(id(tensor))
            if value is None or is_misshapen(tensor, value):
                continue
            if tensor.dim() == 0:  # a source may have a scalar in shape (1,)
                value = value.reshape(())
            # Convert the value as loading does, by copying it into a tensor like the model's.
            converted[tensor] = old_value.clone()
            copy_into(converted[tensor], value)
        return converted


def _any_differs(tensors: Iterable[Tensor], expected: Mapping[Tensor, Tensor]) -> bool:
    """Whether any tensor differs from its `expected` value. A tensor without one is skipped."""
    checked = [tensor for tensor in tensors if tensor in expected]
    return any(digest(tensor.detach()) != digest(expected[tensor]) for tensor in checked)


def clone_values_aliasing_model(values: dict[str, Any], paths: Paths) -> dict[str, Any]:
    """Return `values`, with a clone in place of each value that lies in the model's memory.

    Loading could otherwise overwrite such a value before it is read. The exception is a value such
    as `model.a.weight` under its own key "a.weight". Loading skips that value, so it is not cloned.
    """
    model_tensors = tensors_by_every_name(paths)
    values_to_load = {
        name: value
        for name, value in values.items()
        if isinstance(value, Tensor) and not nn.parameter.is_lazy(value)  # a lazy one has no memory
        if not is_same_view(value, model_tensors.get(name))  # such a value is in its place already
    }
    aliasing = _find_aliasing(values_to_load, paths)
    return {**values, **{name: value.clone() for name, value in aliasing.items()}}


def _find_aliasing(values: dict[str, Tensor], paths: Paths) -> dict[str, Tensor]:
    """The entries of `values` that share memory with any of the model's tensors."""
    model_tensors = tensors_by_every_name(paths).values()
    model_ids = set(map(id, model_tensors))
    # `groups_sharing_memory` ignores an object that it is given twice. So a value that is one of
    # the model's own tensors is replaced by another object for the same memory.
    distinct_values = {
        name: value.detach() if id(value) in model_ids else value for name, value in values.items()
    }
    aliasing_ids: set[int] = set()
    for group in groups_sharing_memory([*model_tensors, *distinct_values.values()]):
        if any(id(tensor) in model_ids for tensor in group):
            aliasing_ids.update(map(id, group))
    return {name: value for name, value in distinct_values.items() if id(value) in aliasing_ids}
