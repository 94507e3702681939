"""The checksums with which `verify` tells whether a tensor has changed."""

import itertools
import subprocess
import sys

import pytest
import torch
from support.device_counts import counting, waits_in
from support.models import Boxed

from freezable import FreezableError
from freezable._memory.hashes import checksum as _checksum
from freezable._memory.hashes import digest as _digest
from freezable._memory.hashes.checksum import checksums

FLOATS = [torch.float8_e4m3fn, torch.bfloat16, torch.half, torch.float, torch.double, torch.cfloat]
ROW = 1 << 16  # bytes


def all_differ(tensors):
    found = checksums(enumerate(tensors)).values()
    return len(set(map(repr, found))) == len(found)


def checksum(tensor):
    return checksums([("", tensor)])[""]


@pytest.mark.parametrize("length", [1, 7, 8, ROW + 7])
def test_every_bit_counts(length):
    data = torch.randint(256, (length,), dtype=torch.uint8)
    variants = [data]
    for i, bit in itertools.product({i % length for i in range(-12, 5)}, range(8)):
        variants.append(data.clone())
        variants[-1][i] ^= 1 << bit
    assert all_differ(variants)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("length", [1, 2, 3, 64, ROW])
def test_every_sign_counts(dtype, length):
    for values in (torch.randn(length), torch.ones(length), torch.zeros(length)):
        assert all_differ([values.to(dtype), (-values).to(dtype)])


@pytest.mark.parametrize("dtype", FLOATS)
def test_order_counts(dtype):
    orders = itertools.permutations([0.0, -0.0, 1.0, -1.0, 2.0])
    assert all_differ([torch.tensor(order).to(dtype) for order in orders])
    square = torch.randn(256, 256)
    moved = [square, square.t(), square.flip(0), square.flip(1), square.roll(64, 0)]
    assert all_differ([tensor.to(dtype) for tensor in moved])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float, torch.long])
@pytest.mark.parametrize("value", [1, -1])
def test_masks_with_the_same_sums_differ(dtype, value):
    rows = torch.eye(6, 8, dtype=dtype) * value
    assert all_differ([rows[list(order)] for order in itertools.permutations(range(6))])


@pytest.mark.filterwarnings("ignore:.*quantize")
def test_all_kinds_of_tensors():
    zeros = torch.zeros(2)
    tensors = [zeros, zeros / 0, zeros[None], zeros[:0], zeros[0], zeros.int(), zeros.bool()]
    tensors += [zeros + 1j, (zeros + 1j).conj(), zeros.to_sparse(), (zeros + 1).to_sparse()]
    tensors += [torch.quantize_per_tensor(zeros + 3, 1.0, 0, torch.qint8), zeros.to("meta")]
    tensors += [Boxed(zeros), Boxed(zeros + 1)]
    assert all_differ(tensors)
    assert checksums(enumerate(tensors)) == {i: checksum(t.clone()) for i, t in enumerate(tensors)}


@pytest.mark.parametrize("shape", [(3,), (6, 1), (2, 3, 4, 5), (301, 401), (1100, 1000)])
def test_layout_company_and_device_do_not_count(shape, device):
    tensor = torch.randn(shape).half()
    expected, tensor = checksum(tensor), tensor.to(device)
    shifted = tensor.new_empty(tensor.numel() + 1)[1:].view(shape).copy_(tensor)
    sliced = tensor.new_empty(0).set_(shifted.untyped_storage()[2:], 0, shape)
    forms = [tensor, shifted, sliced, tensor.transpose(0, -1).contiguous().transpose(0, -1)]
    assert list(map(checksum, forms)) == [expected] * 4
    assert list(checksums(enumerate(forms)).values()) == [expected] * 4


def test_large_tensors_are_read_in_slabs(monkeypatch):
    tensor = torch.randn(50, 2, 30).permute(1, 0, 2)
    whole = _digest.digest(tensor)
    monkeypatch.setattr(_digest, "_SLAB_ELEMENTS", 100)
    assert max(piece.numel() for piece in list(_digest.headers_and_slabs(tensor))[1:]) <= 100
    assert _digest.digest(tensor) == whole
    assert all_differ([tensor, tensor.flip(0), tensor.flip(1)])


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_temporaries_do_not_pile_up():
    script = """if True:
        import torch
        from freezable._memory.hashes.checksum import checksums

        def anonymous():
            return int(open("/proc/self/status").read().split("RssAnon:")[1].split()[0]) / 1024

        tensors = [torch.ones(60_000 + i) for i in range(300)]  # 69 MiB
        before = anonymous()
        checksums(enumerate(tensors))
        print(anonymous() - before)
    """
    assert float(subprocess.run([sys.executable, "-c", script], capture_output=True).stdout) < 16


def test_an_accelerator_is_waited_for_once(accelerator):
    tensors = [torch.randn(n, 300, device=accelerator) for n in range(1, 100)]
    checksum(tensors[0])
    assert len(waits_in(lambda: checksums(enumerate(tensors)), accelerator)) == 1


def test_many_tensors_on_a_device_take_a_few_kernels_and_one_wait(simulated):
    on_host = [torch.randn(n, 300) for n in range(1, 100)]
    tensors = [tensor.to(simulated) for tensor in on_host]
    checksum(tensors[0])
    with counting() as counts:
        found = checksums(enumerate(tensors))
    assert found == checksums(enumerate(on_host))
    assert len(counts.kernels) <= 8
    assert len(counts.waits) == 1


@pytest.mark.parametrize("length", [1, 8, ROW - 8, ROW, ROW + 3, 5 * ROW, 17 * ROW + 8])
def test_the_values_that_cache_files_rest_on(length, device, monkeypatch):
    """The formula, one row at a time. The batches are small, so that a tensor takes several."""
    monkeypatch.setattr(_checksum, "_DEVICE_BATCH_WORDS", 3 * ROW // 8)
    data = torch.randint(256, (length,), dtype=torch.uint8)
    rows = torch.cat([data, data.new_zeros(-length % ROW)]).view(torch.long).view(-1, ROW // 8)
    factors = 2 * torch.randint(1 << 62, (ROW // 8,), generator=torch.Generator().manual_seed(0))
    sums = [int(((row + (row >> 29)) * (factors + 1)).sum()) for row in rows]
    expected = [f"torch.uint8({length},)".encode(), *sums]
    assert list(checksums(enumerate([data.to(device)] * 3)).values()) == [expected] * 3


@pytest.mark.parametrize("read", [checksum, _digest.digest])
def test_a_tensor_without_data_is_refused(read):
    freed, hollow = torch.ones(4), Boxed(torch.ones(4))
    freed.untyped_storage().resize_(0)
    del hollow.inner
    for tensor in (freed, hollow):
        with pytest.raises(FreezableError, match=r"of shape \(4,\) has no data to read"):
            read(tensor)
