import copy
import itertools
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.models import (
    ENCODER,
    HEAD,
    Net,
    assert_equal,
    backward,
    both_kinds,
    container,
    in_eval,
    observe,
    refused,
    trainable,
)
from torch import nn

import freezable
from freezable import FreezableError, as_frozen

EVERY_MODULE = {name for name, _ in Net().named_modules()}


@both_kinds
@pytest.mark.parametrize("inside", [lambda m: None, lambda m: m.train(), lambda m: m.eval()])
def test_a_block_restores_flags_and_modes_after_an_exception(build, inside):
    model = build()
    model.encoder.norm.eval().bias.requires_grad_(False)
    before = observe(model)

    def fail():
        with as_frozen(model) as yielded:
            inside(model)
            assert yielded is model
            assert observe(model) == (set(), EVERY_MODULE)
            model.encoder.norm.bias.requires_grad_(True)
            raise KeyError

    with pytest.raises(KeyError):
        fail()
    assert observe(model) == before


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_blocks_end_in_any_order(model, order):
    blocks = [model.as_frozen(), model.encoder.as_frozen(), model.as_frozen("*.bias", eval=False)]
    covers = [ENCODER | HEAD, ENCODER, {name for name in ENCODER | HEAD if "bias" in name}]
    for block in blocks:
        block.__enter__()
    for done, i in enumerate(order, 1):
        blocks[i].__exit__(None, None, None)
        assert trainable(model) == (ENCODER | HEAD).difference(*(covers[j] for j in order[done:]))
    assert in_eval(model) == set()


def test_a_hold_that_a_block_caused_outside_its_module_ends_with_it():
    model = Net()
    model.head.fc = nn.Linear(4, 4, bias=False)
    model.head.fc.weight = model.encoder.fc.weight
    with model.encoder.as_frozen():
        assert "head.fc" in in_eval(model.train())
    assert in_eval(model) == set()


def test_a_block_leaves_gradients_and_the_grad_mode_alone(model):
    backward(model)
    grad, x = model.head.fc.weight.grad, torch.randn(3, 4, requires_grad=True)
    values = grad.clone()
    with model.as_frozen():
        backward(model, x)
    assert model.head.fc.weight.grad is grad
    assert torch.equal(grad, values)
    assert x.grad.abs().sum() > 0


def test_a_decorator_can_recurse(model):
    @model.as_frozen(model.head.parameters())
    def descend(depth):
        """Its docstring."""
        return [trainable(model), *(descend(depth - 1) if depth else []), trainable(model)]

    assert descend(2) == [ENCODER] * 6
    assert descend.__doc__ == "Its docstring."
    assert trainable(model) == ENCODER | HEAD


def test_a_decorator_refuses_bodies_that_run_later(model):
    def generator():
        yield

    async def coroutine():
        pass

    for function in (generator, coroutine):
        with pytest.raises(TypeError, match="runs after the call has returned. Put `with"):
            model.as_frozen()(function)


def test_a_list_of_modules():
    critic, target = Net(), Net()
    target.extra = nn.PReLU()
    with as_frozen([critic, target], "encoder", "extra") as yielded:
        assert yielded == [critic, target]
        assert trainable(critic) == trainable(target) == HEAD
    assert critic.num_frozen == target.num_frozen == 0
    with refused(critic, "'tail' matches nothing"), as_frozen([critic, target], "tail"):
        pass
    with refused(critic, r"as_frozen\(\[first, second\]\)"), as_frozen(critic, target):
        pass
    with pytest.raises(TypeError, match="Expected an nn.Module, not Parameter"):
        as_frozen(critic.parameters())


def test_readers_see_the_state_after_the_block(model):
    model.freeze("head")
    state, grad_map = freezable.freeze_state(model), model.grad_map
    with model.as_frozen():
        assert freezable.freeze_state(model) == state
        assert model.grad_map == grad_map
        assert set(freezable.param_groups(model, trainable_only=True)[0]["param_names"]) == ENCODER
        assert set(model.flatten_params().named_views()) == ENCODER


def test_lasting_calls_never_open_a_block(model):
    model.eval().freeze()
    with model.as_frozen():
        model.unfreeze(partial=False).train_only("head")
        assert observe(model) == (set(), EVERY_MODULE)
    assert observe(model) == observe(Net().train_only("head"))


def test_parameters_that_are_replaced_inside_a_block(model):
    with model.as_frozen():
        model.load_state_dict(Net().state_dict(), assign=True)
    assert observe(model) == (ENCODER | HEAD, set())


def test_a_gan_step_gives_plain_torchs_gradient():
    generator, discriminator, noise = nn.Linear(4, 4), Net(), torch.randn(8, 4)
    twin = copy.deepcopy(nn.Sequential(generator, discriminator))
    torch.manual_seed(1)
    twin(noise).mean().backward()
    torch.manual_seed(1)
    with discriminator.as_frozen(eval=False):
        loss = discriminator(generator(noise)).mean()
    loss.backward()
    assert_equal(generator.weight.grad, twin[0].weight.grad)
    assert all(p.grad is None and p.requires_grad for p in discriminator.parameters())


def test_threads_share_a_model(model):
    start = threading.Barrier(4)

    def work(part):
        start.wait()
        for _ in range(200):
            with part.as_frozen():
                assert not trainable(part)
                assert not any(module.training for module in part.modules())

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(work, [model, model, model.encoder, model.head]))
    finally:
        sys.setswitchinterval(interval)
    assert observe(model) == (ENCODER | HEAD, set())


def test_a_block_can_end_in_another_thread(model):
    block = model.as_frozen()
    block.__enter__()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(block.__exit__, None, None, None).result()
    assert observe(model) == (ENCODER | HEAD, set())


def test_an_override_that_raises_leaves_no_block_open():
    class Stubborn(nn.Linear):
        def train(self, mode=True):
            if not mode:
                raise NotImplementedError
            return super().train(mode)

    model = container(fc=nn.Linear(1, 1), stubborn=Stubborn(1, 1))
    with refused(model, None, NotImplementedError), as_frozen(model):
        pass


def test_a_data_parallel_replica_is_refused(model):
    replica = model._replicate_for_data_parallel()
    with pytest.raises(FreezableError, match="DataParallel replica.*around"), replica.as_frozen():
        pass


class Blocking(Net):
    def forward(self, x):
        with self.as_frozen(*self.include, exclude=self.exclude):
            self.seen = in_eval(self)
            return super().forward(x)


SELECTIONS = [
    lambda m: ((), ()),
    lambda m: (("encoder",), ()),
    lambda m: ((), nn.Dropout),
    lambda m: (("*.bias", nn.Dropout), ()),
    lambda m: ((["head.fc.bias", {"a": m.encoder}],), "*.norm"),
    lambda m: ((lambda name, p: p.dim() == 1,), ()),
    lambda m: ((nn.Sequential(m.encoder.norm, m.head),), nn.ModuleList([m.head, nn.PReLU()])),
]


@pytest.mark.parametrize("selection", SELECTIONS)
def test_a_block_under_functional_call_matches_the_eager_one(selection):
    model, x = Blocking(), torch.randn(6, 4, requires_grad=True)
    vars(model).update(zip(("include", "exclude"), selection(model)))
    results = []
    tensors = {name: p * 1 for name, p in model.named_parameters()}
    for run in (model, lambda x: torch.func.functional_call(model, tensors, x)):
        torch.manual_seed(1)
        grads = torch.autograd.grad(run(x).sum(), [x, *model.parameters()], allow_unused=True)
        results.append((model.seen, grads))
    assert results[0][0] == results[1][0]
    assert_equal(results[0][1], results[1][1])
    assert observe(model) == (ENCODER | HEAD, set())


@pytest.mark.parametrize(("selector", "message"), [("Head", "mean 'head'"), (nn.Conv1d, "nothing")])
def test_a_bad_selector_under_functional_call(selector, message):
    model = Blocking()
    model.include, model.exclude = [selector], ()
    tensors = {name: p * 1 for name, p in model.named_parameters()}
    with pytest.raises(FreezableError, match=message):
        torch.func.functional_call(model, tensors, torch.randn(2, 4))


def test_a_block_that_cannot_detach_says_so():
    model = Blocking()
    model.include, model.exclude = (), ()
    vars(model.head.fc)["bias"] = model.head.fc.bias  # as strict export does on old torch
    with pytest.raises(FreezableError, match="cannot detach.*strict=False"):
        torch.func.functional_call(model, {"encoder.fc.bias": torch.ones(4)}, torch.randn(2, 4))
    assert observe(model) == (ENCODER | HEAD, set())
