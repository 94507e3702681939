"""DeepSpeed on two CPU ranks. `.ci/deepspeed` runs this file, which pytest does not look for."""

import functools
import os
import sys

import pytest
import torch
from support.pair import Net, Pair, share
from support.processes import Scenarios

import freezable
from freezable import FreezableError, FreezableWarning, as_frozen, freeze, train_only, unfreeze
from freezable._memory.precision.rounding import warn_of_rounding

scenario = Scenarios(__file__)
small = functools.partial(Net, 8)


def config(stage):
    zero = {"stage": stage, "stage3_param_persistence_threshold": 0}
    sizes = {"reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
    return {
        "train_micro_batch_size_per_gpu": 6,
        "gradient_clipping": 0,
        "zero_optimization": zero | sizes,
    }


def wrap(model, stage):
    optimizer = torch.optim.AdamW(freezable.param_groups(model), lr=0.01)
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config(stage))[0]


def gathered(model):
    return deepspeed.zero.GatheredParameters(list(model.parameters()), modifier_rank=0)


@scenario(0, 1, 2, 3)
def a_freeze_before_wrapping(stage):
    pair = Pair(small)
    pair.both(freeze, "second")
    engine, optimizer = wrap(pair.model, stage), torch.optim.AdamW(pair.twin.parameters(), lr=0.01)
    for x in torch.randn(3, 12, 4):
        engine.backward(engine(share(x)).square().mean())
        engine.step()
        pair.twin(x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        with torch.no_grad(), as_frozen(engine):
            engine(x)
    assert (freezable.num_trainable(engine), freezable.num_frozen(engine)) == (58, 72)
    assert freezable.num_frozen(engine, "second") == 72
    assert str(freezable.summary(engine)).endswith("72 frozen")
    engine.train()
    assert not pair.model.second.training
    with gathered(pair.model):
        pair.check()


@scenario(0, 1, 2, 3)
def a_later_change_warns_once(stage):
    model = train_only(small(), "head")
    engine = wrap(model, stage)
    train_only(model, "head")
    with pytest.warns(FreezableWarning, match="^'weight', 'bias' were .* after DeepSpeed wrapped"):
        unfreeze(model.first)
    freeze(model.first)
    with pytest.warns(FreezableWarning, match="head.weight', '.*head.bias' were"):
        freeze(engine, model.head)


@scenario()
def an_earlier_engine_is_not_forgotten():
    models = [small(), small()]
    engines = [wrap(model, stage) for model, stage in zip(models, (2, 3))] + [wrap(small(), 1)]
    for engine in engines:
        with pytest.warns(FreezableWarning, match="after DeepSpeed wrapped"):
            freeze(engine)


@scenario()
def a_model_that_is_built_in_pieces_may_be_frozen_before_wrapping():
    with deepspeed.zero.Init(config_dict_or_path=config(3), dtype=torch.float32):
        model = small()
    assert freezable.num_frozen(freeze(model, "second")) == 72
    assert freezable.num_frozen(wrap(model, 3)) == 72


@scenario()
def partitioned_tensors_are_refused_until_they_are_gathered():
    model, source = small(), small()
    wrap(model, 3)
    for call in (
        freezable.fingerprint,
        freezable.flatten_params,
        lambda model: freezable.changed_state_dict(model, source),
        lambda model: freezable.load_weights(model, source),
        lambda model: freezable.load_weights(source, model),
        lambda model: freezable.verify(model).__enter__(),
    ):
        with pytest.raises(FreezableError, match="are partitioned.*GatheredParameters"):
            call(model)
    with gathered(model):
        freezable.load_weights(model, source)
    with gathered(model):
        assert freezable.fingerprint(model) == freezable.fingerprint(source)


@scenario(2, 3)
def an_upcast_is_refused_and_its_master_weights_get_no_warning(stage):
    model = small().bfloat16()
    optimizer = torch.optim.AdamW(model.parameters())
    settings = {**config(stage), "bf16": {"enabled": True}}
    deepspeed.initialize(model=model, optimizer=optimizer, config=settings)
    with pytest.raises(FreezableError, match='DeepSpeed keeps their dtypes.*"bf16"'):
        freezable.upcast_trainable(model)
    warn_of_rounding(model, [torch.optim.AdamW(model.parameters())])


@scenario(1, 2, 3)
def it_has_the_private_names_that_we_read(stage):
    """We read each with a default, so we would not notice that it has been renamed."""
    model = small()
    engine = wrap(model, stage)
    assert type(engine).__name__ == "DeepSpeedEngine"
    assert engine.module is model
    names = ["_z3_optimizer", "ds_numel", "ds_status"] if stage == 3 else ["_hp_mapping"]
    for param in model.parameters():
        assert [name for name in names if name not in vars(param)] == []
        assert param in sys.modules["deepspeed.utils.debug"].param_names
        if stage == 3:
            assert "AVAILABLE" in type(param.ds_status).__members__


@pytest.mark.parametrize("name", scenario.names)
def test_on_two_ranks(name):
    scenario.check(name)


if __name__ == "__main__":
    os.environ.update(DS_ACCELERATOR="cpu", WORLD_SIZE="2")
    import deepspeed

    # An optional speed-up, which it would compile.
    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
    scenario.main()
