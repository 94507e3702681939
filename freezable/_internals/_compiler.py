"""Telling `torch.compile` that flags have changed."""

from collections.abc import Iterable

import torch
from torch import nn

#: Torch 2.6 does not look at a parameter again while the dict that holds it is untouched, and so
#: runs the graph of the old flags. Torch 2.13 does look.
MISSES_FLAGS = torch.__version__ < "2.13"


def touch_parameters(modules: Iterable[nn.Module]) -> None:
    for module in modules:
        own = module._parameters
        for name, param in own.items() if isinstance(own, dict) else ():  # not a scripted module's
            own.update([(name, None), (name, param)])  # in one call, so no thread sees the gap
            break
