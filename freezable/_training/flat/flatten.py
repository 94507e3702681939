"""`flatten_params`: choosing and checking the parameters, and remembering the result.

Moving parameters into a new vector unlinks them from an older one. So a module remembers its flat
parameters, and a second call with the same arguments returns the same flat parameter.

A flat parameter's *link* is intact while the model's parameters still lie in its memory.
"""

from typing import Any

import torch
from torch import nn

from ..._core.grad_map import PICKLE_AS_EMPTY_DICT, ensure_records
from ..._core.listeners import announce_model_to_listeners
from ..._core.record import can_train, trains_outside_as_frozen
from ..._core.transaction import LOCK
from ..._errors import FreezableError, check_type, listing, warn
from ..._selectors import Selection, Selector
from ..._torch.overrides import ensure_override
from ..._torch.paths import Paths
from ..._torch.private.autograd import has_plain_memory
from ..._torch.private.fsdp import is_sharded
from ..._torch.tensors import pairs_sharing_memory
from ..._torch.tree import Tree
from ..distributed.sharded import refuse_partitioned_params
from ..optim.groups import model_params_behind
from .layout import Layout, Place, lay_out
from .parameter import FlatParameter, make_linked_flat, why_link_is_broken

#: The attribute of a module that has its `_Flats`.
_FLATS_ATTRIBUTE = "_freezable_flats"


class _Flats(dict[object, FlatParameter]):
    """A module's flat parameters, by the arguments that made them. A copy starts with none."""

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return PICKLE_AS_EMPTY_DICT


def flatten_params(
    module: nn.Module,
    *include: Selector,
    exclude: Selector | None = (),
    trainable_only: bool = True,
    align: int | None = None,
) -> FlatParameter:
    """Move the selected parameters into one contiguous vector, and return it.

    >>> flat = freezable.flatten_params(model)
    >>> optimizer = torch.optim.SGD([flat], lr=0.1)
    >>> flat.numel() == freezable.num_trainable(model)
    True

    The model keeps its parameters, and writes show on both sides. An optimizer over the vector
    trains the model as one over the parameters would, whatever is frozen later. The same arguments
    return the same tensor for as long as its link is intact.

    Args:
        module: Any module.
        include: What to flatten. With none, everything.
        exclude: What to leave out, even if it is included.
        trainable_only: With False, take frozen parameters too, so that they can train later.
        align: Start each parameter on a multiple of this many bytes. With 64, unfused optimizers
            match the unflattened model to the last bit. Half precision on a GPU wants 256.

    Returns:
        A one-dimensional parameter that shares its memory with the selected ones.

    Raises:
        FreezableError: If there is nothing to flatten, or the parameters cannot share one vector,
            for example because they differ in dtype or device.
    """
    check_type("trainable_only", trainable_only, bool)
    _check_align(align)
    tree = Tree(module)
    refuse_partitioned_params(module)  # refuses parameters that FSDP1 has partitioned
    selected = Selection(tree, include, exclude).tensors()
    with LOCK:
        # Bring each parameter's record of its freezes up to date, in case torch has replaced the
        # parameter. `_params_to_move` reads the records to tell which parameters train.
        ensure_records(tree)

    arguments = (tuple(map(id, selected.values())), trainable_only, align)
    earlier = _flats_of(tree.root).get(arguments)
    if earlier is not None and _is_linked(earlier):
        return earlier
    flat = _flatten(tree, selected, trainable_only, align)
    _remember_flat(tree.root, arguments, flat)
    return flat


def _check_align(align: int | None) -> None:
    check_type("align", align, int, type(None))
    if align is None:
        return
    is_power_of_two = align > 0 and align.bit_count() == 1
    if not is_power_of_two:
        raise FreezableError(f"align must be a power of two, in bytes, such as 64; not {align}.")


def _flats_of(module: nn.Module) -> dict[object, FlatParameter]:
    """The flat parameters that the module remembers, by the arguments that made them."""
    flats: dict[object, FlatParameter] = vars(module).get(_FLATS_ATTRIBUTE, {})
    return flats


def _remember_flat(module: nn.Module, arguments: object, flat: FlatParameter) -> None:
    """Store a new flat parameter on the module, and drop older ones whose links are broken."""
    flats = _Flats({key: old for key, old in _flats_of(module).items() if _is_linked(old)})
    flats[arguments] = flat
    vars(module)[_FLATS_ATTRIBUTE] = flats


def _is_linked(flat: FlatParameter) -> bool:
    return why_link_is_broken(flat) is None


def _flatten(
    tree: Tree, selected: dict[str, nn.Parameter], trainable_only: bool, align: int | None
) -> FlatParameter:
    """Check the selected parameters, and move them into a new vector."""
    params = _params_to_move(selected, trainable_only)
    skipped_as_frozen = {name: param for name, param in selected.items() if name not in params}
    _check_each_is_flattenable(params)
    _check_one_dtype_and_device(params)
    _check_no_shared_memory(tree, params)
    first = next(iter(params.values()))
    if first.is_cuda:
        warn_of_slow_kernels(tree, list(params.values()), lay_out(params, align))

    torch.serialization.add_safe_globals([FlatParameter])  # so that `torch.load` accepts one
    _announce_model_to_ddp_support(tree)
    with LOCK, torch.inference_mode(False):  # a vector made in inference mode could not train
        # `Layout` moves `params` into the vector. It only remembers `skipped_as_frozen`, so that an
        # optimizer step can raise if one of those is unfrozen later and would never be updated.
        flat = make_linked_flat(Layout(tree, params, skipped_as_frozen, align))
    # From now on, the model refuses to register this vector as one of its parameters.
    ensure_override(tree.root, "register_parameter", _register_unless_own_flat)
    return flat


def _params_to_move(
    selected: dict[str, nn.Parameter], trainable_only: bool
) -> dict[str, nn.Parameter]:
    """The selected parameters that go into the vector. Raises if there are none."""
    if not selected:
        raise FreezableError(
            "There is nothing to flatten: the selection has no parameters. Widen it."
        )
    if not trainable_only:
        return selected
    # A parameter that is off only for the length of an `as_frozen()` counts as trainable.
    trainable = {name: param for name, param in selected.items() if trains_outside_as_frozen(param)}
    if not trainable:
        raise FreezableError(
            "There is nothing to flatten: every selected parameter is frozen. Unfreeze some, "
            "or pass trainable_only=False."
        )
    return trainable


def _announce_model_to_ddp_support(tree: Tree) -> None:
    """Have our DDP support look for a wrapper around this model, even if nothing is frozen.

    A loss may use the flat vector itself, and DDP does not average that gradient. We average it,
    and need the wrapper's process group to do so.

    Our DDP support is one of the *listeners* that each freeze notifies, and it looks for the
    wrapper when it is notified. So this function notifies the listeners without freezing anything.
    """
    announce_model_to_listeners(tree)


def _register_unless_own_flat(
    module: nn.Module, original: Any, name: str, param: nn.Parameter
) -> None:
    """Overrides `register_parameter`, to refuse `self.flat = flatten_params(self)`.

    `original` is the method that this function overrides.
    """
    if type(param) is FlatParameter:
        params_in_vector = set(model_params_behind(param))
        params_in_module = set(Tree(module).params)
        if params_in_vector & params_in_module:
            raise FreezableError(
                f"As the attribute {name!r}, the flat parameter would be registered beside its own "
                "parts, and be counted, clipped and saved twice. Call flatten_params() wherever "
                "you need it: it returns the same tensor."
            )
    original(name, param)


def _check_each_is_flattenable(params: dict[str, nn.Parameter]) -> None:
    """Raise if a parameter cannot be flattened, and name all that have the same problem."""
    for param in params.values():
        problem = _why_not_flattenable(param)
        if problem:
            names = [name for name in params if _why_not_flattenable(params[name]) == problem]
            raise FreezableError(f"Cannot flatten {listing(names)}: {problem}")


def _check_one_dtype_and_device(params: dict[str, nn.Parameter]) -> None:
    names_by_kind: dict[str, list[str]] = {}
    for name, param in params.items():
        names_by_kind.setdefault(f"{param.dtype} on {param.device}", []).append(name)
    if len(names_by_kind) > 1:
        found = "; ".join(f"{kind}: {listing(names, 3)}" for kind, names in names_by_kind.items())
        raise FreezableError(
            f"One vector has one dtype and one device, but the selection has {found}. Flatten each "
            "kind by itself, or convert the model first."
        )


def _why_not_flattenable(param: nn.Parameter) -> str | None:
    """Why this parameter cannot be flattened, and what to do about it. None if it can."""
    if nn.parameter.is_lazy(param):
        return "lazy parameters have no size yet. Run one forward pass first."
    if is_sharded(param):
        return "sharded parameters have their memory managed by FSDP. Use fused=True instead."
    if param.is_meta:
        return "meta parameters have no memory. Load the weights or call to_empty() first."
    if not has_plain_memory(param.device):
        return (
            f"on {param.device.type}, torch cannot cut one buffer into a storage for each "
            "parameter. Give the optimizer model.parameters(), or flatten on a CPU or with CUDA."
        )
    # The test of `data` lets an ordinary subclass of `Parameter` pass, since its `data` is a plain
    # tensor. The `data` of a tensor subclass, such as a quantised weight, keeps the subclass.
    if type(param) is not nn.Parameter and type(param.data) is not torch.Tensor:
        return "tensor subclasses keep their data in their own way. Exclude them."
    if param.layout is not torch.strided or not can_train(param) or param.is_inference():
        return (
            "sparse, integer and inference-mode parameters cannot train as a vector. Exclude them."
        )
    return None


def _check_no_shared_memory(tree: Tree, params: dict[str, nn.Parameter]) -> None:
    """Refuse a parameter that shares memory with another tensor, as a move would separate them."""
    buffers = [buffer for module in tree.modules for buffer in module.buffers(recurse=False)]
    to_move = set(params.values())
    for first, second in pairs_sharing_memory([*tree.params, *buffers]):
        if first not in to_move and second not in to_move:
            continue
        names = _names_of_tensors(tree)
        both_are_params = isinstance(first, nn.Parameter) and isinstance(second, nn.Parameter)
        kind = "parameters" if both_are_params else "tensors"
        raise FreezableError(
            f"{names[first]!r} and {names[second]!r} are different {kind} over the same "
            "memory, and flattening would separate them. Tie them by assigning one Parameter "
            "to both, or exclude both."
        )


def _names_of_tensors(tree: Tree) -> dict[torch.Tensor, str]:
    """The name of each of the model's buffers and parameters."""
    names = {buffer: name for name, buffer in tree.root.named_buffers()}
    for name, param in Paths.of_tree(tree).tensors().items():
        names[param] = name
    return names


_TENSOR_CORE_BYTES = 16


def warn_of_slow_kernels(tree: Tree, params: list[nn.Parameter], places: list[Place]) -> None:
    """Warn if a GPU would run slower with the `params` at these `places` in the vector."""
    _warn_of_unaligned_matrices(params, places)
    _warn_of_rnn_weights(tree, params, places)


def _warn_of_unaligned_matrices(params: list[nn.Parameter], places: list[Place]) -> None:
    unaligned = []
    for param, place in zip(params, places):
        is_half_matrix = param.element_size() == 2 and param.dim() > 1
        first_byte = place.start * param.element_size()
        if is_half_matrix and first_byte % _TENSOR_CORE_BYTES != 0:
            unaligned.append(place.name)
    if unaligned:
        warn(
            f"{listing(unaligned)} would lie off a {_TENSOR_CORE_BYTES}-byte boundary, where a GPU "
            "runs half-precision layers several times slower. Pass align=256."
        )


def _warn_of_rnn_weights(tree: Tree, params: list[nn.Parameter], places: list[Place]) -> None:
    in_rnns = {param for owner, _, param in tree.slots if isinstance(owner, nn.RNNBase)}
    moved = [place.name for param, place in zip(params, places) if param in in_rnns]
    if moved:
        warn(
            f"{listing(moved)} would leave the buffer in which cuDNN wants an RNN's weights, so "
            "each call would copy them. Pass exclude=nn.RNNBase, and give the optimizer the RNN's "
            "parameters beside the flat one."
        )
