"""Making a stock optimizer treat a flat parameter as it would treat the parts.

For one step, each flat parameter is replaced by the runs of it that have gradients.
"""

import functools

import torch
from torch import Tensor, optim

from ..._errors import FreezableError, listing
from ..optim.groups import params_with_groups, trained_by
from ..optim.step import Planner, State, Step, add_planner, steps_like
from .parameter import FlatParameter, broken_link, link_of
from .runs import Run, is_vector, read_runs, split_runs, write_runs

#: Unfused optimizers make a temporary for each operation. At this size they stay in the CPU cache.
_CHUNK = 1 << 18


def _plan_step(step: Step) -> None:
    optimizer = step.optimizer
    if not _flats(optimizer):
        return
    _check_links(optimizer)
    step.when_ready.append(functools.partial(_check_left_out, optimizer))
    if steps_like(optimizer, optim.LBFGS):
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
    held = _params(optimizer)
    ids = set(map(id, held))
    for flat in _flats(optimizer):
        if problem := broken_link(flat):
            raise FreezableError(
                f"This flat parameter no longer trains its model: {problem}. Call flatten_params() "
                "again after such changes, and give the result to a new optimizer."
            )
        layout = link_of(flat).layout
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
    trained = trained_by(optimizer) if awake else {}
    if lacking := [name for name, param in awake if param not in trained]:
        raise FreezableError(
            f"{listing(lacking)} were frozen when the model was flattened, and now get gradients "
            "that this optimizer would never apply. Add them with optimizer.add_param_group(), or "
            "start from flatten_params(trainable_only=False). If another optimizer trains them, "
            "name them in flatten_params(exclude=...)."
        )


class _FlatStep:
    """One step of one flat parameter: the pieces that the optimizer sees, and their way back."""

    def __init__(self, flat: FlatParameter, state: State, chunked: bool) -> None:
        link = link_of(flat)
        self.flat, self.size = flat, link.layout.size
        self.runs = read_runs(state, link.layout.places)
        #: For each piece: its run, where it starts, and its state.
        self.pieces: dict[Tensor, tuple[int, int, State]] = {}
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

    def write_back(self, states: dict[Tensor, State]) -> None:
        state, before = states.get(self.flat, {}), list(self.runs)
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
        if state:
            states[self.flat] = state


def _cut_into_runs(step: Step) -> None:
    states = step.optimizer.state
    for param, group in params_with_groups(step.optimizer):
        if type(param) is FlatParameter:
            chunked = param.is_cpu and not group.get("fused")
            cut = _FlatStep(param, states.get(param, {}), chunked)
            step.pieces[param] = {piece: state for piece, (_, _, state) in cut.pieces.items()}
            step.when_done.append(functools.partial(cut.write_back, states))


def _tell_autograd(optimizer: optim.Optimizer) -> None:
    """Autograd does not see writes through the vector when it checks for stale saved tensors."""
    for flat in _flats(optimizer):
        moved = [param for param in link_of(flat).layout.params if param.grad is not None]
        torch.autograd.graph.increment_version(moved)


def _holds_flat(optimizer: optim.Optimizer) -> bool:
    for group in optimizer.param_groups:  # noqa: SIM110, as `any` would take longer
        if FlatParameter in map(type, group["params"]):
            return True
    return False


add_planner(Planner(_holds_flat, _plan_step))
