"""Shared memory on a device whose storages have handles in place of addresses, as on MPS."""

import torch
from torch import nn

from freezable import upcast_trainable
from freezable._torch.tensors import pairs_sharing_memory


class Tagged(nn.Parameter):
    """A subclass, which rules out the quick test for shared memory."""


def with_close_pointers(device):
    """Two vectors in storages whose pointers differ by less than their length."""
    memory = torch.ones(128, dtype=torch.bfloat16, device=device)
    vectors = []
    for offset in (0, 16):
        pointer = memory.data_ptr() + offset
        storage = torch._C._construct_storage_from_data_pointer(pointer, memory.device, 128)
        storage.owner = memory
        vectors.append(memory.new_empty(0).set_(storage, 0, (64,), (1,)))
    return vectors


def test_close_pointers_mean_shared_memory_only_where_they_are_addresses(simulated):
    assert pairs_sharing_memory([*with_close_pointers("cpu"), Tagged(torch.ones(2))])
    assert not pairs_sharing_memory([*with_close_pointers(simulated), Tagged(torch.ones(2))])


def test_views_of_one_storage_are_still_compared(accelerator):
    matrix = torch.ones(4, 4, device=accelerator)
    assert pairs_sharing_memory([matrix[:2], matrix[1:]])
    assert not pairs_sharing_memory([matrix[:2], matrix[2:]])
    assert not pairs_sharing_memory([matrix[:, :2], matrix[:, 2:]])


def test_an_upcast_beside_a_subclass_of_parameter(simulated):
    model = nn.Module()
    first, second = with_close_pointers(simulated)
    model.plain, model.tagged = nn.Parameter(first), Tagged(second)
    upcast_trainable(model)
    assert {param.dtype for param in model.parameters()} == {torch.float32}
