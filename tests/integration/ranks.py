"""What each of two gloo ranks runs for `test_distributed.py`."""

import pytest
import torch
from pair import Net, Pair
from processes import Scenarios
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import freezable
from freezable import FreezableError, as_frozen, freeze, train_only, unfreeze

scenario = Scenarios(__file__)


def shard(model, **options):
    mesh = init_device_mesh("cpu", (2,))
    for module in (model.first, model.second, model):  # the head is left to the root
        fully_shard(module, mesh=mesh, **options)


@scenario(True, False)
def fsdp_staged_unfreezing(reshard_after_forward):
    pair = Pair()
    pair.both(freeze)
    state = freezable.freeze_state(pair.model)
    shard(pair.model, reshard_after_forward=reshard_after_forward)
    assert freezable.freeze_state(pair.model) == state
    for call in (
        lambda m: unfreeze(m, "second"),
        lambda m: unfreeze(m.head),
        lambda m: unfreeze(m, "first"),
        lambda m: train_only(m, "first"),
    ):
        pair.both(call)
        pair.train()
        x = torch.randn(2, 4)
        with as_frozen(pair.model):
            torch.testing.assert_close(pair.model(x), pair.twin(x))
            assert freezable.num_trainable(pair.model) == 0
        pair.both(lambda model: model.train())
        assert freezable.num_trainable(pair.model) == freezable.num_trainable(pair.twin)
        assert [m.training for m in pair.model.modules()] == [
            m.training for m in pair.twin.modules()
        ]


@scenario()
def fsdp_with_the_rest_of_the_workflow():
    pair = Pair()
    shard(pair.model)
    pair.both(freeze, "first")
    pair.both(freezable.load_weights, Net().state_dict())
    pair.optimize(pair.model, freezable.param_groups(pair.model))
    with freezable.verify(pair.model, pair.optimizers[pair.model]):
        pair.train()
    assert str(freezable.summary(pair.model)).endswith("1,000 frozen")
    with pytest.raises(FreezableError, match="sharded parameters"):
        freezable.flatten_params(pair.model)


@scenario()
def fsdp_mixed_precision_after_one_pass_before_the_freeze():
    torch.manual_seed(0)
    model, x = Net(), torch.randn(2, 4)
    shard(model, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    with torch.no_grad():
        model(x)
    freeze(model, "second")(x).sum().backward()
    unfreeze(model)(x).sum().backward()
    assert model.second.weight.grad.dtype == torch.float32


if __name__ == "__main__":
    scenario.main()
