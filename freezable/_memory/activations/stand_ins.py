"""Small stand-ins for saved tensors, from which the backward pass computes the same gradients.

A *stand-in* is a callable that autograd keeps in place of a saved tensor. The tensor that it
returns has the strides of the original, since they decide which kernel runs.
"""

import functools
import math
import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.autograd.graph import Node

from ..._torch.private.autograd import has_other_users, has_storage, version
from ..._torch.tensors import bytes_spanned, pack_bits_

#: The backward pass calls it, and uses the result in place of the saved tensor.
StandIn: TypeAlias = Callable[[], Tensor]


class Elementwise(NamedTuple):
    """An elementwise function with its other arguments, such as `torch.clamp` with `(0, 6)`."""

    function: Callable[..., Tensor]
    settings: tuple[Any, ...]


def short_indices(tensor: Tensor, limit: int) -> StandIn:
    """A stand-in that keeps indices in the narrowest dtype that fits. All are below `limit`."""
    dtypes = (torch.uint8, torch.uint16, torch.int32, torch.int64)
    narrowest = next(dtype for dtype in dtypes if limit - 1 <= torch.iinfo(dtype).max)
    narrowed = tensor.to(narrowest)
    return lambda: narrowed.long()


def nonzero_bits(tensor: Tensor) -> StandIn:
    """A stand-in for a ReLU's output, which keeps only whether each element is nonzero."""
    return _one_bit_each(tensor, Tensor.bool, if_true=1.0, if_false=0.0)


def positive_bits(tensor: Tensor) -> StandIn:
    """A stand-in that keeps only whether each element is above zero, as a leaky ReLU needs."""
    return _one_bit_each(tensor, lambda x: x > 0, if_true=1.0, if_false=-1.0)


def sign_bits(tensor: Tensor) -> StandIn:
    """A stand-in for PReLU's input, which keeps only the sign of each element: -1, 0 or 1.

    Zero needs its own value. PReLU's first derivative treats zero as negative, and its second
    derivative treats zero as positive.
    """
    plus_or_minus_one = _one_bit_each(tensor, lambda x: x > 0, if_true=1.0, if_false=-1.0)
    one_where_zero = _one_bit_each(tensor, lambda x: x == 0, if_true=1.0, if_false=0.0)
    return _sum_of(plus_or_minus_one, one_where_zero)  # a zero comes back as -1 + 1


def slope_bits(tensor: Tensor, operation: Elementwise) -> StandIn | None:
    """A stand-in for the input of an operation that has only two slopes, zero and another.

    It keeps a bit for each element, which says whether the slope there is nonzero. Each element
    comes back as an example input with the same slope. For `clamp(x, 0, 6)`, elements between the
    bounds come back as 3.0, and those outside as inf. Returns None if we cannot find an example
    input for each of the two slopes.
    """
    examples = _find_example_inputs(operation, tensor.dtype)
    if examples is None:
        return None
    has_slope = functools.partial(_has_slope, operation)
    stand_in = _one_bit_each(tensor, has_slope, if_true=examples.sloped, if_false=examples.flat)
    if tensor.is_cpu and tensor.max().isnan():  # the maximum is NaN if any element is
        return _with_nans_restored(stand_in, tensor)
    return stand_in


def _with_nans_restored(stand_in: StandIn, tensor: Tensor) -> StandIn:
    """A stand-in that gives NaN wherever `tensor` has NaN, and otherwise what `stand_in` gives.

    On a CPU, a NaN's slope depends on whether it falls in a kernel's vectorised part. So the
    backward kernel has to see the NaN itself, at the same position.
    """
    nan_or_zero = _one_bit_each(tensor, Tensor.isnan, if_true=math.nan, if_false=0.0)
    return _sum_of(stand_in, nan_or_zero)


def _has_slope(operation: Elementwise, x: Tensor) -> Tensor:
    """For each element of `x`, whether the operation's derivative is nonzero there.

    This asks autograd, since the answer at a kink depends on torch's version and on the dtype.
    """
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        y = operation.function(x, *operation.settings)
    ones = y.detach().fill_(1)  # in the memory of `y`, whose values are not needed
    (derivative,) = torch.autograd.grad(y, x, ones)
    return derivative.bool()


class _ExampleInputs(NamedTuple):
    """One input at which an operation's derivative is zero, and one at which it is not."""

    flat: float
    sloped: float


@functools.lru_cache
def _find_example_inputs(operation: Elementwise, dtype: torch.dtype) -> _ExampleInputs | None:
    """The first candidate input at which the operation is flat, and the first at which it is not.

    Returns None if the operation is flat at all the candidates, or at none.
    """
    candidates = _candidate_inputs(operation)
    inputs = torch.tensor(candidates, dtype=torch.float64, device="cpu").to(dtype)
    results = list(zip(inputs.tolist(), _has_slope(operation, inputs).tolist()))
    flat = [value for value, has_slope in results if not has_slope]
    sloped = [value for value, has_slope in results if has_slope]
    if not flat or not sloped:
        return None
    return _ExampleInputs(flat=flat[0], sloped=sloped[0])


def _candidate_inputs(operation: Elementwise) -> list[float]:
    """Numbers at which to test the operation's slope, in order of preference."""
    candidates = [math.inf, -math.inf, 1.0, -1.0, 0.0]
    # A clamp to (2, 3) is flat at all of those, so first try the midpoint of its bounds. A bound of
    # None counts as 0. For an operation that has no two bounds, the number is not a real midpoint,
    # but it does no harm, since the caller tests each candidate.
    midpoint = sum(setting or 0.0 for setting in operation.settings) / 2
    if math.isnan(midpoint):  # the bounds are -inf and inf
        return candidates
    return [midpoint, *candidates]


def _sum_of(first: StandIn, second: StandIn) -> StandIn:
    """A stand-in that gives the sum of what two others give."""
    return lambda: first().add_(second())


def _one_bit_each(
    tensor: Tensor, test: Callable[[Tensor], Tensor], *, if_true: float, if_false: float
) -> StandIn:
    """A stand-in that keeps only the result of `test` for each element of a dense tensor.

    Each element comes back as `if_true` or as `if_false`.
    """
    # `unpack` must not refer to the tensor, or its memory would not be freed.
    shape = tensor.shape
    strides = tensor.stride()
    dtype = tensor.dtype
    in_memory_order = tensor.as_strided([tensor.numel()], [1])
    packed = pack_bits_(test(in_memory_order))

    def unpack() -> Tensor:
        table = _unpacking_table(if_true, if_false, dtype, packed.device)
        # Each packed byte picks a row of eight values. Row after row, they are in memory order.
        rows = table.index_select(0, packed.int())
        return rows.as_strided(shape, strides)

    return unpack


@functools.lru_cache
def _unpacking_table(
    if_true: float, if_false: float, dtype: torch.dtype, device: torch.device
) -> Tensor:
    """Row `byte` has the eight values that this byte's bits stand for, the lowest bit first."""
    rows = [[if_true if byte >> bit & 1 else if_false for bit in range(8)] for byte in range(256)]
    return torch.tensor(rows, dtype=dtype, device=device)


class _Scratch:
    """Memory that all `ShapeOnly` stand-ins on a device share under `create_graph=True`.

    Such a backward pass saves the tensor of each stand-in again. If each tensor had its own memory,
    the pass would hold more than it does without trimming.
    """

    #: The most that any `ShapeOnly` on the device needs.
    largest_nbytes = 0
    _memory: Tensor | None = None

    def reserve(self, nbytes: int) -> None:
        """Note that a stand-in may need this much. Nothing is allocated yet."""
        self.largest_nbytes = max(self.largest_nbytes, nbytes)

    def ensure_memory(self, nbytes: int, device: torch.device) -> Tensor:
        """Return the shared memory, with at least the `nbytes` that the caller has reserved.

        Memory that is missing or too small is allocated with room for the largest reservation.
        """
        if self._memory is None or len(self._memory) < nbytes:
            self._memory = torch.empty(self.largest_nbytes, dtype=torch.uint8, device=device)
        return self._memory


#: From this size on, a `ShapeOnly` borrows the memory of its node's gradient. That needs a hook.
_BYTES_WORTH_A_HOOK = 2**20

#: Weak, so that the memory goes with the last stand-in that may need it.
_scratch_by_device: weakref.WeakValueDictionary[torch.device, _Scratch] = (
    weakref.WeakValueDictionary()
)
#: Its attribute `gradient` is the gradient of the node that this thread is about to run backward.
_offered = threading.local()


class ShapeOnly:
    """Stands in for a tensor of which only the shape counts.

    A kernel needs real memory with the original's strides, though no value in it affects a result.
    So where possible, the kernel gets a view of memory that is allocated anyway, such as the memory
    of the gradient that has just arrived at the node.
    """

    __slots__ = ("device", "dtype", "nbytes", "scratch", "shape", "strides")

    def __init__(self, node: Node, tensor: Tensor) -> None:
        self.shape = tensor.shape
        self.strides = tensor.stride()
        self.dtype = tensor.dtype
        self.device = tensor.device
        self.nbytes = bytes_spanned(tensor)  # from the first element to the last, with any gaps
        self.scratch = _ensure_scratch(self.device)
        self.scratch.reserve(self.nbytes)
        if self.nbytes >= _BYTES_WORTH_A_HOOK:
            node.register_prehook(_offer_gradient_for_borrowing)

    def __call__(self) -> Tensor:
        empty = torch.empty(0, dtype=self.dtype, device=self.device)
        storage = self._borrow_or_allocate().untyped_storage()
        return empty.set_(storage, 0, self.shape, self.strides)

    def _borrow_or_allocate(self) -> Tensor:
        """A tensor with enough storage: the scratch memory, the node's gradient, or a new one."""
        gradient = _take_offered_gradient()  # even if we do not use it, so that it can be freed
        # A backward pass with `create_graph=True` saves our tensor again. That would keep a
        # borrowed gradient or a new tensor alive for each node, so all nodes share the scratch.
        if torch.is_grad_enabled():
            return self.scratch.ensure_memory(self.nbytes, self.device)
        if gradient is not None and self._fits_in(gradient):
            return gradient
        return torch.empty(self.nbytes, dtype=torch.uint8, device=self.device)

    def _fits_in(self, gradient: Tensor) -> bool:
        """Whether the gradient has plain memory on our device, with room for our tensor."""
        if type(gradient) is not Tensor or not has_storage(gradient):
            return False  # it is a subclass, a sparse tensor or a batch of `vmap`
        storage = gradient.untyped_storage()
        return storage.device == self.device and storage.nbytes() >= self.nbytes


def _ensure_scratch(device: torch.device) -> _Scratch:
    """The device's `_Scratch`, which is made if there is none."""
    scratch = _scratch_by_device.get(device)
    if scratch is None:  # use `setdefault`, in case another thread has just made one
        scratch = _scratch_by_device.setdefault(device, _Scratch())
    return scratch


def _offer_gradient_for_borrowing(gradients: tuple[Tensor | None, ...]) -> None:
    """A node's pre-hook. It lets the node's `ShapeOnly` borrow the incoming gradient's memory."""
    _offered.gradient = gradients[0]


def _take_offered_gradient() -> Tensor | None:
    """Return the gradient that a node's pre-hook has offered, if any, and drop our reference."""
    gradient: Tensor | None = vars(_offered).pop("gradient", None)
    return gradient


#: How many storages may wait to be shrunk. When one more comes, the oldest is left whole for good.
#: The limit keeps `shrink_pending_tensors` quick, as it checks them all many times in each pass.
_MOST_PENDING = 16


class ShrinkLater:
    """Stands in for a saved tensor: first with the tensor, later with what `shrink` makes of it.

    The tensor is shrunk only once nothing else holds it. A trainable layer or the caller may keep
    a ReLU's output anyway, and the output would then be kept twice, whole and as bits.
    """

    def __init__(self, tensor: Tensor, shrink: Callable[[Tensor], StandIn | None]) -> None:
        #: The whole tensor, until `shrink_pending_tensors` puts a smaller stand-in in its place.
        self.kept: Tensor | StandIn = tensor.detach()
        self.version = version(tensor)
        self.stream = _current_stream(tensor)
        self.shrink = shrink
        _pending.add(self, address=tensor.untyped_storage().data_ptr())

    def __call__(self) -> Tensor:
        kept = self.kept
        if not isinstance(kept, Tensor):
            return kept()
        # Autograd does not check for in-place changes once a stand-in has replaced a saved tensor.
        if version(kept) != self.version:
            raise RuntimeError(
                "One of the variables needed for gradient computation has been modified by an "
                f"inplace operation: an activation of shape {list(kept.shape)}. Make that "
                "operation out of place."
            )
        return kept


class _Pending(threading.local):
    """The stand-ins that this thread has made, and that wait for `shrink_pending_tensors`."""

    def __init__(self) -> None:
        #: By the address of their storage, oldest first. Weak, so as to keep no graph's tensors.
        self.by_address: dict[int, list[weakref.ref[ShrinkLater]]] = {}

    def add(self, stand_in: ShrinkLater, address: int) -> None:
        self.by_address.setdefault(address, []).append(weakref.ref(stand_in))
        if len(self.by_address) > _MOST_PENDING:
            oldest = next(iter(self.by_address))
            del self.by_address[oldest]  # its stand-ins just keep their whole tensors


_pending = _Pending()


def shrink_pending_tensors() -> None:
    """Shrink each of this thread's pending tensors whose memory nothing else uses any more."""
    for address, refs in list(_pending.by_address.items()):
        views = _whole_tensors(refs)
        if not views:  # the graph that held these stand-ins has been freed
            del _pending.by_address[address]
            continue
        any_view = next(iter(views.values()))  # they all have the same storage
        known_users = len(views)
        is_used_elsewhere = has_other_users(any_view, known_users)
        if not is_used_elsewhere:
            _shrink_views(views, storage_bytes=any_view.untyped_storage().nbytes())
            del _pending.by_address[address]


def _whole_tensors(refs: list[weakref.ref[ShrinkLater]]) -> dict[ShrinkLater, Tensor]:
    """The stand-ins that still exist and have not shrunk, each with the tensor that it keeps."""
    found = {}
    for ref in refs:
        stand_in = ref()
        if stand_in is not None and isinstance(stand_in.kept, Tensor):
            found[stand_in] = stand_in.kept
    return found


def _shrink_views(views: dict[ShrinkLater, Tensor], storage_bytes: int) -> None:
    """Shrink the saved views of one storage, unless that could take more memory than it frees.

    `storage_bytes` is the size of that storage. A view that was modified after it was saved stays
    whole, so that its `ShrinkLater` raises in the backward pass. A view that was saved on another
    stream stays whole too, since that stream may not have written its values yet.
    """
    # Each view gets its own stand-in, which may be half the view's size, as when int64 indices
    # become int32. So if overlapping views add up to over twice the storage, their stand-ins could
    # be larger than the storage.
    if sum(tensor.nbytes for tensor in views.values()) > 2 * storage_bytes:
        return
    for stand_in, tensor in views.items():
        if version(tensor) != stand_in.version or _current_stream(tensor) != stand_in.stream:
            continue
        smaller = stand_in.shrink(tensor)
        if smaller is not None:
            stand_in.kept = smaller


def _current_stream(tensor: Tensor) -> object:
    """The current stream of the tensor's device, or None on a CPU.

    A tensor is shrunk only on the stream that saved it, since another stream might read the tensor
    before it has been written.
    """
    if tensor.is_cpu:
        return None
    return torch.get_device_module(tensor.device).current_stream(tensor.device)
