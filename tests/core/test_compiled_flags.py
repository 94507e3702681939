"""A compiled model follows a change of flags alone, which torch 2.6 does not look for."""

import torch
from torch import nn

from freezable import as_frozen, train_only


def test_a_compiled_model_trains_what_is_released():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    compiled = torch.compile(lambda x: model(x), backend="aot_eager")

    def reached():
        model.zero_grad()
        compiled(torch.ones(2, requires_grad=True)).sum().backward()
        return [layer.weight.grad is not None for layer in model]

    with as_frozen(model, eval=False):
        assert reached() == [False, False]
    assert reached() == [True, True]
    train_only(model, "0", eval=False)
    assert reached() == [True, False]
