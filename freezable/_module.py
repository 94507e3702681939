"""`FreezableModule` and its metaclass: the functions of this package as methods.

The functions work on any module, so `model.freeze("encoder")` is only `freeze(model, "encoder")`.
The metaclass adds two things: it records each `requires_grad` once the model is built, and it
intercepts `train()` on the class, so that instances need no override.
"""

import inspect
from abc import ABCMeta
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from typing_extensions import Self

from ._core.blocks.block import FrozenBlock, as_frozen
from ._core.counts import grad_map, num_frozen, num_trainable
from ._core.eval_mode.guard import intercept_train_of_class
from ._core.freeze import freeze
from ._core.grad_map import record_grad_maps
from ._core.train_only import train_only
from ._core.transaction import LOCK
from ._core.unfreeze import unfreeze
from ._errors import FreezableError
from ._selectors import Selector
from ._training.flat.flatten import flatten_params
from ._training.flat.parameter import FlatParameter

#: Whether this thread is inside the constructor of a `FreezableModule`.
_constructing = ContextVar("constructing", default=False)

#: What `FreezableModule` adds to `nn.Module`.
_METHODS = (
    "freeze",
    "unfreeze",
    "as_frozen",
    "train_only",
    "flatten_params",
    "num_trainable",
    "num_frozen",
    "grad_map",
)


class FreezableMeta(ABCMeta):
    """The metaclass of `FreezableModule`. You need it only to combine it with another metaclass.

    >>> class Meta(freezable.FreezableMeta, type(nn.Module)): ...
    >>> class Model(freezable.FreezableModule, metaclass=Meta): ...

    Derive from it, as above, to mix in a class that has a metaclass of its own. Its job is to
    record each parameter's `requires_grad` when the outermost `__init__` has returned.
    """

    def __init__(cls, /, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        _check_base_order(cls)
        intercept_train_of_class(cls)  # so that frozen parts stay in eval mode

    if not TYPE_CHECKING:  # type checkers stop checking constructors when they see this method

        def __call__(cls, /, *args, **kwargs):
            is_outermost = not _constructing.get()
            reset_token = _constructing.set(True)
            try:
                module = super().__call__(*args, **kwargs)
            finally:
                _constructing.reset(reset_token)
            if "_modules" not in vars(module):
                raise TypeError(f"{cls.__name__}.__init__() must call super().__init__().")
            if is_outermost:  # an outer constructor may still add or replace parameters
                # Give each parameter a record, which will list its freezes. Each module gets a
                # "grad map" from its parameters' names to their records. Through that map, a
                # parameter that replaces another inherits the old parameter's freezes.
                with LOCK:
                    record_grad_maps(module)
            return module

    @property
    def __signature__(cls) -> inspect.Signature:
        """The constructor's signature, which `__call__` would hide from `inspect`."""
        signature = inspect.signature(cls.__init__)  # type: ignore[misc]
        parameters = list(signature.parameters.values())
        # Drop `self`, unless it has no entry of its own, as in `def __init__(*args)`.
        if parameters[0].kind is not inspect.Parameter.VAR_POSITIONAL:
            del parameters[0]
        return signature.replace(parameters=parameters)


def _check_base_order(cls: type) -> None:
    """Refuse a class in which a foreign base hides one of our methods.

    A `LightningModule` has a `freeze` of its own, for example, so it has to come after ours.
    """
    our_bases = [base for base in cls.__bases__ if isinstance(base, FreezableMeta)]
    if not our_bases:  # as for `FreezableModule` itself
        return
    for name in _METHODS:
        # The class in which Python finds this method.
        provider = next((base for base in cls.__mro__ if name in vars(base)), cls)
        if isinstance(provider, FreezableMeta):
            continue
        # One of `our_bases` may itself inherit the foreign method, as the class
        # `Base(LightningModule, metaclass=FreezableMeta)` does. Putting it first would not help.
        is_inherited_through_our_bases = any(provider in base.__mro__ for base in our_bases)
        if is_inherited_through_our_bases:
            continue
        order = our_bases + [base for base in cls.__bases__ if base not in our_bases]
        raise FreezableError(
            f"In {cls.__name__}, {provider.__name__}.{name} hides FreezableModule.{name}. "
            f"Write class {cls.__name__}({', '.join(base.__name__ for base in order)})."
        )


class FreezableModule(nn.Module, metaclass=FreezableMeta):
    """An `nn.Module` with `freeze`, `unfreeze` and the like as methods. Subclass it as usual.

    >>> class Net(freezable.FreezableModule):
    ...     def __init__(self):
    ...         super().__init__()
    ...         self.encoder, self.head = nn.Linear(4, 8), nn.Linear(8, 2)
    >>> Net().freeze("encoder").num_trainable
    18

    Each method calls the function of the same name on `self`. See that function for the arguments.
    The functions also work on any other module, so this class is a convenience.
    """

    def freeze(
        self, *include: Selector, exclude: Selector | None = (), eval: bool | Selector | None = None
    ) -> Self:
        """Stop the selected parameters from training, until `unfreeze` undoes that.

        >>> model.freeze(exclude="head").num_trainable
        18
        """
        return freeze(self, *include, exclude=exclude, eval=eval)

    def unfreeze(
        self, *include: Selector | bool, exclude: Selector | None = (), partial: bool = True
    ) -> Self:
        """Undo one freeze of each selected parameter, or all its freezes with `partial=False`.

        >>> model.freeze().unfreeze("head").num_trainable
        18

        A lone bool stands for `partial`, as in `unfreeze(False)`.
        """
        return unfreeze(self, *include, exclude=exclude, partial=partial)

    def as_frozen(
        self, *include: Selector, exclude: Selector | None = (), eval: bool | Selector = True
    ) -> FrozenBlock[Self]:
        """Freeze the selection during a `with` statement, or each call of a decorated function.

        >>> with model.as_frozen():
        ...     model.training
        False
        """
        return as_frozen(self, *include, exclude=exclude, eval=eval)

    def train_only(
        self,
        *include: Selector,
        exclude: Selector | None = (),
        eval: bool | Selector | None = None,
        partial: bool = True,
    ) -> Self:
        """Make the selection the only part that trains.

        >>> model.train_only("*.bias").num_trainable
        18
        """
        return train_only(self, *include, exclude=exclude, eval=eval, partial=partial)

    def flatten_params(
        self,
        *include: Selector,
        exclude: Selector | None = (),
        trainable_only: bool = True,
        align: int | None = None,
    ) -> FlatParameter:
        """Move the selected parameters into one vector, and return it.

        >>> model.flatten_params().shape
        torch.Size([74])
        """
        return flatten_params(
            self, *include, exclude=exclude, trainable_only=trainable_only, align=align
        )

    @property
    @torch.jit.unused
    def num_trainable(self) -> int:
        """How many scalars have `requires_grad` on right now.

        >>> model.num_trainable
        74
        """
        return num_trainable(self)

    @property
    @torch.jit.unused
    def num_frozen(self) -> int:
        """How many scalars have `requires_grad` off right now.

        >>> model.freeze("head").num_frozen
        18
        """
        return num_frozen(self)

    @property
    @torch.jit.unused
    def grad_map(self) -> dict[str, dict[str, bool]]:
        """For each submodule, the `requires_grad` of its parameters once all freezes are undone.

        >>> model.freeze().grad_map["head"]
        {'weight': True, 'bias': True}
        """
        return grad_map(self)
