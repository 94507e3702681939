"""`freeze_stats`, `eval=` with a selector, and statistics through a conversion of their layer."""

import copy
import json
import weakref

import pytest
import torch
from support.models import (
    ENCODER,
    HEAD,
    Net,
    assert_equal,
    backward,
    both_kinds,
    copiers,
    in_eval,
    no_collector,
    observe,
    refused,
    trainable,
    weights,
)
from torch import nn

import freezable
from freezable import as_frozen, freeze, freeze_stats, train_only, unfreeze, unfreeze_stats

NORM = {"encoder.norm"}


def test_the_statistics_stay_while_the_weights_train(model):
    twin, optimizer = copy.deepcopy(model), torch.optim.SGD(model.parameters(), lr=0.1)
    assert freeze_stats(model).train() is model
    twin.encoder.norm.eval()
    with freezable.verify(model, optimizer):
        torch.manual_seed(1)
        backward(model)
    torch.manual_seed(1)
    backward(twin)
    assert_equal(*([p.grad for p in m.parameters()] for m in (model, twin)))
    assert model.encoder.norm.num_batches_tracked == 0


@both_kinds
def test_what_ends_it_and_what_does_not(build):
    model = freeze_stats(freeze_stats(build()))
    for call in (lambda m: unfreeze(freeze(m)), lambda m: train_only(m, "*"), lambda m: m.eval()):
        assert observe(call(model).train()) == (ENCODER | HEAD, NORM)
    with as_frozen(model):
        pass
    with refused(model, r"nothing to undo.*unfreeze_stats\(\)"):
        unfreeze(model)
    assert in_eval(unfreeze(model, "head", partial=False)) == NORM
    assert in_eval(unfreeze_stats(model)) == in_eval(unfreeze_stats(model)) == set()
    assert in_eval(unfreeze(freeze_stats(model), partial=False).train()) == set()
    assert in_eval(unfreeze_stats(freeze(freeze_stats(model), "*.norm")).train()) == NORM
    assert not any("train" in vars(part) for part in unfreeze(model).modules())


@pytest.mark.parametrize("call", [freeze_stats, unfreeze_stats])
@pytest.mark.parametrize("selector", ["head", "*.norm.weight", []])
def test_a_selection_with_no_statistics(model, call, selector):
    with refused(model, "Nothing in this selection has running statistics. Select BatchNorm"):
        call(model, selector)


def test_which_modules_have_statistics():
    model = nn.Sequential(
        nn.InstanceNorm1d(2),
        nn.InstanceNorm1d(2, track_running_stats=True),
        nn.BatchNorm1d(2, track_running_stats=False),
        nn.LazyBatchNorm1d(),
        nn.SyncBatchNorm(2, affine=False),
        nn.BatchNorm1d(2),
    )
    assert in_eval(freeze_stats(model, exclude="5").train()) == {"1", "3", "4"}


def through_a_freeze_state(model):
    twin = Net()
    freezable.load_freeze_state(twin, json.loads(json.dumps(freezable.freeze_state(model))))
    return twin


@both_kinds
@copiers
def test_copies_and_freeze_states_know_it(build, clone):
    model = freeze_stats(build())
    for twin in (clone(model), through_a_freeze_state(model)):
        assert in_eval(twin.train()) == NORM
        assert in_eval(unfreeze_stats(twin)) == set()
    freezable.load_freeze_state(model, freezable.freeze_state(build()))
    assert in_eval(model) == set()


def test_summary_and_verify_know_it(model):
    row = "norm BatchNorm1d 8 100% eval (held) partly: freeze_stats()"
    assert row in " ".join(str(freezable.summary(freeze_stats(model))).split())
    model.encoder.norm.training = True
    message = "(?s)moved: 'encoder.norm.running_mean'.*training mode: 'encoder.norm'"
    with pytest.raises(freezable.VerificationError, match=message), freezable.verify(model):
        backward(model)


@both_kinds
@pytest.mark.parametrize(
    ("eval", "held"),
    [
        (nn.BatchNorm1d, NORM),
        ("*.norm.*", NORM),
        ([nn.BatchNorm1d, nn.Dropout], NORM | {"encoder.drop"}),
        ("*", NORM | {"encoder", "encoder.fc", "encoder.drop"}),
        ("head", set()),
    ],
)
def test_eval_takes_a_selector(build, eval, held):
    model = build()
    with as_frozen(model, "encoder", eval=eval):
        assert observe(model.train()) == (HEAD, held)
    assert observe(freeze(model, "encoder", eval=eval).train()) == (HEAD, held)
    assert observe(unfreeze(model)) == (ENCODER | HEAD, set())  # it was one freeze
    assert observe(train_only(model, "head", eval=eval).train()) == (HEAD, held)


@pytest.mark.parametrize(
    "call", [freeze, train_only, lambda *a, **k: as_frozen(*a, **k).__enter__()]
)
def test_the_selector_of_eval_must_match(model, call):
    with refused(model, "'false' matches nothing"):
        call(model, "head", eval="false")


@pytest.mark.parametrize("root", [nn.Sequential, type("Gated", (nn.Sequential, Net.__base__), {})])
@pytest.mark.parametrize("affine", [True, False])
@pytest.mark.parametrize(
    ("hold", "release"),
    [
        (lambda m: freeze(m, nn.BatchNorm1d), unfreeze),
        (lambda m: freeze(m, "0"), unfreeze),
        (lambda m: freeze(m[0][1]), lambda m: unfreeze(m[0][1])),
        (freeze_stats, unfreeze_stats),
    ],
)
def test_a_hold_passes_to_a_sync_batch_norm(root, affine, hold, release):
    model = root(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4, affine=affine)), nn.Linear(4, 1))
    before = observe(model)
    hold(model)
    held, statistics = observe(model), weights(model[0][1])
    model = nn.SyncBatchNorm.convert_sync_batchnorm(model)
    for each in (copy.deepcopy(model), model):
        assert type(each[0][1]) is nn.SyncBatchNorm
        backward(each.train())
        assert observe(each) == held
        assert_equal(weights(each[0][1]), statistics)
        release(each)
        assert observe(each) == before


def test_a_new_batch_norm_inherits_no_hold(model):
    freeze_stats(model.freeze()).encoder.norm = nn.BatchNorm1d(4)
    assert model.train().encoder.norm.training
    assert trainable(model) == {"encoder.norm.weight", "encoder.norm.bias"}


def test_a_converted_batch_norm_without_statistics_is_released():
    model = freeze(nn.Sequential(nn.BatchNorm1d(4, track_running_stats=False)))
    assert in_eval(unfreeze(nn.SyncBatchNorm.convert_sync_batchnorm(model))) == set()


def test_del_frees_a_converted_model():
    with no_collector():
        model = nn.SyncBatchNorm.convert_sync_batchnorm(Net().freeze())
        norm = weakref.ref(model.encoder.norm)
        del model
        assert norm() is None
