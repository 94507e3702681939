"""The option `check=False`, by which the user promises that nothing changes until it is unfrozen.

The cache then reads the weights once, and trusts them from there on. So the user may move them to
the CPU or to the meta device.
"""

from torch import nn

from .call import Call
from .hashing import TensorHashes


class TrustedWeights:
    """The tensors that the cache has read and does not read again. Empty with `check=True`."""

    def __init__(self) -> None:
        self._ids: set[int] = set()
        self._device_types_when_read: set[str] = set()

    def add(self, hashes: TensorHashes, call: Call) -> None:
        """Trust all the tensors that this call has hashed."""
        self._ids.update(hashes.by_id)
        self._device_types_when_read = call.weight_device_types()

    def clear(self) -> None:
        self._ids.clear()

    def is_empty(self) -> bool:
        return not self._ids

    def is_any_unfrozen(self, module: nn.Module) -> bool:
        """Whether a trusted parameter of this module requires a gradient."""
        if self.is_empty():  # saves a walk over the module in each call
            return False
        return any(param.requires_grad and id(param) in self._ids for param in module.parameters())

    def have_moved_away(self, call: Call) -> bool:
        """Whether the weights have gone to a device on which this call cannot use them.

        That is the meta device, or the CPU while the call's inputs are on an accelerator.
        """
        device_types = call.weight_device_types()
        if "meta" in device_types:
            return True
        # Weights that were on the CPU when the cache read them have not moved. Their module may
        # accept inputs on an accelerator, and copy them to the CPU itself.
        have_moved_to_cpu = device_types == {"cpu"} and self._device_types_when_read != {"cpu"}
        # With all the weights on the CPU, any accelerator in use has to be an input's.
        inputs_are_on_accelerator = bool(call.accelerators_in_use)
        return have_moved_to_cpu and inputs_are_on_accelerator
