"""Optimizer state for a vector whose parts do not all take every step.

A *run* is a stretch of the vector whose elements have taken the same steps. Tensors with one
value for each element, such as `exp_avg`, stay whole. Scalars, such as `step`, belong to a run.
While one run covers everything, `optimizer.state[flat]` is exactly what the optimizer would keep
by itself. Otherwise it also has the first run's scalars, which optimizers expect on loading, and

    "freezable": {"version": 1, "runs": [{"start": 0, "stop": 96, "step": tensor(3.)}, ...]}

Elements outside all runs have taken no step yet.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor

from .._errors import FreezableError, check_version
from ._layout import Place

_KEY, _VERSION = "freezable", 1


class Run(NamedTuple):
    start: int
    stop: int
    #: None until the first step.
    scalars: dict[str, Any] | None
    active: bool


def is_vector(value: object) -> bool:
    return isinstance(value, Tensor) and value.dim() > 0


def read_runs(state: dict[str, Any], size: int) -> list[Run]:
    """The runs in an optimizer's state, none of them active."""
    for name, value in state.items():
        if is_vector(value) and value.shape != (size,):
            raise FreezableError(
                f"The optimizer's {name!r} has shape {tuple(value.shape)}, but the flat parameter "
                f"has {size} elements. Flatten as the run that saved this state did: with the same "
                "arguments, and the same parameters frozen."
            )
    if _KEY not in state:
        scalars = {name: value for name, value in state.items() if not is_vector(value)}
        return [Run(0, size, scalars, False)] if state else []
    check_version("This optimizer state was saved", state[_KEY]["version"], _VERSION)
    runs = [dict(run) for run in state[_KEY]["runs"]]
    return [Run(run.pop("start"), run.pop("stop"), run, False) for run in runs]


def write_runs(state: dict[str, Any], runs: list[Run], size: int) -> None:
    begun = [(run.start, run.stop, run.scalars) for run in runs if run.scalars is not None]
    state.pop(_KEY, None)
    if begun:
        state.update(begun[0][2])
        if begun[0][:2] != (0, size):
            listed = [{"start": start, "stop": stop, **scalars} for start, stop, scalars in begun]
            state[_KEY] = {"version": _VERSION, "runs": listed}


def split_runs(runs: list[Run], places: list[Place], active: list[bool]) -> list[Run]:
    """Cover the vector with runs, each of which either takes this step or sits it out."""
    if len(runs) == 1 and runs[0][:2] == (0, places[-1].end) and all(active):
        return [runs[0]._replace(active=True)]
    result: list[Run] = []
    remaining: Iterator[Run] = iter(runs)
    run = next(remaining, None)
    for place, takes_step in zip(places, active):
        if place.start == place.end:
            continue
        while run and run.stop <= place.start:
            run = next(remaining, None)
        scalars = run.scalars if run and run.start <= place.start else None
        if result and result[-1].scalars is scalars and result[-1].active is takes_step:
            result[-1] = result[-1]._replace(stop=place.end)
        else:
            result.append(Run(place.start, place.end, scalars, takes_step))
    return result
