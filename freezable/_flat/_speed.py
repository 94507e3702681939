"""What a flat layout would cost on a GPU, where kernels care about where a weight lies."""

from torch import nn

from .._errors import listing, warn
from .._model._tree import Tree
from .._modes import known
from ._layout import Place

_TENSOR_CORE_BYTES = 16


def warn_of_slow_kernels(tree: Tree, params: list[nn.Parameter], places: list[Place]) -> None:
    if off := [
        place.name
        for param, place in zip(params, places)
        if param.element_size() == 2 and param.dim() > 1 and 2 * place.start % _TENSOR_CORE_BYTES
    ]:
        warn(
            f"{listing(off)} would lie off a {_TENSOR_CORE_BYTES}-byte boundary, where a GPU runs "
            "half-precision layers several times slower. Pass align=256."
        )
    in_rnns = {param for owner, _, param in tree.slots if known(type(owner)).has_cudnn_weights}
    if moved := [place.name for param, place in zip(params, places) if param in in_rnns]:
        warn(
            f"{listing(moved)} would leave the buffer in which cuDNN wants an RNN's weights, so "
            "each call would copy them. Pass exclude=nn.RNNBase, and give the optimizer the RNN's "
            "parameters beside the flat one."
        )
