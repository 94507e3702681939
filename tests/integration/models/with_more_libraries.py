"""Frozen parts from compressai, gpytorch and torch_geometric, which `.ci/libraries` installs."""

import contextlib
import copy
import functools

import gpytorch
import pytest
import torch
from compressai import models as codecs
from support import the_loop
from torch import nn
from torch_geometric import nn as gnn

import freezable


def test_each_known_class_exists():
    the_loop.check_that_policies_name_classes(["gpytorch", "torch_geometric"])


def test_a_codec_with_no_policy_asks_and_then_gets_the_loops_gradients():
    images = torch.rand(2, 3, 32, 32)

    def step(model):
        output = model(images)
        rate = -output["likelihoods"]["y"].log().mean()
        return {"distortion": (output["x_hat"] - images).square().mean(), "rate": rate}

    def with_the_answer(model, part):
        freezable.freeze(model, part, eval=False)
        return contextlib.nullcontext()

    model = codecs.FactorizedPrior(8, 8)
    with pytest.raises(freezable.FreezableError, match="a frozen EntropyBottleneck"):
        the_loop.compare(model, step, "entropy_bottleneck")
    the_loop.compare(model, step, "entropy_bottleneck", with_the_answer)
    for part in ("g_a", "g_s"):
        the_loop.compare(model, step, part)


X, Y = torch.linspace(-1, 1, 48).view(16, 3).sin(), torch.linspace(-1, 1, 16)


class Variational(gpytorch.models.ApproximateGP):
    def __init__(self):
        distribution = gpytorch.variational.CholeskyVariationalDistribution(4)
        strategy = gpytorch.variational.VariationalStrategy(self, torch.randn(4, 2), distribution)
        super().__init__(strategy)
        self.kernel = gpytorch.kernels.RBFKernel()

    def forward(self, x):
        return gpytorch.distributions.MultivariateNormal(x.new_zeros(len(x)), self.kernel(x))


class Sparse(gpytorch.models.ExactGP):
    def __init__(self):
        super().__init__(X, Y, gpytorch.likelihoods.GaussianLikelihood())
        self.noise = gpytorch.likelihoods.GaussianLikelihood()
        base = gpytorch.kernels.RBFKernel()
        self.kernel = gpytorch.kernels.InducingPointKernel(base, torch.randn(4, 3), self.noise)

    def forward(self, x):
        return gpytorch.distributions.MultivariateNormal(0 * Y, self.kernel(x))


def variational():
    def step(model):
        return {"loss": (model[1](model[0](X)).mean - Y).square().mean()}

    return nn.Sequential(nn.Linear(3, 2), Variational()), step, "1.variational_strategy"


def sparse():
    def step(model):
        return {
            "loss": -gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)(model(X), Y)
        }

    return Sparse(), step, "kernel"


def attention():
    edges = torch.stack([torch.arange(16), torch.arange(16).roll(1)])
    others = torch.stack([torch.arange(16), torch.arange(16).roll(5)])

    def step(model):
        output = model[2](model[1](model[0](X), edges, others))
        return {"loss": output.square().mean(), "attention": model[1].get_attention_loss()}

    return nn.ModuleList([nn.Linear(3, 4), gnn.SuperGATConv(4, 4), nn.Linear(4, 1)]), step, "1"


@pytest.mark.parametrize(
    ("build", "key"),
    [
        (variational, ("gpytorch", "_VariationalStrategy")),
        (sparse, ("gpytorch", "InducingPointKernel")),
        (attention, ("torch_geometric", "SuperGATConv")),
    ],
)
def test_two_steps_are_the_loops_with_the_policy_and_not_without(build, key):
    original, step, part = build()

    def compare():
        ours, loop = copy.deepcopy(original), copy.deepcopy(original)
        the_loop.from_the_root(ours, part)
        the_loop.as_the_loop_does(loop.get_submodule(part))
        for _ in range(2):
            torch.testing.assert_close(the_loop.train(ours, step), the_loop.train(loop, step))

    compare()
    harm = (AssertionError, RuntimeError, freezable.FreezableError)
    with the_loop.without_policies(key), pytest.raises(harm):
        compare()


def test_a_whole_frozen_process_behind_an_extractor_asks_and_then_trains():
    original, step, _ = variational()
    with pytest.raises(freezable.FreezableError, match="a frozen VariationalStrategy"):
        the_loop.train(freezable.freeze(copy.deepcopy(original), "1"), step)
    ours, loop = freezable.freeze(copy.deepcopy(original), "1", eval=False), copy.deepcopy(original)
    loop[1].requires_grad_(False)
    for _ in range(2):
        torch.testing.assert_close(the_loop.train(ours, step), the_loop.train(loop, step))


def codec(cls):
    images = torch.rand(1, 3, 64, 64)

    def step(model):
        output = model(images)
        rate = sum(-likelihood.log().mean() for likelihood in output["likelihoods"].values())
        return {"distortion": (output["x_hat"] - images).square().mean(), "rate": rate}

    return cls(8, 8), step


EDGES = torch.stack([torch.arange(16), torch.arange(16).roll(1)])


def graph_network(cls):
    def step(model):
        return {"loss": model[2](model[1](model[0](X), EDGES)).square().mean()}

    return nn.ModuleList([nn.Linear(3, 4), cls(4, 4, 2, norm="batch"), nn.Linear(4, 1)]), step


SWEEP = {
    **{
        cls.__name__: functools.partial(codec, cls)
        for cls in (codecs.ScaleHyperprior, codecs.JointAutoregressiveHierarchicalPriors)
    },
    **{cls.__name__: functools.partial(graph_network, cls) for cls in (gnn.GCN, gnn.GAT, gnn.GIN)},
}


@pytest.mark.parametrize("name", SWEEP)
def test_each_frozen_part_gives_the_loops_result_or_asks(name):
    model, step = the_loop.prepared(SWEEP[name])
    step(model)  # compressai's masked convolution zeroes half of its weight, in any mode
    asking = []
    for part in the_loop.parts_of(model):
        try:
            the_loop.compare(model, step, part)
        except freezable.FreezableError as question:
            assert "eval=False" in str(question)  # noqa: PT017
            asking.append(part)
    is_codec = isinstance(model, codecs.CompressionModel)
    assert asking == (["entropy_bottleneck", "gaussian_conditional"] if is_codec else [])
