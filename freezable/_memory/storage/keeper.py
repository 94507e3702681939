"""Following the freeze: when a parameter leaves the device, and when it comes back.

A parameter that has left is *stored*: its exact values lie in host memory or in a file. It comes
back as soon as it is unfrozen, before an upcast or anything else looks at it.

A parameter leaves at the next forward pass, and not at the freeze, for two reasons. A rotating
schedule may have yet to round the parameter to half precision. And a parameter that is unfrozen
again before that pass need not be written out at all.

A schedule unfreezes its stages *for setup*, only to check them and to fill the optimizer. Such an
unfreeze brings nothing back.
"""

import dataclasses
import functools
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from ..._core.listeners import Change, listen_first
from ..._core.record import trains_outside_as_frozen
from ..._errors import FreezableError
from ..._torch.overrides import Override
from ..._torch.private.autograd import in_backward
from ..._torch.private.modules import CONVERT_METHOD, LOAD_METHOD, REPLICATE
from ..._torch.private.subclasses import SAVE_METHOD, install_data_assignment_check
from ..._torch.tensors import engine_that_took_over, is_quantised, pairs_sharing_memory
from ..._torch.tree import Slot, Tree, own_buffers, own_parameters, without_none
from ..._training.distributed.ddp import leave_out_of_next_ddp_reducer
from ..._training.flat.parameter import params_in_flat_vectors
from ..cache.extension_points import lossy_copy_name
from ..setup_unfreeze import is_unfreeze_for_setup
from .tensor import (
    StoredTensor,
    bring_back_to_device,
    can_store,
    check_assignment,
    store_off_device,
    stored_weight_of,
)
from .views import expose_values_for_writing
from .weight import Policy

_keepers: weakref.WeakSet["Keeper"] = weakref.WeakSet()


@dataclasses.dataclass
class _Place:
    """The module and the name under which to find a selected parameter.

    It has no reference to the parameter, which would keep a replaced parameter in memory.
    """

    owner: Callable[[], nn.Module | None]
    name: str
    #: Tells the parameter from a tensor that `functional_call` or FSDP2 puts here for a while.
    param_id: int

    def find(self) -> Tensor | None:
        owner = self.owner()
        return None if owner is None else own_parameters(owner).get(self.name)


class Keeper:
    """Stores some parameters of one model while they are frozen. It holds the model only weakly."""

    def __init__(self, tree: Tree, slots: list[Slot], policy: Policy) -> None:
        _set_up_once()
        self.policy = policy
        self.root = weakref.ref(tree.root)
        #: The places whose parameters may be stored.
        self._storable_places: list[_Place] = []
        #: All the selected places, including those whose parameters have proved unfit to store.
        self._places_by_owner: weakref.WeakKeyDictionary[nn.Module, list[_Place]]
        self._places_by_owner = weakref.WeakKeyDictionary()
        for owner, name, param in slots:
            place = _Place(weakref.ref(owner), name, id(param))
            self._storable_places.append(place)
            self._places_by_owner.setdefault(owner, []).append(place)
        self._lock = threading.RLock()
        self._overrides: list[Override] = []
        _keepers.add(self)

    def attach(self, tree: Tree) -> None:
        """Install the overrides that tell this keeper of forward passes, saves, loads and casts."""
        self._override_forwards(tree)
        for owner in self._places_by_owner:
            self._override_owner_methods(owner)
        self._override_root_methods(tree.root)

    def _override_forwards(self, tree: Tree) -> None:
        """Override `forward` on each module that has a selected parameter, and on its ancestors.

        The overrides tell us when a forward pass begins and ends. An ancestor needs one too,
        because its `forward` may use a child's weight without calling the child.

        Forward hooks would miss a direct call of `forward`, and the end of a call on Ctrl-C.
        """
        for module in tree.with_ancestors(self._places_by_owner):
            if _has_forward(module):
                self._install(Override(module, "forward", self._forward))

    def _override_owner_methods(self, owner: nn.Module) -> None:
        """Intercept saving, scripting, loading and `to()` on a module with a selected parameter."""
        self._install(Override(owner, SAVE_METHOD, _save_to_state_dict))
        self._install(Override(owner, "__prepare_scriptable__", _refuse_compiling))
        self._install(Override(owner, LOAD_METHOD, self._run_and_follow_replacements))
        self._install(Override(owner, CONVERT_METHOD, self._run_and_follow_replacements))

    def _override_root_methods(self, root: nn.Module) -> None:
        """Intercept `to()` and `DataParallel` on the model.

        If the model owns a selected parameter itself, `to()` gets two overrides, and both run.
        """
        self._install(Override(root, CONVERT_METHOD, self._store_then_convert))
        self._install(Override(root, REPLICATE, _refuse_replicas))

    def _install(self, override: Override) -> None:
        self._overrides.append(override)
        override.install(override.module_ref())

    def end(self) -> None:
        """Bring everything back, and leave the model. If memory runs out, this can be repeated."""
        with self._lock:
            for param in self.stored_params():
                bring_back_to_device(param)
            self._storable_places.clear()
            self._places_by_owner.clear()
            while self._overrides:
                self._overrides.pop().remove_if_alive()

    def selected_params(self) -> set[Tensor]:
        """The selected parameters, whether or not they are stored just now."""
        found = (place.find() for places in self._places_by_owner.values() for place in places)
        return {param for param in found if param is not None}

    def stored_params(self) -> list[StoredTensor]:
        """The parameters that this keeper has stored.

        This looks at all the model's parameters, since `parametrize` and `prune` move them.
        """
        params = (param for _, _, param in self._tree().slots)
        stored = dict.fromkeys(param for param in params if isinstance(param, StoredTensor))
        return [param for param in stored if _policy_of(param) is self.policy]

    def _tree(self) -> Tree:
        """The modules to search: the model if it still exists, and the parameters' owners.

        The owners may have outlived the model, as when adapters are merged.
        """
        modules = list(self._places_by_owner)
        root = self.root()
        if root is not None:
            modules.append(root)
        return Tree(nn.ModuleList(modules))

    def store_frozen(self) -> None:
        """Store each selected parameter that is frozen and is still on the device.

        A parameter that proves unfit, because it shares memory for example, is never tried again.
        """
        with self._lock:
            candidates = dict.fromkeys(self._frozen_but_on_device())
            if not candidates:
                return
            unfit = self._unfit_to_store(candidates)
            self._give_up_storing(unfit)
            for param in candidates:
                if param not in unfit:
                    store_off_device(param, self.policy)

    def _give_up_storing(self, unfit: set[Tensor]) -> None:
        """Forget these parameters' places, so that each forward pass need not check them again."""
        self._storable_places = [
            place for place in self._storable_places if place.find() not in unfit
        ]

    def _frozen_but_on_device(self) -> Iterable[Tensor]:
        """The selected parameters that are frozen and could be stored, but are not yet."""
        for place in self._storable_places:
            param = place.find()
            if param is None or isinstance(param, StoredTensor):
                continue
            # Another tensor has taken the selected parameter's place, as under `functional_call` or
            # FSDP2. The user did not select that tensor, so leave it on the device.
            if id(param) != place.param_id:
                continue
            if not trains_outside_as_frozen(param) and can_store(param, self.policy):
                yield param

    def _unfit_to_store(self, params: Iterable[Tensor]) -> set[Tensor]:
        """The tensors that must stay on the device.

        The result has each of `params` that is quantised, or of which an engine such as DeepSpeed
        keeps its own copy. It also has all tensors that share memory, even those not in `params`.
        """
        unfit = _tensors_sharing_memory(self._tree())
        # A `FlatParameter` joins parameters into one vector, whose memory they then share.
        unfit.update(params_in_flat_vectors())
        unfit.update(
            param for param in params if engine_that_took_over(param) or is_quantised(param)
        )
        return unfit

    def _forward(self, module: nn.Module, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Run a module's `forward`, and meanwhile count this thread as being in a forward pass.

        The outermost `forward` first stores what is frozen, and brings back what will train.

        The count is `forward_depth`, and stored weights read it. Under `compress_frozen`, a weight
        may use its low-precision copy during a forward pass, but not when the user merges an
        adapter into it between passes.
        """
        has_ended = not self._overrides
        if has_ended:  # another library's wrapper around `forward` may still call this after `end`
            return original(*args, **kwargs)
        is_tracing = torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
        if torch.compiler.is_compiling() or is_tracing:
            _refuse_from_outside_the_compiler()
        pass_state = self.policy.pass_state
        depth = pass_state.forward_depth
        # In a backward pass, checkpointing calls single layers again. Such a call begins no pass.
        if depth == 0 and not in_backward():
            self._begin_pass()
        try:
            pass_state.forward_depth = depth + 1
            return original(*args, **kwargs)
        finally:
            pass_state.forward_depth = depth

    def _begin_pass(self) -> None:
        """Store what has been frozen since the last pass, and bring back what will train."""
        self.store_frozen()
        if torch.is_grad_enabled():  # a pass under `no_grad` trains nothing
            self._bring_back_trainable()

    def _bring_back_trainable(self) -> None:
        """Bring back what is stored though it requires a gradient, as after a schedule's setup."""
        for place in self._storable_places:
            param = place.find()
            if isinstance(param, StoredTensor) and param.requires_grad:
                bring_back_to_device(param)

    def _store_then_convert(
        self, module: nn.Module, original: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        """Store what is frozen before `to()` runs, so that it is not moved to a device whole."""
        self.store_frozen()
        return original(*args, **kwargs)

    def _run_and_follow_replacements(
        self, owner: nn.Module, original: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        """Run a load or a conversion, and then note the `id` of the parameter in each place.

        `to_empty` and a load with `assign=True` put new parameters in the old ones' places.
        """
        result = original(*args, **kwargs)
        for place in self._places_by_owner.get(owner, ()):
            place.param_id = id(place.find())
        return result


def _has_forward(module: nn.Module) -> bool:
    """Whether a module or its class defines `forward`. A `ModuleList` does not, for example."""
    return vars(module).get("forward", type(module).forward) is not nn.Module.forward


def _tensors_sharing_memory(tree: Tree) -> set[Tensor]:
    """The parameters and buffers whose memory overlaps another's. Stored tensors are ignored."""
    tensors: list[Tensor] = list(tree.params)
    for module in tree.modules:
        tensors.extend(without_none(own_buffers(module)).values())
    plain = [tensor for tensor in tensors if not isinstance(tensor, StoredTensor)]
    return {tensor for pair in pairs_sharing_memory(plain) for tensor in pair}


def _policy_of(param: Tensor) -> Policy | None:
    weight = stored_weight_of(param)
    return None if weight is None else weight.policy


def _save_to_state_dict(
    owner: nn.Module, original: Any, /, destination: dict[str, Any], prefix: str, keep_vars: bool
) -> None:
    """Save as usual, but with a plain tensor in place of each stored tensor.

    The plain tensor shares the memory of the weight's values on the host. So it takes no memory on
    the device, and a write to the state dict changes the weight, as it does in any other model.
    """
    original(destination, prefix, keep_vars)
    if keep_vars:  # the caller has asked for the parameters themselves
        return
    for name in own_parameters(owner):
        saved = destination.get(prefix + name)
        if isinstance(saved, StoredTensor):
            destination[prefix + name] = expose_values_for_writing(saved)


def _refuse_compiling(*_: object) -> NoReturn:
    raise FreezableError(
        "A module cannot be compiled or exported under compress_frozen or offload_frozen. Run it "
        "eagerly, leave the part that you compile out with exclude=, or call the handle's remove()."
    )


def _refuse_from_outside_the_compiler() -> None:
    """Raise the error of `_refuse_compiling` from code that `torch.compile` is tracing.

    If traced code raises, the compiler swallows the error and runs that code eagerly, where
    `is_compiling()` is false. So we raise in a function that the compiler is told not to trace. The
    compiler really calls that function, and the error reaches the user.
    """
    torch.compiler.disable(_refuse_compiling)()  # type: ignore[no-untyped-call]


def _refuse_replicas(module: nn.Module, original: Any) -> NoReturn:
    raise FreezableError(
        "DataParallel would copy every weight to every device at full size, under compress_frozen "
        "or offload_frozen too. Use DistributedDataParallel, or one device."
    )


@functools.cache
def _set_up_once() -> None:
    """Connect stored tensors to torch and to the rest of the package, once for each process."""
    # Go before the other listeners, so that an unfrozen parameter is back when they look at it.
    listen_first(_follow_freeze_or_unfreeze)
    # Refuse `plain.data = stored`, after which torch would crash.
    install_data_assignment_check(check_assignment)
    is_quantised.register(_stored_is_not_quantised)
    lossy_copy_name.register(_cache_tag_for_int8)


def _cache_tag_for_int8(tensor: Tensor) -> str | None:
    """Tells `cache_outputs` that a forward pass reads an int8 copy of this tensor, if it does.

    The int8 copy and the exact weight give different outputs, so the cache must keep them apart.
    """
    policy = _policy_of(tensor)
    return "int8" if policy is not None and policy.small_dtype == torch.int8 else None


def _stored_is_not_quantised(tensor: Tensor) -> bool | None:
    """Tells `is_quantised` that a stored tensor is not quantised. None means "no opinion"."""
    return False if isinstance(tensor, StoredTensor) else None


def _follow_freeze_or_unfreeze(change: Change) -> None:
    """Bring back what a call has unfrozen, and have DDP drop the buckets of what is frozen.

    This runs after each change of `requires_grad` that the package makes, in any model. It ignores
    `as_frozen` blocks, rollbacks of failed calls, and a schedule's unfreeze for setup.
    """
    if change.is_freeze_or_unfreeze and not is_unfreeze_for_setup():
        _bring_back_unfrozen(change)
        _take_frozen_out_of_ddp_buckets()


def _bring_back_unfrozen(change: Change) -> None:
    """Bring back the model's stored parameters that train, ignoring any open `as_frozen` block."""
    # Look at all parameters, and not only at those whose flag this call has switched. An earlier
    # unfreeze for setup may have switched a flag on, and left the parameter stored.
    for _, param, record in change.recorded:
        if isinstance(param, StoredTensor) and record.trains_outside_as_frozen(param):
            bring_back_to_device(param)


def _take_frozen_out_of_ddp_buckets() -> None:
    """Mark the keepers' frozen parameters to be left out when DDP next builds its gradient buckets.

    The buckets would otherwise keep memory on the device for these parameters' gradients.

    All ranks must build the same buckets, so we mark at the freeze, which all ranks make. It would
    be too late to mark only when a forward pass stores the parameters: rank 0 may run that pass
    alone, to evaluate.
    """
    for keeper in list(_keepers):
        frozen = [
            param for param in keeper.selected_params() if not trains_outside_as_frozen(param)
        ]
        leave_out_of_next_ddp_reducer(frozen)
