"""Frozen parts whose classes have no row, and do more than dropout under `if self.training`."""

import copy
import importlib
import io
import pickle
import threading

import pytest
import torch
from support.models import assert_equal, container, observe, weights
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import freezable
from freezable import FreezableWarning, as_frozen, freeze, train_only, unfreeze, verify
from freezable._modes._source import mode_readers


class Rounding(nn.PReLU):
    def forward(self, x):
        return x + (x.round() - x).detach() if self.training else x.round()


class Codebook(nn.Module):
    """It has a loss, a straight-through gradient, and codes that training mode moves."""

    def __init__(self):
        super().__init__()
        self.codes, self.drop, self.norm = nn.Embedding(5, 4), nn.Dropout(), nn.BatchNorm1d(4)
        self.register_buffer("usage", torch.zeros(5))

    def forward(self, x):
        x = self.norm(self.drop(x))
        nearest = torch.cdist(x, self.codes.weight).argmin(1)
        codes = self.codes(nearest)
        if not self.training:
            return codes
        self.usage += nearest.bincount(minlength=5)
        self.codes.weight.data.mul_(0.9)
        return x + (codes - x).detach() + self.commitment(x, codes)

    def commitment(self, x, codes):
        return F.mse_loss(x, codes.detach()) if self.training else x.new_zeros(())


class Marking(nn.Linear):
    """Its output says in which mode it ran."""

    def forward(self, x):
        return super().forward(x) * 0 + float(self.training)


def around(part):
    return nn.Sequential(nn.Linear(4, 4), part, nn.Linear(4, 1))


def live():
    return torch.randn(3, 4, requires_grad=True)


def mode_of(part, x=None):
    return bool(part(live() if x is None else x).all())


def gradients(model, x):
    model.zero_grad()
    model(x).square().sum().backward()
    return {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


FROM_ABOVE = [
    lambda model: freeze(model, "1"),
    lambda model: train_only(model, "0", "2"),
    lambda model: freezable.FreezeSchedule({0: "0, 2"}).apply(model, 0),
]


@pytest.mark.parametrize("call", FROM_ABOVE)
@pytest.mark.parametrize("cls", [Rounding, Codebook])
def test_gradients_are_the_loops_and_nothing_moves(cls, call):
    model, x = around(cls()), torch.randn(6, 4)
    loop, before, values = copy.deepcopy(model), observe(model), weights(model)
    for inner in loop[1].requires_grad_(False).children():
        inner.eval()
    call(model)
    expected = gradients(loop, x)
    for _ in range(2):
        with verify(model.train()):
            assert_equal(gradients(model, x), expected)
    assert expected["0.weight"].any()
    assert_equal(weights(model), values)
    assert observe(unfreeze(model)) == before
    assert vars(model[1]).keys() == vars(loop[1]).keys()


def test_a_method_that_is_called_directly():
    model, x = freeze(around(Codebook()), "1"), live()
    assert model[1].commitment(x, x.detach() + 1) == 1


def test_checkpointing_stays_on():
    class Tower(nn.Sequential):
        def forward(self, x):
            for block in self:
                x = checkpoint(block, x, use_reentrant=False) if self.training else block(x)
            return x

    def saved_by(model):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()), id):
            model(torch.randn(3, 4))
        return sum(sizes)

    blocks = [nn.Sequential(nn.Linear(4, 64), nn.GELU(), nn.Linear(64, 4)) for _ in range(3)]
    model = around(Tower(*blocks))
    loop = copy.deepcopy(model)
    loop[1].requires_grad_(False)
    assert saved_by(freeze(model, "1")) == saved_by(loop) < saved_by(loop.eval())


def test_all_else_predicts():
    model = freeze(around(Marking(4, 4)), "1")
    assert mode_of(model[1])
    assert not model[1].training
    assert not mode_of(model[1], torch.randn(3, 4))  # a teacher, which no gradient passes
    with torch.no_grad():
        assert not mode_of(model[1])
    with as_frozen(model):
        assert not mode_of(model[1])
    assert not mode_of(model.eval()[1])
    assert mode_of(model.train()[1])
    with as_frozen(unfreeze(model), "1"):
        assert not mode_of(model[1])


def test_a_trainer_that_assigns_the_modes_after_validation():
    model = freeze(around(Marking(4, 4)), "1")
    modes = {module: module.training for module in model.modules()}
    model.eval()
    for module, mode in modes.items():
        module.training = mode
    assert mode_of(model[1])


def test_a_critic_that_is_frozen_by_its_own_call_predicts_and_warns_once():
    critic = freeze(nn.Sequential(Marking(4, 4), Marking(4, 4)))
    model = container(critic=critic, generator=nn.Linear(4, 4)).train()
    assert not mode_of(model.critic, torch.randn(3, 4))
    with pytest.warns(FreezableWarning, match=r"freeze\(model, 'part'\)") as caught:
        assert not any(mode_of(critic) for _ in range(2))
    assert len(caught) == 1


@pytest.mark.parametrize("clone", [lambda model: model, copy.deepcopy])
def test_eval_before_the_freeze_says_that_it_is_meant_to_predict(clone):
    assert not mode_of(clone(freeze(Marking(4, 4).eval())).train())


def test_a_class_with_running_statistics_is_held():
    class Norm(nn.BatchNorm1d):
        def forward(self, x):
            return super().forward(x) * 0 + float(self.training)

    assert not mode_of(freeze(around(Norm(4)), "1")[1])


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_goes_by_its_own_model(clone):
    model = freeze(around(Marking(4, 4)), "1")
    twin = clone(model)
    assert (mode_of(twin[1]), mode_of(model.eval()[1]), mode_of(twin[1])) == (True, False, True)
    assert not mode_of(twin.eval()[1])
    assert "forward" not in vars(unfreeze(twin)[1])


def test_it_can_be_scripted():
    scripted = torch.jit.script(freeze(around(Rounding()), "1"))
    torch.jit.save(scripted, io.BytesIO())
    assert scripted(live()).shape == (3, 1)


@pytest.mark.parametrize("cls", [Rounding, Marking])
def test_under_the_compiler(cls):
    model, x = freeze(around(cls() if cls is Rounding else cls(4, 4)), "1"), torch.randn(6, 4)
    compiled = torch.compile(lambda x: model(x), backend="eager", fullgraph=True)
    for mode in (True, False, True):
        expected = gradients(model.train(mode), x)
        model.zero_grad()
        compiled(x).square().sum().backward()
        assert_equal({n: p.grad for n, p in model.named_parameters() if n in expected}, expected)
        assert not model[1].training


def test_an_exception_leaves_it_held():
    model = freeze(around(Codebook()), "1")
    before, tensors = observe(model), list(map(id, model.state_dict(keep_vars=True).values()))
    with pytest.raises(RuntimeError):
        model[1](torch.randn(3, 7, requires_grad=True))
    assert observe(model) == before
    assert list(map(id, model.state_dict(keep_vars=True).values())) == tensors


def test_threads_share_it():
    model = freeze(around(Codebook()), "1")
    before, values = observe(model), weights(model)
    threads = [
        threading.Thread(target=lambda: [model(torch.randn(6, 4)) for _ in range(30)])
        for _ in range(4)
    ]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    assert observe(model) == before
    assert_equal(weights(model), values)


class OnlyDropout(nn.Module):
    def forward(self, x):
        if self.training and self.layerdrop > 0.5:
            return x
        return F.dropout(x, training=self.training)


class StochasticSkip(nn.Module):
    def forward(self, x):
        return x * torch.rand(()).round() if self.training else x


class Lossless(nn.Module):
    def forward(self, x):
        """Nothing here is about self.training, or a loss."""
        return F.dropout(x, 0.0 if self.lossless else 0.5, self.training)


def helper(module, x):
    return x if module.training else x.round()


class Helped(nn.Module):
    def forward(self, x):
        return helper(self, x)


class Heir(Rounding):
    pass


@pytest.mark.parametrize(
    ("cls", "methods"),
    [
        *((cls, ()) for cls in (OnlyDropout, StochasticSkip, Lossless, nn.RReLU)),
        *((cls, ("forward",)) for cls in (Rounding, Helped, Heir)),
        (Codebook, ("forward", "commitment")),
    ],
)
def test_the_verdict(cls, methods):
    assert mode_readers(cls) == methods


SOURCE = """
import torch

LOSSES = []

class Part(torch.nn.Module):
    def forward(self, x):
        if self.training:
            LOSSES.append(x.sum())
        return x
"""


@pytest.mark.parametrize("folder", ["project", "site-packages"])
def test_the_folder_does_not_count_and_verify_runs_nothing_again(folder, tmp_path, monkeypatch):
    (tmp_path / folder).mkdir()
    (tmp_path / folder / f"{folder[:4]}_model.py").write_text(SOURCE)
    monkeypatch.syspath_prepend(tmp_path / folder)
    library = importlib.import_module(f"{folder[:4]}_model")
    model = freeze(around(library.Part()), "1")
    with verify(model):
        gradients(model, torch.randn(3, 4))
    assert len(library.LOSSES) == 1


def test_a_class_without_source_is_held():
    exec(SOURCE, namespace := {"__name__": "nowhere"})
    freeze(around(namespace["Part"]()), "1")(torch.randn(3, 4))
    assert namespace["LOSSES"] == []
