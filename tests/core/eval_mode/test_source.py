"""Which classes get the question about eval mode, by their code."""

import importlib

import pytest
import torch
from support.mode_readers import Codebook, Rounding, around
from torch import nn
from torch.nn import functional as F

from freezable import FreezableError, freeze
from freezable._core.eval_mode.source import methods_needing_explicit_eval


class LayerDrop(nn.Module):
    def forward(self, x):
        if self.training and self.layerdrop > 0.5:
            return x
        return F.dropout(x, training=self.training)


class Attention(nn.Module):
    def forward(self, x):
        rate = self.attn_drop.p if self.training else 0.0
        x = F.scaled_dot_product_attention(x, x, x, None, rate)
        return F.scaled_dot_product_attention(x, x, x, dropout_p=self.p if self.training else 0)


class DropoutUnderIf(nn.Module):
    def forward(self, x):
        """Nothing here is about self.training, or a loss."""
        if self.training:
            x = self.dropout(x)
        return x


def drop_path(x, rate, training):
    return x * torch.rand(()).round() if training else x


class Residual(nn.Module):
    def forward(self, x):
        return x + drop_path(x, self.rate, self.training)


class DropPath(nn.Module):
    def forward(self, x):
        return x * torch.rand(()).round() if self.training else x


class OwnNorm(nn.Module):
    def forward(self, x):
        if self.training:
            mean = x.mean(0)
            self.running_mean.lerp_(mean.detach(), 0.1)
        else:
            mean = self.running_mean
        return x - mean


class Configured(nn.Module):
    def forward(self, x):
        return x * self.config.training.scale


class Replacing(Rounding):
    def forward(self, x):
        return x


@pytest.mark.parametrize(
    "cls",
    [LayerDrop, Attention, DropoutUnderIf, Residual, DropPath, OwnNorm, Configured, Replacing],
)
def test_dropout_and_running_statistics_need_no_question(cls):
    assert methods_needing_explicit_eval(cls) == ()


def test_torchs_own_layers_need_no_question():
    assert (
        methods_needing_explicit_eval(nn.RReLU)
        == methods_needing_explicit_eval(nn.BatchNorm2d)
        == ()
    )


class LocalNamedDropped(nn.Module):
    def forward(self, x):
        dropped = x + (x.round() - x).detach() if self.training else x.round()
        return dropped


class LocalNamedDropout(nn.Module):
    def forward(self, x):
        dropout = (x.round() - x).detach()
        return x + dropout if self.training else x


class StochasticQuantiser(Rounding):
    pass


class QuantisingDropPath(DropPath):
    def forward(self, x):
        return super().forward(x) if self.training else x.round()


class InsideDropout(nn.Module):
    def forward(self, x):
        return self.dropout(x if self.training else x.round())


class DropoutOrRounding(nn.Module):
    def forward(self, x):
        if self.training:
            return self.dropout(x)
        else:
            return x.round()


class NormWithALoss(OwnNorm):
    def forward(self, x):
        self.loss = x.square().mean() if self.training else 0
        return super().forward(x)


def helper(module, x):
    return x if getattr(module, "training") else x.round()  # noqa: B009


class Helped(nn.Module):
    def forward(self, x):
        return helper(self, x)


def without_wraps(method):
    return lambda self, x: method(self, x)


class Decorated(nn.Module):
    @without_wraps
    def forward(self, x):
        return x if self.training else x.round()


class UnderAutocast(nn.Module):
    @torch.autocast("cpu", enabled=False)
    def forward(self, x):
        return x if self.training else x.round()


class ThroughAProperty(nn.Module):
    @property
    def is_hard(self):
        return not self.training

    def forward(self, x):
        return x.round() if self.is_hard else x


class InCall(nn.Module):
    def __call__(self, x):
        return self.forward(x if self.training else x.round())


class Layer(nn.TransformerEncoderLayer):
    """Its base has an `EvalModePolicy`, which says nothing of this code."""

    def forward(self, x):
        return super().forward(x if self.training else x.round())


@pytest.mark.parametrize(
    "cls",
    [
        Rounding,
        LocalNamedDropped,
        LocalNamedDropout,
        StochasticQuantiser,
        QuantisingDropPath,
        InsideDropout,
        DropoutOrRounding,
        NormWithALoss,
        Helped,
        Decorated,
        UnderAutocast,
        ThroughAProperty,
        InCall,
        Layer,
    ],
)
def test_anything_else_gets_the_question(cls):
    assert methods_needing_explicit_eval(cls) == ("forward",)


def test_each_method_that_comes_to_the_read_asks():
    assert methods_needing_explicit_eval(Codebook) == ("commitment", "forward")


def test_a_subclass_of_a_class_with_a_policy_asks():
    model = freeze(nn.Sequential(Layer(4, 1, 4)))
    with pytest.raises(FreezableError, match="frozen Layer"):
        model(torch.randn(3, 4, requires_grad=True))


SOURCE = """
import torch

class Part(torch.nn.Module):
    def forward(self, x):
        if self.training:
            self.loss = x.sum()
        return x

class Plain(torch.nn.Module):
    def forward(self, x):
        return x
"""


@pytest.mark.parametrize("folder", ["project", "site-packages"])
def test_the_folder_of_a_class_does_not_count(folder, tmp_path, monkeypatch):
    (tmp_path / folder).mkdir()
    (tmp_path / folder / f"{folder[:4]}_model.py").write_text(SOURCE)
    monkeypatch.syspath_prepend(tmp_path / folder)
    library = importlib.import_module(f"{folder[:4]}_model")
    with pytest.raises(FreezableError, match=r"line 6\n +if self.training:"):
        freeze(around(library.Part()), "1")(torch.randn(3, 4))


def test_a_class_without_source_asks_if_its_compiled_code_names_training():
    exec(SOURCE, namespace := {"__name__": "nowhere"})
    assert freeze(around(namespace["Plain"]()), "1")(torch.randn(3, 4)).requires_grad
    with pytest.raises(FreezableError, match="source of this method is not available"):
        freeze(around(namespace["Part"]()), "1")(torch.randn(3, 4))
