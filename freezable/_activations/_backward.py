"""`trim_backward`: a Hugging Face model's backward pass ends at the first thing that trains.

transformers *marks* some tensors as requiring a gradient that nobody wants, for the sake of
reentrant checkpointing. This file drops those marks, and `_reentrant` makes up for them.
"""

import contextlib
import operator
import weakref
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import nn

from .._errors import FreezableError
from .._hooks._forward import add_hooks
from .._hooks._global import keep_global_hook
from .._hooks._handle import Handle, on_remove
from .._model._tree import check_module, unwrap
from .._modes import put_back, replace_for_call
from .._state._spares import Spares
from .._state._transaction import on_rollback, transaction
from .._torch._hooks import post_hooks
from ._biases import after_layer
from ._reentrant import (
    before_layer,
    calls_checkpoint,
    is_layer,
    needs_marks,
    passes_bias_on,
    trains,
)
from ._walk import tensors_in

#: What transformers, peft and the scripts that copy them call the hook that marks an embedding.
_MARKING_HOOKS = ("make_inputs_require_grads", "make_inputs_require_grad")
#: The modules of all models that have been trimmed.
_trimmed: Spares[object] = Spares()


@transaction
def trim_backward(model: nn.Module) -> Handle:
    """The work of `freezable.transformers.trim_backward`."""
    check_module(model)
    if not can_trim_backward(model):
        raise FreezableError(
            f"trim_backward() found no Hugging Face model in this {type(model).__name__}. Pass the "
            "whole model. In other models, remove the requires_grad_() that makes frozen layers "
            "run backward."
        )
    handle = Handle()
    on_rollback(handle.remove)
    keep_global_hook("submodule", _count_registration)
    marks = _Marks(unwrap(model), handle)
    on_remove(handle, marks.restore)
    marks.attach()
    return handle


def can_trim_backward(model: nn.Module) -> bool:
    return any(map(_has_embeddings, model.modules()))


class _Marks:
    """The marks of one model, and the hooks that drop them."""

    #: How often a module of a trimmed model has been given a submodule.
    registrations: ClassVar[int] = 0

    def __init__(self, root: nn.Module, handle: Handle) -> None:
        self.root, self.handle = weakref.ref(root), handle
        self.silenced: list[tuple[dict[int, Any], int, _Silenced]] = []
        self.checkpointers: list[nn.Module] = []
        self.hooked: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self.attached_at = -1
        self.has_marks = False

    def attach(self) -> None:
        """Hook the modules that are new, such as the layers that peft has copied."""
        self.attached_at, root = _Marks.registrations, self.root()
        modules = [] if root is None else [m for m in root.modules() if m not in self.hooked]
        self.hooked.update(modules)
        _trimmed.update({id(module): _trimmed.reference(module) for module in modules})
        self.checkpointers += filter(calls_checkpoint, modules)
        # Embeddings get a hook too, since a caller may embed the tokens before it calls the model.
        embeddings = {part for module in modules for part in _embeddings(module)}
        for module in modules:
            self.silence(module)
            # The caller may skip the outer `forward`, as a `training_step` or a chunked loss does.
            if module is root or (_has_embeddings(module) and not is_layer(module)):
                add_hooks(module, self.handle, self.before_model, self.after_model)
            elif is_layer(module):
                after = after_layer if passes_bias_on(module) else put_back
                add_hooks(module, self.handle, before_layer, after, with_kwargs=True)
            elif _marks_its_input(module):
                add_hooks(module, self.handle, self.before_speech_encoder, put_back)
            elif module in embeddings:
                add_hooks(module, self.handle, self.before_model)

    def are_needed(self) -> bool:
        return any(needs_marks(module) for module in self.checkpointers)

    def silence(self, module: nn.Module) -> None:
        """Each hook keeps its key, so that `disable_input_require_grads()` still removes it."""
        hooks = post_hooks(module)
        for key, hook in list(hooks.items()):
            if getattr(hook, "__name__", None) in _MARKING_HOOKS:
                hooks[key] = _Silenced(hook, self)
                self.silenced.append((hooks, key, hooks[key]))
                self.has_marks = True

    def restore(self) -> None:
        while self.silenced:
            hooks, key, silenced = self.silenced.pop()
            if hooks.get(key) is silenced:
                hooks[key] = silenced.hook

    def before_model(self, module: nn.Module, args: object) -> None:
        """Hooks can be added at any time, and modules replaced, so this looks for both anew."""
        if not torch.compiler.is_compiling() and torch.is_grad_enabled():
            if self.attached_at != _Marks.registrations:
                self.attach()
            for part in (module, *_embeddings(module)):
                self.silence(part)

    def before_speech_encoder(self, encoder: Any, args: object) -> None:
        if torch.compiler.is_compiling() or not (encoder.training and encoder._requires_grad):
            return
        if not self.are_needed():
            replace_for_call(encoder, {"_requires_grad": False})
            self.has_marks = True

    def after_model(self, model: nn.Module, args: object, output: object) -> None:
        """Keep `backward()` possible for a batch that has used nothing that trains.

        That happens to a text without pictures while only a projector trains, or with layer drop.
        """
        if torch.compiler.is_compiling() or not (self.has_marks and torch.is_grad_enabled()):
            return
        tensors = list(tensors_in(output))
        # The first is the loss, if there is one. A caller may compute another from the logits.
        results = {*tensors[:1], *tensors_in(getattr(output, "logits", None))}
        if any(tensor.requires_grad for tensor in tensors):
            # Autograd may have saved the other outputs, so only a loss is safe to write to.
            results = {loss for loss in tensors[:1] if loss.dim() == 0 and not loss.requires_grad}
        for result in results if results and trains(model) else ():
            if result.is_floating_point():
                result.add_(result.new_full((), -0.0, requires_grad=True))  # this changes no bit


def _count_registration(parent: nn.Module, *_: object) -> None:
    if not torch.compiler.is_compiling() and id(parent) in _trimmed:
        _Marks.registrations += 1


class _Silenced:
    """Stands in for a hook that marks. A copy of the model gets the hook itself."""

    def __init__(self, hook: Callable[..., Any], marks: _Marks) -> None:
        self.hook, self.marks = hook, marks

    def __call__(self, *args: Any) -> Any:
        return self.hook(*args) if self.marks.are_needed() else None

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ([self.hook], 0)


def _marks_its_input(module: nn.Module) -> bool:
    """True for the convolutions of wav2vec 2.0 and its relatives, checkpointed or not."""
    return "_requires_grad" in vars(module) and type(module).__name__.endswith("FeatureEncoder")


def _has_embeddings(module: nn.Module) -> bool:
    return hasattr(type(module), "get_input_embeddings")


def _embeddings(model: Any) -> list[nn.Module]:
    """The input embeddings, and the modules in them, since peft wraps those that it adapts."""
    if _has_embeddings(model):
        with contextlib.suppress(NotImplementedError, AttributeError):
            return list(model.get_input_embeddings().modules())
    return []
