"""torch's own layers in which eval mode does more than silence noise, and layers like them."""

import copy
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import pytest
import torch
from support.models import assert_equal, container, copiers
from torch import nn
from torch.overrides import TorchFunctionMode

import freezable
from freezable import as_frozen, freeze, unfreeze

rnns = pytest.mark.parametrize("kind", [nn.RNN, nn.LSTM, nn.GRU])


def hooks(model):
    added = [set(vars(m)) - set(vars(nn.Module())) for m in model.modules()]
    scripting = [names for names in added if "__prepare_scriptable__" in names]
    return len(scripting) + sum(
        len(m._forward_pre_hooks) + len(m._forward_hooks) for m in model.modules()
    )


class Kernels(TorchFunctionMode):
    """Notes the `dropout` and `train` arguments of each recurrent kernel, which cuDNN goes by."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__ in ("rnn_tanh", "lstm", "gru"):
            self.calls += [pair for pair in pairwise(args) if isinstance(pair[0], float)]
        return function(*args, **(kwargs or {}))


def kernel_of(run, x):
    with Kernels() as kernels:
        run(x)
    return kernels.calls


@rnns
def test_gradients_pass_through_a_held_rnn_without_its_dropout(kind, device):
    rnn = kind(4, 4, num_layers=2, dropout=0.5).to(device)
    twin, x = copy.deepcopy(rnn), torch.randn(3, 2, 4, device=device, requires_grad=True)
    twin.dropout = 0.0
    twin.flatten_parameters()  # or cuDNN warns of a copy's scattered weights
    expected = torch.autograd.grad(twin(x)[0].sum(), x)
    with as_frozen(rnn):
        loss = rnn(x)[0].sum()
    assert_equal(torch.autograd.grad(loss, x), expected)
    assert_equal(torch.autograd.grad(freeze(rnn)(x)[0].sum(), x), expected)
    assert (rnn.training, rnn.dropout) == (False, 0.5)


@rnns
@pytest.mark.parametrize("training", [True, False])
def test_a_held_rnn_runs_as_cudnn_needs(kind, training):
    rnn, x = kind(4, 4, num_layers=2, dropout=0.5).train(training), torch.randn(3, 2, 4)
    assert kernel_of(freeze(rnn), x) == [(0.5, False)]
    x.requires_grad_()
    assert kernel_of(rnn, x) == kernel_of(lambda x: rnn(input=x), x) == [(0.0, True)]
    assert kernel_of(rnn, nn.utils.rnn.pack_padded_sequence(x, [3, 2])) == [(0.0, True)]
    with torch.no_grad():
        assert kernel_of(rnn, x) == [(0.5, False)]
    with pytest.raises(RuntimeError):
        rnn(x[..., :1])
    assert (rnn.training, rnn.dropout) == (False, 0.5)
    assert kernel_of(unfreeze(rnn), x) == [(0.5, training)]
    assert hooks(rnn) == 0


def test_an_rnn_in_a_block_under_functional_call_runs_as_cudnn_needs():
    class Model(nn.LSTM):
        def run(self, x):
            with as_frozen(self):
                return self(x)

    model = container(rnn=Model(4, 4))
    model.forward = model.rnn.run
    tensors = {name: p * 1 for name, p in model.named_parameters()}
    x = torch.randn(3, 2, 4, requires_grad=True)
    assert kernel_of(lambda x: torch.func.functional_call(model, tensors, x), x) == [(0.0, True)]
    assert hooks(model) == 0


@copiers
def test_copies_have_the_hooks_of_lasting_holds_only(clone):
    model, x = container(rnn=nn.GRU(4, 4)), torch.randn(3, 2, 4, requires_grad=True)
    with as_frozen(model):
        assert hooks(clone(model)) == 0
    twin = clone(freeze(model))
    assert kernel_of(twin.rnn, x) == [(0.0, True)]
    assert hooks(unfreeze(twin)) == 0
    assert b"freezable." not in pickle.dumps(twin)


class Recurrent(freezable.FreezableModule):
    def __init__(self):
        super().__init__()
        self.first, self.rnn = nn.Linear(4, 4), nn.LSTM(4, 4, 2, batch_first=True, dropout=0.5)
        self.attention = nn.MultiheadAttention(4, 2, 0.5, batch_first=True)

    def forward(self, x):
        x = self.rnn(self.first(x))[0]
        return self.attention(x, x, x)[0]


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:The tensor attributes")
@pytest.mark.parametrize(
    "convert",
    [
        lambda model, x: torch.jit.script(model),
        lambda model, x: torch.jit.trace(model, x, check_trace=False),
        lambda model, x: torch.fx.symbolic_trace(model),
        lambda model, x: torch.export.export(model, (x,), strict=False).module(),
    ],
)
def test_a_model_with_hooks_still_converts(convert):
    model, x = Recurrent(), torch.randn(2, 3, 4)
    expected = copy.deepcopy(model).eval()(x)
    torch.testing.assert_close(convert(model.freeze(exclude="first"), x)(x), expected)
    assert kernel_of(model.train(), x) == [(0.0, True)]


PADDING = torch.tensor([[False, False, True], [True, True, True]])


@pytest.mark.parametrize(
    "attend",
    [
        lambda m, x: m(x, x, x, key_padding_mask=PADDING, need_weights=False)[0],
        lambda m, x: m(x, x, x, PADDING, False)[0],
        lambda m, x: m(x, x, x, attn_mask=PADDING[[0, 1, 0]], need_weights=False)[0],
    ],
)
def test_held_attention_is_finite_where_the_loop_is(attend):
    attention, x = nn.MultiheadAttention(4, 2, 0.5, batch_first=True), torch.randn(2, 3, 4)
    loop = copy.deepcopy(attention).requires_grad_(False)
    loop.dropout = 0.0
    assert attend(loop, x).isfinite().all()
    with as_frozen(attention):
        assert_equal(attend(attention, x), attend(loop, x))
    assert_equal(attend(freeze(attention), x), attend(loop, x))
    assert hooks(unfreeze(attention)) == hooks(freeze(attention.eval())) == 0
    assert_equal(attend(attention.train(), x), attend(loop, x))


@pytest.mark.parametrize("norm_first", [False, True])
@pytest.mark.parametrize(
    "masks", [{"src_key_padding_mask": PADDING.flip(1)}, {"mask": torch.arange(9.0).view(3, 3)}]
)
def test_a_wholly_held_transformer_computes_what_the_loop_does(norm_first, masks):
    layer = nn.TransformerEncoderLayer(4, 2, 8, 0.0, batch_first=True, norm_first=norm_first)
    encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=not norm_first)
    loop, x = copy.deepcopy(encoder).requires_grad_(False), torch.randn(2, 3, 4)
    torch.testing.assert_close(freeze(encoder)(x, **masks), loop(x, **masks))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_nested_inputs_keep_the_fast_path():
    attention = nn.MultiheadAttention(4, 2, batch_first=True)
    x = torch.nested.nested_tensor([torch.randn(2, 4), torch.randn(3, 4)])
    assert freeze(attention)(x, x, x)[0].is_nested
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 2)
    x, twin = torch.randn(2, 3, 4), copy.deepcopy(encoder).eval().requires_grad_(False)
    with torch.no_grad():
        outputs = [m(x, src_key_padding_mask=PADDING) for m in (freeze(encoder).eval(), twin)]
    torch.testing.assert_close(*outputs)
    assert not outputs[0][PADDING].any()


class Interrupting(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__ == "gru":
            raise KeyboardInterrupt
        return function(*args, **(kwargs or {}))


def test_a_ctrl_c_inside_a_held_rnn():
    rnn, x = nn.GRU(4, 4, num_layers=2, dropout=0.5), torch.randn(3, 2, 4, requires_grad=True)
    with pytest.raises(KeyboardInterrupt), as_frozen(rnn), Interrupting():
        rnn(x)
    assert (rnn.training, rnn.dropout) == (True, 0.5)
    with pytest.raises(KeyboardInterrupt), Interrupting():
        freeze(rnn)(x)
    assert kernel_of(rnn.train(), x) == [(0.0, True)]
    assert (rnn.training, rnn.dropout) == (False, 0.5)


def test_threads_share_a_held_rnn():
    rnn, x = nn.GRU(4, 4, num_layers=2, dropout=0.5), torch.randn(3, 2, 4, requires_grad=True)
    freeze(rnn)
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            calls = list(pool.map(lambda _: kernel_of(rnn, x), range(400)))
    finally:
        sys.setswitchinterval(interval)
    assert calls == [[(0.0, True)]] * 400
    assert (rnn.training, rnn.dropout) == (False, 0.5)


def test_an_rnn_with_noise_of_its_own_stays_silent():
    class Noisy(nn.LSTM):
        def forward(self, x):
            return super().forward(nn.functional.dropout(x, 0.5, self.training))

    class Quiet(nn.LSTM):
        def forward(self, x):
            return super().forward(2 * x)

    rnn, x = freeze(Noisy(4, 4)), torch.randn(3, 2, 4, requires_grad=True)
    assert_equal(rnn(x), rnn(x))
    assert kernel_of(freeze(Quiet(4, 4)), x) == [(0.0, True)]


@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_a_held_rnn_can_be_quantised():
    model, x = nn.Sequential(nn.LSTM(4, 4)), torch.randn(3, 2, 4)
    expected = torch.ao.quantization.quantize_dynamic(model)(x)
    assert_equal(torch.ao.quantization.quantize_dynamic(freeze(model))(x), expected)
    torch.jit.script(torch.ao.quantization.quantize_dynamic(unfreeze(model)))


@pytest.mark.parametrize("from_above", [True, False])
@pytest.mark.parametrize("grad_mode", [torch.enable_grad, torch.no_grad])
def test_an_encoder_in_a_model_that_trains_computes_its_padded_positions(from_above, grad_mode):
    layer = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0, batch_first=True)
    model = container(encoder=nn.TransformerEncoder(layer, 2), head=nn.Linear(4, 1))
    loop, x = copy.deepcopy(model.encoder).requires_grad_(False), torch.randn(2, 3, 4)
    freeze(model, "encoder") if from_above else freeze(model.encoder)
    mask = torch.tensor([[False, False, True], [False, True, True]])
    with grad_mode():
        outputs = [part(x, src_key_padding_mask=mask) for part in (model.train().encoder, loop)]
    torch.testing.assert_close(*outputs)
