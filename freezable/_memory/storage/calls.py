"""`compress_frozen` and `offload_frozen`: checking their arguments, and their handle.

A parameter is *stored* while its exact values are off the device. Each handle has a `Keeper`, which
stores the selected parameters while they are frozen, and brings them back when they are unfrozen.
"""

import os
import weakref
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

from ..._core.grad_map import ensure_records
from ..._core.listeners import announce_model_to_listeners
from ..._core.transaction import LOCK, on_rollback, transaction
from ..._errors import FreezableError, check_type, listing
from ..._selectors import Selection, Selector
from ..._torch.hooks import Handle
from ..._torch.private.fsdp import is_sharded
from ..._torch.tensors import HALF, engine_that_took_over
from ..._torch.tree import Tree
from ..._training.flat.parameter import params_in_flat_vectors
from .keeper import Keeper
from .tensor import stored_weight_of
from .weight import Policy

#: The handle of each keeper, which a repeated call returns. A keeper is kept alive by its model.
_handles: weakref.WeakKeyDictionary[Keeper, "FrozenStorage"] = weakref.WeakKeyDictionary()


def compress_frozen(
    module: nn.Module,
    *include: Selector,
    exclude: Selector | None = (),
    dtype: torch.dtype = torch.int8,
    path: str | os.PathLike[str] | None = None,
) -> "FrozenStorage":
    """Keep only a small copy of each frozen weight on the device, and its exact values elsewhere.

    >>> net = nn.Sequential(nn.Linear(256, 256), nn.Linear(256, 2))
    >>> before = net[0].weight.clone()
    >>> freezable.compress_frozen(freezable.freeze(net, "0"))
    <frozen storage: 1 weight compressed to int8, 192,512 bytes saved>
    >>> net(torch.randn(3, 256)).sum().backward()
    >>> torch.equal(freezable.unfreeze(net)[0].weight, before)
    True

    The small copy serves the products and look-ups of a forward pass, and of its backward pass.
    Every other read gives the exact values, and every write goes to them. So saving, loading,
    copying and merging an adapter lose nothing.

    A weight that you unfreeze later comes back bit for bit. A weight that you freeze later is
    compressed by the next forward pass. Vectors and other small tensors stay as they are.

    Args:
        module: Any module that is not sharded.
        include: What to compress whenever it is frozen. With none, everything.
        exclude: What to leave alone.
        dtype: The small copies' dtype. `torch.int8` has a scale for each block of about 64 values.
            `torch.bfloat16` and `torch.float16` are for a float32 model that runs under autocast in
            that dtype. They leave embeddings alone, and results stay bit-identical.
        path: A folder on a disk, for the exact values. Without one they go to host memory, or for
            a model on the CPU to the system's temporary folder.

    Returns:
        A handle. Its `remove()`, or the end of its `with` block, brings every weight back.
    """
    check_type("dtype", dtype, torch.dtype)
    if dtype not in (torch.int8, *HALF):
        raise FreezableError(
            f"dtype must be torch.int8, torch.bfloat16 or torch.float16, not {dtype}."
        )
    return _store_frozen(module, include, exclude, small_dtype=dtype, path=path)


def offload_frozen(
    module: nn.Module,
    *include: Selector,
    exclude: Selector | None = (),
    path: str | os.PathLike[str] | None = None,
) -> "FrozenStorage":
    """Keep frozen weights off the device, and fetch each one for each use.

    >>> net, x = nn.Sequential(nn.Linear(256, 256), nn.Linear(256, 2)), torch.randn(3, 256)
    >>> before = net(x)
    >>> freezable.offload_frozen(freezable.freeze(net, "0"))
    <frozen storage: 1 weight offloaded, 262,144 bytes saved>
    >>> torch.equal(net(x), before)
    True

    Results are bit-identical, and saving, loading and copying lose nothing. A weight that you
    unfreeze later comes back to the device. A weight that you freeze later is offloaded by the next
    forward pass. Vectors and other small tensors stay as they are.

    Args:
        module: Any module that is not sharded.
        include: What to offload whenever it is frozen. With none, everything.
        exclude: What to leave alone.
        path: A folder on a disk, for the weights. Without one they go to host memory, or for a
            model on the CPU to the system's temporary folder.

    Returns:
        A handle. Its `remove()`, or the end of its `with` block, brings every weight back.
    """
    return _store_frozen(module, include, exclude, small_dtype=None, path=path)


class FrozenStorage(Handle):
    """The handle of `compress_frozen` and `offload_frozen`. It prints what the device is spared.

    >>> with freezable.offload_frozen(freezable.freeze(nn.Linear(64, 64))) as handle:
    ...     isinstance(handle, freezable.FrozenStorage)
    True
    >>> handle
    <frozen storage: no weights>
    """

    def __init__(self, keeper: Keeper) -> None:
        super().__init__()
        self._keeper = weakref.ref(keeper)

    def remove(self) -> None:
        """Bring every weight back, and delete the files. A second `remove()` does nothing.

        >>> layer = freezable.freeze(nn.Linear(64, 64))
        >>> freezable.offload_frozen(layer).remove()
        >>> type(layer.weight)
        <class 'torch.nn.parameter.Parameter'>
        """
        keeper = self._keeper()
        if keeper is not None:
            keeper.end()
            _handles.pop(keeper, None)

    def __repr__(self) -> str:
        keeper = self._keeper()
        stored = [] if keeper is None else keeper.stored_params()
        return f"<frozen storage: {describe_storage(stored) or 'no weights'}>"


def describe_storage(params: Iterable[Tensor]) -> str:
    """A text such as "2 weights offloaded, 32,768 bytes saved", or "" if none is stored."""
    weights = {weight for weight in map(stored_weight_of, params) if weight is not None}
    if not weights:
        return ""
    parts = []
    for dtype in (torch.int8, *HALF, None):
        count = sum(weight.policy.small_dtype == dtype for weight in weights)
        if count:
            how = f"compressed to {str(dtype).removeprefix('torch.')}" if dtype else "offloaded"
            parts.append(f"{count:,} {'weight' if count == 1 else 'weights'} {how}")
    full_bytes = sum(weight.exact_values.nbytes for weight in weights)
    bytes_on_device = sum(
        tensor.nbytes for weight in weights for tensor in weight.tensors_on_device
    )
    return f"{', '.join(parts)}, {full_bytes - bytes_on_device:,} bytes saved"


@transaction
def _store_frozen(
    module: nn.Module,
    include: Sequence[Selector],
    exclude: Selector | None,
    *,
    small_dtype: torch.dtype | None,
    path: str | os.PathLike[str] | None,
) -> FrozenStorage:
    """Compress the selected frozen weights to `small_dtype`, or offload them if it is None.

    A call that repeats an earlier one returns the earlier handle. Any other call raises if it
    selects a parameter that an earlier handle still covers.
    """
    tree = Tree(module)
    check_type("path", path, str, os.PathLike, type(None))
    policy = Policy(small_dtype, folder=None if path is None else os.path.abspath(path))
    selection = Selection(tree, include, exclude)
    with LOCK:
        # Give each parameter the record in which we note its freezes. This raises inside
        # `functional_call`, where plain tensors stand in for the parameters that we would store.
        ensure_records(tree)
    selected = selection.tensors()
    _check_own_their_memory(selected)
    params = _storable_among(selected, tree, small_dtype)
    if small_dtype in HALF:
        _check_some_are_float32(params, small_dtype)

    for keeper, handle in list(_handles.items()):
        if _is_repeat(keeper, tree, params, policy):
            keeper.store_frozen()
            return handle
        _check_no_overlap(keeper, params)
    return _start_keeper(tree, set(params.values()), policy)


def _start_keeper(tree: Tree, params: set[nn.Parameter], policy: Policy) -> FrozenStorage:
    """Attach a new keeper for these parameters, store those that are frozen, and give a handle."""
    if policy.folder is not None:
        os.makedirs(policy.folder, mode=0o700, exist_ok=True)
    slots = [(owner, name, param) for owner, name, param in tree.slots if param in params]
    keeper = Keeper(tree, slots, policy)
    handle = _handles[keeper] = FrozenStorage(keeper)
    on_rollback(handle.remove)
    # Storing a weight swaps its data, after which our DDP support must rebuild DDP's reducer. So
    # tell that support of the model, which may never have been through `freeze`. This also makes
    # code that was compiled earlier check the parameters again.
    announce_model_to_listeners(tree)
    keeper.attach(tree)
    keeper.store_frozen()
    return handle


def _check_own_their_memory(params: dict[str, nn.Parameter]) -> None:
    """Raise if something else manages the memory of any of these parameters.

    That may be sharding, an engine such as DeepSpeed, or the flat vector of a `FlatParameter`.
    """
    sharded = [
        name for name, param in params.items() if is_sharded(param) or engine_that_took_over(param)
    ]
    if sharded:
        raise FreezableError(
            f"Cannot compress or offload {listing(sharded, 4)}: they are sharded or wrapped by an "
            "engine, which manages their memory. Use that engine's own offloading."
        )
    in_vectors = set(params_in_flat_vectors())
    flat = [name for name, param in params.items() if param in in_vectors]
    if flat:
        raise FreezableError(
            f"Cannot compress or offload {listing(flat, 4)}: they are part of a flat vector. Leave "
            "them out with exclude=."
        )


def _storable_among(
    selected: dict[str, nn.Parameter], tree: Tree, small_dtype: torch.dtype | None
) -> dict[str, nn.Parameter]:
    """The selected parameters that are of a kind to store, whether or not they are frozen yet.

    Vectors such as biases are left out, since they are too small to be worth storing.
    """
    skipped_owners: tuple[type, ...] = (nn.RNNBase,)  # cuDNN wants an RNN's weights in one buffer
    if small_dtype in HALF:
        # Autocast runs embeddings in float32, so a half-precision copy would change the results.
        skipped_owners += (nn.Embedding, nn.EmbeddingBag)
    skipped = {param for owner, _, param in tree.slots if isinstance(owner, skipped_owners)}
    return {
        name: param
        for name, param in selected.items()
        if param not in skipped and _may_be_matrix(param)
    }


def _may_be_matrix(param: nn.Parameter) -> bool:
    """Whether the parameter has two or more dimensions, or is lazy and has no shape yet."""
    return nn.parameter.is_lazy(param) or param.dim() > 1


def _check_some_are_float32(params: dict[str, nn.Parameter], half_dtype: torch.dtype) -> None:
    """Raise if copies in half precision would serve none of these parameters."""
    dtypes = [param.dtype for param in params.values()]
    if dtypes and torch.float32 not in dtypes:
        raise FreezableError(
            f"dtype={half_dtype} is for a float32 model, but these weights are {dtypes[0]}. Use "
            "dtype=torch.int8, or offload_frozen."
        )


def _is_repeat(keeper: Keeper, tree: Tree, params: dict[str, nn.Parameter], new: Policy) -> bool:
    """Whether this keeper was made for the same model, parameters and settings."""
    old = keeper.policy
    has_same_settings = old.small_dtype == new.small_dtype and old.folder == new.folder
    if keeper.root() is not tree.root or not has_same_settings:
        return False
    return keeper.selected_params() == set(params.values())


def _check_no_overlap(keeper: Keeper, params: dict[str, nn.Parameter]) -> None:
    """Raise if this keeper already follows any of these parameters."""
    earlier = keeper.selected_params()
    taken = [name for name, param in params.items() if param in earlier]
    if taken:
        raise FreezableError(
            f"An earlier call of compress_frozen or offload_frozen covers {listing(taken, 4)}. "
            "Leave them out with exclude=, or call that handle's remove() first."
        )
