import re

import pytest
import torch
from support.models import (
    ENCODER,
    HEAD,
    Net,
    backward,
    both_kinds,
    in_eval,
    observe,
    refused,
    trainable,
)
from torch import nn

import freezable
from freezable import FreezableError, FreezableWarning, as_frozen, freeze, train_only, unfreeze

BOTH = ENCODER | HEAD


@both_kinds
@pytest.mark.parametrize(
    ("calls", "expected"),
    [
        ("freeze(encoder); freeze(model); unfreeze(model)", HEAD),
        ("freeze(model); unfreeze(head)", HEAD),
        ("freeze(encoder); freeze(model); unfreeze(encoder)", set()),
        ("freeze(encoder); freeze(model); unfreeze(encoder); unfreeze(model)", BOTH),
        ("freeze(model)\nfreeze(model); unfreeze(model)", set()),
        ("freeze(model)\nfreeze(model); unfreeze(model); unfreeze(model)", BOTH),
        ("freeze(model, 'encoder'); freeze(model, 'head'); unfreeze(model)", BOTH),
        ("freeze(encoder); freeze(model, 'head'); unfreeze(model)", HEAD),
        ("freeze(encoder); unfreeze(model, 'encoder')", BOTH),
        ("freeze(encoder); train_only(model, '*.bias')", {"head.fc.bias"}),
        ("encoder.requires_grad_(False); freeze(model); unfreeze(model)", HEAD),
        ("with as_frozen(model): freeze(encoder)", HEAD),
        (
            "freeze(encoder)\n"
            "with as_frozen(model): unfreeze(encoder); assert not trainable(model)",
            BOTH,
        ),
    ],
)
def test_nested_freezes(build, calls, expected):
    model = build()
    names = {"model": model, "encoder": model.encoder, "head": model.head}
    exec(calls, {**globals(), "as_frozen": as_frozen, **names})
    assert trainable(model) == expected


@both_kinds
def test_a_tied_weight_waits_for_both_owners(build):
    model = build(tied=True)
    freeze(model.encoder)
    freeze(model.head)
    unfreeze(model.encoder)
    assert trainable(model) == ENCODER - {"encoder.fc.weight"}
    unfreeze(model.head)
    assert trainable(model) == BOTH


def test_momentum_and_decay_do_not_move_a_frozen_parameter(model):
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.1)
    backward(model)
    optimizer.step()
    before = model.freeze("head").head.fc.weight.clone()
    optimizer.zero_grad(set_to_none=False)
    backward(model)
    optimizer.step()
    assert torch.equal(model.head.fc.weight, before)


@both_kinds
@pytest.mark.parametrize("selector", [(), ("encoder",), ("*.bias",), (nn.Dropout,), ([],)])
def test_unfreeze_restores_every_flag_and_mode(build, selector):
    model = build()
    model.encoder.norm.eval().bias.requires_grad_(False)
    before = observe(model)
    assert unfreeze(freeze(model, *selector), *selector) is model
    assert observe(model) == before


@pytest.mark.parametrize(
    ("selector", "released"),
    [
        (lambda m: "encoder", ENCODER),
        (lambda m: "enc?der", ENCODER),
        (lambda m: m.encoder, ENCODER),
        (lambda m: "encoder.*.bias", {"encoder.fc.bias", "encoder.norm.bias"}),
        (lambda m: m.encoder.fc.bias, {"encoder.fc.bias"}),
        (lambda m: ["encoder.fc.bias", "*.weight"], {"encoder.fc.bias"}),
        (lambda m: "enc*", set()),
        (lambda m: "*.bias", set()),
        (lambda m: m, set()),
        (lambda m: nn.Linear, set()),
        (lambda m: re.compile("encoder"), set()),
        (lambda m: lambda name, p: True, set()),
    ],
)
@pytest.mark.parametrize("call", [unfreeze, train_only])
def test_a_submodules_own_freeze_yields_only_to_its_name(model, call, selector, released):
    model.encoder.freeze()
    model.freeze("head")
    call(model, ["head", selector(model)] if call is unfreeze or released else ["head", "*"])
    assert trainable(model) == HEAD | released


def test_naming_a_parent_does_not_reach_a_freeze_further_down(model):
    freeze(model.encoder.norm)
    model.freeze().unfreeze("encoder")
    assert trainable(model) == {"encoder.fc.weight", "encoder.fc.bias"}


def test_unfreeze_with_nothing_to_undo_says_why(model):
    with refused(model, "nothing in this selection is frozen.*partial=False"):
        model.unfreeze()
    with model.as_frozen(), refused(model, r"only an as_frozen\(\) block"):
        model.unfreeze()
    model.head.requires_grad_(False)
    with refused(model, "'head.fc.bias' had requires_grad switched off by hand.*partial=False"):
        model.unfreeze()
    model.encoder.freeze()
    with refused(model, r"called on 'encoder' directly.*unfreeze\('encoder'\).*partial=False"):
        model.unfreeze()


@pytest.mark.parametrize("call", [lambda m: m.unfreeze(partial=False), lambda m: m.unfreeze(False)])
def test_a_full_unfreeze(model, call):
    model.codes = nn.Parameter(torch.zeros(2, dtype=torch.int8), requires_grad=False)
    model.head.requires_grad_(False)
    model.encoder.freeze()
    model.eval().freeze()
    assert observe(call(model)) == (BOTH, set())
    with refused(model, "nothing to undo"):
        model.unfreeze(True)


def test_a_full_unfreeze_keeps_to_its_selection(model):
    model.eval().freeze().unfreeze("head", partial=False)
    assert trainable(model) == HEAD
    assert [name for name, part in model.named_modules() if part.training] == ["head", "head.fc"]


def test_parameters_that_can_no_longer_be_switched_on(model):
    model.freeze()
    model.head.fc.weight.data = model.head.fc.weight.data.to(torch.int8)
    assert trainable(model.unfreeze()) == BOTH - {"head.fc.weight"}
    with torch.inference_mode():
        made_for_inference = Net()
    with made_for_inference.as_frozen():
        pass
    assert trainable(made_for_inference.freeze().unfreeze()) == BOTH
    assert trainable(made_for_inference.requires_grad_(False).unfreeze(False)) == set()


def test_train_only_states_the_end_result(model):
    model.freeze()
    model.freeze("head").train_only("head")
    assert observe(model) == observe(Net().freeze(exclude="head"))
    assert trainable(model.train_only("encoder", exclude="*.norm")) == {
        "encoder.fc.weight",
        "encoder.fc.bias",
    }
    assert observe(model.unfreeze()) == (BOTH, set())


def test_repeating_train_only_changes_nothing(model):
    backward(model.train_only("head"))
    state, grad = freezable.freeze_state(model), model.head.fc.weight.grad
    for _ in range(3):
        model.train_only("head")
    assert freezable.freeze_state(model) == state
    assert model.head.fc.weight.grad is grad


def test_train_only_leaves_flags_that_were_set_by_hand(model):
    model.head.fc.bias.requires_grad_(False)
    assert trainable(model.train_only("head")) == {"head.fc.weight"}
    assert trainable(model.train_only(model.head.parameters())) == {"head.fc.weight"}


def test_train_only_refusals(model):
    with refused(model, "needs a selector"):
        model.train_only(exclude="head")
    for selector in ([], nn.Dropout, ["head", "encoder.drop"]):
        with refused(model, "nothing trainable in .* it picks no parameter"):
            model.train_only("head", selector)
    model.encoder.freeze()
    with refused(model, r"nothing trainable in BatchNorm1d.*train_only\('encoder'\)"):
        model.train_only("head", nn.BatchNorm1d)
    model.head.requires_grad_(False)
    with refused(model, "nothing trainable in 'head'.*by hand"):
        model.train_only("head")


def test_a_freeze_at_the_top_of_every_epoch_gets_one_warning(model):
    def loop():
        for _ in range(5):
            model.freeze("encoder")

    with pytest.warns(FreezableWarning, match="Freezes stack.*train_only.*as_frozen") as caught:
        loop()
    assert [warning.filename for warning in caught] == [__file__]


def test_loops_that_deserve_no_warning(model):
    for _ in range(3):
        model.freeze().unfreeze()
    for name in ("encoder", "head"):
        model.freeze(name)
    for part in (model.encoder, model):
        part.freeze()
    assert trainable(model) == set()


def test_a_flag_switched_on_by_hand_stays_on(model):
    model.head.fc.bias.requires_grad_(False)
    model.freeze()
    model.freeze("head")
    model.head.fc.bias.requires_grad_(True)
    assert trainable(model.train().unfreeze("head")) == {"head.fc.bias"}
    assert trainable(model.unfreeze()) == BOTH


def test_a_new_submodule_inherits_no_freeze(model):
    model.freeze()
    model.head = nn.Linear(4, 2)
    model.head.bias.requires_grad_(False)
    assert observe(model.train()) == ({"head.weight"}, in_eval(Net().freeze("encoder")))
    assert trainable(model.unfreeze()) == ENCODER | {"head.weight"}


@pytest.mark.parametrize("call", [freeze, train_only, as_frozen])
def test_eval_is_a_bool(model, call):
    with refused(model, "`eval` must be bool, not int", TypeError):
        call(model, "head", eval=1)


def test_lasting_calls_inside_functional_call_are_refused(model):
    model.forward = lambda: model.freeze()
    tensors = {name: p * 1 for name, p in model.named_parameters()}
    with pytest.raises(FreezableError, match="functional_call. Make this call outside"):
        torch.func.functional_call(model, tensors, ())


def test_only_the_middle_of_a_conv_net_trains():
    class ConvNet(freezable.FreezableModule):
        def __init__(self):
            super().__init__()
            for number in (1, 2, 3, 4, 5, 10):
                self.add_module(f"conv{number}", nn.Conv2d(2, 2, 3, padding=1))
            self.fc1, self.fc2 = nn.Linear(32, 8), nn.Linear(8, 2)

        def forward(self, x):
            for conv in list(self.children())[:6]:
                x = conv(x).tanh()
            return self.fc2(self.fc1(x.flatten(1)).tanh())

    model = ConvNet().freeze("conv1", "conv2", "conv3", "fc1", "fc2")
    before = {name: p.clone() for name, p in model.named_parameters()}
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=0.1)
    backward(model, torch.randn(3, 2, 4, 4))
    optimizer.step()
    moved = {name for name, p in model.named_parameters() if not torch.equal(p, before[name])}
    assert {name.split(".")[0] for name in moved} == {"conv4", "conv5", "conv10"}
    assert model.conv4.weight.grad.abs().sum() > 0


def test_a_refusal_does_not_blame_a_freeze_that_the_selector_names(model):
    model.encoder.fc.requires_grad_(False)
    model.encoder.freeze()
    with refused(model, "'encoder.fc.bias' had requires_grad switched off by hand"):
        model.train_only("encoder.fc")


def sharing_a_layer():
    reference, policy = (nn.Sequential(nn.BatchNorm1d(1), nn.Linear(1, 1)) for _ in range(2))
    reference[0] = policy[0]
    return freezable.freeze(reference), policy


@pytest.mark.parametrize(
    "call",
    [
        lambda m: freezable.train_only(m, "*"),
        lambda m: freezable.FreezeSchedule({0: "*"}).apply(m, 0),
    ],
)
def test_a_layer_that_another_model_has_frozen_stays_frozen(call):
    reference, policy = sharing_a_layer()
    with pytest.warns(FreezableWarning, match="'0.weight', '0.bias' stay frozen") as caught:
        call(policy)
    assert len(caught) == 1
    assert (trainable(policy.train()), policy[0].training) == ({"1.weight", "1.bias"}, False)
    assert freezable.num_frozen(freezable.unfreeze(reference)) == 0


def test_a_layer_that_another_model_froze_trains_if_it_is_named_or_that_model_is_gone():
    reference, policy = sharing_a_layer()
    with refused(policy, "another model has frozen it too"):
        freezable.train_only(policy, nn.BatchNorm1d)
    assert trainable(freezable.train_only(policy, "0")) == {"0.weight", "0.bias"}
    reference, policy = sharing_a_layer()
    del reference
    assert freezable.num_frozen(freezable.train_only(policy, "*")) == 0


def test_entries_of_a_tied_weight_get_no_warning():
    model = freezable.train_only(Net(tied=True), "encoder.fc.weight[2:]")
    assert model.num_trainable == 8


def test_dropout_that_train_only_excluded_stays_off_through_a_freeze_and_its_undoing():
    model = nn.Sequential(nn.Linear(2, 2), nn.Sequential(nn.Linear(2, 2), nn.Dropout()))
    freezable.train_only(model, "*", exclude=nn.Dropout)
    freezable.unfreeze(freezable.freeze(model))
    assert [module.training for module in model.train().modules()] == [True] * 4 + [False]
