"""`upcast_trainable`, with torch alone."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from support.models import assert_equal, weights
from torch import nn

import freezable
from freezable import FreezableError, FreezeSchedule, freeze, train_only, unfreeze, upcast_trainable
from freezable._core.transaction import transaction
from freezable._memory.precision import optimizer_state as _optimizer_state
from freezable._memory.precision.rounding import round_stochastically

BF16 = torch.bfloat16
both_halves = pytest.mark.parametrize("half", [BF16, torch.float16])
HEAD = {"head.weight", "head.bias"}
BODY = {"body.weight", "body.bias"}
LAYER_NORM = {"ln.weight", "ln.bias"}
BATCH_NORM = {"bn.weight", "bn.bias", "bn.running_mean", "bn.running_var"}


class Net(nn.Module):
    def __init__(self, half=BF16):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.bn, self.ln = nn.Embedding(8, 8), nn.BatchNorm1d(8), nn.LayerNorm(8)
        self.body, self.head = nn.Linear(8, 8), nn.Linear(8, 8)
        self.to(half)

    def forward(self, ids):
        return self.head(self.body(self.ln(self.bn(self.embed(ids)))))


def in_float32(model):
    return {name for name, t in model.state_dict().items() if t.dtype == torch.float32}


def loss_of(model, half=BF16):
    with torch.autocast("cpu", half):
        return nn.functional.cross_entropy(model(torch.arange(8)), torch.arange(8))


def step(model, optimizer, half=BF16):
    optimizer.zero_grad()
    loss_of(model, half).backward()
    optimizer.step()


def adam(model, lr=1e-4):
    return torch.optim.AdamW(model.parameters(), lr=lr)


@both_halves
def test_it_trains_as_an_upcast_by_hand_does_with_a_scaler_and_accumulation(half):
    ours, by_hand = train_only(Net(half), "head, bn"), train_only(Net(half), "head, bn")
    params, optimizer = list(ours.parameters()), adam(ours)
    upcast_trainable(ours)
    by_hand.head.float(), by_hand.bn.float()
    for model, its in ((ours, optimizer), (by_hand, adam(by_hand))):
        scaler = torch.amp.GradScaler("cpu", init_scale=64.0)
        for _ in range(3):
            its.zero_grad()
            for _ in range(2):
                scaler.scale(loss_of(model, half)).backward()
            scaler.step(its)
            scaler.update()
    assert_equal(weights(ours), weights(by_hand))
    assert (ours.head.weight != Net(half).head.weight).all()
    assert all(old is new for old, new in zip(params, ours.parameters()))


def test_gradients_and_ties_come_along():
    model = Net()
    model.head.weight = model.embed.weight
    loss_of(train_only(model, "head, embed")).backward()
    gradient = model.head.weight.grad.float()
    upcast_trainable(model)
    assert model.head.weight is model.embed.weight
    assert_equal(model.head.weight.grad, gradient)
    loss_of(model).backward()


@pytest.mark.parametrize(
    ("part", "expected"),
    [
        ("body", BODY),
        ("bn.bias", BATCH_NORM),
        ("ln.bias", LAYER_NORM),
        ("embed", {"embed.weight"} | LAYER_NORM | BATCH_NORM),
    ],
)
def test_norms_go_along_only_where_they_must_and_order_does_not_matter(part, expected):
    early, late = Net(), train_only(Net(), part)
    upcast_trainable(early), upcast_trainable(late)
    assert in_float32(train_only(early, part)) == in_float32(late) == expected
    assert_equal(weights(early), weights(late))
    loss_of(early).backward()


@both_halves
def test_what_has_moved_stays_until_the_handle_rounds_it(half):
    model = train_only(Net(half), "head")
    with upcast_trainable(model) as handle:
        assert upcast_trainable(model) is handle
        step(model, adam(model), half)
        unfreeze(model.body)
        freeze(model.head)
        assert in_float32(model) == HEAD | BODY
        trained = round_stochastically(model.head.weight, half)
        assert in_float32(freeze(model)) == HEAD
    assert_equal(model.head.weight, trained)
    assert not in_float32(unfreeze(model, partial=False))
    assert vars(model.head).keys() == vars(Net().head).keys()


def test_blocks_and_passing_releases_change_nothing():
    model = train_only(Net(), "head")
    with freezable.as_frozen(model):
        upcast_trainable(model)
        assert in_float32(model) == HEAD
    kept = model.body.weight.data  # so that its address cannot be used again
    schedule = FreezeSchedule({0: "head", 1: "head, body"})
    schedule.apply(model, 0)
    assert model.body.weight.data_ptr() == kept.data_ptr()
    schedule.apply(model, 1)
    assert in_float32(model) == HEAD | BODY


def test_a_release_under_inference_mode_still_trains():
    model = train_only(Net(), "head")
    upcast_trainable(model)
    with torch.inference_mode():
        unfreeze(model, "body")
    step(model, adam(model))
    assert model.body.weight.grad.dtype == torch.float32


def test_a_call_that_fails_takes_its_casts_back():
    model = train_only(Net(), "ln")
    upcast_trainable(model)
    before = weights(model)

    @transaction
    def fail():
        train_only(model, "embed")
        raise KeyError

    with pytest.raises(KeyError):
        fail()
    assert_equal(weights(model), before)


@pytest.mark.parametrize("options", [{}, {"fused": True}, {"foreach": True}], ids=str)
def test_optimizer_state_is_converted_before_the_next_step(options):
    model, by_hand = train_only(Net(), "head"), train_only(Net(), "head")
    ours, its = (torch.optim.AdamW(m.parameters(), **options) for m in (model, by_hand))
    step(model, ours), step(by_hand, its)
    handle = upcast_trainable(model)
    for change, dtype in ((lambda: None, torch.float32), (handle.remove, BF16)):
        change()
        by_hand.head.to(dtype).load_state_dict(model.head.state_dict())
        its.load_state_dict(its.state_dict())
        step(model, ours), step(by_hand, its)
        assert_equal(weights(model), weights(by_hand))
        assert_equal(ours.state_dict()["state"], its.state_dict()["state"])


class HalfMomentum(torch.optim.Optimizer):
    """It keeps its state in bfloat16, as timm's `AdafactorBigVision` does."""

    def __init__(self, params):
        super().__init__(params, {"momentum_dtype": BF16})

    def __setstate__(self, state):
        super().__setstate__(state)
        for own in self.state.values():
            own["momentum"] = own["momentum"].to(BF16)

    @torch.no_grad()
    def step(self):
        for param in self.param_groups[0]["params"]:
            momentum = self.state[param].setdefault("momentum", torch.zeros_like(param, dtype=BF16))
            param.sub_(momentum.mul_(0.9).add_(param.grad), alpha=0.01)


def test_state_that_is_in_half_precision_on_purpose_stays_so_after_a_resume():
    model, resumed = train_only(Net(), "head"), train_only(Net(), "head")
    upcast_trainable(model), upcast_trainable(resumed)
    first, second = (HalfMomentum(m.head.parameters()) for m in (model, resumed))
    step(model, first)
    resumed.load_state_dict(model.state_dict())
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    step(model, first), step(resumed, second)
    assert {state["momentum"].dtype for state in second.state.values()} == {BF16}
    assert_equal(weights(resumed), weights(model))


def test_state_from_before_the_first_upcast_of_a_process_is_converted():
    class Loading(torch.optim.AdamW):
        def load_state_dict(self, state):
            super().load_state_dict(state)

    optimizer = Loading((model := train_only(Net(), "head")).parameters())
    step(model, optimizer)
    # Earlier tests have made us watch all steps.
    _optimizer_state._last_up_to_date.pop(optimizer, None)
    upcast_trainable(model)
    step(model, optimizer)
    assert {state["exp_avg"].dtype for state in optimizer.state.values()} == {torch.float32}


LOADERS = {
    "torch": lambda model, state: model.load_state_dict(state),
    "assign": lambda model, state: model.load_state_dict(state, assign=True),
    "ours": freezable.load_weights,
    "by child": lambda model, state: [
        child.load_state_dict({key: state[f"{name}.{key}"] for key in child.state_dict()})
        for name, child in model.named_children()
    ],
}


@pytest.mark.parametrize("loader", LOADERS)
@pytest.mark.parametrize("part", ["embed", "bn", "body"])
def test_loading_upcasts_what_could_not_hold_its_values(loader, part):
    saved, model = train_only(Net(), part), train_only(Net(), "head")
    upcast_trainable(saved), upcast_trainable(model)
    step(saved, adam(saved))
    state = weights(train_only(saved, "head"))
    LOADERS[loader](model, {**state, "head.bias": state["head.bias"].to(BF16)})
    assert_equal(weights(model), state)


@pytest.mark.parametrize("loader", ["torch", "ours"])
def test_loading_float32_values_that_fit_upcasts_nothing(loader):
    model = train_only(Net(), "head")
    upcast_trainable(model)
    LOADERS[loader](model, Net().float().state_dict())
    assert in_float32(model) == HEAD


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_an_ordinary_model_and_the_handle_keeps_nothing_alive(clone):
    model = Net()
    handle = upcast_trainable(train_only(model, "head"))
    assert in_float32(unfreeze(clone(model))) == HEAD
    alive = weakref.ref(model)
    del model
    gc.collect()
    assert alive() is None
    handle.remove()


def test_integer_and_lazy_parameters():
    model = nn.Sequential(nn.LazyLinear(2, dtype=BF16))
    model.codes = nn.Parameter(torch.ones(2, dtype=torch.int8), requires_grad=False)
    upcast_trainable(model)
    model(torch.ones(3))
    assert in_float32(model) == {"0.weight", "0.bias"}


def test_frozen_entries_keep_their_values():
    model = train_only(Net(), "embed.weight[6:]")
    upcast_trainable(model)
    step(model, adam(model))
    moved = (model.embed.weight != Net().embed.weight).any(1)
    assert moved.tolist() == [False] * 6 + [True] * 2


def test_a_flat_vector_works_after_the_upcast_and_is_refused_before_it():
    model = train_only(Net(), "head, body")
    flat = freezable.flatten_params(model)
    with pytest.raises(FreezableError, match="'body.weight'.* part of a flat vector"):
        upcast_trainable(model)
    assert not in_float32(train_only(model, "ln"))

    model = train_only(Net(), "head, body")
    upcast_trainable(model)
    flat = freezable.flatten_params(model)
    step(freeze(model, "body"), torch.optim.SGD([flat], lr=1e-3))
    assert (model.head.bias != Net().head.bias).all()


def test_a_flat_vector_beside_the_upcast_part_is_loaded_as_usual():
    model = Net()
    flat = freezable.flatten_params(model.head)
    upcast_trainable(model.body)
    state = {key: torch.rand(value.shape) for key, value in model.state_dict().items()}
    freezable.load_weights(model, state, exclude="bn")
    assert torch.equal(model.body.weight, state["body.weight"])
    assert torch.equal(flat[:64], state["head.weight"].bfloat16().flatten())


def test_a_release_that_would_separate_shared_memory_is_refused():
    model = train_only(Net(), "ln")
    model.head.weight.data = model.body.weight.data
    upcast_trainable(model)
    with pytest.raises(FreezableError, match="'body.weight', 'head.weight' to .* share memory"):
        unfreeze(model)
    assert set(freezable.select(model, trainable=True)) == in_float32(model) == LAYER_NORM


def test_two_overlapping_modules_are_refused():
    model = Net()
    upcast_trainable(model.head)
    with pytest.raises(FreezableError, match="in common with a Linear that is upcast already"):
        upcast_trainable(model)
    assert in_float32(model) == HEAD


def test_a_refused_load_upcasts_nothing():
    model = train_only(Net(), "head")
    upcast_trainable(model)
    before = weights(model)
    state = {name: value + 1e-4 for name, value in Net().float().state_dict().items()}
    state["bn.num_batches_tracked"] = torch.tensor(0)
    with pytest.raises(FreezableError, match="Not in the model"):
        freezable.load_weights(model, {**state, "other": torch.ones(1)})
    assert_equal(weights(model), before)


def test_compact_changes_load_without_rounding():
    def build():
        model = nn.Sequential(nn.Embedding(512, 8), Net()).bfloat16()
        nn.init.ones_(model[0].weight)
        upcast_trainable(train_only(model, "1.head"))
        return model

    saved, model = train_only(build(), "0"), build()
    with torch.no_grad():
        saved[0].weight[-1] += 1e-4
    freezable.load_weights(model, freezable.changed_state_dict(saved, build(), compact=True))
    assert_equal(model[0].weight, saved[0].weight)


@pytest.mark.slow
def test_compiled_code_follows():
    model = train_only(Net(), "head")
    compiled = torch.compile(model, backend="aot_eager")
    loss_of(compiled).backward()
    upcast_trainable(compiled)
    model.zero_grad()
    loss_of(compiled).backward()
    gradient, model.head.weight.grad = model.head.weight.grad, None
    loss_of(model).backward()
    assert_equal(gradient, model.head.weight.grad)


def test_state_that_float16_cannot_hold_does_not_throw_a_weight_off():
    model = nn.ModuleDict({"a": nn.Linear(2, 2), "b": nn.Linear(2, 2)}).half()
    upcast_trainable(model)
    optimizer, before = torch.optim.Adam(model.parameters()), model.a.weight.clone()
    for part, rate, gradient in [("a", 0.0, 1e-3), ("b", 1e-4, 1.0), ("a", 1e-4, 0.0)]:
        weight = train_only(model, part)[part].weight
        weight.grad, optimizer.param_groups[0]["lr"] = torch.full_like(weight, gradient), rate
        optimizer.step()
    assert (model.a.weight - before).abs().max() <= 1e-4


@pytest.mark.parametrize("norm", [nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm])
def test_the_vectors_of_a_spectral_norm_go_with_their_weight(norm):
    model = freeze(nn.Sequential(norm(nn.Linear(4, 4)), norm(nn.Linear(4, 4))).to(BF16), "0")
    with upcast_trainable(model):
        assert in_float32(model) == {name for name in model.state_dict() if name[0] == "1"}
        with torch.autocast("cpu", BF16):
            model(torch.ones(4)).sum().backward()
        assert all(param.grad is not None for param in model[1].parameters())
    assert not in_float32(model)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_rounds_back_as_the_original_does(clone):
    handle = upcast_trainable(model := train_only(Net(), "embed"))
    step(model, adam(model))
    upcast_trainable(twin := clone(model)).remove()
    assert in_float32(model)
    handle.remove()
    assert not in_float32(twin)
    assert_equal(weights(twin), weights(model))


@pytest.mark.parametrize("convert", [nn.Module.half, lambda module: module.to("cpu", BF16)])
def test_a_cast_that_would_round_what_trains_is_refused(convert):
    handle = upcast_trainable(model := train_only(Net(), "head"))
    step(model, adam(model))
    before = weights(model)
    for part in (model, model.head):
        with pytest.raises(FreezableError, match=r"weight', .* while they are upcast.*remove\(\)"):
            convert(part)
    assert_equal(weights(model.cpu().share_memory()), before)
    convert(model.body)
    handle.remove()
    assert len({param.dtype for param in convert(model).parameters()}) == 1


def test_a_model_that_the_user_makes_float32_stays_so():
    with upcast_trainable(model := train_only(Net(), "head, body")):
        step(model, adam(model.head))
        before = weights(model.float())
        freeze(model, "body")
    assert_equal(weights(model), before)


class Scaled(nn.Linear):
    """Its weight holds codes."""

    def forward(self, x):
        return nn.functional.linear(x, self.weight.to(x.dtype) / 4)


def test_float8_trains_in_float32_and_is_never_rounded_back():
    def build():
        torch.manual_seed(0)
        layers = nn.Linear(4, 4), nn.Linear(4, 4), Scaled(4, 4, bias=False)
        model = nn.Sequential(*layers).to(torch.float8_e4m3fn)
        return model, upcast_trainable(model)

    model, handle = build()
    assert in_float32(model) == {"0.weight", "0.bias", "1.weight", "1.bias"}
    assert in_float32(train_only(model, "1")) == {"1.weight", "1.bias"}
    with torch.autocast("cpu", BF16):
        model(torch.ones(4)).sum().backward()
    adam(model).step()
    trained, (resumed, _) = weights(model[1]), build()
    freeze(resumed).load_state_dict(model.state_dict())
    handle.remove()
    assert (trained["weight"] != build()[0][1].weight).any()
    assert_equal([weights(model[1]), weights(resumed[1])], [trained, trained])


@pytest.mark.parametrize("kind", [nn.RNN, nn.GRU, nn.LSTM])
def test_an_rnn_has_one_dtype_and_is_flattened_after_each_cast(kind):
    class Watched(kind):
        def flatten_parameters(self):
            flattened.append({param.dtype for param in self.parameters()})
            super().flatten_parameters()

    flattened = []
    rnn = train_only(Watched(4, 4, num_layers=2, dtype=BF16), "*_l1")
    flattened.clear()
    with upcast_trainable(rnn), torch.autocast("cpu", BF16):
        rnn(torch.ones(3, 4))[0].sum().backward()
        assert rnn.weight_ih_l1.grad.dtype == torch.float32
    assert flattened == [{torch.float32}, {BF16}]


class OwnNorm(nn.Module):
    def __init__(self, bias):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(8, dtype=BF16))
        self.bias = nn.Parameter(torch.zeros(8, dtype=BF16)) if bias else None

    def forward(self, x):
        return self.normalise(x)

    def normalise(self, x):
        return nn.functional.layer_norm(x, [8], self.weight, self.bias)


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("part", ["embed", "ln.weight", "head"])
def test_a_norm_of_the_users_own_goes_along(part, bias):
    model = Net()
    model.ln = OwnNorm(bias)
    upcast_trainable(train_only(model, part))
    loss_of(model).backward()
    assert ("ln.weight" in in_float32(model)) == (part != "head")


def test_state_that_an_optimizer_loads_by_itself_keeps_its_dtype():
    class Wide(torch.optim.Optimizer):
        def load_state_dict(self, state):
            self.state.update(zip(self.param_groups[0]["params"], state["state"].values()))

        def step(self):
            for param in self.param_groups[0]["params"]:
                self.state[param].setdefault("sum", torch.zeros(param.shape)).add_(param.grad)

    model = train_only(Net(), "head")
    optimizer = Wide(model.head.parameters(), {})
    with upcast_trainable(model):
        step(model, optimizer)
    step(model, optimizer)
    assert {state["sum"].dtype for state in optimizer.state.values()} == {torch.float32}


@pytest.mark.parametrize("wide", [torch.float32, torch.float64], ids=str)
def test_a_cast_is_refused_also_where_what_trains_needed_no_upcast(wide):
    model = train_only(Net().to(wide), "head")
    handle, before = upcast_trainable(model), weights(model)
    for convert in (model.bfloat16, model.head.half):
        with pytest.raises(FreezableError, match=r"Cannot cast .*weight'.*cast the model first"):
            convert()
    assert_equal(weights(model), before)
    assert {param.dtype for param in model.body.bfloat16().parameters()} == {BF16}
    handle.remove()
    assert {param.dtype for param in model.bfloat16().parameters()} == {BF16}
