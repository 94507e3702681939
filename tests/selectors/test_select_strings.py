"""The string forms of selectors, `optional`, and what a config file leaves in a selector."""

import builtins
import copy
import inspect
import itertools
import pickle
import re
import sys
import typing
import warnings

import pytest
import torch
from support.models import Net, container, in_eval, refused, trainable
from torch import nn

import freezable
from freezable import FreezableError, FreezableWarning, optional, select
from freezable._selectors import Selection
from freezable._torch.tree import Tree


def stack(count=12):
    blocks = [container(attn=nn.PReLU(), norm=nn.LayerNorm(2)) for _ in range(count)]
    return container(embed=nn.Embedding(5, 2), layers=nn.ModuleList(blocks), head=nn.Linear(2, 2))


def layers(*numbers, part=""):
    return [f"layers.{n}{part}" for n in numbers]


def owners(names):
    return {name.rpartition(".")[0] for name in names}


FORMS = [
    ("layers[:6]", layers(*range(6))),
    ("layers[-2:]", layers(10, 11)),
    ("layers[11]", layers(11)),
    ("layers[0, 2,-1]", layers(0, 2, 11)),
    ("*.layers[::5].attn", layers(0, 5, 10, part=".attn")),
    ("layers[9:11].*.bias", layers(9, 10, part=".norm.bias")),
    ("layers[-1][0]", ["layers.11.attn"]),
    ("layers[3].[an]???", layers(3)),
    ("class:LayerNorm", layers(*range(12), part=".norm")),
    ("class:*Norm*", layers(*range(12), part=".norm")),
    (r"re:layers\.1\d", layers(10, 11)),
    (r"head, re:layers\.\d{2,3}", ["head", *layers(10, 11)]),
    ("head, optional:*lora_*, optional:layers[99]", ["head"]),
    ("optional: class:Linear,embed\n", ["head", "embed"]),
    ("optional:re:x{1,2}|head", ["head"]),
    ("head, layers[-2:], layers.[0,2]", ["head", *layers(0, 2, 10, 11)]),
    ("re:(?!head).*", ["embed", "layers"]),
    (["head", optional(nn.Conv1d), optional(nn.ReLU()), optional([])], ["head"]),
    (optional("neck, embed"), ["embed"]),
    ({"exclude": "layers"}, ["embed", "head"]),
    ({"include": "layers[:3]", "exclude": "layers[1]"}, layers(0, 2)),
    ({"include": "head", "exclude": None}, ["head"]),
    ([{"include": "layers[:3]", "exclude": "layers[1:]"}, "layers.2"], layers(0, 2)),
]


@pytest.mark.parametrize(("selector", "paths"), FORMS, ids=[repr(form) for form, _ in FORMS])
def test_each_form_in_each_function(selector, paths):
    model = stack()
    everything = trainable(model)
    picked = {name for name in everything for path in paths if f"{name}.".startswith(f"{path}.")}
    rest = everything - picked
    assert set(select(model, selector)) == picked
    assert set(select(model, exclude=selector)) == rest
    size = sum(model.get_parameter(name).numel() for name in picked)
    assert freezable.num_trainable(model, selector) == size
    with freezable.as_frozen(model, selector):
        assert trainable(model) == rest
    with freezable.as_frozen(model, eval=selector):
        assert in_eval(model) & owners(everything) == owners(picked) - owners(rest)
    assert trainable(freezable.freeze(model, selector)) == rest
    assert trainable(freezable.unfreeze(model, selector)) == everything
    groups = freezable.param_groups(model, [(selector, {"lr": 1.0})])
    assert {name for g in groups if "lr" in g for name in g["param_names"]} == picked
    assert set(freezable.load_weights(model, stack(), selector).loaded_keys) == picked
    state = {name: value for name, value in model.state_dict().items() if name in rest}
    assert set(freezable.load_weights(model, state, allow_missing=selector).missing_keys) == picked
    assert freezable.flatten_params(model, selector).numel() == size
    assert trainable(freezable.train_only(model, selector)) == picked
    with freezable.verify(model, ignore=selector):
        pass


def test_the_forms_pick_statistics():
    model = container(layers=nn.Sequential(*(nn.BatchNorm1d(2) for _ in range(3))))
    freezable.freeze_stats(model, "class:_BatchNorm, optional:neck", exclude="layers[-1]")
    assert in_eval(freezable.unfreeze_stats(model, "layers[:1]")) == {"layers.1"}


def test_the_type_serves_in_annotations():
    def recipe(frozen: freezable.Selector | None):
        pass

    alias, none = typing.get_args(typing.get_type_hints(recipe)["frozen"])
    assert none is type(None)
    assert str in typing.get_args(alias.__value__)


@pytest.mark.parametrize("public", [freezable.load_weights, freezable.freeze, freezable.Rotation])
def test_help_shows_the_type_by_its_name(public):
    signature = str(inspect.signature(public))
    assert "Selector" in signature
    assert "Pattern" not in signature


def test_names_and_globs_come_first():
    names = ["conv", "conv1", "conv2", "a,b", "a", "class:x", "c,d"]
    model = nn.ModuleDict({name: nn.Sequential(nn.PReLU(), nn.PReLU()) for name in names})

    def tops(selector):
        return {name.rsplit(".", 2)[0] for name in select(model, selector)}

    assert tops("conv[1]") == {"conv1"}
    assert tops("a, conv[123]") == {"a", "conv1", "conv2"}
    assert tops("a,b") == {"a,b"}
    assert tops("?,?") == {"a,b", "c,d"}
    assert tops("a, class:x") == {"a", "class:x"}
    del model["conv"]
    assert list(select(model, "conv[12][-1]")) == ["conv1.1.weight", "conv2.1.weight"]


def numbered_stages():
    def stages():
        return {f"layer{i}": nn.Sequential(nn.PReLU()) for i in (1, 2, 3)}

    return container(**stages(), towers=nn.ModuleList([container(**stages())]))


@pytest.mark.parametrize(
    "text",
    [
        *("layer[-1]", "layer[-2:]", "layer[1:3]", "layer[0,-1]", "layer[-1].0.weight"),
        *("layer[-1][0]", "*.layer[-1]", "towers[0].layer[-1]", "layer2, optional:layer[-1]"),
    ],
)
def test_an_index_that_matches_as_a_set_is_refused(text):
    with pytest.raises(FreezableError, match=r"is ambiguous: \[.*] looks like an index.*layer\d"):
        select(numbered_stages(), text)


def test_a_real_set_and_a_real_name_with_brackets_are_not_ambiguous():
    model = numbered_stages()
    assert list(select(model, "layer[2-3][-1]")) == ["layer2.0.weight", "layer3.0.weight"]
    model.add_module("odd[-1]", nn.Sequential(nn.PReLU()))
    assert (
        list(select(model, "odd[-1]")) == list(select(model, "odd[-1][0]")) == ["odd[-1].0.weight"]
    )


def test_a_class_goes_by_its_bases_too():
    model = nn.Sequential(type("Mine", (nn.PReLU,), {})(), nn.LayerNorm(1, bias=False))
    assert list(select(model, "class:PReLU")) == list(select(model, "class:Mine")) == ["0.weight"]


def test_an_index_after_a_glob_has_to_fit_one_parent():
    model = container(a=stack(1), b=stack(3))
    assert list(select(model, "*.layers[0,2].attn")) == [
        f"{path}.attn.weight" for path in ("a.layers.0", "b.layers.0", "b.layers.2")
    ]


@pytest.mark.parametrize(
    ("wrong", "right"),
    [
        ("layers.[0-11]", "layers[0:12]"),
        ("layers.[12-23]", "layers[12:24]"),
        ("layers.[0:6]", "layers[0:6]"),
        ("layers.[-1]", "layers[-1]"),
        ("layers.[8,9,10]", "layers[8,9,10]"),
        ("layers.[0-2,10-11].attn", "layers[0,1,2,10,11].attn"),
        ("*.layers.[0-11].*", "*.layers[0:12].*"),
        ("head, optional:layers.[0-11]", "layers[0:12]"),
        ("*.[22-23]", "layers.22, layers.23"),
        ("layers/3/attn", "layers.3.attn"),
        ("embed, haed", "head"),
        ("bias", "*.bias"),
    ],
)
def test_the_likely_spelling(wrong, right):
    model = stack(24)
    with refused(model, re.escape(f"Did you mean {right!r}")):
        freezable.freeze(model, wrong)
    assert select(model, right)


@pytest.mark.parametrize(
    ("selector", "message"),
    [
        ("layers[12]", "[12] is empty or out of range: 'layers' has 12 children"),
        ("layers[0,12]", "[0,12] is empty or out of range"),
        ("layers[3:3]", "[3:3] is empty or out of range"),
        ("head[0]", "'head' has 0 children"),
        ("layers[::0]", "step of zero"),
        ("lay*[-2:].x", "An index has to follow a name, so in '*[-2:]'"),
        ("x[0]." * 33, "more than 32 brackets in one path"),
        ("head,", "'head,' has an empty piece"),
        ("head, ,embed", "has an empty piece"),
        ("optional:", "has an empty piece"),
        ("class:", "has an empty piece"),
        ("re: ", "has an empty piece"),
        ("optional:layers[0, head", "no partner, at the end of 'layers['"),
        ("optional:re:(a", "'(a' is not a regular expression: missing ), unterminated"),
        ("re:*.bias", "For a glob, leave out 're:'"),
        ("re:hea", "tried on whole paths"),
        ("class:Zzz", "The classes in this model are 'Embedding'"),
        ("optional:neck, tail", "'tail' matches nothing"),
        ("layers.3." + "z" * 40, "'layers.3' has 'attn', 'norm'"),
        ("head.bias." + "z" * 40, "Nothing lies under 'head.bias'"),
        ("embed.weight[0].x", "nothing can follow its [0]"),
        ({"include": "head", "exclude": "tail"}, "'tail' matches nothing"),
    ],
)
def test_the_fault_is_named(selector, message):
    model = stack()
    with refused(model, re.escape(message)):
        freezable.freeze(model, selector)


def test_text_is_never_run(monkeypatch):
    model, calls = stack(), []
    with monkeypatch.context() as patch:
        for name in ("eval", "exec", "compile"):
            patch.setattr(builtins, name, lambda *args: calls.append(args))
        assert select(model, "layers[1:-1:2], layers[0,-1], class:Linear")
        for text in ("layers[1+1]", "layers[len('a')]", "class:nn.Linear"):
            with pytest.raises(FreezableError, match="matches nothing"):
                select(model, text)
    assert not calls


def test_a_typo_deep_down():
    model = part = nn.Module()
    for _ in range(2000):
        part.inner = nn.PReLU()
        part = part.inner
    with pytest.raises(FreezableError, match=r"'(inner\.){1999}inner' has 'weight'"):
        select(model, "inner." * 2000 + "wieght")


@pytest.mark.parametrize(
    ("inside", "numbers"),
    [("0,2,4", [0, 2, 4]), ("0-5", range(6)), ("0-35-7", [0, 1, 2, 3, 5, 6, 7]), ("23", [2, 3])],
)
def test_sets_that_stay(inside, numbers):
    model = stack()
    assert list(select(model, f"layers.[{inside}]")) == list(select(model, layers(*numbers)))


def test_a_set_at_the_top_level_or_after_an_index():
    with pytest.raises(FreezableError, match="Did you mean '10, 11'"):
        select(stack().layers, "[-2:]")
    with pytest.raises(FreezableError, match=re.escape("Did you mean 'both[0].layers[0:12]'")):
        select(container(both=nn.Sequential(stack())), "both[0].layers.[0-11]")


@pytest.mark.parametrize(
    ("selector", "same", "message"),
    [
        ("layers.[10]", "layers.[1,0]", r"Write 'layers.10' for that child, or 'layers.\[1,0]'"),
        ("head,".split(","), "*", "'' picks the whole model"),  # noqa: SIM905
    ],
)
def test_doubtful_selectors_stay_and_warn_once(selector, same, message):
    model = stack()
    with pytest.warns(FreezableWarning, match=message) as caught:
        freezable.train_only(model, selector)
    assert [warning.filename for warning in caught] == [__file__]
    assert trainable(model) == set(select(model, same))
    step = freezable.as_frozen([model, stack()], selector, exclude=selector)(lambda: None)
    with pytest.warns(FreezableWarning, match=message) as caught:
        step(), step(), step()
    assert len(caught) == 1
    model = stack()
    with warnings.catch_warnings(), refused(model, message, FreezableWarning):
        warnings.simplefilter("error")
        freezable.freeze(model, selector)


@pytest.mark.parametrize(
    ("pattern", "keeps"),
    [
        ("(?!head).*", lambda name: "head" not in name),
        (".*(?<!bias)", lambda name: "bias" not in name),
        ("layers(?!.*norm).*", lambda name: "attn" in name),
        (r"(?!head)\w+", lambda name: "head" not in name),
        (r"(?i)(?!.*(BIAS)).*", lambda name: "bias" not in name),
        (r"layers|[(?!]|\(?!", lambda name: "layers" in name),
    ],
)
def test_negative_lookarounds(pattern, keeps):
    model = stack()
    assert list(select(model, re.compile(pattern))) == list(filter(keeps, select(model)))


@pytest.mark.parametrize("selector", [re.compile("(?!encoder).*"), {"exclude": "encoder"}])
@pytest.mark.parametrize("call", [freezable.freeze, freezable.train_only])
def test_what_is_left_out_has_the_modes_of_exclude(call, selector):
    model, twin = call(Net(), selector), call(Net(), "*", exclude="encoder")
    assert (trainable(model), in_eval(model)) == (trainable(twin), in_eval(twin))


def test_a_mapping_excludes_a_tie_by_any_name():
    model = Net(tied=True)
    with pytest.warns(FreezableWarning, match="'head.fc.weight' also excludes 'encoder.fc.weight'"):
        model.freeze({"exclude": "head"})
    assert trainable(model) == {"encoder.fc.weight", "head.fc.weight", "head.fc.bias"}


def test_none_is_no_selector_but_excludes_nothing():
    model = stack()
    assert list(select(model, exclude=None)) == list(select(model))
    with freezable.as_frozen(model, exclude=None):
        assert not trainable(model)
    for selector in (None, {"include": None, "exclude": "head"}):
        with pytest.raises(TypeError, match="None is not a selector"):
            freezable.as_frozen(model, selector)


def test_optional_is_a_lasting_value():
    model = stack()
    selector = optional(name for name in ["head", "neck"])
    assert repr(selector) == "optional('head', 'neck')"
    for same in (selector, selector, copy.deepcopy(selector), pickle.loads(pickle.dumps(selector))):
        assert list(select(model, same)) == ["head.weight", "head.bias"]
    assert select(model, optional("neck")) == {}
    with pytest.raises(TypeError, match="3 is not a selector"):
        optional(3)


def test_train_only_judges_each_piece_but_no_optional_one():
    model = stack()
    model.embed.requires_grad_(False)
    with refused(model, "nothing trainable in 'embed'"):
        freezable.train_only(model, "head, embed")
    freezable.train_only(model, "head, optional:embed", "optional:neck", optional([]))
    assert trainable(model) == {"head.weight", "head.bias"}


def test_an_optional_rule_may_decide_nothing():
    rules = {"optional:*lora*": {"lr": 1.0}, optional(nn.Conv1d): {"lr": 2.0}}
    assert ["lr" in group for group in freezable.param_groups(stack(), rules)] == [False]


@pytest.mark.parametrize(
    ("selector", "released"),
    [
        ("layers[9:11]", layers(9, 10)),
        ("optional:head, layers[9:11].*", layers(9, 10)),
        ({"include": "layers[9:]", "exclude": "layers[-1]"}, layers(9, 10)),
        ("*.layers[9:11]", []),
        ("class:ModuleList", []),
        ("re:layers.9", []),
    ],
)
def test_an_index_names_a_submodule_as_a_path_does(selector, released):
    model = stack()
    for layer in model.layers:
        freezable.freeze(layer)
    freezable.unfreeze(freezable.freeze(model, "embed"), selector, "embed")
    assert trainable(model) == set(select(model, "embed", "head", released))


def test_an_index_names_nothing_past_a_star():
    parts = {name: nn.Sequential(nn.PReLU()) for name in ("a", "a_long_name")}
    model = container(parts=nn.ModuleDict(parts))
    for part in parts.values():
        freezable.freeze(part[0])
    with refused(model, "nothing to undo"):
        freezable.unfreeze(model, "parts[:].*")
    assert len(trainable(freezable.unfreeze(model, "parts[:].0.*"))) == 2


def test_each_piece_has_to_match_in_one_of_the_models():
    first, second = stack(2), Net()
    with freezable.as_frozen([first, second], "layers[-1], encoder"):
        assert trainable(first) == set(select(first, exclude="layers.1"))
        assert trainable(second) == set(select(second, "head"))
    with (
        refused(first, "'neck' matches nothing"),
        freezable.as_frozen([first, second], "embed, neck, encoder"),
    ):
        pass


@pytest.mark.parametrize("selector", ["layers[3]", "optional:layers[-2:]", "class:Linear"])
def test_names_alone_have_no_positions_or_classes(selector):
    with pytest.raises(FreezableError, match="needs a model, and here are only names"):
        select(select(stack()), selector)
    with pytest.raises(FreezableError, match="needs a model, and here are only names"):
        freezable.load_weights(stack(2), stack().state_dict(), allow_unexpected=selector)


def test_the_other_forms_work_on_names():
    named = select(stack())
    assert list(select(named, "optional:x, embed, re:h.*s")) == ["embed.weight", "head.bias"]
    with pytest.raises(FreezableError, match="Did you mean 'layers.10, layers.11'"):
        select(named, "layers.[-2:]")
    report = freezable.load_weights(stack(11), named, allow_unexpected="fc[1-3], x[0], layers.11")
    assert len(report.unexpected_keys) == 3


@pytest.mark.parametrize(
    ("text", "index"), [("[3:]", slice(3, None)), ("[3]", [3]), ("[0,2,-1]", [0, 2, -1])]
)
def test_an_index_on_a_parameter_picks_rows(text, index):
    model = stack()
    selection = Selection(Tree(model), [f"head, embed.weight{text}"], allow_entries=True)
    assert [found.index for found in selection.included] == [None, index]
    rows = model.embed.weight[index]
    assert (
        freezable.num_trainable(freezable.train_only(model, f"embed.weight{text}")) == rows.numel()
    )
    with pytest.raises(FreezableError, match=r"only freeze\(\), unfreeze\(\), train_only\(\) and"):
        select(model, exclude=f"optional:embed.weight{text}")


@pytest.mark.parametrize(
    ("selector", "message"),
    [
        ("a.x[3:]", "out of range for the rows of 'a.x'"),
        ("a.x[0,3]", "out of range for the rows"),
        ("a.scalar[0]", "out of range for the rows"),
        ("*.x[0]", "both children of a module and rows of 'a.x'"),
        ({"exclude": "a.x[0]"}, "A mapping's 'exclude' takes whole parameters"),
    ],
)
def test_rows_that_are_refused(selector, message):
    a = container(x=nn.Parameter(torch.ones(3)), scalar=nn.Parameter(torch.ones(())))
    model = container(a=a, x=nn.Sequential(nn.PReLU()))
    with pytest.raises(FreezableError, match=message):
        Selection(Tree(model), [selector], allow_entries=True)


@pytest.mark.parametrize("keys", [("include", "extra"), ("other", "exclude")])
def test_a_mapping_with_a_stray_key_is_a_union_and_warns(keys):
    with pytest.warns(FreezableWarning, match="picks the union of all its values"):
        assert len(select(Net(), dict(zip(keys, ["encoder", "head"])))) == 6


def test_columns_in_a_string_point_to_entries():
    with pytest.raises(FreezableError, match=r"write entries\(selector, \(rows, columns"):
        freezable.freeze(Net(), "head.fc.weight[:, :2]")


def test_train_only_of_nothing_but_absent_parts():
    model = Net()
    with refused(model, "would leave nothing trainable: its optional selectors"):
        freezable.train_only(model, "optional:*lora_*")


@pytest.mark.parametrize(
    ("mapping", "meant"),
    [
        *(({key: "head"}, "exclude") for key in ("excludes", "Exclude", "except", "exlude")),
        ({"include": "layers", "excluded": ["head"]}, "exclude"),
        ({"includes": "layers", "exclude": "head"}, "include"),
    ],
)
def test_a_misspelt_key_is_refused(mapping, meant):
    model = stack()
    with refused(model, f"Did you mean the key '{meant}'"):
        freezable.freeze(model, mapping)


def test_other_keys_stay_a_union():
    model = container(skip=nn.PReLU(), excluded=nn.PReLU())
    assert len(select(model, dict(model.named_children()))) == 2
    assert len(select(model, {"includes": "skip", "extra": "excluded"})) == 2
    with pytest.warns(FreezableWarning, match="under 'ignore'.*use the key 'exclude'"):
        assert list(select(model, {"ignore": "skip"})) == ["skip.weight"]


@pytest.mark.parametrize(
    ("selector", "message"),
    [
        ("layers.[^0]", "Did you mean 'layers.[!0]'?"),
        ("head, *.[^a]*", "Did you mean '*.[!a]*'?"),
        ("head, layers[-0:]", "[-0:] would pick everything"),
        ("optional:layers[:-0]", "-0 is the start"),
        ("embed.weight[-0:]", "-0 is the start"),
        ("layers.*[-1]", "picks 'layers.1', 'layers.11'. For a position in each child, write"),
        ("layers.*[0:2].norm", "write 'layers[:][0:2].norm'"),
        ("*[-1]", "Write a name before the index."),
    ],
)
def test_a_string_that_would_pick_something_else_is_refused(selector, message):
    model = stack()
    with refused(model, re.escape(message)):
        freezable.train_only(model, selector)


@pytest.mark.parametrize(("inside", "kept"), [("0", "0"), ("0,1", "[01]")])
def test_a_number_after_a_wildcard_warns_and_gives_both_spellings(inside, kept):
    advice = f"write 'layers[:][{inside}]'. To keep the set, write 'layers.*{kept}'."
    with pytest.warns(FreezableWarning, match=re.escape(advice)):
        picked = select(stack(), f"layers.*[{inside}]")
    assert list(select(stack(), f"layers.*{kept}")) == list(picked)


def test_the_spellings_that_those_messages_give():
    assert owners(select(stack(3), "layers[:][-1]")) == set(layers(0, 1, 2, part=".norm"))
    assert owners(select(stack(2), "layers.[!0].norm", "layers[-10:].attn")) == {
        *layers(0, 1, part=".attn"),
        "layers.1.norm",
    }


@pytest.mark.parametrize("activation", [nn.SiLU(), None])
@pytest.mark.parametrize("index", ["[:2]", "[3]"])
def test_an_index_on_fused_experts_names_their_rows(activation, index):
    up, down = nn.Parameter(torch.ones(4, 2)), nn.Parameter(torch.ones(4, 2))
    model = container(moe=container(experts=container(up=up, down=down, act=activation)))
    rows = f"*.experts.up{index}, *.experts.down{index}"
    with refused(model, re.escape(f"For their rows, write {rows!r}")):
        freezable.freeze(model, f"*.experts{index}")
    assert freezable.num_frozen(freezable.freeze(model, rows)) == {"[:2]": 8, "[3]": 4}[index]


@pytest.mark.parametrize(
    "form", ["layers[{}]", "layers.{}.*", "*.layers[{}].attn", "*.{}.*.bias", "layers[{0}:{0}0]"]
)
def test_a_long_list_of_strings_takes_linear_time(form):
    def calls(count):
        model, total = stack(count), itertools.count()
        selectors = [form.replace("{0}0", str(i + 1)).format(i) for i in range(count)]
        re.purge()
        sys.setprofile(lambda frame, *_: "freezable" in frame.f_globals["__name__"] and next(total))
        try:
            freezable.freeze(model, selectors)
        finally:
            sys.setprofile(None)
        return next(total)

    assert calls(200) < 11 * calls(20)
