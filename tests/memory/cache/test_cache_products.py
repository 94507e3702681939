"""On the CPU, a hit reuses the kept sample's large products, and still misses no change."""

import ctypes

import pytest
import torch
from support.cached import Function, assert_right, cached
from torch import nn

from freezable import cache_outputs

X = torch.randn(4, 64, 3, 3, generator=torch.Generator().manual_seed(1))


def network():
    return nn.Sequential(
        nn.Conv2d(64, 64, 3, padding=1), nn.ReLU(inplace=True), nn.Flatten(), nn.Linear(576, 64)
    )


def kernels_of_a_hit(**options):
    module, cache = cached(network(), **options)
    module(X)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        module(X)
    assert_right(module, X)
    assert cache.hits == 8
    return [event.name for event in profile.events()]


@pytest.mark.filterwarnings("ignore:.*Profiler clears events")
def test_a_hit_computes_no_large_product_unless_the_cache_is_too_small_to_keep_it():
    with_room, without = kernels_of_a_hit(), kernels_of_a_hit(max_bytes=2**15)
    assert "aten::_convolution" not in with_room
    assert "aten::_convolution" in without


@pytest.mark.parametrize("name", ["0.weight", "0.bias", "3.weight", "3.bias"])
def test_a_changed_weight_misses_and_its_entries_serve_a_later_run(name, tmp_path):
    module, cache = cached(network(), path=tmp_path / "cache")
    with cache:
        module(X), module(X)
        module.get_parameter(name).data += 0.1
        assert_right(module, X)
    assert (cache.hits, cache.misses) == (4, 8)
    cache = cache_outputs(module, path=tmp_path / "cache")
    module(X), module(X)
    assert cache.hits == 4


def test_a_change_that_no_operation_shows_passes_through_a_kept_product():
    def forward(module, x):
        x = x.clone()
        (ctypes.c_float * x.numel()).from_address(x.data_ptr())[::576] = [value] * len(x)
        return module.body(x)

    module, cache = cached(Function(forward, body=network()))
    for value in (1, 1, 9, 9):  # noqa: B007
        assert_right(module, X)
    assert cache.hits == 8


def test_views_of_one_weight_do_not_share_a_result():
    def forward(module, x):
        first, second = module.weight.chunk(2)
        return torch.cat([x @ first, x @ second, x @ first.t()], 1)

    module, cache = cached(Function(forward, weight=nn.Parameter(torch.randn(512, 256))))
    module(torch.ones(2, 256))
    assert len(cache._lookup._identifier.matmul_memo._results) == 3
    cache.remove()
    assert not cache._lookup._identifier.matmul_memo._results
