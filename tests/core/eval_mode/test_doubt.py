"""Frozen modules that do more than dropout in training mode: we ask, and each answer works."""

import copy
import io
import json
import pickle
import re
from pathlib import Path

import pytest
import torch
from support.mode_readers import Codebook, Marking, Rounding, around, remedies_in
from support.models import assert_equal, container, copiers, in_eval, observe, weights
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import freezable
from freezable import FreezableError, as_frozen, freeze, train_only, unfreeze, verify

FIXTURES = Path(__file__).parents[2] / "fixtures"


class Reassigning(nn.Module):
    """A codebook that makes a new parameter in each training step."""

    def __init__(self):
        super().__init__()
        self.emb = nn.Embedding(5, 4)

    def forward(self, x):
        if self.training:
            self.emb.weight = nn.Parameter(0.9 * self.emb.weight + 0.1 * x.detach().mean(0))
        return x + self.emb.weight.mean(0)


class Drifting(nn.Module):
    def __init__(self):
        super().__init__()
        self.codes, self.temperature = nn.Parameter(torch.randn(4)), 1.0

    def forward(self, x):
        if self.training:
            self.codes.detach().lerp_(x.detach().mean(0), 0.1)
            self.temperature *= 0.9
        return x * self.codes / self.temperature


class Sampling(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)

    def forward(self, x):
        mean = super().forward(x)
        return mean + torch.randn_like(mean) if self.training else mean


class SoftmaxInEval(nn.PReLU):
    def forward(self, x):
        x = super().forward(x)
        return x if self.training else x.softmax(-1)


PARTS = [Rounding, Codebook, Reassigning, Drifting, Sampling, SoftmaxInEval]


def live():
    return torch.randn(3, 4, requires_grad=True)


def asks(module, x=None):
    try:
        module(live() if x is None else x)
    except FreezableError as error:
        return str(error)
    return ""


def two_steps(model):
    """The gradients, with all noise on, and what the model's tensors are afterwards."""
    torch.manual_seed(1)
    for _ in range(2):
        model.zero_grad()
        model(torch.randn(6, 4)).square().sum().backward()
    grads = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return grads, weights(model)


CALLS = {
    "freeze": lambda model, **options: freeze(model, "1", **options),
    "own call": lambda model, **options: freeze(model[1], **options),
    "train_only": lambda model, **options: train_only(model, "0", "2", **options),
    "schedule": lambda model, **options: freezable.FreezeSchedule({0: "0, 2"}, **options).apply(
        model, 0
    ),
    "rotation": lambda model, **options: freezable.Rotation(
        "0, 2", every=1, count=2, **options
    ).apply(model, 0, torch.optim.SGD(model.parameters())),
}
calls = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


@calls
@pytest.mark.parametrize("cls", PARTS)
def test_a_gradient_through_a_doubtful_part_raises_before_it_runs(cls, call):
    model = around(cls())
    call(model)
    before = observe(model), weights(model)
    with pytest.raises(FreezableError, match=rf"(?s)frozen {cls.__name__}.*self\.training"):
        two_steps(model)
    assert observe(model) == before[0]
    assert_equal(weights(model), before[1])


@calls
@pytest.mark.parametrize("answer", [True, False])
@pytest.mark.parametrize("cls", PARTS)
def test_each_answer_gives_what_plain_torch_does(cls, answer, call):
    model = around(cls())
    loop = copy.deepcopy(model)
    loop[1].requires_grad_(False).train(not answer)
    call(model, eval=answer)
    assert_equal(two_steps(model.train()), two_steps(loop))
    assert not {"forward", "__prepare_scriptable__"} & vars(model[1]).keys()
    assert not model[1]._forward_pre_hooks


@pytest.mark.parametrize("cls", PARTS)
def test_a_part_that_is_told_to_predict_stays_as_it_is(cls):
    model = freeze(around(cls()), "1", eval=True)
    before = weights(model[1]), observe(model), getattr(model[1], "temperature", None)
    two_steps(model.train())
    assert_equal(weights(model[1]), before[0])
    assert (observe(model), getattr(model[1], "temperature", None)) == before[1:]


@pytest.mark.parametrize("answer", [True, False])
def test_a_perceptual_loss_of_equal_images_is_zero(answer):
    model, fake = freeze(around(SoftmaxInEval()), "1", eval=answer), live()
    assert F.mse_loss(model[1](fake), model[1](fake.detach())) == 0


def codec(count):
    parts = {f"part{i}": Rounding() for i in range(count)}
    body = nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(), Sampling())
    for name, part in parts.items():
        body.add_module(name, part)
    return around(body)


def test_the_question_names_the_path_the_line_and_the_others():
    message = asks(freeze(codec(2), "1"))
    assert "'1.2', a frozen Sampling in Sequential" in message
    assert "return mean + torch.randn_like(mean) if self.training else mean" in message
    assert "The same goes for '1.part0', '1.part1'," in message
    file, line = re.search(r'File "(.*)", line (\d+)', message).groups()
    assert "randn_like" in Path(file).read_text().splitlines()[int(line) - 1]


@pytest.mark.parametrize("count", [1, 6])
@pytest.mark.parametrize("call", [CALLS["freeze"], CALLS["own call"], CALLS["schedule"]])
def test_each_remedy_can_be_pasted(call, count):
    original = codec(count)
    call(asked := copy.deepcopy(original))
    predict, as_the_loop, in_part = remedies_in(asks(asked))
    for answer, in_eval_mode in (
        (predict, slice(None)),
        (as_the_loop, slice(0)),
        (in_part, slice(2)),
    ):
        model, loop = copy.deepcopy(original), copy.deepcopy(original)
        loop[1].requires_grad_(False)[in_eval_mode].eval()
        call(model, eval=answer)
        assert_equal(two_steps(model.train()), two_steps(loop))


def test_the_selector_also_covers_the_layers_whose_turn_it_is_to_train():
    model = nn.Sequential(Sampling(), Sampling(), Sampling())
    train_only(model, "0")
    assert remedies_in(asks(model))[2] == {"include": "*", "exclude": ["0", "1", "2"]}


def test_a_module_that_is_itself_the_freeze_gets_no_selector():
    assert remedies_in(asks(freeze(Rounding()))) == [True, False]


def test_a_method_that_is_called_directly_asks():
    model, x = freeze(around(Codebook()), "1"), live()
    with pytest.raises(FreezableError, match="frozen Codebook"):
        model[1].commitment(x, codes=x.detach())


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_does_not_hide_the_question(reentrant):
    def gradients(model):
        torch.manual_seed(1)
        checkpoint(model, live(), use_reentrant=reentrant).square().sum().backward()
        return model[0].weight.grad

    original = nn.Sequential(nn.Linear(4, 4), Sampling(), nn.Dropout(), nn.Linear(4, 1))
    with pytest.raises(FreezableError, match="frozen Sampling"):
        gradients(freeze(copy.deepcopy(original), "1"))
    for answer in (True, False):
        loop = copy.deepcopy(original)
        loop[1].requires_grad_(False).train(not answer)
        assert_equal(gradients(freeze(copy.deepcopy(original), "1", eval=answer)), gradients(loop))


def test_nothing_is_asked_without_a_gradient_in_a_block_or_after_eval():
    model = freeze(around(Marking(4, 4)), "1")
    part = model[1]
    assert not part(torch.randn(3, 4)).any()  # a teacher
    with torch.no_grad():
        assert not part(live()).any()
    with as_frozen(model):
        assert not part(live()).any()
    assert asks(part)
    for module in (model, part):
        module.eval()
        assert not part(live()).any()
        model.train()
        assert asks(part)
    with as_frozen(unfreeze(model), "1"):
        assert not part(live()).any()


def test_a_critic_in_eval_mode_is_asked_about_once_a_parent_trains():
    critic = freeze(Marking(4, 4).eval())
    assert not critic(live()).any()
    assert asks(container(critic=critic).train().critic)
    assert not container(critic=freeze(Marking(4, 4), eval=True)).train().critic(live()).any()


def test_a_model_that_came_in_eval_mode_asks_once_it_trains():
    model = around(Rounding()).eval()
    freeze(model[1])
    assert not asks(model)
    assert asks(model.train())


def test_a_selector_of_parameters_asks_and_answers_too():
    assert asks(freeze(around(Rounding()), "1.weight"))
    assert not asks(freeze(around(Rounding()), "1.weight", eval=True))
    assert asks(freeze(around(Rounding()), "1.weight[:1]"))
    assert not asks(freeze(around(Rounding()), "1.weight[:1]", eval=True))


def test_an_answer_counts_for_as_long_as_its_freeze():
    model = around(Marking(4, 4))
    freeze(model[1], eval=True)
    assert not asks(freeze(model, "1"))
    unfreeze(model[1])
    assert asks(model)
    assert vars(unfreeze(model)[1]).keys() == vars(Marking(4, 4)).keys()


def test_eval_false_does_not_answer_for_another_freeze():
    model = around(Marking(4, 4))
    freeze(model[1], eval=False)
    assert asks(freeze(model, "1"))


@copiers
@pytest.mark.parametrize("answer", [None, True, False])
def test_copies_keep_the_answer_and_the_mode_that_was_asked_for(clone, answer):
    model = freeze(around(Marking(4, 4)), "1", eval=answer)
    twin = clone(model)
    model[1].eval()
    assert ("'1', a frozen Marking" in asks(twin)) == (answer is None)
    assert not asks(clone(model))
    assert "forward" not in vars(unfreeze(twin)[1])


@pytest.mark.parametrize("saved", [None, True, False])
@pytest.mark.parametrize("own", ["not frozen", None, True, False])
def test_a_loaded_state_brings_its_answer_or_leaves_the_programs(saved, own):
    state = freezable.freeze_state(freeze(around(Codebook()), "1", eval=saved))
    model = around(Codebook())
    if own != "not frozen":
        freeze(model, "1", eval=own)
    freezable.load_freeze_state(model, json.loads(json.dumps(state)))
    answer = own if saved is None and own != "not frozen" else saved
    expected = freeze(around(Codebook()), "1", eval=answer)
    assert freezable.freeze_state(model) == freezable.freeze_state(expected)
    assert (observe(model), bool(asks(model))) == (observe(expected), answer is None)


def test_a_lapsed_claim_is_no_answer():
    model = nn.Sequential(nn.Linear(1, 1), nn.Dropout())
    state = freezable.freeze_state(freeze(freeze(model), nn.Dropout, eval=False))
    freezable.load_freeze_state(unfreeze(model, "0"), state)
    assert freezable.freeze_state(model) == state
    assert in_eval(model) == {"", "0", "1"}


def test_a_claim_that_has_lapsed_twice_is_no_answer():
    model = nn.Sequential(nn.Linear(1, 1), nn.Dropout())
    state = freezable.freeze_state(freeze(freeze(model, nn.Dropout)))
    unfreeze(freeze(unfreeze(model, "0")), "0")
    freezable.load_freeze_state(model, state)
    assert freezable.freeze_state(model) == state


def test_true_in_a_state_of_version_2_is_no_answer():
    state = freezable.freeze_state(freeze(around(Rounding()), "1", eval=True))
    model = around(Rounding())
    freezable.load_freeze_state(model, {**state, "version": 2})
    assert asks(model)


def test_a_mode_reader_that_release_0_4_pickled_asks():
    stored = torch.load(FIXTURES / "mode-readers-0.4.pt", weights_only=False)
    stored["schedule"].apply(scheduled := around(Rounding()), 0)
    assert asks(scheduled)
    for name in ("from above", "two methods", "own call", "in part"):
        assert "'1', a frozen" in asks(stored[name])
        assert_equal(stored[name].eval()(torch.ones(2, 4)), stored[name](torch.ones(2, 4)))
        assert not asks(freeze(stored[name].train(), "1", eval=True))
        released = unfreeze(stored[name], partial=False)
        assert b"freezable." not in pickle.dumps(released)
    assert not asks(stored["in eval mode"])
    assert not asks(stored["not held"])


def test_a_pickled_schedule_keeps_its_answer():
    schedule = pickle.loads(pickle.dumps(freezable.FreezeSchedule({0: "0, 2"}, eval=True)))
    schedule.apply(model := around(Marking(4, 4)), 0)
    assert not model[1](live()).any()


def test_a_doubtful_part_can_be_scripted():
    model = freeze(around(Rounding()), "1")
    scripted = torch.jit.script(model)
    torch.jit.save(scripted, io.BytesIO())
    assert scripted(live()).shape == (3, 1)
    assert asks(model.train())


def test_a_replica_of_data_parallel_asks_and_uses_its_own_weights():
    model = freeze(around(Sampling()), "1")
    replica = model[1]._replicate_for_data_parallel()
    replica.weight, replica.bias = torch.zeros(4, 4), torch.zeros(4)
    assert not replica(torch.randn(3, 4)).any()
    assert "'1', a frozen Sampling" in asks(replica)


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # torch's own, at any graph break
@pytest.mark.parametrize("fullgraph", [False, True])
def test_compiled_code_asks_and_follows_each_answer(fullgraph):
    torch.compiler.reset()
    model, x = freeze(around(Rounding()), "1"), torch.randn(6, 4)
    compiled = torch.compile(lambda x: model(x), backend="eager", fullgraph=fullgraph)
    model.eval()
    assert_equal(compiled(x), model(x))
    model.train()
    with pytest.raises(Exception, match=r"(?s)a frozen Rounding.*eval=True"):
        compiled(x)
    for answer in (True, False):
        loop = copy.deepcopy(unfreeze(model))
        loop[1].requires_grad_(False).train(not answer)
        freeze(model, "1", eval=answer)
        grads = [
            torch.autograd.grad(f(x).sum(), m[0].weight)
            for f, m in [(compiled, model), (loop, loop)]
        ]
        assert_equal(*grads)


def test_a_compiled_block_does_not_ask():
    model = freeze(around(Marking(4, 4)), "1")

    @torch.compile(backend="eager", fullgraph=True)
    def in_a_block(x):
        with as_frozen(model):
            return model[1](x)

    assert not in_a_block(live()).any()
    assert asks(model)


def test_verify_passes_once_the_question_is_answered():
    model = freeze(around(Sampling()), "1", eval=True)
    with verify(model):
        grads, _ = two_steps(model)
    assert grads["0.weight"].any()
