"""The FLOPs of each kind of product, against counts by hand."""

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import register_flop_formula

from freezable import freeze, measure

aten = torch.ops.aten


def cost_of(function, *args, **kwargs):
    with measure(nn.Module()) as cost:
        function(*args, **kwargs)
    return cost


def flops_of(function, *args, **kwargs):
    cost = cost_of(function, *args, **kwargs)
    assert cost.uncounted == ()
    return cost.forward_flops


def blank(*shape, dtype=torch.float32):
    """A meta tensor. With these, an operator of any device runs as far as its shapes go."""
    return torch.empty(shape, device="meta", dtype=dtype)


@pytest.mark.parametrize("groups", [1, 2, 8])
@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize(("kind", "positions"), [(nn.Conv2d, 4 * 4), (nn.ConvTranspose2d, 9 * 9)])
def test_each_gradient_of_a_convolution_costs_a_forward_pass(kind, positions, groups, frozen):
    layer = kind(8, 16, 3, stride=2, groups=groups).requires_grad_(not frozen)
    with measure(layer) as cost:
        layer(torch.randn(2, 8, 9, 9, requires_grad=True)).sum().backward()
    assert cost.forward_flops == 2 * 2 * positions * 9 * 8 * 16 // groups
    assert cost.backward_flops == (1 if frozen else 2) * cost.forward_flops


@pytest.mark.parametrize(("kind", "gates"), [(nn.RNN, 1), (nn.GRU, 3), (nn.LSTM, 4)])
@pytest.mark.parametrize("bias", [False, True])
def test_a_recurrent_layer_counts_its_gates(device, kind, gates, bias):
    layer = kind(6, 8, 2, bias=bias, batch_first=True).to(device)
    with measure(layer) as cost:
        layer(torch.randn(3, 20, 6, device=device, requires_grad=True))[0].sum().backward()
    assert cost.forward_flops == 2 * 3 * 20 * gates * 8 * ((6 + 8) + (8 + 8))
    assert cost.backward_flops == pytest.approx(2 * cost.forward_flops, rel=0.02)
    assert cost.uncounted == ()


def test_cudnns_lstm_counts_its_gates():
    weights = [blank(32, 6), blank(32, 8), blank(32), blank(32)]
    state = blank(1, 3, 8)
    options = (2, 8, 0, 1, False, 0.0, True, False, [], None)
    flops = flops_of(aten._cudnn_rnn, blank(20, 3, 6), weights, 4, None, state, state, *options)
    assert flops == 2 * 20 * 3 * 32 * (6 + 8)


def encoder_flops(length):
    return 2 * length * 16 * (4 * 16 + 2 * length + 2 * 32)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_a_frozen_encoder_layer_counts_on_its_fast_path(mode):
    layer = freeze(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True))
    x = torch.randn(3, 10, 16)
    with mode():
        assert flops_of(layer, x) == 3 * encoder_flops(10)
        assert flops_of(layer.self_attn, x, x, x) == 3 * 2 * 10 * 16 * (4 * 16 + 2 * 10)


@pytest.mark.filterwarnings("ignore:.*nested tensors is in prototype")
def test_an_encoder_that_drops_its_padding_counts_the_rest():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 2)
    padding = torch.arange(10) >= torch.tensor([[10], [4]])
    with torch.no_grad():
        flops = flops_of(encoder.eval(), torch.randn(2, 10, 16), src_key_padding_mask=padding)
    assert flops == 2 * (encoder_flops(10) + encoder_flops(4))


@pytest.mark.filterwarnings("ignore:.*nested tensors is in prototype")
def test_linear_counts_where_it_is_a_kernel_of_its_own():
    """Nested tensors reach the same operators as tensors on MPS do."""
    layer = nn.Linear(4, 6)
    x = torch.nested.nested_tensor([torch.ones(2, 4), torch.ones(3, 4)], requires_grad=True)
    with measure(layer) as cost:
        layer(x).to_padded_tensor(0).sum().backward()
    assert cost.forward_flops == 2 * 5 * 4 * 6
    assert cost.backward_flops == 2 * cost.forward_flops


def test_cudas_attention_counts_every_query_head():
    query, key = blank(2, 4, 6, 8, dtype=torch.half), blank(2, 2, 10, 8, dtype=torch.half)
    product = 2 * 2 * 4 * 6 * 10 * 8
    forward = aten._scaled_dot_product_flash_attention
    backward = aten._scaled_dot_product_flash_attention_backward
    assert flops_of(forward, query, key, key) == 2 * product
    output, sums, *lengths, seed, offset, _ = forward(query, key, key)
    saved = (output, sums, *lengths, 0.0, False, seed, offset)
    assert flops_of(backward, output, query, key, key, *saved) == 5 * product


@pytest.mark.parametrize(
    ("function", "shapes", "products"),
    [
        (torch.dot, [(4,), (4,)], 4),
        (torch.mv, [(3, 4), (4,)], 12),
        (torch.addmv, [(3,), (3, 4), (4,)], 12),
        (torch.Tensor.addmm_, [(3, 5), (3, 4), (4, 5)], 60),
        (torch.addbmm, [(3, 5), (2, 3, 4), (2, 4, 5)], 120),
        (torch.baddbmm, [(2, 3, 5), (2, 3, 4), (2, 4, 5)], 120),
        (torch.matmul, [(2, 3, 4), (4, 5)], 120),
        (F.linear, [(2, 3, 4), (5, 4)], 120),
    ],
)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_each_spelling_of_a_matrix_product_counts(function, shapes, products, mode):
    with mode():
        assert flops_of(function, *map(torch.ones, shapes)) == 2 * products


def test_a_product_without_a_formula_is_named():
    layer, x = nn.Bilinear(4, 4, 2), torch.ones(3, 4)
    cost = cost_of(layer, x, x)
    assert cost.uncounted == ("aten::_trilinear",)
    assert str(cost).splitlines()[-1] == "uncounted    aten::_trilinear"
    assert cost_of(F.interpolate, torch.ones(1, 1, 4), 8, mode="linear").uncounted == ()


def test_a_sparse_product_is_named_and_not_counted_as_dense():
    cost = cost_of(torch.mm, torch.eye(100).to_sparse(), torch.ones(100, 2))
    assert (cost.forward_flops, cost.uncounted) == (0, ("aten::mm",))


@pytest.mark.skipif(
    not hasattr(TorchDispatchMode, "supports_higher_order_operators"),
    reason="this torch shows no higher-order operator to a mode",
)
def test_an_operator_that_hides_its_branches_is_named():
    x = torch.ones(3, 3)
    cost = cost_of(torch.ops.higher_order.cond, x.sum() > 0, torch.mm, torch.add, (x, x))
    assert cost.uncounted == ("cond",)


def test_a_custom_operator_is_named_until_it_has_a_formula():
    @torch.library.custom_op("measured::fused", mutates_args=())
    def fused(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        return (x @ weight).relu()

    x, weight = torch.ones(3, 4), torch.ones(4, 5)
    assert cost_of(fused, x, weight).uncounted == ("measured::fused",)
    register_flop_formula(torch.ops.measured.fused)(lambda x, weight, out_shape: 120)
    assert flops_of(fused, x, weight) == 120


def test_a_fake_lstm_keeps_nothing_without_gradients():
    with FakeTensorMode(), torch.no_grad():
        layer, x = nn.LSTM(8, 8), torch.ones(100, 4, 8)
        assert cost_of(layer, x).peak < 4 * x.nbytes
