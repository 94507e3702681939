"""The global generators of random numbers: torch's, Python's and, if it is imported, NumPy's.

A module that draws numbers cannot be cached, and the cache's own runs must not change what the
user's program draws next. Both jobs need the state of every generator.
"""

import contextlib
import pickle
import random
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor


class _Generator(NamedTuple):
    get_state: Callable[[], Any]
    set_state: Callable[[Any], object]


def random_state(devices: Iterable[torch.device]) -> bytes:
    """A value that changes when a number is drawn, on the CPU or on one of these devices."""
    states = [generator.get_state() for generator in _generators(devices)]
    # Equal tensors may pickle to different bytes, so turn them into lists first.
    plain = [state.tolist() if isinstance(state, Tensor) else state for state in states]
    return pickle.dumps(plain)


@contextlib.contextmanager
def keeping_random_states(*devices: torch.device) -> Iterator[None]:
    """A context that puts every generator back as it found it."""
    with contextlib.ExitStack() as stack:
        for generator in _generators(devices):
            stack.callback(generator.set_state, generator.get_state())
        yield


def _generators(devices: Iterable[torch.device]) -> list[_Generator]:
    """The global generators on the CPU, and those of these devices."""
    generators = [
        _Generator(torch.get_rng_state, torch.set_rng_state),
        _Generator(random.getstate, random.setstate),
    ]
    numpy = sys.modules.get("numpy")
    if numpy is not None:
        generators.append(_Generator(numpy.random.get_state, numpy.random.set_state))
    for device in devices:
        if device.type not in ("cpu", "meta"):
            backend = torch.get_device_module(device)
            get_state = partial(backend.get_rng_state, device)
            set_state = partial(backend.set_rng_state, device=device)
            generators.append(_Generator(get_state, set_state))
    return generators
