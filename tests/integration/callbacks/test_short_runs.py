"""Both callbacks warn of a run that ends before each layer of a rotation has had a turn."""

import contextlib
import re
import warnings

import pytest
from support.staged_runs import Task, fit, llama, make_trainer

import freezable.lightning
import freezable.transformers
from freezable import FreezableWarning, Rotation

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")


@contextlib.contextmanager
def expect(message):
    """`pytest.warns` would raise Lightning's own warnings again, from this file."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", FreezableWarning)
        yield
    ours = [str(warning.message) for warning in caught if warning.category is FreezableWarning]
    assert len(ours) == (1 if message else 0)
    assert all(re.search(message, text) for text in ours)


@pytest.mark.parametrize(
    ("every", "unit", "arguments", "message"),
    [
        (5, "step", {}, "takes 15 steps, but the run has 6, so only 2 of its 3 .* every=2"),
        (2, "step", {}, None),
        (2, "step", {"max_steps": 5}, None),
        (2, "epoch", {}, "takes 6 epochs, but the run has 3, .* every=1"),
        (1, "epoch", {"max_steps": 3}, "the run has 2, .* every=1 and count=2"),
    ],
)
def test_under_trainer(every, unit, arguments, message, tmp_path):
    rotation = Rotation("model.layers", every=every)
    callback = freezable.transformers.FreezeCallback(rotation, unit=unit)
    with expect(message):
        make_trainer(llama(), tmp_path, callback, arguments=arguments).train()


@pytest.mark.parametrize(
    ("every", "unit", "options", "message"),
    [
        (8, "step", {}, "takes 16 steps, but the run has 8, so only 1 of its 2 .* every=4"),
        (4, "step", {}, None),
        (4, "step", {"max_steps": 4}, "the run has 4, .* every=2"),
        (4, "epoch", {}, "takes 8 epochs, but the run has 4, .* every=2"),
        (2, "epoch", {"max_epochs": -1, "max_steps": 3}, "the run has 2, .* every=1"),
        (2, "epoch", {"fast_dev_run": True}, None),
    ],
)
def test_under_lightning(every, unit, options, message):
    rotation = Rotation("encoder", every=every, always="head")
    with expect(message):
        fit(Task(), freezable.lightning.FreezeCallback(rotation, unit=unit), **options)
