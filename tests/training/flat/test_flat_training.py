"""A flattened model trains as its unflattened twin does."""

import copy
import functools
import io
import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.models import Net, assert_equal, backward, needs_cuda, refused, weights
from support.optimizers import OPTIMIZERS
from torch import nn, optim
from torch.nn.utils import clip_grad_norm_, prune

from freezable import FreezableError, flatten_params, freeze, train_only, unfreeze

every_optimizer = pytest.mark.parametrize("make", OPTIMIZERS.values(), ids=OPTIMIZERS)


class Run:
    def __init__(self, model, make, flat):
        self.model, self.make = copy.deepcopy(model), make
        self.flat = flatten_params(self.model, trainable_only=False, align=64) if flat else None
        self.params = [self.flat] if flat else list(self.model.parameters())
        self.optimizer = make(self.params)

    def step(self):
        self.optimizer.zero_grad()
        backward(self.model)
        self.optimizer.step()

    def resume(self):
        """Go on from a checkpoint, with a new optimizer."""
        file = io.BytesIO()
        torch.save(self.optimizer.state_dict(), file)
        self.optimizer = self.make(self.params)
        self.optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))


def compare(scenario, make, model=None, check=assert_equal):
    model, results = model or Net(tied=True), []
    for flat in (False, True):
        run = Run(model, make, flat)
        torch.manual_seed(1)
        scenario(run)
        results.append(weights(run.model))
    check(*results)
    return results[0]


def zero_grad_forms(run):
    for target in (run.optimizer, run.model):
        for set_to_none in (True, False, False):
            target.zero_grad(set_to_none)
            backward(run.model)
            run.optimizer.step()


def accumulation(run):
    for _ in range(3):
        run.optimizer.zero_grad()
        backward(run.model)
        assert run.params[0].grad is not None
        backward(run.model)
        run.optimizer.step()


def unused_parameters(run):
    for part in (run.model.head, run.model, run.model.encoder, None, run.model):
        run.optimizer.zero_grad()
        if part:
            backward(part)
        run.optimizer.step()


def clipping_the_model(run):
    for _ in range(3):
        run.optimizer.zero_grad()
        backward(run.model)
        clip_grad_norm_(run.model.parameters(), 0.01)
        run.optimizer.step()


def scaling(run):
    device = run.params[0].device
    scaler = torch.amp.GradScaler(device.type)
    for factor in (1, torch.inf, 1, 1):
        run.optimizer.zero_grad()
        scaler.scale(
            run.model(torch.randn(6, 4, device=device)).square().mean() * factor
        ).backward()
        scaler.step(run.optimizer)
        scaler.update()


def closures(run):
    def closure():
        run.optimizer.zero_grad()
        backward(run.model)
        return 7

    assert run.optimizer.step(closure) == run.optimizer.step(closure=closure) == 7


def a_loss_that_uses_flat(run):
    freeze(run.model, "*.norm")
    for _ in range(3):
        run.model.zero_grad()
        penalty = sum(p.square().sum() for p in run.params)
        (run.model(torch.randn(6, 4)).square().mean() + penalty).backward()
        run.optimizer.step()


def assigning_the_gradient(run):
    for part in (run.model, run.model.head, run.model.encoder, run.model.head):
        run.optimizer.zero_grad()
        backward(part)
        halves = [None if p.grad is None else p.grad / 2 for p in run.params]
        run.optimizer.zero_grad(part is run.model.head)
        for param, half in zip(run.params, halves):
            param.grad = half
        run.optimizer.step()


def a_scheduler(run):
    scheduler = optim.lr_scheduler.CosineAnnealingLR(run.optimizer, 4)
    for _ in range(4):
        run.step()
        scheduler.step()


def freezing_and_resuming(run):
    for stage in ("head", "*", "*.norm", "*.bias", "*"):
        train_only(run.model, run.model.head if stage == "head" else stage)
        for _ in range(2):
            run.step()
            run.resume()


@every_optimizer
@pytest.mark.parametrize(
    "scenario",
    [
        zero_grad_forms,
        accumulation,
        unused_parameters,
        clipping_the_model,
        scaling,
        closures,
        a_loss_that_uses_flat,
        assigning_the_gradient,
        a_scheduler,
        freezing_and_resuming,
    ],
)
def test_bit_for_bit(scenario, make):
    model = Net(tied=True)
    assert not torch.equal(compare(scenario, make, model)["head.fc.bias"], model.head.fc.bias)


def test_clipping_through_the_vector():
    def scenario(run):
        for _ in range(3):
            run.optimizer.zero_grad()
            backward(run.model)
            clip_grad_norm_(run.params, 0.01)
            run.optimizer.step()

    compare(scenario, OPTIMIZERS["SGD"], check=torch.testing.assert_close)


@pytest.mark.parametrize("options", [{}, {"fused": True}])
@pytest.mark.parametrize("scenario", [scaling, freezing_and_resuming])
def test_fused_and_on_an_accelerator(device, options, scenario):
    model = Net(tied=True).eval().to(device)
    model.register_forward_pre_hook(lambda _, args: args[0].to(device))
    compare(scenario, functools.partial(optim.AdamW, **options), model, torch.testing.assert_close)


@pytest.mark.parametrize("fused", [None, True])
def test_resetting_the_step_count_reaches_every_part_on_an_accelerator(accelerator, fused):
    def scenario(run):
        run.step()
        freeze(run.model, "head")
        run.step()
        for state in run.optimizer.state.values():
            state["step"].zero_()
        unfreeze(run.model)
        run.step()

    model = Net().eval().to(accelerator)
    model.register_forward_pre_hook(lambda _, args: args[0].to(accelerator))
    make = functools.partial(optim.AdamW, fused=fused)
    compare(scenario, make, model, torch.testing.assert_close)


def test_fused_sgd_takes_a_late_unfreeze():
    results = []
    for fused in (None, True):
        torch.manual_seed(0)
        run = Run(Net(), functools.partial(optim.SGD, lr=0.1, momentum=0.9, fused=fused), True)
        freezing_and_resuming(run)
        results.append(weights(run.model))
    torch.testing.assert_close(*results)


@every_optimizer
def test_vectors_longer_than_one_chunk(make):
    def scenario(run):
        for stage in ("2", "*", "1", "*"):
            train_only(run.model, stage)
            run.step()

    compare(
        scenario, make, nn.Sequential(nn.Linear(4, 640), nn.Linear(640, 640), nn.Linear(640, 4))
    )


def test_a_vector_beside_ordinary_parameters(model):
    twin = copy.deepcopy(model)
    mixed = [model.flatten_params("encoder", align=64), *model.head.parameters()]
    for module, params in ((model, mixed), (twin, twin.parameters())):
        optimizer = optim.AdamW(params)
        torch.manual_seed(1)
        for part in (module.encoder, module, module):
            optimizer.zero_grad()
            backward(part)
            optimizer.step()
    assert_equal(weights(model), weights(twin))


@pytest.mark.parametrize("shared_optimizer", [False, True])
def test_two_vectors_that_are_switched_off_in_turn(shared_optimizer):
    results = []
    for flat in (False, True):
        torch.manual_seed(0)
        model = Net()
        sides = [
            [flatten_params(part, align=64)] if flat else list(part.parameters())
            for part in (model.encoder, model.head)
        ]
        optimizers = [optim.AdamW(side) for side in sides]
        if shared_optimizer:
            optimizers = [optim.AdamW(sides[0] + sides[1])] * 2
        for turn in (0, 1, 0, 1):
            for param in sides[1 - turn]:
                param.requires_grad = False
            backward(model)
            optimizers[turn].step()
            optimizers[turn].zero_grad()
            for param in sides[1 - turn]:
                param.requires_grad = True
        results.append(weights(model))
    assert_equal(*results)


def test_hooks_see_the_state_of_this_step():
    run, seen = Run(Net(), optim.Adam, True), []

    def look(optimizer, args, kwargs):
        seen.append(int(optimizer.state[run.flat]["step"]))

    run.optimizer.register_step_post_hook(look)
    run.step()
    run.optimizer.register_step_post_hook(look)
    run.step()
    assert seen == [1, 2, 2]


def test_the_state_of_an_unsplit_vector_is_the_stock_one():
    run = Run(Net(), optim.Adam, True)
    run.step()
    state = run.optimizer.state[run.flat]
    assert (set(state), state["exp_avg"].shape) == (
        {"step", "exp_avg", "exp_avg_sq"},
        run.flat.shape,
    )


def test_lbfgs():
    def scenario(run):
        x = torch.randn(6, 4).double()

        def closure():
            run.optimizer.zero_grad()
            loss = run.model(x).sub(1).square().mean()
            loss.backward()
            return loss

        assert run.optimizer.step(closure) > 2 * closure()
        if run.flat is not None:
            with refused(run.model.freeze("*.norm"), "LBFGS would move the frozen 'encoder.norm"):
                run.optimizer.step(closure)

    make = functools.partial(optim.LBFGS, max_iter=5, line_search_fn="strong_wolfe")
    compare(scenario, make, Net().eval().double(), torch.testing.assert_close)


class Random(nn.Module):
    """A model of independent parts, so that any of them can sit a step out."""

    def __init__(self, kinds, dtype):
        super().__init__()
        build = {
            "odd": lambda: nn.Linear(4, 3),
            "empty": lambda: nn.ParameterList([torch.zeros(0, 4), torch.tensor(1.0)]),
            "conv": lambda: nn.Conv2d(4, 3, 2).to(memory_format=torch.channels_last),
            "sparse": lambda: nn.Embedding(5, 3, sparse=True),
            "lstm": lambda: nn.LSTM(4, 3),
        }
        self.parts = nn.ModuleList(build[kind]().to(dtype) for kind in kinds)
        self.dtype = dtype
        linears = [part for part in self.parts if isinstance(part, nn.Linear)]
        for linear in linears[1:]:
            linear.weight = linears[0].weight

    def loss(self, part):
        x = torch.randn(2, 4, dtype=self.dtype)
        if isinstance(part, nn.ParameterList):
            return sum(p.square().sum() for p in part)
        if isinstance(part, nn.Conv2d):
            x = torch.randn(1, 4, 3, 3, dtype=self.dtype)
        if isinstance(part, nn.Embedding):
            x = torch.randperm(5)[:2]
        return part(x)[0].square().sum()


@settings(max_examples=60)
@given(st.data())
def test_random_models_and_freeze_schedules(data):
    kinds = data.draw(
        st.lists(
            st.sampled_from(["odd", "empty", "conv", "sparse", "lstm"]), min_size=1, max_size=4
        )
    )
    dtype = data.draw(st.sampled_from([torch.float32, torch.float64, torch.bfloat16]))
    name = "SGD" if "sparse" in kinds else data.draw(st.sampled_from(list(OPTIMIZERS)))
    parts = st.sets(st.integers(0, len(kinds) - 1))
    schedule = data.draw(st.lists(st.tuples(parts, parts, st.booleans()), min_size=1, max_size=5))

    def scenario(run):
        for frozen, unused, set_to_none in schedule:
            freeze(unfreeze(run.model, partial=False), [run.model.parts[i] for i in frozen])
            run.optimizer.zero_grad(set_to_none)
            for i in set(range(len(kinds))) - unused:
                if (loss := run.model.loss(run.model.parts[i])).requires_grad:
                    loss.backward()
            run.optimizer.step()
            if dtype != torch.bfloat16:  # loading rounds some optimizers' scalars to this dtype
                run.resume()

    # torch's sparse kernels, and its bfloat16 kernels at the end of a tensor, round otherwise.
    exact = "sparse" not in kinds and dtype != torch.bfloat16
    rounding = functools.partial(
        torch.testing.assert_close, rtol=0, atol=16 * torch.finfo(dtype).eps
    )
    torch.manual_seed(0)
    compare(scenario, OPTIMIZERS[name], Random(kinds, dtype), assert_equal if exact else rounding)


@pytest.mark.parametrize(
    "damage",
    [
        lambda m, flat: m.double().float(),
        lambda m, flat: m.load_state_dict(Net().state_dict(), assign=True),
        lambda m, flat: m.flatten_params("head"),
        lambda m, flat: setattr(m.head, "fc", nn.Linear(4, 4)),
        lambda m, flat: m.head.fc.share_memory(),
        lambda m, flat: flat.share_memory_(),
    ],
)
def test_a_broken_link_is_refused(model, damage):
    flat = model.flatten_params()
    optimizer = optim.SGD([flat], lr=0.1)
    damage(model, flat)
    backward(model)
    with refused(model, r"no longer trains its model.*Call flatten_params\(\) again"):
        optimizer.step()


def test_moving_a_parameter_within_the_model_keeps_the_link(model):
    optimizer, before = optim.SGD([model.flatten_params()], lr=0.1), model.head.fc.weight.clone()
    prune.identity(model.head.fc, "weight")
    backward(model)
    optimizer.step()
    assert not torch.equal(model.head.fc.weight_orig, before)


@pytest.mark.parametrize(
    "add", [lambda m: m.encoder.parameters(), lambda m: m.flatten_params("encoder")]
)
def test_a_parameter_that_was_left_out_and_now_trains(model, add):
    optimizer = optim.SGD([model.freeze("encoder").flatten_params()], lr=0.1)
    model.encoder.load_state_dict(Net().encoder.state_dict(), assign=True)
    backward(model.unfreeze())
    with refused(model, "'encoder.fc.weight'.* were frozen when.*add_param_group"):
        optimizer.step()
    optimizer.add_param_group({"params": add(model)})
    before = model.encoder.fc.weight.clone()
    optimizer.step()
    assert not torch.equal(model.encoder.fc.weight, before)


class Lars(optim.SGD):
    def step(self):
        raise AssertionError


@pytest.mark.parametrize("make", [optim.Adafactor, optim.SparseAdam, Lars])
def test_optimizers_that_look_at_whole_tensors_are_refused(model, make):
    optimizer = make([model.flatten_params()])
    backward(model)
    with refused(model, r"not one of torch's elementwise.*Give it model.parameters\(\)"):
        optimizer.step()


def test_other_steps_that_are_refused(model):
    flat = model.flatten_params()
    with refused(model, "'head.fc.bias' both directly and in a flat"):
        optim.SGD([flat, model.head.fc.bias]).step()
    with refused(model, "is a copy, and is linked to no model"):
        copy.deepcopy(optim.SGD([flat])).step()
    with refused(model, "is a copy, and is linked to no model"):
        pickle.loads(pickle.dumps((model, optim.SGD([flat]))))[1].step()


def test_a_step_during_graph_capture_is_refused(model, monkeypatch):
    optimizer = optim.SGD([model.flatten_params()], lr=0.1)
    backward(model)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    with refused(model, "A CUDA graph cannot capture.*ordinary parameters"):
        optimizer.step()


@needs_cuda
def test_a_cuda_graph_takes_the_parameters_and_not_the_vector(model):
    flat = model.cuda().flatten_params()
    flat.grad, before = torch.ones_like(flat), flat.detach().clone()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        with pytest.raises(FreezableError, match="A CUDA graph cannot capture"):
            optim.AdamW([flat], capturable=True).step()
        optim.SGD(model.parameters(), lr=1).step()
    graph.replay()
    assert_equal(flat.detach(), before - 1)


def test_a_checkpoint_of_another_layout_is_refused(model):
    other = Run(model, optim.Adam, True)
    other.step()
    optimizer = optim.Adam([model.flatten_params()])
    optimizer.load_state_dict(other.optimizer.state_dict())
    with refused(model, r"shape \(96,\), but the flat parameter has 48 elements"):
        optimizer.step()


def test_a_step_that_raises_leaves_the_optimizer_whole():
    def scenario(run):
        run.step()
        freeze(run.model, "*.norm")
        run.step()
        before = copy.deepcopy(run.optimizer.state_dict()["state"])
        with pytest.raises(ZeroDivisionError):
            run.optimizer.step(lambda: 1 / 0)
        betas = run.optimizer.param_groups[0].pop("betas")
        with pytest.raises(KeyError):
            run.optimizer.step()
        run.optimizer.param_groups[0]["betas"] = betas
        assert_equal(run.optimizer.state_dict()["state"], before)
        unfreeze(run.model)
        run.step()

    compare(scenario, optim.Adam)


def test_autograd_notices_a_step_between_forward_and_backward(model):
    optimizer = optim.SGD([model.flatten_params()], lr=0.1)
    loss = model(torch.randn(6, 4)).sum()
    loss.backward(retain_graph=True)
    optimizer.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_other_optimizers_are_left_alone(model):
    model.flatten_params()
    optimizer, seen = optim.Adafactor(model.parameters()), []
    optimizer.register_step_post_hook(lambda _, args, kwargs: seen.append((args, kwargs)))
    backward(model)
    optimizer.step()
    assert seen == [((optimizer,), {})]


def test_a_step_after_the_model_is_gone():
    flat = Net().flatten_params()
    flat.grad, before = torch.ones_like(flat), flat.detach().clone()
    optim.SGD([flat], lr=1).step()
    assert_equal(flat.detach(), before - 1)


def test_a_newer_optimizer_state_is_refused():
    run = Run(Net().freeze("head"), optim.Adam, True)
    run.step()
    run.optimizer.state[run.flat]["freezable"]["version"] = 2
    with pytest.raises(FreezableError, match="newer freezable.*Upgrade"):
        run.step()
