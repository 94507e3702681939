"""The global generators of random numbers: torch's, Python's and, if it is imported, NumPy's.

A module that draws numbers cannot be cached, and the cache's own runs must not change what the
user's program draws next. Both need the state of every generator.
"""

import contextlib
import pickle
import random
import sys
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor


def random_state(devices: Iterable[torch.device]) -> bytes:
    """A value that changes when a number is drawn, on the CPU or on one of these devices."""
    states = [get() for get, _ in _generators(devices)]
    plain = [state.tolist() if isinstance(state, Tensor) else state for state in states]
    return pickle.dumps(plain)


@contextlib.contextmanager
def keeping_random_states(*devices: torch.device) -> Iterator[None]:
    """A context that puts every generator back as it found it."""
    with contextlib.ExitStack() as stack:
        for get, put in _generators(devices):
            stack.callback(put, get())
        yield


def _generators(devices: Iterable[torch.device]) -> list[tuple[Any, Any]]:
    """For each generator, the functions that get and set its state."""
    pairs: list[tuple[Any, Any]] = [
        (torch.get_rng_state, torch.set_rng_state),
        (random.getstate, random.setstate),
    ]
    numpy = sys.modules.get("numpy")
    if numpy is not None:
        pairs.append((numpy.random.get_state, numpy.random.set_state))
    for device in devices:
        if device.type not in ("cpu", "meta"):
            backend = torch.get_device_module(device)
            get = partial(backend.get_rng_state, device)
            put = partial(backend.set_rng_state, device=device)
            pairs.append((get, put))
    return pairs
