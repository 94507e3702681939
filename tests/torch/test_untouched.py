"""What we never touched, or have let go of, is as if this package were not installed."""

import contextlib
import copy
import gc
import io
import itertools
import pickle
import sys
import warnings

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.models import Net, copiers, interrupted, observe
from torch import nn

import freezable
from freezable import FreezableError, as_frozen, freeze, unfreeze
from freezable._torch.overrides import Override


def layers():
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Linear(2, 2), nn.Sequential(nn.BatchNorm1d(2), nn.Dropout()), nn.GRU(2, 2)
    )


def attributes(model):
    return [
        (sorted(vars(m)), list(m._forward_pre_hooks), vars(m._forward_hooks))
        for m in model.modules()
    ]


def run(model):
    model(torch.ones(3, 2, requires_grad=True))[0].sum().backward()


def verified(model):
    with contextlib.suppress(freezable.VerificationError), freezable.verify(model):
        run(model)


def trimmed(model):
    with freezable.trim_activations(model):
        run(model)


USES = [
    freeze,
    run,
    verified,
    trimmed,
    copy.deepcopy,
    freezable.freeze_stats,
    freezable.freeze_state,
    freezable.summary,
    freezable.param_groups,
    lambda m: m.train(),
    lambda m: freeze(m[1]),
    lambda m: freeze(m, "0.weight[:1]"),
    lambda m: freeze(m, "2", eval=False),
    lambda m: freezable.train_only(m, "0"),
    lambda m: as_frozen(m)(run)(m),
    lambda m: as_frozen(m[1], eval=False)(m.train)(),
]


@pytest.mark.filterwarnings("ignore::freezable.FreezableWarning")
@given(st.lists(st.sampled_from(USES), max_size=6), st.booleans())
def test_a_plain_model_keeps_nothing_once_no_feature_is_on(uses, copied):
    model = layers()
    for use in uses:
        with contextlib.suppress(FreezableError):
            use(model)
    model = unfreeze(copy.deepcopy(model) if copied else model, partial=False)
    assert attributes(model) == attributes(layers())
    assert b"freezable" not in pickle.dumps(model)


def test_a_freeze_that_is_undone_from_below_leaves_nothing_above():
    model = freeze(layers(), "1")
    unfreeze(model[1])
    assert attributes(model) == attributes(layers())


def test_a_released_model_loads_under_safe_globals():
    model, file = nn.Sequential(nn.Linear(2, 2), nn.Dropout()), io.BytesIO()
    torch.save(unfreeze(freeze(model)), file)
    with torch.serialization.safe_globals([nn.Sequential, nn.Linear, nn.Dropout, set]):
        assert observe(torch.load(io.BytesIO(file.getvalue()))) == observe(model)


def test_a_freezable_module_keeps_its_grad_maps_alone():
    model = Net().freeze().unfreeze()
    ours = {name for m in model.modules() for name in vars(m) if "freezable" in name}
    assert ours == {"_freezable_grad_map"}


def calls_into_the_package(function):
    calls = []
    sys.setprofile(
        lambda frame, event, _: event == "call" and calls.append(frame.f_globals["__name__"])
    )
    try:
        function()
    finally:
        sys.setprofile(None)
    return sum(name.startswith("freezable") for name in calls)


def test_an_unrelated_model_and_optimizer_cost_the_same_whatever_else_is_frozen():
    other = nn.Linear(4, 4)
    optimizer = torch.optim.SGD(other.parameters(), momentum=0.9)
    before, counts, models = dict(vars(optimizer)), [], []
    for size in (1, 50):
        models.append(
            freeze(nn.Sequential(*(nn.Linear(4, 4) for _ in range(size))), "*.weight[:2]")
        )
        torch.optim.SGD([freezable.flatten_params(models[-1])]).step()
        assert calls_into_the_package(lambda: other.train()(torch.ones(4)).sum().backward()) == 0
        optimizer.step()
        counts.append(calls_into_the_package(optimizer.step))
    assert counts[0] == counts[1] < 16
    assert vars(optimizer) == before
    assert b"freezable" not in pickle.dumps((other, optimizer))


@pytest.mark.parametrize("build", [lambda: nn.Linear(4, 4), lambda: nn.GRU(4, 4), Net])
def test_a_shallow_copy_answers_for_itself(build):
    original = freeze(build())
    twin = copy.copy(original)
    assert twin.eval() is twin.train() is twin
    assert not twin.training
    del original
    assert unfreeze(twin).train().training


def test_a_shallow_copy_made_in_a_block_is_not_held():
    original = nn.Linear(1, 1)
    with as_frozen(original):
        twin = copy.copy(original)
    assert twin.training
    assert twin.eval() is twin
    assert original.training


def adding(module, original, x):
    return original(x) + 1


def doubling(module, original, x):
    return original(x) * 2


@copiers
@pytest.mark.parametrize("first_out", [0, 1])
def test_overrides_stack_end_in_any_order_and_are_copied_only_if_stored(clone, first_out):
    module = nn.Identity()
    overrides = [Override(module, "forward", adding, True), Override(module, "forward", doubling)]
    for override in overrides:
        override.install(module)
    assert (module(3), clone(module)(3), copy.copy(module)(3)) == (8, 4, 4)
    overrides[first_out].remove(module)
    assert module(3) == [6, 4][first_out]
    overrides[1 - first_out].remove(module)
    assert vars(module) == vars(nn.Identity())


def test_verify_keeps_the_filters_that_are_added_inside_it(model):
    before = list(warnings.filters)
    with freezable.verify(model.freeze()):
        warnings.filterwarnings("ignore", "mine")
    assert (warnings.filters[0][1].pattern, warnings.filters[-len(before) :]) == ("mine", before)


class CopiesItself(nn.Linear):
    def __copy__(self):
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin


def test_a_copy_by_a_modules_own_means_is_what_gets_copied_next():
    twin = copy.copy(original := freeze(CopiesItself(1, 1)))
    original.tag, twin.tag = "original", "twin"
    assert copy.deepcopy(twin).tag == "twin"


@pytest.mark.parametrize("rows", [(), ["weight[:1]"]])
@pytest.mark.parametrize("eval", [True, False])
def test_a_shallow_copy_outlives_its_original(rows, eval):
    twin = copy.copy(freeze(nn.Linear(2, 2), *rows, eval=eval))
    gc.collect()
    parent = nn.Sequential(copy.deepcopy(twin))
    with pytest.raises(FreezableError, match="was called on '0' directly"):
        unfreeze(parent)


def test_copies_of_a_parametrized_module():
    model = nn.utils.parametrizations.weight_norm(nn.Linear(2, 2))
    with as_frozen(model):
        twin = copy.deepcopy(model)
    assert not copy.deepcopy(twin).eval().training
    twin = unfreeze(copy.deepcopy(freeze(model)))
    nn.utils.parametrize.remove_parametrizations(twin, "weight")
    assert freezable.freeze_state(twin)["parameters"]["weight"]["freezes"] == []


FEATURES = [freezable.trim_activations, freezable.upcast_trainable, freezable.cache_outputs]


@copiers
@pytest.mark.parametrize("feature", FEATURES)
@pytest.mark.parametrize("convert", [lambda m: m, torch.fx.symbolic_trace])
def test_the_handle_in_a_copy_leaves_the_original_alone(feature, clone, convert):
    model = convert(nn.Sequential(nn.Linear(2, 2)).bfloat16())
    model.handle = feature(model)
    before = attributes(model), next(model.parameters()).dtype
    getattr(clone(model), "handle", contextlib.nullcontext()).__exit__(None, None, None)
    assert (attributes(model), next(model.parameters()).dtype) == before


@pytest.mark.parametrize("feature", [freezable.trim_activations, freezable.cache_outputs])
def test_a_ctrl_c_as_a_feature_begins_leaves_nothing(feature):
    model, handles = layers(), []
    for at in itertools.count():
        if not interrupted(lambda: handles.append(feature(model)), at):
            break
        assert attributes(model) == attributes(layers())
    assert at > 10


def test_a_train_that_the_user_has_wrapped():
    model = freeze(layers())
    ours = model.train
    model.train = lambda mode=True: ours(mode)
    assert not unfreeze(model).eval().training
    del model.train
    assert attributes(model) == attributes(layers())


def test_a_layer_of_an_unrelated_scripted_model_can_be_replaced():
    freezable.freeze(nn.Linear(2, 4), "weight[:2]")  # from here on we hear of each new layer
    scripted = torch.jit.script(nn.Sequential(nn.Linear(2, 2)))
    layer = torch.jit.script(nn.Linear(2, 2))
    scripted.add_module("0", layer)
    assert torch.equal(scripted(torch.ones(2)), layer(torch.ones(2)))
