"""A process that is killed cannot clean up, and still leaves none of its offloaded weights."""

import os
import sys
from pathlib import Path

import pytest
import torch
from support.kills import Restarts, reached, run_killed
from support.stored import tokens, twins

from freezable import offload_frozen

scenario = Restarts(__file__)


@scenario()
def no_file_is_left():
    def train(folder):
        weights = folder / "weights"
        if weights.exists():  # The first process has been killed.
            return os.listdir(weights)
        model, twin = twins()
        with offload_frozen(model, path=weights):
            assert torch.equal(model(tokens()), twin(tokens()))
            mappings = Path("/proc/self/maps").read_text().splitlines()
            assert sum(str(weights) in line for line in mappings) == 4
            reached(0)

    assert run_killed(train, kills=[0]) == [[]]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
@pytest.mark.parametrize("name", scenario.names)
def test_offloading_in_a_process_that_is_killed(name):
    scenario.check(name)


if __name__ == "__main__":
    scenario.main()
