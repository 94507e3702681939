"""`trim_activations` against plain torch: the same bits, in less memory."""

import contextlib
import copy
import io
import itertools
import math
import pickle
import random
import threading
import weakref
from functools import partial

import pytest
import torch
from support.activations import (
    assert_same_bits,
    assert_unchanged,
    bfloat16,
    held,
    net,
    output,
    saving,
    step,
)
from support.device_counts import allocated_bytes
from support.models import no_collector
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrize, prune
from torch.utils.checkpoint import checkpoint

from freezable import FreezableError, as_frozen, freeze, trim_activations, unfreeze
from freezable._memory.activations.rules import RULES

pytestmark = pytest.mark.filterwarnings("ignore:.*[dD]eterministic")


class Apply(nn.Module):
    """Calls a function, on the input and the layers if there are any."""

    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *self.layers)


def awkward(*shape):
    """Random values, with the edges of every activation and the values that are not numbers."""
    special = [0.0, -0.0, 6, 3, -3, 1, -1, 0.5, -0.5, 0.3, -0.3, 0.7, 1e-40]
    special = torch.tensor([*special, math.inf, -math.inf, math.nan])
    picked = special[torch.randint(len(special), shape)]
    return torch.where(torch.rand(shape) < 0.5, picked, 3 * torch.randn(shape))


@pytest.fixture
def image():
    return torch.randn(2, 3, 32, 32, requires_grad=True)


# One operation at a time

ELEMENTWISE = [
    *(
        partial(kind, *settings, inplace=inplace)
        for kind, *settings in [
            [nn.ReLU],
            [nn.ReLU6],
            [nn.LeakyReLU, 0.2],
            [nn.RReLU],
            [nn.Hardtanh, -0.3, 0.7],
            [nn.Hardsigmoid],
            [nn.Threshold, 0.3, 2.0],
        ]
        for inplace in (False, True)
    ),
    partial(nn.Hardtanh, -math.inf, math.inf),
    nn.PReLU,
    nn.Hardshrink,
    partial(nn.Softshrink, 0.3),
    partial(Apply, lambda x: x.clamp(-0.3, 1)),
    partial(Apply, lambda x: x.clamp_(max=0.7)),
    partial(Apply, lambda x: x.clamp_min(0)),
    partial(Apply, lambda x: x.clamp_max(0.5)),
    partial(Apply, F.relu),
]


def spatial(d, channels=4):
    """Builders of the layers for `d` dimensions that keep the number of channels."""

    def kind(name, *settings, **options):
        return partial(getattr(nn, f"{name}{d}d"), *settings, **options)

    return [
        kind("Conv", channels, channels, 3, padding=1),
        kind("Conv", channels, channels, 1, stride=2, bias=False),
        kind("Conv", channels, channels, 3, padding=2, dilation=2, groups=channels),
        kind("Conv", channels, channels, 3, padding="same", padding_mode="replicate"),
        kind("ConvTranspose", channels, channels, 2, groups=2),
        kind("BatchNorm", channels),
        kind("BatchNorm", channels, affine=False),
        kind("MaxPool", 3, 2, 1, ceil_mode=True),
        kind("AvgPool", 2, 1, 1),
        kind("AdaptiveMaxPool", 3),
        kind("AdaptiveAvgPool", 3),
        kind("ReflectionPad", 1),
        kind("ReplicationPad", 1),
    ]


SHAPES = {1: (2, 4, 301), 2: (2, 4, 19, 17), 3: (2, 4, 9, 7, 8)}
LAYERS = [
    *((build, 2) for build in ELEMENTWISE),
    *((build, d) for d in SHAPES for build in spatial(d)),
    (partial(nn.FractionalMaxPool2d, 2, output_ratio=0.5), 2),
    (partial(nn.FractionalMaxPool3d, 2, output_ratio=0.5), 3),
]


def describe(value):
    return repr(value()).partition("(")[0] if callable(value) else None


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
def test_activations_agree_at_their_edges(dtype, device):
    for build, training in itertools.product(ELEMENTWISE, (False, True)):
        layer = build().to(device, dtype).requires_grad_(False).train(training)
        if isinstance(layer, nn.RReLU) and dtype == torch.float16:
            continue  # torch has no such kernel
        # The loss must have a gradient where the output is zero, and a finite one everywhere.
        model = Apply(lambda x, layer: layer(x * 1).nan_to_num(0, 0, 0).sin() + 1, layer)
        order = 1 if isinstance(layer, nn.Hardsigmoid) else 2
        for x in (awkward(3, 67), awkward(67, 3).nan_to_num(0).t()):
            assert_unchanged(model, x.to(device, dtype), order=order)


@pytest.mark.parametrize("build", ELEMENTWISE, ids=describe)
def test_a_nan_passes_its_gradient_where_it_does_in_torch(build):
    layer = build().requires_grad_(False).eval()
    model = Apply(lambda x: layer(x * 1) + 1)
    x = torch.full([67], math.nan, requires_grad=True)
    for gradient in (torch.ones(67), torch.ones(67, 2)[:, 0]):  # vectorised, and not
        plain = torch.autograd.grad(model(x), x, gradient)
        with trim_activations(model):
            assert_same_bits(torch.autograd.grad(model(x), x, gradient), plain)


@pytest.mark.parametrize(("build", "d"), LAYERS, ids=describe)
def test_each_layer_holds_less(build, d):
    model = freeze(Apply(lambda x, layer: layer(x * 1).sum(), build()))
    x = torch.randn(SHAPES[d], requires_grad=True)
    # RReLU keeps its noise too.
    assert saving(model, lambda: model(x)) > (1.9 if isinstance(build(), nn.RReLU) else 4)
    assert_unchanged(model.layers[0], x)


def test_every_rule_names_a_node_and_what_it_saves():
    for name, rules in RULES.items():
        assert all(hasattr(getattr(torch._C._functions, name), f"_raw_saved_{s}") for s in rules)


@pytest.mark.parametrize(
    "size", [(16, 16), (1, 257), (256, 256), (257, 256), (4, 8, 8), (5, 8, 8), (41, 40, 40)]
)
def test_pooling_indices_reach_the_end_of_large_planes(size):
    x = torch.arange(float(math.prod(size))).view(1, 1, *size)
    assert_unchanged((nn.MaxPool2d if len(size) == 2 else nn.MaxPool3d)(2, ceil_mode=True), x)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.relu6((x * 1)[:, ::2]),
        lambda x: F.leaky_relu((x * 1)[1:]),
        lambda x: F.leaky_relu(x.sum(1, keepdim=True).expand(-1, 99, -1, -1)),
        lambda x: (x * 1)[:, :2].relu_(),
        lambda x: F.avg_pool2d((x * 1)[..., ::2], 2),
        lambda x: F.relu(x.sum()),
        lambda x: F.relu6(x[:0]) + 1,
        lambda x: x.clamp(1, 1) + x.clamp(2, -2) + x.clamp(-math.inf, math.inf),
        lambda x: F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2),
        lambda x: F.relu(x.to_sparse()).to_dense(),
        lambda x: (lambda y: sum(y.clamp(i / 50) for i in range(50)))(x * 1),
        lambda x: F.pad(x * (1 + 2j), [1] * 4, "reflect").real,
    ],
)
def test_unusual_tensors(function, image):
    model = Apply(lambda x: function(x * 1).sum() * x.sum())
    assert_unchanged(model, image)
    assert saving(model, lambda: model(image)) >= 1


# Random networks


def random_net(rng, d, order, depth=0):
    layers = []
    for _ in range(rng.randint(3, 7)):
        layer = rng.choice(rng.choice([ELEMENTWISE, spatial(d), spatial(d)[:1]]))()
        if rng.random() < 0.15 and not depth:
            branch = random_net(rng, d, order, 1)
            layer = Apply(lambda x, branch: x.relu() * branch(x).mean(), branch)
        elif rng.random() < 0.1:
            layer = rng.choice([nn.SiLU(), nn.Dropout(), nn.GroupNorm(2, 4)])
        if isinstance(layer, nn.Hardsigmoid) and order == 2:
            continue  # torch has no second derivative
        if isinstance(layer, Apply) or getattr(layer, "inplace", False):
            layers.append(Apply(torch.clone))
        layers.append(layer)
    return nn.Sequential(*layers)


def random_case(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    d, order = rng.randint(1, 3), rng.randint(1, 2)
    model = random_net(rng, d, order)
    frozen = rng.choice([0, 0.5, 1, 1])
    for module in model.modules():
        module.training = rng.random() >= frozen
    for tensor in [*model.parameters(), *model.buffers()]:
        if tensor.is_floating_point():
            tensor.detach().mul_(torch.rand_like(tensor) + 0.5)
    for param in model.parameters():
        param.requires_grad = rng.random() >= frozen
    x = torch.randn(rng.randint(2, 3), 4, *(rng.randint(9, 40 // d) for _ in range(d)))
    if rng.random() < 0.25:
        x.view(-1)[:3] = torch.tensor([math.nan, math.inf, -math.inf])
    if d > 1 and rng.random() < 0.5:
        layout = torch.channels_last if d == 2 else torch.channels_last_3d
        x = x.to(memory_format=layout)
        model.to(memory_format=rng.choice([layout, torch.contiguous_format]))
    context = bfloat16 if d < 3 and rng.random() < 0.3 else contextlib.nullcontext
    return model, x, {"order": order, "context": context}


@pytest.mark.parametrize("first", range(0, 120, 20))
def test_random_networks(first):
    compared = 0
    for seed in range(first, first + 20):
        model, x, options = random_case(seed)
        try:
            step(copy.deepcopy(model), x, **options)
        except RuntimeError:  # too small for its padding, or mixed dtypes that torch refuses
            continue
        assert_unchanged(model, x, **options)
        forward = partial(output, model, x.requires_grad_(), options["context"])
        assert saving(model, forward) >= 1, seed
        compared += 1
    assert compared >= 15


# What is held


def test_it_follows_freezes_and_blocks(image):
    model = net()
    forward = partial(model, image)
    with trim_activations(model):
        frozen = held(forward)
        unfreeze(model)
        assert held(forward) > 8 * frozen
        with as_frozen(model):
            assert held(forward) == frozen


@pytest.mark.parametrize("order", [1, 2])
def test_a_backward_pass_after_the_block_and_the_handle_have_ended(order, image):
    model, results = unfreeze(net()), []
    for trim in (trim_activations, contextlib.nullcontext):
        with trim(model), as_frozen(model):
            loss = model(image).square().sum()
        (gradient,) = torch.autograd.grad(loss, image, create_graph=order == 2)
        if order == 2:
            (gradient,) = torch.autograd.grad(gradient.square().sum(), image)
        results.append([gradient])
    assert_same_bits(*results)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_what_a_trainable_layer_keeps_anyway_is_not_held_twice(dtype):
    layers = [layer for _ in range(40) for layer in (nn.Linear(8, 8), nn.ReLU(), nn.Flatten())]
    model, x = nn.Sequential(*layers).to(dtype), torch.randn(64, 8, dtype=dtype)
    assert saving(model, lambda: model(x)) == 1


def test_what_the_caller_keeps_is_not_held_twice(image):
    model = Apply(lambda x: {"features": [x.relu(), (-x).relu()]})
    assert saving(model, lambda: model(image)) == 1


def test_outputs_are_found_in_containers(image):
    model = Apply(lambda x: {"losses": [(x.relu().sum(), None)]})
    assert saving(model, lambda: model(image)) > 25


def test_layers_that_are_called_one_by_one(image):
    model = net()

    def forward():
        x = image
        for layer in model:
            x = layer(x)
        return x.sum()

    assert saving(model, forward) == saving(model, lambda: model(image).sum()) > 19


def test_a_branch_that_joins_after_other_modules_have_run(image):
    model = Apply(lambda x, layer: (x.relu() + layer(x)).sum(), nn.Identity())
    assert saving(model, lambda: model(image)) > 25


def test_a_recorded_backward_pass_adds_only_the_bits_and_one_buffer(image):
    layers = [layer for _ in range(8) for layer in (nn.Conv2d(3, 3, 3, padding=1), nn.ReLU())]
    model = freeze(nn.Sequential(*layers, nn.Conv2d(3, 1, 1)))

    def gradient():
        return torch.autograd.grad(model(image).sum(), image, create_graph=True)

    plain = held(gradient)
    with trim_activations(model):
        assert held(gradient) <= plain + image.nbytes * (1 + 8 / 32)


def test_a_dropped_input_takes_no_memory_where_the_gradient_is_large_enough():
    model, image = freeze(nn.BatchNorm2d(4)), torch.randn(1, 4, 256, 256, requires_grad=True)

    def allocated():
        y, gradient = model(image), torch.ones_like(image)
        with torch.autograd.profiler.profile(profile_memory=True) as profile:
            torch.autograd.grad(y, image, gradient)
        return sum(max(event.nbytes(), 0) for event in profile.kineto_results.events())

    plain = allocated()
    with trim_activations(model):
        assert allocated() == plain


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_large_dropped_inputs_under_gradients_of_every_kind(layout):
    model = freeze(nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), nn.ReflectionPad2d(1)))
    x = awkward(1, 4, 256, 257).to(memory_format=layout).requires_grad_()
    assert_unchanged(model, x)

    def gradients():
        y = model[1](x)
        grad = partial(torch.autograd.grad, inputs=x, retain_graph=True)
        batch = torch.ones(2, *y.shape)
        return [*grad(y.sum()), *grad(y, grad_outputs=batch, is_grads_batched=True)]

    plain = gradients()
    with trim_activations(model):
        assert_same_bits(gradients(), plain)


def test_selectors(image):
    model = Apply(lambda x, a, b: a(x).sum() + b(x).sum(), net(), net())
    forward = partial(model, image)
    assert saving(model, forward) > 19
    assert 1.8 < saving(model, forward, "layers.0") == saving(model, forward, exclude="*s.1") < 2
    assert saving(model, forward, exclude="layers") == 1
    assert saving(model, forward, exclude="*.weight") == saving(
        model, forward, exclude=(nn.Conv2d, nn.BatchNorm2d)
    )


def test_what_came_before_the_model_is_left(image):
    model = nn.Identity()
    assert saving(model, lambda: model(image.relu() + 1).sum()) == 1


def test_nothing_outlives_the_graph_or_the_model(image):
    model = net()
    handle = trim_activations(model)
    assert held(lambda: unfreeze(model, partial=False)(image).shape) == 0
    with no_collector():
        part = weakref.ref(model[0])
        model = None
        assert part() is None
    handle.remove()


# Autocast


class Masked(nn.Linear):
    def forward(self, x):
        return F.linear(x, self.weight * (self.weight > 0))


def parametrized():
    return parametrize.register_parametrization(nn.Linear(64, 64), "weight", nn.Tanh())


def with_hook():
    layer, other = nn.Linear(64, 64), torch.randn(64, 64)
    layer.register_forward_hook(lambda module, args, y: y @ other)
    return layer


def with_own_forward():
    layer, other = nn.Linear(64, 64), torch.randn(64, 64)
    layer.forward = lambda x: x @ other
    return layer


def encoder():
    layer = nn.TransformerEncoderLayer(64, 2, 64, batch_first=True)
    return nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)


@pytest.mark.parametrize(
    "build",
    [
        partial(nn.Linear, 64, 64),
        partial(nn.Linear, 64, 64, bias=False),
        partial(nn.Conv1d, 2, 512, 64),
        partial(nn.ConvTranspose1d, 2, 64, 64),
        lambda: Apply(lambda x, layer: layer(x.expand(2, 2, 64).mT.mT), nn.Linear(64, 512)),
        lambda: Apply(lambda x, layer: x @ layer.weight.T, nn.Embedding(512, 64)),
        lambda: Apply(lambda x, layer: layer.weight @ x[0].T, nn.Embedding(512, 64)),
        lambda: Apply(lambda x, layer: layer(x, x, x)[0], nn.MultiheadAttention(64, 2)),
        encoder,
    ],
    ids=describe,
)
def test_no_copy_of_a_frozen_weight_is_held(build, device):
    model, x = freeze(build().to(device)), torch.randn(1, 2, 64, device=device, requires_grad=True)
    assert_unchanged(model, x, context=partial(bfloat16, device))
    if device == "cpu":
        weights = sum(p.numel() for p in model.parameters() if p.ndim > 1)
        forward = bfloat16()(lambda: model(x).sum())
        plain = held(forward)
        with trim_activations(model):
            assert held(forward) <= plain - 2 * weights


@pytest.mark.parametrize(
    "build",
    [
        partial(Masked, 64, 64),
        parametrized,
        with_hook,
        with_own_forward,
        lambda: prune.random_unstructured(nn.Linear(64, 64), "weight", 0.5),
    ],
)
def test_a_look_alike_of_a_weight_is_not_taken_for_its_copy(build):
    model, x = build().requires_grad_(False), torch.randn(2, 64)
    plain = step(model, x, context=bfloat16)
    with trim_activations(model):
        assert_same_bits(step(model, x, context=bfloat16), plain)


def test_a_weight_that_changes_before_the_backward_pass_is_refused():
    model, x = nn.Sequential(nn.Linear(4, 3)), torch.randn(2, 4, requires_grad=True)
    with trim_activations(model), as_frozen(model), bfloat16():
        loss = model(x).sum()
    model[0].weight.detach().add_(1)
    with pytest.raises(FreezableError, match=r"shape \[3, 4\] was changed.*backward\(\) before"):
        loss.backward()


# Beside the rest of torch


@pytest.mark.parametrize(
    "function",
    [
        lambda x, relu: x.relu().add_(1),
        lambda x, relu: relu(x).add_(1),
        lambda x, relu: relu(x).add_(1).sum(),
        lambda x, relu: (lambda y: F.relu6(y) + y.add_(1))(x * 1),
    ],
)
def test_overwriting_what_a_gradient_needs_still_raises(function, image):
    model = Apply(function, nn.ReLU())
    with trim_activations(model), pytest.raises(RuntimeError, match="modified by an inplace"):
        model(image).sum().backward()


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(
    "part", [lambda x, inner: inner(x).relu(), lambda x, inner: F.max_pool2d(x.relu(), 2)]
)
def test_checkpointing(part, reentrant, image):
    def forward(x, inner):
        return checkpoint(part, x.relu() - 0.1, inner, use_reentrant=reentrant).relu() + 1

    model, results = Apply(forward, net().requires_grad_(False)), []
    model.layers[0][1] = nn.BatchNorm2d(8)  # counts each recomputation
    for twin, trim in ((copy.deepcopy(model), trim_activations), (model, contextlib.nullcontext)):
        image.grad = None
        with trim(twin):
            twin(image).sum().backward()
        results.append([image.grad, *twin.buffers()])
    assert_same_bits(*results)


@pytest.mark.parametrize("inside", [False, True])
def test_other_saved_tensor_hooks_see_what_they_would(inside, image):
    stored = []
    hooks = torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: stored.append(tensor.shape) or [tensor.detach()], list.pop
    )

    def forward(x, inner):
        with hooks if inside else contextlib.nullcontext():
            return inner(x.relu()).relu()

    model, results = Apply(forward, net()), []
    for trim in (trim_activations, contextlib.nullcontext):
        with trim(model), contextlib.nullcontext() if inside else hooks:
            results.append(torch.autograd.grad(model(image).sum(), image))
    assert_same_bits(*results)
    assert stored[: len(stored) // 2] == stored[len(stored) // 2 :] != []


def test_function_transforms_and_batched_gradients():
    model, x = net(), torch.randn(1, 3, 8, 8)

    def derivatives():
        with torch.autograd.forward_ad.dual_level():
            dual = torch.autograd.forward_ad.make_dual(x.clone().requires_grad_(), x)
            (gradient,) = torch.autograd.grad(model(dual).square().sum(), dual)
            tangent = torch.autograd.forward_ad.unpack_dual(gradient).tangent
        return [
            tangent,
            torch.func.jacrev(model)(x),
            torch.func.vmap(model)(x[None]),
            torch.autograd.functional.jacobian(model, x, vectorize=True),
        ]

    plain = derivatives()
    with trim_activations(model):
        assert_same_bits(derivatives(), plain)


def test_a_transformer_keeps_its_fast_path():
    model, x = encoder().requires_grad_(False).eval(), torch.randn(2, 5, 64)
    with trim_activations(model), torch.autograd.profiler.profile() as profile:
        model(x)
    assert "aten::_transformer_encoder_layer_fwd" in {e.name for e in profile.function_events}


def test_scripted_parts_meta_tensors_and_tracing(image):
    model = nn.Sequential(torch.jit.script(nn.Linear(32, 32)), net())
    plain = step(model, image)
    with trim_activations(model):
        assert_same_bits(step(model, image), plain)
        assert torch.equal(torch.jit.trace(model[1], image)(image), model[1](image))
        assert torch.equal(torch.fx.symbolic_trace(model[1])(image), model[1](image))
        model[1].to("meta")(image.to("meta")).sum()


def test_threads_share_a_model(image):
    model, results = net(), []
    plain = torch.autograd.grad(model(image).sum(), image)
    meet = threading.Barrier(2, timeout=30)

    @model[3].register_forward_hook
    def overlap(*_):
        meet.wait()

    def run():
        results.append(torch.autograd.grad(model(image).sum(), image))

    with trim_activations(model):
        threads = [threading.Thread(target=run) for _ in range(2)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert_same_bits([*results[0], *results[1]], plain * 2)


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_a_forward_pass_that_raises_leaves_nothing_behind(error, image):
    def fail(*_):
        raise error

    model = net()

    def forward():
        return model(image.relu() + 1).sum()

    with trim_activations(model):
        before = held(forward)
        with model[3].register_forward_pre_hook(fail), pytest.raises(error):
            forward()
        assert held(forward) == before


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_activations_are_trimmed_on_an_accelerator(layout, image, accelerator):
    model = net().to(accelerator, memory_format=layout)
    x = image.to(accelerator, memory_format=layout)

    def allocated():
        with no_collector():
            before, loss = allocated_bytes(accelerator), model(x).sum()
            return allocated_bytes(accelerator) - before - loss.nbytes

    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        assert_unchanged(model, x)
        assert_unchanged(model, x, context=partial(bfloat16, accelerator))
    plain = allocated()
    with trim_activations(model):
        assert allocated() < plain / 10


# The handle


def hooks_of(model):
    dicts = [d for module in model.modules() for name, d in vars(module).items() if "hook" in name]
    return [(dict(d), dict(vars(d))) for d in dicts if d is not None]


def test_removing_restores_the_model(image):
    model = net()
    own = model[0].register_forward_hook(lambda *_: None)
    before, keys = hooks_of(model), [set(vars(module)) for module in model.modules()]
    plain = held(lambda: model(image))
    first, second = trim_activations(model), trim_activations(model)
    assert_same_bits(step(model, image), step(copy.deepcopy(model), image))
    first.remove()
    first.remove()
    assert held(lambda: model(image)) < plain / 10
    second.remove()
    assert held(lambda: model(image)) == plain
    assert (hooks_of(model), [set(vars(module)) for module in model.modules()]) == (before, keys)
    with trim_activations(model):
        own.remove()
    assert not model[0]._forward_hooks


def saved_and_loaded(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def double(module, args, y):
    return 2 * y


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded])
def test_copies_keep_other_hooks_and_none_of_ours(duplicate, image):
    model = nn.Sequential(nn.Conv2d(3, 3, 1), nn.ReLU()).requires_grad_(False)
    model[0].register_forward_hook(double)
    before, keys = hooks_of(model), list(model.state_dict())
    with trim_activations(model):
        twin = duplicate(model)
        assert b"freezable" not in pickle.dumps(model)
        assert list(model.state_dict()) == keys
        assert_same_bits(step(model, image), step(twin, image))
    assert hooks_of(twin) == before


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (lambda: [[net()]], TypeError, "Expected an nn.Module"),
        (lambda: [net(), "9"], FreezableError, "matches nothing"),
        (lambda: [net(), "*.weight"], FreezableError, "no module to trim. Select modules"),
        (lambda: [encoder(), "layers"], FreezableError, "select the module that calls it"),
        (lambda: [torch.jit.script(nn.ReLU())], FreezableError, "wrap it in nn.Sequential"),
    ],
)
def test_refusals(arguments, error, message):
    with pytest.raises(error, match=message):
        trim_activations(*arguments())
