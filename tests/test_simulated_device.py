"""The simulated device behaves as CUDA does, where other tests rely on that."""

import copy

import pytest
import torch
from support.device_counts import counting, live_bytes
from support.models import Net, no_collector
from torch import nn


def test_the_simulation_trains_to_the_values_of_the_cpu(simulated):
    on_host = Net().eval()
    on_device = copy.deepcopy(on_host).to(simulated)
    x = torch.randn(6, 4)
    for model, batch in [(on_host, x), (on_device, x.to(simulated))]:
        model(batch).square().sum().backward()
        torch.optim.SGD(model.parameters(), lr=0.1).step()
    torch.testing.assert_close(on_device.state_dict(), on_host.state_dict(), check_device=False)


def test_the_simulation_refuses_mixed_devices(simulated):
    x = torch.ones(3, device=simulated)
    assert (x * torch.tensor(2.0))[torch.tensor([0])].item() == 2
    with pytest.raises(RuntimeError, match="on the same device"):
        x + torch.ones(3)
    with pytest.raises(RuntimeError, match="on the same device"):
        torch.ones(3)[x.long()]


def test_the_simulation_copies_and_saves_its_tensors(simulated, tmp_path):
    x = torch.arange(3.0, device=simulated)
    torch.save(x, tmp_path / "x.pt")
    copies = copy.deepcopy(x), torch.load(tmp_path / "x.pt")
    x.zero_()
    for tensor in copies:
        assert (tensor.device, tensor.tolist()) == (x.device, [0, 1, 2])


def test_the_simulation_has_its_own_autocast(simulated):
    layer, x = nn.Linear(2, 2).to(simulated), torch.ones(2, device=simulated)
    with torch.autocast(simulated, torch.bfloat16):
        assert layer(x).dtype == torch.bfloat16
    with torch.autocast("cpu", torch.bfloat16):
        assert layer(x).dtype == torch.float32


def test_the_simulation_counts_kernels_waits_and_copies(simulated):
    with counting() as counts:
        x = torch.ones(4).to(simulated, non_blocking=True)
        total = x.view(2, 2).exp().sum()
        assert counts.waits == []
        total.cpu()
        total.item()
    assert counts.kernels == ["copy_", "exp", "sum", "copy_", "_local_scalar_dense"]
    assert [place.startswith(__file__) for place in counts.waits] == [True, True]
    assert (counts.bytes_to_device, counts.bytes_to_host) == (16, 4)


def test_the_simulation_counts_memory_until_the_last_view_goes(simulated):
    with no_collector(), counting() as counts:
        before = live_bytes()
        view = torch.ones(100, device=simulated).exp()[:1]
        assert live_bytes() - before == 400
        del view
        assert live_bytes() == before
    assert counts.peak_bytes - before == 800


def test_the_simulation_takes_pinned_memory(simulated):
    x = torch.arange(3.0).pin_memory()
    assert x.is_pinned()
    assert not torch.ones(3).is_pinned()
    assert x.to(simulated, non_blocking=True).to("cpu", non_blocking=True).tolist() == [0, 1, 2]
    assert torch.empty(3, pin_memory=True).is_pinned()


def test_the_simulation_counts_a_synchronization_as_a_wait(simulated):
    event = torch.Event(device=simulated)
    event.record()
    with counting() as counts:
        event.synchronize()
        torch.accelerator.synchronize()
    assert len(counts.waits) == 2


def test_an_error_in_the_simulations_backward_pass_reaches_the_caller(simulated):
    x = torch.ones(2, device=simulated, requires_grad=True)
    for _ in range(5):
        with x.register_hook(lambda gradient: 1 / 0), pytest.raises(ZeroDivisionError):
            x.exp().sum().backward()
    x.sum().backward()
    assert x.grad.tolist() == [1, 1]
