"""Optimizers: their parameter groups, and what happens around their steps."""

from ._groups import param_groups
from ._layer_decay import layer_decay
from ._step import Planner, State, Step, add_planner, steps_like, watch_steps

__all__ = [
    "Planner",
    "State",
    "Step",
    "add_planner",
    "layer_decay",
    "param_groups",
    "steps_like",
    "watch_steps",
]
