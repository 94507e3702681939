"""Making a stock optimizer treat a flat parameter as it would treat the parts.

A step pre-hook may replace the arguments of `step`, `self` among them. Ours passes a stand-in for
the optimizer, in which each flat parameter is replaced by the runs that have gradients. The real
optimizer is never rearranged, so a step that raises leaves it whole.
"""

import functools
import inspect
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, optim
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from .._errors import FreezableError, listing
from ._parameter import FlatParameter, broken_link, link_of, parts_of
from ._runs import Run, is_vector, read_runs, split_runs, write_runs

_ELEMENTWISE = (
    optim.SGD,
    optim.Adam,
    optim.AdamW,
    optim.Adadelta,
    optim.Adagrad,
    optim.Adamax,
    optim.ASGD,
    optim.NAdam,
    optim.RAdam,
    optim.RMSprop,
    optim.Rprop,
)
#: Unfused optimizers make a temporary for each operation. At this size they stay in the CPU cache.
_CHUNK = 1 << 18
_STEPS = "_freezable_steps"

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


@functools.cache
def _untraced(function: Callable[..., Any]) -> Any:
    """Keeps `function` out of a compiled `step`. As a decorator, it would import the compiler."""
    return torch.compiler.disable(function)  # type: ignore[no-untyped-call]


def watch_optimizers() -> None:
    before, after = _untraced(_before_step), _untraced(_after_step)

    def pre_hook(optimizer: optim.Optimizer, args: Any, kwargs: Any) -> Any:
        return before(optimizer, args, kwargs) if _holds_flat(optimizer) else None

    def post_hook(optimizer: optim.Optimizer, args: Any, kwargs: Any) -> None:
        if _holds_flat(optimizer):
            after(optimizer, args[0])

    register_optimizer_step_pre_hook(pre_hook)
    register_optimizer_step_post_hook(post_hook)


def _holds_flat(optimizer: optim.Optimizer) -> bool:
    groups = optimizer.param_groups
    # Not by type: the compiler takes a FlatParameter for a plain one, and would skip the hooks.
    return any(hasattr(param, "_flat_link") for group in groups for param in group["params"])


def _params(optimizer: optim.Optimizer) -> list[Tensor]:
    return [param for group in optimizer.param_groups for param in group["params"]]


def _flats(optimizer: optim.Optimizer) -> list[FlatParameter]:
    return [param for param in _params(optimizer) if type(param) is FlatParameter]


def _steps_like(optimizer: optim.Optimizer, *classes: type[optim.Optimizer]) -> bool:
    step = inspect.unwrap(type(optimizer).step)
    return any(step is inspect.unwrap(cls.step) for cls in classes)


def _before_step(
    optimizer: optim.Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Arguments:
    _check_links(optimizer)
    kwargs = dict(kwargs)
    closure: Callable[[], Any] | None = args[1] if len(args) > 1 else kwargs.pop("closure", None)
    if _steps_like(optimizer, optim.LBFGS):
        _check_nothing_frozen(optimizer)
        stand_in = optimizer
    elif _steps_like(optimizer, *_ELEMENTWISE) and not optimizer.defaults.get("differentiable"):
        stand_in = object.__new__(type(optimizer))
        vars(stand_in).update(vars(optimizer))
    else:
        raise FreezableError(
            f"{type(optimizer).__name__} is not one of torch's elementwise optimizers, so it may "
            "treat one vector differently from its parts. Give it model.parameters(), which stay "
            "linked to the flat parameter."
        )

    return (
        stand_in,
        functools.partial(_untraced(_run_closure), closure, optimizer, stand_in),
        *args[2:],
    ), kwargs


def _run_closure(
    closure: Callable[[], Any] | None, optimizer: optim.Optimizer, stand_in: optim.Optimizer
) -> Any:
    """Only after the user's closure is it known which parts have gradients."""
    loss = closure() if closure else None
    _check_left_out(optimizer)
    if stand_in is not optimizer:
        _fill(stand_in, optimizer)
    return loss


def _check_links(optimizer: optim.Optimizer) -> None:
    held = _params(optimizer)
    ids = set(map(id, held))
    for flat in _flats(optimizer):
        if problem := broken_link(flat):
            raise FreezableError(
                f"This flat parameter no longer trains its model: {problem}. Call flatten_params() "
                "again after such changes, and give the result to a new optimizer."
            )
        layout = link_of(flat).layout
        if not flat.requires_grad:
            raise FreezableError(
                "Switching off requires_grad on a flat parameter freezes nothing. Switch it on "
                "again, and call freeze() on the model."
            )
        if len(held) > 1 and not ids.isdisjoint(map(id, layout.params)):
            twice = [place.name for place, p in zip(layout.places, layout.params) if id(p) in ids]
            raise FreezableError(
                f"The optimizer holds {listing(twice)} both directly and in a flat parameter, so "
                "they would take each step twice. Give it one or the other."
            )


def _check_nothing_frozen(optimizer: optim.Optimizer) -> None:
    for flat in _flats(optimizer):
        layout = link_of(flat).layout
        if frozen := [
            place.name for place, p in zip(layout.places, layout.params) if not p.requires_grad
        ]:
            raise FreezableError(
                f"LBFGS would move the frozen {listing(frozen)} along its remembered directions. "
                "Flatten the trainable part alone, and give it to a new LBFGS."
            )


def _check_left_out(optimizer: optim.Optimizer) -> None:
    left_out = (item for flat in _flats(optimizer) for item in link_of(flat).layout.left_out())
    awake = [(name, p) for name, p in left_out if p.requires_grad and p.grad is not None]
    held = {id(part) for param in _params(optimizer) for part in parts_of(param)} if awake else ()
    if lacking := [name for name, param in awake if id(param) not in held]:
        raise FreezableError(
            f"{listing(lacking)} were frozen when the model was flattened, and now get gradients "
            "that this optimizer would never apply. Add them with optimizer.add_param_group(), or "
            "start from flatten_params(trainable_only=False). If another optimizer trains them, "
            "name them in flatten_params(exclude=...)."
        )


class _FlatStep:
    """One step of one flat parameter: the pieces that the optimizer sees, and their way back."""

    def __init__(self, flat: FlatParameter, state: dict[str, Any], chunked: bool) -> None:
        link = link_of(flat)
        self.flat, self.size = flat, link.layout.size
        self.runs = read_runs(state, self.size)
        #: For each piece: its run, where it starts, and its state.
        self.pieces: dict[Tensor, tuple[int, int, dict[str, Any]]] = {}
        grad = link.gradients.gather()
        if grad is None:
            return
        self.runs = split_runs(self.runs, link.layout.places, link.gradients.active)
        vectors = {name: value for name, value in state.items() if is_vector(value)}
        data, chunk = flat.detach(), _CHUNK if chunked else max(self.size, 1)
        for number, run in enumerate(self.runs):
            for start in range(run.start, run.stop, chunk) if run.active else ():
                part = slice(start, min(start + chunk, run.stop))
                piece, own = data[part], {}
                piece.grad = grad[part]
                if run.scalars is not None:
                    own = {name: vector[part] for name, vector in vectors.items()}
                    for name, value in run.scalars.items():
                        own[name] = value.clone() if isinstance(value, Tensor) else value
                self.pieces[piece] = (number, start, own)

    def write_back(self, state: dict[str, Any]) -> None:
        before = list(self.runs)
        for number, start, own in self.pieces.values():
            if not own:  # plain SGD keeps no state
                continue
            scalars = {name: value for name, value in own.items() if not is_vector(value)}
            self.runs[number] = Run(*before[number][:2], scalars, True)
            for name in own.keys() - scalars.keys():
                value = own.pop(name)
                if name not in state:
                    state[name] = value if len(value) == self.size else value.new_zeros(self.size)
                target = state[name][start : start + len(value)]
                if target.data_ptr() != value.data_ptr():  # made by this step, not a view of ours
                    target.copy_(value)
        write_runs(state, self.runs, self.size)


def _fill(stand_in: optim.Optimizer, optimizer: optim.Optimizer) -> None:
    steps = vars(stand_in)[_STEPS] = []
    stand_in.param_groups, stand_in.state = [], defaultdict(dict)
    for group in optimizer.param_groups:
        # Pieces on their first step go apart: fused SGD fails on a mix of old and new.
        old: list[Tensor] = []
        new: list[Tensor] = []
        for param in group["params"]:
            if type(param) is not FlatParameter:
                old.append(param)
                if param.grad is not None:
                    stand_in.state[param] = optimizer.state[param]
                continue
            chunked = param.is_cpu and not group.get("fused")
            steps.append(step := _FlatStep(param, optimizer.state.get(param, {}), chunked))
            for piece, (_, _, state) in step.pieces.items():
                (old if state else new).append(piece)
                stand_in.state[piece] = state
        stand_in.param_groups += [{**group, "params": params} for params in (old, new) if params]


def _after_step(optimizer: optim.Optimizer, stand_in: optim.Optimizer) -> None:
    for step in vars(stand_in).pop(_STEPS, ()):
        state = optimizer.state.get(step.flat, {})
        step.write_back(state)
        if state:
            optimizer.state[step.flat] = state
    for flat in _flats(optimizer):
        # Writes through the vector are invisible to autograd's check for stale saved tensors.
        moved = [param for param in link_of(flat).layout.params if param.grad is not None]
        torch.autograd.graph.increment_version(moved)
