"""A stored parameter: a tensor with a shape, a dtype and a device, but no memory of its own.

A parameter becomes one in place, and goes back in place, so optimizers and ties never notice.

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
from ..._training.distributed.ddp import give_up_buckets, note_new_dtypes
from .host import page_out
from .operators import handler_for
from .views import Source, StoredView, lend, make_view, on_host, read_exactly
from .weight import Policy, Weight, is_dense

#: Smaller parameters stay, since a file takes whole pages and each use of one takes some time.
MIN_SIZE = 4096
_SOURCE = "_freezable_source"


class StoredTensor(StoredView):
    """A frozen parameter whose values are off the device, or a view of one.

    It overrides the methods that bypass `__torch_dispatch__`, since those would use its own memory,
    and it has none.
    """

    __torch_function__ = NO_TORCH_FUNCTION

    def __new__(cls, data: Tensor, requires_grad: bool = True) -> Any:
        """Libraries make a parameter's replacement with `type(param)(data, requires_grad)`."""
        return nn.Parameter(data, requires_grad)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return handler_for(func)(func, args, kwargs or {})

    @property
    def data(self) -> Tensor:
        # peft merges and unmerges through `.data`, and may do so inside `forward`.
        return make_view(self, layout_of(self), self._freezable_source._replace(is_exact=True))

    @data.setter
    def data(self, value: Tensor) -> None:
        _assign(self, value)

    @property
    def requires_grad(self) -> bool:
        return super().requires_grad

    @requires_grad.setter
    def requires_grad(self, flag: bool) -> None:
        # A flag that is set by hand brings the weight back here. Our own calls leave that to the
        # keeper's listener, since a schedule may unfreeze a weight only to check its stages.
        if flag is True and isinstance(self, nn.Parameter) and not in_transaction():
            bring_back(self)
        set_flag_directly(self, flag)

    def requires_grad_(self, requires_grad: bool = True) -> Tensor:
        self.requires_grad = requires_grad
        return self

    def set_(self, *args: Any, **kwargs: Any) -> Tensor:
        """`parametrize` replaces a weight's values with `set_(tensor)`."""
        if len(args) == 1 and isinstance(args[0], Tensor) and not kwargs:
            _assign(self, args[0])
            return self
        return super().set_(*args, **kwargs)

    def data_ptr(self) -> int:
        """Where the exact values lie. Libraries compare these addresses to find ties."""
        source = self._freezable_source
        if source.cast:  # a copy in another dtype does not lie in the weight's memory
            return 0
        return source.weight.exact.data_ptr() + int(self.storage_offset()) * self.itemsize

    def untyped_storage(self) -> Any:
        if self._freezable_source.cast:
            return super().untyped_storage()
        return self._freezable_source.weight.exact.untyped_storage()

    def tolist(self) -> Any:
        return read_exactly(self).tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return _as_plain(self).numpy(force=force)

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any:
        return _as_plain(self).__dlpack__(*args, **kwargs)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(_like_original(self, read_exactly(self)))

    def __format__(self, specification: str) -> str:
        return format(_like_original(self, read_exactly(self)), specification)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return _like_original(self, self.clone().detach())

    def __reduce_ex__(self, protocol: Any) -> Any:
        plain = _like_original(self, _as_plain(self))
        if not is_fake(plain):
            vars(plain).update(_without_ours(vars(self)))
        return plain.__reduce_ex__(protocol)  # type: ignore[no-untyped-call]


def weight_of(tensor: object) -> Weight | None:
    return tensor._freezable_source.weight if isinstance(tensor, StoredTensor) else None


def can_store(values: Tensor, policy: Policy) -> bool:
    """Whether these values are a matrix, a table or a kernel of the kind that the policy takes."""
    if type(values) not in (Tensor, nn.Parameter) and not is_fake(values):
        return False
    if values.layout is not torch.strided or values.is_nested or values.is_meta:
        return False
    # A small copy in half precision stands for what autocast makes of a float32 weight.
    dtypes = (torch.float32,) if policy.dtype in HALF else (*HALF, torch.float32, torch.float64)
    is_large = values.dim() > 1 and values.numel() >= MIN_SIZE
    return values.dtype in dtypes and is_large and is_dense(values)


def store(param: Tensor, values: Tensor, policy: Policy) -> None:
    """Make a parameter a stored one, with a copy of these values. A failure changes nothing."""
    source = Source(Weight(values, policy))
    layout = layout_of(values)._replace(offset=0)
    with torch.inference_mode(values.is_inference()):
        stored = make_wrapper(StoredTensor, layout, values.device)
    stored._freezable_source = source
    page_out(values)  # they may lie in a mapped checkpoint, which would stay in memory
    was_plain = type(param) is nn.Parameter and not param.is_inference()
    _become(param, stored)  # a swap, after which `stored` has the old data
    if was_plain:
        _pass_gradients_on(stored, param)


def _pass_gradients_on(old: Tensor, param: Tensor) -> None:
    """Have a gradient that reaches `old`, which has the former data of `param`, go to `param`.

    A graph from before the freeze still leads to `old`. If the parameter is unfrozen again before
    that graph's backward pass, as a GAN's critic may be, it has to get the gradient.
    """

    def pass_on(old: Tensor) -> None:
        gradient, old.grad = old.grad, None
        if param.requires_grad:
            param.backward(gradient)  # type: ignore[no-untyped-call]

    old.grad = None
    old.requires_grad = True
    drop_hooks(old)  # the user's hooks run for `param`, and must not run twice
    set_gradient_hooks(old, OrderedDict({0: pass_on}))


def bring_back(param: StoredTensor) -> None:
    """Make a stored parameter an ordinary one again, with its exact values."""
    weight = param._freezable_source.weight
    with torch.inference_mode(param.is_inference()):
        if param._freezable_source.cast:
            values = read_exactly(param).clone()
        else:
            values = on_host(param).to(param.device, copy=True)
        plain = nn.Parameter(values, requires_grad=False)
    weight.drop_pages()  # free the host memory that reading its file has taken
    _become(param, plain)


def _become(tensor: Tensor, new: Tensor) -> None:
    """Give a tensor the class and the data of a new one. It keeps its identity and attributes."""
    old_attributes, new_attributes = dict(vars(tensor)), dict(vars(new))
    if isinstance(tensor, nn.Parameter) and type(new) is not nn.Parameter:
        new_attributes[IS_PARAMETER] = True  # keeps `isinstance(tensor, nn.Parameter)` true
    # In this order, a Ctrl-C at any point leaves a tensor that has its values.
    vars(tensor).update(new_attributes)
    swap_contents(tensor, new)
    vars(new).clear()
    vars(new).update(old_attributes)  # a graph may still read the old data through `new`
    for name in {_SOURCE, IS_PARAMETER} - new_attributes.keys():
        vars(tensor).pop(name, None)
    # As after a change of dtype, DDP's reducer has the old data, and would miss the new gradient.
    note_new_dtypes([tensor])
    if not tensor.requires_grad:  # DDP's buckets would keep memory for its gradient
        give_up_buckets([tensor])


def _assign(tensor: StoredTensor, value: Tensor) -> None:
    """`tensor.data = value`, which is also how `Module.to()` converts each parameter.

    A parameter stays stored if the new values allow it. Otherwise it becomes an ordinary one.
    """
    policy = tensor._freezable_source.weight.policy
    is_parameter = isinstance(tensor, nn.Parameter)
    if isinstance(value, StoredTensor):
        source = value._freezable_source
        if source.weight is weight_of(tensor) and layout_of(value) == layout_of(tensor):
            if source.cast is tensor._freezable_source.cast:
                return  # as in `weight.data += delta`
        elif source.weight.policy is policy and not source.cast:  # as when a backup is put back
            source = source._replace(is_exact=not is_parameter)
            _become(tensor, make_view(value, layout_of(value), source))
            return
        value = value.clone()
    # A slice of a larger buffer is meant to stay a part of it, so it is not stored.
    is_whole = can_store(value, policy) and value.untyped_storage().nbytes() == value.nbytes
    if is_parameter and is_whole:
        store(tensor, value, policy)
    elif is_parameter:
        _become(tensor, nn.Parameter(value.data, requires_grad=False))
    else:
        _become(tensor, value.data)


def check_assignment(target: Tensor, value: Tensor) -> None:
    """Refuse `target.data = value` if only `value` is stored. torch would crash later."""
    if isinstance(value, StoredTensor) and not isinstance(target, StoredTensor):
        raise FreezableError(
            "Cannot assign a compressed or offloaded weight to the .data of another tensor, since "
            "it has no memory to share. Assign a .clone() of it, or use copy_()."
        )


def _without_ours(attributes: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in attributes.items() if key not in (_SOURCE, IS_PARAMETER)}


def _like_original(tensor: StoredTensor, plain: Tensor) -> Tensor:
    """`plain`, made a parameter if the stored tensor is one."""
    if isinstance(tensor, nn.Parameter):
        return nn.Parameter(plain, tensor.requires_grad)
    return plain


def _as_plain(tensor: StoredTensor) -> Tensor:
    """The exact values on the tensor's device. On a CPU these are the stored ones themselves."""
    return lend(tensor) if tensor.is_cpu else read_exactly(tensor)
