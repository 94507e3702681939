"""DDP and FSDP2 in two real processes. The scenarios are in `ranks.py`."""

import json
import os
import subprocess
import sys

import pytest
import ranks


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"}
    processes = [
        subprocess.Popen([sys.executable, ranks.__file__, str(rank), folder], env=environment)
        for rank in range(2)
    ]
    try:
        for process in processes:
            process.wait(timeout=240)
    finally:
        for process in processes:
            process.kill()
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


@pytest.mark.parametrize("name", ranks.SCENARIOS)
def test_on_two_ranks(results, name):
    for result in results:
        assert result[name] == "passed", result[name]
