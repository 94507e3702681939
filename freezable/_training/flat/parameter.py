"""`FlatParameter`, the tensor that users see.

It has to pass for an ordinary parameter, though its values, gradient and flag are really those of
the model's parameters. So it overrides `data`, `grad` and `requires_grad`, and goes through a
`Link` to reach them.

A *flag* is a `requires_grad`. A *block* is a temporary freeze, such as `as_frozen()` makes, which
restores the flags when it ends. A *place* is where one parameter lies in the vector.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from typing_extensions import Self

from ..._core.grad_map import ensure_records_outside_functional_call
from ..._core.record import Block, Record, enter_block, leave_block, record_of
from ..._core.transaction import LOCK
from ..._errors import FreezableError, check_type, listing
from ..._torch.hooks import FLAT_GRADIENT, add_gradient_hook
from ..._torch.private.autograd import after_backward
from ..._torch.tree import Tree
from ..distributed.ddp import average_if_ddp_averaged
from .gradients import Gradients
from .layout import Layout

#: The most numbers that one sum in a norm may take.
_NORM_CHUNK = 4096
#: torch's own `grad`, `data` and `requires_grad`, which the properties of a `FlatParameter` hide.
_TORCH_GRAD: Any = vars(Tensor.__base__)["grad"]
_TORCH_DATA: Any = vars(Tensor.__base__)["data"]
_TORCH_REQUIRES_GRAD: Any = vars(Tensor.__base__)["requires_grad"]
_links: "weakref.WeakSet[Link]" = weakref.WeakSet()
#: A weak reference to the model that was flattened.
_RootRef: TypeAlias = Callable[[], nn.Module | None]


class Link:
    """What connects a `FlatParameter` to its model's parameters."""

    def __init__(self, layout: Layout, address: int) -> None:
        self.layout = layout
        self.gradients = Gradients(layout)
        #: The address of the flat parameter's memory, by which to notice that it was replaced.
        self.address = address
        #: Keeps the parameters frozen while the vector's own flag is off. It is a block, so that
        #: ending it does not disturb the other freezes of the parameters.
        self.block = Block(eval=False)
        # A vector that is freed while its flag is off must not leave the parameters frozen.
        end_block = weakref.finalize(
            self, _release_params, layout.root_ref, layout.params, self.block
        )
        end_block.atexit = False
        _links.add(self)


def params_in_flat_vectors() -> list[nn.Parameter]:
    """The parameters that now lie in the memory of any flat vector."""
    layouts = [link.layout for link in _links]
    return [
        param
        for layout in layouts
        for i, param in enumerate(layout.params)
        if layout.still_has_param(i)
    ]


def _freeze_params(root_ref: _RootRef, params: list[nn.Parameter], block: Block) -> None:
    """Switch the parameters off until `_release_params` is called with the same block."""
    with LOCK:
        enter_block(_with_records(root_ref, params), block)


def _release_params(root_ref: _RootRef, params: list[nn.Parameter], block: Block) -> None:
    """End the block, if it is open. A parameter under no other block gets its flag back."""
    with LOCK:
        leave_block(_with_records(root_ref, params), block)


def _with_records(
    root_ref: _RootRef, params: list[nn.Parameter]
) -> list[tuple[None, nn.Parameter, Record]]:
    """The triples `(owner, param, record)` that `enter_block` and `leave_block` take.

    Those functions note the block in the record, which lists what keeps one parameter frozen. They
    do not use the owning module, so `owner` is None.
    """
    # `flatten_params` gave each parameter a record, but `torch.utils.swap_tensors` takes it away.
    # The model still has the record, and can give it back.
    root = root_ref()
    if root is not None and not all(map(record_of, params)):
        ensure_records_outside_functional_call(Tree(root))
    return [(None, param, record) for param in params if (record := record_of(param))]


class FlatParameter(nn.Parameter):
    """A vector that shares its memory and its gradient with a model's parameters.

    >>> flat = freezable.flatten_params(model)
    >>> with torch.no_grad():
    ...     _ = flat.zero_()
    >>> model.head.bias.tolist()
    [0.0, 0.0]

    `flatten_params` makes it. A copy or a pickle of it has the values, but no link.
    """

    _flat_link: Link | None = None

    def __init__(self, data: Tensor | None = None, requires_grad: bool = True) -> None:
        # `nn.Parameter.__new__` has already used both arguments.
        from .step import install_optimizer_hook  # here, because that file imports this one

        # This global hook prepares each optimizer step over a flat parameter, and refuses to step
        # a copy, which has no link. We install the hook here because a process that unpickles a
        # copy may never call `flatten_params`.
        install_optimizer_hook()

    @property
    def grad(self) -> Tensor | None:
        """The parameters' gradients as one vector, or None if they have none.

        >>> flat = freezable.flatten_params(model)
        >>> model(torch.randn(3, 4)).sum().backward()
        >>> flat.grad[-2:].tolist()
        [3.0, 3.0]
        """
        if self._flat_link:
            return self._flat_link.gradients.gather_into_vector()
        return _TORCH_GRAD.__get__(self)  # type: ignore[no-any-return]

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        _TORCH_GRAD.__set__(self, value)  # torch checks the size, dtype and device
        if self._flat_link:
            _TORCH_GRAD.__set__(self, None)  # the parameters keep the gradient instead
            self._flat_link.gradients.assign(value)

    @grad.deleter
    def grad(self) -> None:
        self.grad = None

    @property
    def data(self) -> Tensor:
        """The values. An assignment copies them in, so that the link stays.

        >>> flat = freezable.flatten_params(model)
        >>> flat.data = torch.ones(74)
        >>> model.head.bias.tolist()
        [1.0, 1.0]
        """
        return _TORCH_DATA.__get__(self)  # type: ignore[no-any-return]

    @data.setter
    def data(self, value: Tensor) -> None:
        if self._flat_link is None:
            return _TORCH_DATA.__set__(self, value)  # type: ignore[no-any-return]
        check_type("data", value, Tensor)
        if value.shape != self.shape:
            raise FreezableError(
                f"This flat parameter takes values of shape {tuple(self.shape)}, not "
                f"{tuple(value.shape)}. Make them with torch.zeros_like(flat) or the like."
            )
        self.data.copy_(value.detach())

    @property
    def requires_grad(self) -> bool:
        """Whether the vector trains. While this is False, all its parameters are frozen.

        >>> flat = freezable.flatten_params(model)
        >>> flat.requires_grad = False
        >>> freezable.num_trainable(model)
        0
        """
        return _TORCH_REQUIRES_GRAD.__get__(self)  # type: ignore[no-any-return]

    @requires_grad.setter
    def requires_grad(self, flag: bool) -> None:
        _TORCH_REQUIRES_GRAD.__set__(self, flag)
        link = self._flat_link
        if link is None:
            return
        if flag:
            _release_params(link.layout.root_ref, link.layout.params, link.block)
        else:
            _freeze_params(link.layout.root_ref, link.layout.params, link.block)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Set `requires_grad`, and return this tensor.

        >>> flat = freezable.flatten_params(model).requires_grad_(False)
        >>> model.head.bias.requires_grad
        False
        """
        self.requires_grad = requires_grad
        return self

    def named_views(self, vector: Tensor | None = None) -> dict[str, Tensor]:
        """Cut a vector of this layout into shaped, differentiable views, by parameter name.

        >>> flat = freezable.flatten_params(model)
        >>> views = flat.named_views(torch.zeros_like(flat))
        >>> torch.func.functional_call(model, views, torch.randn(3, 4)).abs().sum().item()
        0.0

        Args:
            vector: What to cut. By default, this tensor.

        Returns:
            For each parameter's name, its part of the vector, in its shape.

        Raises:
            FreezableError: If the vector has another shape than this tensor.
        """
        check_type("vector", vector, Tensor, type(None))
        layout = link_of(self).layout
        vector = self if vector is None else vector
        if vector.shape != (layout.size,):
            raise FreezableError(
                f"named_views() needs a vector of shape ({layout.size},), not "
                f"{tuple(vector.shape)}. Make it with torch.zeros_like(flat) or the like."
            )
        # Split once. With one slice for each parameter, the backward pass would make a gradient as
        # long as the whole vector for every slice.
        sizes: list[int] = []
        for place in layout.places:
            sizes += (place.size, place.padding)
        parts = vector.split_with_sizes(sizes)[::2]  # every second one is padding
        return {place.name: place.shaped(part) for place, part in zip(layout.places, parts)}

    def clip_grad_norm_(self, max_norm: float) -> Tensor:
        """Scale the gradient down to a 2-norm of at most `max_norm`, and return its norm before.

        >>> flat = freezable.flatten_params(model)
        >>> flat.grad = torch.ones_like(flat)
        >>> round(flat.clip_grad_norm_(1.0).item() ** 2), round(flat.grad.norm().item(), 4)
        (74, 1.0)

        The norm is summed in chunks, since one float32 sum over a long vector loses digits.

        Args:
            max_norm: The largest norm that the gradient may keep.

        Returns:
            The norm before clipping, which is zero if there is no gradient.
        """
        if not float(max_norm) >= 0:  # unlike `< 0`, this refuses NaN too
            raise FreezableError(f"max_norm must be zero or more, not {max_norm}.")
        grad = self.grad
        if grad is None:
            return torch.zeros((), device=self.device)
        norm = _accurate_norm(grad)
        scale = (max_norm / (norm + 1e-6)).clamp(max=1.0)
        # On an accelerator we always multiply, since the comparison would wait for the device.
        can_skip = grad.is_cpu and scale == 1
        if not can_skip:
            grad.mul_(scale)
        return norm

    def _model_params_behind(self) -> Sequence[Tensor]:
        """The parameters that change when an optimizer steps this vector.

        `model_params_behind` in `optim/groups.py` calls this, so that our other features can tell
        which of the model's parameters an optimizer trains when its groups list only the vector.
        """
        if self._flat_link is None:  # a copy belongs to no model, so it stands only for itself
            return [self]
        if why_link_is_broken(self):  # the model has moved away, so no step would reach it
            return []
        return self._flat_link.layout.params

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Unpickle as a `FlatParameter` with no link, which an optimizer refuses to step.

        If it became a plain parameter, a pickled optimizer would step it and never train the model.
        """
        return FlatParameter, (self.detach(), self.requires_grad)


def _accurate_norm(vector: Tensor) -> Tensor:
    """The 2-norm, in float32 or better, taken as the norm of the norms of short chunks."""
    dtype = torch.promote_types(vector.dtype, torch.float32)
    while len(vector) > _NORM_CHUNK:
        # Make two matrices with one chunk in each row. The second has the remainder as its one row.
        remainder_start = len(vector) - len(vector) % _NORM_CHUNK
        full_chunks = vector[:remainder_start].view(-1, _NORM_CHUNK)
        remainder = vector[remainder_start:].unsqueeze(0)
        norms = [
            torch.linalg.vector_norm(chunks, dim=1, dtype=dtype)
            for chunks in (full_chunks, remainder)
        ]
        vector = torch.cat(norms)
        dtype = vector.dtype  # the norms of complex numbers are real
    norm: Tensor = torch.linalg.vector_norm(vector, dtype=dtype)
    return norm


def make_linked_flat(layout: Layout) -> FlatParameter:
    """A flat parameter that shares the layout's memory, and is linked to its parameters."""
    flat = FlatParameter(layout.new_alias_of_vector())
    flat._flat_link = Link(layout, flat.data_ptr())
    # If a loss uses `flat` itself, its gradient has to reach the model's parameters.
    add_gradient_hook(flat, key=FLAT_GRADIENT, hook=_pass_gradient_on)
    return flat


def _pass_gradient_on(flat: FlatParameter) -> None:
    """Take the gradient off `flat`, and add it to the parameters' gradients after backward.

    This is the gradient hook of `flat`, which runs only if a loss uses the vector itself. The
    addition waits for the end of the backward pass, because DDP writes its averages into the
    parameters' gradients then, and could overwrite what we had added.
    """
    link = link_of(flat)
    gradient = _TORCH_GRAD.__get__(flat)  # what autograd has just stored on `flat` itself
    _TORCH_GRAD.__set__(flat, None)
    if gradient is not None:
        after_backward(lambda: _average_and_add(link, gradient))


def _average_and_add(link: Link, gradient: Tensor) -> None:
    """Add a gradient of the whole vector to the parameters' gradients, once backward has ended.

    DDP does not see the vector's gradient. So if DDP has just averaged the parameters' gradients
    over the ranks, we average the vector's gradient before we add it.
    """
    averaged = average_if_ddp_averaged(gradient, parts=link.layout.params)
    link.gradients.add(averaged)


def link_of(flat: FlatParameter) -> Link:
    """The flat parameter's link. Raises for a copy, which has no link."""
    if flat._flat_link is None:
        raise FreezableError(
            "This FlatParameter is a copy, and is linked to no model. Call flatten_params() on the "
            "model that you mean, and give the result to a new optimizer."
        )
    return flat._flat_link


def why_link_is_broken(flat: FlatParameter) -> str | None:
    """Why the flat parameter no longer trains its model, or None if it still does."""
    link = link_of(flat)
    if flat.data_ptr() != link.address or flat.shape != (link.layout.size,):
        return "its own memory was replaced, as by share_memory_() or set_()"
    names = link.layout.names_of_lost_params()
    if names:
        return (
            f"{listing(names)} were moved or replaced, as by .to(), .double(), "
            "load_state_dict(assign=True), a new submodule or a later flatten_params()"
        )
    return None
