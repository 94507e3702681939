import copy
import json
import zlib
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.models import Boxed, Versioned, assert_equal, container, refused, weights
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import freezable
from freezable import (
    FreezableError,
    FreezableWarning,
    changed_state_dict,
    fingerprint,
    load_weights,
)

MANIFEST = "freezable:read_with_load_weights"
FIXTURE = Path(__file__).parents[1] / "fixtures" / "compact-1.pt"


def language_model(tokens=10, tied=True):
    """Its values are the same in any version of torch, and exact in half precision."""
    model = container(embed=nn.Embedding(tokens, 4), body=nn.Linear(4, 4), norm=nn.BatchNorm1d(4))
    model.out = nn.Linear(4, tokens, bias=False)
    for param in model.parameters():
        param.data = torch.arange(param.numel()).view_as(param) / 4
    if tied:
        model.out.weight = model.embed.weight
    return model


def tuned(tied=True):
    """With two new tokens, one old one changed, and a new bias."""
    model = language_model(12, tied)
    model.embed.weight.data[[3, 10, 11]] = model.out.weight.data[[3, 10, 11]] = -0.1
    model.body.bias.data += 0.1
    return model


@pytest.fixture
def changes():
    return changed_state_dict(tuned(), language_model(), compact=True)


def test_it_holds_a_tie_once_and_only_the_rows_that_changed(changes):
    assert list(changes) == [MANIFEST, "embed.weight:rows", "body.bias"]
    assert_equal(changes["embed.weight:rows"], torch.full((3, 4), -0.1))


@pytest.mark.parametrize("tied", [True, False])
def test_it_loads_with_no_other_argument_and_twice(changes, tied):
    model = language_model(12, tied)
    model.embed.weight.data[[3, 11]] = model.body.bias.data[0] = 99  # what is stored is not checked
    for _ in range(2):
        report = load_weights(model, changes)
        assert_equal(weights(model), weights(tuned()))
        assert report.loaded_keys == ["embed.weight", "body.bias", "out.weight"]
        assert report.missing_keys == report.unexpected_keys == []


def test_the_first_format_still_loads():
    """The file has what the fixture `changes` made in version 0.3."""
    load_weights(model := language_model(12), FIXTURE)
    assert_equal(weights(model), weights(tuned()))


DTYPES = [torch.float32, torch.bfloat16, torch.float64, torch.int64, torch.bool, torch.complex64]


@settings(max_examples=120)
@given(
    st.sampled_from([*DTYPES, torch.float8_e4m3fn, torch.uint16]),
    st.sampled_from([(), (0,), (5,), (2, 3)]),
    st.integers(0, 8),
    st.integers(0, 8),
    st.sets(st.integers(0, 7), max_size=4),
    st.sampled_from([1.0, -0.0, float("nan")]),
    st.booleans(),
)
def test_base_plus_changes_is_the_model(dtype, row, old, new, rows, value, transposed):
    def build(length, rows=()):
        table = torch.zeros(length, *row)
        table[[i for i in rows if i < length]] = value if dtype.is_floating_point else 1
        if transposed:
            table = table.transpose(0, -1).contiguous().transpose(0, -1)
        return container(table=nn.Buffer(table.to(dtype)), count=nn.Buffer(torch.tensor(length)))

    model, restored = build(new, rows), build(new, range(old, new))
    load_weights(restored, changed_state_dict(model, build(old), compact=True))
    assert fingerprint(restored) == fingerprint(model)


def test_rows_far_into_a_large_table():
    base = nn.Embedding(3000, 1000)
    model, other = copy.deepcopy(base), copy.deepcopy(base)
    model.weight.data[[0, 1048, 2999], -1] += 1
    other.weight.data[2998, -1] += 1
    changes = changed_state_dict(model, base, compact=True)
    assert len(changes["weight:rows"]) == 3
    with pytest.raises(FreezableError, match="other values in 'weight'"):
        load_weights(other, changes)
    load_weights(base, changes)
    assert torch.equal(base.weight, model.weight)


def test_a_fingerprint_gives_whole_tensors_and_still_checks_the_base():
    changes = changed_state_dict(tuned(), fingerprint(language_model()), compact=True)
    assert list(changes) == [MANIFEST, "embed.weight", "body.bias"]
    load_weights(model := language_model(12), changes)
    assert_equal(weights(model), weights(tuned()))
    model.norm.running_mean += 1
    with refused(model, "other values in 'norm.running_mean'"):
        load_weights(model, changes)


def test_a_new_head_loads_though_some_of_its_rows_never_moved():
    base = nn.Linear(8, 10)
    model = copy.deepcopy(base)
    model.weight.data[2:] += 1
    model.bias.data[2:] += 1
    load_weights(other := nn.Linear(8, 10), changed_state_dict(model, base, compact=True))
    assert_equal(weights(other), weights(model))


def test_no_changes_load_and_check():
    changes = changed_state_dict(language_model(), language_model(), compact=True)
    assert load_weights(language_model(), changes).loaded_keys == []


@pytest.mark.parametrize("omitted", [0, 300])
@pytest.mark.parametrize("stored", [0, 30])
def test_its_size(tmp_path, omitted, stored):
    layers = (nn.Linear(1 + i % 7, 3, bias=False) for i in range(omitted + stored))
    base = container(layers=nn.ModuleList(layers), embed=nn.Embedding(50_000, 4))
    model = copy.deepcopy(base)
    model.embed.weight.data[torch.randperm(50_000)[:2000]] += 1
    values = 2000 * 16 + sum(p.data.add_(1).nbytes for p in model.layers[:stored].parameters())
    torch.save(changed_state_dict(model, base, compact=True), file := tmp_path / "changes.pt")
    assert 0 < file.stat().st_size - values < 8 * 2000 + 400 * stored + 24 * omitted + 4096
    manifest = changed_state_dict(base, copy.deepcopy(base), compact=True)[MANIFEST]
    assert len(manifest) < 24 * (omitted + stored) + 200


class Largest(TorchDispatchMode):
    """Notes the largest tensor that gets memory of its own."""

    size = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and op._schema.returns[0].alias_info is None:
            self.size = max(self.size, result.nbytes)
        return result


def test_neither_saving_nor_loading_copies_a_table():
    base = container(a=nn.Embedding(3000, 1000), b=nn.Embedding(3000, 1000))
    model = copy.deepcopy(base)
    model.a.weight.data[5] += 1
    with Largest() as largest:
        load_weights(base, changed_state_dict(model, base, compact=True))
    assert 0 < largest.size < model.a.weight.nbytes / 2
    assert torch.equal(base.a.weight, model.a.weight)


def test_another_base_is_refused_with_all_that_differs(changes, tmp_path):
    torch.save(changes, tmp_path / "changes.pt")
    model = language_model(12)
    for tensor in (model.embed.weight, model.body.weight, model.norm.running_var):
        tensor.data[0] += 1
    with refused(
        model, "(?s)changes.pt'.*'embed.weight', 'out.weight', 'body.weight', 'norm.running_var'"
    ):
        load_weights(model, tmp_path / "changes.pt")


def test_allow_missing_turns_a_difference_into_a_warning_but_not_in_rows(changes):
    model = language_model(12)
    model.body.weight.data[0] = 7
    with refused(model, "other values in 'body.weight'"):
        load_weights(model, changes, allow_missing="norm")
    with refused(model, "other values in 'body.weight'", FreezableWarning):  # as an error
        load_weights(model, changes, allow_missing="body")
    with pytest.warns(FreezableWarning, match="other values in 'body.weight'"):
        report = load_weights(model, changes, allow_missing="body")
    assert report.missing_keys == ["body.weight"]
    assert (model.body.weight[0] == 7).all()
    assert_equal(model.embed.weight, tuned().embed.weight)
    model.embed.weight.data[0] = 7
    with refused(model, "other values in 'embed.weight'"):
        load_weights(model, changes, allow_missing="*")


def test_another_dtype_passes_or_is_named(changes):
    load_weights(model := language_model(12).bfloat16(), changes)
    assert_equal(model.body.weight, tuned().bfloat16().body.weight)
    torch.testing.assert_close(weights(model), weights(tuned().bfloat16()), rtol=2**-7, atol=0)
    base = nn.Linear(4, 4)
    rounded = copy.deepcopy(base).bfloat16()
    load_weights(base, changed_state_dict(rounded, base, compact=True))
    with refused(rounded, "torch.bfloat16, which may be the only cause.* as torch.float32"):
        load_weights(rounded, changed_state_dict(base, fingerprint(base), compact=True))


def test_rows_that_trained_in_float32_load_exactly_into_an_upcast_model():
    def build():
        model = freezable.freeze(language_model(tied=False).bfloat16())
        freezable.upcast_trainable(model)
        return model

    model = freezable.unfreeze(build(), "embed.weight[8:]", partial=False)
    model.embed.weight.data[8:] += 1e-4
    changes = changed_state_dict(model, build(), compact=True)
    assert list(changes) == [MANIFEST, "embed.weight:rows"]
    for restored in (build(), freezable.unfreeze(build(), "embed.weight[8:]", partial=False)):
        load_weights(restored, changes)
        assert_equal(restored.embed.weight, model.embed.weight)


def test_rows_saved_in_half_precision_leave_the_others_unrounded():
    base = nn.Embedding(10, 8)
    model, expected = copy.deepcopy(base).half(), base.weight.detach().clone()
    model.weight.data[1] = expected[1] = 2
    load_weights(base, changed_state_dict(model, base, compact=True))
    assert_equal(base.weight.data, expected)


@pytest.mark.parametrize("options", [{"include": ["body"]}, {"exclude": "embed, norm"}])
def test_only_the_selection_is_checked_and_loaded(changes, options):
    model = language_model(12)
    model.embed.weight.data += 1
    model.norm.bias.data += 1
    expected = {**weights(model), "body.bias": tuned().body.bias.data}
    load_weights(model, changes, *options.get("include", []), exclude=options.get("exclude"))
    assert_equal(weights(model), expected)


def test_rename_wrappers_and_nesting(changes):
    model = container(net=nn.DataParallel(language_model(12)))
    checkpoint = {"changes": changes, "random state": torch.get_rng_state()}
    with refused(model, "pass rename={'': 'net'}"):
        load_weights(model, changes)
    assert load_weights(model, checkpoint, rename={"": "net"}).key == "changes"
    assert_equal(weights(model.net.module), weights(tuned()))
    model.net.module.body.weight.data += 1
    with refused(model, "other values in 'net.body.weight'"):
        load_weights(model, changes, rename={"": "net"})


def test_parts_that_only_one_side_has(changes):
    model = language_model(12)
    model.scale = nn.Parameter(torch.ones(1))
    del model.norm
    with refused(model, "(?s)Missing from the source: 'scale'.*Not in the model: 'norm.weight'"):
        load_weights(model, changes)  # the rows were written by then, and are put back
    load_weights(model, changes, allow_missing="scale", allow_unexpected="norm")
    assert_equal(model.embed.weight, tuned().embed.weight)


def test_a_model_that_was_not_resized(changes):
    model = language_model()
    with refused(model, r"'embed.weight'.*was \(12, 4\), and is \(10, 4\).*resize"):
        load_weights(model, changes)
    report = load_weights(model, changes, allow_mismatched="embed")
    assert report.mismatched_keys == ["embed.weight", "out.weight"]
    assert_equal(model.embed.weight, language_model().embed.weight)


def test_rows_do_not_reach_what_was_separate_when_they_were_saved():
    model = language_model(tied=False)
    model.embed.weight.data[3] += 1
    changes = changed_state_dict(model, language_model(tied=False), compact=True)
    with refused(tied := language_model(), "tied in the model, but differ"):
        load_weights(tied, changes)
    sharing = language_model(tied=False)
    sharing.out.weight.data = sharing.embed.weight.data
    with refused(sharing, "share memory in the model"):
        load_weights(sharing, changes)


def test_a_model_without_values_is_refused(changes):
    with pytest.raises(FreezableError, match="'body.weight'.*The model has none"):
        load_weights(language_model(12).to("meta"), changes)


def test_extra_state_and_load_hooks():
    base = Versioned(["a"])
    model = copy.deepcopy(base)
    model.fc.bias.data += 1
    changes = changed_state_dict(model, base, compact=True)
    base.vocabulary = ["other"]
    with refused(base, "other values in '_extra_state'"):
        load_weights(base, changes)
    load_weights(base, changed_state_dict(model, base, compact=True))
    assert fingerprint(base) == fingerprint(model)


def test_tensors_without_plain_rows_are_omitted_or_stored_whole():
    def build(first):
        table = torch.ones(9, 9)
        table[0] = first
        kinds = {"boxed": Boxed(table.clone()), "sparse": table.to_sparse(), "weight": table.char()}
        return container(**{k: nn.Buffer(t) for k, t in kinds.items()}, scale=nn.Buffer(table[1]))

    assert list(changed_state_dict(build(1), build(1), compact=True)) == [MANIFEST]
    load_weights(build(1), changed_state_dict(build(1), build(1), compact=True))
    changes = changed_state_dict(build(2), build(1), compact=True)
    assert list(changes) == [MANIFEST, "boxed", "sparse", "weight", "scale"]
    load_weights(model := build(1), changes)
    assert fingerprint(model) == fingerprint(build(2))


def test_what_cannot_read_them_says_so(changes):
    with pytest.raises(RuntimeError, match="read_with_load_weights"):
        language_model(12).load_state_dict(changes)
    with pytest.raises(FreezableError, match="base is itself compact changes"):
        changed_state_dict(tuned(), changes)
    with pytest.raises(TypeError, match="`compact` must be bool"):
        changed_state_dict(tuned(), language_model(), compact="rows")


def manifest(data):
    return {MANIFEST: torch.tensor(list(data), dtype=torch.uint8)}


def edited(changes, **fields):
    entries = json.loads(zlib.decompress(bytes(changes[MANIFEST].tolist())[1:]))
    entries[0].update(fields)
    return {**changes, **manifest(b"\1" + zlib.compress(json.dumps(entries).encode()))}


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda c: {**c, "body.bias": c["body.bias"] + 1}, "'body.bias' has other values"),
        (lambda c: {**c, "embed.weight:rows": c["embed.weight:rows"][1:]}, "rows' has other"),
        (lambda c: {k: v for k, v in c.items() if k != "body.bias"}, "'body.bias' is missing"),
        (lambda c: {k: v for k, v in c.items() if k != MANIFEST}, "model: 'embed.weight:rows'"),
        (lambda c: {k: v.half() for k, v in c.items()}, "not a tensor of bytes"),
        (lambda c: {**c, MANIFEST: c[MANIFEST][:-3]}, "incomplete"),
        (lambda c: {**c, **manifest(b"")}, "damaged"),
        (lambda c: {**c, **manifest(b"\1text")}, "damaged"),
        (lambda c: {**c, **manifest(b"\1" + zlib.compress(b"[1]"))}, "damaged"),
        (lambda c: {**c, **manifest(b"\3")}, "newer freezable, in format 3"),
        (lambda c: edited(c, rows=[3, 10, 12]), "rows of 'embed.weight' make no sense"),
        (lambda c: edited(c, names="embed"), "not a list of names"),
        (lambda c: edited(c, dtype="float3"), "no dtype 'float3'"),
    ],
)
def test_damaged_changes_are_refused_by_name(changes, tmp_path, damage, message):
    torch.save(damage(changes), tmp_path / "changes.pt")
    with refused(model := language_model(12), f"(?s)changes.pt'.*{message}"):
        load_weights(model, tmp_path / "changes.pt", allow_missing="*")


@pytest.mark.parametrize("kind", ["torch", "safetensors"])
def test_a_damaged_file_loads_exactly_or_not_at_all(changes, tmp_path, kind):
    save = torch.save if kind == "torch" else pytest.importorskip("safetensors.torch").save_file
    save(changes, tmp_path / "whole")
    load_weights(model := language_model(12), tmp_path / "whole")
    assert_equal(weights(model), weights(tuned()))
    data, start = (tmp_path / "whole").read_bytes(), language_model(12)
    before, after, messages = fingerprint(start), fingerprint(model), []
    for at in range(0, len(data), len(data) // 40):
        for i, damaged in enumerate(
            [data[:at], data[:at] + bytes([data[at] ^ 4]) + data[at + 1 :]]
        ):
            (file := tmp_path / f"damaged-{at}-{i}").write_bytes(damaged)
            model, expected = copy.deepcopy(start), after
            try:
                load_weights(model, file)
            except FreezableError as error:
                expected = before
                messages.append(str(error))
            assert fingerprint(model) == expected
    assert len(messages) > 50
    assert [message for message in messages if "damaged-" not in message] == []


class WithOwnLoading(nn.Linear):
    def _load_from_state_dict(self, *args):
        super()._load_from_state_dict(*args)


def trained_by_a_little(dtype, head=nn.Linear):
    """A base, and a copy with rows and a head in float32, each moved by less than rounding sees."""
    base = nn.Sequential(nn.Embedding(8, 4096), head(4096, 4, bias=False)).to(dtype)
    for param in base.parameters():
        nn.init.ones_(param)
    model = freezable.train_only(copy.deepcopy(base), "0.weight[6:], 1")
    handle = freezable.upcast_trainable(model)
    model[0].weight.data[6:] += torch.finfo(dtype).eps / 4
    model[1].weight.data += torch.finfo(dtype).eps / 4
    return base, model, handle


@pytest.mark.parametrize("head", [nn.Linear, WithOwnLoading])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_keeps_what_the_changes_have_learned(dtype, head):
    base, model, handle = trained_by_a_little(dtype, head)
    changes = changed_state_dict(model, base, compact=True)
    assert list(changes) == [MANIFEST, "0.weight:rows", "1.weight"]
    freezable.upcast_trainable(upcast := freezable.freeze(copy.deepcopy(base)))
    load_weights(upcast, changes)
    assert_equal(weights(upcast), weights(model))
    load_weights(base, changes)
    for moved in (base[0].weight[6:], base[1].weight):
        share = (moved.float().mean().item() - 1) / torch.finfo(dtype).eps
        assert share == pytest.approx(0.25, abs=0.02)
    handle.remove()
    assert_equal(weights(base), weights(model))


def test_changes_that_overflow_half_precision_load_nothing():
    base, model, _ = trained_by_a_little(torch.float16)
    model[1].weight.data[0] = 1e6
    with refused(base, "'1.weight' is torch.float32 in the source"):
        load_weights(base, changed_state_dict(model, base, compact=True))


def test_other_sources_are_cast_as_torch_does_and_a_mixed_one_warns():
    base, model, _ = trained_by_a_little(torch.bfloat16, WithOwnLoading)
    base.append(nn.Linear(1, 1).bfloat16())
    mixed = {**weights(model), **{f"2.{k}": v + 1 for k, v in weights(base[2]).items()}}
    with refused(base, "'0.weight'.* in float32.*round away", FreezableWarning):  # as an error
        load_weights(base, mixed)
    load_weights(base, {name: value.float() for name, value in mixed.items()})
    assert_equal(weights(base), {name: value.bfloat16() for name, value in mixed.items()})
