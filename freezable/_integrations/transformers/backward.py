"""`trim_backward`: a Hugging Face model's backward pass ends at the first thing that trains.

A reentrant checkpoint needs an input that requires a gradient. So transformers has a *marking
hook*, which calls `requires_grad_()` on the output of the embeddings. We replace that flag with a
*mark*: an autograd node of ours that makes a tensor require a gradient, and at which the backward
pass ends. Unlike the flag, a mark shows that nobody will read the gradient.

We cannot tell where the reentrant checkpoints are, so we never take the mark away. We move it
forward: a frozen layer runs on a detached input, and then its output is marked.

Before transformers 5.23, a layer's hooks run inside its checkpoint. In a reentrant checkpoint our
hooks then see no mark, so the layer runs as it would without our hooks.
"""

import contextlib
from contextvars import ContextVar
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn

from ..._core.eval_mode.for_call import any_input_needs_grad, replace_for_call, restore_attributes
from ..._core.eval_mode.repairs import Arguments
from ..._core.transaction import on_rollback, transaction
from ..._errors import FreezableError
from ..._memory.marks import is_marked, is_marking_put_off, mark_for_backward, with_marks
from ..._torch.extension_points import is_a, package_of
from ..._torch.hooks import Handle, Hook, add_hooks, is_ours, key_of
from ..._torch.private.modules import is_replica, post_hooks, pre_hooks
from ..._torch.tensors import tensors_in
from ..._torch.tree import check_module
from .eval_mode import checkpoints_after_hooks, is_reentrant

#: What transformers, peft and the scripts that copy them call the hook that marks an embedding.
_MARKING_HOOKS = ("make_inputs_require_grads", "make_inputs_require_grad")
#: The ids of the input embeddings of the models that this thread is running. If a Ctrl-C leaves an
#: id in this set or in `_detached_layers`, the module's next call takes the id out.
_active_embeddings: ContextVar[frozenset[int]] = ContextVar("embeddings", default=frozenset())
#: The ids of the layers that this thread is running on an input which we have detached.
_detached_layers: ContextVar[frozenset[int]] = ContextVar("detached", default=frozenset())


@transaction
def trim_backward(model: nn.Module) -> Handle:
    """Add the hooks that move the mark. This implements `freezable.transformers.trim_backward`.

    Each transformer layer gets hooks, and so does each Hugging Face model and its input embeddings.
    """
    check_module(model)
    if not can_trim_backward(model):
        raise FreezableError(
            f"trim_backward() found no Hugging Face model in this {type(model).__name__}. Pass the "
            "whole model. In other models, remove the requires_grad_() that makes frozen layers "
            "run backward."
        )
    handle = Handle()
    on_rollback(handle.remove)
    for module in model.modules():
        if is_a(module, "GradientCheckpointingLayer"):
            _add_hooks_first(module, handle, _before_layer, _after_layer)
            continue
        embeddings = _input_embeddings(module)
        if embeddings:
            # `_before_model` needs this key to find our hook in the embeddings' dict of hooks.
            hook_key = key_of(handle)
            before_model = partial(_before_model, hook_key)
            _add_hooks_first(module, handle, before_model, _after_model)
            add_hooks(embeddings, handle, before=None, after=_after_embeddings)
    return handle


def can_trim_backward(model: nn.Module) -> bool:
    """Whether the module is, or contains, a model of transformers."""
    return any(hasattr(type(module), "get_input_embeddings") for module in model.modules())


def _add_hooks_first(module: nn.Module, handle: Handle, before: Hook, after: Hook) -> None:
    """Add hooks ahead of all others, so that the output is marked before another hook reads it."""
    add_hooks(module, handle, before, after, with_kwargs=True)
    for hooks in (pre_hooks(module), post_hooks(module)):
        cast(Any, hooks).move_to_end(key_of(handle), last=False)


def _input_embeddings(model: Any) -> nn.Module | None:
    """The input embeddings of a model of transformers, or None for any other module."""
    with contextlib.suppress(NotImplementedError, AttributeError):
        embeddings = model.get_input_embeddings()
        if isinstance(embeddings, nn.Module):
            return embeddings
    return None


def _before_model(key: int, model: nn.Module, args: Any, kwargs: Any) -> None:
    """Record that the coming call of the embeddings is made by the model, and not by the user.

    This also moves `_after_embeddings` to the end of the embeddings' forward hooks, so that it runs
    after any marking hook. `key` is its key in the dict of those hooks.
    """
    if torch.compiler.is_compiling():  # compiled code is not trimmed, so none of our hooks acts
        return
    embeddings = _input_embeddings(model)
    if not embeddings:
        return
    _active_embeddings.set(_active_embeddings.get() | {id(embeddings)})
    hooks = post_hooks(embeddings)
    if key in hooks:  # a marking hook may have been added after ours
        cast(Any, hooks).move_to_end(key)


def _after_model(model: nn.Module, args: Any, output: Any) -> None:
    """Note that any later call of the model's embeddings does not come from the model."""
    if not torch.compiler.is_compiling():
        _active_embeddings.set(_active_embeddings.get() - {id(_input_embeddings(model))})


def _after_embeddings(embeddings: nn.Module, args: Any, output: Any) -> Tensor | None:
    """Replace the `requires_grad` flag that a marking hook has set on `output` with our mark.

    Both make the output require a gradient, but only the mark lets `_before_layer` detach it. The
    gradient then never reaches `output`, so we keep the flag if anyone might want that gradient.
    """
    if torch.compiler.is_compiling():
        return None
    if _user_may_want_gradient_of(embeddings):
        return None
    if not torch.is_grad_enabled() or not _has_marking_hook(embeddings):
        return None
    # An output that is not a leaf has a graph behind it, which a mark would cut off.
    is_leaf = isinstance(output, Tensor) and output.is_leaf
    if not is_leaf or not _is_frozen_without_user_hooks(embeddings):
        return None
    return mark_for_backward(output.requires_grad_(False))


def _user_may_want_gradient_of(embeddings: nn.Module) -> bool:
    """Whether the user is calling the embeddings by hand, and so can get at their output."""
    is_called_by_model = id(embeddings) in _active_embeddings.get()
    # A module under `cache_outputs` postpones all marks until it returns. If such a module is
    # calling the embeddings, their output stays inside that module.
    is_called_by_cached_module = is_marking_put_off()
    return not (is_called_by_model or is_called_by_cached_module)


def _has_marking_hook(embeddings: nn.Module) -> bool:
    return any(map(_is_marking_hook, post_hooks(embeddings).values()))


def _before_layer(layer: nn.Module, args: Any, kwargs: Any) -> Arguments | None:
    """Detach the hidden states of a frozen layer, if only a mark makes them require a gradient."""
    if torch.compiler.is_compiling() or not torch.is_grad_enabled():
        return None
    if not (args and isinstance(args[0], Tensor)):
        return None
    hidden_states = args[0]
    other_args = args[1:]
    if not is_marked(hidden_states):
        return None
    # If another input requires a gradient, the layer builds a graph anyway, so leave it alone.
    # T5's position bias may be such an input. We do not detach that bias even if it is only marked,
    # since torch could then pick another attention kernel, whose results differ in the last bits.
    if any_input_needs_grad(other_args, kwargs) or not _is_frozen_without_user_hooks(layer):
        return None
    if _has_reentrant_checkpoint_after_hooks(layer):
        # The checkpoint would get the detached input, and warn that no input requires a gradient.
        # So switch checkpointing off for this call. `_after_detached_layer` switches it on again.
        replace_for_call(layer, {"gradient_checkpointing": False})
    _detached_layers.set(_detached_layers.get() | {id(layer)})
    return (hidden_states.detach(), *other_args), kwargs


def _after_layer(layer: nn.Module, args: Any, output: Any) -> Any:
    """Move the mark to the layer's output, if the backward pass has no need to enter the layer."""
    if torch.compiler.is_compiling():
        return None
    if id(layer) in _detached_layers.get():
        return _after_detached_layer(layer, detached_input=args[0], output=output)
    return _after_undetached_layer(output)


def _after_detached_layer(layer: nn.Module, detached_input: Tensor, output: Any) -> Any:
    """Undo what `_before_layer` has changed, and return the layer's output with marks."""
    _detached_layers.set(_detached_layers.get() - {id(layer)})
    restore_attributes(layer)  # `_before_layer` may have switched its checkpointing off

    outputs = tensors_in(output)
    hidden_states = outputs[:1]
    # Usually only the hidden states need a mark. But a reentrant checkpoint makes every output
    # require a gradient, so if `_before_layer` has switched one off, mark every output.
    to_mark = outputs if _has_reentrant_checkpoint_after_hooks(layer) else hidden_states
    marked_output = with_marks(output, to_mark)  # new tensors, so `hidden_states` stay unmarked
    # `output_hidden_states=True` may record the unmarked tensors, so switch their flags on. This
    # must come after marking, since `with_marks` skips a tensor whose flag is already on.
    _require_grad_on_recorded_states([detached_input, *hidden_states])
    return marked_output


def _after_undetached_layer(output: Any) -> Any:
    """Return `output` with a new mark on each tensor whose graph leads back only to marks.

    `_before_layer` leaves some frozen layers undetached, such as one with a user's hook. That layer
    builds a graph in which nothing trains. The new mark keeps the backward pass out of that graph.
    """
    # `with_marks` finds those tensors by itself, and we have no others to mark.
    return with_marks(output, needing_marks=[])


def _require_grad_on_recorded_states(states: list[Tensor]) -> None:
    """Switch on `requires_grad` for each floating-point tensor in `states`.

    These are a layer's detached input and its unmarked output. With `output_hidden_states=True` the
    model may return them to the user, and without `trim_backward` they would require a gradient.
    """
    for tensor in states:
        tensor.requires_grad_(tensor.is_floating_point())


def _has_reentrant_checkpoint_after_hooks(layer: nn.Module) -> bool:
    """Whether the layer runs a reentrant checkpoint, which begins after its pre-hooks have run."""
    return is_reentrant(layer) and checkpoints_after_hooks(layer)


def _is_frozen_without_user_hooks(module: nn.Module) -> bool:
    """Whether nothing in the module can use a gradient, as a parameter or a user's hook could."""
    if is_replica(module):  # a replica from `DataParallel` does not list its parameters
        return False
    if any(param.requires_grad for param in module.parameters()):
        return False
    return not _has_user_hooks(module)


def _has_user_hooks(module: nn.Module) -> bool:
    """Whether a forward hook or pre-hook at any depth may be the user's, and not a library's."""
    for part in module.modules():
        for key, hook in (*pre_hooks(part).items(), *post_hooks(part).items()):
            if is_ours(key) or _is_marking_hook(hook):
                continue
            if package_of(hook) not in ("torch", "transformers"):
                return True
    return False


def _is_marking_hook(hook: Hook) -> bool:
    """Whether this hook makes the output of the embeddings require a gradient."""
    return getattr(hook, "__name__", None) in _MARKING_HOOKS
