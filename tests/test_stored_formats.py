"""What a release has stored keeps opening. The files in `fixtures/` are never rewritten.

Each holds what the function of its test makes, in the format version that its name gives.
"""

import json
import pickle
import sys
from pathlib import Path

import pytest
import torch
from support import picklable
from support.models import assert_equal, observe
from torch import nn

import freezable
from freezable import FreezableError, freeze, unfreeze
from freezable._core.eval_mode.policies import POLICIES

FIXTURES = Path(__file__).parent / "fixtures"


class Stored(freezable.FreezableModule):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Dropout())
        self.head = nn.Linear(2, 2)
        self.head.weight = self.body[0].weight
        for i, parameter in enumerate(self.parameters(), 1):
            nn.init.constant_(parameter, i)


def frozen_model():
    model = Stored()
    model.body[1].eval().bias.requires_grad_(False)
    freeze(model.body)
    return model.freeze(exclude=model.head.bias, eval=False)


def assert_acts_like_the_original(model):
    original = frozen_model()
    assert freezable.fingerprint(model) == freezable.fingerprint(original)
    for call in (unfreeze, lambda m: unfreeze(m.body), lambda m: freeze(m).train()):
        assert observe(model) == observe(original)
        call(model)
        call(original)
    assert observe(model) == observe(original)


def test_a_pickled_model():
    assert_acts_like_the_original(torch.load(FIXTURES / "model-1.pt", weights_only=False))


def plain_root():
    model = nn.Sequential(nn.Linear(2, 2), nn.Sequential(nn.BatchNorm1d(2), nn.Dropout()))
    model[0].scale = nn.PReLU()
    return freeze(model, "1", "0.weight", "0.bias")


def test_a_pickled_plain_root():
    model, original = torch.load(FIXTURES / "plain-root-1.pt", weights_only=False), plain_root()
    for call in (lambda m: m.train(), lambda m: freeze(m[0].scale), lambda m: m.train(), unfreeze):
        call(model)
        call(original)
        assert observe(model) == observe(original)
    assert observe(unfreeze(model, "0.scale"))[1] == set()


def test_a_pickled_flat_parameter():
    flat = torch.load(FIXTURES / "flat-parameter-1.pt", weights_only=False)
    assert type(flat) is freezable.FlatParameter
    assert torch.equal(flat, Stored().flatten_params())


def test_the_hook_in_a_pickled_ddp_wrapper(tmp_path, monkeypatch):
    """The file has a wrapper's module and hook. The rest opens only in the torch that saved it."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    torch.distributed.init_process_group("gloo", (tmp_path / "s").as_uri(), world_size=1, rank=0)
    try:
        module, hook = torch.load(FIXTURES / "ddp-hook-1.pt", weights_only=False)
        wrapper = nn.parallel.DistributedDataParallel(module)
        wrapper.register_forward_pre_hook(hook)
        assert wrapper.train()(torch.ones(3, 2)).shape == (3, 2)
        assert observe(wrapper.module) == observe(plain_root())
    finally:
        torch.distributed.destroy_process_group()


def test_a_fingerprint():
    base = json.loads((FIXTURES / "fingerprint-1.json").read_text())
    assert freezable.fingerprint(Stored()) == base
    assert freezable.changed_state_dict(Stored(), base) == {}


def test_a_freeze_state():
    model = Stored()
    freezable.load_freeze_state(model, json.loads((FIXTURES / "freeze-state-1.json").read_text()))
    assert_acts_like_the_original(model)


def optimize(model, stages):
    flat = model.flatten_params(trainable_only=False)
    optimizer = torch.optim.Adam([flat])
    for stage in stages:
        model.train_only(stage)
        flat.grad = torch.ones_like(flat)
        optimizer.step()
    return flat, optimizer


def test_an_optimizer_checkpoint_of_a_flat_parameter():
    models = Stored(), Stored()
    expected, whole = optimize(models[0], ["*.bias", "body.1"])
    flat, resumed = optimize(models[1], [])
    flat.detach().copy_(expected)
    resumed.load_state_dict(torch.load(FIXTURES / "flat-optimizer-1.pt", weights_only=True))
    for model, vector, optimizer in zip(models, (expected, flat), (whole, resumed)):
        model.unfreeze(partial=False)
        vector.grad = torch.full_like(vector, 3)
        optimizer.step()
    torch.testing.assert_close(flat, expected)


def with_entries():
    model = Stored()
    freeze(model.head, freezable.entries("weight", torch.eye(2).bool()))
    return model.freeze("body.1.weight[:1]", eval=False)


def step(model, optimizer):
    optimizer.zero_grad()
    sum(param.square().sum() for param in model.parameters()).backward()
    optimizer.step()
    return optimizer


def assert_acts_like_the_one_with_entries(model):
    original = with_entries()
    for call in (lambda m: m, unfreeze, lambda m: unfreeze(m.head)):
        for each in (model, original):
            call(each)
            step(each, torch.optim.AdamW(each.parameters()))
        assert freezable.fingerprint(model) == freezable.fingerprint(original)
        assert model.num_frozen == original.num_frozen


def test_a_pickled_model_with_entries():
    assert_acts_like_the_one_with_entries(torch.load(FIXTURES / "entries-2.pt", weights_only=False))


def test_a_freeze_state_with_entries():
    model = Stored()
    freezable.load_freeze_state(model, json.loads((FIXTURES / "entries-2.json").read_text()))
    assert_acts_like_the_one_with_entries(model)


def test_an_optimizer_checkpoint_with_state_by_rows():
    model, original = with_entries(), with_entries()
    whole = step(original, torch.optim.Adam(original.parameters()))
    resumed = torch.optim.Adam(model.parameters())
    model.load_state_dict(original.state_dict())
    resumed.load_state_dict(torch.load(FIXTURES / "rows-optimizer-1.pt", weights_only=True))
    step(original, whole)
    step(model, resumed)
    torch.testing.assert_close(model.state_dict(), original.state_dict())


def with_hooks_and_statistics():
    model = nn.ModuleDict(
        {"rnn": nn.GRU(2, 2), "attention": nn.MultiheadAttention(2, 1), "norm": nn.BatchNorm1d(2)}
    )
    return freezable.freeze_stats(freeze(model, exclude="norm"))


def test_held_statistics_and_the_hooks_of_holds():
    pickled = torch.load(FIXTURES / "holds-2.pt", weights_only=False)
    loaded = unfreeze(with_hooks_and_statistics(), partial=False)
    freezable.load_freeze_state(loaded, json.loads((FIXTURES / "holds-2.json").read_text()))
    for model in (pickled, loaded):
        assert observe(model.train()) == observe(with_hooks_and_statistics())
        assert len(model.rnn._forward_pre_hooks) == len(model.attention._forward_pre_hooks) == 1
        assert observe(unfreeze(model))[1] == {"norm"}
        assert not model.rnn._forward_pre_hooks
        assert freezable.unfreeze_stats(model).norm.training


RELEASES = ["0.2", "0.3", "0.4", "today"]


def everything(release):
    if release == "today":
        return pickle.loads(pickle.dumps(picklable.everything()))
    return torch.load(FIXTURES / f"everything-{release}.pt", weights_only=False)


@pytest.mark.parametrize("release", RELEASES)
def test_models_with_each_feature(release):
    stored = everything(release)["models"]
    for name, original in picklable.models().items():
        model = stored[name]
        for call in (lambda m: m.train(), freeze, unfreeze, lambda m: unfreeze(m, partial=False)):
            assert freezable.freeze_state(call(model)) == freezable.freeze_state(call(original))
            assert observe(model) == observe(original)
            for ours, theirs in zip(model.modules(), original.modules()):
                assert {k for k in theirs._forward_pre_hooks if k > -9} == {
                    *ours._forward_pre_hooks
                }
                assert hasattr(ours, "__prepare_scriptable__") == bool(ours._forward_pre_hooks)


@pytest.mark.parametrize("release", RELEASES)
def test_selectors_schedules_and_rules(release):
    def outcomes(things):
        for selector in things["selectors"]:
            yield freezable.freeze_state(freeze(picklable.layers(), selector))
        model = picklable.layers()
        for position in range(5):
            yield things["schedule"].apply(model, position), freezable.freeze_state(model)
        yield [(g["param_names"], g["lr"]) for g in freezable.param_groups(*things["rules"])]
        yield [(type(error), error.args) for error in things["errors"]], things["classes"]

    assert list(outcomes(everything(release))) == list(outcomes(picklable.everything()))


#: A stored summary keeps the wording of the release that made it.
SUMMARY_UP_TO_0_4 = """\
Module   Class        Params  Trainable  Mode         Frozen by
----------------------------------------------------------------------
(model)  Sequential       30        73%  train        partly: freeze()
  0      Linear           12       100%  train
  1      BatchNorm1d       8         0%  eval (held)  freeze()
  2      Linear           10       100%  train
----------------------------------------------------------------------
30 parameters: 22 trainable (73%), 8 frozen"""


@pytest.mark.parametrize("release", ["0.1", *RELEASES])
def test_reports_summaries_blocks_and_functions(release):
    stored, original = everything(release), picklable.everything()
    assert stored["report"].loaded_keys == original["report"].loaded_keys
    assert stored["report"].missing_keys == original["report"].missing_keys
    text = repr(original["summary"]) if release == "today" else SUMMARY_UP_TO_0_4
    assert repr(stored["summary"]) == text
    assert stored["functions"].items() <= original["functions"].items()
    with stored["block"] as model:
        assert freezable.num_frozen(model) == 8


@pytest.mark.parametrize("release", RELEASES)
def test_optimizers_and_their_states(release):
    stored, original = everything(release), picklable.everything()
    (model, optimizer), (twin, reference) = (t["optimizer by rows"] for t in (stored, original))
    for group, options in zip(optimizer.param_groups, reference.param_groups):
        group.update({k: v for k, v in options.items() if k not in group})  # those of a newer torch
    picklable.step(model, optimizer), picklable.step(twin, reference)
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    torch.testing.assert_close(
        *(t["state of a flat optimizer"]["state"] for t in (stored, original))
    )
    assert_equal(stored["flat"].shape, original["flat"].shape)


def test_a_newer_pickle_is_refused():
    function, (version, *rest) = vars(frozen_model().head)["_freezable_grad_map"].__reduce_ex__(2)

    class Newer:
        def __reduce__(self):
            return function, (version + 1, *rest)

    with pytest.raises(FreezableError, match="pickled by a newer freezable, in format 4"):
        pickle.loads(pickle.dumps(Newer()))


@pytest.mark.parametrize("release", ["0.3", "0.4", "today"])
def test_models_that_were_pickled_with_handles_open(release):
    if release == "today":
        stored = pickle.loads(pickle.dumps(picklable.features()))
    else:
        stored = torch.load(FIXTURES / f"features-{release}.pt", weights_only=False)
    original, x = picklable.features(), torch.arange(6.0).view(1, 3, 2)
    for handle in stored["handles"]:
        handle.remove()  # a copy of a handle does nothing
    for name in ("upcast", "cached", "encoder", "named in eval"):
        assert freezable.fingerprint(stored[name]) == freezable.fingerprint(original[name])
        assert observe(stored[name].train()) == observe(original[name].train())
    assert torch.equal(stored["cached"](x[0]), original["cached"](x[0]))
    with torch.no_grad():
        assert torch.equal(stored["encoder"].eval()(x), original["encoder"].eval()(x))
    assert not any(part._forward_pre_hooks for part in unfreeze(stored["encoder"]).modules())
    stored["schedule"].apply(model := picklable.layers().requires_grad_(False), 0)
    assert freezable.num_trainable(model) == 10


@pytest.mark.parametrize("release", ["0.4", "today"])
def test_a_rotation_and_the_cost_of_a_step(release):
    original = picklable.rotations()
    if release == "today":
        stored = pickle.loads(pickle.dumps(original))
    else:
        stored = torch.load(FIXTURES / f"rotations-{release}.pt", weights_only=False)
    assert stored["classes"] == original["classes"]
    assert stored["cost"].weights == original["cost"].weights
    assert "weights" in repr(stored["cost"]).lower()
    for position in range(1, 5):
        for things in (stored, original):
            model, optimizer = things["run"]
            things["rotation"].apply(model, position, optimizer)
        assert observe(stored["run"][0]) == observe(original["run"][0])


@pytest.mark.parametrize(
    "name", ["everything", "features", "parts_that_read_their_mode", "rotations"]
)
def test_a_pickle_names_only_public_names_and_one_private_module(name):
    assert picklable.modules_named_by(getattr(picklable, name)()) <= picklable.LASTING_MODULES


def test_every_hook_of_a_policy_has_a_lasting_name():
    hooks = {hook for policy in POLICIES.values() for hook in (policy.pre_hook, policy.post_hook)}
    assert {hook.__module__ for hook in hooks - {None}} == {"freezable._pickles"}
