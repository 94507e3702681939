"""Optimizer state for a vector whose parts do not all take every step.

A *run* is a stretch of the vector whose elements have taken the same steps. Tensors with one
value for each element, such as `exp_avg`, stay whole. Scalars, such as `step`, belong to a run.
While one run covers everything, `optimizer.state[flat]` is exactly what the optimizer would keep
by itself. Otherwise it has a copy of the first run's scalars, which optimizers expect on loading,
and also

    "freezable": {"version": 1, "runs": [{"start": 0, "stop": 96, "step": tensor(3.)}, ...]}

Elements outside all runs have taken no step yet. The *top* of the state is its own keys, outside
"freezable". A *place* is where one parameter lies in the vector.
"""

import copy
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._errors import FreezableError, check_version
from .layout import Place

_KEY = "freezable"
_VERSION = 1


class Run(NamedTuple):
    """A stretch of the vector whose elements have taken the same steps."""

    start: int
    stop: int
    #: None until the first step.
    scalars: dict[str, Any] | None
    #: Whether it takes the step that is under way.
    active: bool

    def is_whole(self, size: int) -> bool:
        """Whether it covers all of a vector of this size."""
        return self.start == 0 and self.stop == size


def is_vector(value: object) -> bool:
    """Whether a value in an optimizer's state has a number for each element, as `exp_avg` does."""
    return isinstance(value, Tensor) and value.dim() > 0


def read_runs(state: dict[str, Any], places: list[Place]) -> list[Run]:
    """The runs in an optimizer's state, none of them active."""
    size = places[-1].end
    for name, value in state.items():
        if is_vector(value) and value.shape != (size,):
            raise FreezableError(
                f"The optimizer's {name!r} has shape {tuple(value.shape)}, but the flat parameter "
                f"has {size} elements. Flatten as the run that saved this state did: with the same "
                "arguments, and the same parameters frozen."
            )
    if not state:
        return []
    if _KEY not in state:
        scalars = {name: value for name, value in state.items() if not is_vector(value)}
        return [Run(0, size, scalars, active=False)]

    check_version("This optimizer state was saved", state[_KEY]["version"], _VERSION)
    stored = [dict(run) for run in state[_KEY].get("runs", ())]
    runs = []
    for scalars in stored:
        # A missing edge becomes -1, which `_are_valid` refuses.
        start = scalars.pop("start", -1)
        stop = scalars.pop("stop", -1)
        runs.append(Run(start, stop, scalars, active=False))
    if not _are_valid(runs, places):
        raise FreezableError(
            "The optimizer's state has step counts for stretches of a flat parameter, and they do "
            "not fit this one's parameters. Flatten as the run that saved this state did. If you "
            "did, the state is damaged."
        )
    # Other code may have moved or reset the scalars at the top, and the runs have to follow.
    for name in stored[0].keys() & state.keys():
        _follow_device(stored, name, state[name])
        _follow_reset(stored, name, state[name])
    return runs


def _are_valid(runs: list[Run], places: list[Place]) -> bool:
    """Whether there are runs, in order, each of which covers one or more whole parameters."""
    edges = [edge for run in runs for edge in (run.start, run.stop)]
    boundaries = {0, *(place.end for place in places)}
    if not runs or not boundaries.issuperset(edges):
        return False
    return edges == sorted(edges) and all(run.start != run.stop for run in runs)


def _follow_device(stored: list[dict[str, Any]], name: str, top: Any) -> None:
    """Move each run's scalar `name` to the device of `top`, which is `state[name]`.

    `stored` has the scalars of each run. Unfused optimizers read `step` on the host. When Lightning
    2.5 and later move a state to the device, they spare the top `step`, but not those of the runs.
    """
    if not isinstance(top, Tensor):
        return
    for scalars in stored:
        if isinstance(scalars[name], Tensor):
            scalars[name] = scalars[name].to(top.device)


def _follow_reset(stored: list[dict[str, Any]], name: str, top: Any) -> None:
    """If `top`, which is `state[name]`, no longer equals the first run's, give it to all runs.

    `stored` has the scalars of each run. Code that resets an optimizer knows nothing of runs, and
    writes only to the top.
    """
    was_reset = top != stored[0][name]
    if isinstance(was_reset, Tensor) and not was_reset.is_cpu:  # an `if` would wait for the device
        for scalars in stored:
            scalars[name] = torch.where(was_reset, top, scalars[name])
    elif was_reset:
        for scalars in stored:
            scalars[name] = copy.deepcopy(top)


def write_runs(state: dict[str, Any], runs: list[Run], size: int) -> None:
    """Store the runs' scalars in an optimizer's state, in the form that `read_runs` reads."""
    begun = [(run, run.scalars) for run in runs if run.scalars is not None]
    state.pop(_KEY, None)
    if not begun:
        return
    first_run, first_scalars = begun[0]
    if first_run.is_whole(size):
        state.update(first_scalars)
        return
    # The top gets copies, so that `_follow_reset` can tell if they are written to.
    state.update(copy.deepcopy(first_scalars))
    listed = [{"start": run.start, "stop": run.stop, **scalars} for run, scalars in begun]
    state[_KEY] = {"version": _VERSION, "runs": listed}


def split_runs(runs: list[Run], places: list[Place], active: list[bool]) -> list[Run]:
    """Cover the vector with runs, each of which either takes this step or sits it out.

    `active` says for each place whether its parameter has a gradient.
    """
    if len(runs) == 1 and runs[0].is_whole(places[-1].end) and all(active):
        return [runs[0]._replace(active=True)]
    result: list[Run] = []
    remaining = iter(runs)
    run = next(remaining, None)
    for place, takes_step in zip(places, active):
        if place.start == place.end:
            continue
        # Find the old run that has this place. If none has, it has taken no step yet.
        while run and run.stop <= place.start:
            run = next(remaining, None)
        scalars = None
        if run and run.start <= place.start:
            scalars = run.scalars
        # Neighbours stay in one run if they have the same past and both do the same now.
        if result and result[-1].scalars is scalars and result[-1].active is takes_step:
            result[-1] = result[-1]._replace(stop=place.end)
        else:
            result.append(Run(place.start, place.end, scalars, takes_step))
    return result
