import copy
import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.models import ENCODER, HEAD, Net, backward, observe, plain_net, refused, trainable
from torch import nn

from freezable import FreezableError, freeze_state, load_freeze_state, unfreeze


def layered():
    model = Net()
    model.head.fc.bias.requires_grad_(False)
    model.encoder.norm.eval()
    model.encoder.freeze(exclude=nn.Dropout)
    model.freeze("*.weight", eval=False)
    return model.freeze("head")


@pytest.mark.parametrize("build", [Net, plain_net, lambda: Net().freeze()])
def test_later_calls_act_as_on_the_original(build):
    original, model = layered(), build()
    load_freeze_state(model, json.loads(json.dumps(freeze_state(original))))
    assert freeze_state(model) == freeze_state(original)
    for selector in ((), (), ("encoder",)):
        assert observe(model) == observe(original)
        for each in (model, original):
            unfreeze(each, *selector)
    assert observe(model) == (ENCODER | {"head.fc.weight"}, {"encoder.norm"})


def test_loading_drops_the_gradients_of_what_it_freezes(model):
    backward(model)
    load_freeze_state(model, freeze_state(Net().freeze("encoder")))
    assert {name for name, p in model.named_parameters() if p.grad is not None} == HEAD


def test_the_state_of_a_part_that_was_frozen_from_above(model):
    load_freeze_state(model.encoder, freeze_state(Net().freeze().encoder))
    assert trainable(model) == HEAD
    assert observe(model.unfreeze()) == (ENCODER | HEAD, set())


def test_loading_inside_a_block_counts_for_afterwards(model):
    with model.as_frozen():
        load_freeze_state(model, freeze_state(layered().unfreeze().unfreeze()))
        assert trainable(model) == set()
    assert observe(model) == observe(layered().unfreeze().unfreeze())


def test_refusals(model):
    state = freeze_state(layered())
    with refused(model, "newer freezable, in format 4.*Upgrade"):
        load_freeze_state(model, {"version": 4})
    with refused(model, r"damaged: state\['version'\] should be 1 to 3"):
        load_freeze_state(model, {**state, "version": 0})
    with refused(model, r"damaged: state should be a dict of 'version'"):
        load_freeze_state(model, model.state_dict())
    with refused(model, "`state` must be Mapping, not str", TypeError):
        load_freeze_state(model, "state.json")
    with refused(model, "it lacks 'fc.weight'.*the model lacks 'encoder.fc.weight'"):
        load_freeze_state(model.head, state)
    model.head.fc.weight = nn.Parameter(torch.ones(1).long(), requires_grad=False)
    with refused(model, "'head.fc.weight' trainable, but they are integers"):
        load_freeze_state(model, state)


JUNK = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 2) | st.sampled_from(["", "head", "tail"]),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["by", "head", 0]), inner)
    ),
    max_leaves=3,
)


@given(st.data())
def test_damaged_data_loads_as_a_valid_state_or_not_at_all(data):
    state = freeze_state(layered())
    holder = state
    while True:
        key = data.draw(
            st.sampled_from(list(holder) if isinstance(holder, dict) else range(len(holder)))
        )
        if not (
            holder[key] and isinstance(holder[key], dict | list) and data.draw(st.integers(0, 4))
        ):
            break
        holder = holder[key]
    if data.draw(st.booleans()):
        del holder[key]
    else:
        holder[key] = data.draw(JUNK)

    model = Net().freeze("encoder.fc")
    before = freeze_state(model), observe(model)
    try:
        load_freeze_state(model, copy.deepcopy(state))
    except FreezableError:
        assert (freeze_state(model), observe(model)) == before
    else:
        assert freeze_state(model)["parameters"] == state["parameters"]
        assert observe(model.unfreeze(False)) == (ENCODER | HEAD, set())
