"""Following the freeze: when a parameter leaves the device, and when it comes back.

A parameter that has left is *stored*. It comes back as soon as it is unfrozen (*released*), before
an upcast or anything else looks at it. It leaves at the next forward pass, and not at the freeze.
That is because a rotating schedule may have yet to round it to half precision, and because what is
released again before that pass need not be written out at all.

The *lasting* flag is a parameter's `requires_grad` outside any `as_frozen()` block. A *trial*
release is one that a schedule makes only to check its stages and to fill the optimizer.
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
from ..._core.record import trains_outside_blocks
from ..._errors import FreezableError
from ..._torch.overrides import Override
from ..._torch.private.autograd import in_backward
from ..._torch.private.modules import CONVERT_METHOD, LOAD_METHOD, REPLICATE
from ..._torch.private.subclasses import SAVE_METHOD, check_data_assignments
from ..._torch.tensors import is_quantised, pairs_sharing_memory, taken_over_by
from ..._torch.tree import Slot, Tree, own_buffers, own_parameters, without_none
from ..._training.distributed.ddp import give_up_buckets
from ..._training.flat.parameter import flattened
from ..cache.identity import stand_in_for
from ..trial import is_on_trial
from .tensor import StoredTensor, bring_back, can_store, check_assignment, store, weight_of
from .views import lend
from .weight import Policy

_keepers: weakref.WeakSet["Keeper"] = weakref.WeakSet()


@dataclasses.dataclass
class _Place:
    """Where a selected parameter is. A reference to it would keep a replaced one in memory."""

    owner: Callable[[], nn.Module | None]
    name: str
    #: Tells it from a tensor that `functional_call` or FSDP2 has put there for a while.
    param_id: int

    def find(self) -> Tensor | None:
        owner = self.owner()
        return None if owner is None else own_parameters(owner).get(self.name)


class Keeper:
    """Follows some parameters of one model. It has no strong reference to any part of it."""

    def __init__(self, tree: Tree, slots: list[Slot], policy: Policy) -> None:
        _set_up()
        self.policy = policy
        self.root = weakref.ref(tree.root)
        self._places = [_Place(weakref.ref(owner), name, id(p)) for owner, name, p in slots]
        self._by_owner: weakref.WeakKeyDictionary[nn.Module, list[_Place]]
        self._by_owner = weakref.WeakKeyDictionary()
        for (owner, _, _), place in zip(slots, self._places):
            self._by_owner.setdefault(owner, []).append(place)
        self._lock = threading.RLock()
        self._overrides: list[Override] = []
        _keepers.add(self)

    def attach(self, tree: Tree) -> None:
        """Install the overrides that tell this keeper of forward passes, saves, loads and casts."""
        # A parent may multiply by a child's weight, so each module above one marks a forward pass.
        # Hooks would not do: they miss a direct call of `forward`, and the end after a Ctrl-C.
        for module in tree.with_ancestors(self._by_owner):
            if vars(module).get("forward", type(module).forward) is not nn.Module.forward:
                self._install(Override(module, "forward", self._forward))
        for owner in self._by_owner:
            self._install(Override(owner, SAVE_METHOD, _save))
            self._install(Override(owner, "__prepare_scriptable__", _refuse_compiling))
            self._install(Override(owner, LOAD_METHOD, self._replacing))
            self._install(Override(owner, CONVERT_METHOD, self._replacing))
        self._install(Override(tree.root, CONVERT_METHOD, self._convert))
        self._install(Override(tree.root, REPLICATE, _refuse_replicas))

    def _install(self, override: Override) -> None:
        self._overrides.append(override)
        override.install(override.module_ref())

    def end(self) -> None:
        """Bring everything back, and leave the model. If memory runs out, this can be repeated."""
        with self._lock:
            for param in self.stored():
                bring_back(param)
            self._places.clear()
            self._by_owner.clear()
            while self._overrides:
                self._overrides.pop().remove_if_alive()

    def followed(self) -> set[Tensor]:
        """The selected parameters, whether or not they are stored just now."""
        found = (place.find() for places in self._by_owner.values() for place in places)
        return {param for param in found if param is not None}

    def stored(self) -> list[StoredTensor]:
        """The parameters that this keeper has stored.

        This looks at all the model's parameters, since `parametrize` and `prune` move them.
        """
        params = (param for _, _, param in self._tree().slots)
        stored = dict.fromkeys(param for param in params if isinstance(param, StoredTensor))
        return [param for param in stored if _policy_of(param) is self.policy]

    def _tree(self) -> Tree:
        """The modules to search: the model if it still exists, and the parameters' owners.

        Those may have outlived the model, as when adapters are merged.
        """
        root = self.root()
        return Tree(nn.ModuleList([*self._by_owner, *([] if root is None else [root])]))

    def store_frozen(self) -> None:
        """Store each selected parameter that is frozen and is still on the device."""
        with self._lock:
            leaving = dict.fromkeys(self._due_to_leave())
            if not leaving:
                return
            staying = self._must_stay(leaving)
            # Those that must stay are not considered again.
            self._places = [place for place in self._places if place.find() not in staying]
            for param in leaving:
                if param not in staying:
                    store(param, param, self.policy)

    def _due_to_leave(self) -> Iterable[Tensor]:
        """The selected parameters that are frozen and could be stored, but are not yet."""
        for place in self._places:
            param = place.find()
            if param is None or isinstance(param, StoredTensor) or id(param) != place.param_id:
                continue
            if not trains_outside_blocks(param) and can_store(param, self.policy):
                yield param

    def _must_stay(self, params: Iterable[Tensor]) -> set[Tensor]:
        """Those whose memory is not theirs alone, and those that another library has taken over."""
        tree = self._tree()
        buffers = [b for module in tree.modules for b in without_none(own_buffers(module)).values()]
        plain = [t for t in (*tree.params, *buffers) if not isinstance(t, StoredTensor)]
        staying = {tensor for pair in pairs_sharing_memory(plain) for tensor in pair}
        staying.update(flattened())
        staying.update(param for param in params if taken_over_by(param) or is_quantised(param))
        return staying

    def _forward(self, module: nn.Module, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Runs in place of `forward`. It counts the depth of calls, and prepares the outermost."""
        if not self._overrides:  # `end` has run, but another library's wrapper still calls this
            return original(*args, **kwargs)
        is_tracing = torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
        if torch.compiler.is_compiling() or is_tracing:
            torch.compiler.disable(_refuse_compiling)()  # type: ignore[no-untyped-call]
        calls = self.policy.calls
        depth = calls.depth
        # In a backward pass, checkpointing calls single layers again. Those begin no new pass.
        if not depth and not in_backward():
            self._before_pass()
        try:
            calls.depth = depth + 1
            return original(*args, **kwargs)
        finally:
            calls.depth = depth

    def _before_pass(self) -> None:
        """Store what is frozen. If gradients are on, bring back what requires one."""
        self.store_frozen()
        if torch.is_grad_enabled():  # a trial release left these stored, but they may now train
            for place in self._places:
                param = place.find()
                if isinstance(param, StoredTensor) and param.requires_grad:
                    bring_back(param)

    def _convert(self, module: nn.Module, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Store what is frozen before `to()` runs, so that it is not moved to a device whole."""
        self.store_frozen()
        return original(*args, **kwargs)

    def _replacing(self, owner: nn.Module, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Run a load or a conversion, and then follow the parameters that the module has now.

        `to_empty` and a load with `assign=True` put new parameters in the old ones' places.
        """
        result = original(*args, **kwargs)
        for place in self._by_owner.get(owner, ()):
            place.param_id = id(place.find())
        return result


def _policy_of(param: Tensor) -> Policy | None:
    weight = weight_of(param)
    return None if weight is None else weight.policy


def _save(
    owner: nn.Module, original: Any, /, destination: dict[str, Any], prefix: str, keep_vars: bool
) -> None:
    """Put plain tensors over the exact values in a state dict, in place of stored ones."""
    original(destination, prefix, keep_vars)
    if keep_vars:
        return
    for name in own_parameters(owner):
        saved = destination.get(prefix + name)
        if isinstance(saved, StoredTensor):
            destination[prefix + name] = lend(saved)


def _refuse_compiling(*_: object) -> NoReturn:
    raise FreezableError(
        "A module cannot be compiled or exported under compress_frozen or offload_frozen. Run it "
        "eagerly, leave the part that you compile out with exclude=, or call the handle's remove()."
    )


def _refuse_replicas(module: nn.Module, original: Any) -> NoReturn:
    raise FreezableError(
        "DataParallel would copy every weight to every device at full size, under compress_frozen "
        "or offload_frozen too. Use DistributedDataParallel, or one device."
    )


@functools.cache
def _set_up() -> None:
    """Connect stored tensors to torch and to the rest of the package, once for each process."""
    listen_first(_on_change)
    check_data_assignments(check_assignment)
    is_quantised.register(_holds_no_codes)
    stand_in_for.register(_int8_copy)


def _int8_copy(tensor: Tensor) -> str | None:
    """Tells `cache_outputs` that a forward pass reads an int8 copy of this tensor, if it does.

    Outputs that were cached from that copy must not be served for the exact weight, nor the
    reverse.
    """
    policy = _policy_of(tensor)
    return "int8" if policy is not None and policy.dtype == torch.int8 else None


def _holds_no_codes(tensor: Tensor) -> bool | None:
    """Tells `is_quantised` that a stored tensor is not quantised. None leaves the rest to it."""
    return False if isinstance(tensor, StoredTensor) else None


def _on_change(change: Change) -> None:
    """Bring back the stored parameters that a call has released, unless that is a trial."""
    if (
        is_on_trial() or not change.is_freeze_or_unfreeze
    ):  # `before` is empty for a block or a rollback
        return
    # This goes by the flags and not by what has switched, since a trial may have come before.
    for _, param, record in change.recorded:
        if isinstance(param, StoredTensor) and record.trains_outside_blocks(param):
            bring_back(param)
    # Take what is frozen out of DDP's gradient buckets now, and not only when it is stored. The
    # ranks must agree on their buckets, even if only one runs the next forward pass.
    for keeper in list(_keepers):
        give_up_buckets([param for param in keeper.followed() if not trains_outside_blocks(param)])
