"""Choosing which of a model's tensors are float32, and converting those that differ.

The choice depends only on what trains and on the values: a frozen tensor is float32 if half
precision cannot hold it. So a resumed run needs no saved state to arrive at the same dtypes.

To *upcast* a tensor is to convert it to float32 in place, and remember its old dtype. A dtype is
*narrow* if it is half precision or float8. A tensor is *stuck* if it cannot change its dtype, for
example because FSDP has sharded it.
"""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from ..._core.listeners import announce_model_to_listeners
from ..._core.record import trains_outside_as_frozen
from ..._core.transaction import on_rollback
from ..._errors import FreezableError, listing
from ..._torch.paths import Paths
from ..._torch.tensors import is_quantised
from ..._torch.tree import Tree
from .casts import (
    cast_tensors,
    convertible_places,
    find_narrow,
    fsdp_or_other_engine_of,
    is_exact_in,
    old_dtypes_of_upcasts,
    reasons_not_to_cast,
)
from .norms import with_those_that_must_match


class ModelTensors:
    """The tensors of one model that an upcast may convert.

    An instance notes their present dtypes, so it serves for only one conversion.
    """

    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        #: Each tensor with the module that has it, and its name there.
        self._places = convertible_places(tree)
        self._tensors = list(dict.fromkeys(tensor for _, _, tensor in self._places))
        self._narrow = find_narrow(self._places)
        #: The tensors that are upcast at present, each with the dtype that it had.
        self._old_dtypes = old_dtypes_of_upcasts(self._places)
        #: The stuck tensors, each with the end of an error message.
        self._why_stuck = reasons_not_to_cast(self._tensors)

    def convert_for_training(self) -> None:
        """Upcast what trains. Give frozen tensors their old dtype back, if that loses nothing."""
        to_upcast = [tensor for tensor in self._tensors if self._needs_float32_to_train(tensor)]
        self._raise_if_any_stuck(to_upcast)
        staying = {tensor for tensor in self._in_float32() if not self._can_go_back(tensor)}
        self._convert(in_float32=staying.union(to_upcast))

    def upcast_targets(self, value_by_target: Mapping[Tensor, Tensor]) -> None:
        """Upcast the model's tensors that are about to be loaded with float32 values.

        `value_by_target` maps each such tensor, the *target*, to the value that it will get. A
        stuck target keeps its dtype. That is an error only if the dtype would round the value.
        """
        self._raise_if_any_stuck(
            target
            for target, value in value_by_target.items()
            if target in self._why_stuck and not is_exact_in(value, target.dtype)
        )
        to_upcast = {
            tensor
            for tensor in self._tensors
            if tensor in value_by_target and tensor not in self._why_stuck
        }
        self._convert(in_float32=self._in_float32() | to_upcast)

    def _in_float32(self) -> set[Tensor]:
        return {tensor for tensor in self._tensors if tensor.dtype == torch.float32}

    def _needs_float32_to_train(self, tensor: Tensor) -> bool:
        """Whether a tensor trains in a narrow dtype, in which small updates would round away.

        A quantised weight is skipped, since its dtype does not describe how its values are stored.
        Under FSDP or DeepSpeed we skip no such weight. No tensor can be upcast there, and
        returning True makes the caller tell the user so with an error.
        """
        if tensor not in self._narrow or not trains_outside_as_frozen(tensor):
            return False
        is_taken_over = fsdp_or_other_engine_of(tensor) is not None
        return is_taken_over or not is_quantised(tensor)

    def _can_go_back(self, tensor: Tensor) -> bool:
        """Whether a tensor is upcast and frozen, and can return to its old dtype with no loss."""
        if tensor not in self._old_dtypes:
            return False
        if tensor in self._why_stuck or trains_outside_as_frozen(tensor):
            return False
        return is_exact_in(tensor, self._old_dtypes[tensor])

    def _raise_if_any_stuck(self, tensors: Iterable[Tensor]) -> None:
        """Raise if any tensor is stuck. The error names all that share the first one's reason."""
        stuck = [tensor for tensor in tensors if tensor in self._why_stuck]
        if not stuck:
            return
        paths = Paths.of_tree(self._tree)
        reason = self._why_stuck[stuck[0]]
        names = [paths.name_of(tensor) for tensor in stuck if self._why_stuck[tensor] == reason]
        raise FreezableError(f"Cannot upcast {listing(names)} to float32: {reason}")

    def _convert(self, in_float32: set[Tensor]) -> None:
        """Upcast these tensors where possible, and give other upcast tensors their old dtype."""
        # Add what must be float32 for the model to run, such as a norm that gets a float32 input.
        in_float32 = with_those_that_must_match(self._places, in_float32)
        new_dtypes = {
            tensor: old for tensor, old in self._old_dtypes.items() if tensor not in in_float32
        }
        for tensor in self._tensors:
            if tensor in in_float32 and self._can_upcast(tensor):
                new_dtypes[tensor] = torch.float32
        if not new_dtypes:
            return
        # The cast has to make DDP rebuild its buckets in the new dtypes. This call finds the
        # model's DDP wrapper for that. It also makes compiled code check the model again.
        announce_model_to_listeners(self._tree)
        present_dtypes = {tensor: tensor.dtype for tensor in new_dtypes}
        on_rollback(cast_tensors, self._places, present_dtypes)
        cast_tensors(self._places, new_dtypes)

    def _can_upcast(self, tensor: Tensor) -> bool:
        return tensor in self._narrow and tensor not in self._why_stuck and not is_quantised(tensor)
