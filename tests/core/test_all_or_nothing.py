"""An exception at any point of any call leaves the model as it was."""

import contextlib
import copy
import itertools
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.models import (
    Doubling,
    Net,
    both_kinds,
    container,
    interrupted,
    observe,
    plain_net,
    refused,
)
from torch import nn

import freezable
from freezable import (
    FreezableError,
    FreezeSchedule,
    as_frozen,
    freeze,
    freeze_state,
    freeze_stats,
    load_freeze_state,
    train_only,
    unfreeze,
    unfreeze_stats,
)


def build_with_everything(build):
    model = build(tied=True)
    model.own, model.rnn = Doubling(1, 1), nn.GRU(1, 1)
    for param in model.parameters():
        param.grad = torch.ones_like(param)
    return model


def everything_about(model):
    return (
        observe(model),
        freeze_state(model),
        model.own.factor,
        [None if p.grad is None else p.grad.tolist() for p in model.parameters()],
        [list(p._post_accumulate_grad_hooks or ()) for p in model.parameters()],
        [(set(m._forward_pre_hooks), "train" in vars(m)) for m in model.modules()],
    )


def load_a_frozen_state(model):
    twin = freeze(freeze(copy.deepcopy(model), "own"), "rnn.bias_ih_l0[:1]", eval=False)
    state = freeze_state(twin)
    return lambda: load_freeze_state(model, state)


def apply_a_late_stage(model):
    schedule = FreezeSchedule({0: "head.fc.bias", 1: "own"})
    return lambda: schedule.apply(model, 1)


CALLS = {
    "freeze": lambda m: lambda: freeze(m),
    "freeze a part": lambda m: lambda: freeze(m.own),
    "freeze rows": lambda m: lambda: freeze(m, "encoder.norm.weight[:2]"),
    "unfreeze": lambda m: lambda: unfreeze(m),
    "unfreeze all": lambda m: lambda: unfreeze(m, partial=False),
    "train_only": lambda m: lambda: train_only(m, "rnn", eval="own"),
    "freeze_stats": lambda m: lambda: freeze_stats(m),
    "unfreeze_stats": lambda m: lambda: unfreeze_stats(m),
    "load_freeze_state": load_a_frozen_state,
    "schedule": apply_a_late_stage,
}


@pytest.mark.filterwarnings("ignore:This line has frozen")
@pytest.mark.parametrize("last", CALLS)
@settings(max_examples=5)
@given(
    build=st.sampled_from([Net, plain_net]),
    history=st.lists(st.sampled_from(list(CALLS)), max_size=3),
    offset=st.integers(0, 10),
)
def test_a_ctrl_c_anywhere(last, build, history, offset):
    model, twin = build_with_everything(build), build_with_everything(build)
    for each, name in itertools.product((model, twin), history):
        with contextlib.suppress(FreezableError):
            CALLS[name](each)()
    call, before = CALLS[last](model), everything_about(model)
    with contextlib.suppress(FreezableError):
        for at in itertools.count(offset, 11 if last != "schedule" else 47):
            if not interrupted(call, at):
                break
            assert everything_about(model) == before, at
    with contextlib.suppress(FreezableError):
        CALLS[last](twin)()
    assert everything_about(model) == everything_about(twin)


class Refusing(Doubling):
    refuses = None

    def train(self, mode=True):
        if mode is self.refuses:
            raise NotImplementedError
        return super().train(mode)


@both_kinds
@pytest.mark.parametrize(
    "name", ["freeze", "unfreeze", "unfreeze all", "load_freeze_state", "schedule"]
)
def test_a_train_that_raises(build, name):
    model = build_with_everything(build)
    model.last = container(first=Doubling(1, 1), refusing=Refusing(1, 1), third=Doubling(1, 1))
    if is_release := name.startswith("unfreeze"):
        freeze(model)
    call = CALLS[name](model)
    if name == "load_freeze_state":
        state = freeze_state(freeze(copy.deepcopy(model)))
        call = lambda: load_freeze_state(model, state)  # noqa: E731
    model.last.refusing.refuses = is_release
    before = everything_about(model), [layer.factor for layer in model.last.children()]
    with pytest.raises(NotImplementedError):
        call()
    assert (everything_about(model), [layer.factor for layer in model.last.children()]) == before


def test_a_refused_stage_changes_nothing(model):
    schedule, before = FreezeSchedule({0: "optional:adapter", 1: "head"}), freeze_state(model)
    with pytest.raises(FreezableError, match="nothing trainable"):
        schedule.apply(model, 0)
    assert freeze_state(model) == before
    assert schedule.apply(model, 1)


def test_a_warning_that_is_an_error_changes_nothing():
    model = container(a=nn.Linear(2, 2), b=nn.Linear(2, 2))
    model.b.weight = nn.Parameter(model.a.weight.data)
    with pytest.raises(freezable.FreezableWarning, match="shares memory"):
        freeze(model, "a")
    assert freezable.num_frozen(model) == 0


def freeze_in_another_thread(*_, **__):
    thread = threading.Thread(target=freeze, args=[nn.PReLU()], daemon=True)
    thread.start()
    thread.join(10)
    assert not thread.is_alive()
    return True


class Threaded(nn.Linear):
    def train(self, mode=True):
        freeze_in_another_thread()
        return super().train(mode)


@both_kinds
def test_no_code_of_the_user_runs_under_the_lock(build):
    model = build(tied=True)
    model.threaded = Threaded(1, 1)
    for call in (freeze, unfreeze, lambda m: as_frozen(m)(m.train)(), lambda m: m.eval().train()):
        call(model)
    unfreeze(freeze(model.eval(), freeze_in_another_thread), partial=False)
    FreezeSchedule({0: freeze_in_another_thread}).apply(model, 0)
    with as_frozen(model, freeze_in_another_thread):
        copy.deepcopy(model)
    with warnings.catch_warnings():
        warnings.simplefilter("always")
        warnings.showwarning = freeze_in_another_thread
        freeze(model, "head")  # it warns of the tie
    assert not model.head.training


def test_threads_share_a_module_that_has_its_own_train():
    model = container(own=Doubling(1, 1), fc=nn.Linear(1, 1))

    def work(part):
        for _ in range(30):
            with as_frozen(part):
                pass

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(3) as pool:
            for _ in range(30):
                list(pool.map(work, [model, model, model.own]))
                assert (observe(model)[1], model.own.factor) == (set(), 1.0)
    finally:
        sys.setswitchinterval(interval)


def test_a_refusal_in_a_block_does_not_hold_the_other_owner_of_a_tie():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model[1].weight = model[0].weight
    freeze(model[1], "bias")
    with as_frozen(model[0]), refused(model, "nothing to undo"):
        unfreeze(model, "0.bias")


def test_every_block_of_a_list_ends_though_each_train_raises():
    models = [Refusing(1, 1) for _ in range(3)]
    for model in models:
        model.refuses = True
    with pytest.raises(NotImplementedError), as_frozen(models):
        pass
    assert [freezable.num_frozen(model) for model in models] == [0, 0, 0]
