"""Loading, comparing and counting the weights of torchao and bitsandbytes."""

import copy
import functools

import bitsandbytes as bnb
import pytest
import torch
from support.models import assert_equal, container
from torch import nn
from torchao import quantization as ao

import freezable
from freezable import FreezableError, changed_state_dict, fingerprint, load_weights
from freezable._torch.tensors import size

X = torch.randn(3, 64, generator=torch.Generator().manual_seed(1))


def floats(width=32):
    return nn.Sequential(nn.Linear(64, 64), nn.Linear(64, width), nn.Linear(width, 2))


def with_torchao(config):
    def build(width=32):
        model = floats(width)
        ao.quantize_(model[1], config)
        return model

    return build


def with_bitsandbytes(layer, **options):
    def build(width=32):
        model = floats(width)
        model[1] = layer(64, width, **options)
        return model.to("cpu")

    return build


KINDS = {
    "int8": with_torchao(ao.Int8WeightOnlyConfig()),
    "float8": with_torchao(ao.Float8WeightOnlyConfig()),
    "intx": with_torchao(ao.IntxWeightOnlyConfig()),
    "nf4": with_bitsandbytes(bnb.nn.Linear4bit, quant_type="nf4"),
    "fp4": with_bitsandbytes(bnb.nn.Linear4bit, compress_statistics=False),
    "llm.int8": with_bitsandbytes(bnb.nn.Linear8bitLt, has_fp16_weights=False),
}
each_kind = pytest.mark.parametrize("build", KINDS.values(), ids=KINDS)


def assert_refused(model, source, match, **options):
    before = model(X)
    with pytest.raises(FreezableError, match=match):
        load_weights(model, source, **options)
    assert_equal(model(X), before)


@each_kind
def test_sizes_are_logical(build):
    assert sum(map(size, build().parameters())) == sum(p.numel() for p in floats().parameters())


@each_kind
@pytest.mark.parametrize("used", [False, True])
def test_loading(build, used, tmp_path):
    model, source = build(), build()
    if used:  # bitsandbytes moves its scales at the first call
        model(X), source(X)
    torch.save(source.state_dict(), tmp_path / "saved.pt")
    load_weights(model, source, exclude="2")
    assert_equal(model[:2](X), source[:2](X))
    assert list(changed_state_dict(model, tmp_path / "saved.pt")) == ["2.weight", "2.bias"]
    model = build()
    assert set(load_weights(model, tmp_path / "saved.pt").loaded_keys) == set(source.state_dict())
    assert_equal(model(X), source(X))
    assert fingerprint(model) == fingerprint(source)


@each_kind
def test_a_weight_that_is_left_out_keeps_its_scales(build):
    model, source = build(), build()
    expected = copy.deepcopy(model[1])
    expected.bias = source[1].bias
    load_weights(model, source, exclude="1.weight")
    assert_equal(model[1](X), expected(X))
    before = model[1](X)
    assert "1.weight" in load_weights(model, build(16), allow_mismatched="*").mismatched_keys
    assert_equal(model[1](X), before)


@each_kind
def test_all_or_nothing(build):
    model = build()
    assert_refused(model, floats(), "'1.weight' .*before quantising")
    assert_refused(floats(), model, "'1.weight'", exclude="2")
    assert_refused(model, {**build().state_dict(), "2.bias": torch.ones(9)}, "'2.bias' has shape")
    for other in KINDS.values():
        if other is not build:
            assert_refused(model, other(), "'1.weight'", exclude="2")


@each_kind
def test_base_plus_changes_is_the_model(build):
    model = build()
    start, base = copy.deepcopy(model), fingerprint(model)
    assert changed_state_dict(model, base) == changed_state_dict(model, start) == {}
    with pytest.raises(FreezableError, match="base shares memory with .*'1.weight'"):
        changed_state_dict(freezable.freeze(model), model.state_dict())
    model[1] = build()[1]
    load_weights(start, changed_state_dict(model, base), allow_missing="*")
    assert_equal(start(X), model(X))


@each_kind
def test_verify(build):
    model = freezable.freeze(build(), exclude="2")
    with freezable.verify(model):
        model(X).sum().backward()
    weight = model[1].weight
    with pytest.raises(freezable.VerificationError, match="moved: '1.weight'"):  # noqa: SIM117
        with freezable.verify(model, ignore="2"):
            (weight.scale if hasattr(weight, "scale") else weight.data).view(-1)[0] += 1


def test_a_tied_torchao_weight():
    model, source = (KINDS["int8"]()[1] for _ in range(2))
    load_weights(container(a=model, b=model), container(a=source, b=source))
    assert_equal(model(X), source(X))


def test_what_bitsandbytes_cannot_take():
    model, state = KINDS["nf4"](), KINDS["nf4"]().state_dict()
    codes_alone = {name: t for name, t in state.items() if ".weight." not in name}
    assert_refused(model, codes_alone, r"has the scales \[\] in the source", allow_missing="*")
    del state["1.weight"]
    assert_refused(model, state, "the scales of '1.weight', but not its codes", allow_missing="*")

    def layer(*shape, **options):
        return bnb.nn.Linear4bit(*shape, bias=False, **options).to("cpu")

    assert_refused(layer(64, 32), layer(32, 64), r"has shape \(64, 32\) in the source")
    packed = [layer(64, 32, quant_storage=dtype) for dtype in (torch.half, torch.bfloat16)]
    assert_refused(*packed, "is packed as torch.bfloat16")
    model = KINDS["llm.int8"]()
    state = {**model.state_dict(), "1.weight_format": torch.tensor(1)}
    assert_refused(model, state, "has scales in another layout")


def test_float_weights_load_before_bitsandbytes_quantises():
    layer, source = bnb.nn.Linear4bit(64, 32), nn.Linear(64, 32)
    load_weights(layer, source)
    assert_equal(layer.weight.data, source.weight.data)


@pytest.mark.parametrize(
    "build",
    [*KINDS.values(), with_bitsandbytes(bnb.nn.Linear4bit, quant_storage=torch.bfloat16)],
    ids=[*KINDS, "packed as bfloat16"],
)
def test_quantised_weights_stay_off_and_a_call_that_wants_them_is_told(build):
    model = freezable.unfreeze(build(), partial=False)
    assert [name for name, p in model.named_parameters() if not p.requires_grad] == ["1.weight"]
    for call in (freezable.train_only, functools.partial(freezable.unfreeze, partial=False)):
        with pytest.warns(freezable.FreezableWarning, match="'1.weight' are quantised"):
            call(build(), "1")
    with pytest.raises(FreezableError, match="because they are quantised"):
        freezable.train_only(model, "1.weight")


def test_verify_passes_on_a_bias_that_bitsandbytes_casts():
    model = freezable.freeze(KINDS["nf4"](), "1")
    with freezable.verify(model), torch.autocast("cpu"):
        model(X).sum().backward()
    assert model[1].bias.dtype == torch.bfloat16
