"""One of each object that a user can pickle.

`fixtures/everything-<release>.pt` is what that release stored for `everything()`, and
`fixtures/libraries-<release>.pt` what it stored for `with_libraries()`. The files whose names begin
with `features` are those of `features()` and `features_with_libraries()`, and likewise for
`rotations`. `mode-readers-<release>.pt` is that of `parts_that_read_their_mode()`. To write one for
a new release, go to `tests/` and run `python -m support.picklable <function> <fixture>`.
"""

import pickle
import pickletools
import re
import sys

import torch
from torch import nn

import freezable

LASTING_MODULES = {
    "freezable",
    "freezable._pickles",
    "freezable.lightning",
    "freezable.transformers",
}


def modules_named_by(value):
    """The modules of this package from which a pickle of the value would import."""
    operations = pickletools.genops(pickle.dumps(value, protocol=2))
    modules = {place.split()[0] for operation, place, _ in operations if operation.name == "GLOBAL"}
    ours = {module for module in modules if module.partition(".")[0] == "freezable"}
    assert ours
    return ours


def filled(model):
    for i, param in enumerate(model.parameters(), 1):
        nn.init.constant_(param, i / 10)
    return model


def layers():
    return filled(nn.Sequential(nn.Linear(2, 4), nn.BatchNorm1d(4), nn.Linear(4, 2)))


def step(model, optimizer):
    optimizer.zero_grad()
    sum(param.square().sum() for param in model.parameters()).backward()
    optimizer.step()
    return model, optimizer


def raised(call):
    try:
        call()
    except Exception as error:
        return error


def models():
    recurrent = nn.ModuleDict({"rnn": nn.GRU(2, 2), "attention": nn.MultiheadAttention(2, 1)})
    trimmed, flattened = freezable.freeze(layers(), "0"), freezable.freeze(layers(), "0")
    freezable.trim_activations(trimmed)
    freezable.flatten_params(flattened)
    with torch.device("meta"):
        on_meta = freezable.freeze(layers(), "0", eval=False)
    return {
        "frozen": freezable.freeze(layers(), "0, 1"),
        "released": freezable.unfreeze(freezable.freeze(layers())),
        "statistics": freezable.freeze_stats(layers()),
        "rows": freezable.freeze(layers(), "0.weight[:2]"),
        "mask": freezable.freeze(layers(), freezable.entries("0.weight", torch.eye(4, 2) > 0)),
        "hooks": freezable.freeze(filled(recurrent)),
        "hooks and rows": freezable.freeze(freezable.freeze(nn.GRU(2, 2), "bias_ih_l0[:1]")),
        "trimmed": trimmed,
        "flattened": flattened,
        "on meta": on_meta,
        "freezable": freezable.FreezableModule().freeze(),
    }


def selectors():
    return [
        freezable.optional(["0", "absent", {"include": "2", "exclude": "2.bias"}]),
        freezable.entries(re.compile("0.weight"), (slice(2), [0])),
        freezable.entries("2.bias", torch.tensor([True, False])),
    ]


def everything():
    by_rows = freezable.freeze(layers(), "0.weight[:2]")
    in_runs = layers()
    flat = freezable.flatten_params(in_runs)
    _, of_flat = step(in_runs, torch.optim.Adam([flat]))
    step(freezable.freeze(in_runs, "1"), of_flat)
    decayed = layers()
    stages = {0: selectors()[0], 2: selectors()[1:], 4: {"exclude": "1"}}
    return {
        "models": models(),
        "selectors": selectors(),
        "schedule": freezable.FreezeSchedule(stages, exclude="0.bias", eval="class:*Norm*"),
        "block": freezable.as_frozen(layers(), freezable.optional("0"), exclude="0.bias"),
        "rules": (decayed, freezable.layer_decay(decayed, ["0", "1"], lr=1.0, decay=0.5)),
        "report": freezable.load_weights(layers(), {"0.bias": torch.ones(4)}, allow_missing="*"),
        "summary": freezable.summary(freezable.freeze(layers(), "1")),
        "errors": [
            raised(lambda: freezable.freeze(layers(), "absent")),
            freezable.VerificationError("faults"),
            freezable.FreezableWarning("doubts"),
        ],
        "classes": [freezable.FreezableMeta, freezable.FreezableModule, freezable.FreezeSchedule],
        "functions": {
            name: value
            for name in freezable.__all__
            if type(value := getattr(freezable, name)).__name__ == "function"
        },
        "optimizer by rows": step(by_rows, torch.optim.AdamW(by_rows.parameters())),
        "flat": flat,
        "state of a flat optimizer": of_flat.state_dict(),
    }


def with_libraries():
    import peft
    import transformers

    from freezable.lightning import FreezeCallback as ForLightning
    from freezable.transformers import FreezeCallback as ForTrainer

    sizes = {"hidden_size": 4, "intermediate_size": 4, "num_attention_heads": 1, "vocab_size": 4}
    llama = transformers.LlamaModel(transformers.LlamaConfig(num_hidden_layers=1, **sizes))
    adapted = peft.inject_adapter_in_model(peft.LoraConfig(r=1, target_modules=["0"]), layers())
    return {
        "lightning": ForLightning({0: "head", 1: "*"}, unit="epoch"),
        "transformers": ForTrainer({0: "2", 1: "*"}, unit="step"),
        "llama": freezable.freeze(filled(llama)),
        "adapted": freezable.freeze(filled(adapted), "0"),
    }


def features():
    """Models on which the handles of later features are open, and the classes that holds repair."""
    upcast = freezable.freeze(layers().bfloat16(), "0")
    cached = freezable.freeze(layers(), "0")
    layer = nn.TransformerEncoderLayer(2, 1, 2, batch_first=True)
    encoder = nn.Sequential(nn.TransformerEncoder(layer, 1, enable_nested_tensor=False))
    return {
        "upcast": upcast,
        "cached": cached,
        "handles": [
            freezable.upcast_trainable(upcast),
            freezable.cache_outputs(cached[0]),
            freezable.trim_activations(cached),
        ],
        "encoder": freezable.freeze(filled(encoder)),
        "named in eval": freezable.freeze(layers(), "0, 1", eval="1"),
        "schedule": freezable.FreezeSchedule({0: "2", 1: "*"}, partial=False),
    }


def features_with_libraries():
    import transformers

    from freezable.lightning import FreezeCallback as ForLightning
    from freezable.transformers import FreezeCallback as ForTrainer
    from freezable.transformers import trim_backward

    sizes = {"hidden_size": 4, "intermediate_size": 4, "num_attention_heads": 1, "vocab_size": 4}
    llama = transformers.LlamaModel(transformers.LlamaConfig(num_hidden_layers=2, **sizes))
    stages = {0: "head", 1: "*"}
    return {
        "trimmed": freezable.train_only(filled(llama), "layers.1"),
        "handle": trim_backward(llama),
        "function": trim_backward,
        "lightning": ForLightning(stages, unit="epoch", upcast=True, omit="teacher"),
        "transformers": ForTrainer({0: "2", 1: "*"}, unit="step", upcast=True, partial=False),
    }


def parts_that_read_their_mode():
    """Frozen parts whose class reads `training`, and has no row in the table of known classes."""
    from support.mode_readers import Codebook, Rounding, around

    return {
        "from above": freezable.freeze(filled(around(Rounding())), "1"),
        "two methods": freezable.freeze(filled(around(Codebook())), "1"),
        "own call": freezable.freeze(filled(around(Rounding()))),
        "in eval mode": freezable.freeze(filled(around(Rounding())).eval()),
        "not held": freezable.freeze(filled(around(Rounding())), "1", eval=False),
        "in part": freezable.freeze(filled(around(Rounding())), "1, 2", eval="1"),
        "schedule": freezable.FreezeSchedule({0: "0, 2"}),
    }


def rotations():
    """A rotation in the middle of a run, and the cost of a step."""
    model = layers()
    optimizer = torch.optim.AdamW(model.parameters())
    rotation = freezable.Rotation("0, 2", every=2, order="ascending", always="1")
    rotation.apply(model, 0, optimizer)
    with freezable.measure(model, optimizer) as cost:
        step(model, optimizer)
    return {
        "rotation": rotation,
        "run": (model, optimizer),
        "cost": cost,
        "classes": [freezable.Cost, freezable.FlatParameter, freezable.Rotation],
    }


def rotations_with_libraries():
    from freezable.lightning import FreezeCallback as ForLightning
    from freezable.transformers import FreezeCallback as ForTrainer

    return {
        "lightning": ForLightning(
            freezable.Rotation("encoder, head", every=1), unit="epoch", omit="*"
        ),
        "transformers": ForTrainer(freezable.Rotation("0, 2", every=1), unit="step", omit="*"),
    }


if __name__ == "__main__":
    torch.save(globals()[sys.argv[1]](), sys.argv[2])
