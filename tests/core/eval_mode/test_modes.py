import contextlib
import copy

import pytest
import torch
from hypothesis import assume, example, given
from hypothesis import strategies as st
from support.models import (
    Net,
    assert_equal,
    backward,
    both_kinds,
    container,
    in_eval,
    observe,
    refused,
    weights,
)
from torch import nn
from torch.optim import swa_utils

import freezable
from freezable import (
    FreezableError,
    FreezableModule,
    as_frozen,
    freeze,
    freeze_state,
    train_only,
    unfreeze,
)

ENCODER = {"encoder", "encoder.fc", "encoder.norm", "encoder.drop"}
HEAD = {"head", "head.fc"}


def test_frozen_batch_norm_keeps_its_statistics(model):
    before = weights(model.freeze("encoder").encoder)
    backward(model.train())
    assert_equal(weights(model.encoder), before)


@both_kinds
@pytest.mark.parametrize(
    ("call", "expected"),
    [
        (lambda m: freeze(m), ENCODER | HEAD | {""}),
        (lambda m: freeze(m, exclude="head"), ENCODER),
        (lambda m: freeze(m, exclude=nn.Dropout), ENCODER - {"encoder.drop"} | HEAD | {""}),
        (lambda m: freeze(m, "encoder.norm.weight"), set()),
        (lambda m: freeze(freeze(m, "*.norm.weight"), "*.norm.bias"), {"encoder.norm"}),
        (lambda m: freeze(freeze(m, "*.norm.weight"), "*.norm.bias", eval=False), set()),
        (lambda m: freeze(m, lambda name, p: True), {"encoder.fc", "encoder.norm", "head.fc"}),
        (lambda m: freeze(m, nn.Dropout), {"encoder.drop"}),
        (lambda m: train_only(m, "*.bias"), set()),
        (lambda m: train_only(m, "encoder.norm"), {"encoder.fc"} | HEAD),
        (lambda m: unfreeze(freeze(m), "*.norm.bias"), {"encoder.fc"} | HEAD),
        (lambda m: unfreeze(freeze(m), nn.Dropout), ENCODER - {"encoder.drop"} | HEAD | {""}),
        (lambda m: freeze(m, eval=False), set()),
    ],
)
def test_which_modules_are_held(build, call, expected):
    model = call(build())
    assert in_eval(model) == expected
    assert in_eval(model.eval()) == ENCODER | HEAD | {""}
    assert in_eval(model.train()) == expected


def test_modules_without_parameters():
    model = nn.Sequential(
        nn.Linear(1, 1), nn.BatchNorm1d(1, affine=False), nn.Sequential(nn.Dropout())
    )
    assert in_eval(train_only(model, "*.bias")) == {"1"}
    assert in_eval(freeze(nn.Sequential(nn.Dropout()))) == {"", "0"}


def test_undoing_a_lapsed_claim_leaves_an_earlier_one(model):
    model.freeze(nn.Dropout).freeze(exclude="*.bias").unfreeze(exclude="*.bias")
    assert in_eval(model.train()) == {"encoder.drop"}


@both_kinds
def test_train_on_any_ancestor_leaves_a_frozen_part_alone(build):
    model = build()
    outer = nn.Sequential(container(model=model))
    freeze(model, "encoder")
    for module in (model.encoder, model, outer):
        assert module.train() is module
        assert in_eval(model) == ENCODER


@both_kinds
@pytest.mark.parametrize("shared_first", [True, False])
def test_a_parent_that_the_freeze_never_saw(build, shared_first):
    teacher = build()
    if not shared_first:
        freeze(teacher)
    student = nn.Sequential(teacher.encoder.norm, nn.Linear(4, 1))
    if shared_first:
        freeze(teacher)
    assert in_eval(student.train()) == {"0"}


def test_a_parent_follows_at_its_next_train():
    attention = nn.MultiheadAttention(4, 1)
    freeze(attention, "in_proj_*")
    freeze(attention.out_proj)
    assert (
        in_eval(copy.deepcopy(attention).train()) == in_eval(attention.train()) == {"", "out_proj"}
    )
    unfreeze(attention.out_proj)
    assert in_eval(attention) == {""}
    assert in_eval(attention.train()) == set()


@both_kinds
def test_the_mode_that_a_module_returns_to(build):
    everything = ENCODER | HEAD | {""}
    assert in_eval(unfreeze(freeze(build().eval()))) == everything
    assert in_eval(unfreeze(freeze(build().eval()).train())) == set()
    assert in_eval(unfreeze(freeze(build()).eval())) == set()
    assert observe(unfreeze(freeze(build()), "head")) == observe(freeze(build(), exclude="head"))


def test_eval_false_neither_changes_nor_restores_modes(model):
    with model.as_frozen(eval=False):
        assert in_eval(model) == set()
        model.encoder.eval()
    assert in_eval(model) == ENCODER
    assert in_eval(model.freeze(eval=False).train().unfreeze()) == set()


def test_train_checks_its_argument_as_torch_does(model):
    for module in (model.freeze(), model.encoder.fc):
        with pytest.raises(ValueError, match="expected to be boolean"):
            module.train("yes")


def listener(base):
    class Listener(base):
        def __init__(self, child=None):
            super().__init__()
            self.fc, self.child, self.calls = nn.Linear(1, 1), child, []

        def train(self, mode=True):
            self.calls.append(mode)
            return super().train(mode)

    return Listener


bases = pytest.mark.parametrize("base", [nn.Module, FreezableModule])


@bases
@pytest.mark.parametrize("parent", [nn.Module, FreezableModule])
def test_an_override_hears_of_each_real_change(base, parent):
    inner = listener(base)()
    outer, model = listener(base)(inner), parent()
    model.outer, model.head = outer, nn.PReLU()
    freeze(model, "outer")
    model.train().eval().train()
    outer.train()
    assert outer.calls == inner.calls == [False]
    unfreeze(model)
    with as_frozen(model):
        model.train()
    model.eval()
    assert outer.calls == inner.calls == [False, True, False, True, False]


@bases
def test_telling_an_override_leaves_its_children_alone(base):
    model = listener(base)(nn.Dropout())
    model.fc.eval()
    assert in_eval(freeze(model, exclude=nn.Dropout)) == {"", "fc"}
    assert in_eval(unfreeze(model)) == {"fc"}


@bases
@pytest.mark.parametrize("target", [(), ("fc",)])
def test_an_override_that_freezes_does_not_recurse(base, target):
    class SelfFreezing(listener(base)):
        def train(self, mode=True):
            super().train(mode)
            return train_only(self, "child") if target else freeze(self, eval=True)

    model = SelfFreezing(nn.PReLU())
    if base is nn.Module and not target:  # the first call is unseen, so it is told once more
        with pytest.warns(UserWarning, match="Freezes stack"):
            model.train()
    else:
        model.train()
    with as_frozen(model):
        pass
    assert len(model.calls) <= 3
    assert "fc" in in_eval(model.train())


@bases
def test_an_override_with_options_of_its_own(base):
    class Detector(base):
        def train(self, mode=True, note=None):
            self.note = note
            return super().train(mode)

    model = Detector()
    model.norm = nn.BatchNorm1d(1)
    freeze(model).train(True, note="heard")
    assert (model.note, in_eval(model)) == ("heard", {"", "norm"})


@both_kinds
def test_an_instance_level_train_is_kept(build):
    model, calls = build(), []
    model.head.train = own = lambda mode=True: calls.append(mode)
    freeze(model).train()
    assert not model.head.training
    unfreeze(model)
    assert (model.head.train, calls, model.head.training) == (own, [False, True], True)


def test_a_scripted_part(model):
    model.encoder = torch.jit.script(model.encoder)
    assert in_eval(model.freeze("encoder").train()) == ENCODER
    assert observe(model.unfreeze()) == observe(Net())


def transformer():
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, 0.0, batch_first=True), 3)


@pytest.mark.parametrize(
    "call",
    [
        lambda m: freeze(m, "layers.[01]"),
        lambda m: freeze(m, "layers.[01]").train(),
        lambda m: freeze(m.layers[0]),
        lambda m: freeze(m.layers[:2]),
        lambda m: train_only(m, "layers.2"),
        lambda m: unfreeze(freeze(m), "layers.2"),
        lambda m: unfreeze(freeze(m).layers[2].linear1),
        lambda m: as_frozen(m.layers[0]).__enter__(),
    ],
)
def test_the_first_layers_of_a_transformer_with_a_padding_mask(call):
    model, x = transformer(), torch.randn(2, 3, 8)
    twin, mask = copy.deepcopy(model), torch.tensor([[False, False, True], [False] * 3])
    call(model)
    for encoder in (model, twin):
        encoder(x, src_key_padding_mask=mask)[..., 0].sum().backward()
    torch.testing.assert_close(
        model.layers[2].linear1.weight.grad, twin.layers[2].linear1.weight.grad
    )
    assert not model.layers[0].dropout.training


def test_a_wholly_frozen_transformer_is_wholly_in_eval_mode():
    model = freeze(transformer())
    model.layers.train()
    assert not any(module.training for module in model.modules())


def test_an_override_that_never_trains_has_the_last_word():
    class AlwaysEval(nn.Linear):
        def train(self, mode=True):
            return super().train(False)

    assert not unfreeze(freeze(AlwaysEval(1, 1).eval()).train()).training


def test_a_freeze_that_an_override_rejects_is_taken_back():
    exported = torch.export.export(nn.Linear(1, 1), (torch.ones(1),)).module()
    with refused(exported, None, NotImplementedError):
        freeze(exported)
    assert observe(freeze(exported, eval=False)) == (set(), set())


@pytest.mark.parametrize("call", [freeze, lambda model: train_only(model, "first")])
def test_a_rejected_call_keeps_earlier_freezes_and_gradients(call):
    class Picky(nn.Linear):
        def train(self, mode=True):
            if not mode and self.out_features > 1:
                raise NotImplementedError
            return super().train(mode)

    model = container(first=Picky(1, 1), fc=nn.Linear(1, 1), last=Picky(1, 2))
    freeze(model, "first")
    grad = model.fc.bias.grad = torch.ones(1)
    before = freeze_state(model)
    with refused(model, None, NotImplementedError):
        call(model)
    assert freeze_state(model) == before
    assert model.fc.bias.grad is grad
    assert in_eval(unfreeze(model)) == set()


def test_a_mode_written_by_hand_is_put_right_by_the_next_call(model):
    model.freeze("encoder").encoder.norm.training = True
    assert not model.freeze("head").encoder.norm.training


def test_an_override_that_freezes_a_child_while_it_is_told():
    class Thrifty(nn.Sequential):
        def train(self, mode=True):
            super().train(mode)
            return self if mode else freeze(self, "1")

    model = Thrifty(nn.PReLU(), nn.Dropout())
    with as_frozen(model, exclude="1"):
        pass
    assert in_eval(model) == in_eval(model.train()) == {"1"}
    assert "train" not in vars(unfreeze(model)[1])


def test_a_new_parent_of_frozen_layers_leaves_their_dropout_off():
    frozen = freeze(nn.Sequential(nn.Linear(1, 1), nn.Dropout(), nn.Linear(1, 1)))
    model = nn.Sequential(*list(frozen.children())[:-1], nn.Linear(1, 2))
    assert in_eval(train_only(model, "2").train()) == {"0", "1"}
    assert in_eval(freeze(model, "2.bias").train()) == {"0", "1"}
    assert in_eval(unfreeze(model, "2.bias").train()) == {"0", "1"}


SELECTORS = ["encoder", "head", "*.bias", "*.norm", "*.fc", "*", nn.Dropout, nn.BatchNorm1d]
stages = st.tuples(
    st.sampled_from(SELECTORS), st.lists(st.sampled_from(SELECTORS), max_size=1), st.booleans()
)


@both_kinds
@given(st.booleans(), st.lists(stages, max_size=3), stages)
@example(True, [], ("encoder", [nn.Dropout], True))
def test_train_only_gives_one_state_whatever_came_before(build, frozen, history, last):
    def apply(model, stage):
        with contextlib.suppress(FreezableError):
            return train_only(model, stage[0], exclude=stage[1], eval=stage[2])

    fresh, used = apply(build(), last), freeze(build()) if frozen else build()
    assume(fresh is not None)
    for stage in (*history, last):
        apply(used, stage)
    assert freeze_state(used) == freeze_state(fresh)
    assert observe(used) == observe(fresh)
    assert observe(used.train()) == observe(fresh.train())


@pytest.mark.parametrize("momentum", [0.1, None])
@pytest.mark.parametrize("hold", [freezable.freeze, freezable.freeze_stats])
@pytest.mark.parametrize("parametrized", [False, True])
def test_update_bn_gathers_the_statistics_that_it_has_reset(momentum, hold, parametrized):
    model = nn.Sequential(nn.BatchNorm1d(2, momentum=momentum), nn.Linear(2, 1))
    if parametrized:  # such a module has a `__deepcopy__` of its own
        nn.utils.parametrize.register_parametrization(model[0], "weight", nn.Softplus())
    data = [torch.randn(8, 2) + 5 for _ in range(3)]
    model(data[0])
    loop, averaged = copy.deepcopy(model), swa_utils.AveragedModel(hold(model, "0"))
    for one in (loop, averaged):
        swa_utils.update_bn(data, one)
    averaged(data[0] + 100)  # it is held again
    assert_equal(weights(averaged.module), weights(loop))


@pytest.mark.parametrize("momentum", [0.1, None])
def test_update_bn_inside_a_block_gathers_the_statistics_too(momentum):
    model = nn.Sequential(nn.BatchNorm1d(2, momentum=momentum), nn.Linear(2, 1))
    data = [torch.randn(8, 2) + 5 for _ in range(3)]
    model(data[0])
    swa_utils.update_bn(data, loop := copy.deepcopy(model))
    with freezable.as_frozen(model):
        swa_utils.update_bn(data, model)
        model(data[0] + 100)  # it is held again
    assert_equal(weights(model), weights(loop))
    assert model[0].training


@pytest.mark.parametrize("clone", [lambda model: model, copy.copy, copy.deepcopy])
def test_a_new_cumulative_batch_norm_is_not_taken_for_one_that_was_reset(clone):
    norm = clone(freezable.freeze(nn.BatchNorm1d(2, momentum=None))).train()
    norm(torch.randn(8, 2))
    assert not norm.running_mean.any()


def test_a_reset_alone_does_not_end_the_hold():
    norm = freezable.freeze(nn.BatchNorm1d(2))
    norm.reset_parameters()
    norm.train()(torch.randn(8, 2))
    assert not norm.running_mean.any()
    assert "forward" not in vars(norm)


def test_loading_fresh_statistics_is_not_taken_for_update_bn():
    norm = freezable.freeze(nn.BatchNorm1d(2, momentum=None))
    norm.load_state_dict(nn.BatchNorm1d(2).state_dict())
    norm.train()(torch.randn(8, 2) + 5)
    assert not norm.running_mean.any()


@both_kinds
@pytest.mark.parametrize("release", [unfreeze, lambda model: train_only(model, "*")])
def test_what_is_released_in_a_model_in_eval_mode_stays_in_it(build, release):
    model = release(freeze(build(), "encoder").train().eval())
    assert in_eval(model) == ENCODER | HEAD | {""}
    assert in_eval(model.train()) == set()


@pytest.mark.parametrize(
    "release",
    [
        lambda model: unfreeze(model, "encoder", partial=False),
        lambda model: train_only(model, "encoder", partial=False),
        lambda model: freezable.FreezeSchedule({0: "encoder"}).apply(model, 0),
        lambda model: unfreeze(model.encoder),
    ],
)
def test_other_releases_in_a_model_in_eval_mode_train(model, release):
    release(model.freeze("encoder").eval())
    assert in_eval(model.encoder) == set()


def test_a_release_under_a_block_stays_in_eval_mode_after_the_block(model):
    with model.freeze("encoder").eval().as_frozen("encoder"):
        model.unfreeze()
    assert in_eval(model) == ENCODER | HEAD | {""}
