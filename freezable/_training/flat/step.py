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
from ..optim.groups import model_params_in_groups_of, params_with_groups
from ..optim.step import Planner, State, Step, add_planner, has_step_method_of, install_step_hook
from .parameter import FlatParameter, link_of, why_link_is_broken
from .runs import Run, is_per_element, read_runs, scalars_in, split_runs, write_runs

#: Unfused optimizers make a temporary for each operation. At this size they stay in the CPU cache.
_CPU_PIECE_SIZE = 1 << 18


def install_optimizer_hook() -> None:
    """From now on, call `_plan_step` before each step of an optimizer with a flat parameter."""
    add_planner(_PLANNER)
    install_step_hook()


def _plan_step(step: Step) -> None:
    """Refuse an optimizer that cannot step its flat parameters rightly, or plan how it will.

    The callbacks in `step.before_update` run after the closure, when the gradients are final.
    """
    optimizer = step.optimizer
    if not _flats_in(optimizer):
        return
    _check_links(optimizer)
    step.before_update.append(functools.partial(_check_no_gradient_is_ignored, optimizer))
    if has_step_method_of(optimizer, optim.LBFGS):
        # LBFGS joins all its parameters into one vector, so it steps a flat parameter uncut.
        _check_nothing_frozen_for_lbfgs(optimizer)
    elif step.is_elementwise():
        step.before_update.append(functools.partial(_substitute_pieces, step))
    else:
        raise FreezableError(
            f"{type(optimizer).__name__} is not one of torch's elementwise optimizers, so it may "
            "treat one vector differently from its parts. Give it model.parameters(), which stay "
            "linked to the flat parameter."
        )
    step.after_step.append(functools.partial(_mark_parts_as_written, optimizer))


def _params_in(optimizer: optim.Optimizer) -> list[Tensor]:
    return [param for param, _ in params_with_groups(optimizer)]


def _flats_in(optimizer: optim.Optimizer) -> list[FlatParameter]:
    return [param for param in _params_in(optimizer) if type(param) is FlatParameter]


def _check_links(optimizer: optim.Optimizer) -> None:
    """Raise if a flat parameter has lost its model, or the optimizer also has its parts."""
    params = _params_in(optimizer)
    ids = set(map(id, params))
    for flat in _flats_in(optimizer):
        problem = why_link_is_broken(flat)
        if problem:
            raise FreezableError(
                f"This flat parameter no longer trains its model: {problem}. Call flatten_params() "
                "again after such changes, and give the result to a new optimizer."
            )
        layout = link_of(flat).layout
        # Usually the optimizer holds only the flat parameter, and we can skip the search for parts.
        has_other_params = len(params) > 1
        if has_other_params and not ids.isdisjoint(map(id, layout.params)):
            twice = [name for name, param in layout.named_params() if id(param) in ids]
            raise FreezableError(
                f"The optimizer holds {listing(twice)} both directly and in a flat parameter, so "
                "they would take each step twice. Give it one or the other."
            )


def _check_nothing_frozen_for_lbfgs(optimizer: optim.Optimizer) -> None:
    for flat in _flats_in(optimizer):
        layout = link_of(flat).layout
        frozen = [name for name, param in layout.named_params() if not param.requires_grad]
        if frozen:
            raise FreezableError(
                f"LBFGS would move the frozen {listing(frozen)} along its remembered directions. "
                "Flatten the trainable part alone, and give it to a new LBFGS."
            )


def _check_no_gradient_is_ignored(optimizer: optim.Optimizer) -> None:
    """Raise if a parameter has a gradient that this optimizer would never apply.

    That happens if the parameter was left out of the vector as frozen, and is unfrozen later.
    """
    with_gradients = [
        (name, param)
        for flat in _flats_in(optimizer)
        for name, param in link_of(flat).layout.skipped_as_frozen()
        if param.requires_grad and param.grad is not None
    ]
    if not with_gradients:
        return
    trained = model_params_in_groups_of(optimizer)
    ignored = [name for name, param in with_gradients if param not in trained]
    if ignored:
        raise FreezableError(
            f"{listing(ignored)} were frozen when the model was flattened, and now get gradients "
            "that this optimizer would never apply. Add them with optimizer.add_param_group(), or "
            "start from flatten_params(trainable_only=False). If another optimizer trains them, "
            "name them in flatten_params(exclude=...)."
        )


class _Piece(NamedTuple):
    """A stretch of the vector that the optimizer steps as if it were a parameter."""

    #: A view of the vector, whose `grad` is a view of the vector's gradient.
    tensor: Tensor
    #: The optimizer's state for it.
    state: State
    #: Where it starts in the vector.
    start: int
    #: The index of the run that it lies in.
    run_index: int


class _FlatStep:
    """One step of one flat parameter: it cuts the pieces, and joins their states afterwards."""

    def __init__(self, flat: FlatParameter, flat_state: State, max_piece_size: int) -> None:
        link = link_of(flat)
        places = link.layout.places  # where each part lies in the vector
        self.flat = flat
        self.size = link.layout.size
        self.runs = read_runs(flat_state, places)
        self.pieces: list[_Piece] = []
        grad = link.gradients.gather_into_vector()  # None if no part has a gradient
        if grad is not None:
            part_has_gradient = link.gradients.had_gradient  # `gather_into_vector` updates this
            # Split the runs so that `takes_step` is set just for the parts that have gradients.
            self.runs = split_runs(self.runs, places, part_has_gradient)
            self.pieces = self._cut(grad, flat_state, max_piece_size)

    def _cut(self, grad: Tensor, flat_state: State, max_piece_size: int) -> list[_Piece]:
        """Make pieces of the runs that take this step."""
        per_element = {name: value for name, value in flat_state.items() if is_per_element(value)}
        data = self.flat.detach()
        pieces = []
        for run_index, run in enumerate(self.runs):
            if not run.takes_step:
                continue
            for start in range(run.start, run.stop, max_piece_size):
                span = slice(start, min(start + max_piece_size, run.stop))
                tensor = data[span]
                tensor.grad = grad[span]
                state = _state_of_piece(run, per_element, span)
                pieces.append(_Piece(tensor, state, start, run_index))
        return pieces

    def write_back(self, optimizer_state: dict[Tensor, State]) -> None:
        """Join the pieces' states into the flat parameter's entry in `optimizer.state`."""
        flat_state = optimizer_state.get(self.flat, {})
        for piece in self.pieces:
            if piece.state:  # SGD without momentum keeps none
                self._store_scalars(piece)
                self._move_per_element_state(piece, flat_state)
        write_runs(flat_state, self.runs, self.size)  # put each run's scalars into `flat_state`
        if flat_state:
            optimizer_state[self.flat] = flat_state

    def _store_scalars(self, piece: _Piece) -> None:
        """Store the piece's new scalars, such as `step`, in its run.

        All pieces of a run have equal scalars, so it does no harm that each overwrites the last.
        """
        run = self.runs[piece.run_index]
        scalars = scalars_in(piece.state)
        self.runs[piece.run_index] = Run(run.start, run.stop, scalars, takes_step=True)

    def _move_per_element_state(self, piece: _Piece, flat_state: State) -> None:
        """Move tensors such as `exp_avg` from the piece's state into the whole vector's state.

        In a run's first step the optimizer makes new tensors, each of which is freed once it is
        copied. In later steps it works on views of the whole vector's tensors, which need no copy.
        """
        names = [name for name, value in piece.state.items() if is_per_element(value)]
        for name in names:
            value = piece.state.pop(name)
            if name not in flat_state:
                piece_is_whole_vector = len(value) == self.size
                if piece_is_whole_vector:
                    flat_state[name] = value
                    continue
                flat_state[name] = value.new_zeros(self.size)
            target = flat_state[name][piece.start : piece.start + len(value)]
            is_already_in_place = target.data_ptr() == value.data_ptr()
            if not is_already_in_place:
                target.copy_(value)


def _state_of_piece(run: Run, per_element: dict[str, Tensor], span: slice) -> State:
    """The optimizer state for the slice `span` of the vector, which lies in `run`.

    It has views of the whole vector's `per_element` tensors, such as `exp_avg`, and copies of the
    run's scalars. It is empty on the run's first step.
    """
    if run.scalars is None:
        return {}
    state: State = {name: tensor[span] for name, tensor in per_element.items()}
    for name, value in run.scalars.items():
        # The optimizer adds 1 to each piece's `step` in place, so pieces must not share one tensor.
        state[name] = value.clone() if isinstance(value, Tensor) else value
    return state


def _substitute_pieces(step: Step) -> None:
    """Replace each flat parameter by pieces for this step, and join their states after it."""
    optimizer_state = step.optimizer.state
    for param, group in params_with_groups(step.optimizer):
        if type(param) is not FlatParameter:
            continue
        max_piece_size = _max_piece_size(param, is_fused=bool(group.get("fused")))
        flat_step = _FlatStep(param, optimizer_state.get(param, {}), max_piece_size)
        state_by_piece = {piece.tensor: piece.state for piece in flat_step.pieces}
        step.substitute(param, state_by_piece=state_by_piece)
        step.after_step.append(functools.partial(flat_step.write_back, optimizer_state))


def _max_piece_size(flat: FlatParameter, *, is_fused: bool) -> int:
    """The most elements that a piece may have. Only an unfused step on the CPU has a limit."""
    if flat.is_cpu and not is_fused:
        return _CPU_PIECE_SIZE
    return max(flat.numel(), 1)  # `range` refuses a step of 0


def _mark_parts_as_written(optimizer: optim.Optimizer) -> None:
    """Mark the parts as written to, so that autograd refuses a graph that saved their old values.

    Autograd does not see by itself that a write to the vector changes the parts.
    """
    for flat in _flats_in(optimizer):
        moved = [param for param in link_of(flat).layout.params if param.grad is not None]
        torch.autograd.graph.increment_version(moved)


def _has_flat(optimizer: optim.Optimizer) -> bool:
    for group in optimizer.param_groups:  # noqa: SIM110, as `any` would take longer
        if FlatParameter in map(type, group["params"]):
            return True
    return False


#: This planner runs first, so that it can refuse an optimizer before another planner has changed
#: the optimizer's state.
_PLANNER = Planner(_has_flat, _plan_step, order=-1)
