"""A stored parameter: a tensor with a shape, a dtype and a device, but no memory of its own.

A parameter is stored in place, and is brought back in place, so optimizers and ties never notice.

Its exact values lie in host memory or in a file. A `Policy` says where, and whether a small copy in
int8 or half precision stays on the device.

A stored tensor's `_freezable_source` says which `weight` it views. If the source has a `cast`, the
tensor stands for that weight's copy in another dtype, which is worked out at each use.
"""

from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor, nn

from ..._core.transaction import in_transaction
from ..._errors import FreezableError
from ..._torch.private.autograd import is_fake, set_gradient_hooks
from ..._torch.private.subclasses import (
    IS_PARAMETER,
    NO_TORCH_FUNCTION,
    drop_hooks,
    layout_of,
    make_wrapper,
    set_flag_directly,
    swap_contents,
)
from ..._torch.tensors import HALF
from ..._training.distributed.ddp import leave_out_of_next_ddp_reducer, mark_ddp_reducers_stale
from .host import page_out_if_mapped
from .operators import handler_for
from .views import (
    Source,
    StoredView,
    copy_exact_to_device,
    expose_values_for_writing,
    make_stored_view,
    read_exact_on_device,
)
from .weight import Policy, Weight, is_dense

#: A parameter with fewer elements stays on the device, since a file takes whole pages and each use
#: of a stored tensor takes some time.
MIN_SIZE = 4096
#: The attributes that we set on a stored tensor.
_OUR_ATTRIBUTES = ("_freezable_source", IS_PARAMETER)


class StoredTensor(StoredView):
    """A frozen parameter whose values are off the device, or a view of one.

    Some methods of a tensor bypass `__torch_dispatch__` and use the tensor's memory directly. A
    stored tensor has no memory, so this class overrides those methods.
    """

    __torch_function__ = NO_TORCH_FUNCTION

    def __new__(cls, data: Tensor, requires_grad: bool = True) -> Any:
        """Return an ordinary parameter, for libraries that call `type(param)(data, flag)`."""
        return nn.Parameter(data, requires_grad)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return handler_for(func)(func, args, kwargs or {})

    @property
    def data(self) -> Tensor:
        # Give a view that always reads the exact values. peft merges and unmerges adapters through
        # `.data`, even inside `forward`, and would write the small copy's error into the weight.
        source = self._freezable_source._replace(bypasses_small_copy=True)
        return make_stored_view(self, layout_of(self), source)

    @data.setter
    def data(self, value: Tensor) -> None:
        _assign_data(self, value)

    @property
    def requires_grad(self) -> bool:
        return super().requires_grad

    @requires_grad.setter
    def requires_grad(self, flag: bool) -> None:
        # A weight needs its memory to train, so bring it back if the user sets the flag by hand.
        # Our own calls, such as `unfreeze`, set the flag inside a transaction. For those calls, the
        # listener in `keeper.py` decides afterwards whether to bring the weight back.
        is_unfrozen_by_hand = flag is True and not in_transaction()
        # Setting the flag of a mere view, such as `param.data`, does not unfreeze the parameter.
        if is_unfrozen_by_hand and isinstance(self, nn.Parameter):
            bring_back_to_device(self)
        set_flag_directly(self, flag)

    def requires_grad_(self, requires_grad: bool = True) -> Tensor:
        self.requires_grad = requires_grad
        return self

    def set_(self, *args: Any, **kwargs: Any) -> Tensor:
        """Treat `set_(tensor)` as `.data = tensor`. `parametrize` replaces a weight in that way."""
        if len(args) == 1 and isinstance(args[0], Tensor) and not kwargs:
            _assign_data(self, args[0])
            return self
        return super().set_(*args, **kwargs)

    def data_ptr(self) -> int:
        """Where the exact values lie. Libraries compare these addresses to find ties."""
        source = self._freezable_source
        if source.cast:  # a copy in another dtype does not lie in the weight's memory
            return 0
        return source.weight.exact_values.data_ptr() + int(self.storage_offset()) * self.itemsize

    def untyped_storage(self) -> Any:
        """The storage of the weight's exact values, unless this tensor is a cast."""
        if self._freezable_source.cast:  # a cast does not lie in that storage, so let torch answer
            return super().untyped_storage()
        return self._freezable_source.weight.exact_values.untyped_storage()

    def tolist(self) -> Any:
        return read_exact_on_device(self).tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return _share_or_copy_exact(self).numpy(force=force)

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any:
        return _share_or_copy_exact(self).__dlpack__(*args, **kwargs)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(_wrap_like(self, read_exact_on_device(self)))

    def __format__(self, specification: str) -> str:
        return format(_wrap_like(self, read_exact_on_device(self)), specification)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return _wrap_like(self, self.clone().detach())

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickle this as an ordinary tensor, with the attributes that others have set on it."""
        plain = _wrap_like(self, _share_or_copy_exact(self))
        # A tensor from `FakeTensorMode` has its own state in `vars`, which this would overwrite.
        if not is_fake(plain):
            vars(plain).update(_without_our_attributes(vars(self)))
        return plain.__reduce_ex__(protocol)  # type: ignore[no-untyped-call]


def stored_weight_of(tensor: object) -> Weight | None:
    """The values that a compressed or offloaded tensor views, or None for anything else."""
    return tensor._freezable_source.weight if isinstance(tensor, StoredTensor) else None


def can_store(values: Tensor, policy: Policy) -> bool:
    """Whether a parameter with these values can be stored under this policy.

    The values must be a large, ordinary floating-point tensor with two or more dimensions, whose
    elements fill their memory without gaps. A tensor from `FakeTensorMode` counts as ordinary.
    """
    if type(values) not in (Tensor, nn.Parameter) and not is_fake(values):
        return False
    if values.layout is not torch.strided or values.is_nested or values.is_meta:
        return False
    dtypes: tuple[torch.dtype, ...] = (*HALF, torch.float32, torch.float64)
    # A small copy in half precision is only for a float32 weight that runs under autocast.
    if policy.small_dtype in HALF:
        dtypes = (torch.float32,)
    is_large = values.dim() > 1 and values.numel() >= MIN_SIZE  # vectors are not worth storing
    return values.dtype in dtypes and is_large and is_dense(values)


def store_off_device(param: Tensor, policy: Policy) -> None:
    """Make an ordinary parameter a stored one, in place. A failure changes nothing."""
    _store_values(param, policy, values=param)


def _store_values(param: Tensor, policy: Policy, *, values: Tensor) -> None:
    """Make a parameter a stored one, with a copy of these values. A failure changes nothing."""
    source = Source(Weight(values, policy))
    # The weight has copied only the elements of `values`, so they begin at offset 0 in its memory.
    layout = layout_of(values)._replace(offset=0)
    # Make `stored` an inference tensor only if `values` is one, whichever mode the caller is in.
    with torch.inference_mode(values.is_inference()):
        stored = make_wrapper(StoredTensor, layout, values.device)
    stored._freezable_source = source
    page_out_if_mapped(values)  # a mapped checkpoint would otherwise stay in memory
    # A graph from an earlier forward pass may still send a gradient to the parameter's old data.
    # If the parameter is stored already, we dealt with such graphs when we first stored it. An
    # inference tensor gets no gradient.
    may_be_in_graph = type(param) is nn.Parameter and not param.is_inference()
    displaced = _swap_in(param, stored)
    if may_be_in_graph:
        _pass_gradients_on(old=displaced, param=param)


def _pass_gradients_on(old: Tensor, param: Tensor) -> None:
    """Have a gradient that reaches `old`, which has the former data of `param`, go to `param`.

    A graph from before the freeze still leads to `old`. If the parameter is unfrozen again before
    that graph's backward pass, as a GAN's critic may be, the parameter has to get the gradient.
    """

    def pass_on(old: Tensor) -> None:
        gradient, old.grad = old.grad, None
        if param.requires_grad:
            param.backward(gradient)  # type: ignore[no-untyped-call]

    old.grad = None
    old.requires_grad = True
    drop_hooks(old)  # the user's hooks run for `param`, and must not run twice
    # Autograd calls `pass_on(old)` each time that it has accumulated a gradient in `old.grad`.
    set_gradient_hooks(old, OrderedDict({0: pass_on}))


def bring_back_to_device(param: StoredTensor) -> None:
    """Make a stored parameter an ordinary one again, with its exact values."""
    weight = param._freezable_source.weight
    with torch.inference_mode(param.is_inference()):
        plain = nn.Parameter(copy_exact_to_device(param), requires_grad=False)
    # If the values lie in a file, copying them has read the file into host memory. Free it again.
    weight.free_file_pages()
    _swap_in(param, plain)


def _swap_in(tensor: Tensor, new: Tensor) -> Tensor:
    """Swap the class and the data of `new` into `tensor`. Returns `new`, now with the old data."""
    _swap_keeping_attributes(tensor, new)
    # Have DDP replace its reducer, which is bound to the old data and would miss new gradients.
    mark_ddp_reducers_stale([tensor])
    if not tensor.requires_grad:  # the new reducer should reserve no memory for a frozen tensor
        leave_out_of_next_ddp_reducer([tensor])
    return new


def _swap_keeping_attributes(tensor: Tensor, new: Tensor) -> None:
    """Swap two tensors' classes and data. `tensor` keeps the attributes that others have set on it.

    Our own attributes belong to the data, and so go with it.
    """
    outgoing = dict(vars(tensor))
    incoming = dict(vars(new))
    if isinstance(tensor, nn.Parameter) and type(new) is not nn.Parameter:
        incoming[IS_PARAMETER] = True  # keeps `isinstance(tensor, nn.Parameter)` true
    # `swap_contents` moves no attributes, so move them here. `tensor` gains the incoming ones
    # before the swap, and loses our outdated ones only after it. A Ctrl-C in between then cannot
    # leave `tensor` as a stored tensor with no `_freezable_source`.
    vars(tensor).update(incoming)
    swap_contents(tensor, new)
    vars(new).clear()
    vars(new).update(outgoing)  # a graph may still read the old data through `new`
    for name in _OUR_ATTRIBUTES:
        if name not in incoming:
            vars(tensor).pop(name, None)


def _assign_data(tensor: StoredTensor, value: Tensor) -> None:
    """Do `tensor.data = value`, which is also how `Module.to()` converts each parameter."""
    if isinstance(value, StoredTensor):
        _assign_stored(tensor, value)
    else:
        _assign_plain(tensor, value)


def _assign_stored(tensor: StoredTensor, value: StoredTensor) -> None:
    """Do `tensor.data = value`, where both tensors are stored.

    `tensor` normally becomes a view of the weight of `value`. It gets a copy of the values instead
    in three cases:

    - The two weights have different policies, and `tensor` has to keep its own policy.
    - `value` is a cast, so its values are not the weight's values.
    - `value` views the very elements that `tensor` is a cast of. Such a cast becomes an ordinary
      tensor, with memory of its own.
    """
    old, new = tensor._freezable_source, value._freezable_source
    views_same_elements = new.weight is old.weight and layout_of(value) == layout_of(tensor)
    if views_same_elements and new.cast is old.cast:  # `weight.data += delta` assigns it to itself
        return
    differs_only_in_cast = views_same_elements and new.cast is not old.cast
    can_share_weight = new.weight.policy is old.weight.policy and new.cast is None
    if can_share_weight and not differs_only_in_cast:
        _share_weight(tensor, value)
    else:
        _assign_plain(tensor, value.clone())


def _share_weight(tensor: StoredTensor, value: StoredTensor) -> None:
    """Make `tensor` view the same elements of the same weight as `value`, with no copy.

    If `tensor` is a parameter, its forward passes read the small copy, even if `value` bypasses
    that copy. This matters when a program keeps `backup = param.data`, which does bypass it, and
    later sets `param.data = backup`. If `tensor` is not a parameter, it reads the exact values.
    """
    is_parameter = isinstance(tensor, nn.Parameter)
    source = Source(value._freezable_source.weight, bypasses_small_copy=not is_parameter)
    _swap_in(tensor, make_stored_view(value, layout_of(value), source))


def _assign_plain(tensor: StoredTensor, value: Tensor) -> None:
    """Give a stored tensor the values of an ordinary tensor.

    A parameter stays stored if the new values can be stored. Otherwise `tensor` becomes ordinary.
    """
    policy = tensor._freezable_source.weight.policy
    if not isinstance(tensor, nn.Parameter):
        _swap_in(tensor, value.data)
    elif can_store(value, policy) and not _is_part_of_larger_buffer(value):
        _store_values(tensor, policy, values=value)
    else:
        _swap_in(tensor, nn.Parameter(value.data, requires_grad=False))


def _is_part_of_larger_buffer(value: Tensor) -> bool:
    """Whether `value` is a slice of a larger storage.

    A program that assigns such a slice wants the parameter to share that storage, so the parameter
    must not be stored.
    """
    return value.untyped_storage().nbytes() != value.nbytes


def check_assignment(target: Tensor, value: Tensor) -> None:
    """Refuse `target.data = value` if only `value` is stored. torch would crash later."""
    if isinstance(value, StoredTensor) and not isinstance(target, StoredTensor):
        raise FreezableError(
            "Cannot assign a compressed or offloaded weight to the .data of another tensor, since "
            "it has no memory to share. Assign a .clone() of it, or use copy_()."
        )


def _without_our_attributes(attributes: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in attributes.items() if key not in _OUR_ATTRIBUTES}


def _wrap_like(tensor: StoredTensor, plain: Tensor) -> Tensor:
    """Return `plain` as a parameter if `tensor` is a parameter, and otherwise as it is."""
    if isinstance(tensor, nn.Parameter):
        return nn.Parameter(plain, tensor.requires_grad)
    return plain


def _share_or_copy_exact(tensor: StoredTensor) -> Tensor:
    """The exact values as a plain tensor on the same device, for NumPy, DLPack or a pickle.

    On a CPU the result shares the weight's memory, so that a write to the array from `numpy()`
    changes the weight, as for an ordinary tensor. On any other device the result is a copy.
    """
    if tensor.is_cpu:
        return expose_values_for_writing(tensor)
    return read_exact_on_device(tensor)
