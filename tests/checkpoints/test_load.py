"""`load_weights` from modules and dicts. Files are in `test_load_files.py`."""

import re

import pytest
import torch
from support.models import (
    HEAD,
    Boxed,
    Net,
    Versioned,
    assert_equal,
    backward,
    container,
    observe,
    refused,
    weights,
)
from torch import nn

import freezable
from freezable import FreezableError, LoadReport, freeze, load_weights


@pytest.fixture
def source():
    net = Net()
    net(torch.randn(6, 4))  # moves the statistics
    return net


def test_loading_keeps_identity_ties_freezes_and_flat_links():
    model, source = Net(tied=True).freeze("*.norm"), Net(tied=True)
    flat, before, ids = model.flatten_params(), observe(model), list(map(id, model.parameters()))
    report = load_weights(model, source)
    assert_equal(weights(model), weights(source))
    assert (observe(model), list(map(id, model.parameters()))) == (before, ids)
    assert model.flatten_params() is flat
    assert report.loaded_keys == list(source.state_dict())
    assert report.missing_keys == report.unexpected_keys == []


def test_every_mismatch_is_named_at_once(model, source):
    state = {**weights(source), "head.fc.weight": torch.ones(2, 4), "extra": torch.ones(1)}
    state["encoder.norm.bias"] = torch.ones(5)
    del state["encoder.fc.bias"], state["encoder.norm.running_var"]
    with refused(model, "none were loaded") as caught:
        load_weights(model, state)
    assert str(caught.value).splitlines()[1:] == [
        "- Missing from the source: 'encoder.fc.bias', 'encoder.norm.running_var'. If they are "
        "new, name them in allow_missing=.",
        "- Not in the model: 'extra'. Map them with rename=, or drop them with allow_unexpected=.",
        "- 'encoder.norm.bias' has shape (5,) in the source and (4,) in the model. Skip it with "
        "exclude= or allow_mismatched=.",
        "- 'head.fc.weight' has shape (2, 4) in the source and (4, 4) in the model. Skip it with "
        "exclude= or allow_mismatched=.",
    ]


def test_long_lists_of_keys_are_not_cut_short():
    model = container(new=nn.Sequential(*(nn.PReLU() for _ in range(50))))
    source = container(old=model.new)
    with refused(model, "none were loaded") as caught:
        load_weights(model, source)
    for name in (*model.state_dict(), *source.state_dict()):
        assert repr(name) in str(caught.value)


def test_a_model_gains_a_scalar(model, source):
    model.coefficient = nn.Parameter(torch.tensor(0.5))
    with refused(model, "Missing from the source: 'coefficient'"):
        load_weights(model, source)
    report = load_weights(model, source, allow_missing=["coefficient", "matches.nothing"])
    assert (report.missing_keys, model.coefficient.item()) == (["coefficient"], 0.5)
    (model.coefficient * model(torch.randn(6, 4))).square().sum().backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    assert model.coefficient != 0.5
    for value in (torch.tensor(2.0), torch.tensor([3.0]), 4.0, 5):
        load_weights(model, {**source.state_dict(), "coefficient": value})
        assert model.coefficient == value


def test_a_head_of_another_size(source):
    model = Net(classes=2)
    head = weights(model.head)
    load_weights(model, source, exclude="head")
    assert_equal(weights(model.encoder), weights(source.encoder))
    assert_equal(weights(model.head), head)


def test_copying_and_freezing_the_first_layers():
    model, source = (nn.Sequential(*(nn.Linear(4, 4) for _ in range(n))) for n in (4, 6))
    optimizer, last = torch.optim.SGD(model.parameters(), lr=0.1), weights(model[3])
    load_weights(model, source, model[:3])
    assert_equal(weights(model[3]), last)
    backward(freeze(model, model[:3]))
    optimizer.step()
    assert_equal(weights(model[:3]), weights(source[:3]))
    assert model[0].weight.data_ptr() != source[0].weight.data_ptr()
    assert not torch.equal(model[3].bias, last["bias"])


@pytest.mark.parametrize(
    ("include", "exclude", "copied"),
    [
        (["*.norm"], (), r"encoder.norm.*"),
        (["*.norm.bias"], (), r"encoder.norm.bias"),
        (["encoder"], "*.running_*", r"encoder.(?!norm.running).*"),
    ],
)
def test_buffers_go_with_their_module(model, source, include, exclude, copied):
    nn.init.ones_(source.encoder.norm.bias)
    chosen = {name: t for name, t in weights(source).items() if re.fullmatch(copied, name)}
    expected = {**weights(model), **chosen}
    assert load_weights(model, source, *include, exclude=exclude).loaded_keys == list(chosen)
    assert_equal(weights(model), expected)


@pytest.mark.parametrize("allowed", ["old", "*.weight", re.compile("o.d"), lambda name, t: True])
def test_dropping_unexpected_keys(model, source, allowed):
    state = {**source.state_dict(), "old.weight": torch.ones(1)}
    report = load_weights(model, state, allow_unexpected=[allowed, "matches.nothing"])
    assert report.unexpected_keys == ["old.weight"]


def test_loading_nothing_is_refused(model):
    with refused(model, "Nothing would be loaded: the source has 'other'"):
        load_weights(model, {"other": torch.ones(1)}, allow_missing="*", allow_unexpected="*")
    with refused(model, "Nothing would be loaded"):
        load_weights(model, Net(), [])
    assert load_weights(model, {}, allow_missing="*").loaded_keys == []


def test_renaming(model, source):
    saved = nn.DataParallel(container(net=container(backbone=source.encoder, head=source.head)))
    with refused(model, r"The source has 'net.*fc.weight': map such names with rename"):
        load_weights(model, saved)
    for each in (saved, saved.state_dict()):
        model = Net()
        load_weights(model, each, rename={"net": "", "net.backbone.": "encoder."})
        assert_equal(weights(model), weights(source))
    assert set(load_weights(model, source.head, "head", rename={"": "head"}).loaded_keys) == HEAD
    with refused(model, "rename has 'encodr', but no key.*'encoder'"):
        load_weights(model, source, rename={"encodr": "encoder"})
    with refused(model, "would both load as 'head.fc.weight'"):
        load_weights(model, source, rename={"encoder": "head"})


def test_a_model_can_swap_its_own_layers(model):
    model.head = Net().encoder
    backward(model.head)
    before = weights(model.encoder), weights(model.head)
    load_weights(model, model, rename={"encoder": "head", "head": "encoder"})
    assert_equal((weights(model.head), weights(model.encoder)), before)


@pytest.mark.parametrize("wrap", [lambda m: m, nn.DataParallel, torch.compile])
def test_a_submodule_called_module(wrap):
    model, source = (container(module=nn.Linear(1, 1), head=nn.Linear(1, 1)) for _ in range(2))
    load_weights(model, wrap(source).state_dict())
    assert_equal(weights(model), weights(source))


def test_ties(source):
    model = Net(tied=True)
    with refused(model, "'encoder.fc.weight' and 'head.fc.weight' are tied in the model, but"):
        load_weights(model, source)
    state = weights(source)
    del state["encoder.fc.weight"]
    assert load_weights(model, state).missing_keys == []
    assert_equal(model.encoder.fc.weight, source.head.fc.weight)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("head.fc.bias", "text", "is a str in the source"),
        ("head.fc.bias", torch.ones(4, device="meta"), "has no data in the source"),
        ("head.fc.bias", torch.ones(4, dtype=torch.int8), "int8 in the source, and its values"),
        ("head.fc.bias", torch.ones(4, dtype=torch.cfloat), "do not fit"),
        ("head.fc.bias", torch.full((4,), 1e300, dtype=torch.float64), "do not fit"),
        ("encoder.norm.num_batches_tracked", torch.tensor(0.5), "do not fit the model's torch.int"),
    ],
)
def test_values_that_cannot_be_copied(model, source, name, value, message):
    with refused(model, f"'{name}' .*{message}"):
        load_weights(model, {**source.state_dict(), name: value})


def test_a_sparse_value(model, source):
    load_weights(model, {**source.state_dict(), "head.fc.weight": torch.eye(4).to_sparse()})
    assert_equal(model.head.fc.weight, torch.eye(4))


def test_meta_lazy_and_inference_models(source):
    with pytest.raises(FreezableError, match=r"meta device in the model. Call model.to_empty"):
        load_weights(Net().to("meta"), source)
    lazy = nn.LazyLinear(4)
    with pytest.raises(FreezableError, match="Missing"):
        load_weights(lazy, {"weight": torch.ones(4, 4)})
    assert lazy.has_uninitialized_params()
    load_weights(lazy, source.head.fc)
    assert_equal(lazy(torch.ones(4)), source.head.fc(torch.ones(4)))
    with torch.inference_mode():
        model = Net()
    load_weights(model, source)
    assert_equal(weights(model), weights(source))


def test_wrong_arguments(model, source):
    with refused(model, "must be a module, a state dict or a path, not list", TypeError):
        load_weights(model, [source])
    with refused(model, "`each name in rename` must be str", TypeError):
        load_weights(model, source, rename={"head": None})
    with refused(model, "key= picks an entry of a checkpoint"):
        load_weights(model, source, key="head")


def test_extra_state_and_hooks(tmp_path):
    model, source = (container(part=Versioned([word]), head=nn.PReLU()) for word in "ab")
    state = source.state_dict()
    state["part.old.weight"] = state.pop("part.fc.weight")
    with refused(model, "'head.weight' has shape"):
        load_weights(model, {**state, "head.weight": torch.ones(3)})
    assert (model.part.vocabulary, model.part.calls) == (["a"], 0)
    load_weights(model, state, "*.bias")
    assert model.part.vocabulary == ["a"]
    with refused(model, "Missing from the source: 'part._extra_state'"):
        load_weights(model, weights(source))

    torch.save({"model": state}, tmp_path / "old.pt")
    model.part.calls = 0
    assert "part._extra_state" in load_weights(model, tmp_path / "old.pt").loaded_keys
    assert_equal(weights(model), weights(source))
    assert (model.part.vocabulary, model.part.calls) == (["b"], 1)
    assert model.part.cache == source.part.fc.weight.sum().item()


class Resizing(nn.Module):
    """Takes a buffer of any size, as quantisation observers do, under an old name too."""

    def __init__(self):
        super().__init__()
        self.register_buffer("bins", torch.zeros(1))

    def _load_from_state_dict(self, state, prefix, *args):
        if prefix + "histogram" in state:
            state[prefix + "bins"] = state.pop(prefix + "histogram")
            self.bins = torch.zeros(1)
        self.bins.resize_(state[prefix + "bins"].shape)
        super()._load_from_state_dict(state, prefix, *args)


@pytest.mark.parametrize("name", ["bins", "histogram"])
def test_a_module_with_loading_code_of_its_own(name):
    model = Resizing()
    with refused(model, "Not in the model: 'stray'"):
        load_weights(model, {name: torch.ones(3), "stray": torch.ones(1)})
    assert load_weights(model, {name: torch.ones(3)}).loaded_keys == ["bins"]
    assert model.bins.tolist() == [1, 1, 1]


def test_a_value_that_is_a_view_of_its_own_target(model):
    expected = model.head.fc.weight.t().clone()
    load_weights(model, {**model.state_dict(), "head.fc.weight": model.head.fc.weight.detach().t()})
    assert_equal(model.head.fc.weight, expected)


@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_a_quantised_model():
    quantize = torch.ao.quantization.quantize_dynamic
    model, source = (quantize(nn.Sequential(nn.Linear(4, 4))) for _ in range(2))
    x, state = torch.randn(2, 4), source.state_dict()
    before = model(x)
    del state["0._packed_params._packed_params"]
    with pytest.raises(FreezableError, match="_packed_params', which its module needs"):
        load_weights(model, state)
    assert_equal(model(x), before)
    load_weights(model, source)
    assert_equal(model(x), source(x))


def test_allow_mismatched_keeps_only_what_differs(source):
    model = Net(classes=2)
    expected = {**weights(source), **{name: weights(model)[name] for name in HEAD}}
    with refused(model, "'head.fc.bias' has shape"):
        load_weights(model, source, allow_mismatched="*.weight")
    report = load_weights(model, source, allow_mismatched=["*", "matches.nothing"])
    assert_equal(weights(model), expected)
    assert set(report.mismatched_keys) == HEAD == expected.keys() - report.loaded_keys
    assert load_weights(Net(), source, allow_mismatched="head").mismatched_keys == []
    with refused(model.head, "Nothing would be loaded"):
        load_weights(model.head, source.head, allow_mismatched="*")


def test_allow_mismatched_in_a_module_that_loads_itself_and_in_a_tie():
    def build(n):
        model = container(embed=nn.Embedding(n, 2), out=nn.Linear(2, n), norm=nn.BatchNorm1d(n))
        model.out.weight = model.embed.weight
        return model

    model, state = build(3), build(5).state_dict()
    del state["out.weight"]
    before = weights(model)
    report = load_weights(model, state, allow_mismatched="*")
    assert (report.loaded_keys, report.missing_keys) == (["norm.num_batches_tracked"], [])
    assert {*report.mismatched_keys, *report.loaded_keys} == before.keys()
    assert_equal(weights(model), before)


def test_a_report_has_defaults():
    assert LoadReport([], [], []) == LoadReport([], [], [], mismatched_keys=[], key=None)


@pytest.mark.parametrize("wrapper", ["", "module."])
def test_renaming_by_patterns(model, source, wrapper):
    old = {
        wrapper + name.replace("encoder", "net").replace("fc.", "fc_").replace("bias", "b"): tensor
        for name, tensor in source.state_dict().items()
    }
    rename = {re.compile(r"^(\w+\.fc)_"): r"\1.", re.compile("b$"): "bias", "net": "encoder"}
    load_weights(model, old, rename=rename)
    assert_equal(weights(model), weights(source))
    with refused(model, "rename has re.compile.*gamma.*matches no key of the source"):
        load_weights(model, source, rename={re.compile("gamma"): "weight"})
    with refused(model, "rename cannot replace .* invalid group reference"):
        load_weights(model, source, rename={re.compile("head"): r"\1"})
    with refused(model, "`each pattern in rename` must be str", TypeError):
        load_weights(model, source, rename={re.compile(b"head"): "head"})


def test_a_module_that_a_pattern_renames_keeps_its_version():
    model, source, seen = container(new=nn.BatchNorm1d(1)), container(old=nn.BatchNorm1d(1)), []
    model.new.register_load_state_dict_pre_hook(lambda *args: seen.append(args[3]["version"]))
    load_weights(model, source, rename={re.compile(r"old\."): "new."})
    assert seen == [2]


def test_a_missing_prefix_is_named(model, source):
    with refused(model, "pass rename={'': 'net'}"):
        load_weights(container(net=model), source)


def views_of_one_matrix(second, kind=nn.Linear):
    matrix = torch.randn(4, 4)
    model = container(a=nn.Linear(2, 4), b=kind(2, 2))
    model.a.weight, model.b.weight = nn.Parameter(matrix[:, :2]), nn.Parameter(second(matrix))
    return model


@pytest.mark.parametrize("kind", [nn.Linear, nn.BatchNorm1d])
@pytest.mark.parametrize("second", [lambda m: m[:, :2], lambda m: m.t(), lambda m: m[1:, 1:]])
def test_parameters_over_one_storage(second, kind):
    model, source = (views_of_one_matrix(second, kind) for _ in range(2))
    conflict = {**weights(source), "b.weight": source.b.weight.detach() + 1}
    for state, exclude in [(conflict, ()), (source, "a"), (source, "b")]:
        with refused(model, "'a.weight', 'b.weight' share memory in the model"):
            load_weights(model, state, exclude=exclude)
    load_weights(model, weights(source))
    assert_equal(weights(model), weights(source))


def test_a_parameter_that_is_kept_for_its_shape_is_not_loaded_through_another():
    model, source = views_of_one_matrix(lambda m: m), views_of_one_matrix(lambda m: m[1:])
    with refused(model, "share memory in the model"):
        load_weights(model, source, allow_mismatched="b")


def test_disjoint_views_of_one_storage_load():
    model, source = (views_of_one_matrix(lambda m: m[:, 2:]) for _ in range(2))
    expected = weights(source.a), weights(model.b)
    load_weights(model, source, "a")
    assert_equal((weights(model.a), weights(model.b)), expected)


def test_a_subclass_or_sparse_tensor_loads_what_it_can_take():
    def build(value):
        return container(first=nn.Linear(1, 1), last=container(value=nn.Buffer(value)))

    model = build(Boxed(torch.zeros(2)))
    load_weights(model, build(torch.ones(2)))
    assert model.last.value.inner.tolist() == [1, 1]
    model = build(torch.zeros(2).to_sparse())
    with refused(model, "is a plain tensor in the source, which the model's sparse_coo tensor"):
        load_weights(model, build(torch.ones(2)))


def test_an_expanded_target_is_refused(model):
    model.head.fc.bias = nn.Parameter(torch.zeros(1).expand(4))
    with refused(model, "'head.fc.bias' is an expanded view in the model"):
        load_weights(model, Net())


def test_codes_never_load_without_their_scales():
    def build(dtype, rows=2, **scales):
        layer = container(weight=nn.Buffer(torch.randint(9, (rows, 2)).to(dtype)), **scales)
        return container(layer=layer, head=nn.Linear(1, 1))

    source = build(torch.float8_e4m3fn, weight_scale=nn.Buffer(torch.rand(())))
    model, floats = build(torch.int8, weight_scale=nn.Buffer(torch.rand(()))), build(torch.float)
    taller = build(torch.int8, 3, weight_scale=nn.Buffer(torch.rand(())))
    for target, options in [
        (floats, {"exclude": "head"}),
        (floats, {"allow_unexpected": "*"}),
        (model, {"exclude": "*_scale"}),
        (taller, {"allow_mismatched": "*"}),
    ]:
        with refused(target, "'layer.weight' is quantised, and would not match 'layer.weig"):
            load_weights(target, source, **options)
    load_weights(model, source)
    assert model.layer.weight_scale == source.layer.weight_scale


@pytest.mark.parametrize("compact", [False, True])
def test_a_scripted_model(compact):
    source, model = (nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)) for _ in range(2))
    base = freezable.fingerprint(model := torch.jit.script(model))
    changes = freezable.changed_state_dict(source, base, compact=compact)
    freezable.load_weights(model, changes, allow_missing=() if compact else "*")
    assert freezable.fingerprint(model) == freezable.fingerprint(source)


def test_a_key_that_begins_another_does_not_hide_the_others_wrong_shape():
    model = nn.ParameterDict({name: nn.Parameter(torch.zeros(2)) for name in ("w", "w2", "kept")})
    model.register_load_state_dict_pre_hook(lambda *_: None)  # so that it loads itself
    state = {"w": torch.ones(3), "w2": torch.ones(3), "kept": torch.ones(2)}
    with pytest.raises(FreezableError, match=r"'w2' has shape \(3,\) in the source"):
        load_weights(model, state, allow_mismatched="w")
    assert not model["kept"].any()
    report = load_weights(model, state, allow_mismatched="w, w2")
    assert (report.loaded_keys, sorted(report.mismatched_keys)) == (["kept"], ["w", "w2"])


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
@pytest.mark.parametrize("saved_as", [torch.float32, torch.bfloat16])
def test_a_float8_model_takes_the_values_that_fit_it(dtype, saved_as):
    model, plain = (nn.Linear(2, 2, bias=False).to(dtype) for _ in range(2))
    state = {"weight": torch.tensor([[0.3, -7.0], [400.0, 0.0]], dtype=saved_as)}
    load_weights(model, state)
    plain.load_state_dict(state)
    assert torch.equal(model.weight.float(), plain.weight.float())
    with pytest.raises(FreezableError, match="its values do not fit the model's torch.float8"):
        load_weights(model, {"weight": state["weight"] * 1000})
    assert torch.equal(model.weight.float(), plain.weight.float())


@pytest.mark.parametrize(
    ("dtype", "too_large"),
    [
        (torch.float16, torch.tensor([[70_000]])),
        (torch.float8_e4m3fn, torch.tensor([[-1_000]])),
        (torch.float8_e4m3fn, torch.tensor([[1e300]], dtype=torch.float64)),
    ],
)
def test_no_dtype_of_the_source_hides_an_overflow(dtype, too_large):
    model = nn.Linear(1, 1, bias=False).to(dtype)
    load_weights(model, {"weight": torch.full_like(too_large, 3)})
    with pytest.raises(FreezableError, match="its values do not fit"):
        load_weights(model, {"weight": too_large})
    assert model.weight.item() == 3
