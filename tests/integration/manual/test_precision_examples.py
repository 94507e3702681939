"""The example and the benchmark of half precision run, as a user runs them."""

import re
import runpy
import sys

import pytest
from support.scripts import ROOT, run_example


@pytest.mark.download
def test_example():
    output = run_example("half_precision.py")
    assert float(re.search(r"the loss fell by (\S+)", output)[1]) > 0.2
    assert "restored exactly: True\nfor inference: {torch.bfloat16}" in output


@pytest.mark.slow
def test_benchmark_runs(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["precision.py", "tiny"])
    runpy.run_path(str(ROOT / "examples" / "benchmarks" / "precision.py"))
    assert re.search(r"(?s)remove\(\) +loss fell by 0.0.*\dx a plain cast", capsys.readouterr().out)


@pytest.mark.download
def test_rotation_example():
    output = run_example("rotation.py")
    assert "tensors with optimizer state: 45\n" in output  # five layers
    assert float(re.search(r"held-out loss fell by (\S+)", output)[1]) > 0.15


@pytest.mark.slow
def test_rotation_benchmark_runs():
    output = run_example("benchmarks/rotation.py", "speed", "tiny")
    assert re.search(r"Rotation .*x LoRA's speed", output)
