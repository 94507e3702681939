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
    """The scales that a quantised parameter keeps beside its data, where no module lists them.

    By default there are none. bitsandbytes' integration lists those of its 4- and 8-bit weights.
    """
    return []
