"""`partial=False`, for `train_only` and for a schedule."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.models import ENCODER, HEAD, Net, both_kinds, observe, refused, trainable
from torch import nn

import freezable
from freezable import FreezeSchedule, train_only

STOPS = {
    "by hand": lambda part: part.requires_grad_(False),
    "its own freeze": freezable.freeze,
    "both": lambda part: freezable.freeze(part.requires_grad_(False)),
}


@both_kinds
@pytest.mark.parametrize("stop", STOPS)
def test_the_selection_trains_whatever_had_stopped_it(build, stop):
    model = build()
    STOPS[stop](model.encoder)
    assert trainable(train_only(model, "*")) == HEAD
    assert observe(train_only(model, "*", partial=False)) == (HEAD | ENCODER, set())


@pytest.mark.parametrize("stop", STOPS)
def test_the_rest_keeps_what_had_stopped_it(model, stop):
    STOPS[stop](model.encoder)
    assert trainable(model.train_only("*.norm", partial=False)) == {
        "encoder.norm.weight",
        "encoder.norm.bias",
    }
    assert trainable(model.train_only("*")) == HEAD | ENCODER - {
        "encoder.fc.weight",
        "encoder.fc.bias",
    }


def test_modes_statistics_and_blocks_are_as_without_it(model):
    assert observe(train_only(model.eval(), "*", partial=False)) == observe(Net().eval())
    freezable.freeze_stats(model.train()).encoder.requires_grad_(False)
    with freezable.as_frozen(model):
        assert not trainable(train_only(model, "*", partial=False))
    assert observe(model) == (HEAD | ENCODER, {"encoder.norm"})


def test_rows_of_a_parameter_that_was_switched_off():
    model = nn.Embedding(4, 2).requires_grad_(False)
    before = train_only(model, "weight[2:]", partial=False).weight.clone()
    model.weight.sum().backward()
    torch.optim.AdamW(model.parameters()).step()
    assert (model.weight != before).any(1).tolist() == [False, False, True, True]
    assert freezable.num_trainable(freezable.unfreeze(model)) == 4


def test_integers_are_skipped_and_do_not_count_as_training(model):
    model.head.codes = nn.Parameter(torch.arange(3), requires_grad=False)
    with refused(model, "'head.codes' cannot take a gradient"):
        train_only(model, "head.codes", partial=False)
    assert trainable(train_only(model, "head", partial=False)) == HEAD


def test_partial_is_a_bool(model):
    with refused(model, "`partial` must be bool", TypeError):
        train_only(model, "head", partial="false")
    with pytest.raises(TypeError, match="`partial` must be bool"):
        FreezeSchedule({0: "head"}, partial=0)


PARTS = ["*", "head", "encoder", "encoder.norm", "*.bias", nn.Linear]
PLACES = ["", "encoder", "encoder.fc", "encoder.norm"]


@settings(max_examples=60)
@given(
    st.lists(st.sampled_from(PARTS), min_size=2, max_size=3),
    st.lists(st.tuples(st.sampled_from(PLACES), st.sampled_from(list(STOPS)[:2])), max_size=2),
    st.booleans(),
    st.booleans(),
)
def test_a_schedule_trains_each_stage_and_depends_on_the_position_alone(
    stages, stops, eval, is_function
):
    def build():
        model = Net()
        for name, stop in dict.fromkeys(stops):
            STOPS[stop](model.get_submodule(name))
        given = stages.__getitem__ if is_function else dict(enumerate(stages))
        return model, FreezeSchedule(given, eval=eval, partial=False)

    model, schedule = build()
    for position, stage in enumerate(stages):
        resumed, its_schedule = build()
        its_schedule.apply(resumed, position)
        schedule.apply(model, position)
        assert trainable(model) == set(freezable.select(model, stage))
        assert observe(resumed) == observe(model)
        assert freezable.freeze_state(resumed) == freezable.freeze_state(model)
