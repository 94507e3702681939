"""Deep, wide and tangled models. Timings are in `examples/benchmarks/scale.py`."""

import sys
import tracemalloc

import pytest
from support.models import container, refused
from torch import nn

import freezable
from freezable import FreezableError, FreezableModule


class Wrap(FreezableModule):
    def __init__(self, inner):
        super().__init__()
        self.inner, self.act = inner, nn.PReLU()


def nested(wrap, depth):
    model = nn.PReLU()
    for _ in range(depth):
        model = wrap(model)
    return model


def use_everything(model):
    freezable.train_only(model, "*.weight", exclude=next(model.parameters())).train()
    freezable.load_freeze_state(model, freezable.freeze_state(model))
    with freezable.as_frozen(model), freezable.verify(model):
        model.train()
        freezable.summary(model)
    freezable.unfreeze(freezable.freeze(model), partial=False)
    freezable.grad_map(model), freezable.param_groups(model, {"*.weight": {"lr": 1}})
    freezable.load_weights(model, model)
    assert freezable.changed_state_dict(model, freezable.fingerprint(model)) == {}
    return freezable.flatten_params(model).numel()


@pytest.mark.parametrize("wrap", [Wrap, lambda inner: container(inner=inner, act=nn.PReLU())])
def test_nesting_as_deep_as_torch_allows(wrap):
    depth = sys.getrecursionlimit() - 150
    assert use_everything(nested(wrap, depth)) == depth + 1


def test_building_nested_classes_visits_each_module_once():
    def calls(depth):
        count = [0]
        sys.setprofile(lambda *_: count.__setitem__(0, count[0] + 1))
        try:
            nested(Wrap, depth)
        finally:
            sys.setprofile(None)
        return count[0]

    assert calls(200) < 11 * calls(20)


def test_blocks_leak_nothing(model):
    def run():
        for _ in range(1000):
            with model.as_frozen(), model.encoder.as_frozen("fc"):
                pass
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        assert -run() + run() < 8000  # less than one pointer for each round
    finally:
        tracemalloc.stop()


def test_a_model_that_contains_itself():
    model = Wrap(container(fc=nn.Linear(1, 1)))
    model.inner.owner = model
    assert model.freeze().train().num_frozen == 3
    with model.unfreeze().as_frozen():
        assert model.num_trainable == 0
    with pytest.raises(FreezableError, match="this Wrap contains itself.*weakref"):
        model.freeze("inner")
    assert model.num_frozen == 0


def test_sharing_that_multiplies_paths():
    model = nested(lambda inner: container(left=inner, right=inner), 60)
    assert freezable.num_frozen(freezable.freeze(model)) == 1
    with pytest.raises(FreezableError, match="more than 1,000,000 paths"):
        freezable.select(model, "left")
    small = nested(lambda inner: container(left=inner, right=inner), 3)
    with refused(small, "matches nothing"):
        freezable.freeze(small, "left.left.left.left")
    assert list(freezable.select(small, "right.right")) == ["left.left.left.weight"]
