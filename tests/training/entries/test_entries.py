"""Picking, stacking and keeping entries. Optimizers are in `test_entries_training.py`."""

import copy
import cProfile
import json
import pickle
import weakref

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.models import (
    Net,
    assert_equal,
    backward,
    container,
    in_eval,
    no_collector,
    observe,
    refused,
    swapping_tensors,
)
from support.scripts import run_script
from torch import nn
from torch.nn.utils import parametrize, prune

import freezable
from freezable import FreezableError, FreezableWarning, entries, freeze, train_only, unfreeze

S = torch.arange(24).view(4, 3, 2)
INDEXES = [
    slice(1, 3),
    slice(-1, None),
    slice(None, None, 2),
    slice(None),
    2,
    [0, -1, 0],
    range(2),
    torch.tensor([3, 1]),
    [True, False, True, True],
    (slice(None), slice(1, None)),
    (slice(1, 3), 0),
    (..., 1),
    ([0, 1], [2, 0]),
    S % 5 == 0,
    S < 12,
    S[..., 0] % 4 == 0,
]


def box(shape=S.shape):
    return container(w=nn.Parameter(torch.ones(shape)))


def mask_of(index):
    mask = torch.zeros(S.shape, dtype=torch.bool)
    mask[list(index) if isinstance(index, range) else index] = True
    return mask


def training(param):
    """The entries that get a gradient."""
    if not param.requires_grad:
        return torch.zeros(param.shape, dtype=torch.bool)
    param.grad = None
    param.sum().backward()
    return param.grad != 0


def rows(param):
    return training(param).flatten(1).all(1).nonzero().flatten().tolist()


@pytest.mark.parametrize("index", INDEXES, ids=range(len(INDEXES)))
def test_an_index_picks_what_torch_does(index):
    picked, selector = mask_of(index), entries("w", index)
    assert_equal(training(freeze(box(), selector).w), ~picked)
    assert_equal(training(freeze(box(), exclude=selector).w), picked)
    assert_equal(training(unfreeze(freeze(box()), selector).w), picked)
    model = train_only(box(), selector)
    assert_equal(training(model.w), picked)
    counts = freezable.num_trainable(model), freezable.num_frozen(model)
    assert counts == (picked.sum(), (~picked).sum())


def test_strings_and_other_selectors(model):
    assert rows(train_only(model, "head.fc.weight[2:], encoder").head.fc.weight) == [2, 3]
    assert rows(train_only(model, "*", exclude="head.fc.weight[0,-1]").head.fc.weight) == [1, 2]
    assert train_only(model, entries(nn.Linear, 0)).num_trainable == 10
    assert train_only(model, entries([model.head, "optional:neck"], [0])).num_trainable == 5
    assert train_only(model, {"include": "*.bias[:1]", "exclude": "head"}).num_trainable == 2


def test_building_a_selector_imports_no_compiler_and_adds_no_hook():
    script = """
        import sys
        from torch.optim.optimizer import _global_optimizer_pre_hooks as hooks
        freezable.entries("weight", [0])
        print("torch._dynamo" in sys.modules, len(hooks))
    """
    assert run_script(script).split() == ["False", "0"]


def test_a_later_write_to_the_mask_changes_nothing():
    mask = S < 6
    selector = entries("w", mask)
    mask.fill_(True)
    assert rows(freeze(box(), selector).w) == [1, 2, 3]


@pytest.mark.parametrize(
    ("selector", "message"),
    [
        (entries("*.weight", [4]), r"does not fit 'encoder.fc.weight', of shape \(4, 4\).*bounds"),
        (entries("head", (0, 0)), r"does not fit 'head.fc.bias'.*too many indices"),
        (entries("head", torch.ones(3, 4, dtype=torch.bool)), "does not fit.*shape of the mask"),
        (entries("head", slice(None, None, -1)), "does not fit.*step"),
        (entries("head", torch.eye(4).long()), r"would be read as rows.*\.bool\(\)"),
        (entries("head", slice(4, None)), "picks no entry of 'head.fc.weight'.*resize"),
        (entries("head", []), "picks no entry"),
        (entries("head", torch.zeros(4, dtype=torch.bool)), "picks no entry"),
        ("head.fc.weight[4:]", "empty or out of range"),
        (entries("heed", 0), "matches nothing. Did you mean 'head'"),
        (entries(nn.Dropout, 0), r"entries\(Dropout, 0\) picks no parameter"),
        (entries("head.fc.weight[:2]", [0]), "two indexes"),
    ],
)
@pytest.mark.parametrize("verb", [freeze, unfreeze, train_only])
def test_an_index_that_does_not_fit(model, verb, selector, message):
    before = freezable.freeze_state(freeze(model, "encoder.fc.weight[:1]"))
    with refused(model, message):
        verb(model, "encoder.norm", selector)
    assert freezable.freeze_state(model) == before


@pytest.mark.parametrize(
    "index", [None, True, 0.5, "1:", {1}, torch.ones(4), slice(0.5), [[0], [1, 2]], (0, None)]
)
def test_what_is_no_index(index):
    with pytest.raises(TypeError, match="is not an index. Pass a slice"):
        entries("w", index)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (nn.UninitializedParameter, "it is lazy"),
        (lambda: nn.Parameter(torch.tensor(1.0)), "it is a scalar"),
        (lambda: nn.Parameter(torch.eye(2).to_sparse()), "it is sparse"),
    ],
)
def test_parameters_without_entries(make, message):
    with pytest.raises(FreezableError, match=f"Cannot pick entries of 'w': {message}"):
        freeze(container(w=make()), entries("w", 0))


def test_deepspeed_is_refused_before_and_after_the_freeze():
    model = freeze(nn.Linear(4, 4), "weight[0]")
    model.weight._hp_mapping = None  # as ZeRO 1 and 2 mark what they train
    with refused(model, "Linear.weight has frozen entries, but DeepSpeed steps a copy"):
        backward(model)
    with refused(model, "Cannot pick entries of 'weight': DeepSpeed steps a copy"):
        freeze(model, "weight[1]")


@pytest.mark.parametrize("selector", [entries("head", 0), "head.fc.weight[:1]"])
@pytest.mark.parametrize(
    "call",
    [
        lambda m, s: m.as_frozen(s).__enter__(),
        lambda m, s: m.freeze(eval=s),
        lambda m, s: freezable.param_groups(m, [(s, {"lr": 1})]),
        freezable.select,
        freezable.flatten_params,
        freezable.num_trainable,
        freezable.freeze_stats,
    ],
)
def test_other_functions_refuse_entries(model, call, selector):
    with refused(model, r"picks entries of a parameter, which only freeze\(\)"):
        call(model, selector)


CALLS = st.tuples(
    st.sampled_from(["freeze", "freeze", "unfreeze", "unfreeze", "release", "train_only", "copy"]),
    st.booleans(),
    st.lists(st.sampled_from(range(len(INDEXES))), max_size=2),
    st.lists(st.sampled_from(range(len(INDEXES))), max_size=1),
)


@settings(max_examples=150)
@given(st.lists(CALLS, min_size=3, max_size=10))
@pytest.mark.filterwarnings("ignore:This line has frozen")
def test_freezes_stack_as_counters_do(calls):
    """Each entry has a counter for the root's freezes, and one for those of its child."""
    root = container(child=box())
    counters = {False: torch.zeros_like(S), True: torch.zeros_like(S)}
    for verb, on_child, include, exclude in calls:
        picked = torch.stack([mask_of(INDEXES[i]) for i in include] or [S >= 0]).any(0)
        picked &= ~mask_of(INDEXES[exclude[0]]) if exclude else True
        module, path = (root.child, "w") if on_child else (root, "*.w")
        chosen = [entries(path, INDEXES[i]) for i in include] or [path]
        spared = [entries(path, INDEXES[i]) for i in exclude]
        own, other = counters[on_child], counters[not on_child]
        reachable = other if on_child else torch.zeros_like(S)  # a glob spares the child's own
        if verb == "freeze":
            freeze(module, chosen, exclude=spared)
            own += picked
        elif verb == "unfreeze" and picked.any() and not (own + reachable)[picked].any():
            with refused(root, "nothing to undo"):
                unfreeze(module, chosen, exclude=spared)
        elif verb == "unfreeze":
            unfreeze(module, chosen, exclude=spared)
            reachable -= (picked & (own == 0) & (reachable > 0)).long()
            own -= (picked & (own > 0)).long()
        elif verb == "release":
            unfreeze(module, chosen, exclude=spared, partial=False)
            own[picked] = other[picked] = 0
        elif verb == "train_only":
            free = picked & (other == reachable)
            if all((free & mask_of(INDEXES[i])).any() for i in include) and free.any():
                train_only(module, chosen, exclude=spared)
                own.copy_(~picked)
                reachable[picked] = 0
            else:
                with refused(root, "nothing trainable"):
                    train_only(module, chosen, exclude=spared)
        else:
            root = (through_a_freeze_state if on_child else through_a_pickle)(root)
        free = counters[False] + counters[True] == 0
        assert_equal(training(root.child.w), free)
        assert root.child.w.requires_grad == root.child.training == free.any()
        assert freezable.num_trainable(root) == free.sum()


def through_a_pickle(model):
    return pickle.loads(pickle.dumps(model))


def through_a_freeze_state(model):
    twin = unfreeze(copy.deepcopy(model), partial=False)
    freezable.load_freeze_state(twin, json.loads(json.dumps(freezable.freeze_state(model))))
    return twin


def test_modes_go_by_the_flag(model):
    before = observe(model)
    freeze(model, entries("encoder.norm", slice(2)))
    assert observe(model) == before
    freeze(model, entries("encoder.norm", slice(2, 4)), eval=False)
    assert (model.encoder.norm.weight.requires_grad, in_eval(model)) == (False, set())
    freeze(model, entries("encoder.norm", slice(1, 4)), eval=nn.BatchNorm1d)
    assert in_eval(model.train()) == {"encoder.norm"}
    assert observe(unfreeze(model, entries("encoder.norm", 0))) == before


def test_naming_a_submodule_reaches_its_own_freeze_of_just_those_entries(model):
    freeze(model.head)
    with refused(model, "called on 'head' directly"):
        unfreeze(model, "*.weight[:2]")
    unfreeze(model, "head.fc.weight[:1]", "*.weight[:2]")
    assert rows(model.head.fc.weight) == [0]


def test_a_flag_that_was_switched_off_by_hand():
    model = box().requires_grad_(False)
    assert not unfreeze(freeze(model, "w[:2]"), "w[:2]").w.requires_grad
    with refused(model, "'w' had requires_grad switched off by hand"):
        train_only(model, "w[:2]")
    assert rows(unfreeze(model, "w[:2]", partial=False).w) == [0, 1]


def test_a_flag_that_was_switched_on_by_hand():
    model = freeze(box(), "w[:1]")
    freeze(model).requires_grad_(True)
    assert rows(model.w) == [1, 2, 3]
    assert rows(freeze(model, "w[3]").w) == [1, 2]


def test_a_block_covers_the_whole_and_gives_the_entries_back():
    model = freeze(box(), "w[:1]")
    with freezable.as_frozen(model):
        assert rows(freeze(model, "w[3]").w) == []
        assert (freezable.num_frozen(model), rows(copy.deepcopy(model).w)) == (24, [1, 2])
    assert rows(model.w) == [1, 2]


def test_a_gradient_that_is_there_keeps_only_what_trains():
    model = box()
    model.w.sum().backward()
    assert train_only(model, "w[1:]").w.grad.sum((1, 2)).tolist() == [0, 6, 6, 6]
    assert freeze(model, "w[1:]").w.grad is None


def test_the_same_line_twice_warns_and_rows_of_a_tie_do_not():
    model = box()
    with pytest.warns(FreezableWarning, match="This line has frozen"):
        [freeze(model, "w[:1]") for _ in range(2)]
    model = freeze(Net(tied=True), "head.fc.weight[:1]")
    assert rows(model.encoder.fc.weight) == [1, 2, 3]


def test_a_call_that_fails_is_undone():
    class Stubborn(nn.Linear):
        def train(self, mode=True):
            if not mode:
                raise RuntimeError("never")
            return super().train(mode)

    model = freeze(nn.Sequential(Stubborn(2, 2, bias=False)), "0.weight[0]")
    with refused(model, "never", RuntimeError):
        freeze(model, "0.weight[1]")
    assert rows(model[0].weight) == [1]


def swapping(model):
    with swapping_tensors():
        return model.double().float()


def assigning(model):
    model.load_state_dict(nn.Linear(4, 4).state_dict(), assign=True)
    return model


def parametrized(model):
    return parametrize.register_parametrization(model, "weight", nn.Identity())


def emptying(model):
    for param in model.to("meta").to_empty(device="cpu").parameters():
        nn.init.normal_(param)
    return model


@pytest.mark.parametrize(
    "change",
    [
        copy.deepcopy,
        through_a_pickle,
        through_a_freeze_state,
        lambda model: model.double().float(),
        lambda model: prune.identity(model, "weight"),
        lambda model: assigning(copy.deepcopy(model)),
        lambda model: copy.deepcopy(parametrized(model)),
        lambda model: emptying(parametrized(model)),
        swapping,
        assigning,
        emptying,
    ],
)
def test_entries_outlast(change):
    model = change(freeze(nn.Linear(4, 4), entries("weight", torch.eye(4).bool())))
    backward(model)
    (weight,) = [param for param in model.parameters() if param.dim() == 2]
    assert_equal(weight.grad == 0, torch.eye(4).bool())
    assert training(unfreeze(model) and weight).all()


def test_a_replaced_parameter_whose_owner_is_never_called():
    model = assigning(freeze(nn.Linear(4, 4), "weight[:3]"))
    before = model.weight.detach().clone()
    model.weight.sum().backward()
    torch.optim.AdamW(model.parameters()).step()
    assert (model.weight != before).any(1).tolist() == [False, False, False, True]
    assert freezable.num_frozen(assigning(model)) == 12


def test_undoing_leaves_nothing_behind():
    model = freeze(nn.Linear(4, 4), "weight[:3]")
    assert b"restore_cells" in pickle.dumps(model)
    unfreeze(model)
    assert not model._forward_pre_hooks
    assert not model.weight._post_accumulate_grad_hooks
    assert b"freezable." not in pickle.dumps(model)


def test_an_earlier_hook_of_the_users_sees_the_masked_gradient():
    model, seen = nn.Linear(2, 2), []
    model.weight.register_post_accumulate_grad_hook(lambda param: seen.append(param.grad.tolist()))
    freeze(model, "weight[0]")(torch.ones(2)).sum().backward()
    assert seen == [[[0, 0], [1, 1]]]


def test_a_dropped_model_is_freed():
    with no_collector():
        model = freeze(nn.Linear(4, 4), "weight[:3]")
        backward(model)
        references = weakref.ref(model), weakref.ref(model.weight)
        del model
        assert [reference() for reference in references] == [None, None]


def test_a_range_of_rows_takes_no_room():
    with torch.device("meta"):
        model = train_only(box((10**12, 1000)), entries("w", slice(-100, None)))
    assert freezable.num_trainable(model) == 100_000
    assert len(json.dumps(freezable.freeze_state(model))) < 400
    assert len(pickle.dumps(model)) < 2000


def test_columns_take_the_room_of_one_row():
    model = freeze(box((2000, 30)), entries("w", (slice(None), slice(10))))
    parts = freezable.freeze_state(model)["parameters"]["w"]["entries"]["parts"]
    assert [part["shape"] for part in parts] == [[1, 30], [1, 30]]


@pytest.mark.parametrize(
    "call",
    [
        lambda model: model.w.sum().backward(),
        lambda model: torch.optim.AdamW([model.w]).step(),
        lambda model: torch.optim.RMSprop([model.w]).step(),
        lambda model: freeze(model, "w[:1]"),
        freezable.num_trainable,
    ],
)
def test_a_new_shape_is_refused(call):
    model = freeze(box(), "w[:2]")
    model.w.data = torch.ones(5, 3, 2)
    model.w.grad = torch.ones(5, 3, 2)
    with refused(model, r"shape was \(4, 3, 2\), and now it is \(5, 3, 2\).*partial=False"):
        call(model)
    assert rows(freeze(unfreeze(model, partial=False), "w[:2]").w) == [2, 3, 4]


@pytest.mark.parametrize("clone", [lambda m: m, through_a_pickle, through_a_freeze_state])
@pytest.mark.parametrize(
    "call",
    [
        lambda m: freeze(m, "weight[:4]"),
        lambda m: freeze(freeze(m, "weight[:2]"), "weight[2:]"),
        lambda m: freeze(freeze(m, "weight[:4]"), "bias"),
        lambda m: unfreeze(freeze(freeze(m, "weight[:4]"))),
        lambda m: train_only(m, "*", exclude="weight[:4]"),
    ],
)
def test_a_new_shape_is_refused_when_an_index_froze_every_row(call, clone):
    model = clone(call(nn.Linear(4, 4)))
    model.weight.data, model.bias.data = torch.ones(6, 4), torch.ones(6)
    with refused(model, r"Linear.weight were frozen when its shape was \(4, 4\)"):
        model(torch.ones(4))
    with torch.no_grad():
        model(torch.ones(4))


@pytest.mark.parametrize("first", ["weight[:2]", "weight[:4]"])
def test_a_parameter_that_is_frozen_by_name_may_be_resized(first):
    model = train_only(freeze(nn.Linear(4, 4), first), "bias")
    model.weight.data = torch.ones(4, 6)
    model(torch.ones(6))
    assert not model._forward_pre_hooks


def test_replacing_a_layer_warns_if_that_loses_its_entries():
    model = freeze(container(body=nn.Sequential(nn.BatchNorm1d(4))), "body.0.weight[:2]")
    model.body = copy.deepcopy(model.body)
    model = nn.SyncBatchNorm.convert_sync_batchnorm(model)
    model.body = nn.Sequential(model.body)
    assert freezable.num_frozen(model) == 2
    with pytest.warns(FreezableWarning, match="Entries of 'body.0.0.weight' were frozen, but"):
        model.body = nn.Sequential(nn.Sequential(nn.BatchNorm1d(6)))


@pytest.mark.parametrize(
    ("shape", "pick"), [((800, 2), lambda i: 2 * i), ((2, 400), lambda i: (0, i))]
)
def test_many_indexes_take_linear_time(shape, pick):
    def calls(count):
        model, picks = box(shape), [entries("w", pick(i)) for i in range(count)]
        with cProfile.Profile() as profile:
            frozen = freezable.num_frozen(freeze(model, picks))
            assert frozen == count * model.w[pick(0)].numel()
            assert freezable.num_frozen(unfreeze(model, picks)) == 0
        return sum(entry.callcount for entry in profile.getstats())

    assert calls(400) < 11 * calls(40)


def test_a_freeze_state_replaces_entries_and_needs_their_shape():
    model, plain = freeze(box(), "w[:2]"), freezable.freeze_state(box())
    with pytest.raises(FreezableError, match="entries are for another shape of 'w'"):
        freezable.load_freeze_state(box((5, 3, 2)), freezable.freeze_state(model))
    freezable.load_freeze_state(model, plain)
    assert (freezable.freeze_state(model), rows(model.w)) == (plain, [0, 1, 2, 3])


@pytest.mark.parametrize(
    "damage",
    [
        {"rows": [0, 3]},
        {"rows": [0, 1]},
        {"rows": [2, 0]},
        {"rows": [0, 2, 9]},
        {"rows": [-2, 0]},
        {"rows": "0:2"},
        {"mask": "AAAA", "shape": [4, 1, 1]},
        {"mask": "", "shape": [4, 1]},
        {"mask": "", "shape": [4, 1, 1]},
        {"rows": [0, 2], "columns": [0, 1]},
        {},
    ],
)
def test_damaged_entries(damage):
    state, model = freezable.freeze_state(freeze(box(), "w[:2]")), box()
    parts = state["parameters"]["w"]["entries"]["parts"]
    parts[1] = {**damage, "freezes": parts[1]["freezes"]}
    with refused(model, r"damaged: state\['parameters'\]\['w'\]\['entries'\]"):
        freezable.load_freeze_state(model, state)


def test_summary(model):
    lines = str(freezable.summary(train_only(model, "head.fc.weight[:1]", "head.fc.bias")))
    (head,) = [line for line in lines.splitlines() if line.startswith("  head")]
    assert head.split()[2:] == ["20", "40%", "train", "partly:", "some", "entries"]
    assert lines.endswith("48 parameters: 8 trainable (17%), 40 frozen")


@pytest.mark.parametrize("index", [slice(2), torch.eye(4).bool()])
def test_verify(model, index):
    optimizer = torch.optim.AdamW(freeze(model, entries("head.fc.weight", index)).parameters())
    with freezable.verify(model, optimizer):
        backward(model)
        optimizer.step()
    with pytest.raises(freezable.VerificationError, match="entries moved: 'head.fc.weight'"):  # noqa: PT012, SIM117
        with freezable.verify(model):
            backward(model)
            model.head.fc.weight.data[0, 0] *= 0.99
    with freezable.verify(model):
        backward(unfreeze(model, "head.fc.weight[0]"))
        optimizer.step()


def reloaded(model):
    twin = container(embed=nn.Embedding(12, 2), fc=nn.Linear(1, 1))
    freezable.load_freeze_state(twin, json.loads(json.dumps(freezable.freeze_state(model))))
    return twin


@pytest.mark.parametrize("clone", [lambda m: m, copy.deepcopy, reloaded])
@pytest.mark.parametrize(
    "call",
    [
        lambda m: train_only(m, "*"),
        lambda m: unfreeze(freeze(m, "fc")),
        lambda m: train_only(freeze(m), "embed, fc"),
        lambda m: freezable.FreezeSchedule({0: "fc", 1: "*"}).apply(m, 1),
    ],
)
def test_rows_that_were_off_by_hand_stay_off(clone, call):
    model = container(embed=nn.Embedding(12, 2).requires_grad_(False), fc=nn.Linear(1, 1))
    model = clone(unfreeze(model, "embed.weight[10:]", partial=False))
    call(model)
    assert freezable.num_trainable(model, "embed") == 4
    assert freezable.num_trainable(unfreeze(model, partial=False), "embed") == 24
