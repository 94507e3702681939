"""A stage that picks more than the one before it, and releases nothing more."""

import warnings

import pytest
from support.models import ENCODER, HEAD, Net, trainable

import freezable
from freezable import FreezableWarning, FreezeSchedule

STAGES = {0: "head", 3: "*"}


@pytest.mark.parametrize(
    ("stop", "reason"),
    [
        (lambda part: part.requires_grad_(False), "switched off by hand"),
        (freezable.freeze, "frozen by a call on a submodule that no stage names"),
    ],
)
def test_it_warns_once_at_the_first_apply_and_the_remedy_works(model, stop, reason):
    stop(model.encoder)
    schedule = FreezeSchedule(STAGES)
    message = rf"stage at 3 .* adds 'encoder.fc.weight'.*{reason}.*partial=False"
    with pytest.warns(FreezableWarning, match=message) as caught:
        schedule.apply(model, 0)
    assert len(caught) == 1
    schedule.apply(model, 3)
    assert trainable(model) == HEAD
    FreezeSchedule(STAGES, partial=False).apply(model, 3)
    assert trainable(model) == HEAD | ENCODER


def test_a_function_is_warned_of_as_its_stages_come(model):
    model.encoder.requires_grad_(False)
    schedule = FreezeSchedule(lambda step: "*" if step % 2 else "head")
    schedule.apply(model, 0)
    with pytest.warns(FreezableWarning, match="stage at 1 "):
        schedule.apply(model, 1)
    for step in (2, 3):  # a second warning would be an error
        schedule.apply(model, step)


@pytest.mark.parametrize(
    ("stages", "exclude"),
    [
        (STAGES, ()),  # it releases the norm
        (STAGES, "encoder"),
        ({0: "*", 1: "head", 2: "head"}, ()),
        ({0: "head.fc.weight[:1], encoder.norm", 1: "*.fc.weight, encoder.norm"}, ()),
        ({0: "head.fc.weight[:1]", 1: "head.fc.weight[:2]"}, ()),
    ],
)
def test_other_stages_get_no_warning(stages, exclude):
    model = Net()
    model.encoder.fc.requires_grad_(False)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert FreezeSchedule(stages, exclude=exclude).apply(model, 0)
