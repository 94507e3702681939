"""`cache_outputs` on an accelerator: its tolerance, where weights may lie, and what a hit costs."""

import contextlib

import pytest
import torch
from support.cached import Function, assert_right, backbone, cached, warns_once
from support.device_counts import counting
from torch import nn
from torch.testing import assert_close

from freezable import FreezableError

X = torch.randn(8, 4, generator=torch.Generator().manual_seed(1))


@contextlib.contextmanager
def tf32(products=False, convolutions=True):
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    before = matmul.allow_tf32, cudnn.allow_tf32
    matmul.allow_tf32, cudnn.allow_tf32 = products, convolutions
    try:
        yield
    finally:
        matmul.allow_tf32, cudnn.allow_tf32 = before


def test_a_part_that_mixes_a_little_is_refused(device):
    module, cache = cached(Function(lambda _, x: x - 0.02 * x.mean(0)))
    with warns_once("mixes the samples"):
        for rows in ([0, 1, 2, 3], [3, 1]):
            assert_right(module, X[rows].to(device))
    assert cache.hits == 0


@pytest.mark.parametrize(
    ("layer", "settings", "is_rounding"),
    [
        (nn.Linear(4, 4), {}, False),
        (nn.Linear(4, 4), {"products": True}, True),
        (nn.Conv1d(1, 1, 1), {}, True),
        (nn.Conv1d(1, 1, 1), {"convolutions": False}, False),
        (nn.LayerNorm(4), {"products": True}, False),
    ],
)
def test_only_what_may_run_in_tf32_gets_its_tolerance(layer, settings, is_rounding, accelerator):
    def rounds_by_batch_size(module, x):
        return module.layer(x) * (1 + 2e-4 * len(x))

    module, cache = cached(Function(rounds_by_batch_size, layer=layer).to(accelerator))
    with tf32(**settings), contextlib.nullcontext() if is_rounding else warns_once("mixes"):
        for _ in range(2):
            module(X[:, None].to(accelerator))
    assert cache.hits == 8 * is_rounding


def test_without_checks_a_part_on_the_cpu_takes_inputs_from_the_device(accelerator):
    def on_the_cpu(module, x):
        return module.body(x.cpu()).to(x.device)

    module, cache = cached(Function(on_the_cpu, body=backbone()), check=False)
    for x in X.to(accelerator).split(4) * 2:
        assert_right(module, x)
    assert (cache.hits, cache.misses) == (8, 8)


def test_without_checks_weights_may_leave_for_the_cpu(accelerator):
    module, _ = cached(backbone().to(accelerator), check=False)
    x = X.to(accelerator)
    expected = module(x[:4])
    module.cpu()
    assert_close(module(x[:4]), expected)
    with pytest.raises(FreezableError, match="Bring them back"):
        module(x)


def test_a_change_of_one_weight_on_the_device_is_a_miss(accelerator):
    module, cache = cached(backbone().to(accelerator))
    for step in (0, 0, 0.01, 0):
        module[0].weight.data[3, 2] += step
        assert_right(module, X.to(accelerator))
    assert (cache.hits, cache.misses) == (16, 16)


@pytest.mark.parametrize("order", [torch.contiguous_format, torch.channels_last])
def test_images_are_hashed_in_one_batch(order, simulated):
    module, cache = cached(Function(lambda _, x: x.mean((2, 3))), check=False)
    images = torch.randn(64, 3, 80, 80).contiguous(memory_format=order).to(simulated)
    expected = module(images)
    with counting() as counts:
        output = module(images)
    assert_close(output, expected)
    assert cache.hits == 64
    assert len(counts.kernels) <= 10
    assert len(counts.waits) == 1
