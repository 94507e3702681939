"""`Rotation`: layers that take turns to train, and keep nothing between their turns.

Gradients and optimizer state take several times the memory of the weights. Freezing a layer drops
only its gradient, so a rotation also drops the layer's optimizer state and its float32 weights. It
refuses optimizers and engines under which dropping them would free nothing.

A *turn* is the run of epochs or steps for which some layers train. In a *round*, each layer has one
turn.

`trains_outside_as_frozen(param)` is the parameter's `requires_grad`, ignoring the temporary freezes
of any open `with as_frozen()` blocks.
"""

import math
import random
from collections.abc import Iterable
from typing import Any, Literal, TypeAlias
from weakref import WeakKeyDictionary

from torch import Tensor, nn, optim
from torch.optim import Optimizer

from .._core.record import trains_outside_as_frozen
from .._core.transaction import transaction
from .._errors import FreezableError, check_type, listing, warn
from .._memory.precision.casts import fsdp_or_other_engine_of
from .._memory.precision.upcast import round_stochastically_to_half
from .._selectors import Selector, find_layers, parse
from .._torch.extension_points import extension_point
from .._torch.paths import Paths
from .._torch.tree import Tree, check_module, unwrap
from .._training.distributed.ddp import leave_out_of_next_ddp_reducer
from .._training.flat.parameter import params_in_flat_vectors
from .._training.optim.elsewhere import maybe_trained_outside_groups
from .._training.optim.groups import model_params_in_groups_of, with_wrapped_optimizers
from .._training.optim.keep_still import install_step_guard_for_frozen
from .stages import (
    FreezeSchedule,
    checked_position,
    last_applied_selectors,
    unfreeze_all_stages,
    unfreeze_only,
)

#: The layers that take turns, each with those of its parameters that train in its turn.
Layers: TypeAlias = dict[nn.Module, list[nn.Parameter]]
_ORDERS = ("ascending", "descending", "random")


class Rotation:
    """Train every layer in the memory of one, by letting the layers take turns.

    >>> rotation = freezable.Rotation("encoder", every=50, order="descending", always="head")
    >>> optimizer = torch.optim.AdamW(model.parameters())
    >>> for step in range(150):
    ...     if rotation.apply(model, step, optimizer):
    ...         print(step, model.num_trainable)
    0 34
    50 58
    100 34

    In each round, every layer has one turn. When that ends, the layer's optimizer state is dropped.
    Under `upcast_trainable` it also returns to half precision, rounded without bias.

    There is nothing to save. To resume, apply the last position that ran, call `upcast_trainable`
    if you use it, and then load the model and the optimizer. Both callbacks take a rotation as
    their stages, and do this themselves.

    Args:
        layers: One module, whose children are the layers, or several, which are the layers
            themselves. A `ModuleList` among them stands for its children. Those with nothing to
            train get no turn.
        every: How many epochs or steps a turn lasts. A run needs at least one whole round, or some
            layers never train. A round takes `every * ceil(number of layers / count)`.
        count: How many layers train at a time. The last turn of a round takes those that are left.
            Raise it, or lower `every`, if the run is too short for one whole round.
        order: The order of the turns. A random one is drawn anew for each round.
        seed: Decides the random orders. No other random state is read or changed.
        always: What trains in every turn.
        exclude: What stays frozen in every turn.
        eval: Which frozen modules to keep in eval mode. `freeze` explains the default, None.
        partial: With False, what a turn selects trains even if it was switched off by hand or
            frozen by another call. See `train_only`.
    """

    def __init__(
        self,
        layers: Selector,
        *,
        every: int,
        count: int = 1,
        order: Literal["ascending", "descending", "random"] = "random",
        seed: int = 0,
        always: Selector | None = (),
        exclude: Selector | None = (),
        eval: bool | Selector | None = None,
        partial: bool = True,
    ) -> None:
        check_type("seed", seed, int)
        for name, value in (("every", every), ("count", count)):
            check_type(name, value, int)
            if value < 1:
                raise FreezableError(f"`{name}` must be at least 1, but it is {value}.")
        if order not in _ORDERS:
            raise FreezableError(f"`order` must be one of {listing(_ORDERS)}, not {order!r}.")
        self._every = every
        self._count = count
        self._order = order
        self._seed = seed
        self._layers = parse(layers)
        self._always = [] if always is None else parse(always)
        #: The schedule that does the freezing for us. Its only stage has all the layers and
        #: `always`. For each turn, `unfreeze_only` narrows that to the turn's layers and `always`.
        self._schedule = FreezeSchedule(
            {0: self._layers + self._always}, exclude=exclude, eval=eval, partial=partial
        )
        #: For each model, its layers, which the first `apply` finds.
        self._found: WeakKeyDictionary[nn.Module, Layers] = WeakKeyDictionary()

    def apply(
        self, module: nn.Module, position: int, optimizer: Optimizer | Iterable[Optimizer]
    ) -> bool:
        """Make the turn at this position the only part that trains, and say if that is a change.

        >>> rotation = freezable.Rotation("encoder", every=2, order="ascending")
        >>> optimizer = torch.optim.AdamW(model.parameters())
        >>> [rotation.apply(model, step, optimizer) for step in range(4)]
        [True, False, True, False]

        Call it before the forward pass.

        Args:
            module: The model.
            position: The number of the current epoch or step, counted from 0.
            optimizer: It must have the parameters of every layer. If several optimizers share
                them, pass a list.

        Returns:
            True on the first call for this model, and whenever what is frozen has changed.
        """
        check_module(module)
        module = unwrap(module)
        turn = checked_position(position) // self._every
        optimizers = list(optimizer) if isinstance(optimizer, Iterable) else [optimizer]
        for one in optimizers:
            check_type("optimizer", one, Optimizer)
        return self._begin_turn(module, turn, optimizers)

    @transaction
    def _begin_turn(self, module: nn.Module, turn: int, optimizers: list[Optimizer]) -> bool:
        """Unfreeze this turn's layers, and freeze the other layers and free their memory.

        The result is that of `apply`. Nothing is done if the previous call chose the same layers.
        """
        previous_selectors = last_applied_selectors(self._schedule, module)
        # Our trainer callbacks make the schedule forget its selectors as each run begins. So the
        # first call of a second run counts as a first call too, and prepares the model anew.
        is_first_call = previous_selectors is None
        if is_first_call:
            self._found[module] = self._prepare_model(module, optimizers)
        layers = self._found[module]
        selectors = self._selectors_for(turn, layers)
        if previous_selectors is not None and _are_same_objects(selectors, previous_selectors):
            return False

        params = [param for layer_params in layers.values() for param in layer_params]
        _check_can_free(params, optimizers)  # the model may have been sharded since the first call
        has_changed = unfreeze_only(self._schedule, module, selectors)
        # Free the memory last. If a step raises, `@transaction` undoes the freezes, but it cannot
        # bring back freed memory. Freeing also rounds upcast weights to half precision at random.
        # The seed is the previous turn's number, so that a resumed run rounds in the same way.
        _free_frozen(module, params, optimizers, rounding_seed=turn - 1)
        return has_changed

    def _selectors_for(self, turn: int, layers: Layers) -> list[Any]:
        """Selectors for all that trains in this turn. Each layer serves as its own selector."""
        return [*self._layers_in(turn, list(layers)), *self._always]

    def _prepare_model(self, module: nn.Module, optimizers: list[Optimizer]) -> Layers:
        """Unfreeze all that any turn trains, check it, and return the layers that get a turn."""
        paths = Paths.of_tree(Tree(module))  # numbers the model's modules and parameters
        layers = [paths.objects[i] for i in find_layers(paths, self._layers, caller="Rotation")]
        _check_can_free([param for layer in layers for param in layer.parameters()], optimizers)
        unfreeze_all_stages(self._schedule, module)
        _check_optimizers_have(paths.tensors(), optimizers)
        # Frozen layers stay in the optimizer, and some optimizers apply weight decay even where
        # there is no gradient. The guard discards such writes to frozen parameters.
        install_step_guard_for_frozen(module.modules())

        # A parameter that is still frozen now, for example through `exclude`, trains in no turn.
        trainable_layers = _with_trainable_params(layers)
        if not trainable_layers:
            raise FreezableError(
                "The Rotation would leave nothing trainable in its layers. Check `exclude`, or "
                "pass partial=False to train them whatever has stopped them."
            )
        return trainable_layers

    def _layers_in(self, turn: int, layers: list[nn.Module]) -> list[nn.Module]:
        """The layers that train in this turn, in the order of `layers`."""
        turns_per_round = math.ceil(len(layers) / self._count)
        round_number, turn_in_round = divmod(turn, turns_per_round)
        first = turn_in_round * self._count
        chosen = self._order_in(round_number, layers)[first : first + self._count]
        return sorted(chosen, key=layers.index)

    def _order_in(self, round_number: int, layers: list[nn.Module]) -> list[nn.Module]:
        """The layers in the order in which they get their turns in this round."""
        if self._order == "ascending":
            return layers
        if self._order == "descending":
            return layers[::-1]
        # Sort by random keys, since Python promises the same results in every version for `random`,
        # but not for `shuffle`.
        generator = random.Random(f"{self._seed} {round_number}")
        return sorted(layers, key=lambda _: generator.random())

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_found": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _found=WeakKeyDictionary())


def _are_same_objects(first: list[Any], second: list[Any]) -> bool:
    """Compare two lists by identity, since a selector may be a tensor, whose `==` gives no bool."""
    return list(map(id, first)) == list(map(id, second))


def _with_trainable_params(layers: list[nn.Module]) -> Layers:
    """Those of the layers that have trainable parameters, each with those parameters."""
    trainable: Layers = {}
    for layer in layers:
        params = [param for param in layer.parameters() if trains_outside_as_frozen(param)]
        if params:
            trainable[layer] = params
    return trainable


def _free_frozen(
    module: nn.Module,
    layer_params: list[nn.Parameter],
    optimizers: list[Optimizer],
    *,
    rounding_seed: int,
) -> None:
    """Drop the frozen layers' optimizer state and float32 values, and have DDP's buckets shrink.

    `layer_params` are the parameters of all the layers that take turns. Upcast values go back to
    half precision by stochastic rounding, with `rounding_seed`.
    """
    # Free all the frozen layers. It would not do to remember the previous turn's layers and free
    # only those, since a resumed run starts with no memory of a previous turn.
    waiting = {param for param in layer_params if not trains_outside_as_frozen(param)}
    for optimizer in with_wrapped_optimizers(optimizers):
        for param in waiting:
            optimizer.state.pop(param, None)
    round_stochastically_to_half(module, waiting, seed=rounding_seed)

    # We rebuild DDP's reducer, which owns the buckets, when what trains has changed. Under
    # `find_unused_parameters`, the new reducer would have room for every parameter that has ever
    # trained. So leave out all that are frozen now, whether or not they are in a layer.
    frozen_in_model = [
        param for param in module.parameters() if not trains_outside_as_frozen(param)
    ]
    leave_out_of_next_ddp_reducer(frozen_in_model)


def schedule_of_all_turns(rotation: Rotation) -> FreezeSchedule:
    """The rotation's inner schedule, whose only stage is all that trains in any turn."""
    return rotation._schedule


def warn_if_round_outlasts_run(
    rotation: Rotation, module: nn.Module, run_length: float, unit: str
) -> None:
    """Warn if a run ends before the turn of some layer has begun.

    `run_length` counts in `unit`, which is "epoch" or "step". It is infinite if it is not known.
    """
    layer_count = len(rotation._found[module])
    turn_length, layers_per_turn = rotation._every, rotation._count
    turns_per_round = math.ceil(layer_count / layers_per_turn)
    last_turn_begins = (turns_per_round - 1) * turn_length
    if run_length > last_turn_begins:
        return
    if run_length < 1:  # such a run trains nothing anyway
        return
    run_length = int(run_length)
    layers_reached = math.ceil(run_length / turn_length) * layers_per_turn
    if run_length >= turns_per_round:  # shorter turns are enough
        remedy = f"every={run_length // turns_per_round}"
    else:
        remedy = f"every=1 and count={math.ceil(layer_count / run_length)}"
    warn(
        f"A round of this Rotation takes {turns_per_round * turn_length} {unit}s, but the run has "
        f"{run_length}, so only {layers_reached} of its {layer_count} layers will train. For a "
        f"whole round, pass {remedy}."
    )


def _check_optimizers_have(params: dict[str, nn.Parameter], optimizers: list[Optimizer]) -> None:
    """Raise unless the optimizers themselves step every parameter that is trainable now."""
    optimized = model_params_in_groups_of(*optimizers)
    missing = {
        name: p for name, p in params.items() if trains_outside_as_frozen(p) and p not in optimized
    }
    if not missing:
        return
    # Some optimizers step parameters that are not in their groups. A rotation cannot use such an
    # optimizer either, but the remedy differs.
    elsewhere = maybe_trained_outside_groups(set(params.values()), optimizers)
    if not elsewhere.isdisjoint(missing.values()):
        raise FreezableError(
            "A Rotation cannot free the state of an optimizer that steps during the backward pass "
            "or steps copies of the parameters, as layer-wise GaLore does. Use an ordinary one, "
            "such as optim='galore_adamw' in place of 'galore_adamw_layerwise', or a "
            "FreezeSchedule."
        )
    raise FreezableError(
        f"The Rotation trains {listing(missing)}, but the optimizer does not have them. Build it "
        "from model.parameters(), which includes what is frozen for now, or leave them out with "
        "exclude=."
    )


@extension_point
def why_state_cannot_be_freed(optimizer: Optimizer) -> str | None:
    """Why dropping one parameter's state from this optimizer would not free it, or None.

    The text goes on from "..., which" in an error message, and ends with a remedy. The integrations
    of bitsandbytes and torchao add their paged and offloading optimizers.
    """
    if isinstance(optimizer, optim.Adagrad | optim.LBFGS):
        return "makes its state for all parameters at once. Use an optimizer such as AdamW or SGD."
    return None


def _check_can_free(params: list[nn.Parameter], optimizers: list[Optimizer]) -> None:
    """Raise if the memory that these parameters take for training cannot be freed by layer."""
    for param in params:
        engine = fsdp_or_other_engine_of(param)  # such as FSDP or DeepSpeed
        if engine:
            raise FreezableError(
                f"A Rotation cannot free what {engine.name} keeps for a layer. Use "
                "DistributedDataParallel, or a FreezeSchedule."
            )
    in_flat_vectors: set[Tensor] = set(params_in_flat_vectors())
    if not in_flat_vectors.isdisjoint(params):
        raise FreezableError(
            "A Rotation cannot free one layer's part of a flat vector and of its optimizer state. "
            "Do without flatten_params(), or use a FreezeSchedule."
        )
    for optimizer in with_wrapped_optimizers(optimizers):
        why = why_state_cannot_be_freed(optimizer)
        if why:
            raise FreezableError(f"A Rotation cannot use {type(optimizer).__name__}, which {why}")
