"""`upcast_trainable`: keeping in float32 what trains or has trained.

Which tensors are float32 depends only on the flags and on the values: a frozen one is float32 if
half precision cannot hold it. So a resumed run needs no saved state to arrive at the same dtypes.
"""

import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from ..._core.grad_map import require_records
from ..._core.listeners import Change, listener, notify
from ..._core.record import lasting_flag
from ..._core.transaction import LOCK, on_rollback, transaction
from ..._errors import FreezableError, listing, warn
from ..._torch.hooks import Handle, on_remove
from ..._torch.overrides import Override
from ..._torch.paths import Paths
from ..._torch.private.modules import CONVERT_METHOD, LOAD_METHOD, has_custom_loading, is_assigning
from ..._torch.questions import Question
from ..._torch.tensors import HALF, is_quantised
from ..._torch.tree import Tree, own_buffers, own_modules, own_parameters, present, unwrap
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

#: For each module of a model that is upcast.
_upcasters: WeakKeyDictionary[nn.Module, "_Upcaster"] = WeakKeyDictionary()


@Question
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

    In float16 and bfloat16, a small update rounds away and the weight never moves. This converts
    each such parameter that may train, in place, with its gradient, its optimizer state and its
    module's running statistics. Frozen norms go along where their kernels need it. The forward
    pass then needs autocast.

    It follows later calls. What is released is upcast then, and what is frozen before it has moved
    goes back. Loading float32 values that half precision cannot hold upcasts their parameter, so
    to resume a run, make this call, load the model, and then load the optimizer.

    Args:
        module: Any module.

    Returns:
        A handle, and the same one for a second call. Its `remove()`, or the end of its `with`
        block, returns each tensor to the half precision that it had. That rounds without bias, and
        so keeps what was learned. A cast such as `module.bfloat16()` would not, and is refused
        until then.
    """
    tree = Tree(module)
    with LOCK:
        require_records(tree)
    upcaster = _upcaster_for(tree)
    upcaster.follow_flags(tree)
    upcaster.is_waiting = False
    return upcaster.handle


@transaction
def prepare_upcast(module: nn.Module) -> None:
    """Be ready for a checkpoint to be loaded, but ignore the flags until `upcast_trainable`."""
    _upcaster_for(Tree(module)).is_waiting = True


def is_upcast(module: nn.Module) -> bool:
    return unwrap(module) in _upcasters


def prepare_to_load(tree: Tree, copies: Iterable[tuple[Tensor, Tensor]]) -> None:
    """Upcast the targets that could not hold the values which are about to be copied to them."""
    for upcaster in _upcasters_in(tree):
        upcaster.make_room(copies)


@transaction
def round_back(module: nn.Module, params: Collection[Tensor], turn: int) -> None:
    """Return these frozen parameters to half precision, where they are upcast."""
    for upcaster in _upcasters_in(Tree(module)):
        places = places_in(tree := Tree(upcaster.root()))
        vectors = (singular_vectors(owner, name) for owner, name, t in places if t in params)
        round_upcasts(places, {*params, *(t for own in vectors for _, _, t in own)}, turn)
        if not upcaster.is_waiting:
            upcaster.follow_flags(tree)  # which decides anew about the norms


def _on_change(change: Change) -> None:
    for upcaster in _upcasters_in(change.tree) if change.before else ():
        if is_on_trial():
            upcaster.is_on_trial = True
        elif not upcaster.is_waiting:
            upcaster.follow_flags(Tree(upcaster.root()))


def _upcasters_in(tree: Tree) -> list["_Upcaster"]:
    found = dict.fromkeys(map(_upcasters.get, tree.modules)) if _upcasters else ()
    return [upcaster for upcaster in found if upcaster and upcaster.root() is not None]


def _upcaster_for(tree: Tree) -> "_Upcaster":
    found = _upcasters_in(tree)
    for other in found:
        if other.root() is not tree.root:
            raise FreezableError(
                f"This {type(tree.root).__name__} has modules in common with a "
                f"{type(other.root()).__name__} that is upcast already. Upcast only one module, "
                "which contains all that trains."
            )
    upcaster = found[0] if found else _Upcaster(tree.root)
    if not found:
        on_rollback(upcaster.detach)
    upcaster.attach(tree)
    return upcaster


class _Upcaster:
    """Follows one model. It has no strong reference to it, nor to any of its parts."""

    def __init__(self, root: nn.Module) -> None:
        self.root: Callable[[], Any] = weakref.ref(root)
        self.handle = Handle()
        #: Whether a callback has yet to begin its run.
        self.is_waiting = False
        #: Whether the flags are those of a trial release, and no stage has followed it yet.
        self.is_on_trial = False
        self._overrides: WeakKeyDictionary[nn.Module, list[Override]] = WeakKeyDictionary()
        on_remove(self.handle, self.detach)
        on_remove(self.handle, self._round_back)
        listener(_on_change)
        follow_optimizers()

    def attach(self, tree: Tree) -> None:
        """Take in the model's modules, of which some may be new."""
        for module in tree.modules:
            if module not in self._overrides:
                _upcasters[module] = self
                methods = dict(methods_while_upcast(module))
                methods[LOAD_METHOD], methods[CONVERT_METHOD] = self._load, _check_conversion
                self._overrides[module] = [Override(module, *pair) for pair in methods.items()]
                for override in self._overrides[module]:
                    override.install(module)

    def detach(self) -> None:
        for module, overrides in list(self._overrides.items()):
            for override in overrides:
                override.remove(module)
            if _upcasters.get(module) is self:
                del _upcasters[module]
        self._overrides.clear()

    def follow_flags(self, tree: Tree) -> None:
        self.attach(tree)
        self.is_on_trial = False
        places = places_in(tree)
        upcast = upcast_among(places)
        tensors = dict.fromkeys(tensor for _, _, tensor in places)
        causes, narrow = obstacles(tensors), narrow_among(places)
        released = [t for t in tensors if t in narrow and lasting_flag(t) and _holds_values(t)]
        refuse_upcast(tree, released, causes)
        staying = {
            t
            for t in tensors
            if t.dtype == torch.float32
            and (t not in upcast or t in causes or lasting_flag(t) or not is_exact_in(t, upcast[t]))
        }
        _convert(tree, places, staying.union(released), causes)

    @transaction
    def make_room(self, copies: Iterable[tuple[Tensor, object]]) -> None:
        # Until a stage is applied, any parameter that was saved in float32 may be one that trains.
        # If it has not moved yet, its optimizer state would still be rounded on loading.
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
        if targets and (root := self.root()) is not None:
            places = places_in(tree := Tree(root))
            tensors = {tensor for _, _, tensor in places}
            causes = obstacles(tensors)
            stuck = [
                t for t, value in targets.items() if t in causes and not is_exact_in(value, t.dtype)
            ]
            refuse_upcast(tree, stuck, causes)
            staying = {tensor for tensor in tensors if tensor.dtype == torch.float32}
            _convert(tree, places, staying | ((tensors & targets.keys()) - causes.keys()), causes)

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
        """Runs as `load_state_dict` comes to each module, a parent before its children."""
        if module is self.root():
            self.attach(Tree(module))
        targets = {key: t for key, t in _by_key(module, prefix) if key in state}
        self.make_room([(target, state[key]) for key, target in targets.items()])
        for key, target in targets.items() if is_assigning(metadata) else ():
            if target.dtype == torch.float32 and getattr(state[key], "dtype", None) in HALF:
                state[key] = state[key].float()
        original(state, prefix, metadata, *args, **kwargs)

    def _round_back(self) -> None:
        root = self.root()  # its parts may have outlived it, as when adapters are merged
        tree = Tree(nn.ModuleList(self._overrides) if root is None else root)
        places = places_in(tree)
        upcast = upcast_among(places)
        notify(Change(tree))
        round_upcasts(places, {t for t in upcast if not engine_of(t)}, 0)
        if engine := next(filter(None, map(engine_of, upcast)), None):
            warn(
                f"The upcast parameters stay float32, since {engine.name} has taken them over and "
                "keeps their dtypes. Gather the weights, and round those."
            )


def _check_conversion(
    module: nn.Module, original: Callable[..., Any], convert: Any, *args: Any, **kwargs: Any
) -> Any:
    """Runs as `to()`, `half()` and the like come to each module, a parent before its children."""

    def result_for(dtype: torch.dtype) -> Any:
        return convert(torch.empty(0, dtype=dtype, device="cpu")).dtype

    dtype = result_for(torch.float32)
    if is_narrow(dtype) and (upcast := upcast_among(places_in(tree := Tree(module)))):
        raise FreezableError(
            f"Cannot cast {listing(map(Paths.of_tree(tree).name_of, upcast), 4)} to {dtype} while "
            "they are upcast, since what they learn would round away. To validate, run the model "
            "as it is under autocast. When training is over, call "
            "freezable.upcast_trainable(model).remove()."
        )
    if is_narrow(dtype) and (trainable := _wide_and_trainable(module)):
        raise FreezableError(
            f"Cannot cast {listing(trainable, 4)} to {dtype}, since upcast_trainable keeps what "
            "trains in float32. To have the frozen rest in half precision, cast the model first "
            "and upcast it afterwards. When training is over, call "
            "freezable.upcast_trainable(model).remove() before the cast."
        )
    if not is_narrow(result_for(torch.bfloat16)):  # after `float()`, there is nothing to go back to
        forget_old_dtypes(module)
    return original(convert, *args, **kwargs)


def _wide_and_trainable(module: nn.Module) -> list[str]:
    """The names of the parameters that train, and that needed no upcast."""
    upcaster = _upcasters.get(module)
    if upcaster is None or upcaster.is_waiting:  # a callback will upcast them when its run begins
        return []
    return [
        name
        for name, param in module.named_parameters()
        if lasting_flag(param) and param.is_floating_point() and not is_narrow(param.dtype)
    ]


def _holds_values(tensor: Tensor) -> bool:
    return bool(engine_of(tensor)) or not is_quantised(tensor)


def _by_key(module: nn.Module, prefix: str) -> Iterator[tuple[str, Tensor]]:
    """The tensors under a module. One with loading code of its own may rename its children's."""
    for name, tensor in present({**own_parameters(module), **own_buffers(module)}).items():
        yield prefix + name, tensor
    for name, child in () if has_custom_loading(module) else present(own_modules(module)).items():
        yield from _by_key(child, f"{prefix}{name}.")


def _convert(
    tree: Tree, places: list[Place], in_float32: set[Tensor], stuck: Mapping[Tensor, str]
) -> None:
    """Make these float32, with the norms that need it, and take all other upcasts back."""
    in_float32 = with_norms(places, in_float32)
    dtypes = {t: half for t, half in upcast_among(places).items() if t not in in_float32}
    narrow = narrow_among(places) & in_float32
    for _, _, t in places:
        if t in narrow and t not in stuck and not is_quantised(t):
            dtypes[t] = torch.float32
    if dtypes:
        notify(Change(tree))  # so that DDP is followed, and compiled code looks again
        on_rollback(cast, places, {tensor: tensor.dtype for tensor in dtypes})
        cast(places, dtypes)
