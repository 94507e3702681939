"""`verify` reruns a held module in both modes, and the remedy that it names works."""

import copy
import random
import re
import threading
import warnings
from dataclasses import dataclass

import pytest
import torch
from support.models import assert_equal, copiers, in_eval, observe, weights
from torch import nn
from torch.nn.functional import dropout
from torch.utils.checkpoint import checkpoint

from freezable import FreezableWarning, as_frozen, freeze, train_only, unfreeze, verify
from freezable._inspect import _duplicate, _harmful


class Mid(nn.Module):
    """Applies one of two functions, according to its mode."""

    def __init__(self, in_training=None, in_eval=None, scale=False):
        super().__init__()
        self.fc, self.norm, self.drop = nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout()
        self.scale = nn.Parameter(torch.ones(4)) if scale else 1
        self.register_buffer("calls", torch.zeros(()))
        self.width = 1
        self.branches = [in_eval or without_penalty, in_training or with_penalty]

    def forward(self, x):
        return self.finish(self.drop(self.norm(self.fc(x.relu_()))) * self.scale)

    def finish(self, y):
        return self.branches[self.training](self, y)


def with_penalty(_, y):
    return y, y.square().mean()


def without_penalty(_, y):
    return y, None


def identity(_, y):
    return y


def around(mid):
    model = nn.Sequential()
    model.first, model.mid = nn.Linear(4, 4), mid
    return model


def step(model):
    outputs = _duplicate.reachable_tensors(model(torch.randn(6, 4)))
    sum(t.sum() for t in [*outputs, *model.first.parameters()] if t.requires_grad).backward()


def warning_of(model, run=step, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with verify(model, **options):
            run(model)
    assert [w.filename for w in caught] in ([], [__file__])
    return "".join(str(w.message) for w in caught)


@dataclass
class Output:
    value: torch.Tensor


@dataclass(slots=True)
class SlottedOutput:
    value: torch.Tensor
    loss: torch.Tensor | None = None


def counting(module, y):
    module.calls += 1
    return y + module.calls


def keeping(module, y):
    module.penalty = y.square().mean()
    return y


def overwriting(module, y):
    module.fc.weight.data.add_(1)
    return y, y.sum()


def widening(module, y):
    module.width = 2
    return 2 * y


def noisy(_, y):
    return y + torch.rand(()) + random.random()


HARMFUL = {
    "a loss is dropped": (with_penalty, without_penalty),
    "other values": (lambda m, y: {"y": Output(y)}, lambda m, y: {"y": Output(y.softmax(1))}),
    "a loss in a slot": (lambda m, y: SlottedOutput(y, y.sum()), lambda m, y: SlottedOutput(y)),
    "an output is dropped": (lambda m, y: [y, 2 * y], identity),
    "other gradients": (lambda m, y: y + y.detach(), lambda m, y: 2 * y),
    "a setting that the call overwrites": (lambda m, y: m.width * y, widening),
    "a loss in an attribute": (keeping, identity),
    "noise, and no gradient": (lambda m, y: (y, noisy(m, y)), lambda m, y: (y, y.detach())),
    "noise, and a gradient of zero": (noisy, lambda m, y: y.round()),
    "noise, and a loss of zero": (
        lambda m, y: (noisy(m, y), y.sum()),
        lambda m, y: (y, 0 * y.sum()),
    ),
    "writes, and a loss is dropped": (overwriting, without_penalty),
}
HARMLESS = {
    "dropout": (lambda m, y: dropout(y), identity),
    "Python's noise": (lambda m, y: y * random.random(), identity),
    "a generator of its own": (lambda m, y: y * random.Random().random(), identity),
    "noise, and an output is dropped": (lambda m, y: (y, noisy(m, y)), identity),
    "statistics": (counting, identity),
    "another kernel": (identity, lambda m, y: y / 3 * 3),
    "extra outputs": (identity, lambda m, y: (y.detach(), y.softmax(1), y)),
    "training mode raises": (lambda m, y: 1 / 0, identity),
}


@pytest.mark.parametrize("name", [*HARMFUL, *HARMLESS])
def test_what_is_found_and_that_nothing_is_altered(name):
    model = freeze(around(Mid(*(HARMFUL | HARMLESS)[name])), "mid")
    twin, seen, states = copy.deepcopy(model), [], []
    model.mid.fc.register_forward_hook(lambda *_: seen.append(1))
    for run in (lambda: step(twin), lambda: warning_of(model)):
        torch.manual_seed(1)
        random.seed(1)
        message = run()
        states.append((torch.rand(1).item(), random.random()))
    assert message.startswith("Holding 'mid' (Mid) in eval") if name in HARMFUL else not message
    assert (states[0], seen) == (states[1], [1])
    assert_equal(weights(model), weights(twin))
    assert_equal(model.first.weight.grad, twin.first.weight.grad)
    assert observe(model) == observe(twin)
    assert not model.mid._forward_pre_hooks


def test_numpys_noise_is_seen_and_its_state_is_kept():
    numpy = pytest.importorskip("numpy")
    numpy.random.seed(0)
    assert not warning_of(
        freeze(around(Mid(lambda m, y: y * numpy.random.rand(), identity)), "mid")
    )
    assert numpy.random.rand() == numpy.random.RandomState(0).rand()


@pytest.mark.parametrize("library", ["torch", "random", "numpy"])
def test_noise_from_a_generator_that_the_module_keeps_is_seen(library):
    """Stochastic depth mostly scales by the same factor, so two runs would not show it."""
    generator, draw = {
        "torch": lambda: (torch.Generator(), lambda g: torch.rand((), generator=g)),
        "random": lambda: (random.Random(0), lambda g: g.random()),
        "numpy": lambda: (pytest.importorskip("numpy").random.default_rng(0), lambda g: g.random()),
    }[library]()
    mid = Mid(lambda m, y: y * float(draw(m.generator) < 0.99) / 0.99, identity)
    mid.generator = generator
    assert not warning_of(freeze(around(mid), "mid"))


def logits_in_training(module, y):
    return y if module.training else y.softmax(1)


def decorated(function):
    return lambda *args: function(*args)


class Helped(nn.Linear):
    def forward(self, x):
        return logits_in_training(self, super().forward(x))


class Decorated(nn.Linear):
    @decorated
    def forward(self, x):
        return x if self.training else x.softmax(1)


@pytest.mark.parametrize("cls", [Helped, Decorated])
def test_the_mode_may_be_read_in_another_function(cls):
    assert f"({cls.__name__}) in eval mode" in warning_of(freeze(around(cls(4, 4)), "mid"))


class Manager:
    def __init__(self):
        self.losses = {"router": []}

    def add(self, loss):
        self.losses["router"].append(loss)


PENALTIES, MODES, MANAGER, CALLS = [], set(), Manager(), 0


class Reporting(nn.Linear):
    sizes = []  # noqa: RUF012, as it is meant to be shared

    def __init__(self):
        super().__init__(4, 4)
        self.register_buffer("seen", torch.zeros(()))
        lock = threading.Lock()  # which cannot be copied
        self.count = lambda x: lock.locked() or self.seen.add_(len(x))

    def forward(self, x):
        global CALLS
        CALLS += 1
        PENALTIES.append(x.sum())
        MANAGER.add(x.sum())
        MODES.add(self.training)
        self.sizes.append(len(x))
        if self.training:
            self.count(x)
        return x, x.sum() if self.training else None


def test_a_rerun_leaves_nothing_outside_its_copy():
    model = freeze(around(Reporting()), "mid")
    assert "(Reporting) in eval mode" in warning_of(model)
    assert (CALLS, len(PENALTIES), len(MANAGER.losses["router"]), Reporting.sizes) == (1, 1, 1, [6])
    assert (model.mid.seen, MODES) == (0, {False})


def remedy_in(message):
    return re.search(r"pass eval='(.*?)' to", message)[1]


@pytest.mark.parametrize("scale", [False, True])
@pytest.mark.parametrize(
    "call",
    [
        lambda m, **options: freeze(m, "mid", **options),
        lambda m, **options: freeze(m.mid, **options),
        lambda m, **options: train_only(m, "first", **options),
    ],
)
def test_the_remedy_spares_the_modules_own_flag_alone(call, scale):
    model = around(Mid(scale=scale))
    call(model)
    remedy = remedy_in(warning_of(model))
    call(unfreeze(model, "mid"), eval=remedy)
    assert in_eval(model.train()) == {"mid.fc", "mid.norm", "mid.drop"}
    assert not any(param.requires_grad for param in model.mid.parameters())
    assert model(torch.randn(6, 4))[1].requires_grad
    assert not warning_of(model)


def test_a_block_is_checked_as_it_was_during_the_call():
    model = around(Mid(identity, lambda m, y: 2 * y))

    def run(model, eval=True):
        with as_frozen(model.mid, eval=eval), torch.autocast("cpu", torch.bfloat16):
            step(model)

    message = warning_of(model, run, ignore="mid.fc, mid.norm")
    assert "to the call on 'mid'" in message
    assert not warning_of(model, lambda m: run(m, remedy_in(message)), ignore="mid.fc, mid.norm")


def test_the_remedy_for_one_module_hides_no_other():
    model = around(nn.Sequential(*[Mid(identity, lambda m, y: 2 * y) for _ in range(2)]))
    message = warning_of(freeze(model, "mid", eval="re:(?!(mid.0)$).*"))
    assert message.startswith("Holding 'mid.1' (Mid) in")
    assert in_eval(model) >= {"mid", "mid.0.drop", "mid.1"}


@copiers
def test_a_module_that_eval_names_is_not_doubted(clone):
    model = freeze(around(Mid()), "mid", eval="mid")
    assert not warning_of(model)
    assert not warning_of(clone(model))
    assert warning_of(clone(freeze(around(Mid()), "mid")))


def test_other_modules_that_are_not_doubted():
    assert not warning_of(freeze(around(Mid()), "mid"), ignore="mid")
    assert not warning_of(freeze(around(Mid()).eval(), "mid"))
    assert not warning_of(freeze(Mid()), lambda teacher: teacher(torch.randn(6, 4)))
    model = around(Mid())
    model.mid.lock = threading.Lock()  # no copy can be made of it
    assert not warning_of(freeze(model, "mid"))


@pytest.mark.parametrize("reentrant", [False, True])
def test_it_is_found_under_checkpointing(reentrant):
    def run(model):
        y = model.first(torch.randn(6, 4))
        checkpoint(lambda y: model.mid(1 * y)[0], y, use_reentrant=reentrant).sum().backward()

    assert "'mid'" in warning_of(freeze(around(Mid()), "mid"), run)


@pytest.mark.parametrize("in_eval", [without_penalty, lambda m, y: y + None])
def test_it_runs_even_if_the_step_raised(in_eval):
    model = freeze(around(Mid(in_eval=in_eval)), "mid")
    with pytest.warns(FreezableWarning, match="'mid'"), pytest.raises(TypeError), verify(model):
        sum(model(torch.randn(6, 4)))
    with pytest.raises(TypeError), verify(model):  # the tests turn warnings into errors
        sum(model(torch.randn(6, 4)))


def test_its_memory_is_bounded(monkeypatch):
    twice = [Mid(identity, function) for function in (lambda m, y: 2 * y, identity)]
    model = freeze(around(nn.Sequential(*twice)), "mid")
    assert "Holding 'mid.0' (Mid) in" in warning_of(model)
    monkeypatch.setattr(_harmful, "MAX_BYTES", 1)
    assert "Holding 'mid.0' (Mid), 'mid.1' (Mid) in" in warning_of(model)
    monkeypatch.setattr(_duplicate, "MAX_BYTES", 100)
    assert not warning_of(model)


@pytest.mark.slow
def test_a_rerun_never_talks_to_other_ranks():
    reduced = []

    def reducing(_, y):
        torch.distributed.all_reduce(y.detach())
        reduced.append(y)
        return 2 * y

    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    try:
        assert not warning_of(freeze(around(Mid(reducing, identity)), "mid"))
        assert warning_of(freeze(around(Mid()), "mid"))
    finally:
        torch.distributed.destroy_process_group()
    assert reduced == []
