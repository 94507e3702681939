"""Optimizer state for a vector whose parts do not all take every step.

A *run* is a stretch of the vector whose elements have taken the same steps. Tensors with one
value for each element, such as `exp_avg`, stay whole. Scalars, such as `step`, belong to a run.
While one run covers everything, `optimizer.state[flat]` is exactly what the optimizer would keep
by itself. Otherwise it has a copy of the first run's scalars, which optimizers expect on loading,
and also

    "freezable": {"version": 1, "runs": [{"start": 0, "stop": 96, "step": tensor(3.)}, ...]}

Elements outside all runs have taken no step yet. A *top-level* value is one that lies directly in
the state, outside "freezable". A *place* is where one parameter lies in the vector.
"""

import copy
from collections.abc import Iterator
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
    takes_step: bool

    def covers_all(self, size: int) -> bool:
        """Whether it covers all of a vector of this size."""
        return self.start == 0 and self.stop == size


def is_per_element(value: object) -> bool:
    """Whether a value in an optimizer's state has a number for each element, as `exp_avg` does."""
    return isinstance(value, Tensor) and value.dim() > 0


def read_runs(state: dict[str, Any], places: list[Place]) -> list[Run]:
    """The runs in a flat parameter's optimizer state. None of them has `takes_step` set yet."""
    size = places[-1].padded_stop
    _check_shapes(state, size)
    if not state:
        return []
    if _KEY in state:
        return _read_listed_runs(state, places)
    return [Run(0, size, scalars_in(state), takes_step=False)]


def scalars_in(state: dict[str, Any]) -> dict[str, Any]:
    """The values in an optimizer's state that are not per element, such as `step`."""
    return {name: value for name, value in state.items() if not is_per_element(value)}


def _check_shapes(state: dict[str, Any], size: int) -> None:
    """Refuse a state whose tensors are for a vector of another size."""
    for name, value in state.items():
        if is_per_element(value) and value.shape != (size,):
            raise FreezableError(
                f"The optimizer's {name!r} has shape {tuple(value.shape)}, but the flat parameter "
                f"has {size} elements. Flatten as the run that saved this state did: with the same "
                "arguments, and the same parameters frozen."
            )


def _read_listed_runs(state: dict[str, Any], places: list[Place]) -> list[Run]:
    """The runs that the state lists under "freezable". Raises if they do not fit `places`."""
    check_version("This optimizer state was saved", state[_KEY]["version"], _VERSION)
    listed = [dict(run) for run in state[_KEY].get("runs", ())]
    spans = [(run.get("start"), run.get("stop")) for run in listed]
    if not _spans_match_places(spans, places):
        raise FreezableError(
            "The optimizer's state has step counts for stretches of a flat parameter, and they do "
            "not fit this one's parameters. Flatten as the run that saved this state did. If you "
            "did, the state is damaged."
        )
    scalars_by_run = [_without_span(run) for run in listed]
    # `write_runs` left a copy of the first run's scalars at the top level, such as `state["step"]`.
    # Other code knows only that copy. So the copy decides which device the runs' scalars belong on,
    # and a value that other code has written over the copy applies to every run.
    for name in scalars_by_run[0].keys() & state.keys():
        _move_to_device_of_top_level(scalars_by_run, name, top_level=state[name])
        _spread_reset_to_runs(scalars_by_run, name, top_level=state[name])
    return [
        Run(run["start"], run["stop"], scalars, takes_step=False)
        for run, scalars in zip(listed, scalars_by_run)
    ]


def _without_span(listed_run: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in listed_run.items() if name not in ("start", "stop")}


def _spans_match_places(spans: list[tuple[Any, Any]], places: list[Place]) -> bool:
    """Whether the `(start, stop)` pairs are in order, and each covers whole parameters.

    An empty list of pairs does not match.
    """
    if not spans:
        return False
    edges = [edge for span in spans for edge in span]
    boundaries = {0, *(place.padded_stop for place in places)}
    if not boundaries.issuperset(edges):
        return False
    return edges == sorted(edges) and all(start != stop for start, stop in spans)


def _move_to_device_of_top_level(
    scalars_by_run: list[dict[str, Any]], name: str, top_level: Any
) -> None:
    """Move each run's scalar `name` to the device of `top_level`, which is `state[name]`.

    Unfused optimizers expect `step` on the CPU. So when Lightning 2.5 or later moves a state to the
    GPU, it skips `state["step"]`. But it does move each run's `step`, which we have to move back.
    """
    if not isinstance(top_level, Tensor):
        return
    for scalars in scalars_by_run:
        if isinstance(scalars[name], Tensor):
            scalars[name] = scalars[name].to(top_level.device)


def _spread_reset_to_runs(scalars_by_run: list[dict[str, Any]], name: str, top_level: Any) -> None:
    """If other code has overwritten `state[name]`, give its new value `top_level` to every run.

    Code that resets an optimizer knows nothing of runs, and writes only `state["step"]`, say. We
    left a copy of the first run's value there, so a difference between the two shows such a write.
    """
    was_reset = top_level != scalars_by_run[0][name]  # a tensor, if the scalars are tensors
    is_on_accelerator = isinstance(was_reset, Tensor) and not was_reset.is_cpu
    if is_on_accelerator:
        # `torch.where` decides on the device, whereas `if was_reset` would wait for the device.
        for scalars in scalars_by_run:
            scalars[name] = torch.where(was_reset, top_level, scalars[name])
    elif was_reset:
        for scalars in scalars_by_run:
            scalars[name] = copy.deepcopy(top_level)


def write_runs(state: dict[str, Any], runs: list[Run], size: int) -> None:
    """Store the runs' scalars in an optimizer's state, in the form that `read_runs` reads."""
    with_scalars = [(run, run.scalars) for run in runs if run.scalars is not None]
    state.pop(_KEY, None)
    if not with_scalars:
        return
    first_run, first_scalars = with_scalars[0]
    if first_run.covers_all(size):
        state.update(first_scalars)
        return
    # The top-level scalars are copies, so that `_spread_reset_to_runs` can notice a write to them.
    state.update(copy.deepcopy(first_scalars))
    listed = [{"start": run.start, "stop": run.stop, **scalars} for run, scalars in with_scalars]
    state[_KEY] = {"version": _VERSION, "runs": listed}


def split_runs(runs: list[Run], places: list[Place], has_gradient: list[bool]) -> list[Run]:
    """Cover the vector with runs, each of which either takes this step or sits it out.

    `runs` describe the steps so far. A place takes this step if its item in `has_gradient` is True.
    """
    is_one_run = len(runs) == 1 and runs[0].covers_all(places[-1].padded_stop)
    if is_one_run and all(has_gradient):  # the usual case, which needs no loop
        return [runs[0]._replace(takes_step=True)]
    result: list[Run] = []
    for place, scalars, takes_step in zip(places, _scalars_by_place(runs, places), has_gradient):
        if place.start == place.padded_stop:  # an empty parameter
            continue
        last = result[-1] if result else None
        # Neighbours have the same `scalars` object if they shared a run so far, or if neither has
        # taken a step. They then form one run, provided that both take this step or neither does.
        if last and last.scalars is scalars and last.takes_step is takes_step:
            result[-1] = last._replace(stop=place.padded_stop)
        else:
            result.append(Run(place.start, place.padded_stop, scalars, takes_step))
    return result


def _scalars_by_place(runs: list[Run], places: list[Place]) -> Iterator[dict[str, Any] | None]:
    """For each place, the scalars of the run that it lies in, or None if it has taken no step."""
    # Both lists are in the order of the vector, so one pass over each is enough.
    remaining = iter(runs)
    run = next(remaining, None)
    for place in places:
        while run and run.stop <= place.start:
            run = next(remaining, None)
        if run and run.start <= place.start:
            yield run.scalars
        else:
            yield None
