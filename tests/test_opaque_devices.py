"""Devices whose memory has no addresses: MPS, and XLA with its model, torch's own "lazy" device."""

import pytest
import torch
from support.scripts import run_script
from torch import nn
from torch._subclasses import FakeTensorMode

from freezable import FreezableError, flatten_params, freeze, trim_activations


def test_flattening_on_mps_is_refused():
    with FakeTensorMode():
        model = nn.ParameterList([torch.empty(2, device="mps")])
    with pytest.raises(FreezableError, match=r"'0': on mps, .*model.parameters\(\)"):
        flatten_params(model)


@pytest.mark.slow
def test_a_lazy_device_refuses_flattening_and_warns_once_that_nothing_is_trimmed():
    output = run_script("""
        import warnings, torch._lazy.ts_backend
        from torch import nn

        torch._lazy.ts_backend.init()  # for good, hence the process of its own
        model = nn.Sequential(nn.Linear(2, 2), nn.ReLU())
        freezable.trim_activations(model)
        model.to("lazy")
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for _ in range(2):
                model(torch.ones(2).to("lazy"))
        print([str(w.message) for w in caught if w.category is freezable.FreezableWarning])
        try:
            freezable.flatten_params(model)
        except freezable.FreezableError as error:
            print(error)
    """)
    assert output.count("trim_activations() cannot trim on lazy") == 1
    assert "Cannot flatten '0.weight', '0.bias': on lazy" in output


def test_trimming_on_the_meta_device_is_silent():
    model = freeze(nn.Sequential(nn.Linear(2, 2), nn.ReLU())).to("meta")
    with trim_activations(model):
        assert model(torch.ones(2, device="meta", requires_grad=True)).is_meta
