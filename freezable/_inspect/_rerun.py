"""Running one call of a module again, on a copy, with its own mode set either way."""

from typing import Any

import torch
from torch import Tensor, nn

from .._activations import leaves_behind
from .._model._checksum import checksums
from .._model._random import random_state
from .._model._tree import Tree
from ._duplicate import duplicate, reachable, reachable_tensors, size_of


class Call:
    """A module's arguments and surroundings at one call, kept for after the step."""

    def __init__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.module = module
        self.arguments = duplicate(
            (args, kwargs), lambda tensor: _clone(tensor).requires_grad_(tensor.requires_grad)
        )
        tensors = reachable_tensors(self.arguments)
        self.size = size_of(tensors)
        self.inputs = [tensor for tensor in tensors if tensor.requires_grad]
        self.device = self.inputs[0].device
        kind = self.device.type
        self.autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
        #: A block may have ended by the time of the rerun.
        self.modes = [part.training for part in Tree(module).modules]
        #: The call itself may overwrite these.
        self.settings = {
            name: value
            for name, value in vars(module).items()
            if isinstance(value, int | float | str | None)
        }


class Rerun:
    """A copy of the module on which a call is repeated. Its parts have the modes that they had."""

    def __init__(self, call: Call, training: bool) -> None:
        self._call, self._twin = call, duplicate(call.module, _clone)
        vars(self._twin).update(call.settings)
        modes = [training, *call.modes[1:]]
        for part, mode in zip(Tree(self._twin).modules, modes, strict=True):
            part.training = mode

    def outputs(self) -> list[Tensor]:
        """Run the call. A scalar that the module keeps may be a loss, and counts too."""
        call = self._call
        # A module may write to its arguments, which autograd allows only if they are not leaves.
        args, kwargs = duplicate(call.arguments, Tensor.clone)
        enabled = call.autocast is not None
        with torch.autocast(call.device.type, call.autocast, enabled, cache_enabled=False):
            result = self._twin.forward(*args, **kwargs)
        kept = [t for t in reachable_tensors(self._twin) if t.requires_grad and t.numel() == 1]
        outputs = reachable_tensors([result, kept])
        # T5 marks a constant as requiring a gradient, which is no loss if eval mode does not.
        return [t if _depends_on(t, call.inputs) else t.detach() for t in outputs]

    def state(self) -> object:
        """A value that changes when a random number is drawn, or the copy's tensors are written."""
        named = [*self._twin.named_parameters(), *self._twin.named_buffers()]
        return checksums(named), random_state([self._call.device], among=reachable(self._twin))


def _depends_on(tensor: Tensor, inputs: list[Tensor]) -> bool:
    leaves = leaves_behind([tensor])
    return any(leaf is given for leaf in leaves for given in inputs)


def _clone(tensor: Tensor) -> Tensor:
    return tensor.detach().clone()
