"""`Rotation` in a plain loop, with torch alone."""

import copy
import gc
import pickle
import random
import weakref

import pytest
import torch
from support.models import assert_equal, weights
from torch import nn

import freezable
from freezable import FreezableError, Rotation, upcast_trainable
from freezable._memory.precision.rounding import round_stochastically

BF16 = torch.bfloat16


class Stack(nn.Module):
    def __init__(self, dtype=torch.float32, depth=4):
        super().__init__()
        torch.manual_seed(0)
        self.embed = nn.Embedding(8, 16)
        self.layers = nn.Sequential(
            *(
                nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 16), nn.Dropout())
                for _ in range(depth)
            )
        )
        self.head = nn.Linear(16, 8)
        self.to(dtype)

    def forward(self, ids):
        return self.head(self.layers(self.embed(ids)))


def adam(model, lr=1e-3):
    return torch.optim.AdamW(model.parameters(), lr=lr)


def step(model, optimizer, seed):
    torch.manual_seed(seed)
    optimizer.zero_grad()
    with torch.autocast("cpu", BF16, enabled=any(p.dtype == BF16 for p in model.parameters())):
        nn.functional.cross_entropy(model(torch.arange(8)), torch.arange(8)).backward()
    optimizer.step()


def training(model):
    return [i for i, layer in enumerate(model.layers) if freezable.num_trainable(layer)]


def turns(rotation, positions, model=None):
    model, found = model or Stack(), []
    optimizer = adam(model)
    for position in positions:
        rotation.apply(model, position, optimizer)
        found.append(training(model))
    return found


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"order": "ascending"}, [[0], [1], [2], [3], [0]]),
        ({"order": "descending"}, [[3], [2], [1], [0], [3]]),
        ({"order": "descending", "count": 3}, [[1, 2, 3], [0], [1, 2, 3], [0], [1, 2, 3]]),
        ({"order": "ascending", "exclude": "layers.1"}, [[0], [2], [3], [0], [2]]),
        ({"count": 9}, [[0, 1, 2, 3]] * 5),
    ],
    ids=str,
)
def test_the_turns(options, expected):
    found = turns(Rotation("layers", every=2, **options), range(10))
    assert found[::2] == found[1::2] == expected


def test_a_random_order_depends_only_on_the_seed_and_the_round():
    model = Stack()
    before = random.getstate(), torch.get_rng_state().tolist()
    found = turns(Rotation("layers", every=1), range(12), model)
    assert before == (random.getstate(), torch.get_rng_state().tolist())
    rounds = [found[:4], found[4:8], found[8:]]
    assert all(sorted(one) == [[0], [1], [2], [3]] for one in rounds)
    assert len(set(map(str, rounds))) > 1
    assert turns(Rotation("layers", every=1), range(11, -1, -1)) == found[::-1]
    assert turns(Rotation("layers", every=1, seed=1), range(12)) != found


def test_a_layer_that_is_switched_off_gets_a_turn_only_without_partial():
    for partial, expected in ((True, [[1], [2]]), (False, [[0], [1]])):
        (model := Stack()).layers[0].requires_grad_(False)
        rotation = Rotation("layers", every=1, order="ascending", partial=partial)
        assert turns(rotation, range(2), model) == expected


@pytest.mark.parametrize("dtype", [torch.float32, BF16], ids=str)
def test_it_trains_as_a_new_optimizer_for_each_turn_does(dtype):
    model, by_hand = Stack(dtype), Stack(dtype).requires_grad_(False)
    rotation = Rotation("layers", every=2, order="descending", always="head", eval=False)
    optimizer, for_head = adam(model), adam(by_hand.head.float().requires_grad_())
    upcast_trainable(model)
    for turn in range(6):
        for_layer = adam(layer := by_hand.layers[3 - turn % 4].float().requires_grad_())
        for position in (2 * turn, 2 * turn + 1):
            assert rotation.apply(model, position, optimizer) == (position == 2 * turn)
            step(model, optimizer, position)
            for_head.zero_grad()
            step(by_hand, for_layer, position)
            for_head.step()
            assert_equal(weights(model), weights(by_hand))
            trains = {param for param in model.parameters() if param.requires_grad}
            assert set(optimizer.state) == trains
            assert {param for param in model.parameters() if param.grad is not None} == trains
        for param in layer.requires_grad_(False).parameters():
            param.grad = None
            param.data = round_stochastically(param, dtype, turn) if dtype == BF16 else param.data


def test_what_trains_in_both_turns_keeps_everything():
    model = Stack(BF16)
    rotation, optimizer = Rotation("layers", every=1, always="layers.2, *.bias"), adam(model)
    rotation.apply(model, 0, optimizer), upcast_trainable(model)
    kept = [*model.layers[2].parameters(), model.layers[0][1].bias]
    for position in range(5):
        before = [param.clone() for param in kept]
        rotation.apply(model, position, optimizer)
        assert_equal(kept, before)
        step(model, optimizer, position)
    assert {optimizer.state[param]["step"].item() for param in kept} == {5}


def test_an_update_that_repeats_is_not_rounded_away():
    model = nn.Sequential(*(nn.Linear(64, 64, bias=False, dtype=BF16) for _ in range(2)))
    nn.init.ones_(model[0].weight)
    rotation = Rotation("0, 1", every=1, order="ascending")
    optimizer = torch.optim.SGD(model.parameters(), lr=2**-11)  # a sixteenth of bfloat16's step
    upcast_trainable(model)
    for position in range(64):
        rotation.apply(model, position, optimizer)
        if position % 2 == 0:
            model[0].weight.grad = -torch.ones(64, 64)
            optimizer.step()
    moved = model[0].weight.float() - 1
    assert moved.mean().item() == pytest.approx(32 * 2**-11, rel=0.05)
    assert (moved > 0).float().mean() > 0.8  # with the same odds in each turn, it would be 1/16


@pytest.mark.parametrize("options", [{}, {"always": "embed"}, {"eval": False, "count": 3}], ids=str)
def test_it_resumes_bit_for_bit_from_every_step(options):
    def run(first, saved=None):
        model, states = Stack(BF16).eval(), []
        rotation, optimizer = Rotation("layers", every=2, **options), adam(model)
        rotation.apply(model, max(first - 1, 0), optimizer)
        upcast_trainable(model)
        if saved:
            model.load_state_dict(saved[0]), optimizer.load_state_dict(saved[1])
        for position in range(first, 10):
            rotation.apply(model, position, optimizer)
            step(model, optimizer, position)
            states.append(copy.deepcopy((model.state_dict(), optimizer.state_dict())))
        return states

    whole = run(0)
    for first in range(1, 10):
        assert_equal(run(first, whole[first - 1])[-1][0], whole[-1][0])


def test_several_optimizers_may_share_the_layers():
    model, rotation = Stack(), Rotation("layers", every=1)
    optimizers = [torch.optim.Adam(p for p in model.parameters() if p.dim() == n) for n in (1, 2)]
    for position in range(3):
        rotation.apply(model, position, optimizers)
        step(model, optimizers[0], position)
        optimizers[1].step()
    assert [len(optimizer.state) for optimizer in optimizers] == [3, 1]


def test_it_pickles_and_keeps_no_model_alive():
    rotation, model = Rotation("layers", every=1, seed=3), Stack()
    found, alive = turns(rotation, range(4), model), weakref.ref(model)
    assert turns(pickle.loads(pickle.dumps(rotation)), range(4)) == found
    del model
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"every": 0}, FreezableError, "`every` must be at least 1"),
        ({"every": 1.5}, TypeError, "`every` must be int"),
        ({"count": -1}, FreezableError, "`count` must be at least 1"),
        ({"order": "up"}, FreezableError, "'ascending', 'descending', 'random', not 'up'"),
        ({"seed": None}, TypeError, "`seed` must be int"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        Rotation("layers", **{"every": 1, **options})


REFUSED = {
    "finds no layers": ({"layers": "head"}, adam),
    "'layerz'": ({"layers": "layerz"}, adam),
    "nothing trainable": ({"exclude": "layers"}, adam),
    "'layers.0.0.weight'.* does not have them": ({}, lambda model: adam(model.layers[1:])),
    "'head.weight'.* does not have them": ({"always": "head"}, lambda model: adam(model.layers)),
    "flat vector": ({}, lambda model: torch.optim.Adam([freezable.flatten_params(model)])),
    "Adagrad": ({}, lambda model: torch.optim.Adagrad(model.parameters())),
    "LBFGS": ({}, lambda model: torch.optim.LBFGS(model.parameters())),
    "`optimizer` must be Optimizer": ({}, lambda model: None),
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_refusal_changes_nothing(message):
    model, (options, make_optimizer) = freezable.freeze(Stack(), "layers.3"), REFUSED[message]
    rotation = Rotation(**{"layers": "layers", "every": 1, **options})
    optimizer, before = make_optimizer(model), freezable.freeze_state(model)
    for _ in range(2):
        with pytest.raises((FreezableError, TypeError), match=message):
            rotation.apply(model, 0, optimizer)
        assert freezable.freeze_state(model) == before


def test_layers_that_are_all_switched_off_are_refused():
    (model := Stack()).layers.requires_grad_(False)
    with pytest.raises(FreezableError, match="nothing trainable in its layers"):
        Rotation(model.layers, every=1, always=model.head).apply(model, 0, adam(model))
