"""Loading where tensors share memory, so that writing one changes another.

Two of the model's tensors may be views of one buffer, and a source may give them values that
disagree. Or the source may be views of the model itself, as when two layers are swapped::

    load_weights(model, {"a.weight": model.b.weight, "b.weight": model.a.weight})
"""

from collections.abc import Container, Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from .._core.transaction import on_rollback
from .._errors import listing
from .._memory.hashes.digest import digest
from .._torch.paths import Paths
from .._torch.private.fsdp import is_sharded
from .._torch.tensors import groups_sharing_memory
from .names import named_tensors
from .values import copy_into, is_misshapen, is_same_view


class OverlappingTensors:
    """The model's tensors that share memory.

    To see whether their new values agree, we write them all and read them back. Make this before
    any is written, and inside a `@transaction`, which restores the old values if the load is
    refused.
    """

    def __init__(self, paths: Paths) -> None:
        self._paths = paths
        unsharded = [tensor for tensor in paths.tensors().values() if not is_sharded(tensor)]
        self._groups = groups_sharing_memory(unsharded)
        self._before = {
            tensor: tensor.detach().clone() for group in self._groups for tensor in group
        }
        for tensor, saved in self._before.items():
            on_rollback(copy_into, tensor, saved)

    def conflicts(
        self, values: Mapping[int, Tensor], selection: Container[object], kept: set[int]
    ) -> Iterator[str]:
        """Write the new values, and report each group in which one tensor has spoiled another.

        Args:
            values: The new values, by the ids of their targets.
            selection: What is being loaded. All else must keep its values.
            kept: The ids of selected tensors that must keep their values too.
        """
        expected = {
            tensor: old
            for tensor, old in self._before.items()
            if tensor not in selection or id(tensor) in kept
        }
        # Copy each value into a clone first. That gives what its tensor should hold afterwards,
        # in the tensor's own dtype and on its device.
        converted = {}
        for tensor, old in self._before.items():
            value = values.get(id(tensor))
            if value is None or is_misshapen(tensor, value):
                continue
            if tensor.dim() == 0:  # a source may have a scalar in shape (1,)
                value = value.reshape(())
            converted[tensor] = old.clone()
            copy_into(converted[tensor], value)
        for tensor, value in converted.items():
            copy_into(tensor, value)
        expected.update(converted)

        for group in self._groups:
            checked = [tensor for tensor in group if tensor in expected]
            if any(digest(tensor.detach()) != digest(expected[tensor]) for tensor in checked):
                yield (
                    f"{listing(map(self._paths.name_of, group))} share memory in the model, but "
                    "would get different values. Give each its own with p.data = p.data.clone(), "
                    "or load them all from a source in which they agree."
                )


def apart_from(paths: Paths, values: dict[str, Any]) -> dict[str, Any]:
    """`values`, with a clone of each one that lies in the memory of the model's tensors.

    Loading could otherwise overwrite such a value before it is read. `paths` lists the model's
    tensors by name.
    """
    own = named_tensors(paths)
    incoming = {}
    for name, value in values.items():
        if not isinstance(value, Tensor) or nn.parameter.is_lazy(value):
            continue
        if is_same_view(value, own.get(name)):  # it is its own target, so needs no clone
            continue
        # A group needs two distinct objects, so a value that is the model's own tensor is detached.
        incoming[name] = value.detach() if value in paths.by_object else value

    in_model: set[int] = set()
    for group in groups_sharing_memory([*own.values(), *incoming.values()]):
        if any(tensor in paths.by_object for tensor in group):
            in_model.update(map(id, group))
    copies = {name: value.clone() for name, value in incoming.items() if id(value) in in_model}
    return {**values, **copies}
