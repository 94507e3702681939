import itertools
import re
import warnings

import pytest
import torch
from support.models import ENCODER, HEAD, Net, container, refused, trainable
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import freezable
from freezable import FreezableError, FreezableWarning, select

BIASES = {name for name in ENCODER | HEAD if name.endswith("bias")}
NORM = {"encoder.norm.weight", "encoder.norm.bias"}


@pytest.mark.parametrize(
    ("selector", "expected"),
    [
        (lambda m: "encoder", ENCODER),
        (lambda m: "*", ENCODER | HEAD),
        (lambda m: "head.fc.bias", {"head.fc.bias"}),
        (lambda m: "*.bias", BIASES),
        (lambda m: "enc*bias", BIASES - HEAD),
        (lambda m: "*.head", HEAD),
        (lambda m: "encoder.[mn]or?", NORM),
        (lambda m: re.compile(r"encoder\.n.*m"), NORM),
        (lambda m: nn.BatchNorm1d, NORM),
        (lambda m: type(m.encoder), ENCODER),
        (lambda m: m.head, HEAD),
        (lambda m: m.head.fc.bias, {"head.fc.bias"}),
        (lambda m: lambda name, p: p.dim() == 2 and "head" in name, {"head.fc.weight"}),
        (lambda m: ["head", [nn.BatchNorm1d]], HEAD | NORM),
        (lambda m: {"any key": m.head}, HEAD),
        (lambda m: m.head.parameters(), HEAD),
        (lambda m: [], set()),
    ],
)
def test_forms(model, selector, expected):
    assert set(select(model, selector(model))) == expected
    assert set(select(model, exclude=selector(model))) == (ENCODER | HEAD) - expected
    assert trainable(model.freeze(selector(model))) == (ENCODER | HEAD) - expected


def test_a_path_ends_at_a_dot():
    model = nn.ModuleList(nn.Linear(1, 1, bias=False) for _ in range(12))
    assert list(select(model, "1")) == ["1.weight"]


def test_a_real_name_wins_over_its_reading_as_a_glob():
    model = nn.ModuleDict({"a[0]": nn.PReLU(), "a0": nn.PReLU()})
    assert list(select(model, "a[0]")) == ["a[0].weight"]


@pytest.mark.parametrize("kind", [lambda parts: nn.Sequential(*parts), nn.ModuleList])
def test_a_slice_stands_for_its_children(kind):
    model = container(layers=kind([nn.PReLU() for _ in range(3)]))
    assert list(select(model, model.layers[:2])) == ["layers.0.weight", "layers.1.weight"]
    assert list(select(model, exclude=model.layers[:2])) == ["layers.2.weight"]
    assert select(model, model.layers[:0]) == {}


def test_a_slice_of_parameters():
    model = nn.ParameterList(torch.ones(1) for _ in range(3))
    assert list(select(model, model[1:])) == ["1", "2"]


def test_exclude_wins(model):
    assert set(select(model, "head", "*.bias", exclude="head")) == BIASES - HEAD


@pytest.mark.parametrize(
    ("selector", "message"),
    [
        ("HEAD", "'HEAD' matches nothing. Did you mean 'head'"),
        ("fc", r"Did you mean '\*.fc'"),
        ("module.head", "The top-level names are 'encoder', 'head'"),
        ("encoder.nrom", "Did you mean 'encoder.norm'"),
        ("*.BIAS", "matches nothing"),
        ("zzzzzz", "top-level names are 'encoder', 'head'"),
        (re.compile("hea"), "tried on whole paths, such as 'encoder'"),
        (lambda name, p: False, "<lambda> matches nothing"),
        (nn.Conv2d, "Conv2d matches nothing. The classes in this model are 'BatchNorm1d'"),
    ],
)
def test_a_selector_that_matches_nothing_is_refused(model, selector, message):
    with refused(model, message):
        model.freeze("head", [selector])
    with refused(model, message):
        model.freeze(exclude=selector)


def test_a_model_with_nothing_in_it():
    with pytest.raises(FreezableError, match="nothing in it to select"):
        select(nn.ReLU(), "weight")


@pytest.mark.parametrize("stranger", [nn.Linear(1, 1), nn.Parameter(torch.ones(2))])
def test_an_object_from_elsewhere_can_only_be_excluded(model, stranger):
    with refused(model, "not part of this model"):
        model.freeze(stranger)
    assert trainable(model.freeze(exclude=stranger)) == set()


def test_excluding_another_model_spares_what_they_share(model):
    actor = nn.Sequential(model.encoder, nn.Linear(4, 1))
    with model.as_frozen(exclude=actor):
        assert trainable(model) == ENCODER
        assert model.encoder.drop.training


def test_a_spent_generator_is_refused(model):
    generator = model.head.parameters()
    model.freeze(generator)
    for spent in (generator, itertools.chain(generator), filter(None, generator)):
        with refused(model, "is spent or empty"):
            model.unfreeze(spent)
    assert select(model, (name for name in ())) == {}


def test_a_list_that_contains_itself(model):
    selectors = ["head"]
    selectors.append(selectors)
    assert set(select(model, selectors)) == HEAD


@pytest.mark.parametrize("selector", [3, None, True, b"head", int, ["head", 1.5]])
def test_wrong_types(model, selector):
    with refused(model, "is not a selector. Pass a path", TypeError):
        model.freeze(selector)


def test_functions_that_cannot_select(model):
    for function in (lambda p: True, model.parameters, model.named_parameters):
        with refused(model, r"must take \(name, parameter\)", TypeError):
            model.freeze(function)


def test_the_model_comes_first(model):
    with pytest.raises(TypeError, match="Expected an nn.Module, not generator. Pass the model"):
        freezable.freeze(model.parameters())


def test_any_name_selects_a_tied_parameter():
    model = Net(tied=True)
    assert list(select(model, "head.fc.weight")) == ["encoder.fc.weight"]
    assert list(select(model)) == [name for name, _ in model.named_parameters()]


@pytest.mark.parametrize("selector", ["head", re.compile("head"), type(Net().head)])
def test_reaching_a_tie_by_one_name_warns(selector):
    model = Net(tied=True)
    for call in (model.freeze, model.unfreeze, model.train_only):
        with pytest.warns(
            FreezableWarning, match="'head.fc.weight' also selects 'encoder.fc.we"
        ) as w:
            call(selector)
        assert [warning.filename for warning in w] == [__file__]
    with pytest.warns(FreezableWarning, match="'head.fc.weight' also excludes 'encoder.fc.weight'"):
        model.freeze(exclude=selector)


def test_no_warning_when_the_tie_is_meant():
    model = Net(tied=True)
    model.freeze("head", "encoder.fc").unfreeze(model.head).train_only("*.weight")
    with model.as_frozen("head"):
        assert trainable(model) == {"encoder.norm.weight"}


def test_a_warning_that_is_an_error_changes_nothing():
    model = Net(tied=True)
    with warnings.catch_warnings(), refused(model, "Tied", FreezableWarning):
        warnings.simplefilter("error")
        model.freeze("head")


@pytest.mark.parametrize("wrap", [torch.compile, nn.DataParallel, checkpoint_wrapper])
def test_wrappers_are_transparent(wrap):
    model = Net().freeze("head")
    state, names, encoder = freezable.freeze_state(model), list(select(model)), model.encoder
    model.encoder = wrap(encoder)
    wrapped = wrap(model)
    assert list(select(wrapped)) == names
    assert set(select(wrapped, model.encoder)) == set(select(wrapped, encoder)) == ENCODER
    assert freezable.freeze_state(wrapped) == state
    assert list(freezable.fingerprint(wrapped)) == list(Net().state_dict())
    freezable.freeze(wrapped, "encoder").train()
    assert not any(part.training for part in encoder.modules())
    model.unfreeze()  # the wrapper's freeze is the model's own
    assert model.num_frozen == 0
    with freezable.as_frozen(wrapped):
        assert not any(part.training for part in wrapped.modules())
    assert all(part.training for part in wrapped.modules())


def test_a_submodule_called_module_keeps_its_name():
    model = nn.DataParallel(container(module=nn.PReLU()))
    assert list(select(model, "module")) == ["module.weight"]


def test_narrowing_a_selection(model):
    biases = select(model, "*.bias")
    assert list(select(biases, "encoder")) == ["encoder.fc.bias", "encoder.norm.bias"]
    assert list(select(biases.items(), model.head)) == ["head.fc.bias"]
    assert list(select(model.named_parameters())) == list(select(model))
    tied = Net(tied=True).named_parameters(remove_duplicate=False)
    assert list(select(tied, "head")) == ["encoder.fc.weight", "head.fc.bias"]


def test_sources_that_are_refused(model):
    with pytest.raises(FreezableError, match="carry no classes"):
        select(select(model), nn.Linear)
    with pytest.raises(FreezableError, match="both called 'fc.weight'. Give each model a prefix"):
        select([*model.encoder.named_parameters(), *model.head.named_parameters()])
    for source in (model.parameters(), 3):
        with pytest.raises(TypeError, match="such as named_parameters"):
            select(source)
    with pytest.raises(TypeError, match="`trainable` must be bool or None, not str"):
        select(model, trainable="yes")


def test_filtering_on_the_flag(model):
    model.freeze("head")
    assert set(select(model, trainable=True)) == ENCODER
    assert set(select(model, trainable=False)) == HEAD
