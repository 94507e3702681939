"""How many floating-point operations an operator does.

Only products count: matrix products, convolutions, attention, and the fused layers that consist of
them. A multiplication and its addition are two operations.

torch's own formulas do not suffice. Up to 2.14, they ignore the groups in a convolution's weight
gradient, and lack RNNs, grouped products, the fused transformer layers and the kernels of MPS. In
2.6, those for attention raise an `AssertionError` on grouped queries.
"""

import re
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from ..._torch.private.operators import (
    named_arguments,
    nested_lengths,
    operator_name,
    registered_formula,
)
from ..._torch.tensors import tensors_in

#: The arguments of a call, by their names in the operator's schema.
Arguments = dict[str, Any]
#: From the arguments and the result to the FLOPs.
Formula = Callable[[Arguments, Any], int]
F = TypeVar("F", bound=Formula)

#: The formula for each operator's name. It does no harm if a release of torch lacks the operator.
FORMULAS: dict[str, Formula] = {}

#: The words by which the name of an operator shows a product.
_PRODUCT = re.compile(
    r"[:_](\w*mm|matmul|q?linear|_?trilinear|q?conv(\dd|olution)?|attention|rnn|lstm|gru"
    r"|[cp]dist|euclidean)(_|$)"
)
#: These only rearrange weights, interpolate, or apply the gates of a cell.
_NO_PRODUCT = re.compile(r"prepack|unpack|reorder|flatten_weight|upsample|_thnn_fused")
_TORCH_NAMESPACES = ("aten::", "prims::", "c10d::", "_c10d_functional::")
_SPARSE_LAYOUTS = (
    torch.sparse_coo,
    torch.sparse_csr,
    torch.sparse_csc,
    torch.sparse_bsr,
    torch.sparse_bsc,
)


def flops_of(operator: Any, args: Any, kwargs: dict[str, Any], result: Any) -> int | None:
    """The FLOPs of one call, or None if it may be a product and no formula covers it.

    Our own formula is preferred to one that is registered with `torch.utils.flop_counter`. An
    operator that is no product counts as 0.
    """
    name = operator_name(operator)
    inputs = tensors_in((args, kwargs))
    if name in FORMULAS and any(tensor.layout in _SPARSE_LAYOUTS for tensor in inputs):
        return None  # the formulas would count every zero

    registered = registered_formula(operator)
    try:
        if name in FORMULAS:
            return FORMULAS[name](named_arguments(operator, args, kwargs), result)
        if registered is not None:
            return int(registered(*args, **kwargs, out_val=result))
    except (AssertionError, RuntimeError):
        # torch's formulas assert the shapes that they know, and a nested tensor raises when asked
        # for a size that varies. Neither is a reason to stop the user's step.
        return None
    if _may_be_product(name, inputs):
        return None
    return 0


def _may_be_product(name: str, inputs: list[Tensor]) -> bool:
    """Whether an operator that we have no formula for might multiply matrices."""
    if "::" not in name:  # a higher-order operator, such as `cond`, hides what it runs
        return True
    if _NO_PRODUCT.search(name):
        return False
    if _PRODUCT.search(name):
        return True
    if name.startswith(_TORCH_NAMESPACES):
        return False
    # A custom operator may have any name, but a product has two matrices.
    return sum(tensor.dim() >= 2 for tensor in inputs) >= 2


def _formula_for(*names: str) -> Callable[[F], F]:
    """A decorator that lists a formula in `FORMULAS` for each of these ATen operators."""

    def register(formula: F) -> F:
        for name in names:
            FORMULAS[f"aten::{name}"] = formula
        return formula

    return register


# Matrix products


@_formula_for("mm", "bmm", "mv", "dot", "vdot", "matmul", "linear", "_int_mm", "_scaled_mm")
@_formula_for("_scaled_mm_v2", "_weight_int8pack_mm", "_weight_int4pack_mm")
@_formula_for("_weight_int4pack_mm_for_cpu")
def matrix_product(arguments: Arguments, result: Tensor) -> int:
    """Each entry of the result is a sum over the last dimension of the first argument."""
    left = tensors_in(arguments)[0]
    return 2 * result.numel() * left.size(-1)


@_formula_for("addmm", "addmm_", "_addmm_activation", "addmv", "addmv_")
@_formula_for("baddbmm", "baddbmm_", "addbmm", "addbmm_")
def _added_product(arguments: Arguments, result: Tensor) -> int:
    """The FLOPs of `left @ right` in `input + left @ right`. The addition does not count.

    Each entry of `left` is multiplied once for each column of `right`.
    """
    left, right = tensors_in(arguments)[1:3]
    if right.dim() == 1:  # a vector is one column
        return 2 * left.numel()
    return 2 * left.numel() * right.size(-1)


@_formula_for("linear_backward")
def _linear_backward(arguments: Arguments, result: Any) -> int:
    """Each gradient that `output_mask` asks for costs as much as the forward product.

    Only MPS and nested tensors use this operator. Elsewhere, `linear` reaches us as `addmm`.
    """
    layer_input = arguments["self"]
    forward: int = 2 * arguments["grad_output"].numel() * layer_input.size(-1)
    return forward * _count_costly_gradients(arguments["output_mask"])


@_formula_for("matmul_backward")
def _matmul_backward(arguments: Arguments, result: Any) -> int:
    """Each gradient that `mask` asks for costs as much as the forward product."""
    forward: int = 2 * arguments["grad"].numel() * arguments["self"].size(-1)
    return forward * _count_costly_gradients(arguments["mask"])


@_formula_for("_grouped_mm", "_scaled_grouped_mm", "_scaled_grouped_mm_v2")
def grouped_product(arguments: Arguments, result: Any) -> int:
    """The FLOPs of one matrix product for each of G experts. The shapes may be::

        (G, M, K) x (G, K, N)   2 G M K N   each expert has its own two matrices
        (M, K) x (G, K, N)      2 M K N     the experts share out the M rows
        (M, K) x (K, N)         2 M K N     the experts share out the K inner entries
        (G, M, K) x (K, N)      2 M K N     the experts share out the N columns

    In all but the last case, the count is twice the size of `left`, times N.
    """
    left, right = tensors_in(arguments)[:2]
    if left.dim() == 3 and right.dim() == 2:  # each expert has some of the columns of `right`
        return 2 * left.size(-2) * right.numel()
    return 2 * left.numel() * right.size(-1)


def _count_costly_gradients(mask: list[bool]) -> int:
    """How many of the input's and the weight's gradients a backward operator computes.

    The first two items of `mask` say whether it computes those two gradients. Each of them costs as
    much as the forward pass. A third item is for the bias, whose gradient is no product.
    """
    return sum(mask[:2])


# Convolutions


@_formula_for("convolution", "_convolution", "convolution_overrideable")
def _convolution(arguments: Arguments, result: Tensor) -> int:
    """Each entry of the weight is used once at each position of each image in the batch.

    Groups need no special case, since the weight's shape is already divided by their number.
    """
    weight: Tensor = arguments["weight"]
    image: Tensor = result
    if arguments["transposed"]:  # then the kernel slides over the input, not the output
        image = arguments["input"]
    channels = image.size(1)
    positions = image.numel() // max(channels, 1)
    return 2 * positions * weight.numel()


@_formula_for("convolution_backward", "convolution_backward_overrideable")
def _convolution_backward(arguments: Arguments, result: Any) -> int:
    forward = _convolution(arguments, arguments["grad_output"])
    return forward * _count_costly_gradients(arguments["output_mask"])


# Attention. Every query meets every key, whatever the mask is.

_ATTENTION_KERNELS = (
    "_scaled_dot_product_flash_attention_for_cpu",
    "_scaled_dot_product_flash_attention",
    "_scaled_dot_product_efficient_attention",
    "_scaled_dot_product_cudnn_attention",
    "_scaled_dot_product_fused_attention_overrideable",
)


class _AttentionFlops(NamedTuple):
    queries_times_keys: int
    scores_times_values: int


def _attention_products(arguments: Arguments) -> _AttentionFlops:
    """The FLOPs of attention's two products.

    Each tensor has the shape (batch, heads, length, features). We take the number of heads from
    `query`, since several query heads may share one key and value head.
    """
    query, key, value = arguments["query"], arguments["key"], arguments["value"]
    query_count = query.shape[:-1].numel()
    keys_per_query = key.size(-2)
    scores = query_count * keys_per_query
    return _AttentionFlops(2 * scores * query.size(-1), 2 * scores * value.size(-1))


@_formula_for(*_ATTENTION_KERNELS, "_scaled_dot_product_attention_math_for_mps")
def _attention(arguments: Arguments, result: Any) -> int:
    return sum(_attention_products(arguments))


@_formula_for(*(f"{name}_backward" for name in _ATTENTION_KERNELS))
def _attention_backward(arguments: Arguments, result: Any) -> int:
    """Each product has two gradients. A fused kernel also recomputes the scores."""
    forward = _attention_products(arguments)
    recomputed_scores = forward.queries_times_keys
    return 2 * sum(forward) + recomputed_scores


# Fused layers


def _rows_times_weights(sequence: Tensor, weights: list[Tensor]) -> int:
    """Each row of the sequence passes once through each matrix. Biases are no products."""
    rows = sequence.numel() // sequence.size(-1)
    return 2 * rows * sum(weight.numel() for weight in weights if weight.dim() == 2)


@_formula_for("_native_multi_head_attention")
def _multi_head_attention(arguments: Arguments, result: Any) -> int:
    """The fast path of `MultiheadAttention`, which takes queries and keys of one shape."""
    return _self_attention(arguments["query"], arguments)


@_formula_for("_transformer_encoder_layer_fwd")
def _encoder_layer(arguments: Arguments, result: Any) -> int:
    """The fast path of `TransformerEncoderLayer`."""
    sequences = arguments["src"]
    feed_forward = [arguments["ffn_weight_1"], arguments["ffn_weight_2"]]
    return _self_attention(sequences, arguments) + _rows_times_weights(sequences, feed_forward)


def _self_attention(sequences: Tensor, arguments: Arguments) -> int:
    """The FLOPs of the projections, of queries times keys, and of scores times values.

    `sequences` has the shape (batch, length, features). Each of the last two products does one
    multiplication for each feature and each pair of tokens in a sequence. The number of heads does
    not matter, since the heads share out the features.
    """
    if sequences.is_nested:  # `TransformerEncoder` drops the padding by making a nested tensor
        pairs = sum(length**2 for length in nested_lengths(sequences))
    else:
        pairs = sequences.size(0) * sequences.size(1) ** 2
    projections = [arguments["qkv_weight"], arguments["proj_weight"]]
    one_product = 2 * pairs * sequences.size(-1)
    return 2 * one_product + _rows_times_weights(sequences, projections)


@_formula_for("mkldnn_rnn_layer")
def _cpu_lstm(arguments: Arguments, result: Any) -> int:
    """The FLOPs of one layer in one direction.

    `weight0` and `weight1` are its matrices. `weight2` and `weight3` are biases, or placeholders.
    """
    return _rows_times_weights(arguments["input"], [arguments["weight0"], arguments["weight1"]])


@_formula_for("mkldnn_rnn_layer_backward")
def _cpu_lstm_backward(arguments: Arguments, result: Any) -> int:
    """The gradients of the inputs cost one forward pass, and those of the weights cost another.

    This kernel always computes both, even for frozen weights. Unlike the forward operator, it calls
    the two matrices `weight1` and `weight2`.
    """
    weights = [arguments["weight1"], arguments["weight2"]]
    return 2 * _rows_times_weights(arguments["input"], weights)


@_formula_for("_cudnn_rnn", "miopen_rnn")
def _gpu_rnn(arguments: Arguments, result: Any) -> int:
    """One call runs all layers and directions, and `weight` lists the weights of them all."""
    return _rows_times_weights(arguments["input"], arguments["weight"])


@_formula_for("_cudnn_rnn_backward", "miopen_rnn_backward")
def _gpu_rnn_backward(arguments: Arguments, result: Any) -> int:
    """The gradients of the input and the states cost one forward pass, and are always computed.

    The gradients of the weights cost another forward pass, if `output_mask` asks for them.
    """
    forward = _gpu_rnn(arguments, result)
    *_, weights_train = arguments["output_mask"]
    if weights_train:
        return 2 * forward
    return forward


@_formula_for("_lstm_mps")
def _mps_lstm(arguments: Arguments, result: Any) -> int:
    return _rows_times_weights(arguments["input"], arguments["params"])


@_formula_for("lstm_mps_backward")
def _mps_lstm_backward(arguments: Arguments, result: Any) -> int:
    return 2 * _mps_lstm(arguments, result)
