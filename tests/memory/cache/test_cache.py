"""`cache_outputs` against the module without a cache."""

import collections
import copy
import ctypes
import fractions
import functools
import gc
import inspect
import os
import pickle
import random
import threading
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, rule
from support.cached import Function, assert_right, backbone, cached, warns_once
from support.models import copiers
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode, is_in_torch_dispatch_mode

import freezable
from freezable import FreezableError, as_frozen, cache_outputs, freeze, unfreeze
from freezable._memory.cache.trace import Trace

X = torch.randn(24, 4, generator=torch.Generator().manual_seed(1))
Pair = collections.namedtuple("Pair", "first second")
#: What `Outside` computes, and the sizes of the batches that it has seen.
OUTSIDE = collections.UserDict()


class Outside(nn.Module):
    def forward(self, x):
        OUTSIDE["sizes"].append(len(x))
        return OUTSIDE["function"](x)


@pytest.fixture(autouse=True)
def _outside():
    OUTSIDE.update(sizes=[], function=torch.sin)


def test_only_the_samples_that_are_new_are_computed():
    module, cache = cached(Outside())
    for rows in ([0, 1, 2, 3], [3, 1, 0, 2], [2], [1, 1], [4, 0, 5], [5, 4, 3, 2, 1, 0]):
        assert torch.equal(module(X[rows]), X[rows].sin())
    # Each call runs the kept sample, and the first is also checked in two halves and one sample.
    assert OUTSIDE["sizes"] == [4, 1, 2, 2, 1, 1, 1, 1, 1, 2, 1]
    assert (cache.hits, cache.misses) == (14, 6)
    assert repr(cache) == "<cache of Outside: 14 hits, 6 misses, 16,384 bytes>"


def train(use_cache, stages):
    model = nn.Sequential(backbone(), nn.Linear(8, 1))
    schedule = freezable.FreezeSchedule(stages)
    cache = cache_outputs(model[0]) if use_cache else None
    optimizer, hits = torch.optim.SGD(model.parameters(), 0.1), []
    for epoch in range(5):
        schedule.apply(model, epoch)
        model.train()
        for rows in torch.randperm(len(X)).split(7):
            optimizer.zero_grad()
            (model(X[rows]) - X[rows, :1]).square().mean().backward()
            optimizer.step()
        hits.append(cache and cache.hits)
    return model.state_dict(), torch.get_rng_state(), hits


@pytest.mark.parametrize(
    ("stages", "hits"),
    [({0: "1"}, [0, 24, 48, 72, 96]), ({0: "1", 2: "*", 3: "1"}, [0, 24, 24, 24, 48])],
)
def test_a_shuffled_probe_trains_as_without_a_cache(stages, hits):
    ours, theirs = train(True, stages), train(False, stages)
    assert_close(ours[:2], theirs[:2])
    assert ours[2] == hits


@pytest.mark.parametrize(("decay", "hits"), [(1.0, 48), (0.9, 0)])
def test_distillation_from_a_frozen_and_an_ema_teacher(decay, hits):
    teacher, cache = cached(backbone())
    student = nn.Sequential(nn.Linear(4, 8))
    optimizer = torch.optim.SGD(student.parameters(), 0.1)
    for x in [*X.split(8)] * 3:
        optimizer.zero_grad()
        (student(x) - assert_right(teacher, x)).square().mean().backward()
        optimizer.step()
        teacher[0].weight.data.lerp_(student[0].weight.data, 1 - decay)
    assert cache.hits == hits


def test_inputs_that_differ_in_one_bit_in_shape_or_in_dtype_share_no_entry():
    module, cache = cached(Function(lambda _, x: x.clone()))
    zeros = torch.zeros(1, 8, dtype=torch.uint8)
    inputs = [zeros, zeros.view(1, 2, 4), zeros.view(1, 4, 2), zeros[None], zeros[:, :0]]
    inputs += [zeros.view(d) for d in (torch.int8, torch.bool, torch.float, torch.bfloat16)]
    inputs += [zeros.view(torch.cfloat) + 1j, (zeros.view(torch.cfloat) + 1j).conj()]
    inputs += [torch.tensor([[1 << bit]]).view(torch.double) for bit in range(63)]
    inputs += [torch.tensor([[zero]], dtype=torch.double) for zero in (0.0, -0.0)]
    for hits in (0, len(inputs)):
        for x in inputs:
            assert_close(module(x), x, rtol=0, atol=0)
        assert cache.hits == hits


def test_every_other_argument_counts():
    module, cache = cached(Function(lambda _, x, a=0, b=0: x * len(repr(a)) + len(repr(b)) ** 2))
    values = [1, 1.0, True, "1", None, (1,), [1], {"k": 1}, torch.half, torch.tensor(1)]
    values += [torch.tensor(10), torch.ones(3), torch.ones(1, 3), torch.device("cpu")]
    for hits in (0, 4 * len(values)):
        for value in values:
            assert_right(module, X[:2], value)
            assert_right(module, X[:2], b=value)
        assert cache.hits == hits


def test_a_sample_is_made_of_all_the_batched_arguments():
    module, cache = cached(Function(lambda _, x, more: x * more["mask"] + (x is more["mask"])))
    for mask in (X[4:8], X[4:8].flip(0), X[:4].clone()):
        assert_right(module, X[:4], more={"mask": mask})
    assert_right(module, x := X[:4], more={"mask": x})
    assert cache.hits == 0
    assert_right(module, X[:2], more={"mask": X[4:6]})
    assert cache.hits == 2


def test_outputs_keep_their_structure_and_may_be_written_to():
    def forward(_, x):
        y, named = x.half(), collections.OrderedDict(b=x > 0, a=None)
        return [Pair(y, y), named, x.max(1), {"f": x.double()}, (x[:, :0], 3, torch.Size())]

    module, cache = cached(Function(forward))
    expected = forward(None, X)
    for _ in range(3):
        output = module(X)
        assert repr(output) == repr(expected)
        assert list(map(type, output)) == list(map(type, expected))
        assert output[0].first is output[0].second
        output[0].first.zero_()
        output[1].clear()
    assert cache.hits == 48


def test_outputs_keep_their_order_in_memory():
    module, cache = cached(Function(lambda _, x: (x + 1).transpose(1, 2)))
    x = X.view(4, 4, 6)
    assert assert_right(module, x).stride() == assert_right(module, x).stride() == (24, 1, 6)
    assert cache.hits == 4


def test_autocast_has_entries_of_its_own():
    module, cache = cached(Function(lambda m, x: m.body(x).float(), body=backbone()))
    for hits in (0, 72):
        assert_right(module, X)
        for dtype in (torch.bfloat16, torch.half):
            with torch.autocast("cpu", dtype):
                assert_right(module, X)
        assert cache.hits == hits


def test_what_inference_mode_has_stored_serves_training():
    (module, cache), head = cached(backbone()), nn.Linear(8, 1)
    with torch.inference_mode():
        module(X)
    head(assert_right(module, X)).sum().backward()
    assert cache.hits == 24


def test_it_computes_while_anything_trains_or_needs_a_gradient():
    module, cache = cached(backbone())
    module(X)
    assert module(X.clone().requires_grad_()).requires_grad
    module[0].bias.requires_grad = True
    assert module(X).requires_grad
    module[0].bias.requires_grad, module[2].training = False, True
    assert not torch.equal(module(X), module(X))
    module[2].training = False
    module[3].forward = lambda x, extra=torch.ones(1, requires_grad=True): x * extra  # noqa: B008
    assert module(X).requires_grad
    del module[3].forward
    assert module(X[:0]).shape == (0, 8)
    assert (cache.hits, cache.misses) == (0, 24)
    assert_right(module, X)
    assert cache.hits == 24


def test_a_frozen_layer_whose_policy_keeps_its_mode_is_cached():
    layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    freeze(nn.Sequential(layer, nn.Linear(4, 4)), "0")
    cache = cache_outputs(layer)
    assert layer.training
    for _ in range(2):
        assert_right(layer, X.view(4, 6, 4))
    assert cache.hits == 4


def test_torchs_transforms_see_the_module_compute():
    module, cache = cached(backbone())
    module(X)
    expected = torch.func.jvp(copy.deepcopy(module), (X,), (X,))
    assert_close(torch.func.jvp(module, (X,), (X,)), expected)
    with torch.autograd.forward_ad.dual_level():
        output = module(torch.autograd.forward_ad.make_dual(X, X))
        assert_close(torch.autograd.forward_ad.unpack_dual(output).tangent, expected[1])
    other = {"0.bias": torch.ones(8)}
    call = functools.partial(torch.func.functional_call, parameter_and_buffer_dicts=other, args=X)
    assert_close(call(module), call(copy.deepcopy(module)))
    assert cache.hits == 0


GAIN, OPTIONS, BIAS = 1, types.SimpleNamespace(gain=1), torch.zeros(8)
IN_PROPERTY, IN_STATIC_METHOD, FRACTION = 0, 0, fractions.Fraction(0)
POLICIES, SHIFTS, CHAINED = {"shift": {"out": 0}}, [0], collections.ChainMap({"shift": 0})
COLUMNS, DOUBLED, RANGE = [0], [0], {"from": -1, "to": 1}
ACTIVATION, SCALING = torch.positive, functools.partial(torch.mul, other=1)
kept = types.ModuleType("kept")
kept.SHIFT = 0
constants = types.ModuleType("constants")
vars(constants).update(SHIFT=0, POLICIES={"shift": 0}, finish=lambda x: x)


class Config:
    shift = 0


class Other:
    pass


OBJECT = Other()


def helper(x):
    shift = Config.shift + len(vars(OBJECT)) + float(FRACTION)
    shift += sum(SHIFTS) + CHAINED["shift"] + constants.SHIFT + constants.POLICIES.get("shift")
    shifts = torch.zeros(1, 8)
    shifts[0] = POLICIES["shift"]["out"]
    shifts[:, COLUMNS] = 1
    shifts[0][DOUBLED] *= 2
    shifts += (RANGE["from"] < 0 < RANGE["to"]) + RANGE.get("absent", 0)
    x = SCALING(ACTIVATION(x))
    return constants.finish(torch.stack([row * OPTIONS.gain + BIAS + shift for row in x]) + shifts)


def amplified(function):
    return functools.wraps(function)(lambda *args: function(*args) * WRAPPERS["gain"])


WRAPPERS, LOCAL, CEILING = {"gain": 1}, threading.local(), 1e6


class Settings(nn.Module):
    offset, shared = 0, types.SimpleNamespace(offset=0)

    class Nested:
        shift = 0

    @property
    def shift(self):
        return IN_PROPERTY + self.Nested.shift + self.static()

    @staticmethod
    def static():
        return IN_STATIC_METHOD

    def __init__(self):
        super().__init__()
        self.body, self.hidden = backbone(), [nn.Linear(8, 8).eval().requires_grad_(False)]
        self.config = types.SimpleNamespace(scales={"out": [1.0]}, chosen={"a"})
        self.table, self.kept = torch.zeros(8), kept
        self.register_buffer("unsaved", torch.zeros(8), persistent=False)
        self.register_buffer("absent", None)
        shift = [0.0]
        self.activation = functools.partial(lambda x, power: x**power + shift[0], power=1)

    @amplified
    def forward(self, x):
        x = x * float(os.environ.get("CACHE_SCALE", 1)) * getattr(LOCAL, "scale", 1)
        x = x.clamp(max=CEILING) + self.kept.SHIFT
        x = self.hidden[0](self.body(x)) * self.config.scales["out"][0] + len(self.config.chosen)
        return self.finish(self.activation(x) + self.table + self.unsaved + self.offset)

    def finish(self, x, add=0):
        return helper(x) * GAIN + add + (self.absent is None) + self.shared.offset + self.shift


CHANGES = [
    "m.body[0].weight.data[3, 2] += 0.01",
    "m.body[0].weight.data = m.body[0].weight.data.flip(0)",
    "m.body[1].running_var.data.mul_(2)",
    "m.body[1].eps = 0.5",
    "m.body[3].approximate = 'tanh'",
    "m.body[3] = nn.SiLU().eval()",
    "m.body[3].forward = torch.tanh",
    "m.body.append(nn.Tanh().eval())",
    "m.body._modules['1'] = m.body._modules.pop('1')",
    "m.body.load_state_dict({'0.bias': torch.ones(8)}, strict=False, assign=True)",
    "prune.l1_unstructured(m.body[0], 'weight', 0.5)",
    "parametrizations.spectral_norm(m.body[0]).eval()",
    "m.hidden[0].bias.data.zero_()",
    "m.config.scales['out'][0] = 2.0",
    "m.config.chosen.add('b')",
    "m.table.data += 1",
    "m.unsaved.data += 1",
    "m.absent = torch.ones(1)",
    "m.activation.keywords['power'] = 2",
    "m.activation.func.__closure__[0].cell_contents = [1.0]",
    "set_global('GAIN', 2)",
    "set_global('GAIN', 1.0002)",
    "set_global('CEILING', X.max().item() - 0.01)",
    "set_item(os.environ, 'CACHE_SCALE', '2')",
    "patch(LOCAL, 'scale', 2, raising=False)",
    "set_global('BIAS', torch.ones(8))",
    "set_global('helper', lambda x: -x)",
    "set_global('IN_PROPERTY', 1)",
    "set_global('IN_STATIC_METHOD', 1)",
    "set_global('FRACTION', fractions.Fraction(1, 2))",
    "set_item(POLICIES['shift'], 'out', 1)",
    "set_global('SHIFTS', [0, 1])",
    "set_global('COLUMNS', [1])",
    "set_global('DOUBLED', [1])",
    "set_item(RANGE, 'to', -1)",
    "set_item(RANGE, 'absent', 1)",
    "set_item(WRAPPERS, 'gain', 2)",
    "set_global('ACTIVATION', torch.negative)",
    "set_item(SCALING.keywords, 'other', 2)",
    "patch(kept, 'SHIFT', 1)",
    "set_item(CHAINED, 'shift', 1)",
    "patch(constants, 'SHIFT', 1)",
    "set_item(constants.POLICIES, 'shift', 1)",
    "patch(constants, 'finish', lambda x: -x)",
    "patch(Config, 'shift', 1)",
    "patch(OBJECT, 'new', 1, raising=False)",
    "patch(Settings.Nested, 'shift', 1)",
    "patch(OPTIONS, 'gain', 2)",
    "patch(Settings, 'offset', 1)",
    "patch(Settings.shared, 'offset', 1)",
    "patch(Settings, 'finish', lambda self, x: -x)",
    "patch(Settings.finish, '__defaults__', (1,))",
    "patch(nn.GELU, 'forward', lambda self, x: -x)",
]


@pytest.mark.parametrize("change", CHANGES)
def test_any_change_of_the_module_means_a_miss(change, monkeypatch):
    module, cache = cached(Settings())
    before = module(X)
    names = {"prune": prune, "parametrizations": parametrizations, "patch": monkeypatch.setattr}
    names["set_item"] = monkeypatch.setitem
    names["set_global"] = functools.partial(monkeypatch.setitem, globals())
    exec(change, {**globals(), **names, "m": module})
    assert not torch.equal(assert_right(module, X), before)
    assert cache.hits == 0
    assert_right(module, X)
    assert cache.hits == 24


def test_a_dict_around_the_class_is_watched_and_its_logs_are_not():
    options, sizes, counts, last, nested = {"gain": 1}, [], {"calls": 0}, [None], {"sizes": []}

    class Logging(nn.Module):
        def forward(self, x):
            sizes.append(len(x))
            nested["sizes"].extend(sizes[-1:])
            counts["calls"] += 1
            last[0] = counts.get("calls")
            return x * options["gain"]

    module, cache = cached(Logging())
    for gain in (1, 1, 2, 2):
        options["gain"] = gain
        assert torch.equal(module(X), X * gain)
    assert (cache.hits, cache.misses) == (48, 48)
    assert sizes == nested["sizes"] == [24, 1, 4, 4, 1, 1, 1, 24, 1]


def test_a_global_that_a_special_method_reads_is_watched(monkeypatch):
    class Lookup:
        def __getitem__(self, key):
            return WRAPPERS[key]

    module, _ = cached(Function(lambda m, x: x * m.options["gain"], options=Lookup()))
    module(X)
    monkeypatch.setitem(WRAPPERS, "gain", 2)
    assert torch.equal(module(X), 2 * X)


def test_only_what_a_forward_pass_reads_of_a_dict_counts():
    run, history = {"gain": 1, "shift": 0, "step": 0, "lock": threading.Lock()}, []

    class Inner(nn.Module):
        def shifted(self, x):
            return x + run.get("shift", 0)

        def report(self):
            return run["step"], history

    class Outer(nn.Sequential):
        def forward(self, x):
            return self[0].shifted(x) * run["gain"]

    module, cache = cached(Outer(Inner()))
    module.optimizer_class = torch.optim.AdamW
    for step, shift in enumerate([0, 0, 1, 1]):
        run.update(step=step, shift=shift)
        history.append(step)
        assert torch.equal(module(X), X + shift)
    assert cache.hits == 48


def test_entries_serve_again_once_a_change_is_undone():
    module, cache = cached(backbone())
    for eps in (0.1, 0.2, 0.1, 0.2):
        module[1].eps = eps
        assert_right(module, X)
    assert cache.hits == 48


def draw_with_own_generator(module, x):
    return x + torch.rand(x.shape, generator=module.generator)


UNCACHEABLE = {
    "centres": (lambda _, x: x - x.mean(0), "mixes the samples"),
    "mixes a little": (lambda _, x: x + 0.01 * x.flip(0), "mixes the samples"),
    "sums so far": (lambda _, x: x.cumsum(0), "mixes the samples"),
    "divides by the first": (lambda _, x: x / x[0], "mixes the samples"),
    "divides by the last": (lambda _, x: x / x[-1], "mixes the samples"),
    "counts": (lambda _, x: x.long() + len(x), "mixes the samples"),
    "mixes beside a mask": (
        lambda _, x: (x - x.mean(0)).index_fill(1, torch.tensor(0), -1e30),
        "mixes the samples",
    ),
    "torch's noise": (lambda _, x: x + 1e-9 * torch.rand(()), "draws random numbers"),
    "Python's noise": (lambda _, x: x + 1e-9 * random.random(), "draws random numbers"),
    "a loss": (lambda _, x: (x, x.sum()), "one row for each"),
    "squeezes": (lambda _, x: x.squeeze(), "one row for each"),
    "no tensor": (lambda _, x: x.tolist(), "one row for each"),
    "pairs": (lambda _, x: x @ x.t(), "one row for each"),
    "its size": (lambda _, x: (x, len(x)), "one row for each"),
    "needs two": (lambda _, x: x + 0 * x[1], "raises IndexError for a part"),
    "sparse": (lambda _, x: x.to_sparse(), "gives a Tensor"),
    "a side output": (lambda _, x: OUTSIDE.update(mid=x + 1) or 2 * x, "leaves behind"),
    "keeps its input": (lambda _, x: OUTSIDE.update(mid=x[:, 0]) or 2 * x, "leaves behind"),
    "writes elsewhere": (lambda _, x: x + 0 * BIAS.mul_(1)[0], "tensor that it did not make"),
    "writes through data": (lambda _, x: x + 0 * BIAS.data.mul_(1)[0], "did not make"),
    "in place": (lambda _, x: x.mul_(2), "changes its arguments"),
}


@pytest.mark.parametrize("name", UNCACHEABLE)
def test_what_cannot_be_cached_warns_once_and_computes(name):
    function, pattern = UNCACHEABLE[name]
    module, cache = cached(Function(function))
    with warns_once(pattern):
        for rows in ([0, 1, 2], [0, 1, 2], [2, 0], [1, 0, 2]):
            ours, theirs = X[rows], X[rows]
            assert_close((module(ours), ours), (function(None, theirs), theirs))
    assert cache.hits == 0


@pytest.mark.parametrize(
    ("arguments", "pattern"),
    [
        ((X, object()), "takes or gives a object"),
        ((X.as_subclass(type("Image", (torch.Tensor,), {})),), "takes or gives a Image"),
        ((["a sentence"],), "is no batch"),
    ],
)
def test_arguments_that_cannot_be_keyed(arguments, pattern):
    module, cache = cached(Function(lambda _, *args: X + 1))
    with warns_once(pattern):
        for _ in range(2):
            assert_right(module, *arguments)
    assert cache.hits == 0


def test_a_dict_that_the_module_adds_to_is_always_added_to():
    module, _ = cached(Function(lambda _, batch: batch.update(y=batch["x"] + 1) or batch))
    batches = [{"x": X}, {"x": X}]
    with warns_once("changes its arguments"):
        assert all(module(batch) is batch and "y" in batch for batch in batches)


def test_a_side_output_is_always_that_of_the_callers_batch():
    features = []
    module, _ = cached(Function(lambda _, x: features.append(x + 1) or 2 * x))
    with warns_once("leaves behind"):
        for batch in X.split(8) * 2:
            module(batch)
    assert_close(features, list((X + 1).split(8) * 2))


def test_an_lstm_that_has_time_first():
    def encode(m, tokens):
        return m.lstm(m.embed(tokens))[0] * (tokens != 0)[..., None]

    module, cache = cached(Function(encode, embed=nn.Embedding(9, 4), lstm=nn.LSTM(4, 4)))
    with warns_once("mixes the samples"):
        for _ in range(5):
            tokens = torch.randint(2, 9, (20, 3))
            tokens[0], tokens[12:] = 1, 0  # a start token, and padding
            assert_right(module, tokens)
    assert cache.hits == 0


def test_a_refused_module_runs_once_for_each_call_whatever_the_shapes():
    OUTSIDE["function"] = lambda x: x - x.mean(0)
    module, cache = cached(Outside())
    with warns_once("mixes"):
        module(X)
    OUTSIDE["sizes"].clear()
    module(X), module(X[:5, :3])
    assert OUTSIDE["sizes"] == [24, 5]
    assert "3 calls passed it by because it mixes the samples of a batch>" in repr(cache)


def test_a_plain_attribute_counts_even_in_a_branch_that_the_kept_sample_does_not_take():
    def forward(m, x):
        return torch.stack([row * m.gain if row[0] > 1 else row for row in x])

    module, cache = cached(Function(forward, gain=2, lock=threading.Lock()))
    for module.gain in (2, 3, 2):
        assert_right(module, torch.arange(4.0)[:, None])
    assert cache.hits == 4


def test_a_change_that_no_operation_shows_is_found_in_the_output():
    def forward(_, x):
        output = x.clone()
        (ctypes.c_float * x.numel()).from_address(output.data_ptr())[::4] = [shift] * len(x)
        return output

    module, cache = cached(Function(forward))
    for shift in (1, 1, 2, 2):  # noqa: B007
        assert_right(module, X)
    assert cache.hits == 48


def test_a_module_on_the_meta_device():
    module, _ = cached(Function(lambda _, x: x + 1, spare=nn.Linear(1, 1, device="meta")))
    with warns_once("is sharded or offloaded"):
        assert_right(module, X)


def test_noise_leaves_the_random_numbers_as_they_would_be():
    module, _ = cached(Function(lambda _, x: x + torch.rand_like(x)))
    with warns_once("draws random"):
        ours = [module(X), module(X), torch.rand(1)]
    torch.manual_seed(0)
    assert_close(ours, [X + torch.rand_like(X), X + torch.rand_like(X), torch.rand(1)])


def keep_a_sum(module, x):
    module.total = module.total + x.sum()
    return x + module.total


def test_a_module_with_a_memory_runs_exactly_once_for_each_call():
    module, cache = cached(Function(keep_a_sum, total=0))
    with warns_once("leaves behind"):
        for _ in range(5):
            module.total = 0  # so each call finds a state that it has had before
            assert_close([module(X), module(X)], [X + X.sum(), X + 2 * X.sum()])
    assert cache.hits == 0


def test_a_generator_of_its_own_is_a_part_of_the_module():
    module, _ = cached(Function(draw_with_own_generator, generator=torch.Generator()))
    twin = copy.deepcopy(module)
    with warns_once("draws random numbers"):
        assert_close([module(X), module(X)], [twin(X), twin(X)])


@pytest.mark.parametrize("count", [0, torch.zeros(())])
def test_a_module_that_counts_its_calls(count):
    def forward(module, x):
        module.count = module.count + 1
        return 2 * x

    module, _ = cached(Function(forward, count=count))
    with warns_once("changes its own attributes"):
        module(X), module(X), module(X)
    assert module.count == 3


@pytest.mark.parametrize("note", [len, torch.clone])
def test_what_a_module_notes_is_always_about_the_callers_batch(note):
    def forward(module, x):
        module.noted = note(x)
        return 2 * x

    module, cache = cached(Function(forward))
    with warns_once("changes its own attributes|leaves behind"):
        for batch in (X, X, X, X.flip(0)):
            module(batch)
            assert_close(module.noted, note(batch))
    assert cache.hits == 0


def test_the_output_follows_each_inputs_order_in_memory():
    (module, cache), images = cached(nn.Conv2d(3, 4, 3)), torch.randn(4, 3, 8, 8)
    for _ in range(2):
        for order in (torch.channels_last, torch.contiguous_format):
            output = assert_right(module, images.contiguous(memory_format=order))
            assert output.is_contiguous(memory_format=order)
    assert cache.hits == 8


@pytest.mark.parametrize(
    ("prepare", "reason"),
    [
        (nn.Module.eval, "a parameter requires a gradient"),
        (lambda m: freeze(m, "0"), "a parameter requires a gradient"),
        (lambda m: freeze(m, *m), "a Sequential is in training mode"),
    ],
)
def test_a_cache_that_is_only_passed_by_says_why_and_warns_once(prepare, reason):
    cache = cache_outputs(module := prepare(backbone()))
    assert repr(cache).endswith("; no call of forward() has reached it>")
    for _ in range(99):
        module(X)
    with warns_once(f"{reason}.*layers="):
        module(X), module(X)
    assert repr(cache).endswith(f"0 misses, 16,384 bytes; 101 calls passed it by because {reason}>")


def test_verify_warns_of_a_cache_that_the_step_did_not_use():
    model = freeze(nn.Sequential(backbone(), nn.Linear(8, 1)), "0")
    cache_outputs(model[0])
    with freezable.verify(model):
        model(X).sum().backward()
    with warns_once("cache of '0'"), freezable.verify(model):
        model[1](nn.Sequential.forward(model[0], X)).sum().backward()


def test_a_cache_on_a_slice_warns_and_one_on_a_model_that_ends_does_not():
    model = freeze(backbone())
    before = dict(vars(model[0]))
    cache_outputs(model[:2])
    with warns_once("slice.*layers="):
        model(X), model(X)
    assert vars(model[0]) == before
    cache_outputs(model)
    del model


def test_a_forward_that_outlives_its_module():
    forward = cached(backbone())[0].forward
    gc.collect()
    with pytest.raises(FreezableError, match="Keep it in a variable"):
        forward(X)


@pytest.mark.parametrize("only_observes", [False, True])
def test_a_dispatch_mode_sees_the_module_compute_unless_it_only_observes(only_observes):
    class Mode(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            return func(*args, **kwargs or {})

    Mode.only_observes = only_observes
    module, cache = cached(backbone())
    module(X)
    with Mode():
        assert_right(module, X)
    assert cache.hits == 24 * only_observes


def test_a_table_that_the_first_call_fills_costs_nothing():
    def forward(module, x):
        if module.table is None:
            module.table = torch.arange(4)
        return x + module.table

    module, cache = cached(Function(forward, table=None))
    for _ in range(3):
        assert_right(module, X)
    assert (cache.hits, cache.misses) == (48, 24)


@pytest.mark.parametrize("first", [[[0], [1]], [[0, 0], [1, 1]]])
def test_batches_that_cannot_show_mixing_vouch_for_no_other(first):
    module, _ = cached(Function(lambda _, x: x - x.mean(0)))
    for rows in first * 2:
        assert_right(module, X[rows])
    with warns_once("mixes the samples"):
        assert_right(module, X[:2])


def test_an_interrupted_check_vouches_for_nothing():
    def centre(x):
        if len(OUTSIDE["sizes"]) == 8:
            raise KeyboardInterrupt
        return x - x.mean(0)

    OUTSIDE["function"] = centre
    module, _ = cached(Outside())
    module(X[:1]), module(X[1:2])
    with pytest.raises(KeyboardInterrupt):
        module(X[:2])
    with warns_once("mixes the samples"):
        assert_right(module, X[:2])


def test_checks_come_at_doubling_intervals():
    module, _ = cached(Outside())
    checked = []
    for call in range(1, 65):
        OUTSIDE["sizes"].clear()
        module(X)
        checked += [call] * (OUTSIDE["sizes"][-3:] == [4, 4, 1])
    assert checked == [1, 16, 32, 64]


def test_a_trainable_tensor_from_outside_gets_its_gradient():
    scale = torch.ones(1, requires_grad=True)
    OUTSIDE["function"] = lambda x: x * scale
    module, _ = cached(Outside())
    with torch.no_grad():
        module(X)
    assert module(X).requires_grad
    assert module(X).requires_grad


def test_rounding_and_values_that_are_not_finite_pass_the_check():
    def forward(_, x):
        return torch.cat([x * (1 + 1e-6 * len(x)), x / 0, x * torch.nan, x * 0], 1)

    module, cache = cached(Function(forward))
    module(X[:4]), module(X[:4])
    assert cache.hits == 4


def test_a_score_that_happens_to_be_near_zero_passes_the_check():
    module, cache = cached(Function(lambda _, x: x + 1e-7 * len(x)))
    for _ in range(2):
        module(torch.tensor([0.0, 1.0, -2.0, 3.0]))
    assert cache.hits == 4


def test_an_error_is_the_one_that_the_whole_batch_gives():
    module, _ = cached(nn.Embedding(3, 2))
    module(torch.tensor([0, 1]))
    for ids in ([0, 7], [7, 8]):
        with pytest.raises(IndexError) as caught:
            module(torch.tensor(ids))
        assert caught.value.__context__ is None


@pytest.mark.parametrize("kind", ["forward_hook", "forward_pre_hook"])
@pytest.mark.parametrize("everywhere", [False, True])
def test_hooks_inside_it_always_run(kind, everywhere):
    (module, cache), calls = cached(backbone()), []
    module(X)
    register = getattr(module[1], f"register_{kind}")
    if everywhere:
        register = getattr(nn.modules.module, f"register_module_{kind}")
    with register(lambda m, *_: calls.append(m)), warns_once("hook on (a BatchNorm1d|all modules)"):
        module(X), module(X)
    assert (calls.count(module[1]), cache.hits) == (2, 0)
    module(X)
    assert cache.hits == 24


def test_hooks_on_the_module_itself_and_our_own_do_not_count():
    module, cache = cached(backbone())
    expected = module(X)
    module.register_forward_hook(lambda m, args, output: output + 1)
    with freezable.trim_activations(module), freezable.verify(module), as_frozen(module):
        assert_close(module(X), expected + 1)
    assert cache.hits == 24


@pytest.mark.parametrize("calls_for_each", [1, 3])
def test_weights_that_keep_changing_stop_filling_the_cache_until_they_settle(calls_for_each):
    module, cache = cached(nn.Linear(4, 4096))
    for _ in range(30):
        module.bias.data += 1
        for _ in range(calls_for_each):
            assert_right(module, torch.randn(2, 4))
    assert cache.misses == 8 * 2 * calls_for_each
    assert "keep changing" in repr(cache)
    for _ in range(2):
        assert_right(module, X)
    assert cache.hits == 24


@copiers
def test_copies_are_ordinary_models(clone):
    module, cache = cached(backbone())
    module(X)
    twin = clone(module)
    assert b"_cache" not in pickle.dumps(module)
    assert "forward" not in vars(twin)
    twin[0].weight.data.zero_()
    assert not torch.equal(twin(X), module(X))
    assert (cache.hits, cache.misses) == (24, 24)


@copiers
def test_a_model_may_keep_its_handle(clone):
    module = freeze(backbone())
    module.cache = cache_outputs(module)
    twin = clone(module)
    twin.cache.remove()
    assert_close([module(X), module(X)], [twin(X), twin(X)])
    assert (module.cache.hits, twin.cache.hits) == (24, 0)


@pytest.mark.parametrize("kind", ["parametrized", "fx", "replica"])
def test_copies_that_go_their_own_way_use_their_own_weights(kind):
    convert = {"parametrized": parametrizations.weight_norm, "fx": torch.fx.symbolic_trace}
    module, cache = cached(convert.get(kind, lambda m: m)(nn.Linear(4, 4)))
    module(X), module(X)
    twin = copy.deepcopy(module)
    if kind == "replica":
        with warns_once("DataParallel"):
            twin = module._replicate_for_data_parallel()
        twin.weight = module.weight
    twin.bias = nn.Parameter(module.bias + 1)
    assert_close(twin(X), module(X) + 1)
    assert cache.hits == 48


def test_it_changes_nothing_else_and_remove_leaves_no_trace():
    module = backbone().requires_grad_(False).eval()
    before = dict(vars(module)), list(module.state_dict()), inspect.signature(module.forward)
    with cache_outputs(module) as cache:
        module(X)
        assert (list(module.state_dict()), inspect.signature(module.forward)) == before[1:]
    assert vars(module) == before[0]
    cache.remove()


def test_a_forward_that_another_library_has_wrapped():
    module, cache = cached(backbone())
    inner = module.forward
    module.forward = functools.wraps(inner)(lambda x: inner(x))
    module(X), module(X)
    cache.remove()
    assert_right(module, X)
    assert (cache.hits, cache.misses) == (24, 24)


def test_the_module_is_freed_without_the_garbage_collector():
    module = backbone().requires_grad_(False).eval()
    cache, reference = cache_outputs(module), weakref.ref(module)
    gc.disable()
    try:
        module(X), module(X)
        del module
        assert reference() is None
    finally:
        gc.enable()
    cache.remove()


def test_threads_share_a_cache():
    module, cache = cached(backbone())
    expected, outputs = module(X), []
    threads = [
        threading.Thread(target=lambda: outputs.extend(module(X) for _ in range(5)))
        for _ in range(3)
    ]
    for call in (threading.Thread.start, threading.Thread.join):
        list(map(call, threads))
    assert_close(outputs, [expected] * 15)
    assert (cache.hits, cache.misses) == (15 * 24, 24)


def test_refusals():
    module = backbone()
    before = dict(vars(module))
    with pytest.raises(TypeError, match="Expected an nn.Module"):
        cache_outputs(module.forward)
    with pytest.raises(TypeError, match="`max_bytes` must be int"):
        cache_outputs(module, max_bytes=1e9)
    with pytest.raises(TypeError, match="`path` must be str or PathLike or None"):
        cache_outputs(module, path=True)
    with pytest.raises(FreezableError, match="counts bytes, not samples"):
        cache_outputs(module, max_bytes=1000)
    with pytest.raises(TypeError, match="`check` must be bool"):
        cache_outputs(module, check="no")
    with pytest.raises(FreezableError, match="mask='mask' is none of .*'input'"):
        cache_outputs(module, mask="mask")
    with pytest.raises(FreezableError, match="finds no layers"):
        cache_outputs(module, layers="0")
    for unfit in (nn.ModuleList([module]), torch.jit.script(nn.Tanh())):
        with pytest.raises(FreezableError, match="has no forward"):
            cache_outputs(unfit)
    assert vars(module) == before


class Machine(RuleBasedStateMachine):
    """Does everything to two equal models, one of which has a cache."""

    def __init__(self):
        super().__init__()
        self.models = [freeze(nn.Sequential(backbone(), nn.Linear(8, 1)), "0") for _ in range(2)]
        self.cache, self.blocks = cache_outputs(self.models[0][0], max_bytes=24_000), []

    @rule(
        rows=st.lists(st.integers(0, 5), min_size=2, max_size=4),
        grad=st.sampled_from(["on", "on", "off", "input"]),
        autocast=st.booleans(),
    )
    def call(self, rows, grad, autocast):
        def run(model, rows):
            torch.manual_seed(1)
            with torch.autocast("cpu", enabled=autocast), torch.set_grad_enabled(grad != "off"):
                output = model[0](X[rows].requires_grad_(grad == "input"))
            return output, output.requires_grad, model.state_dict()

        for some in (rows, rows[::-1], [0, 1]):
            assert_close(*(run(model, some) for model in self.models))

    @rule(name=st.sampled_from(["0.weight", "1.bias", "1.running_mean"]))
    def negate(self, name):
        for model in self.models:
            model[0].state_dict()[name].data.neg_()
        self.call([0, 1], "on", False)

    @rule(eps=st.sampled_from([1e-5, 0.5]))
    def set_eps(self, eps):
        for model in self.models:
            model[0][1].eps = eps

    @rule(trains=st.sampled_from(["1", "1", "0.0", "0.1", "*"]), eval=st.booleans())
    def train_only(self, trains, eval):
        for model in self.models:
            freezable.train_only(unfreeze(model, partial=False), trains, eval=eval)

    @rule(mode=st.booleans())
    def train(self, mode):
        for model in self.models:
            model.train(mode)

    @rule()
    def begin_or_end_a_block(self):
        if self.blocks:
            self.blocks.pop().__exit__(None, None, None)
        else:
            self.blocks.append(as_frozen(self.models))
            self.blocks[0].__enter__()

    def teardown(self):
        if self.blocks:
            self.begin_or_end_a_block()
        self.train_only("1", True)
        hits = self.cache.hits
        self.call([0, 1], "on", False)
        assert self.cache.hits > hits


TestMachine = Machine.TestCase
TestMachine.settings = settings(
    max_examples=settings.default.max_examples // 8, stateful_step_count=20
)


def test_traces_that_overlap_in_two_threads_leave_the_compiler_on():
    first, second = Trace([]), Trace([])
    with ThreadPoolExecutor(1) as other:
        with first:
            other.submit(second.__enter__).result()
        other.submit(second.__exit__, None, None, None).result()
    assert not is_in_torch_dispatch_mode()
