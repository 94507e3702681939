"""Models and observations that the tests share."""

import contextlib
import copy
import gc
import io
import itertools
import os
import pickle
import sys

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_map_only

import freezable
from freezable import FreezableError, FreezableModule


class Encoder(FreezableModule):
    def __init__(self):
        super().__init__()
        self.fc, self.norm, self.drop = nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout()

    def forward(self, x):
        return self.drop(self.norm(self.fc(x)))


class Head(FreezableModule):
    def __init__(self, classes=4):
        super().__init__()
        self.fc = nn.Linear(4, classes)

    def forward(self, x):
        return self.fc(x)


class Net(FreezableModule):
    def __init__(self, tied=False, classes=4):
        super().__init__()
        self.encoder, self.head = Encoder(), Head(classes)
        if tied:
            self.head.fc.weight = self.encoder.fc.weight

    def forward(self, x):
        return self.head(self.encoder(x))


class Doubling(nn.Linear):
    """Its output shows which mode its own `train` was last told."""

    factor = 1.0

    def train(self, mode=True):
        self.factor = 1.0 if mode else 2.0
        return super().train(mode)

    def forward(self, x):
        return self.factor * super().forward(x)


def container(**children):
    module = nn.Module()
    for name, child in children.items():
        setattr(module, name, child)
    return module


def plain_net(tied=False):
    """`Net`, with no FreezableModule in it."""
    encoder = container(fc=nn.Linear(4, 4), norm=nn.BatchNorm1d(4), drop=nn.Dropout())
    net = container(encoder=encoder, head=container(fc=nn.Linear(4, 4)))
    if tied:
        net.head.fc.weight = encoder.fc.weight
    return net


ENCODER = {f"encoder.{layer}.{name}" for layer in ("fc", "norm") for name in ("weight", "bias")}
HEAD = {"head.fc.weight", "head.fc.bias"}
both_kinds = pytest.mark.parametrize("build", [Net, plain_net])
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


def trainable(module):
    return {name for name, p in module.named_parameters(remove_duplicate=False) if p.requires_grad}


def in_eval(module):
    return {name for name, part in module.named_modules() if not part.training}


def observe(module):
    return trainable(module), in_eval(module)


def weights(module):
    state = module.state_dict()
    return {name: t.clone() for name, t in state.items() if isinstance(t, torch.Tensor)}


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def backward(module, x=None):
    module(torch.randn(6, 4) if x is None else x).square().mean().backward()


@contextlib.contextmanager
def refused(module, match, error=FreezableError):
    """Expects a refusal that leaves flags, modes and weights as they were."""
    state, values = observe(module), weights(module)
    with pytest.raises(error, match=match) as caught:
        yield caught
    assert observe(module) == state
    assert_equal(weights(module), values)


@contextlib.contextmanager
def no_collector():
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


@contextlib.contextmanager
def swapping_tensors():
    """Have casts and loads use `swap_tensors`, which takes a parameter's attributes away."""
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        yield
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)


class Versioned(nn.Module):
    """Has extra state, and hooks that migrate an old key and rebuild a cache."""

    def __init__(self, vocabulary):
        super().__init__()
        self.fc, self.vocabulary, self.calls = nn.Linear(2, 2), vocabulary, 0
        self.register_load_state_dict_pre_hook(Versioned.migrate)
        self.register_load_state_dict_post_hook(Versioned.rebuild)

    def get_extra_state(self):
        return {"vocabulary": self.vocabulary}

    def set_extra_state(self, state):
        self.vocabulary = state["vocabulary"]

    def migrate(self, state, prefix, *_):
        self.calls += 1
        if prefix + "old.weight" in state:
            state[prefix + "fc.weight"] = state.pop(prefix + "old.weight")

    def rebuild(self, _):
        self.cache = self.fc.weight.sum().item()


class Boxed(torch.Tensor):
    """A subclass with no memory of its own, which does not declare what it holds."""

    def __new__(cls, inner):
        self = cls._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)
        self.inner = inner
        return self

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        result = op(*tree_map_only(cls, lambda t: t.inner, args), **kwargs or {})
        return tree_map_only(torch.Tensor, cls, result)


def through_torch_save(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


copiers = pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), through_torch_save]
)


def interrupted(run, at):
    """Run it with a Ctrl-C at the start of this package's `at`-th call. Returns it, if it came."""
    calls = itertools.count()

    def trace(frame, event, _):
        # Python only prints an error in a weak reference's callback, or in a closing generator.
        is_lost = frame.f_code.co_flags & 0x20 or frame.f_code.co_name == "_remove_link"
        if (
            frame.f_code.co_filename.startswith(os.path.dirname(freezable.__file__))
            and not is_lost
            and next(calls) == at
        ):
            raise KeyboardInterrupt

    earlier = sys.gettrace()
    sys.settrace(trace)
    try:
        run()
    except KeyboardInterrupt as interrupt:
        return interrupt
    finally:
        sys.settrace(earlier)
    return None
