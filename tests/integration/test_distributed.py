"""FSDP2 in two real processes. The scenarios are in `ranks.py`."""

import pytest
from ranks import scenario


@pytest.mark.parametrize("name", scenario.names)
def test_on_two_ranks(name):
    scenario.check(name)
