"""Frozen parameters under an optimizer that does not skip those with no gradient."""

import copy

import pytest
import torch
from support.models import assert_equal, weights
from support.optimizers import SkipsMissing, TakesMissingForZeros
from torch import nn
from torch.overrides import has_torch_function

from freezable import FreezeSchedule, Rotation, freeze, param_groups


def stack():
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(3, 3) for _ in range(3)))


def backward(model):
    model.zero_grad()
    model(torch.ones(2, 3)).square().sum().backward()


def test_stages_over_param_groups_train_as_if_the_optimizer_skipped_what_is_frozen():
    def train(make):
        model, schedule = stack(), FreezeSchedule({0: "2", 2: "1, 2", 4: "0"})
        optimizer = make(param_groups(model))
        for step in range(6):
            schedule.apply(model, step)
            backward(model)
            optimizer.step()
            assert all((p.grad is not None) == p.requires_grad for p in model.parameters())
        return weights(model)

    assert_equal(train(TakesMissingForZeros), train(SkipsMissing))


def test_a_rotation_moves_and_keeps_state_for_only_its_turn():
    def train(make):
        model, rotation = stack(), Rotation("0, 1, 2", every=2)
        optimizer = make(model.parameters())
        for step in range(8):
            rotation.apply(model, step, optimizer)
            optimizer.step(lambda: backward(model))
            assert set(optimizer.state) == {p for p in model.parameters() if p.requires_grad}
        return weights(model)

    assert_equal(train(TakesMissingForZeros), train(SkipsMissing))


def subtract_from_data(param):
    param.data -= 1


WRITES = {
    "in place": lambda p: p.mul_(0.5).sub_(1),
    "through data": lambda p: p.data.sub_(1),
    "through views": lambda p: p.detach().view(-1)[1:].sub_(1),
    "with an operator": subtract_from_data,
    "by assigning data": lambda p: setattr(p, "data", p.data - 1),
    "by index": lambda p: p.__setitem__(0, 7.0),
    "with out": lambda p: torch.sub(p, 1, out=p),
    "with foreach": lambda p: torch._foreach_sub_([p], 1),
    "in a tuple": lambda p: torch._foreach_sub_((p,), 1),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_every_kind_of_write_reaches_only_what_trains(write):
    class Writer(TakesMissingForZeros):
        def step_one(self, param, lr):
            write(param)

    model = freeze(stack(), "0")
    model[1].requires_grad_(False)
    expected, optimizer = copy.deepcopy(model), Writer(param_groups(model))
    for _ in range(2):
        optimizer.step()
        Writer(expected[2].parameters()).step()
    assert_equal(weights(model), weights(expected))
    assert not torch.equal(model[2].weight, stack()[2].weight)


def test_an_optimizer_that_skips_them_is_watched_once_for_each_new_freeze():
    watched = []

    class Observer(SkipsMissing):
        def step(self):
            watched.append(has_torch_function([torch.ones(1)]))

    model = stack()
    optimizer = Observer(param_groups(model))
    for part in ([], "0", [], "1", []):
        freeze(model, part)
        optimizer.step()
    assert watched == [False, True, False, True, False]


def test_a_subclass_that_calls_the_step_of_its_base():
    class Subclass(TakesMissingForZeros):
        def step(self):
            super().step()

    model = freeze(stack(), "0")
    TakesMissingForZeros(model.parameters())  # which makes torch wrap the base's step too
    optimizer = Subclass(param_groups(model))
    for _ in range(3):
        optimizer.step()
    assert_equal(weights(model[0]), weights(stack()[0]))


def test_a_closure_may_write_to_a_frozen_parameter_and_release_one():
    model = freeze(stack(), "0, 1")
    optimizer = TakesMissingForZeros(param_groups(model))

    def closure():
        model[0].bias.detach().fill_(1)
        model[1].requires_grad_(True)
        backward(model)

    optimizer.step(closure=closure)
    assert_equal(model[0].bias, torch.ones(3))
    assert not torch.equal(model[1].weight, stack()[1].weight)


def test_an_optimizer_that_the_user_gave_a_frozen_model_may_write_to_it():
    class Averager(TakesMissingForZeros):
        def step_one(self, param, lr):
            param.fill_(1)

    student, teacher = stack(), freeze(stack())
    param_groups(student)
    Averager(teacher.parameters()).step()
    assert_equal(teacher[0].bias, torch.ones(3))


def test_a_step_that_raises_leaves_nothing_behind():
    class Failing(TakesMissingForZeros):
        def step_one(self, param, lr):
            super().step_one(param, lr)
            raise KeyboardInterrupt

    model = freeze(stack(), "0")
    with pytest.raises(KeyboardInterrupt):
        Failing(param_groups(model)).step()
    assert_equal(weights(model), weights(stack()))
    assert model[0].weight.grad is None
    assert not has_torch_function([torch.ones(1)])


@pytest.mark.slow
@pytest.mark.parametrize("whole", [False, True])
def test_a_step_that_is_compiled_whole_or_in_part(whole):
    halve = torch.compile(lambda tensor: tensor / 2, backend="eager", fullgraph=True)

    class Compiled(TakesMissingForZeros):
        def step_one(self, param, lr):
            param.copy_(halve(param))

    model = freeze(stack(), "0")
    step = Compiled(param_groups(model)).step
    step = torch.compile(step, backend="eager") if whole else step
    step()
    step()
    assert_equal(model[0].weight, stack()[0].weight)
    assert_equal(model[1].weight, stack()[1].weight / 4)
