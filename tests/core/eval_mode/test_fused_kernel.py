"""A wholly held `TransformerEncoder`: its fused kernel, and what its copies know."""

import copy

import pytest
import torch
from support.models import copiers, in_eval
from torch import nn

from freezable import freeze, unfreeze

pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")

PADDING = torch.tensor([[False, False, True], [False, False, False]])


def encoder(nested=False):
    layer = nn.TransformerEncoderLayer(4, 2, 8, 0.0, batch_first=True)
    return nn.TransformerEncoder(layer, 2, enable_nested_tensor=nested)


@pytest.fixture
def fused(monkeypatch):
    """The calls of the kernel. A `TorchFunctionMode` would itself keep torch from using it."""
    calls, kernel = [], torch._transformer_encoder_layer_fwd
    monkeypatch.setattr(
        torch, "_transformer_encoder_layer_fwd", lambda *args: calls.append(1) or kernel(*args)
    )
    return calls


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("padding", [None, PADDING])
def test_eval_after_a_freeze_keeps_the_kernel(fused, padding, nested):
    model, x = encoder(nested), torch.randn(2, 3, 4)
    plain = copy.deepcopy(model).eval()
    with torch.no_grad():
        assert torch.equal(freeze(model).eval()(x, None, padding), plain(x, None, padding))
        assert len(fused) == 4
        model.train()(x, None, padding)
        assert len(fused) == 4
    assert not any(m._forward_pre_hooks or m._forward_hooks for m in unfreeze(model).modules())


class Adapted(nn.Linear):
    def forward(self, x):
        return super().forward(x) + 1


@pytest.mark.parametrize(
    ("linear", "masks"),
    [
        (nn.Linear, {"src_key_padding_mask": PADDING | torch.tensor([[True], [False]])}),
        (nn.Linear, {"src_key_padding_mask": PADDING.float()}),
        (nn.Linear, {"mask": torch.arange(9.0).view(3, 3)}),
        (Adapted, {}),
    ],
)
def test_a_call_that_the_kernel_gets_wrong_avoids_it_even_after_eval(linear, masks):
    model, x = encoder(), torch.randn(2, 3, 4)
    model.layers[0].linear1 = linear(4, 8)
    loop = copy.deepcopy(model)
    with torch.no_grad():
        freeze(model).eval()(x)
        torch.testing.assert_close(model(x, **masks), loop(x, **masks))


def test_a_users_hook_is_not_skipped():
    model, seen = freeze(encoder()).eval(), []
    model.layers[0].self_attn.register_forward_hook(lambda *_: seen.append(1))
    with torch.no_grad():
        model(torch.randn(2, 3, 4))
    assert seen == [1]


@copiers
def test_a_copy_leaves_the_inference_path_when_a_layer_is_released(clone):
    model = freeze(encoder(nested=True))
    twin = clone(model)
    for one in (model, twin):
        unfreeze(one.layers[1])
        one(torch.randn(2, 3, 4), src_key_padding_mask=PADDING).sum().backward()
    assert in_eval(twin) == in_eval(model)
