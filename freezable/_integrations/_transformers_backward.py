"""`trim_backward`: a Hugging Face model's backward pass ends at the first thing that trains.

transformers *marks* some tensors as requiring a gradient that nobody wants, for the sake of
reentrant checkpointing. This file drops those marks, and `_reentrant` makes up for them.
"""

import contextlib
import operator
import re
import weakref
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from .._errors import FreezableError
from .._freeze._recompute import WRAPPERS_CHECKPOINT
from .._hooks import Handle, add_hooks, on_remove, watch_submodules
from .._model._code import identifiers
from .._model._tensors import tensors_in
from .._model._tree import check_module, unwrap
from .._modes._for_call import put_back, replace_for_call
from .._overrides import without_overrides
from .._state._grad_map import ByModule
from .._state._transaction import on_rollback, transaction
from .._torch._modules import is_replica, post_hooks
from ._transformers import LAYERS_CHECKPOINT

#: What transformers, peft and the scripts that copy them call the hook that marks an embedding.
_MARKING_HOOKS = ("make_inputs_require_grads", "make_inputs_require_grad")
#: The modules of all models that have been trimmed.
_trimmed: ByModule[object] = ByModule()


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
    watch_submodules(_count_registration)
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


#: The functions that may run layers without a graph, and run them again in the backward pass.
_RECOMPUTES = re.compile(r"checkpoint(_seq\w*)?|\w*(Checkpoint|Reversible)Function")
_FLAGS = ("gradient_checkpointing", "grad_checkpointing")
#: The attribute of a marked tensor whose gradient nothing needs, not even a checkpoint.
_IDLE = "_freezable_idle"


def is_layer(module: nn.Module) -> bool:
    """Whether it is one of the layers that transformers checkpoints."""
    return any(base.__name__ == "GradientCheckpointingLayer" for base in type(module).__mro__)


def is_reentrant(layer: Any) -> bool:
    """Also true if we cannot tell, as when another library has replaced `forward`."""
    if "forward" in layer.__dict__:
        return True
    return bool(layer.gradient_checkpointing) and _may_be_reentrant(layer, LAYERS_CHECKPOINT)


def _may_be_reentrant(module: nn.Module, attribute: str) -> bool:
    function = without_overrides(getattr(module, attribute, None))
    return getattr(function, "keywords", {}).get("use_reentrant") is not False


def calls_checkpoint(module: nn.Module) -> bool:
    """Whether its own `forward` seems to checkpoint something."""
    names = identifiers(getattr(type(module), "forward", None))
    return any(
        name in (LAYERS_CHECKPOINT, WRAPPERS_CHECKPOINT) or _RECOMPUTES.fullmatch(name)
        for name in names
    )


def needs_marks(module: nn.Module) -> bool:
    """Whether a module for which `calls_checkpoint` is true may now do so reentrantly."""
    flags = [getattr(module, name) for name in _FLAGS if hasattr(module, name)]
    if flags and not any(flags):
        return False
    attribute = WRAPPERS_CHECKPOINT if hasattr(module, WRAPPERS_CHECKPOINT) else LAYERS_CHECKPOINT
    return _may_be_reentrant(module, attribute)


def trains(layer: nn.Module) -> bool:
    """A replica that `DataParallel` has made does not list its parameters."""
    return is_replica(layer) or any(param.requires_grad for param in layer.parameters())


def idle_mark(tensor: Tensor) -> Tensor:
    marked = tensor.detach().requires_grad_()
    setattr(marked, _IDLE, True)
    return marked


def wants_gradient(tensor: Tensor) -> bool:
    return tensor.requires_grad and not getattr(tensor, _IDLE, False)


def before_layer(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if not torch.is_grad_enabled() or not is_reentrant(layer):
        return None
    floats = [i for i, a in enumerate(args) if isinstance(a, Tensor) and a.is_floating_point()]
    if not floats or any(wants_gradient(args[i]) for i in floats):
        return None
    inputs, first = list(args), floats[0]
    if trains(layer) or any(wants_gradient(tensor) for tensor in tensors_in([args, kwargs])):
        inputs[first] = args[first].detach().requires_grad_()
    elif not (layer.training and layer.gradient_checkpointing):
        return None
    elif passes_bias_on(layer):  # it must run as it would have, and is cut off afterwards
        inputs[first] = idle_mark(args[first])
    else:
        replace_for_call(layer, {"gradient_checkpointing": False})
    return tuple(inputs), kwargs


def passes_bias_on(layer: nn.Module) -> bool:
    """True for T5 and its relatives, whose attention has a checkpointing flag of its own."""
    return any("gradient_checkpointing" in vars(m) and not is_layer(m) for m in layer.modules())


def after_layer(layer: nn.Module, args: tuple[Any, ...], output: object) -> Any:
    if torch.compiler.is_compiling() or type(output) is not tuple or not torch.is_grad_enabled():
        return None
    if any(map(wants_gradient, tensors_in(args))) or trains(layer):
        return None
    returned = list(tensors_in(output))
    for leaf in leaves_behind(returned):
        is_new_bias = type(leaf) is Tensor and any(leaf is tensor for tensor in returned)
        if wants_gradient(leaf) and not is_new_bias:
            return None  # a hook, say, has brought in something that trains
    marks_all = is_reentrant(layer)  # all that such a checkpoint returns requires a gradient

    def cut(item: object) -> object:
        if not isinstance(item, Tensor) or not item.is_floating_point():
            return item
        return idle_mark(item) if item.requires_grad or marks_all else item

    return (output[0].detach(), *map(cut, output[1:]))


def leaves_behind(tensors: list[Tensor]) -> list[Tensor]:
    """The tensors that a backward pass from these would give a gradient to."""
    leaves, seen = [], set()
    stack: list[Any] = [tensor.grad_fn for tensor in tensors]
    while stack:
        node = stack.pop()
        if node is not None and node not in seen:
            seen.add(node)
            stack += [earlier for earlier, _ in node.next_functions]
            if hasattr(node, "variable"):
                leaves.append(node.variable)
    return leaves
