"""Freezes through copying, pickling and everything else that rebuilds a model."""

import copy
import pickle
import weakref

import pytest
import torch
from support.models import (
    ENCODER,
    HEAD,
    Net,
    both_kinds,
    container,
    copiers,
    in_eval,
    no_collector,
    observe,
    swapping_tensors,
    through_torch_save,
    trainable,
)
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

from freezable import FreezableError, as_frozen, freeze, unfreeze


def test_freezing_replaces_and_adds_nothing(model):
    def identities():
        parts = [(id(m), type(m), m.forward, len(m._forward_pre_hooks)) for m in model.modules()]
        return parts, list(map(id, model.parameters())), list(model.state_dict())

    before = identities()
    model.freeze()
    assert identities() == before
    assert all(vars(p) == {} for p in model.parameters())


@both_kinds
@copiers
def test_a_copy_is_frozen_and_independent(build, clone):
    model = build(tied=True)
    freeze(model.encoder)
    before = observe(freeze(model))
    twin = clone(model).train()
    assert observe(twin) == before
    assert trainable(unfreeze(twin)) == {"head.fc.bias"}
    assert observe(unfreeze(twin.encoder))[1] == set()
    assert observe(model) == before


@both_kinds
@copiers
def test_a_copy_made_inside_a_block_is_not_in_it(build, clone):
    model = freeze(build(), "encoder.norm")
    model.head.eval()
    before = observe(model)
    with as_frozen(model):
        twin, part = clone(model), clone(model.encoder.fc)
    assert observe(twin) == before
    assert observe(part) == ({"weight", "bias"}, set())
    assert "train" not in vars(part)


@copiers
def test_a_copy_of_a_part_of_a_frozen_model(model, clone):
    part = clone(model.freeze().encoder.norm).train()
    assert observe(part) == (set(), {""})
    assert observe(unfreeze(part)) == ({"weight", "bias"}, set())


def test_a_copy_of_the_model_inside_the_model_has_its_own_freezes(model):
    model.ema = copy.deepcopy(model.freeze())
    assert trainable(model.unfreeze()) == ENCODER | HEAD


def test_a_shallow_copy_has_its_own_mode():
    original = freeze(nn.Linear(1, 1))
    assert unfreeze(copy.copy(original)).training
    assert not original.training


@pytest.mark.parametrize(
    "build",
    [
        lambda: parametrizations.weight_norm(nn.Linear(2, 2)),
        lambda: torch.fx.symbolic_trace(nn.Sequential(nn.Linear(2, 2))),
        lambda: nn.LSTM(2, 2),
    ],
)
def test_modules_that_copy_themselves_in_their_own_way(build):
    model = build()
    with as_frozen(model):
        twin = copy.deepcopy(model)
    assert observe(twin) == observe(model)


def test_pickling_a_frozen_fx_module():
    twin = through_torch_save(freeze(torch.fx.symbolic_trace(nn.Sequential(nn.Linear(2, 2)))))
    assert "0" in in_eval(twin.train())
    assert trainable(unfreeze(twin)) == {"0.weight", "0.bias"}


def test_a_pickle_needs_this_package_only_while_something_is_frozen():
    model = nn.Sequential(nn.Linear(1, 1), nn.Dropout())
    with as_frozen(unfreeze(freeze(model))):
        pass
    twin = pickle.loads(pickle.dumps(model))
    assert b"freezable." not in pickle.dumps(model)
    assert in_eval(freeze(twin).train()) == {"", "0", "1"}


def test_frozen_parameters_load_with_weights_only(model, tmp_path):
    model.head.fc.bias.note = "mine"
    torch.save(dict(model.freeze().named_parameters()), tmp_path / "parameters.pt")
    assert torch.load(tmp_path / "parameters.pt", weights_only=True)["head.fc.bias"].note == "mine"


def swap_on_conversion(model):
    with swapping_tensors():
        model.double()


@both_kinds
@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    "rebuild",
    [
        lambda m: m.to(torch.float64),
        lambda m: m.to("meta").to_empty(device="cpu"),
        lambda m: m.load_state_dict(Net().state_dict(), assign=True),
        swap_on_conversion,
    ],
)
def test_freezes_outlive_their_parameters(build, tied, rebuild):
    model = build(tied)
    model.head.fc.bias.requires_grad_(False)
    before = observe(freeze(model))
    rebuild(model)
    assert observe(model.train()) == before
    unfreeze(model.encoder)
    unfreeze(model.head)
    assert trainable(model) == ENCODER | {"head.fc.weight"}


@pytest.mark.parametrize("copied", [False, True])
@pytest.mark.parametrize(
    ("rewrite", "remove"),
    [
        (lambda m: prune.l1_unstructured(m, "weight", 0.5), lambda m: prune.remove(m, "weight")),
        (
            lambda m: parametrize.register_parametrization(m, "weight", nn.Tanh()),
            lambda m: parametrize.remove_parametrizations(m, "weight"),
        ),
        (parametrizations.weight_norm, None),
        (parametrizations.spectral_norm, None),
    ],
)
def test_freezes_follow_a_rewritten_weight(rewrite, remove, copied):
    model = freeze(container(fc=nn.Linear(4, 4)))
    rewrite(model.fc)
    model = copy.deepcopy(model) if copied else model
    assert trainable(model.train()) == set()
    assert all(p.requires_grad for p in unfreeze(model).parameters())
    if remove:
        remove(freeze(model).fc)
        assert trainable(unfreeze(copy.deepcopy(model))) == {"fc.weight", "fc.bias"}


def test_a_freeze_on_the_meta_device_holds_for_trainable_replacements():
    with torch.device("meta"):
        model = freeze(container(a=nn.PReLU(), b=nn.PReLU()), "b", eval=False)
    model.a.weight = model.b.weight = nn.Parameter(torch.ones(1))
    assert trainable(copy.deepcopy(model).eval()) == trainable(model.eval()) == set()
    assert trainable(unfreeze(model)) == {"a.weight", "b.weight"}


@pytest.mark.parametrize(
    "prepare",
    [
        lambda m: m.freeze(),
        lambda m: m.freeze("encoder.fc").freeze().train(),
        lambda m: copy.deepcopy(m.freeze()),
        lambda m: m.freeze("encoder").unfreeze(),
        lambda m: m.as_frozen()(lambda: m.train())(),
    ],
)
def test_del_frees_a_wholly_frozen_model_without_the_collector(prepare):
    with no_collector():
        model = prepare(Net())
        references = [weakref.ref(part) for part in (*model.modules(), *model.parameters())]
        del model
        assert [reference() for reference in references] == [None] * len(references)


def test_train_on_a_part_of_a_model_that_is_already_gone():
    with pytest.raises(FreezableError, match="Assign the part to a variable"):
        Net().freeze().head.fc.train()
    part = Net().freeze().head.fc
    assert not part.train().training
