"""Making a stock optimizer treat a flat parameter as it would treat the parts.

An optimizer skips a parameter with no gradient, but it cannot skip a part of a vector: weight decay
and momentum would move a frozen part. So for one step, each flat parameter is replaced by the runs
of it that have gradients.

A *run* is a stretch of the vector whose elements have taken the same steps, and `runs` says how its
state is stored. A *piece* is a view of all or some of a run, which the optimizer steps as if it
were a parameter. A flat parameter's *link* connects it to the model's parameters, its *parts*.
"""

import functools
from typing import NamedTuple

import torch
from torch import Tensor, optim

from ..._errors import FreezableError, listing
from ..optim.groups import params_with_groups, trained_by
from ..optim.step import Planner, State, Step, steps_like
from .parameter import FlatParameter, broken_link, link_of
from .runs import Run, is_vector, read_runs, split_runs, write_runs

#: Unfused optimizers make a temporary for each operation. At this size they stay in the CPU cache.
_CHUNK = 1 << 18


def _plan_step(step: Step) -> None:
    """Refuse an optimizer that cannot step its flat parameters rightly, or plan how it will."""
    optimizer = step.optimizer
    if not _flats(optimizer):
        return
    _check_links(optimizer)
    step.when_ready.append(functools.partial(_check_left_out, optimizer))
    if steps_like(optimizer, optim.LBFGS):  # it treats its parameters as one vector anyway
        _check_nothing_frozen(optimizer)
    elif step.is_elementwise():
        step.when_ready.append(functools.partial(_cut_into_runs, step))
    else:
        raise FreezableError(
            f"{type(optimizer).__name__} is not one of torch's elementwise optimizers, so it may "
            "treat one vector differently from its parts. Give it model.parameters(), which stay "
            "linked to the flat parameter."
        )
    step.when_done.append(functools.partial(_tell_autograd, optimizer))


def _params(optimizer: optim.Optimizer) -> list[Tensor]:
    return [param for param, _ in params_with_groups(optimizer)]


def _flats(optimizer: optim.Optimizer) -> list[FlatParameter]:
    return [param for param in _params(optimizer) if type(param) is FlatParameter]


def _check_links(optimizer: optim.Optimizer) -> None:
    """Refuse a flat parameter that has lost its model, or whose parts the optimizer has too."""
    params = _params(optimizer)
    ids = set(map(id, params))
    for flat in _flats(optimizer):
        problem = broken_link(flat)
        if problem:
            raise FreezableError(
                f"This flat parameter no longer trains its model: {problem}. Call flatten_params() "
                "again after such changes, and give the result to a new optimizer."
            )
        layout = link_of(flat).layout
        if len(params) > 1 and not ids.isdisjoint(map(id, layout.params)):
            twice = [name for name, param in layout.named_params() if id(param) in ids]
            raise FreezableError(
                f"The optimizer holds {listing(twice)} both directly and in a flat parameter, so "
                "they would take each step twice. Give it one or the other."
            )


def _check_nothing_frozen(optimizer: optim.Optimizer) -> None:
    for flat in _flats(optimizer):
        layout = link_of(flat).layout
        frozen = [name for name, param in layout.named_params() if not param.requires_grad]
        if frozen:
            raise FreezableError(
                f"LBFGS would move the frozen {listing(frozen)} along its remembered directions. "
                "Flatten the trainable part alone, and give it to a new LBFGS."
            )


def _check_left_out(optimizer: optim.Optimizer) -> None:
    """Refuse to ignore the gradient of a parameter that was left out because it was frozen."""
    with_gradients = [
        (name, param)
        for flat in _flats(optimizer)
        for name, param in link_of(flat).layout.left_out()
        if param.requires_grad and param.grad is not None
    ]
    if not with_gradients:
        return
    trained = trained_by(optimizer)
    lacking = [name for name, param in with_gradients if param not in trained]
    if lacking:
        raise FreezableError(
            f"{listing(lacking)} were frozen when the model was flattened, and now get gradients "
            "that this optimizer would never apply. Add them with optimizer.add_param_group(), or "
            "start from flatten_params(trainable_only=False). If another optimizer trains them, "
            "name them in flatten_params(exclude=...)."
        )


class _Origin(NamedTuple):
    """Where a piece comes from, and the state with which the optimizer steps it."""

    run_number: int
    start: int
    state: State


class _FlatStep:
    """One step of one flat parameter: it cuts the pieces, and joins their states afterwards.

    `state` is the flat parameter's optimizer state. With `chunked`, no piece has more than `_CHUNK`
    elements.
    """

    def __init__(self, flat: FlatParameter, state: State, chunked: bool) -> None:
        link = link_of(flat)
        self.flat = flat
        self.size = link.layout.size
        self.runs = read_runs(state, link.layout.places)
        self.pieces: dict[Tensor, _Origin] = {}
        # This also updates `active`, which says for each part whether it has a gradient.
        grad = link.gradients.gather()
        if grad is not None:
            self.runs = split_runs(self.runs, link.layout.places, link.gradients.active)
            piece_size = _CHUNK if chunked else max(self.size, 1)
            self._cut(grad, state, piece_size)

    def _cut(self, grad: Tensor, state: State, piece_size: int) -> None:
        """Make pieces of the runs that take this step. Each is a view, as is its gradient."""
        vectors = {name: value for name, value in state.items() if is_vector(value)}
        data = self.flat.detach()
        for number, run in enumerate(self.runs):
            if not run.active:
                continue
            for start in range(run.start, run.stop, piece_size):
                part = slice(start, min(start + piece_size, run.stop))
                piece = data[part]
                piece.grad = grad[part]
                self.pieces[piece] = _Origin(number, start, _state_of_piece(run, vectors, part))

    def write_back(self, states: dict[Tensor, State]) -> None:
        """Join the pieces' states into the flat parameter's entry in `optimizer.state`."""
        state = states.get(self.flat, {})
        for number, start, piece_state in self.pieces.values():
            if not piece_state:  # plain SGD keeps no state
                continue
            scalars = {name: value for name, value in piece_state.items() if not is_vector(value)}
            run = self.runs[number]
            self.runs[number] = Run(run.start, run.stop, scalars, active=True)
            for name in piece_state.keys() - scalars.keys():
                value = piece_state.pop(name)
                # The first step to make this vector. A piece that covers it all can serve as it is.
                if name not in state:
                    is_whole = len(value) == self.size
                    state[name] = value if is_whole else value.new_zeros(self.size)
                target = state[name][start : start + len(value)]
                if target.data_ptr() != value.data_ptr():  # made by this step, not a view of ours
                    target.copy_(value)
        write_runs(state, self.runs, self.size)
        if state:
            states[self.flat] = state


def _state_of_piece(run: Run, vectors: dict[str, Tensor], part: slice) -> State:
    """The optimizer state for the slice `part` of the vector, which lies in `run`.

    It has views of `vectors`, the state's tensors with a value for each element, and copies of the
    run's scalars. It is empty on the run's first step.
    """
    if run.scalars is None:
        return {}
    state: State = {name: vector[part] for name, vector in vectors.items()}
    for name, value in run.scalars.items():
        # The optimizer adds to `step` in place, once for each piece.
        state[name] = value.clone() if isinstance(value, Tensor) else value
    return state


def _cut_into_runs(step: Step) -> None:
    """Replace each flat parameter by pieces for this step, and join their states after it."""
    states = step.optimizer.state
    for param, group in params_with_groups(step.optimizer):
        if type(param) is FlatParameter:
            chunked = param.is_cpu and not group.get("fused")
            cut = _FlatStep(param, states.get(param, {}), chunked)
            step.pieces[param] = {piece: origin.state for piece, origin in cut.pieces.items()}
            step.when_done.append(functools.partial(cut.write_back, states))


def _tell_autograd(optimizer: optim.Optimizer) -> None:
    """Mark the parts as written to, so that autograd refuses a graph that saved their old values.

    It does not see the writes that go through the vector.
    """
    for flat in _flats(optimizer):
        moved = [param for param in link_of(flat).layout.params if param.grad is not None]
        torch.autograd.graph.increment_version(moved)


def _has_flat(optimizer: optim.Optimizer) -> bool:
    for group in optimizer.param_groups:  # noqa: SIM110, as `any` would take longer
        if FlatParameter in map(type, group["params"]):
            return True
    return False


#: It comes first, so that an optimizer is refused before another planner has changed its state.
PLANNER = Planner(_has_flat, _plan_step, order=-1)
