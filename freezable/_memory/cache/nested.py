"""Separating the tensors of a nested value from all the rest, and putting them back.

The value `{"ids": ids, "causal": True}` has the tensors `[ids]`. Its `Outline` has the dict's keys,
and the leaves `[TensorSlot(0), True]`.
"""

import dataclasses
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import TreeSpec, tree_flatten, tree_unflatten

from ..._torch.tensors import is_ordinary
from .hashing import PLAIN_TYPES, hash_of
from .reasons import NOT_PLAIN, PermanentBypass


@dataclasses.dataclass
class TensorSlot:
    """The place in an outline where the tensor with this index belongs."""

    index: int

    def __repr__(self) -> str:
        """Text such as "[0]". The keys in users' cache files are hashes of it, so it must stay."""
        return f"[{self.index}]"


class Outline(NamedTuple):
    """A nested value without its tensors.

    The keys in users' cache files are hashes of its `repr`, which has the names of this class and
    of its fields.
    """

    spec: TreeSpec
    #: Plain values, and a `TensorSlot` in place of each tensor.
    leaves: list[Any]

    def fill(self, tensors: list[Tensor]) -> Any:
        """The nested value, with these tensors in its slots."""
        leaves = [tensors[one.index] if isinstance(one, TensorSlot) else one for one in self.leaves]
        return tree_unflatten(leaves, self.spec)


class Flattened:
    """A nested value, as the distinct tensors in it and an outline of all the rest."""

    def __init__(self, value: Any) -> None:
        """Raises a `PermanentBypass` if the value has a leaf that the cache cannot store."""
        # A `torch.Size` stays one leaf, since `tree_unflatten` may rebuild it as a plain tuple.
        leaves, spec = tree_flatten(value, is_leaf=lambda node: isinstance(node, torch.Size))
        for leaf in leaves:
            _require_storable(leaf)
        tensor_by_id = {id(leaf): leaf for leaf in leaves if isinstance(leaf, Tensor)}
        slot_by_id = {tensor_id: TensorSlot(i) for i, tensor_id in enumerate(tensor_by_id)}
        self.tensors = list(tensor_by_id.values())
        slots_and_plain_values = [slot_by_id.get(id(leaf), leaf) for leaf in leaves]
        self.outline = Outline(spec, slots_and_plain_values)

    def unflatten(self) -> Any:
        """The nested value, with the tensors that `tensors` has now."""
        return self.outline.fill(self.tensors)

    def slot_key(self, i: int) -> bytes:
        """A key for the slot of tensor `i`, which is the same in all values with this outline."""
        return hash_of(self.outline, i)


def _require_storable(leaf: object) -> None:
    if _survives_saving_as_bytes(leaf) or isinstance(leaf, (*PLAIN_TYPES, torch.device)):
        return
    description = type(leaf).__name__
    if isinstance(leaf, Tensor) and leaf.is_meta:
        description += " on the meta device"
    raise PermanentBypass(NOT_PLAIN.format(description))


def _survives_saving_as_bytes(leaf: object) -> bool:
    """Whether this is a tensor that can be rebuilt from its dtype, its shape and its bytes.

    The bytes would lose a tensor's subclass, and any Python attribute that was set on the tensor.
    """
    if type(leaf) not in (Tensor, nn.Parameter):
        return False
    is_dense_with_values = is_ordinary(leaf)  # and so not sparse, quantized, nested or meta
    return is_dense_with_values and not vars(leaf)
