"""transformers: the classes in which eval mode does more, and the ties of a model that is loading.

transformers checkpoints its layers, switches its cache off and picks kernels with a backward pass
only in training mode. A held model that gradients pass through still needs all three, so the hooks
here restore them for each call. The policies at the end say which class gets which hook.

A freeze *holds* a module by keeping it in eval mode. A policy changes that rule for a class.
`NEVER_HELD` never holds a module. `FOLLOWS_PARENT` holds a module only together with the module
that calls it.
"""

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from ..._core.blocks.recompute import CHECKPOINT_ATTRIBUTES
from ..._core.eval_mode.for_call import any_input_needs_grad, replace_for_call, restore_attributes
from ..._core.eval_mode.policies import (
    EXEMPTING_ATTRIBUTES,
    FOLLOWS_PARENT,
    NEVER_HELD,
    ORDINARY,
    EvalModePolicy,
    register_policy,
    register_surveyed,
)
from ..._core.eval_mode.repairs import Arguments, is_held_in_evaluation, is_held_in_training
from ..._memory.marks import mark_for_backward
from ..._memory.precision.rounding import PACKAGES_ROUNDING_TO_NEAREST
from ..._torch.overrides import without_overrides
from ..._torch.private.compiler import constant_when_compiled
from ..._torch.tree import Tree, ties_pending_from_loader

#: The attribute in which a layer keeps the function that checkpoints it.
_CHECKPOINT = "_gradient_checkpointing_func"


def is_reentrant(module: nn.Module) -> bool:
    """Whether checkpointing is switched on, and not known to be of the non-reentrant kind."""
    if not getattr(module, "gradient_checkpointing", False):
        return False
    # transformers keeps a `functools.partial` here, which `as_frozen()` may have wrapped.
    function = without_overrides(getattr(module, _CHECKPOINT, None))
    checkpoint_options = getattr(function, "keywords", {})
    return checkpoint_options.get("use_reentrant") is not False


def checkpoints_after_hooks(layer: nn.Module) -> bool:
    """Whether a layer's checkpoint begins only after its pre-hooks have run.

    Before transformers 5.23, a layer has its own `__call__`, which checkpoints the hooks too.
    """
    return type(layer).__call__ is nn.Module.__call__


def require_grad_on_audio_input(
    encoder: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Arguments | None:
    """Make the input of a held feature encoder require a gradient, as training mode does.

    In training mode, wav2vec 2.0 and its relatives make the audio require a gradient, because the
    reentrant checkpoints that follow need such an input.
    """
    if not args or not torch.is_grad_enabled():
        return None
    if any_input_needs_grad(args, kwargs):  # the checkpoints have what they need already
        return None
    # `_requires_grad` is transformers' own flag, which `freeze_feature_encoder()` switches off.
    if getattr(encoder, "_requires_grad", False) and is_reentrant(encoder):
        audio_with_grad = mark_for_backward(args[0])
        return (audio_with_grad, *args[1:]), kwargs
    return None


def keep_checkpointing(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Have a held layer checkpoint its call, if gradients pass through it.

    A layer checkpoints only in training mode. So its `training` flag is set until it has called
    its checkpoint function, and is put back before anything is computed.
    """
    if layer.training or not layer.gradient_checkpointing:
        return
    if not any_input_needs_grad(args, kwargs) or not _can_checkpoint(layer, args, kwargs):
        return

    def restore_then_checkpoint(*args: Any, **kwargs: Any) -> Any:
        restore_attributes(layer)  # puts back eval mode, and the layer's own checkpoint function
        own_checkpoint = layer._gradient_checkpointing_func
        return own_checkpoint(*args, **kwargs)

    replace_for_call(
        layer, {"_gradient_checkpointing_func": restore_then_checkpoint, "training": True}
    )


def _can_checkpoint(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether a pre-hook can make a held layer checkpoint this call, and it is safe to do so."""
    if not checkpoints_after_hooks(layer):
        return False  # in older transformers, the layer has read `training` before this hook runs
    if _has_cache(args, kwargs):
        return False  # the recomputation would add each token to the cache a second time
    # A user who has called `eval()` expects no checkpoints, and so may use `autograd.grad`, which a
    # reentrant checkpoint forbids.
    user_called_eval = is_held_in_evaluation(layer)
    may_break_caller = user_called_eval and is_reentrant(layer)
    return not may_break_caller


def prepare_for_backward(
    model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Arguments | None:
    """Give a held model the kernels and the cache setting of training mode."""
    # A compiler cannot trace a change of kernels, so the user of a compiled model has to set
    # `model.kernels_mode` by hand.
    if not torch.compiler.is_compiling() and getattr(model, "use_kernels", False):
        _choose_kernels(model, has_backward=any_input_needs_grad(args, kwargs))
    return keep_cache_off(model, args, kwargs)


def _choose_kernels(model: Any, *, has_backward: bool) -> None:
    """Switch a held model between its kernels for training and its kernels for inference.

    A call with a backward pass needs the kernels for training, since the others may have no
    backward pass. A switch is slow, and a checkpointed layer must be recomputed with the kernels
    that it first ran with. So the model returns to the kernels for inference only if the user has
    called `eval()` and this call runs under `no_grad()`.
    """
    # Assigning to this property of transformers swaps the kernels in all of the model's layers.
    mode: Any = getattr(model, "kernels_mode", None)
    if mode is None:  # the model has no such property, or uses no kernels
        return
    Mode = type(mode)  # an `enum.Flag` of the `kernels` library
    uses_training_kernels = Mode.TRAINING in mode
    is_plain_evaluation = not torch.is_grad_enabled() and is_held_in_evaluation(model)
    if has_backward and not uses_training_kernels:
        model.kernels_mode = Mode.TRAINING
    if is_plain_evaluation and uses_training_kernels:
        model.kernels_mode = Mode.INFERENCE


def keep_cache_off(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments | None:
    """Switch off the cache of a held model that checkpoints, as training mode does.

    This adds the keyword `use_cache=False` to the call. So it leaves the call alone if `forward`
    has no such parameter, or if the caller has already passed `use_cache` by position.
    """
    if not torch.is_grad_enabled() or not _can_pass_use_cache_by_keyword(type(model), len(args)):
        return None
    if not _is_training_call(model, args, kwargs) or not _has_checkpointing_on(model):
        return None
    if _has_cache(args, kwargs):  # the caller has passed a cache, and expects it to be used
        return None
    return args, {**kwargs, "use_cache": False}


def _is_training_call(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether a held model seems to be training, and not generating text, which needs the cache."""
    user_called_train = is_held_in_training(model)
    inputs_need_grad = any_input_needs_grad(args, kwargs)
    # `use_cache=True` suggests generating, but some models pass it to their own parts in training
    # too. So such a call can still count as training, if it shows both signs and not just one.
    if kwargs.get("use_cache"):
        return user_called_train and inputs_need_grad
    return user_called_train or inputs_need_grad


def _has_checkpointing_on(model: nn.Module) -> bool:
    """Whether the model, or one of its direct children, has `gradient_checkpointing` set.

    Children count because some models go by a child's flag when they switch their cache off. For
    example, Idefics3 reads the flag of its `text_model`.
    """
    parts = [model, *model.children()]
    switches = [getattr(part, "gradient_checkpointing", False) for part in parts]
    return any(switches)


@constant_when_compiled
def _can_pass_use_cache_by_keyword(cls: type[nn.Module], num_positional: int) -> bool:
    """Whether `forward` has a `use_cache` that comes after the first `num_positional` arguments."""
    names = list(inspect.signature(cls.forward).parameters)
    return "use_cache" in names[1 + num_positional :]  # the first is `self`


def _has_cache(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether any argument is one of transformers' caches of keys and values."""
    return any(hasattr(value, "get_seq_length") for value in [*args, *kwargs.values()])


@ties_pending_from_loader.register
def _declared_ties(tree: Tree) -> list[set[Tensor]] | None:
    """The sets of parameters that `from_pretrained` will tie once it has built the model.

    A `freeze` in the model's `__init__` asks for these sets, so that it can treat each one as tied
    already. Returns None if there are no such sets, or if the model is not being built.
    """
    if not tree.slots:  # the model has no parameters
        return None
    # `from_pretrained` builds the model on the meta device. We test one parameter for all of them.
    _owner, _name, last_param = tree.slots[-1]
    if not last_param.is_meta:
        return None

    ties_by_source: dict[Tensor, set[Tensor]] = {}
    for module in tree.modules:
        # For example, {"lm_head.weight": "model.embed_tokens.weight"}.
        declared = vars(module).get("all_tied_weights_keys")
        if not declared:
            continue
        params = dict(module.named_parameters(remove_duplicate=False))
        for target, source in declared.items():
            if target in params and source in params:
                tied = ties_by_source.setdefault(params[source], {params[source]})
                tied.add(params[target])
    return list(ties_by_source.values()) or None


def _register(names: str, policy: EvalModePolicy) -> None:
    register_policy("transformers", names, policy)


PACKAGES_ROUNDING_TO_NEAREST.add("transformers")
register_surveyed("transformers")
CHECKPOINT_ATTRIBUTES.append(_CHECKPOINT)
# NEFTune sets this attribute on an embedding of any class, and then adds noise only while the
# embedding is in training mode. The user has asked for the noise, so the embedding is not held.
EXEMPTING_ATTRIBUTES.append("neftune_noise_alpha")
_DETR_PART = EvalModePolicy(is_exempt=True, unless_inside="*ForObjectDetection")

_register("GradientCheckpointingLayer", EvalModePolicy(pre_hook=keep_checkpointing))
_register("PreTrainedModel", EvalModePolicy(pre_hook=prepare_for_backward))
_register("*FeatureEncoder", EvalModePolicy(pre_hook=require_grad_on_audio_input))
# In training mode these add queries and outputs, which their detector's loss expects.
_register("RTDetrModel RTDetrV2Model DFineModel Deimv2Model", _DETR_PART)
_register("LwDetrModel LwDetrAttention RfDetrModel RfDetrAttention", _DETR_PART)
_register("DFineDecoder Deimv2Decoder OmDetTurboDecoder", _DETR_PART)
# In eval mode these drop their position embedding, if the config has an `eval_size`.
_register("*AIFILayer OmDetTurboHybridEncoder", _DETR_PART)
# In eval mode these may pick another mask.
_register("Sam2*MaskDecoder Sam3Tracker*MaskDecoder EdgeTam*MaskDecoder", FOLLOWS_PARENT)
# In eval mode these round their output, and pass no gradient or lose a loss.
_register("*GumbelVectorQuantizer FastSpeech2ConformerDurationPredictor", FOLLOWS_PARENT)
# In eval mode it scales its output, to make up for its dropout, which a hold switches off.
_register("NllbMoeExperts", ORDINARY)
# In eval mode these pick other delays, route more tokens, and skip a normalisation.
_register("AutoformerAttention", EvalModePolicy(is_exempt=True, unless_inside="*ForPrediction"))
_register(
    "NllbMoeTop2Router", EvalModePolicy(is_exempt=True, unless_inside="*ForConditionalGeneration")
)
_register("YosoSelfAttention", EvalModePolicy(is_exempt=True, unless_inside="YosoFor*"))
# In eval mode these cache their attention biases, and miss a later change of the weights.
_register("LevitAttention*", NEVER_HELD)
# In eval mode these refuse a backward pass, or compute some of their output without gradients.
_register("ReformerLayer xLSTMModel xLSTMForCausalLM", NEVER_HELD)
# In eval mode it rescales its weights.
_register("RwkvModel", NEVER_HELD)
