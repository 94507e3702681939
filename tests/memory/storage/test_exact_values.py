"""Whatever is read from a stored weight is exact, and whatever is written to it is kept."""

import copy
import io
import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.stored import WAYS, Net, assert_same_values, error, stored_names, tokens, twins
from torch import nn

import freezable
from freezable import FreezableError, compress_frozen, freeze, offload_frozen, unfreeze

each_way = pytest.mark.parametrize("way", WAYS)


def rotate(layer):
    """As adapters of the OFT kind merge."""
    rotation = torch.eye(64).roll(1, 0).to(layer.weight.device)
    layer.weight.copy_(torch.mm(rotation, layer.weight.t()).t())


def add_through_data(layer):
    layer.weight.data += 1


def assign_data(layer):
    layer.weight.data = layer.weight.data * 2


def swap_data_and_back(layer):
    backup = layer.weight.data
    layer.weight.data = torch.zeros_like(backup)
    layer.weight.data = backup


def initialise(layer):
    torch.manual_seed(1)
    nn.init.normal_(layer.weight)


def write_to_copies(layer):
    layer.weight.clone().zero_()
    layer.weight.half().zero_()


def ones(layer):
    return torch.ones_like(layer.weight)


WRITES = {
    "in place": lambda layer: layer.weight.mul_(3),
    "row": lambda layer: layer.weight[3].fill_(2),
    "columns": lambda layer: layer.weight.t()[5:20:2].add_(1),
    "chunks": lambda layer: [part.add_(i) for i, part in enumerate(layer.weight.chunk(4, 1))],
    "mask": lambda layer: layer.weight.__setitem__(layer.weight > 0, 1),
    "bytes": lambda layer: layer.weight.view(torch.uint8)[1, 5:11].zero_(),
    "one row to another": lambda layer: layer.weight[0].copy_(layer.weight[1]),
    "detached": lambda layer: layer.weight.detach().neg_(),
    "out": lambda layer: torch.mm(ones(layer), ones(layer), out=layer.weight),
    "foreach": lambda layer: torch._foreach_mul_([layer.weight, layer.bias], 2),
    "state dict": lambda layer: layer.state_dict()["weight"].mul_(-2),
    "state dict's data": lambda layer: layer.state_dict()["weight"].data[2:].zero_(),
    "load": lambda layer: layer.load_state_dict({"weight": ones(layer)}, strict=False),
    "assigning load": lambda layer: layer.load_state_dict({"weight": ones(layer)}, False, True),
    "load_weights": lambda layer: freezable.load_weights(
        layer, {"weight": ones(layer), "bias": layer.bias + 1}
    ),
    "product": rotate,
    "data +=": add_through_data,
    "data =": assign_data,
    "data = and back": swap_data_and_back,
    "init": initialise,
    "copies": write_to_copies,
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("way", ["int8", "offloaded"])
def test_a_write_is_kept_and_the_next_pass_sees_it(way, write, device):
    model, twin = twins(device)
    handle = WAYS[way](model)
    model(tokens(device))
    with torch.no_grad():
        WRITES[write](model.layers[1][0])
        WRITES[write](twin.layers[1][0])
    assert_same_values(model, twin)
    fresh = copy.deepcopy(twin)
    WAYS[way](fresh)
    assert torch.equal(model(tokens(device)), fresh(tokens(device)))
    assert stored_names(model) == stored_names(fresh)
    handle.remove()
    assert_same_values(model, twin)


@each_way
def test_a_state_dict_that_is_kept_can_be_written_through_at_any_time(way, device):
    layer, x = freeze(nn.Linear(64, 64, bias=False).to(device)), torch.eye(64).to(device)
    WAYS[way](layer)
    kept = layer.state_dict()["weight"]
    assert type(kept) is torch.Tensor
    assert kept.data_ptr() == layer.state_dict()["weight"].data_ptr()
    for value in (1.0, 2.0, 4.0):
        kept.data.fill_(value)
        assert error(layer(x), torch.full((64, 64), value)) < 1e-6
    kept.data.fill_(8)
    del kept
    assert error(layer(x), torch.full((64, 64), 8)) < 1e-6


def saved_and_loaded(value, **options):
    torch.save(value, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, **options)


@each_way
@pytest.mark.parametrize(
    "duplicate",
    [
        copy.deepcopy,
        lambda model: pickle.loads(pickle.dumps(model)),
        lambda model: saved_and_loaded(model, weights_only=False),
    ],
    ids=["deepcopy", "pickle", "torch.save"],
)
def test_a_copy_is_a_plain_model_with_the_exact_values(way, duplicate):
    model, twin = twins()
    model.handle = WAYS[way](model)
    other = duplicate(model)
    assert {type(param) for param in other.parameters()} == {nn.Parameter}
    assert torch.equal(other(tokens()), twin(tokens()))
    other.layers[0][0].weight.zero_()
    other.handle.remove()
    assert stored_names(model)
    assert_same_values(model, twin)
    assert freezable.num_frozen(unfreeze(other)) == 0


@each_way
def test_reads_outside_a_forward_pass_are_exact(way, device):
    model, twin = twins(device)
    WAYS[way](model)
    model(tokens(device)).sum().backward()
    mine, theirs = model.layers[0][0].weight, twin.layers[0][0].weight
    assert isinstance(mine, nn.Parameter)
    assert torch.equal(mine @ mine, theirs @ theirs)
    assert torch.equal(mine.T.reshape(-1), theirs.T.reshape(-1))
    assert torch.equal(nn.Parameter(mine), theirs)
    assert mine.tolist() == theirs.tolist()
    assert mine[1, 2].item() == theirs[1, 2].item()
    assert repr(mine) == repr(theirs)
    assert f"{mine[1, 2]:.9f}" == f"{theirs[1, 2]:.9f}"
    assert freezable.fingerprint(model) == freezable.fingerprint(twin)
    assert torch.equal(saved_and_loaded(mine, weights_only=True), theirs)
    assert model.state_dict(keep_vars=True)["layers.0.0.weight"] is mine
    assert len({param.data_ptr() for param in model.parameters()}) == 8


def test_dlpack_shares_the_exact_values():
    layer = freeze(nn.Linear(64, 64, bias=False))
    compress_frozen(layer)
    torch.from_dlpack(layer.weight).fill_(1)
    assert error(layer(torch.eye(64)), torch.ones(64, 64)) < 1e-6


class Unmerging(nn.Linear):
    def forward(self, x):
        self.weight.data = torch.mm(torch.eye(64), self.weight.data)
        return super().forward(x)


def test_a_product_through_data_is_exact_inside_a_forward_pass_too():
    layer = freeze(Unmerging(64, 64))
    before = layer.weight.clone()
    compress_frozen(layer)
    layer(torch.ones(64))
    assert torch.equal(layer.weight, before)


class Interrupted(nn.Linear):
    def forward(self, x):
        raise KeyboardInterrupt


def test_products_are_exact_again_after_an_interrupted_pass():
    layer = freeze(Interrupted(64, 64))
    before = layer.weight.clone()
    compress_frozen(layer)
    with pytest.raises(KeyboardInterrupt):
        layer(None)
    assert torch.equal(layer.weight @ torch.eye(64), before)


class Casting(nn.Linear):
    def forward(self, x):
        return self.weight.half()


def test_a_cast_from_a_forward_pass_is_a_copy(device):
    layer = freeze(Casting(64, 64).to(device))
    before = layer.weight.clone()
    compress_frozen(layer)
    first, second = layer(None), layer(None)
    first[0].zero_()
    assert not first[0].any()
    assert torch.equal(layer.weight, before)
    layer.weight.add_(1)
    assert torch.equal(second, before.half())


@pytest.mark.parametrize("kind", ["weight_norm", "spectral_norm", "orthogonal"])
def test_a_parametrization_can_be_added_and_removed(kind):
    model, twin = twins()
    handle = compress_frozen(model)
    for one in (model, twin):
        torch.manual_seed(0)
        getattr(nn.utils.parametrizations, kind)(one.layers[0][0])
    assert error(model(tokens()), twin(tokens())) < 0.02
    for one in (model, twin):
        nn.utils.parametrize.remove_parametrizations(one.layers[0][0], "weight")
    handle.remove()
    assert stored_names(model) == []
    assert_same_values(model, twin)


def test_what_would_crash_or_be_lost_is_refused():
    model, twin = twins()
    offload_frozen(model)
    with pytest.raises(FreezableError, match="clone"):
        twin.embed.weight.data = model.embed.weight.data
    with pytest.raises(FreezableError, match="in place"):
        model.embed.weight.t_()
    assert_same_values(model, twin)


@each_way
def test_conversions_give_what_they_give_a_plain_model(way):
    model, twin = twins()
    identities = list(map(id, model.parameters()))
    WAYS[way](model)
    for convert in (nn.Module.cpu, nn.Module.share_memory, nn.Module.double, nn.Module.bfloat16):
        assert_same_values(convert(model), convert(twin))
        assert error(model(tokens()), twin(tokens())) < 0.03
    assert list(map(id, model.parameters())) == identities


LAYERS = st.integers(0, 2)
ACTIONS = st.one_of(
    st.tuples(st.sampled_from(["freeze", "unfreeze", "on by hand", "off by hand"]), LAYERS),
    st.tuples(st.sampled_from(["step", "block", "save", "load", "copy", "restart"]), LAYERS),
    st.tuples(st.sampled_from(list(WRITES)), LAYERS),
)


def act(model, action, index, saves):
    layer = model.layers[index][0]
    if action == "freeze" and layer.weight.requires_grad:
        freeze(layer)
    elif action == "unfreeze":
        freezable.train_only(model, "gain", layer, partial=False)
    elif action.endswith("by hand"):
        layer.requires_grad_(action.startswith("on"))
    elif action == "block":
        with freezable.as_frozen(model):
            model(tokens())
    elif action == "step":
        model(tokens()).sum().backward()
        with torch.no_grad():  # by an amount that does not depend on the small copies
            for param in model.parameters():
                param += 0 if param.grad is None else 0.125
        model.zero_grad()
    elif action == "save":
        saves.append(saved_and_loaded(model.state_dict()))
    elif action == "load" and saves:
        model.load_state_dict(saves[index % len(saves)])
    elif action == "copy":
        saves.append(copy.deepcopy(model).state_dict())
    elif action in WRITES:
        with torch.no_grad():
            WRITES[action](layer)


@pytest.mark.filterwarnings("ignore::freezable.FreezableWarning")
@settings(max_examples=60)
@given(st.sampled_from(list(WAYS)), st.lists(ACTIONS, min_size=5, max_size=20))
def test_any_mix_of_freezes_writes_saves_and_loads_ends_with_the_exact_values(way, actions):
    torch.manual_seed(0)
    (model, twin), saves, twin_saves = twins(build=Net), [], []
    handle = WAYS[way](model)
    for action, index in actions:
        if action == "restart":
            handle.remove()
            handle = WAYS[way](model)
        act(model, action, index, saves)
        act(twin, action, index, twin_saves)
        assert_same_values(model, twin)
    fresh = copy.deepcopy(twin)
    WAYS[way](fresh)
    assert torch.equal(model(tokens()), fresh(tokens()))
    assert stored_names(model) == stored_names(fresh)
    handle.remove()
    assert not stored_names(model)
    assert_same_values(model, twin)
