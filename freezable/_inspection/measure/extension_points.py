"""What other libraries tell `measure`, besides the formulas that they add to `flops`."""

from collections.abc import Callable
from contextlib import AbstractContextManager

from torch import Tensor

from ..._torch.extension_points import extension_point

#: A library may take another path when its tensors are fake. Each of these is entered while a fake
#: model is measured, and keeps one library on the path that it takes with real tensors.
FAKE_TENSOR_REPAIRS: list[Callable[[], AbstractContextManager[None]]] = []


@extension_point
def quantisation_scales_of(param: Tensor) -> list[Tensor]:
    """The scale tensors that a quantised parameter keeps in its own attributes.

    They are neither parameters nor buffers, so `measure` would otherwise miss their memory. By
    default there are none. bitsandbytes' integration lists the scales of its 4- and 8-bit weights.
    """
    return []
