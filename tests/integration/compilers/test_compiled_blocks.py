"""A block inside a traced `forward` does what the eager one does, whatever the model's state."""

import copy
import re
import warnings

import pytest
import torch
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st
from support.models import Doubling, observe, weights
from torch import nn

import freezable


class Noise(nn.Module):
    """Dropout that can be compared."""

    def forward(self, x):
        return x + 1 if self.training else x


class Model(nn.Module):
    def __init__(self, outer=None, inner=None):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Sequential(Noise()))
        self.plain, self.head = nn.BatchNorm1d(3, affine=False), Doubling(3, 3)
        self.head.weight = self.body[0].weight
        self.outer, self.inner = outer, inner

    def block(self, call):
        include, exclude, eval = call
        eval = eval if isinstance(eval, bool) else SELECTORS[eval](self)
        selectors = [SELECTORS[i](self) for i in include]
        return freezable.as_frozen(
            self, *selectors, exclude=[SELECTORS[i](self) for i in exclude], eval=eval
        )

    def forward(self, x):
        with self.block(self.outer), self.block(self.inner):
            hidden = self.head(self.plain(x) + self.body(x))
        return self.body[2](self.head(hidden))


def is_vector(name, parameter):
    return parameter.dim() == 1


PATTERN = re.compile(r"body\.[12]")
SELECTORS = [
    lambda m: "body.1.weight",
    lambda m: "body.1.bias",
    lambda m: "*.bias",
    lambda m: "body",
    lambda m: ["plain", {"a": "head"}],
    lambda m: PATTERN,
    lambda m: Noise,
    lambda m: m.body[2],
    lambda m: is_vector,
    lambda m: "body[-2:]",
    lambda m: "body[1].bias, class:*Noise, optional:*lora*",
    lambda m: r"plain, re:(?!body\.1).*",
    lambda m: [freezable.optional([nn.Conv1d, "body[0,2]"]), freezable.optional("neck")],
    lambda m: {"include": "body", "exclude": "body[1]"},
    lambda m: {"exclude": "class:BatchNorm?d"},
]
indexes = st.integers(0, len(SELECTORS) - 1)
calls = st.tuples(
    st.lists(indexes, max_size=2),
    st.lists(indexes, max_size=1),
    st.sampled_from([True, True, False]) | indexes,
)
STATES = {
    "by hand": lambda m, s: [p.requires_grad_(False) for p in freezable.select(m, s).values()],
    "frozen": lambda m, s: freezable.freeze(m, s, eval=True),
    "frozen in training mode": lambda m, s: freezable.freeze(m, s, eval=False),
}
states = st.lists(st.tuples(st.sampled_from(list(STATES)), indexes), max_size=2)
NOTHING = ([6], [6], False)


def prepare(model, state):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", freezable.FreezableWarning)
        for how, i in state:
            STATES[how](model, SELECTORS[i](model))
    return model


def outcome(model, run):
    x = torch.arange(12.0).view(4, 3).sin().requires_grad_()
    model.zero_grad()
    output = run(x)
    output.square().sum().backward()
    return output, x.grad, [p.grad for p in model.parameters()], weights(model)


def assert_like_eager(model, run):
    twin = copy.deepcopy(model)
    torch.testing.assert_close(outcome(model, run), outcome(twin, twin))
    assert (observe(model), model.head.factor) == (observe(twin), twin.head.factor)


@pytest.mark.slow
@settings(max_examples=8, phases=[Phase.explicit, Phase.generate])  # compiling is slow
@given(states, calls, calls)
@example([("by hand", 0)], ([1], [], True), NOTHING)
@example([("frozen", 0)], ([1], [], True), NOTHING)
@example([], ([0], [], True), ([1], [], True))
@example([], ([9], [10], True), ([12], [], True))
@example([], ([11], [], True), ([13], [14], False))
@example([], ([3], [], 6), NOTHING)
def test_a_compiled_block(state, outer, inner):
    torch.compiler.reset()
    model = prepare(Model(outer, inner), state)
    assert_like_eager(model, torch.compile(model, fullgraph=True, backend="eager"))


@settings(max_examples=300)
@given(states, calls, calls)
def test_a_block_under_functional_call(state, outer, inner):
    model = prepare(Model(outer, inner), state)
    tensors = {name: p * 1 for name, p in model.named_parameters()}
    assert_like_eager(model, lambda x: torch.func.functional_call(model, tensors, x))


def test_a_compiled_block_follows_what_changes_around_it():
    torch.compiler.reset()
    model = prepare(Model(([1], [], True), NOTHING), [("by hand", 0)])
    run = torch.compile(model, fullgraph=True, backend="eager")
    assert_like_eager(model, run)
    assert_like_eager(freezable.freeze(model, "body.1.weight"), run)
    assert_like_eager(freezable.unfreeze(model), run)
    with freezable.as_frozen(model, "body.1.weight"):
        before = weights(model.body[1])
        run(torch.randn(4, 3))
    torch.testing.assert_close(weights(model.body[1]), before)


@pytest.mark.parametrize(
    ("selector", "message"),
    [
        ("Body", "mean 'body'"),
        (nn.Conv1d, "matches nothing"),
        ("head, body[3]", "'body' has 3 children"),
        ("body.[0:2]", r"mean 'body\[0:2]'"),
        ("class:noise", "classes in this model are .*'Noise'"),
        ("head.weight[1:]", "picks entries"),
    ],
)
def test_a_bad_selector_in_a_compiled_block(selector, message):
    model = Model()

    def forward(x):
        with freezable.as_frozen(model, selector):
            return x + 1

    torch.compiler.reset()
    with pytest.raises(Exception, match=message):  # the compiler may wrap it in an error of its own
        torch.compile(forward, backend="eager")(torch.ones(1))


def test_a_compiled_block_over_several_models_and_its_warning():
    first, second = nn.Sequential(None, nn.PReLU(), nn.PReLU()), nn.Linear(3, 3)
    models = [nn.ModuleDict({"layers": first}), second]

    def forward(x):
        with freezable.as_frozen(models, "layers[1], bias"):
            x = second(first[2](first[1](x)))
        with freezable.as_frozen(second, ""):
            return second(x)

    torch.compiler.reset()
    run = torch.compile(forward, fullgraph=True, backend="eager")
    with pytest.warns(freezable.FreezableWarning, match="picks the whole model"):
        run(torch.randn(3))
    run(torch.randn(3)).sum().backward()
    params = [*first.parameters(), *second.parameters()]
    assert [p.grad is not None for p in params] == [False, True, True, False]
