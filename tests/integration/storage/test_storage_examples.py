"""The example and the benchmark of frozen storage run, as a user runs them."""

import re

import pytest
from support.scripts import run_example


@pytest.mark.download
def test_example():
    output = run_example("less_memory.py")
    plain, compressed = map(int, re.findall(r"weights (\d+) MiB", output))
    assert compressed < 0.6 * plain
    assert "saved exactly: True" in output


@pytest.mark.slow
def test_benchmark_runs():
    output = run_example("benchmarks/storage.py", "autocast", "tiny")
    assert "bit-identical after training: True" in output
