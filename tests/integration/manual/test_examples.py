"""The examples and benchmarks run, as a user runs them."""

import re
import runpy
import socket
import sys

import pytest
from support.scripts import ROOT, run_example, run_python


def test_finetune():
    output = run_example("finetune.py")
    assert re.findall(r"([\d,]+) trainable  ", output) == ["5,493", "645", "645", "5,317"]
    assert re.search(r"freeze\(\): +bit-identical.*\n.*False: 6 tensors drifted", output)
    assert output.split("\n\n")[1] in (ROOT / "docs/tutorial.md").read_text(encoding="utf-8")


def test_unfreezing_helps_more_than_training_the_head_for_as_long(monkeypatch, capsys):
    gains = []
    for seed in "123":
        monkeypatch.setattr(sys, "argv", ["finetune.py", seed])
        runpy.run_path(str(ROOT / "examples" / "finetune.py"))
        accuracies = re.findall(r"([\d.]+)% held-out", capsys.readouterr().out)
        pretrained, head, control, unfrozen = map(float, accuracies)
        assert pretrained > 90
        assert head > 60
        assert unfrozen > 80
        gains.append(unfrozen - max(head, control))
    assert min(gains) > 0
    assert sum(gains) / len(gains) > 5


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("flat_vector.py", r"(?s)1.2.bias +is flat\[368:369\].*300: loss 0.0.*unchanged: True"),
        ("staged_unfreezing.py", r"(?s)step 45: 97 trainable.*60: 273.*bit-identical: True"),
        ("distillation.py", r"2: validation loss 0.00.*\nteacher unchanged: True"),
        ("gan.py", r"generated mean: \[(1\.[5-9]|2\.[0-5]), -[01].*\n.*no gradient: True"),
        ("lightning_finetune.py", r"1: validation loss 1\..*\nepoch 2: validation loss 0\.[0-2]"),
        pytest.param(
            "language_model.py", "saved 57 MB\nrestored exactly: True", marks=pytest.mark.download
        ),
    ],
)
def test_example(script, expected):
    assert re.search(expected, run_example(script))


@pytest.mark.slow
def test_ddp_under_torchrun():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    output = run_python(*torchrun, f"--master-port={port}", ROOT / "examples" / "ddp.py")
    assert "9 trainable, ranks agree: True\n81 trainable, ranks agree: True" in output


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "arguments", "last"),
    [
        ("freezing.py", ["1"], "building the model"),
        ("flat_step.py", ["1", "mlp"], "fused against default"),
        ("scale.py", ["20", "40"], "flatten_params"),
    ],
)
def test_benchmark_runs(script, arguments, last):
    assert re.search(rf"{last} +\d+\.\d+x", run_example(f"benchmarks/{script}", *arguments))
