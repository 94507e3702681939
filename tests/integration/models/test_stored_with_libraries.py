"""Callbacks and other libraries' models, as a release pickled them."""

import pickle

import pytest
import torch
from support import picklable
from support.models import observe, trainable
from support.scripts import ROOT
from support.staged_runs import Task, fit

import freezable


@pytest.fixture(params=["0.2", "0.3", "0.4", "today"])
def stored(request):
    if request.param == "today":
        return pickle.loads(pickle.dumps(picklable.with_libraries()))
    path = ROOT / "tests" / "fixtures" / f"libraries-{request.param}.pt"
    return torch.load(path, weights_only=False)


def test_models(stored):
    adapted, llama = stored["adapted"], stored["llama"]
    before = observe(adapted)
    adapted[0].set_adapter("default")
    assert observe(adapted) == before
    assert trainable(freezable.unfreeze(adapted)) == {f"0.lora_{x}.default.weight" for x in "AB"}
    assert "set_adapter" not in vars(adapted[0])
    assert len(llama.train().layers[0]._forward_pre_hooks) == 1
    assert not freezable.unfreeze(llama).layers[0]._forward_pre_hooks


def test_the_callback_for_trainer(stored):
    import transformers

    model, state = picklable.layers(), transformers.TrainerState()
    arguments = {"model": model, "optimizer": torch.optim.SGD(model.parameters())}
    stored["transformers"].on_train_begin(None, state, None, **arguments)
    assert trainable(model) == {"2.weight", "2.bias"}


@pytest.mark.filterwarnings("ignore")
def test_the_callback_for_lightning(stored):
    model = Task()
    fit(model, stored["lightning"], max_epochs=1)
    assert trainable(model) == {"head.fc.weight", "head.fc.bias"}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("release", ["0.3", "0.4"])
def test_what_was_pickled_with_later_features_on(release):
    from freezable.transformers import trim_backward

    path = ROOT / "tests" / "fixtures" / f"features-libraries-{release}.pt"
    stored = torch.load(path, weights_only=False)
    assert stored["function"] is trim_backward
    stored["handle"].remove()
    llama = stored["trimmed"].train()
    llama(torch.tensor([[1, 2]])).last_hidden_state.sum().backward()
    assert {n for n, p in llama.named_parameters() if p.grad is not None} == trainable(llama)
    model = Task()
    fit(model, stored["lightning"], max_epochs=1)
    assert trainable(model) == {"head.fc.weight", "head.fc.bias"}


@pytest.mark.filterwarnings("ignore")
def test_a_callback_that_was_pickled_with_a_rotation():
    path = ROOT / "tests" / "fixtures" / "rotations-libraries-0.4.pt"
    stored = torch.load(path, weights_only=False)
    model, twin = Task(), Task()
    fit(model, stored["lightning"], max_epochs=1)
    fit(twin, picklable.rotations_with_libraries()["lightning"], max_epochs=1)
    assert set() < trainable(model) == trainable(twin)


@pytest.mark.parametrize("name", ["with", "features_with", "rotations_with"])
def test_a_pickle_names_only_public_names_and_one_private_module(name):
    things = getattr(picklable, f"{name}_libraries")()
    assert picklable.modules_named_by(things) <= picklable.LASTING_MODULES
