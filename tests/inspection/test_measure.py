"""`measure`, against sizes worked out by hand, torch's FLOP counter and torch's profiler."""

import contextlib
import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.models import Boxed, assert_equal, weights
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.nn import functional as F
from torch.utils._python_dispatch import is_in_torch_dispatch_mode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import freezable
from freezable import freeze, measure, train_only

WIDTH, TOKENS = 64, 128


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH)
        self.mlp = nn.Sequential(
            nn.Linear(WIDTH, 4 * WIDTH), nn.ReLU(), nn.Dropout(0.1), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x):
        heads = self.qkv(self.norm(x)).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        return x + self.mlp(F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2))


class Stack(nn.Sequential):
    def __init__(self, reentrant=None):
        """`reentrant` is the kind of checkpointing, if there is any."""
        super().__init__(*(Block() for _ in range(4)))
        self.reentrant = reentrant

    def forward(self, x):
        for block in self:
            is_plain = self.reentrant is None or not x.requires_grad
            x = block(x) if is_plain else checkpoint(block, x, use_reentrant=self.reentrant)
        return x


class Run:
    def __init__(self, recipe):
        torch.manual_seed(0)
        torch.set_default_dtype(torch.bfloat16 if recipe == "upcast" else torch.float32)
        try:  # torch cannot convert a module whose parameters are fake
            self.model = Stack({"checkpoint": False, "reentrant": True}.get(recipe))
            self.x = torch.randn(8, TOKENS, WIDTH)
        finally:
            torch.set_default_dtype(torch.float32)
        self.is_mixed = recipe in ("autocast", "upcast")
        train_only(self.model, {"all": "*", "entries": "0.qkv.weight[:8]"}.get(recipe, "0"))
        params = self.model.parameters()
        if recipe == "upcast":
            freezable.upcast_trainable(self.model)
        elif recipe == "trim":
            freezable.trim_activations(self.model)
        elif recipe == "flat":
            params = [freezable.flatten_params(self.model)]
        self.optimizer = torch.optim.AdamW(params)

    def step(self):
        with torch.autocast("cpu", torch.bfloat16, enabled=self.is_mixed):
            loss = self.model(self.x).square().mean()
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def measure(self):
        with measure(self.model, self.optimizer) as cost:
            self.step()
        return cost


RECIPES = [
    "all",
    "first",
    "checkpoint",
    "reentrant",
    "autocast",
    "upcast",
    "trim",
    "flat",
    "entries",
]


def allocated_at_most(function):
    """The most that the function has allocated at one time, by the allocator's own reports."""
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, profile_memory=True) as profile:
        function()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return torch.tensor(changes).cumsum(0).max().item()


def frozen_share(cost):
    return int(str(cost).partition(", ")[2].partition("%")[0])


@pytest.mark.filterwarnings("ignore:.*Profiler clears events")
@pytest.mark.parametrize("recipe", RECIPES)
def test_the_peak_is_the_profilers_and_the_step_is_unchanged(recipe):
    plain = Run(recipe)
    plain.step()
    allocated = allocated_at_most(plain.step)
    run = Run(recipe)
    run.measure()
    cost = run.measure()
    assert cost.peak - cost.weights - cost.optimizer == pytest.approx(allocated, rel=0.1)
    assert_equal(weights(run.model), weights(plain.model))

    trained = sum(p.nbytes for p in run.model.parameters() if p.requires_grad)
    assert cost.weights == sum(p.nbytes for p in run.model.parameters())
    assert cost.gradients == trained
    rows = 8 * WIDTH * 4
    assert cost.optimizer == pytest.approx(2 * (rows if recipe == "entries" else trained), rel=0.01)


@pytest.mark.parametrize("recipe", ["all", "first", "checkpoint", "autocast", "upcast", "entries"])
def test_fake_tensors_cost_what_real_ones_do(recipe):
    real = Run(recipe).measure()
    with FakeTensorMode():
        fake = Run(recipe).measure()
    for name, figure in vars(real).items():
        assert getattr(fake, name) == pytest.approx(figure, rel=0.01)


def test_a_model_that_fits_on_no_machine():
    with FakeTensorMode():
        layer = nn.Linear(2**20, 2**20, bias=False)
        with measure(layer) as cost:
            layer(torch.ones(1, 2**20)).sum().backward()
    assert str(cost).splitlines() == [
        "weights        4.0 TiB",
        "gradients      4.0 TiB",
        "optimizer      0.0 B",
        "activations    4.0 MiB",
        "peak           8.0 TiB",
        "forward        2.2 TFLOP",
        "backward       2.2 TFLOP, 0% through frozen layers",
    ]


@pytest.mark.parametrize(("trains", "kept"), [("0", 3), ("4", 2)])
def test_activations_are_what_the_backward_pass_finds(trains, kept):
    layers = (layer for _ in range(3) for layer in (nn.Linear(100, 100), nn.Tanh()))
    model, data = train_only(nn.Sequential(*layers), trains), torch.randn(1000, 100)
    with measure(model) as cost:
        for batch in (data[:10], data[10:60], data[60:80]):
            model(batch).sum().backward()
    assert cost.activations == kept * 50 * 100 * 4 + 8  # with the loss and its gradient
    assert cost.gradients == 101 * 100 * 4
    assert cost.peak < data.nbytes


def test_gradients_that_are_freed_as_they_arrive():
    model = nn.Sequential(*(nn.Linear(10, 10, bias=False) for _ in range(3)))
    for param in model.parameters():
        param.register_post_accumulate_grad_hook(lambda param: setattr(param, "grad", None))
    with measure(model) as cost:
        model(torch.ones(10)).sum().backward()
    assert cost.gradients == 400


def test_tied_sparse_lazy_and_wrapped_tensors():
    model = nn.Sequential(nn.Embedding(100, 8, sparse=True), nn.LazyLinear(2, bias=False))
    model[1].tied = model[0].weight
    model.register_buffer("boxed", Boxed(torch.ones(5)))
    with measure(model) as cost:
        model(torch.tensor([1, 2, 3])).sum().backward()
    assert cost.weights == (800 + 16 + 5) * 4
    assert cost.gradients == 3 * (8 * 4 + 8) + 16 * 4


def test_flops_are_torchs():
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Conv2d(4, 4, 3), nn.Flatten(), nn.Linear(64, 2))
    x = torch.randn(2, 3, 8, 8)
    freeze(model, "1")
    with FlopCounterMode(display=False) as forward:
        loss = model(x).sum()
    with FlopCounterMode(display=False) as backward:
        loss.backward()
    with measure(model) as cost:
        model(x).sum().backward()
    assert cost.forward_flops == forward.get_total_flops()
    assert cost.backward_flops == backward.get_total_flops()


@pytest.mark.parametrize("key_heads", [4, 2])
def test_attention_counts_as_its_products(key_heads):
    query, key = torch.randn(2, 4, 6, 8, requires_grad=True), torch.randn(2, key_heads, 10, 8)
    with FlopCounterMode(display=False) as product:
        query.detach() @ torch.randn(2, 4, 8, 10)
    with measure(nn.Module()) as cost:
        output = F.scaled_dot_product_attention(query, key, key, enable_gqa=True)
        torch.autograd.grad(output.sum(), query)
    assert cost.forward_flops == 2 * product.get_total_flops()
    if key_heads == 4:  # older releases of torch have no fused kernel for shared heads
        assert cost.backward_flops == 5 * product.get_total_flops()


def test_a_teacher_under_inference_mode_counts():
    run = Run("first")
    teacher, costs, outputs = run.model.eval(), [], []
    for mode in (torch.no_grad, torch.inference_mode):
        with measure(teacher) as cost, mode():
            outputs.append(teacher(run.x))
        costs.append(cost)
    assert costs[0].forward_flops == costs[1].forward_flops > 0
    assert costs[1].activations == costs[1].backward_flops == 0
    assert torch.equal(*outputs)


@pytest.mark.parametrize("recipe", ["first", "checkpoint", "reentrant", "autocast", "upcast"])
def test_the_share_of_frozen_layers(recipe):
    run = Run(recipe)
    cost = run.measure()
    del run.model[1:]
    trained = run.measure().backward_flops
    assert frozen_share(cost) == round(100 * (1 - trained / cost.backward_flops))


def test_recomputation_belongs_to_the_backward_pass():
    plain, recomputed = Run("first").measure(), Run("reentrant").measure()
    assert recomputed.forward_flops == plain.forward_flops
    assert recomputed.backward_flops == plain.backward_flops + plain.forward_flops * 3 // 4
    assert recomputed.activations < plain.activations / 2
    assert frozen_share(Run("all").measure()) == 0


def test_a_cache_goes_on_hitting():
    model = freeze(nn.Sequential(nn.Linear(64, 64, bias=False), nn.Linear(64, 1)), "0")
    x, cache = torch.randn(32, 64), freezable.cache_outputs(model[0])
    for _ in range(2):
        with measure(model) as cost:
            model(x).sum().backward()
    assert (cache.hits, cache.misses) == (32, 32)
    assert cost.forward_flops == 2 * 64 * (64 + 32)  # one sample as a check, and the head


def test_compiled_code_is_counted_and_is_compiled_afterwards(model):
    graphs, x = [], torch.randn(3, 4)
    compiled = torch.compile(copy.deepcopy(model), backend=lambda g, _: graphs.append(g) or g)
    with measure(model) as plain:
        model(x).sum().backward()
    with measure(compiled) as cost:
        compiled(x).sum().backward()
    assert vars(cost) == vars(plain)
    compiled(x)
    assert graphs


def test_blocks_that_overlap_in_two_threads_leave_the_compiler_on():
    first, second = measure(nn.Module()), measure(nn.Module())
    with ThreadPoolExecutor(1) as other:
        with first:
            other.submit(second.__enter__).result()
        other.submit(second.__exit__, None, None, None).result()
    assert not is_in_torch_dispatch_mode()
    graphs = []
    torch.compile(lambda x: x + 1, backend=lambda g, _: graphs.append(g) or g)(torch.ones(2))
    assert graphs


def test_a_step_on_a_device(device):
    model = nn.Sequential(nn.Conv1d(4, 4, 3, groups=4), nn.Linear(8, 2, bias=False)).to(device)
    x = torch.randn(5, 4, 10, device=device)
    with measure(freeze(model, "1")) as cost:
        model(x).sum().backward()
    assert cost.forward_flops == cost.backward_flops == 2 * 5 * 4 * 8 * (3 + 2)
    assert cost.gradients == (4 * 3 + 4) * 4
    assert frozen_share(cost) == 40


@pytest.mark.parametrize("fails", [False, True])
def test_nothing_is_left_behind(model, fails):
    with contextlib.suppress(KeyError), measure(model) as cost:
        loss = model(torch.randn(3, 4)).sum()
        if fails:
            raise KeyError
    before = dict(vars(cost))
    loss.backward()
    assert vars(cost) == before
    assert not any(param._post_accumulate_grad_hooks for param in model.parameters())


def test_bad_input(model):
    with pytest.raises(TypeError, match="Expected an nn.Module"):
        measure(model.parameters())
    with pytest.raises(TypeError, match="`optimizer` must be Optimizer or None, not list"):
        measure(model, [])
    with pytest.raises(freezable.FreezableError, match="meta device.*FakeTensorMode"):
        measure(model.to("meta"))
