"""`upcast_trainable`: keeping in float32 what trains or has trained.

Each model gets an `_Upcaster`, which follows it through freezes, loads and casts.

To *upcast* a tensor is to convert it to float32 in place, and remember its old dtype. A dtype is
*narrow* if it is half precision or float8. A *flag* is `requires_grad`. A schedule unfreezes
its stages *for setup* at the start of a run, only to check them and to fill the optimizer. A
*place* is a tuple of a tensor's module, its name there, and the tensor.
"""

import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from ..._core.grad_map import ensure_records
from ..._core.listeners import Change, announce_model_to_listeners, listener
from ..._core.record import trains_outside_as_frozen
from ..._core.transaction import LOCK, on_rollback, transaction
from ..._errors import FreezableError, listing, warn
from ..._torch.extension_points import extension_point
from ..._torch.hooks import Handle, on_remove
from ..._torch.overrides import Override
from ..._torch.paths import Paths
from ..._torch.private.modules import CONVERT_METHOD, LOAD_METHOD, has_custom_loading, is_assigning
from ..._torch.tensors import HALF, is_quantised
from ..._torch.tree import Tree, own_buffers, own_modules, own_parameters, unwrap, without_none
from ..setup_unfreeze import is_unfreeze_for_setup
from .casts import (
    convertible_places,
    forget_old_dtypes,
    fsdp_or_other_engine_of,
    is_exact_in,
    is_narrow,
    old_dtypes_of_upcasts,
    round_to_old_dtypes,
    spectral_norm_vectors,
)
from .choice import ModelTensors
from .optimizer_state import convert_state_before_steps

#: For each module of a model that is upcast, the object that follows that model.
_upcasters: WeakKeyDictionary[nn.Module, "_Upcaster"] = WeakKeyDictionary()


@extension_point
def methods_while_upcast(module: nn.Module) -> Mapping[str, Callable[..., Any]]:
    """The methods to override on a module while its model is upcast, as functions by method name.

    By default there are none. An integration can register a function that answers instead. The one
    for transformers returns a `save_pretrained` that saves the model as float32.
    """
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
        keeps what was learned. A cast such as `module.bfloat16()` would round small updates away,
        so it is refused until the handle is removed.

    Raises:
        FreezableError: If a trainable parameter cannot change its dtype, because it is sharded, is
            part of a flat parameter or shares memory with another tensor. Also if a different
            module that overlaps this one is upcast already.
    """
    tree = Tree(module)
    with LOCK:
        # Give each parameter the record in which its freezes are noted. This also refuses a call
        # inside `functional_call`, where plain tensors have replaced the parameters to convert.
        ensure_records(tree)
    upcaster = _ensure_upcaster(tree)
    upcaster.follow_flags(tree)
    upcaster.ignores_flags = False  # an earlier `prepare_for_upcast` may have set it
    return upcaster.handle


@transaction
def prepare_for_upcast(module: nn.Module) -> None:
    """Have each load from now on upcast the tensors whose saved values are float32.

    A trainer may load a checkpoint before a callback calls `upcast_trainable`, and the load must
    not round. Until that call, nothing is upcast merely because it requires a gradient.
    """
    _ensure_upcaster(Tree(module)).ignores_flags = True


def is_prepared_for_upcast(module: nn.Module) -> bool:
    """Whether `upcast_trainable` or `prepare_for_upcast` was called on the module's model."""
    return unwrap(module) in _upcasters


def upcast_targets_before_load(tree: Tree, copies: Iterable[tuple[Tensor, Tensor]]) -> None:
    """Upcast the tensors that need float32 for the values which `load_weights` is about to load.

    `copies` has pairs of a model's tensor and the value that will be copied into it. Nothing
    happens unless `upcast_trainable` or `prepare_for_upcast` was called on the model.
    """
    for upcaster in _upcasters_in(tree):
        upcaster.upcast_for_load(copies)


@transaction
def round_stochastically_to_half(module: nn.Module, params: Collection[Tensor], seed: int) -> None:
    """Return these frozen parameters to half precision. Skip any that we have not upcast.

    The rounding is random, so that it has no bias, and `seed` decides it.
    """
    for upcaster in _upcasters_in(Tree(module)):
        tree = Tree(upcaster.root())
        places = convertible_places(tree)
        chosen = set(params)
        for owner, name, tensor in places:
            if tensor in params:  # the vectors of `spectral_norm` must keep their weight's dtype
                chosen.update(vector for _, _, vector in spectral_norm_vectors(owner, name))
        round_to_old_dtypes(places, chosen, seed)
        if not upcaster.ignores_flags:
            # A frozen normalisation layer may have been upcast only because these parameters gave
            # it a float32 input. Return such layers to half precision too.
            upcaster.follow_flags(tree)


def _on_change(change: Change) -> None:
    """Convert what a call such as `freeze` or `unfreeze` has frozen or unfrozen.

    The listener of `offload_frozen` and `compress_frozen` runs before this listener, so unfrozen
    weights are back on their device by now.
    """
    if not change.is_freeze_or_unfreeze:
        return
    for upcaster in _upcasters_in(change.tree):
        if is_unfreeze_for_setup():
            upcaster.has_setup_flags = True  # nothing will train yet, so convert nothing
        elif not upcaster.ignores_flags:
            upcaster.follow_flags(Tree(upcaster.root()))


def _upcasters_in(tree: Tree) -> list["_Upcaster"]:
    """The upcasters that follow any module of this tree, and whose model still exists."""
    if not _upcasters:
        return []
    distinct = dict.fromkeys(map(_upcasters.get, tree.modules))
    return [upcaster for upcaster in distinct if upcaster and upcaster.root() is not None]


def _ensure_upcaster(tree: Tree) -> "_Upcaster":
    """Find or make the upcaster of this very model, and attach it to all the model's modules."""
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
        #: Returns the model, or None once that has been freed.
        self.root: Callable[[], Any] = weakref.ref(root)
        self.handle = Handle()
        #: Whether flags are ignored for now: from `prepare_for_upcast` until `upcast_trainable`.
        self.ignores_flags = False
        #: Whether a schedule has unfrozen all its stages for setup, and has yet to apply a stage.
        self.has_setup_flags = False
        self._overrides: WeakKeyDictionary[nn.Module, list[Override]] = WeakKeyDictionary()
        # `handle.remove()` calls these in reverse order.
        on_remove(self.handle, self.detach)
        on_remove(self.handle, self._restore_all_dtypes)
        listener(_on_change)  # from now on, call it after each freeze and unfreeze
        # From now on, optimizer state takes on its parameter's new dtype before the next step.
        convert_state_before_steps()

    def attach(self, tree: Tree) -> None:
        """Override loading and casting on each module of the model that is new to us."""
        for module in tree.modules:
            if module in self._overrides:
                continue
            _upcasters[module] = self
            methods = dict(methods_while_upcast(module))
            methods[LOAD_METHOD] = self._upcast_and_load
            methods[CONVERT_METHOD] = _check_and_convert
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
        """Upcast what trains, and give frozen tensors their old dtypes where that loses nothing."""
        self.attach(tree)  # the model may have gained modules since the last `attach`
        self.has_setup_flags = False  # from here on, the flags count as real and not as setup
        ModelTensors(tree).convert_for_training()

    @transaction
    def upcast_for_load(self, copies: Iterable[tuple[Tensor, Any]]) -> None:
        """For pairs of a target and a value to be loaded, upcast the targets that need float32."""
        value_by_target = {
            target: value for target, value in copies if self._needs_upcast(target, value)
        }
        root = self.root()
        if value_by_target and root is not None:
            ModelTensors(Tree(root)).upcast_targets(value_by_target)

    def _needs_upcast(self, target: Tensor, value: object) -> bool:
        """Whether `target` has to become float32 before `value` is loaded into it.

        Only a true float32 value counts, since that is what an upcast model saves. A quantised
        value may report float32, but it stores codes.
        """
        if not is_narrow(target.dtype) or not isinstance(value, Tensor):
            return False
        if value.dtype != torch.float32 or is_quantised(value):
            return False
        if not self._knows_what_trains():
            # The target may turn out to train, so upcast it even if its value is exact. The
            # optimizer is loaded next, and torch would round its state to the target's dtype.
            return True
        return not is_exact_in(value, target.dtype)

    def _knows_what_trains(self) -> bool:
        """Whether the flags say what will train. They do not before a schedule's first stage."""
        return not self.ignores_flags and not self.has_setup_flags

    def _upcast_and_load(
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
        if module is self.root():  # the model may have gained modules since the last `attach`
            self.attach(Tree(module))
        targets = {key: tensor for key, tensor in _keyed_tensors(module, prefix) if key in state}
        self.upcast_for_load([(target, state[key]) for key, target in targets.items()])
        # With `assign=True` a target takes the dtype of its value. Widen a half-precision value, so
        # that a float32 target stays float32.
        if is_assigning(metadata):
            for key, target in targets.items():
                value_is_half = getattr(state[key], "dtype", None) in HALF
                if target.dtype == torch.float32 and value_is_half:
                    state[key] = state[key].float()
        original(state, prefix, metadata, *args, **kwargs)

    def _restore_all_dtypes(self) -> None:
        """Return upcast tensors to their old dtypes, and warn of those that cannot go back."""
        tree = self._surviving_tree()
        places = convertible_places(tree)
        old_dtypes = old_dtypes_of_upcasts(places)
        # Dtypes are about to change. Let our DDP support find any DDP wrapper of the model, whose
        # gradient buckets it will have to rebuild. Also make compiled code check the model again.
        announce_model_to_listeners(tree)
        # An engine such as FSDP or DeepSpeed may have taken tensors over since they were upcast.
        engine_by_tensor = {tensor: fsdp_or_other_engine_of(tensor) for tensor in old_dtypes}
        without_engine = {tensor for tensor, engine in engine_by_tensor.items() if not engine}
        round_to_old_dtypes(places, without_engine, seed=0)
        engines = [engine for engine in engine_by_tensor.values() if engine]
        if engines:
            warn(
                f"The upcast parameters stay float32, since {engines[0].name} has taken them over "
                "and keeps their dtypes. Gather the weights, and round those."
            )

    def _surviving_tree(self) -> Tree:
        """The tree of the model or, if the model has been freed, of its modules that still exist.

        For example, `model = model.merge_and_unload()` drops PEFT's wrapper and keeps the layers.
        """
        root = self.root()
        if root is not None:
            return Tree(root)
        surviving_modules = list(self._overrides.keys())
        return Tree(nn.ModuleList(surviving_modules))


def _check_and_convert(
    module: nn.Module, original: Callable[..., Any], convert: Any, *args: Any, **kwargs: Any
) -> Any:
    """Run a conversion, but raise if it would cast to half precision what has to stay float32.

    This runs as a method such as `to()` or `half()` comes to each module, a parent before its
    children. That method passes no dtype, but only the function `convert`. So we call `convert` on
    an empty tensor to learn which dtype it gives.

    After `float()` or `double()`, the user no longer wants half precision. So such a conversion
    also makes us forget the dtypes to which the module's upcast tensors would have returned.
    """

    def dtype_after(dtype: torch.dtype) -> Any:
        return convert(torch.empty(0, dtype=dtype, device="cpu")).dtype

    float32_becomes = dtype_after(torch.float32)
    if is_narrow(float32_becomes):
        _raise_if_any_needs_float32(module, float32_becomes)
    widens_half_precision = not is_narrow(dtype_after(torch.bfloat16))
    if widens_half_precision:
        forget_old_dtypes(module)
    return original(convert, *args, **kwargs)


def _raise_if_any_needs_float32(module: nn.Module, dtype: torch.dtype) -> None:
    """Refuse a cast to `dtype` if anything under the module is upcast, or trains in float32."""
    tree = Tree(module)
    old_dtypes = old_dtypes_of_upcasts(convertible_places(tree))
    if old_dtypes:
        paths = Paths.of_tree(tree)
        names = [paths.name_of(tensor) for tensor in old_dtypes]
        raise FreezableError(
            f"Cannot cast {listing(names, 4)} to {dtype} while "
            "they are upcast, since what they learn would round away. To validate, run the model "
            "as it is under autocast. When training is over, call "
            "freezable.upcast_trainable(model).remove()."
        )
    upcaster = _upcasters.get(module)
    # If only `prepare_for_upcast` was called so far, trainable parameters may be cast. The later
    # call of `upcast_trainable` will make them float32 again.
    if upcaster is None or upcaster.ignores_flags:
        return
    trainable = _names_training_in_full_precision(module)
    if trainable:
        raise FreezableError(
            f"Cannot cast {listing(trainable, 4)} to {dtype}, since upcast_trainable keeps what "
            "trains in float32. To have the frozen rest in half precision, cast the model first "
            "and upcast it afterwards. When training is over, call "
            "freezable.upcast_trainable(model).remove() before the cast."
        )


def _names_training_in_full_precision(module: nn.Module) -> list[str]:
    """The names of the trainable float32 or float64 parameters, ignoring any `as_frozen()`."""
    return [
        name
        for name, param in module.named_parameters()
        if trains_outside_as_frozen(param)
        and param.is_floating_point()
        and not is_narrow(param.dtype)
    ]


def _keyed_tensors(module: nn.Module, prefix: str) -> Iterator[tuple[str, Tensor]]:
    """The tensors under a module, each with its key in a state dict."""
    for name, tensor in without_none({**own_parameters(module), **own_buffers(module)}).items():
        yield prefix + name, tensor
    # A module with its own loading code may rename its children's keys, so we cannot know them yet.
    # `_upcast_and_load` runs again for each child, and deals with the child's tensors then.
    if has_custom_loading(module):
        return
    for name, child in without_none(own_modules(module)).items():
        yield from _keyed_tensors(child, f"{prefix}{name}.")
