"""Random runs with frozen entries, against plain torch with each row as a tensor of its own.

This file runs itself as a script. That process imports everything and then uses nothing, so each
of its forks is as fresh as a new process. A run takes a new fork each time that it resumes.
"""

import contextlib
import copy
import functools
import importlib
import json
import multiprocessing
import pickle
import random
import sys
import warnings
from pathlib import Path

import torch
from support.scripts import run_python
from torch import nn, optim

import freezable

SEEDS, LIVES, MOVES = 6, 4, 12
SHAPES = {"weight": (6, 4), "bias": (6,)}
ROWS = [(name, row) for name, shape in SHAPES.items() for row in range(shape[0])]
#: Each with whether it keeps state only for the rows that have trained.
OPTIMIZERS = [
    (functools.partial(optim.SGD, momentum=0.9), True),
    (optim.AdamW, True),
    (functools.partial(optim.Adam, amsgrad=True), True),
    (functools.partial(optim.AdamW, fused=True), True),
    (functools.partial(optim.SGD, momentum=0.9, nesterov=True, foreach=True), True),
    (optim.RMSprop, False),
]


def loss_of(weight, bias, x):
    return (x @ weight.T + bias).tanh().sum(1).square().mean()


def make_optimizer(seed, groups):
    return OPTIMIZERS[seed % len(OPTIMIZERS)][0](groups, lr=0.05, weight_decay=0.1)


class Reference:
    """What the manual promises, with no call of this package."""

    def __init__(self, seed, model):
        self.rows = {(name, i): getattr(model, name)[i].detach().clone() for name, i in ROWS}
        self.optimizer = make_optimizer(seed, list(self.rows.values()))
        self.freezes = dict.fromkeys(ROWS, 0)
        self.with_state = set() if OPTIMIZERS[seed % len(OPTIMIZERS)][1] else set(ROWS)

    def whole(self, name):
        return torch.stack([tensor for key, tensor in self.rows.items() if key[0] == name])

    def step(self, x):
        tensors = {name: self.whole(name).requires_grad_() for name in SHAPES}
        loss_of(*tensors.values(), x).backward()
        training = {key for key in ROWS if not self.freezes[key]}
        for key in sorted(training - self.with_state):
            self.start_late(key)
        self.with_state |= training
        stepped = {key for key in self.with_state if key[0] in {name for name, _ in training}}
        still = {key: self.rows[key].clone() for key in stepped - training}
        for key, row in self.rows.items():
            gradient = tensors[key[0]].grad[key[1]] * (key in training)
            row.grad = gradient if key in stepped else None
        self.optimizer.step()
        for key, values in still.items():
            self.rows[key].copy_(values)

    def start_late(self, key):
        """A row starts from zeros, under the step count of the other rows of its tensor."""
        states = self.optimizer.state
        for other in self.with_state:
            if other[0] == key[0]:
                state = states[self.rows[other]]
                states[self.rows[key]] = {n: v * (n == "step") for n, v in state.items()}


class Life:
    """The part of a run that one process makes."""

    def __init__(self, seed, number, file):
        self.seed, self.file, self.random = seed, file, random.Random(f"{seed} {number}")
        torch.manual_seed(seed * LIVES + number)
        self.model = nn.Linear(*SHAPES["weight"][::-1], dtype=torch.float64)
        self.optimizer = make_optimizer(seed, self.model.parameters())
        if number:
            self.resume()
        else:
            self.reference = Reference(seed, self.model)
            self.freeze(("weight[:4]", set(ROWS[:4])))

    def pick(self):
        name, start = self.random.choice(["weight", "weight", "bias"]), self.random.randrange(6)
        stop = self.random.randrange(start, 6) + 1
        some = self.random.sample(range(6), 2)
        selector, rows = self.random.choice(
            [
                (name, range(6)),
                (name, range(6)),
                (f"{name}[{start}:{stop}]", range(start, stop)),
                (f"{name}[{some[0]},{some[1]}]", some),
            ]
        )
        return selector, {(name, row) for row in rows}

    def freeze(self, picked=None):
        selector, keys = picked or self.pick()
        freezable.freeze(self.model, selector)
        for key in keys:
            self.reference.freezes[key] += 1

    def unfreeze(self):
        (selector, keys), freezes = self.pick(), self.reference.freezes
        partial = any(freezes[key] for key in keys) and self.random.random() < 0.6
        freezable.unfreeze(self.model, selector, partial=partial)
        for key in keys:
            freezes[key] = max(freezes[key] - 1, 0) if partial else 0

    def train_only(self):
        selector, keys = self.pick()
        freezable.train_only(self.model, selector)
        self.reference.freezes = {key: int(key not in keys) for key in ROWS}

    def backward(self):
        x = torch.randn(3, 4, dtype=torch.float64, requires_grad=True)
        self.optimizer.zero_grad()
        self.model(x).tanh().sum(1).square().mean().backward()
        return x.detach()

    def step(self):
        before = {name: param.detach().clone() for name, param in self.model.named_parameters()}
        x = self.backward()
        self.optimizer.step()
        self.reference.step(x)
        for name, row in ROWS:
            moved = not torch.equal(getattr(self.model, name)[row], before[name][row])
            assert moved == (not self.reference.freezes[name, row]), (name, row)

    def fail_in_the_closure(self):
        self.backward()
        with contextlib.suppress(ZeroDivisionError):
            self.optimizer.step(lambda: 1 / 0)

    def fail_after_the_update(self):
        """A last group, whose rate is no number, raises once the model's has been stepped."""
        extra = torch.zeros(1, dtype=torch.float64)
        extra.grad = torch.ones_like(extra)
        groups, x = self.optimizer.param_groups, self.backward()
        groups.append({**groups[0], "params": [extra], "lr": None})
        with contextlib.suppress(TypeError):
            self.optimizer.step()
            raise AssertionError("The step did not fail.")
        groups.pop()
        self.optimizer.state.pop(extra, None)
        self.reference.step(x)

    def copy(self):
        clone = self.random.choice([copy.deepcopy, lambda both: pickle.loads(pickle.dumps(both))])
        self.model, self.optimizer = clone((self.model, self.optimizer))
        self.step()

    def save(self):
        freezes = json.dumps(freezable.freeze_state(self.model))
        torch.save([self.model.state_dict(), freezes, self.optimizer.state_dict()], self.file)
        self.file.with_suffix(".objects").write_bytes(pickle.dumps((self.model, self.optimizer)))
        self.file.with_suffix(".reference").write_bytes(pickle.dumps(self.reference))

    def resume(self):
        self.reference = pickle.loads(self.file.with_suffix(".reference").read_bytes())
        if self.random.random() < 0.3:
            self.model, self.optimizer = pickle.loads(
                self.file.with_suffix(".objects").read_bytes()
            )
        else:
            weights, freezes, state = torch.load(self.file, weights_only=True)
            self.model.load_state_dict(weights)
            freezable.load_freeze_state(self.model, json.loads(freezes))
            self.optimizer.load_state_dict(state)
        if self.random.random() < 0.5:  # with no index, which would tell us that entries are used
            freezable.unfreeze(self.model, partial=False)
            self.reference.freezes = dict.fromkeys(ROWS, 0)

    def check(self):
        for name, param in self.model.named_parameters():
            torch.testing.assert_close(param.detach(), self.reference.whole(name))
        free = [key for key in ROWS if not self.reference.freezes[key]]
        count = sum(self.reference.rows[key].numel() for key in free)
        assert freezable.num_trainable(self.model) == count


WEIGHTS = {
    Life.step: 5,
    Life.freeze: 2,
    Life.unfreeze: 1,
    Life.train_only: 3,
    Life.fail_in_the_closure: 1,
    Life.fail_after_the_update: 1,
    Life.copy: 1,
}


def live(seed, number, file):
    warnings.filterwarnings("ignore", "This line has frozen")
    life = Life(seed, number, file)
    for move in [Life.step, *life.random.choices(list(WEIGHTS), WEIGHTS.values(), k=MOVES)]:
        move(life)
        life.check()
    life.save()


def main(folder, seeds=SEEDS):
    for name in ("torch._dynamo", "torch.testing._comparison"):  # so that no fork has to
        importlib.import_module(name)
    for seed in range(int(seeds)):
        for number in range(LIVES):
            arguments = seed, number, Path(folder, "run.pt")
            process = multiprocessing.get_context("fork").Process(target=live, args=arguments)
            process.start()
            process.join()
            assert process.exitcode == 0, f"Seed {seed} failed in process {number}."


def test_random_runs_match_rows_that_are_separate_tensors(tmp_path):
    run_python(__file__, tmp_path)


if __name__ == "__main__":
    main(*sys.argv[1:])
