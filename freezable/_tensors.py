"""What differs between kinds of tensors."""

from torch import Tensor, nn


def size(param: Tensor) -> int:
    """How many scalars a parameter has. A lazy one has none yet."""
    return 0 if type(param) is not nn.Parameter and nn.parameter.is_lazy(param) else param.numel()
