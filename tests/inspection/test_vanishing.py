"""`verify`'s warning of updates that half precision rounds away."""

import pytest
import torch
from torch import nn

import freezable
from freezable import FreezableWarning


def verify_step(model, optimizer):
    with freezable.verify(model, optimizer):
        model(torch.tensor([3, 777])).float().sum().backward()
        optimizer.step()


def embedding(dtype=torch.bfloat16):
    return nn.Embedding(800, 32, dtype=dtype)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_it_warns_though_few_rows_have_a_gradient_and_the_remedy_works(dtype):
    model = embedding(dtype)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-5)
    with pytest.warns(FreezableWarning, match="stepped 'weight' in half .* upcast_trainable"):
        verify_step(model, optimizer)
    freezable.upcast_trainable(model)
    verify_step(model, optimizer)


def test_it_sees_the_gradients_of_a_closure():
    model = nn.Linear(8, 8, dtype=torch.bfloat16)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-7)
    with pytest.warns(FreezableWarning, match="'weight', 'bias'"), freezable.verify(model):
        optimizer.step(lambda: model(torch.rand(8).bfloat16()).sum().backward())


class Careful(torch.optim.Optimizer):
    def __init__(self, params, how):
        super().__init__(params, {"lr": 1e-5})
        self.how = how

    @torch.no_grad()
    def step(self):
        (param,) = self.param_groups[0]["params"]
        exact = param.float() - 1e-5 * param.grad.float() + self.state[param].get("lost", 0)
        if self.how == "random":
            bits = exact.view(torch.int32) + torch.randint(2**16, exact.shape, dtype=torch.int32)
            exact = (bits & -(2**16)).view(torch.float32)
        param.copy_(exact)
        if self.how == "kahan":
            self.state[param]["lost"] = exact - param


@pytest.mark.parametrize("how", ["kahan", "random"])
def test_it_is_quiet_for_optimizers_that_compensate(how):
    model = embedding()
    verify_step(model, Careful(model.parameters(), how))


def test_the_name_of_an_option_does_not_silence_it():
    model = embedding()
    optimizer = torch.optim.AdamW([{"params": model.parameters(), "is_master_rank": True}], 1e-5)
    with pytest.warns(FreezableWarning, match="rounded away"):
        verify_step(model, optimizer)
