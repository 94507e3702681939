"""`trim_backward`: a Hugging Face model's backward pass ends at the first thing that trains.

transformers *marks* the output of the embeddings: it makes that require a gradient, since a
reentrant checkpoint needs such an input. We cannot tell where those checkpoints are, so we never
take the mark away. We move it forward: a frozen layer runs on a detached input, and then its output
is marked.

Before transformers 5.23, a layer's hooks run inside its checkpoint. In a reentrant one our hooks
see no mark, so the layer runs as it would without them.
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
from ..._memory.marks import is_marked, mark_for_backward, marks_are_late, with_marks
from ..._torch.extension_points import is_a, package_of
from ..._torch.hooks import Handle, Hook, add_hooks, is_ours, key_of
from ..._torch.private.modules import is_replica, post_hooks, pre_hooks
from ..._torch.tensors import tensors_in
from ..._torch.tree import check_module
from .eval_mode import is_reentrant

#: What transformers, peft and the scripts that copy them call the hook that marks an embedding.
_MARKING_HOOKS = ("make_inputs_require_grads", "make_inputs_require_grad")
#: The ids of the input embeddings of the models that this thread is running, and of its layers that
#: run without their mark. What a Ctrl-C leaves here is taken out by the module's next call.
_running: ContextVar[frozenset[int]] = ContextVar("running", default=frozenset())


@transaction
def trim_backward(model: nn.Module) -> Handle:
    """Add the hooks that move the mark, for `freezable.transformers.trim_backward`."""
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
            _add_first(module, handle, _before_layer, _after_layer)
            continue
        embeddings = _embeddings(module)
        if embeddings:
            _add_first(module, handle, partial(_before_model, key_of(handle)), _after_model)
            add_hooks(embeddings, handle, None, _after_embeddings)
    return handle


def can_trim_backward(model: nn.Module) -> bool:
    """Whether the module is, or contains, a model of transformers."""
    return any(hasattr(type(module), "get_input_embeddings") for module in model.modules())


def _add_first(module: nn.Module, handle: Handle, before: Hook, after: Hook) -> None:
    """Add hooks ahead of all others, so that the output is marked before another hook reads it."""
    add_hooks(module, handle, before, after, with_kwargs=True)
    for hooks in (pre_hooks(module), post_hooks(module)):
        cast(Any, hooks).move_to_end(key_of(handle), last=False)


def _embeddings(model: Any) -> nn.Module | None:
    """The input embeddings of a model of transformers, or None for any other module."""
    with contextlib.suppress(NotImplementedError, AttributeError):
        embeddings = model.get_input_embeddings()
        if isinstance(embeddings, nn.Module):
            return embeddings
    return None


def _before_model(key: int, model: nn.Module, args: Any, kwargs: Any) -> None:
    """Note that the model itself calls its embeddings, and have our hook on those run last.

    `key` is the key of that hook in the embeddings' dict of forward hooks.
    """
    if torch.compiler.is_compiling():
        return
    embeddings = _embeddings(model)
    if not embeddings:
        return
    _running.set(_running.get() | {id(embeddings)})
    hooks = post_hooks(embeddings)
    if key in hooks:  # a marking hook may have been added after ours
        cast(Any, hooks).move_to_end(key)


def _after_model(model: nn.Module, args: Any, output: Any) -> None:
    if not torch.compiler.is_compiling():
        _running.set(_running.get() - {id(_embeddings(model))})


def _after_embeddings(embeddings: nn.Module, args: Any, output: Any) -> Tensor | None:
    """Replace the `requires_grad_()` of a marking hook with a mark that layers can recognise."""
    if torch.compiler.is_compiling():
        return None
    # A caller who runs the embeddings by hand may want the gradient of their output. Marks are late
    # inside a module under `cache_outputs`, where nobody can ask for that gradient.
    if id(embeddings) not in _running.get() and not marks_are_late():
        return None
    if not torch.is_grad_enabled() or not any(map(_is_marking, post_hooks(embeddings).values())):
        return None
    is_leaf = isinstance(output, Tensor) and output.is_leaf  # otherwise it has a real graph
    if not is_leaf or not _can_run_unmarked(embeddings):
        return None
    return mark_for_backward(output.requires_grad_(False))


def _before_layer(layer: nn.Module, args: Any, kwargs: Any) -> Arguments | None:
    """Detach the hidden states of a frozen layer, if only a mark makes them require a gradient."""
    if torch.compiler.is_compiling() or not torch.is_grad_enabled():
        return None
    if not (args and isinstance(args[0], Tensor)):
        return None
    hidden_states = args[0]
    other_args = args[1:]
    # No other input is detached, since attention picks its kernel by whether its bias requires a
    # gradient.
    if not is_marked(hidden_states) or any_input_needs_grad(other_args, kwargs):
        return None
    if not _can_run_unmarked(layer):
        return None
    if _will_reenter(layer):  # which would warn that no input requires a gradient
        replace_for_call(layer, {"gradient_checkpointing": False})
    _running.set(_running.get() | {id(layer)})
    return (hidden_states.detach(), *other_args), kwargs


def _after_layer(layer: nn.Module, args: Any, output: Any) -> Any:
    """Mark the output of a layer whose input `_before_layer` has detached."""
    if torch.compiler.is_compiling():
        return None
    if id(layer) not in _running.get():
        return with_marks(output, [])  # its graph may still show that it needs no backward pass
    _running.set(_running.get() - {id(layer)})
    restore_attributes(
        layer
    )  # switches its checkpointing on again, if `_before_layer` switched it off

    # The first output has the hidden states. A reentrant checkpoint would have marked them all.
    tensors = tensors_in(output)
    to_mark = tensors if _will_reenter(layer) else tensors[:1]
    marked = with_marks(output, to_mark)
    for tensor in (args[0], *tensors[:1]):  # `output_hidden_states=True` may have kept these two
        tensor.requires_grad_(tensor.is_floating_point())
    return marked


def _will_reenter(layer: nn.Module) -> bool:
    """Whether a reentrant checkpoint comes after the pre-hooks."""
    # Before transformers 5.23, a layer has its own `__call__`, which checkpoints the hooks too.
    return is_reentrant(layer) and type(layer).__call__ is nn.Module.__call__


def _can_run_unmarked(module: nn.Module) -> bool:
    """Whether it is frozen, and no hook of the user's runs in it, which could need the mark."""
    # A replica that `DataParallel` has made does not list its parameters.
    if is_replica(module) or any(param.requires_grad for param in module.parameters()):
        return False
    return all(
        is_ours(key) or _is_marking(hook) or package_of(hook) in ("torch", "transformers")
        for part in module.modules()
        for key, hook in (*pre_hooks(part).items(), *post_hooks(part).items())
    )


def _is_marking(hook: Hook) -> bool:
    """Whether this hook makes the output of the embeddings require a gradient."""
    return getattr(hook, "__name__", None) in _MARKING_HOOKS
