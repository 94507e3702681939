"""`layers=`, `mask=` and `check=False`, against the model without a cache."""

import contextlib
import copy
import random

import pytest
import torch
from support.cached import Function, assert_right, backbone, cached, warns_once
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from freezable import FreezableError, as_frozen, cache_outputs, freeze, train_only, unfreeze

LENGTHS = [3, 7, 2, 5, 6, 4, 8, 3, 1, 5]
TOKENS = torch.randint(1, 20, (10, 12), generator=torch.Generator().manual_seed(0))
X = torch.randn(6, 4, generator=torch.Generator().manual_seed(1))
#: The size of each batch that a `Block` has computed, and a setting that they all read.
SIZES, SETTINGS = [], {"gain": 1.0}


@pytest.fixture(autouse=True)
def _reset():
    SIZES.clear()
    SETTINGS["gain"] = 1.0


def batch(rows, extra=0):
    lengths = torch.tensor(LENGTHS)[rows, None]
    mask = torch.arange(lengths.max() + extra) < lengths
    return TOKENS[rows, : mask.shape[1]] * mask, mask


def pool(x, mask):
    return (x * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, x, mask):
        SIZES.append((self, len(x)))
        return x + self.linear(x + pool(x, mask)[:, None]).tanh() * SETTINGS["gain"], None


class Text(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(20, 4)
        self.blocks = nn.ModuleList(Block() for _ in range(4))
        self.head = nn.Linear(4, 1)

    def run(self, block, x, mask):
        return block(x, mask)[0]

    def forward(self, tokens, mask, keep=False):
        x, states = self.embed(tokens), []
        for block in self.blocks:
            x = self.run(block, x, mask)
            states += [x] * keep
        return self.head(pool(x, mask)), states


def pair(model=Text, trains="blocks.3, head", **options):
    ours = train_only(model(), trains)
    plain = copy.deepcopy(ours)
    return ours, plain, cache_outputs(ours, **{"layers": "blocks", "mask": "mask", **options})


def assert_same_step(ours, plain, *args):
    results = []
    for model in (ours, plain):
        model.zero_grad()
        (output := model(*args)[0]).square().sum().backward()
        results.append([output, [param.grad for param in model.parameters()]])
    assert_close(*results)


def sizes(block):
    return [size for one, size in SIZES if one is block]


@pytest.mark.parametrize(("check", "kept"), [(True, [1]), (False, [])])
def test_a_hit_runs_no_frozen_layer_whatever_the_padding(check, kept):
    ours, plain, cache = pair(check=check)
    assert_same_step(ours, plain, *batch([0, 1, 2, 3]))
    for rows, extra in [([3, 0], 0), ([2], 0), ([1, 2], 4)]:
        SIZES.clear()
        assert_same_step(ours, plain, *batch(rows, extra))
        assert [sizes(block) for block in ours.blocks] == [kept, kept, kept, [len(rows)]]
    assert (cache.hits, cache.misses) == (5, 4)


@pytest.mark.parametrize("check", [True, False])
def test_it_follows_the_freeze_from_stage_to_stage(check):
    ours, plain, cache = pair(check=check)
    stages = ["head", "blocks[2:], head", "blocks.1, head", "blocks.0", "embed", "*", "head"]
    for trains, hits in zip(stages, [3, 3, 3, 0, 0, 0, 3]):
        before = cache.hits
        for model in (ours, plain):
            train_only(model, trains)
        for _ in range(2):
            assert_same_step(ours, plain, *batch([0, 1, 2]))
            for model in (ours, plain):
                torch.optim.SGD(model.parameters(), 0.1).step()
        assert cache.hits - before == hits


def test_the_outputs_of_skipped_layers_are_ordinary_tensors_with_the_right_values():
    (ours, plain, cache), inputs = pair(mask=None), batch([0, 1, 2])
    ours(*inputs, keep=True)
    output = ours(*inputs, keep=True)
    ours.blocks[0].linear.bias.data += 1  # too late to matter
    assert {(type(state), *vars(state)) for state in output[1]} == {(torch.Tensor,)}
    assert_close(output, plain(*inputs, keep=True))
    assert cache.hits == 3


class Pyramid(Text):
    def run(self, block, x, mask):
        with torch.autocast("cpu"):
            y = block(x, mask)[0]
        return y.mul_(2) + x.shape[1] * x if block is self.blocks[1] else y


class Checkpointed(Text):
    def run(self, block, x, mask):
        return checkpoint(block, x, mask, use_reentrant=False)[0]


class Twice(Text):
    def forward(self, tokens, mask):
        return (super().forward(tokens, mask)[0] * super().forward(19 - tokens, mask)[0],)


@pytest.mark.parametrize("model", [Pyramid, Checkpointed, Twice])
def test_code_between_the_layers(model):
    ours, plain, cache = pair(model, mask=None)
    for rows in ([0, 1, 2], [1, 3, 0], [2, 1]):
        assert_same_step(ours, plain, *batch(rows))
    assert cache.hits == 4


def test_a_layer_that_leaves_something_with_its_caller_is_not_skipped():
    class Noting(nn.Linear):
        def forward(self, x, notes):
            notes.append(x.sum(1))
            return super().forward(x)

    def forward(m, x):
        return m.b(m.a(x, notes := []), notes), notes

    module, _ = cached(Function(forward, a=Noting(4, 4), b=Noting(4, 4)), layers="a, b")
    with warns_once("leaves behind"):
        assert_right(module, X), assert_right(module, X)


@pytest.mark.parametrize("first", [nn.BatchNorm1d(4, affine=False), nn.Dropout()])
def test_what_still_trains_before_the_layers_runs_as_without_a_cache(first):
    ours = freeze(nn.Sequential(first, nn.Linear(4, 4), nn.Linear(4, 4)), "1, 2")
    plain, results = copy.deepcopy(ours), []
    cache_outputs(ours, layers="1, 2")
    with warns_once("did not make|draws random"):
        for model in (ours, plain):
            torch.manual_seed(0)
            results.append([model(X), model(X), model.state_dict()])
    assert_close(*results)


def test_a_hook_on_a_frozen_layer_sees_each_batch_and_one_on_the_head_does_not_count():
    (ours, _, cache), seen = pair(), []
    ours.head.register_forward_hook(lambda *_: None)
    for _ in range(2):
        ours(*batch([0, 1]))[0].sum().backward()
    ours.blocks[1].register_forward_hook(lambda m, args, output: seen.append(len(output[0])))
    with warns_once("forward hook on a Block"):
        ours(*batch([0, 1]))
    assert (cache.hits, seen) == (2, [2])


@pytest.mark.parametrize("inplace", [False, True])
def test_the_activations_of_a_sequential_are_cached_with_the_layers_around_them(inplace):
    parts = [part for _ in range(3) for part in (nn.Linear(4, 4), nn.ReLU(inplace))]
    plain = copy.deepcopy(ours := train_only(nn.Sequential(*parts), "4"))
    cache_outputs(ours, layers="0, 2, 4", check=False)
    with warns_once("in place") if inplace else contextlib.nullcontext():
        assert_same_step(ours, plain, X)
    ours[:4].to("cpu" if inplace else "meta")  # a hit runs none of them
    assert_same_step(ours, plain, X)


def test_layers_that_do_not_run():
    module, _ = cached(Function(lambda m, x: m.a(x), a=backbone(), b=backbone()), layers="a, b")
    with warns_once("does not call the last"):
        assert_right(module, X), assert_right(module, X)


def test_copies_and_remove_leave_the_layers_as_they_were():
    ours, plain, cache = pair()
    twin = copy.deepcopy(ours)
    cache.remove()
    for model in (ours, twin):
        assert [set(vars(m)) for m in model.modules()] == [set(vars(m)) for m in plain.modules()]


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.block = nn.Embedding(20, 4), Block()

    def forward(self, tokens, mask=None, context=None):
        x = self.block(self.embed(tokens), tokens > 0 if mask is None else mask)[0]
        x = x if context is None else x + context.sum(1)[:, None, None]
        return x, x[:, 0]


def assert_right_where_unmasked(module, tokens, mask, **more):
    ours, theirs = module(tokens, mask=mask, **more), Encoder.forward(module, tokens, mask, **more)
    assert_close([ours[0][mask], ours[1]], [theirs[0][mask], theirs[1]])
    return ours[0]


@pytest.mark.parametrize("first", [[0, 1], [2, 5], [0, 5], [5, 5]])
@torch.no_grad()
def test_a_width_that_equals_the_length_by_chance(first):
    """The pooled output has 4 columns. So has the kept sample, the first batch, or both."""
    module, cache = cached(Encoder(), mask="mask")
    for rows in (first, [0, 1, 2, 3, 5], [0, 1, 2, 3, 5], [0, 5]):
        output = assert_right_where_unmasked(module, *batch(rows))
    assert not output[0, 3:].any()
    assert cache.hits >= 2


@torch.no_grad()
def test_other_inputs_count_in_full_even_if_they_are_as_long_as_the_mask():
    module, _ = cached(Encoder(), mask="mask")
    for rows, last in [([0, 1], 0), ([0, 3], 0), ([0, 3], 1)]:
        context = torch.tensor([[0.0, 0, 0, 0, last]] * 2)
        assert_right_where_unmasked(module, *batch(rows), context=context)


def test_padding_before_a_sample_is_part_of_its_key():
    module = nn.Module().eval()
    module.forward = lambda x, mask: x * torch.arange(x.shape[1])
    cache = cache_outputs(module, mask="mask")
    for x in ([1, 2, 0], [0, 1, 2], [0, 1, 2, 0], [1, 2]):
        x = torch.tensor([x])
        assert torch.equal(module(x, x > 0), x * torch.arange(x.shape[1]))
    assert cache.hits == 2


@torch.no_grad()
def test_only_the_unmasked_positions_are_stored():
    module, cache = cached(Encoder(), mask="mask", max_bytes=2**15)
    mask = torch.arange(5000) < torch.tensor([[2], [3]])
    module(mask.long(), mask), module(mask.long(), mask)
    assert cache.hits == 2


def test_a_call_without_the_mask_is_cached_as_it_is():
    module, cache = cached(Encoder(), mask="mask")
    assert_right(module, TOKENS), assert_right(module, TOKENS, None), assert_right(module, TOKENS)
    assert cache.hits == 10


@pytest.mark.parametrize("first", [[0, 1], [0, 7]])
def test_a_module_that_reads_its_padding(first):
    class Reading(Encoder):
        def forward(self, tokens, mask):
            return self.embed(tokens).mean(1)

    module, _ = cached(Reading(), mask="mask")
    with warns_once("without its padding|mixes"):
        for rows in (first, [0, 1], [0, 6]):
            assert_right(module, *batch(rows))


@pytest.mark.parametrize("change", [torch.logical_not, lambda mask: mask[:, None], torch.all])
def test_a_mask_of_another_convention(change):
    class Any(nn.Module):
        def forward(self, tokens, mask):
            return tokens + 1

    (module, _), (tokens, mask) = cached(Any(), mask="mask"), batch([0, 1])
    with warns_once("has to be 0 for padding"):
        assert_right(module, tokens, change(mask)), assert_right(module, tokens, change(mask))


def test_without_checks_hits_need_no_weights_and_a_miss_says_so():
    module, cache = cached(backbone(), check=False)
    expected = module(X[:4])
    module.to("meta")
    assert_close([module(X[:4].flip(0)), module(X[:1])], [expected.flip(0), expected[:1]])
    for unknown in (X, X.double()):
        with pytest.raises(FreezableError, match="not in the cache.*Bring them back"):
            module(unknown)
    assert cache.hits == 5


def test_without_checks_a_release_is_noticed_though_no_call_comes_between():
    module, cache = cached(backbone(), check=False)
    module(X)
    unfreeze(module)[0].bias.data += 1
    for _ in range(2):
        with as_frozen(module):
            assert_right(module, X), assert_right(module, X)
        module[0].bias.data += 1
    assert (cache.hits, cache.misses) == (12, 18)


@pytest.mark.parametrize("seed", range(3))
def test_no_batch_is_wrong_whatever_changes_when(seed, tmp_path):
    rng, options = random.Random(seed), {"path": tmp_path / "cache" if seed % 2 else None}
    options["mask"] = "mask" if seed % 3 else None
    (ours, plain, cache), hits = pair(**options), 0
    for _ in range(50):
        event = rng.randrange(20)
        name = rng.choice([name for name, _ in ours.named_parameters()])
        trains = rng.choice(["head", "blocks[2:]", "blocks.1, head", "embed, head"])
        for model in (ours, plain):
            if event == 0:
                model.get_parameter(name).data.view(-1)[-1] += 0.01
            elif event == 1:
                train_only(model, trains)
            elif event == 2:
                model.train(not model.training)
        if event == 3:
            SETTINGS["gain"] = rng.choice([1.0, 1.001, 2.0])
        elif event == 4:  # a new run
            cache.remove()
            hits, cache = hits + cache.hits, cache_outputs(ours, layers="blocks", **options)
        rows = rng.choices(range(10), k=rng.randint(1, 5))
        assert_same_step(ours, plain, *batch(rows, rng.choice([0, 0, 3])))
    assert hits + cache.hits > 0


def test_a_first_call_on_the_meta_device_says_that_it_needs_the_weights(tmp_path):
    module, cache = cached(backbone(), check=False, path=tmp_path / "cache")
    with cache:
        expected, weights = module(X), copy.deepcopy(module.state_dict())
    cache = cache_outputs(module.to("meta"), check=False, path=tmp_path / "cache")
    for _ in range(2):
        with pytest.raises(FreezableError, match="the first call needs the weights"):
            module(X)
    module.to_empty(device="cpu").load_state_dict(weights)
    module(X[:3])
    assert_close(module.to("meta")(X), expected)
    assert cache.hits == len(X)


@pytest.mark.parametrize("check", [True, False])
def test_a_meta_tensor_that_comes_of_meta_weights_is_blamed_on_them(check):
    def forward(module, x):
        return module.body(x.to("meta"))

    module, _ = cached(Function(forward, body=backbone().to("meta")), check=check)
    with warns_once("meta device. Load") if check else pytest.raises(FreezableError, match="meta"):
        module(X)
