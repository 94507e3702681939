"""The activations of an LSTM on the CPU, when it runs under `FakeTensorMode`.

oneDNN keeps all that an LSTM's backward pass needs in one tensor, the workspace. With fake tensors,
torch 2.6 to 2.14 return an empty one, which would hide nine tenths of the activations.
"""

import math
from typing import Any

import torch

from ..._torch.private.autograd import is_fake
from ..._torch.private.operators import named_arguments, operator_name


def with_real_workspace(operator: Any, args: Any, result: Any) -> Any:
    """An operator's result, in which a fake workspace has the size of the real one."""
    if operator_name(operator) != "aten::mkldnn_rnn_layer":
        return result
    *outputs, workspace = result
    if not (is_fake(workspace) and torch.is_grad_enabled()):
        return result  # a real one is right already, and with gradients off none is needed
    arguments = named_arguments(operator, args, {})
    sequence = arguments["input"]
    steps, batch, features = sequence.shape
    size = _workspace_bytes(steps, batch, features, arguments["hidden_size"], sequence.itemsize)
    return (*outputs, workspace.new_empty(size, dtype=torch.uint8))


def _workspace_bytes(steps: int, batch: int, features: int, hidden: int, itemsize: int) -> int:
    """Fitted to the workspaces of torch 2.14, in float32 and in bfloat16."""
    widest = max(features, hidden)
    gates = _row_bytes(4 * hidden, itemsize) + _row_bytes(hidden, itemsize)
    states = _row_bytes(widest, itemsize) + hidden * itemsize
    gradients = 2 * _row_bytes(widest, 4) + hidden * 4  # float32, whatever the input is
    return steps * batch * gates + 2 * (steps + 1) * batch * (states + gradients)


def _row_bytes(length: int, itemsize: int) -> int:
    """oneDNN pads a row to whole cache lines, and avoids multiples of 256 elements."""
    size = 64 * math.ceil(length * itemsize / 64)
    if size % (256 * itemsize) == 0:
        size += 64
    return size
