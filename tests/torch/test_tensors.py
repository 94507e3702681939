"""Sizes, subclasses, and tensors that share memory."""

import itertools

import torch
from hypothesis import given
from hypothesis import strategies as st
from support.models import Boxed, needs_cuda
from torch import nn
from torch._subclasses import FakeTensorMode

from freezable import flatten_params
from freezable._torch.tensors import pairs_sharing_memory, size


def test_sizes():
    partitioned = nn.Parameter(torch.empty(0))
    assert size(partitioned) == size(nn.UninitializedParameter()) == 0
    partitioned.ds_numel = 12  # as ZeRO-3 leaves it
    assert size(partitioned) == size(nn.Parameter(torch.ones(3, 4))) == 12


def meet(a, b):
    return set(a.flatten().tolist()) & set(b.flatten().tolist())


SLICES = st.builds(slice, st.integers(0, 4), st.integers(0, 6), st.integers(1, 3))


@given(st.lists(st.tuples(SLICES, SLICES, st.booleans()), min_size=2, max_size=4))
def test_views_share_memory_exactly_when_they_have_an_element_in_common(cuts):
    matrix = torch.arange(25).view(5, 5)
    views = [matrix[rows, cols].t() if flip else matrix[rows, cols] for rows, cols, flip in cuts]
    pairs = itertools.combinations(views, 2)
    expected = [(a, b) for a, b in pairs if meet(a, b)]
    found = pairs_sharing_memory(views)
    assert all(meet(a, b) for a, b in found)
    assert {id(t) for pair in found for t in pair} == {id(t) for pair in expected for t in pair}


def test_views_of_another_dtype_and_in_a_subclass():
    matrix = torch.zeros(4, 4)
    assert pairs_sharing_memory([matrix[:, 1], matrix.view(torch.uint8)[:, 7]])
    assert not pairs_sharing_memory([matrix[:, 1], matrix.view(torch.uint8)[:, 8]])
    assert pairs_sharing_memory([matrix, Boxed(matrix[2])])
    assert pairs_sharing_memory([matrix[0, :2].expand(3, 2), matrix[0, 1]])
    assert not pairs_sharing_memory([matrix[0, ::2].expand(3, 2), matrix[0, 1]])


def test_what_shares_nothing(model):
    flatten_params(model)
    tied = torch.ones(2)
    with FakeTensorMode():
        fakes = [torch.ones(2), torch.ones(2)]
    odd = [torch.ones(0), torch.ones(0), tied.to_sparse(), nn.UninitializedParameter(), *fakes]
    odd += torch.ones(2, 2, device="meta").expand(2, 2, 2)
    assert pairs_sharing_memory([*model.parameters(), tied, tied]) == []
    assert pairs_sharing_memory([*model.parameters(), tied, tied, *odd]) == []


@needs_cuda
def test_the_flat_weights_of_an_rnn_share_nothing():
    assert pairs_sharing_memory(nn.LSTM(4, 4, 2).cuda().parameters()) == []
