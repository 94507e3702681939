"""The activations of an LSTM on the CPU, when it runs under `FakeTensorMode`.

oneDNN keeps all that an LSTM's backward pass needs in one tensor, the workspace. With fake tensors,
torch 2.6 to 2.14 return an empty workspace, which would hide nine tenths of the activations.
"""

import math
from typing import Any

import torch

from ..._torch.private.autograd import is_fake
from ..._torch.private.operators import named_arguments, operator_name

_LSTM_GATES = 4
_FLOAT32_BYTES = 4
_CACHE_LINE_BYTES = 64


def resize_fake_lstm_workspace(operator: Any, args: Any, result: Any) -> Any:
    """Return an operator's `result`, with any fake LSTM workspace in it grown to its real size."""
    if operator_name(operator) != "aten::mkldnn_rnn_layer":
        return result
    *outputs, workspace = result
    if not is_fake(workspace):  # a real workspace has the right size already
        return result
    if not torch.is_grad_enabled():  # no backward pass will follow, so no workspace is needed
        return result
    arguments = named_arguments(operator, args, {})
    sequence = arguments["input"]
    steps, batch, features = sequence.shape
    size = _workspace_bytes(steps, batch, features, arguments["hidden_size"], sequence.itemsize)
    return (*outputs, workspace.new_empty(size, dtype=torch.uint8))


def _workspace_bytes(steps: int, batch: int, features: int, hidden: int, itemsize: int) -> int:
    """The size of one layer's workspace, by a formula that is fitted and not derived.

    It follows the real sizes in torch 2.14, in float32 and in bfloat16. Each term is the number of
    bytes for one sample at one step.
    """
    gates = _padded_bytes(_LSTM_GATES * hidden, itemsize)
    output = _padded_bytes(hidden, itemsize)

    widest = max(features, hidden)
    hidden_state = _padded_bytes(widest, itemsize)
    cell_state = hidden * itemsize
    # The gradients are in float32, whatever the input is.
    input_and_hidden_gradients = 2 * _padded_bytes(widest, _FLOAT32_BYTES)
    cell_gradient = hidden * _FLOAT32_BYTES
    state = hidden_state + cell_state + input_and_hidden_gradients + cell_gradient

    states_kept = 2 * (steps + 1)  # the fit has two for each step, and two for the initial state
    return batch * (steps * (gates + output) + states_kept * state)


def _padded_bytes(length: int, itemsize: int) -> int:
    """oneDNN pads a row to whole cache lines, and avoids multiples of 256 elements."""
    size = _CACHE_LINE_BYTES * math.ceil(length * itemsize / _CACHE_LINE_BYTES)
    if size % (256 * itemsize) == 0:
        size += _CACHE_LINE_BYTES
    return size
