"""Frozen entries stay still, and the others train as a tensor of their own would."""

import copy
import functools
import io

import pytest
import torch
from support.models import assert_equal, container, needs_cuda, refused
from support.optimizers import OPTIMIZERS
from torch import nn, optim
from torch.nn.utils import clip_grad_norm_

from freezable import (
    FreezableError,
    FreezeSchedule,
    entries,
    flatten_params,
    freeze,
    num_trainable,
    train_only,
    unfreeze,
)

SHAPE = (40, 6)
TRAINING = {
    "last rows": slice(30, None),
    "two ranges": [1, 2, 20],
    "many ranges": slice(None, None, 2),
    "columns": (slice(None), slice(2, 4)),
    "mask": (torch.arange(240) % 7 == 0).view(SHAPE) & (torch.arange(40) > 9)[:, None],
}
every_index = pytest.mark.parametrize("index", TRAINING.values(), ids=TRAINING)


class Decaying(optim.Adam):
    """Moves weights both before and inside a nested `step`, and takes no closure."""

    @torch.no_grad()
    def step(self):
        for param in self.param_groups[0]["params"]:
            param.mul_(0.9)
        super().step()


ELEMENTWISE = {
    **OPTIMIZERS,
    "AdamW fused": functools.partial(optim.AdamW, fused=True),
    "SGD fused": functools.partial(optim.SGD, momentum=0.9, weight_decay=0.1, fused=True),
    "a subclass": Decaying,
}
STOCK = [
    cls
    for cls in vars(optim).values()
    if isinstance(cls, type) and issubclass(cls, optim.Optimizer) and cls is not optim.Optimizer
]


def mask_of(index):
    mask = torch.zeros(SHAPE, dtype=torch.bool)
    mask[index] = True
    return mask


def loss_of(weight, step):
    """The weight is used twice, as a tied embedding is."""
    tokens = ((torch.arange(30) * 7 + step) % 40).to(weight.device)
    return nn.functional.cross_entropy(weight[tokens] @ weight.T, tokens.roll(1))


class Run:
    def __init__(self, make, index=None, device="cpu", flat=False):
        torch.manual_seed(0)
        self.model = container(w=nn.Parameter(torch.randn(SHAPE).to(device)))
        self.start, self.make, self.steps = self.w.detach().clone(), make, 0
        if index is not None:
            train_only(self.model, entries("w", index))
        self.params = [flatten_params(self.model) if flat else self.w]
        self.optimizer = make(self.params)

    @property
    def w(self):
        return self.model.w

    def loss(self):
        return loss_of(self.w, self.steps)

    def backward(self):
        self.optimizer.zero_grad()
        (loss := self.loss()).backward()
        clip_grad_norm_(self.params, 0.1)
        return loss

    def step(self, times=1):
        for _ in range(times):
            self.backward()
            self.optimizer.step()
            self.steps += 1
        return self

    def resume(self):
        file = io.BytesIO()
        torch.save(self.optimizer.state_dict(), file)
        self.optimizer = self.make(self.params)
        self.optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
        return self


class Apart(Run):
    """Plain torch, with the trainable entries as a tensor of their own."""

    def __init__(self, make, index, device="cpu"):
        super().__init__(make, device=device)
        self.mask = mask_of(index).to(device)
        self.params = [nn.Parameter(self.start[self.mask])]
        self.optimizer = make(self.params)

    @property
    def w(self):
        if not hasattr(self, "mask"):
            return self.model.w
        return self.start.masked_scatter(self.mask, self.params[0])


def assert_like(run, apart):
    assert_equal(run.w.detach()[~apart.mask], run.start[~apart.mask])
    assert not torch.equal(run.w, run.start)
    torch.testing.assert_close(run.w, apart.w, rtol=1e-6, atol=1e-6)


@every_index
@pytest.mark.parametrize("make", ELEMENTWISE.values(), ids=ELEMENTWISE)
def test_entries_train_as_a_tensor_of_their_own(make, index):
    assert_like(Run(make, index).step(2).resume().step(2), Apart(make, index).step(4))


@every_index
@pytest.mark.parametrize("cls", STOCK)
def test_entries_that_are_frozen_late_stay_still_under_every_optimizer(cls, index):
    run = Run(cls)
    if cls is optim.SparseAdam:
        run.loss = lambda: nn.functional.embedding(torch.arange(40), run.w, sparse=True).sum()

    def closure():
        run.optimizer.zero_grad()
        (loss := run.loss()).backward()
        return loss

    run.optimizer.param_groups[0].update(momentum=0.9, weight_decay=0.1, max_iter=2)
    run.optimizer.step(closure)
    before = run.w.detach().clone()
    train_only(run.model, entries("w", index))
    for _ in range(2):
        run.optimizer.step(closure)
    assert_equal(run.w != before, mask_of(index))


@every_index
@pytest.mark.parametrize("fused", [None, True])
def test_a_scaler_misses_an_overflow_in_frozen_entries(index, device, fused):
    make = functools.partial(optim.AdamW, fused=fused)
    runs = Run(make, index, device), Apart(make, index, device)
    for run in runs:
        scaler = torch.amp.GradScaler(device)
        for factor in (1, torch.inf, 1, 1):
            run.optimizer.zero_grad()
            overflow = run.w[~runs[1].mask].sum() * torch.inf if run is runs[0] else 0
            scaler.scale(run.loss() * factor + overflow).backward()
            scaler.step(run.optimizer)
            scaler.update()
    assert_like(*runs)


@every_index
@pytest.mark.parametrize("make", [optim.SparseAdam, functools.partial(optim.SGD, momentum=0.9)])
def test_sparse_gradients(make, index):
    tokens, weights = torch.arange(60) % 40, []
    for frozen in (False, True):
        torch.manual_seed(0)
        model = nn.Embedding(*SHAPE, sparse=True)
        start, optimizer = model.weight.detach().clone(), make(list(model.parameters()))
        train_only(model, entries("weight", index) if frozen else "weight")
        for _ in range(3):
            optimizer.zero_grad()
            model(tokens).square().sum().backward()
            optimizer.step()
        weights.append(model.weight.detach())
    assert_equal(model.weight.grad.to_dense() != 0, mask_of(index))
    torch.testing.assert_close(weights[1], weights[0].where(mask_of(index), start))
    assert_equal(weights[1] != start, mask_of(index))


@every_index
def test_a_flat_vector_takes_the_whole_parameter(index):
    runs = Run(optim.AdamW, index, flat=True), Apart(optim.AdamW, index)
    assert runs[0].params[0].numel() == 240
    for run in runs:
        run.loss = lambda run=run: loss_of(run.w, 0) + run.params[0].square().sum()
        run.step(3)
    assert_like(*runs)
    runs[0].backward()
    assert_equal(runs[0].params[0].grad != 0, mask_of(index).flatten())


def test_the_value_slice_of_a_fused_attention_weight():
    attention, x = nn.MultiheadAttention(4, 2), torch.randn(5, 3, 4)
    apart = nn.MultiheadAttention(4, 2).requires_grad_(False)
    apart.load_state_dict(attention.state_dict())
    value = nn.Parameter(apart.in_proj_weight[8:].clone())
    train_only(attention, "in_proj_weight[8:]")
    optimizer = optim.AdamW([*attention.parameters(), value], lr=0.1)
    for _ in range(3):
        optimizer.zero_grad()
        joined = {"in_proj_weight": torch.cat([apart.in_proj_weight[:8], value])}
        torch.func.functional_call(apart, joined, (x, x, x))[0].square().sum().backward()
        attention(x, x, x)[0].square().sum().backward()
        optimizer.step()
    assert_equal(attention.in_proj_weight[:8], apart.in_proj_weight[:8])
    assert not torch.equal(value, apart.in_proj_weight[8:])
    torch.testing.assert_close(attention.in_proj_weight[8:], value)


@pytest.mark.parametrize("make", [optim.AdamW, optim.RMSprop, Decaying])
def test_a_gradient_that_was_assigned(make):
    run = Run(make, TRAINING["mask"])
    run.w.grad = torch.full(SHAPE, torch.nan).masked_fill(mask_of(TRAINING["mask"]), 1)
    run.optimizer.step()
    assert_equal(run.w != run.start, mask_of(TRAINING["mask"]))
    assert all(
        value.isfinite().all()
        for value in run.optimizer.state_dict()["state"][0].values()
        if torch.is_tensor(value)
    )


def test_masking_does_not_reach_a_gradient_that_autograd_shares():
    model = freeze(container(w=nn.Parameter(torch.ones(4))), "w[:2]")
    x = torch.ones(2, 2, requires_grad=True)
    (x * 2 + model.w.view(2, 2)).square().sum().backward()
    assert (model.w.grad.tolist(), x.grad.unique().tolist()) == ([0, 0, 6, 6], [12])


@pytest.mark.parametrize("name", ["SGD with momentum", "Adam", "AdamW", "AdamW fused"])
def test_state_is_kept_for_the_rows_that_have_trained(name):
    def rows_with_state():
        values = run.optimizer.state[run.w].values()
        return {len(value) for value in values if torch.is_tensor(value) and value.dim()}

    run, whole = Run(ELEMENTWISE[name], [30, 31]), Run(ELEMENTWISE[name], [30, 31])
    whole.optimizer = type("Whole", (type(run.optimizer),), {"step": step_inside})(
        whole.params, **ELEMENTWISE[name].keywords if name != "AdamW" else {}
    )
    for each in (run, whole):  # else the decay of frozen rows enters the state that `whole` has
        each.optimizer.param_groups[0]["weight_decay"] *= "AdamW" in name
    for stage, rows in (("w[30:32]", 2), ("w[5,31]", 3), ("w[28:]", 13), ("w", 40), ("w[:1]", 40)):
        for each in (run, whole):
            train_only(each.model, stage)
            each.step(2)
        assert rows_with_state() == {rows}
        assert ("freezable" in run.resume().optimizer.state[run.w]) is (rows < 40)
        torch.testing.assert_close(run.w, whole.w, rtol=1e-6, atol=1e-6)


def step_inside(self):
    """An override, so that the optimizer keeps state for all rows."""
    type(self).__base__.step(self)


def test_a_resume_is_exact():
    make, index = optim.AdamW, TRAINING["two ranges"]
    assert_equal(Run(make, index).step(2).resume().resume().step(2).w, Run(make, index).step(4).w)


def test_state_by_rows_is_saved_under_other_names():
    run = Run(optim.AdamW, slice(30, None)).step()
    saved = run.optimizer.state_dict()["state"][0]
    assert set(saved) == {"step", "exp_avg_by_rows", "exp_avg_sq_by_rows", "freezable"}
    assert saved["freezable"] == {"version": 1, "rows": [30, 40]}
    assert run.optimizer.state[run.w]["exp_avg"] is saved["exp_avg_by_rows"]


@pytest.mark.parametrize("name", ["SGD with momentum", "Adam", "AdamW fused"])
def test_state_is_saved_whole_once_no_entries_are_frozen(name):
    runs = [Run(ELEMENTWISE[name], [3, 30]).step(2) for _ in range(2)]
    for run in runs:
        freeze(unfreeze(run.model))
    for optimizer in (runs[0].optimizer, copy.deepcopy(runs[0].optimizer)):
        saved = optimizer.state_dict()["state"][0]
        tensors = [value for key, value in saved.items() if key not in ("step", "freezable")]
        assert {tuple(t.any(1).nonzero().flatten().tolist()) for t in tensors} == {(3, 30)}
    runs[0].resume()
    for run in runs:
        train_only(run.model, "w[5]")
        run.step(2)
    assert runs[0].optimizer.state[runs[0].w]["freezable"]["rows"] == [3, 4, 5, 6, 30, 31]
    assert_equal(runs[0].w, runs[1].w)


@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}])
def test_momentum_by_rows_stops_an_optimizer_that_cannot_use_it(options):
    make = functools.partial(optim.SGD, momentum=0.9, **options)
    run = Run(make, slice(30, None)).step()
    other = type("Whole", (optim.SGD,), {"step": step_inside})(run.params, momentum=0.9, **options)
    other.load_state_dict(run.optimizer.state_dict())
    with pytest.raises((AttributeError, TypeError, RuntimeError), match="bool|Tensor"):
        other.step()


def test_an_optimizer_that_gives_the_weight_new_memory():
    class Rebinding(optim.Optimizer):
        def step(self):
            for param in self.param_groups[0]["params"]:
                param.data = param.data * 0.9

    for index in TRAINING.values():
        run = Run(lambda params: Rebinding(params, {}), index).step()
        assert_equal(run.w != run.start, mask_of(index))


def test_state_that_does_not_fit_is_refused():
    saved = Run(optim.AdamW, slice(30, None)).step().optimizer.state_dict()
    model = nn.Embedding(35, 6)
    optimizer = optim.AdamW(model.parameters())
    optimizer.load_state_dict(saved)
    model.weight.sum().backward()
    with refused(model, r"for some rows.*does not fit one of shape \(35, 6\)"):
        optimizer.step()
    optimizer.state[model.weight]["freezable"]["version"] = 2
    with refused(model, "newer freezable"):
        optimizer.step()


@pytest.mark.parametrize("fused", [None, True])
def test_a_weight_that_is_not_contiguous(fused):
    make = functools.partial(optim.AdamW, fused=fused)
    runs = Run(make, slice(30, None)), Run(make, slice(30, None))
    runs[1].w.data = runs[1].w.data.T.contiguous().T
    for run in runs:
        unfreeze(run.step(2).model)
        run.step(2)
    torch.testing.assert_close(runs[0].w, runs[1].w)


@pytest.mark.parametrize("make", [optim.AdamW, Decaying])
def test_hooks_see_frozen_entries_in_place(make):
    run, seen = Run(make, TRAINING["columns"]), []
    run.optimizer.register_step_post_hook(lambda *_: seen.append(run.w[:, 0].clone()))
    assert_equal(run.step() and seen[-1], run.start[:, 0])


@pytest.mark.parametrize("frozen_rows", [[], [0, 3]])
@pytest.mark.parametrize("make", [optim.AdamW, optim.SGD, optim.RMSprop])
def test_later_steps_work_out_no_mask(make, frozen_rows):
    layer, mask = nn.Linear(6, 6, bias=False), torch.eye(6, dtype=torch.bool)
    mask[frozen_rows] = True
    optimizer = make(freeze(layer, entries("weight", mask)).parameters())
    layer(torch.ones(6)).sum().backward()
    optimizer.step()
    with torch.autograd.profiler.profile() as profile:
        optimizer.step()
    operators = {event.name for event in profile.function_events}
    assert "aten::where" in operators
    assert not operators & {"aten::gt", "aten::bitwise_and", "aten::equal", "aten::cumsum"}


def test_a_step_that_raised_is_forgotten():
    run = Run(optim.Adafactor, TRAINING["last rows"])
    with pytest.raises(ZeroDivisionError):
        run.optimizer.step(lambda: 1 / 0)
    run.w.detach().fill_(2)
    assert run.step().w[:30].unique().tolist() == [2]
    unfreeze(run.model).w.detach().normal_()
    assert not (run.step().w == 2).any()


def test_a_copy_of_a_model_with_its_optimizer_trains_alike():
    run = Run(optim.AdamW, TRAINING["last rows"]).step()
    twin = copy.deepcopy(run)
    assert_equal(twin.step().w, run.step().w)


def test_other_optimizers_are_left_alone(model):
    Run(optim.AdamW, TRAINING["last rows"]).step()
    optimizer, seen = optim.AdamW(model.parameters()), []
    optimizer.register_step_post_hook(lambda _, args, kwargs: seen.append((args, kwargs)))
    optimizer.step()
    assert seen == [((optimizer,), {})]
    odd = Decaying([nn.Parameter(torch.ones(1))])
    odd.state[odd.param_groups[0]["params"][0]] = 0  # no dict
    odd.step()


@every_index
def test_entries_train_and_resume_on_an_accelerator(index, accelerator):
    run, apart = Run(optim.AdamW, index, accelerator), Apart(optim.AdamW, index, accelerator)
    assert_like(run.step(2).resume().step(2), apart.step(4))


@needs_cuda
@every_index
def test_a_cuda_graph_cannot_capture_a_step_over_entries(index):
    run = Run(optim.AdamW, index, "cuda").step()
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        run.start.add_(0)  # torch warns of an empty graph
        with pytest.raises(FreezableError, match="A CUDA graph cannot capture"):
            run.optimizer.step()


def test_a_schedule_takes_entries_and_resumes_in_any_stage():
    def fit(run, positions):
        stages = {0: "w[30:]", 2: entries("w", (slice(20, None), slice(3))), 4: "*"}
        schedule, changes = FreezeSchedule(stages, exclude="w[:5]"), []
        for position in positions:
            changes.append(schedule.apply(run.model, position) and num_trainable(run.model))
            run.step()
        return changes

    whole = Run(optim.AdamW)
    assert fit(whole, range(6)) == [60, False, 60, False, 210, False]
    assert_equal(whole.w != whole.start, mask_of(slice(5, None)))
    for stop in (1, 2, 4):
        first, second = Run(optim.AdamW), Run(optim.AdamW)
        fit(first, range(stop))
        second.model.load_state_dict(first.model.state_dict())
        second.optimizer, second.steps = first.optimizer, stop
        fit(second.resume(), range(stop, 6))
        assert_equal(second.w, whole.w)
