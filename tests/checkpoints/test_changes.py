import copy
import hashlib
import io
import struct

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.models import HEAD, Net, Versioned, assert_equal, backward, container, weights
from torch import nn

from freezable import (
    FreezableError,
    FreezableWarning,
    changed_state_dict,
    fingerprint,
    load_weights,
    train_only,
)

STAGES = st.tuples(st.sampled_from(["*.norm", "*.bias", "*.fc", "*"]), st.booleans())


@settings(max_examples=40)
@given(
    st.lists(STAGES, max_size=3),
    st.booleans(),
    st.sampled_from([fingerprint, weights, copy.deepcopy]),
)
def test_base_plus_changes_is_the_model(schedule, tied, remember):
    torch.manual_seed(0)
    model = Net(tied)
    start, base = copy.deepcopy(model), remember(model)
    optimizer = torch.optim.AdamW(model.parameters())
    for selector, eval in schedule:
        optimizer.zero_grad()
        backward(model.train_only(selector, eval=eval))
        optimizer.step()
    changes = changed_state_dict(model.freeze(), base)
    old = weights(start)
    assert list(changes) == [n for n, t in weights(model).items() if not torch.equal(t, old[n])]
    load_weights(start, changes, allow_missing="*")
    assert_equal(weights(start), weights(model))


def test_a_trained_head_saves_at_the_heads_size(tmp_path):
    model = nn.Sequential(nn.Linear(4, 300), nn.Linear(300, 300), nn.Linear(300, 10))
    torch.save(model.half().state_dict(), tmp_path / "base.pt")
    backward(train_only(model.float(), "2"))
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    torch.save(changed_state_dict(model, tmp_path / "base.pt"), tmp_path / "changes.pt")
    assert 4 * 3010 < (tmp_path / "changes.pt").stat().st_size < 4 * 3010 + 3000


def test_new_and_resized_tensors_are_changes_and_are_copies(model):
    base = fingerprint(model)
    model.head.fc, model.scale = nn.Linear(4, 2), nn.Parameter(torch.ones(()))
    changes = changed_state_dict(model, base)
    assert set(changes) == HEAD | {"scale"}
    nn.init.zeros_(model.scale)
    assert changes["scale"] == 1


def test_a_base_with_one_name_of_a_tie():
    model = Net(tied=True)
    base = weights(model)
    del base["head.fc.weight"]
    assert changed_state_dict(model, base) == {}


def test_extra_state():
    model = Versioned(["a"])
    base = fingerprint(model)
    assert changed_state_dict(model, base) == {}
    model.vocabulary.append("b")
    assert changed_state_dict(model, base) == {"_extra_state": {"vocabulary": ["a", "b"]}}


def digest(tensor):
    return fingerprint(container(value=nn.Buffer(tensor)))["value"]


def test_a_fingerprint_is_a_hash_of_dtype_shape_and_bits_in_any_process():
    expected = hashlib.sha256(b"torch.float32(2,)" + struct.pack("<2f", 1, 2)).hexdigest()[:32]
    assert digest(torch.tensor([1.0, 2.0])) == expected


@pytest.mark.parametrize("rows", [3, 2100])
def test_fingerprints_ignore_strides(rows):
    tensor = torch.randn(rows, 2100)
    assert digest(tensor.t().contiguous().t()) == digest(tensor)
    assert digest(tensor[:, ::2]) == digest(tensor[:, ::2].clone())


@pytest.mark.filterwarnings("ignore:.*quantize")
def test_fingerprints_tell_tensors_apart():
    zeros = torch.zeros(2)
    tensors = [zeros, -zeros, zeros / 0, zeros[None], zeros[:0], zeros[:0, None], zeros[0]]
    tensors += [zeros.to(dtype) for dtype in (torch.bfloat16, torch.half, torch.int32, torch.bool)]
    tensors += [zeros + 1j, (zeros + 1j).conj(), zeros.to_sparse(), (zeros + 1).to_sparse()]
    tensors += [torch.quantize_per_tensor(zeros + 3, 1.0, 0, torch.qint8)]
    assert len(set(map(digest, tensors))) == len(tensors)
    assert [digest(t.clone()) for t in tensors] == list(map(digest, tensors))


@pytest.mark.parametrize("model", [nn.LazyLinear(1), nn.Linear(1, 1, device="meta")])
def test_tensors_without_values_are_refused(model):
    with pytest.raises(FreezableError, match="'weight', 'bias' have no values to compare"):
        fingerprint(model)


def test_extra_state_whose_repr_hides_a_change():
    model = Versioned(io.BytesIO(b"a"))
    base = fingerprint(model)
    assert changed_state_dict(model, base) == {}
    model.vocabulary.write(b"b")
    assert list(changed_state_dict(model, base)) == ["_extra_state"]


@pytest.mark.parametrize(
    "alias",
    [
        lambda m: m,
        lambda m: m.state_dict(),
        lambda m: dict(m.named_parameters()),
        lambda m: {"model": nn.DataParallel(m).state_dict()},
        lambda m: {name: t.cpu().view_as(t) for name, t in m.state_dict().items()},
    ],
)
@pytest.mark.parametrize("frozen", [[], "encoder", "*"])
def test_a_base_that_moves_with_the_model_is_refused(model, alias, frozen):
    with pytest.raises(FreezableError, match="base shares memory with .*'head.fc.weight'"):
        changed_state_dict(model.freeze(frozen), alias(model))


def test_a_base_that_shares_only_a_part_that_is_frozen_now_is_refused(model):
    base = model.state_dict()
    model.head.fc = nn.Linear(4, 2)
    backward(model)
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    with pytest.raises(FreezableError, match="base shares memory with 'encoder.fc.weight'"):
        changed_state_dict(model.freeze(), base)


def test_a_base_that_shares_only_statistics_is_refused(model):
    base = {**weights(model), **dict(model.named_buffers())}
    backward(model)
    with pytest.raises(FreezableError, match="base shares memory with 'encoder.norm.running_m"):
        changed_state_dict(model, base)


def test_a_base_under_another_prefix_warns(model):
    with pytest.warns(FreezableWarning, match="everything counts as changed.*{'net': ''}"):
        assert (
            changed_state_dict(model, weights(container(net=model))).keys() == weights(model).keys()
        )


def test_changed_codes_come_with_their_scales():
    model = container(weight=nn.Buffer(torch.zeros(2, 2).char()), scale=nn.Buffer(torch.ones(())))
    base = fingerprint(model)
    model.scale += 1
    assert list(changed_state_dict(model, base)) == ["scale"]
    base = fingerprint(model)
    model.weight += 1
    assert list(changed_state_dict(model, base)) == ["weight", "scale"]
