"""`upcast_trainable`: keeping in float32 what trains or has trained.

Which tensors are float32 depends only on the flags and on the values: a frozen one is float32 if
half precision cannot hold it. So a resumed run needs no saved state to arrive at the same dtypes.

To *upcast* a tensor is to convert it to float32 in place, and remember its old dtype. A dtype is
*narrow* if it is half precision or float8. A *flag* is `requires_grad`, and the *lasting* flag is
its value outside any `as_frozen()` block. To *release* is to unfreeze. A *trial* release is one
that a schedule makes only to check its stages and to fill the optimizer. A *place* is a tensor with
its module and its name there.
"""

import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from ..._core.grad_map import require_records
from ..._core.listeners import Change, listener, notify
from ..._core.record import trains_outside_blocks
from ..._core.transaction import LOCK, on_rollback, transaction
from ..._errors import FreezableError, listing, warn
from ..._torch.extension_points import extension_point
from ..._torch.hooks import Handle, on_remove
from ..._torch.overrides import Override
from ..._torch.paths import Paths
from ..._torch.private.modules import CONVERT_METHOD, LOAD_METHOD, has_custom_loading, is_assigning
from ..._torch.tensors import HALF, is_quantised
from ..._torch.tree import Tree, own_buffers, own_modules, own_parameters, unwrap, without_none
from ..trial import is_on_trial
from .casts import (
    Place,
    cast,
    engine_of,
    forget_old_dtypes,
    is_exact_in,
    is_narrow,
    narrow_among,
    obstacles,
    places_in,
    refuse_upcast,
    round_upcasts,
    singular_vectors,
    upcast_among,
)
from .norms import with_norms
from .optimizer_state import follow_optimizers

#: For each module of a model that is upcast, the object that follows that model.
_upcasters: WeakKeyDictionary[nn.Module, "_Upcaster"] = WeakKeyDictionary()


@extension_point
def methods_while_upcast(module: nn.Module) -> Mapping[str, Callable[..., Any]]:
    """By name, the overrides that another library's module needs while it mixes dtypes."""
    return {}


@transaction
def upcast_trainable(module: nn.Module) -> Handle:
    """Keep what trains in float32, and leave the frozen rest of a model in half precision.

    >>> handle = freezable.upcast_trainable(freezable.freeze(model.bfloat16(), "encoder"))
    >>> model.encoder[0].weight.dtype, model.head.weight.dtype
    (torch.bfloat16, torch.float32)
    >>> with torch.autocast("cpu", torch.bfloat16):
    ...     loss = model(torch.randn(3, 4)).sum()
    >>> loss.backward()
    >>> handle.remove()
    >>> model.head.weight.dtype
    torch.bfloat16

    In float16 and bfloat16, a small update rounds away and the weight never moves. So this converts
    each trainable parameter to float32 in place, with its gradient, its optimizer state and its
    module's running statistics. Frozen normalisation layers are converted too where their kernels
    need it. Run the forward pass under autocast afterwards.

    A parameter that you unfreeze later is converted then. One that you freeze before it has changed
    goes back to half precision.

    To resume a run, make this call, then load the model, and then load the optimizer. Loading
    converts each parameter whose saved values need float32.

    Args:
        module: The model, or a part of it that contains all that trains.

    Returns:
        A handle. A second call returns the same one. Its `remove()`, or the end of its `with`
        statement, returns each tensor to the dtype that it had. That rounds without bias, and so
        keeps what was learned. A cast such as `module.bfloat16()` would not, and is refused
        until then.

    Raises:
        FreezableError: If a trainable parameter cannot change its dtype, because it is sharded, is
            part of a flat parameter or shares memory with another tensor. Also if a different
            module that overlaps this one is upcast already.
    """
    tree = Tree(module)
    with LOCK:
        require_records(tree)  # raises inside `functional_call`
    upcaster = _upcaster_for(tree)
    upcaster.follow_flags(tree)
    upcaster.is_waiting = False  # ends the wait that `prepare_upcast` may have begun
    return upcaster.handle


@transaction
def prepare_upcast(module: nn.Module) -> None:
    """Be ready for a checkpoint to be loaded, but ignore the flags until `upcast_trainable`."""
    _upcaster_for(Tree(module)).is_waiting = True


def is_upcast(module: nn.Module) -> bool:
    """Whether the module is part of a model that `upcast_trainable` or `prepare_upcast` follows."""
    return unwrap(module) in _upcasters


def prepare_to_load(tree: Tree, copies: Iterable[tuple[Tensor, Tensor]]) -> None:
    """Upcast the targets that could not hold the values which are about to be copied to them.

    `copies` has pairs of a target and its value.
    """
    for upcaster in _upcasters_in(tree):
        upcaster.make_room(copies)


@transaction
def round_back(module: nn.Module, params: Collection[Tensor], seed: int) -> None:
    """Return these frozen parameters to half precision, where they are upcast.

    The rounding is random, so that it has no bias, and `seed` decides it.
    """
    for upcaster in _upcasters_in(Tree(module)):
        tree = Tree(upcaster.root())
        places = places_in(tree)
        chosen = set(params)
        # The vectors of `spectral_norm` must keep the same dtype as their weight.
        for owner, name, tensor in places:
            if tensor in params:
                chosen.update(vector for _, _, vector in singular_vectors(owner, name))
        round_upcasts(places, chosen, seed)
        if not upcaster.is_waiting:
            upcaster.follow_flags(tree)  # which decides anew about the norms


def _on_change(change: Change) -> None:
    """Convert what a call such as `freeze` or `unfreeze` has released or frozen.

    Blocks and rollbacks, whose `change.flags_before` is empty, are ignored. The listener of
    `storage` has run by now, so released weights have their memory back.
    """
    if not change.is_freeze_or_unfreeze:
        return
    for upcaster in _upcasters_in(change.tree):
        if is_on_trial():
            upcaster.is_on_trial = True  # nothing will train yet, so convert nothing
        elif not upcaster.is_waiting:
            upcaster.follow_flags(Tree(upcaster.root()))


def _upcasters_in(tree: Tree) -> list["_Upcaster"]:
    """The upcasters that follow any module of this tree, and whose model still exists."""
    if not _upcasters:
        return []
    distinct = dict.fromkeys(map(_upcasters.get, tree.modules))
    return [upcaster for upcaster in distinct if upcaster and upcaster.root() is not None]


def _upcaster_for(tree: Tree) -> "_Upcaster":
    """The upcaster of this very model, which is made if there is none."""
    found = _upcasters_in(tree)
    for other in found:
        if other.root() is not tree.root:
            raise FreezableError(
                f"This {type(tree.root).__name__} has modules in common with a "
                f"{type(other.root()).__name__} that is upcast already. Upcast only one module, "
                "which contains all that trains."
            )
    if found:
        upcaster = found[0]
    else:
        upcaster = _Upcaster(tree.root)
        on_rollback(upcaster.detach)
    upcaster.attach(tree)
    return upcaster


class _Upcaster:
    """Keeps the dtypes of one model right. It has no strong reference to the model or its parts."""

    def __init__(self, root: nn.Module) -> None:
        self.root: Callable[[], Any] = weakref.ref(root)
        self.handle = Handle()
        #: Whether flags are ignored for now: from `prepare_upcast` until `upcast_trainable`.
        self.is_waiting = False
        #: Whether the flags are those of a trial release, and no stage has followed it yet.
        self.is_on_trial = False
        self._overrides: WeakKeyDictionary[nn.Module, list[Override]] = WeakKeyDictionary()
        on_remove(self.handle, self.detach)
        on_remove(self.handle, self._round_back)
        listener(_on_change)
        follow_optimizers()

    def attach(self, tree: Tree) -> None:
        """Override loading and casting on each module of the model that is new to us."""
        for module in tree.modules:
            if module in self._overrides:
                continue
            _upcasters[module] = self
            methods = dict(methods_while_upcast(module))
            methods[LOAD_METHOD] = self._load
            methods[CONVERT_METHOD] = _check_conversion
            overrides = [Override(module, name, method) for name, method in methods.items()]
            self._overrides[module] = overrides
            for override in overrides:
                override.install(module)

    def detach(self) -> None:
        """Undo `attach`. The dtypes stay as they are."""
        for module, overrides in list(self._overrides.items()):
            for override in overrides:
                override.remove(module)
            if _upcasters.get(module) is self:
                del _upcasters[module]
        self._overrides.clear()

    def follow_flags(self, tree: Tree) -> None:
        """Upcast what trains, and take back the upcast of what is frozen and has not moved."""
        self.attach(tree)
        self.is_on_trial = False
        places = places_in(tree)
        old_dtypes = upcast_among(places)
        tensors = dict.fromkeys(tensor for _, _, tensor in places)
        causes = obstacles(tensors)  # the tensors that cannot change their dtype, each with why
        narrow = narrow_among(places)
        released = [
            one
            for one in tensors
            if one in narrow and trains_outside_blocks(one) and _holds_values(one)
        ]
        refuse_upcast(tree, released, causes)

        def can_go_back(tensor: Tensor) -> bool:
            if tensor not in old_dtypes or tensor in causes or trains_outside_blocks(tensor):
                return False
            return is_exact_in(tensor, old_dtypes[tensor])

        staying = {one for one in tensors if one.dtype == torch.float32 and not can_go_back(one)}
        _convert(tree, places, staying.union(released), causes)

    @transaction
    def make_room(self, copies: Iterable[tuple[Tensor, object]]) -> None:
        """For pairs of a target and a value to be loaded, upcast the targets that need float32."""
        # Until a schedule applies a stage, any parameter that was saved in float32 may train. So it
        # is upcast even if half precision holds it, or loading would round its optimizer state.
        takes_any = self.is_waiting or self.is_on_trial
        targets = {
            target: value
            for target, value in copies
            if is_narrow(target.dtype)
            and isinstance(value, Tensor)
            and value.dtype == torch.float32
            and not is_quantised(value)
            and (takes_any or not is_exact_in(value, target.dtype))
        }
        root = self.root()
        if not targets or root is None:
            return

        tree = Tree(root)
        places = places_in(tree)
        tensors = {tensor for _, _, tensor in places}
        causes = obstacles(tensors)  # the tensors that cannot change their dtype, each with why
        would_round = [
            target
            for target, value in targets.items()
            if target in causes and not is_exact_in(value, target.dtype)
        ]
        refuse_upcast(tree, would_round, causes)
        staying = {tensor for tensor in tensors if tensor.dtype == torch.float32}
        to_upcast = (tensors & targets.keys()) - causes.keys()
        _convert(tree, places, staying | to_upcast, causes)

    def _load(
        self,
        module: nn.Module,
        original: Callable[..., None],
        state: dict[str, Any],
        prefix: str,
        metadata: Mapping[str, Any],
        *args: Any,
        **kwargs: Any,
    ) -> None:
        """Upcast the tensors whose saved values need float32, and then load them.

        This runs as `load_state_dict` comes to each module, a parent before its children.
        """
        if module is self.root():  # it may have gained modules
            self.attach(Tree(module))
        targets = {key: tensor for key, tensor in _by_key(module, prefix) if key in state}
        self.make_room([(target, state[key]) for key, target in targets.items()])
        # With `assign=True` a target takes the dtype of its value, so widen that to keep float32.
        if is_assigning(metadata):
            for key, target in targets.items():
                if target.dtype == torch.float32 and getattr(state[key], "dtype", None) in HALF:
                    state[key] = state[key].float()
        original(state, prefix, metadata, *args, **kwargs)

    def _round_back(self) -> None:
        """Return all upcast tensors to their old dtypes, as the handle is removed."""
        root = self.root()  # its parts may have outlived it, as when adapters are merged
        tree = Tree(nn.ModuleList(self._overrides) if root is None else root)
        places = places_in(tree)
        upcast = upcast_among(places)
        notify(Change(tree))  # so that DDP is followed, and compiled code looks again
        round_upcasts(places, {tensor for tensor in upcast if not engine_of(tensor)}, seed=0)
        engine = next(filter(None, map(engine_of, upcast)), None)
        if engine:
            warn(
                f"The upcast parameters stay float32, since {engine.name} has taken them over and "
                "keeps their dtypes. Gather the weights, and round those."
            )


def _check_conversion(
    module: nn.Module, original: Callable[..., Any], convert: Any, *args: Any, **kwargs: Any
) -> Any:
    """Refuse a cast to half precision of what has to stay float32.

    This runs as `to()`, `half()` and the like come to each module, a parent before its children.
    They pass only the function `convert`, so an empty tensor has to show what that does.
    """

    def result_for(dtype: torch.dtype) -> Any:
        return convert(torch.empty(0, dtype=dtype, device="cpu")).dtype

    dtype = result_for(torch.float32)
    if is_narrow(dtype):
        _refuse_narrowing(module, dtype)
    # A cast such as `float()` widens half precision too, so there is no old dtype to go back to.
    if not is_narrow(result_for(torch.bfloat16)):
        forget_old_dtypes(module)
    return original(convert, *args, **kwargs)


def _refuse_narrowing(module: nn.Module, dtype: torch.dtype) -> None:
    """Raise if anything under the module is upcast, or trains in full precision."""
    tree = Tree(module)
    upcast = upcast_among(places_in(tree))
    if upcast:
        raise FreezableError(
            f"Cannot cast {listing(map(Paths.of_tree(tree).name_of, upcast), 4)} to {dtype} while "
            "they are upcast, since what they learn would round away. To validate, run the model "
            "as it is under autocast. When training is over, call "
            "freezable.upcast_trainable(model).remove()."
        )
    trainable = _wide_and_trainable(module)
    if trainable:
        raise FreezableError(
            f"Cannot cast {listing(trainable, 4)} to {dtype}, since upcast_trainable keeps what "
            "trains in float32. To have the frozen rest in half precision, cast the model first "
            "and upcast it afterwards. When training is over, call "
            "freezable.upcast_trainable(model).remove() before the cast."
        )


def _wide_and_trainable(module: nn.Module) -> list[str]:
    """The names of the parameters that train, and that needed no upcast."""
    upcaster = _upcasters.get(module)
    # While it waits, a cast is harmless: a callback will upcast what trains when its run begins.
    if upcaster is None or upcaster.is_waiting:
        return []
    return [
        name
        for name, param in module.named_parameters()
        if trains_outside_blocks(param) and param.is_floating_point() and not is_narrow(param.dtype)
    ]


def _holds_values(tensor: Tensor) -> bool:
    """Whether it stands for ordinary numbers, and not for the codes of a quantised weight."""
    return bool(engine_of(tensor)) or not is_quantised(tensor)


def _by_key(module: nn.Module, prefix: str) -> Iterator[tuple[str, Tensor]]:
    """The tensors under a module, each with its key in a state dict."""
    for name, tensor in without_none({**own_parameters(module), **own_buffers(module)}).items():
        yield prefix + name, tensor
    if has_custom_loading(module):  # it may rename its children's keys, so those are left out
        return
    for name, child in without_none(own_modules(module)).items():
        yield from _by_key(child, f"{prefix}{name}.")


def _convert(
    tree: Tree, places: list[Place], in_float32: set[Tensor], stuck: Mapping[Tensor, str]
) -> None:
    """Make `in_float32` float32, with the norms that need it, and take all other upcasts back.

    The tensors in `stuck` cannot change their dtype, and are not upcast.
    """
    in_float32 = with_norms(places, in_float32)
    old_dtypes = upcast_among(places)
    dtypes = {tensor: old for tensor, old in old_dtypes.items() if tensor not in in_float32}
    to_upcast = narrow_among(places) & in_float32
    for _, _, tensor in places:
        if tensor in to_upcast and tensor not in stuck and not is_quantised(tensor):
            dtypes[tensor] = torch.float32
    if dtypes:
        notify(Change(tree))  # so that DDP is followed, and compiled code looks again
        on_rollback(cast, places, {tensor: tensor.dtype for tensor in dtypes})
        cast(places, dtypes)
