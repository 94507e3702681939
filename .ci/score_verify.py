"""Score `verify`'s check of holds on real models: python .ci/score_verify.py [--other] [NAME ...]

First each row that a test shows to be needed is taken out of the table, to see whether `verify`
finds its class. Then, with the table whole, each part of each model is frozen in turn, with its
noise on and off. Those holds give the loop's losses and gradients, so any warning is a false alarm.

`--other` takes the models that need the libraries and variables of `.ci/libraries`.
"""

import copy
import importlib
import re
import sys
import warnings
from fnmatch import fnmatchcase
from pathlib import Path

import torch

import freezable

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
the_loop = importlib.import_module("support.the_loop")
kind = "other" if "--other" in sys.argv else "particular"
models = importlib.import_module(f"support.{kind}_architectures")
names = [name for name in sys.argv[1:] if name != "--other"] or list(models.BUILDERS)


def named_by_verify(original, step, part):
    """The classes that it warns of in a step with this part frozen."""
    model = copy.deepcopy(original)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        freezable.freeze(model, part).train()
        try:
            with freezable.verify(model):
                the_loop.train(model, step)
        except Exception:  # Other findings do not count here, and a harmful hold may raise.
            pass
    found = [re.findall(r"'([\w.]*)' \(\w+\)", str(warning.message)) for warning in caught]
    return {type(model.get_submodule(path)) for paths in found for path in paths}


def variants(name):
    torch.manual_seed(0)
    model, step = models.BUILDERS[name]()
    return {"noise on": (model, step), "noise off": the_loop.prepared(models.BUILDERS[name])}


found, rows = {"noise on": set(), "noise off": set()}, set()
for package, row, name, part in [case for case in models.HARMED if case[2] in names]:
    rows.add(row)
    with the_loop.without_rows((package, row)):
        for noise, (model, step) in variants(name).items():
            classes = named_by_verify(model, step, part)
            if any(fnmatchcase(base.__name__, row) for cls in classes for base in cls.__mro__):
                found[noise].add(row)
for noise, hits in found.items():
    print(f"With {noise}, found {len(hits)} of {len(rows)} rows. Missed: {sorted(rows - hits)}")

cases, alarms = 0, 0
for name in names:
    for noise, (model, step) in variants(name).items():
        for part in the_loop.parts_of(model):
            cases += 1
            if classes := named_by_verify(model, step, part):
                alarms += 1
                print(f"  {name}, {part}, {noise}: {sorted(cls.__name__ for cls in classes)}")
print(f"False alarms in {alarms} of {cases} cases, on {len(names)} models.")
