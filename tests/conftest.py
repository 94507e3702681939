import gc
import os

import pytest
import torch
from hypothesis import HealthCheck, settings
from support.models import Net

pytest_plugins = ["support.devices"]

torch.set_num_threads(1)  # the tests run in parallel processes

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.register_profile(
    "long", settings.get_profile("seeded"), derandomize=False, max_examples=3000
)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "seeded"))


def pytest_collection_finish():
    # Trainers and many tests collect garbage. Each time, that would walk all the objects of the
    # libraries that the test files have imported, which takes longer than most tests do.
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture
def model():
    return Net()
