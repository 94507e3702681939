"""`checkpoint_wrapper`, with the forward pass in a block and the backward pass after it."""

import copy
import functools
import pickle

import pytest
import torch
from support.models import Encoder, assert_equal, observe
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    CheckpointImpl,
    checkpoint_wrapper,
)

from freezable import as_frozen, freeze

# Torch warns of the reentrant kind, and of one such checkpoint inside another.
pytestmark = pytest.mark.filterwarnings("ignore:Please specify", "ignore:None of the inputs")
both_ways = pytest.mark.parametrize("way", CheckpointImpl)


def twins(way=CheckpointImpl.NO_REENTRANT):
    plain = nn.Sequential(Encoder(), nn.Sequential(Encoder(), Encoder()), nn.Linear(4, 1))
    for encoder in (plain[0], *plain[1]):
        encoder.norm.momentum = 0  # recomputing would move the statistics twice
    model, wrap = copy.deepcopy(plain), functools.partial(checkpoint_wrapper, checkpoint_impl=way)
    model[0], model[1][1] = wrap(model[0]), wrap(model[1][1])
    model[1] = wrap(model[1])
    return model, plain


def gradients(model, forward):
    torch.manual_seed(1)
    x = torch.randn(6, 4, requires_grad=True)
    loss = forward(model, x).square().sum()
    state = observe(model)
    loss.backward()
    assert observe(model) == state
    return [x.grad, *(p.grad for p in model.parameters())]


def assert_same_gradients(models, forward):
    torch.testing.assert_close(*(gradients(model, forward) for model in models))


@both_ways
@pytest.mark.parametrize("eval", [True, False])
@pytest.mark.parametrize("part", ["*", "0", "1.1.norm", "*.weight", nn.Dropout])
def test_backward_after_the_block(way, eval, part):
    def forward(model, x):
        with as_frozen(model, part, eval=eval):
            return model(x)

    assert_same_gradients(twins(way), forward)


@both_ways
def test_passes_in_and_between_overlapping_blocks(way):
    def forward(model, x):
        first, second = as_frozen(model, "0"), as_frozen(model[1], "1")
        with first:
            y = model(x)
            second.__enter__()
            y = y + model(x)
        y = y + model(x)
        second.__exit__()
        return y + model(x)

    assert_same_gradients(twins(way), forward)


@both_ways
def test_a_lasting_freeze_inside_the_block(way):
    def forward(model, x):
        with as_frozen(model, "1"):
            return freeze(model, "1.0", "0.fc")(x)

    assert_same_gradients(twins(way), forward)


def test_a_second_backward_pass():
    def forward(model, x):
        with as_frozen(model, "1"):
            y = model(x)
        y.sum().backward(retain_graph=True)
        return y

    assert_same_gradients(twins(), forward)


def test_nothing_is_left_in_the_model_or_its_copies():
    model, _ = twins()
    before = model[0].checkpoint_fn
    with as_frozen(model):
        copies = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    assert model[0].checkpoint_fn is before
    for other in copies:
        assert (other[0].checkpoint_fn.func, other[0].checkpoint_fn.keywords) == (
            before.func,
            before.keywords,
        )
        assert_equal(
            gradients(other, nn.Module.__call__)[0], gradients(model, nn.Module.__call__)[0]
        )


def test_a_failed_recomputation_leaves_the_state_alone():
    model, _ = twins()
    with as_frozen(model):
        loss = model(torch.randn(6, 4, requires_grad=True)).sum()
    state = observe(model)
    model[0].fc.register_forward_pre_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        loss.backward()
    assert observe(model) == state


def test_a_compiled_model_compiles_once_for_all_blocks():
    graphs = []
    model = nn.Sequential(checkpoint_wrapper(nn.Sequential(nn.Linear(4, 4), nn.Dropout())))
    plain = nn.Sequential(copy.deepcopy(model[0][0]))

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    def forward(model, x):
        with as_frozen(model):
            return model(x)

    compiled = torch.compile(model, backend=backend, fullgraph=True)
    for _ in range(3):
        assert_same_gradients([compiled, plain], forward)
    assert len(graphs) == 1


class Sequence(nn.Module):
    """Both layers get a hook while they are held, which is gone when they are recomputed."""

    def __init__(self):
        super().__init__()
        self.rnn = nn.LSTM(4, 4, 2, dropout=0.5, batch_first=True)
        self.attention = nn.MultiheadAttention(4, 2, dropout=0.5, batch_first=True)

    def forward(self, x):
        x = self.rnn(x.view(2, 3, 4))[0]
        padding = torch.tensor([[False, False, True], [True, True, True]])
        return self.attention(x, x, x, key_padding_mask=padding, need_weights=False)[0]


@both_ways
def test_layers_whose_holds_have_hooks(way):
    def forward(model, x):
        with as_frozen(model):
            return model(x)

    plain = Sequence()
    assert_same_gradients([checkpoint_wrapper(copy.deepcopy(plain), way), plain], forward)
