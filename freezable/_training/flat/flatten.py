"""`flatten_params`: choosing and checking the parameters, and remembering the result.

Moving parameters into a new vector unlinks them from an older one. So a module remembers its flat
parameters, and a second call with the same arguments returns the first one's result.

A flat parameter's *link* is intact while the model's parameters still lie in its memory.
"""

from typing import Any

import torch
from torch import nn

from ..._core.grad_map import PICKLE_AS_PLACEHOLDER, require_records
from ..._core.listeners import refresh_listeners
from ..._core.record import can_train, trains_outside_blocks
from ..._core.transaction import LOCK
from ..._errors import FreezableError, check_type, listing, warn
from ..._selectors import Selection, Selector
from ..._torch.overrides import ensure_override
from ..._torch.paths import Paths
from ..._torch.private.autograd import has_plain_memory
from ..._torch.private.fsdp import is_sharded
from ..._torch.tensors import pairs_sharing_memory
from ..._torch.tree import Tree
from ..distributed.sharded import check_whole
from ..optim.groups import parts_of
from .layout import Layout, Place, lay_out
from .parameter import FlatParameter, broken_link, make_flat

#: The attribute of a module that has its `_Flats`.
_FLATS = "_freezable_flats"


class _Flats(dict[object, FlatParameter]):
    """A module's flat parameters, by the arguments that made them. A copy starts with none."""

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return PICKLE_AS_PLACEHOLDER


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
    check_type("align", align, int, type(None))
    if align is not None and (align < 1 or align.bit_count() != 1):
        raise FreezableError(f"align must be a power of two, in bytes, such as 64; not {align}.")
    tree = Tree(module)
    check_whole(module)  # refuses parameters that FSDP1 has partitioned
    selected = Selection(tree, include, exclude).tensors()
    with LOCK:
        require_records(
            tree
        )  # `trains_outside_blocks` reads the records of freezes that this finds
    key = (tuple(map(id, selected.values())), trainable_only, align)
    flats = vars(tree.root).get(_FLATS, {})
    if key in flats and not broken_link(flats[key]):
        return flats[key]  # type: ignore[no-any-return]

    flat = _flatten(tree, selected, trainable_only, align)
    intact = {arguments: old for arguments, old in flats.items() if not broken_link(old)}
    vars(tree.root)[_FLATS] = _Flats({**intact, key: flat})
    return flat


def _flatten(
    tree: Tree, selected: dict[str, nn.Parameter], trainable_only: bool, align: int | None
) -> FlatParameter:
    """Check the selected parameters, and move them into a new vector."""
    if not selected:
        raise FreezableError(
            "There is nothing to flatten: the selection has no parameters. Widen it."
        )
    left_out = {}
    if trainable_only:
        # A parameter that is off only for the length of an `as_frozen()` stays in.
        left_out = {
            name: param for name, param in selected.items() if not trains_outside_blocks(param)
        }
    params = {name: param for name, param in selected.items() if name not in left_out}
    if not params:
        raise FreezableError(
            "There is nothing to flatten: every selected parameter is frozen. Unfreeze some, "
            "or pass trainable_only=False."
        )
    _check_kinds(params)
    _check_separate(tree, params)
    first = next(iter(params.values()))
    if first.is_cuda:
        warn_of_slow_kernels(tree, list(params.values()), lay_out(params, align))

    torch.serialization.add_safe_globals([FlatParameter])  # so that `torch.load` accepts one
    # No flag has changed, but this makes us follow the model's DDP wrapper, so that we can average
    # the gradient of a loss that uses the vector.
    refresh_listeners(tree)
    with LOCK, torch.inference_mode(False):
        flat = make_flat(Layout(tree, params, left_out, align))
    ensure_override(tree.root, "register_parameter", _check_registration)
    return flat


def _check_registration(module: nn.Module, original: Any, name: str, param: nn.Parameter) -> None:
    """Overrides `register_parameter`, to refuse `self.flat = flatten_params(self)`."""
    if type(param) is FlatParameter and set(parts_of(param)) & set(Tree(module).params):
        raise FreezableError(
            f"As the attribute {name!r}, the flat parameter would be registered beside its own "
            "parts, and be counted, clipped and saved twice. Call flatten_params() wherever you "
            "need it: it returns the same tensor."
        )
    original(name, param)


def _check_kinds(params: dict[str, nn.Parameter]) -> None:
    """Refuse parameters that no vector can take, and a mix of dtypes or devices."""
    kinds: dict[str, list[str]] = {}
    for name, param in params.items():
        problem = _problem(param)
        if problem:
            names = [other for other, p in params.items() if _problem(p) == problem]
            raise FreezableError(f"Cannot flatten {listing(names)}: {problem}")
        kinds.setdefault(f"{param.dtype} on {param.device}", []).append(name)
    if len(kinds) > 1:
        found = "; ".join(f"{kind}: {listing(names, 3)}" for kind, names in kinds.items())
        raise FreezableError(
            f"One vector has one dtype and one device, but the selection has {found}. Flatten each "
            "kind by itself, or convert the model first."
        )


def _problem(param: nn.Parameter) -> str | None:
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
    if type(param) is not nn.Parameter and type(param.data) is not torch.Tensor:
        return "tensor subclasses keep their data in their own way. Exclude them."
    if param.layout is not torch.strided or not can_train(param) or param.is_inference():
        return (
            "sparse, integer and inference-mode parameters cannot train as a vector. Exclude them."
        )
    return None


def _check_separate(tree: Tree, params: dict[str, nn.Parameter]) -> None:
    """Refuse a parameter that shares memory with another tensor, as a move would separate them."""
    buffers = [buffer for module in tree.modules for buffer in module.buffers(recurse=False)]
    moved = set(params.values())
    for pair in pairs_sharing_memory([*tree.params, *buffers]):
        if not moved.isdisjoint(pair):
            names = {buffer: name for name, buffer in tree.root.named_buffers()}
            names.update({param: name for name, param in Paths.of_tree(tree).tensors().items()})
            kind = "parameters" if all(isinstance(t, nn.Parameter) for t in pair) else "tensors"
            raise FreezableError(
                f"{names[pair[0]]!r} and {names[pair[1]]!r} are different {kind} over the same "
                "memory, and flattening would separate them. Tie them by assigning one Parameter "
                "to both, or exclude both."
            )


_TENSOR_CORE_BYTES = 16


def warn_of_slow_kernels(tree: Tree, params: list[nn.Parameter], places: list[Place]) -> None:
    """Warn if `places`, where the `params` would lie in the vector, would slow a GPU down."""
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
    in_rnns = {param for owner, _, param in tree.slots if isinstance(owner, nn.RNNBase)}
    moved = [place.name for param, place in zip(params, places) if param in in_rnns]
    if moved:
        warn(
            f"{listing(moved)} would leave the buffer in which cuDNN wants an RNN's weights, so "
            "each call would copy them. Pass exclude=nn.RNNBase, and give the optimizer the RNN's "
            "parameters beside the flat one."
        )
