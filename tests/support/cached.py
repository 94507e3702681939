"""Helpers for the tests of `cache_outputs`."""

import contextlib

import pytest
import torch
from torch import nn

from freezable import FreezableWarning, cache_outputs, freeze


class Function(nn.Module):
    """A module that calls `function(self, ...)`, and has the other arguments as attributes."""

    def __init__(self, function, **attributes):
        super().__init__()
        self.function = function
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def backbone():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.GELU())


def cached(module, **options):
    module = freeze(module) if list(module.parameters()) else module.eval()
    return module, cache_outputs(module, **options)


def assert_right(module, *args, **kwargs):
    """The module gives what its class's own `forward` gives."""
    output = module(*args, **kwargs)
    torch.testing.assert_close(output, type(module).forward(module, *args, **kwargs))
    return output


@contextlib.contextmanager
def warns_once(pattern):
    with pytest.warns(FreezableWarning, match=pattern) as caught:
        yield
    assert len(caught) == 1
