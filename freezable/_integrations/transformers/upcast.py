"""`save_pretrained` for a model that `upcast_trainable` has left in two precisions.

The saved config names one dtype, and `from_pretrained` loads every weight in that dtype. If the
config named the frozen weights' half precision, the load would round the weights that have trained.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ..._memory.precision.casts import has_upcasts
from ..._memory.precision.upcast import methods_while_upcast
from ..._torch.extension_points import is_a
from ..._torch.overrides import Override


@methods_while_upcast.register
def _methods_to_override(module: nn.Module) -> dict[str, Callable[..., Any]] | None:
    """Tell `upcast_trainable` to override `save_pretrained` on a model of transformers.

    The dict maps a method's name to its override. None means that this is some other module.
    """
    if is_a(module, "PreTrainedModel"):
        return {"save_pretrained": _save_as_float32}
    return None


def _save_as_float32(model: Any, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Save the model with a config that says float32.

    `original` is `save_pretrained`, which writes the dtype of the first parameter into the config.
    So we override `model.parameters()` to give the float32 parameters first. `save_pretrained` does
    not update a sub-config, such as a vision tower's, so we also set the dtype of each config by
    hand. Both changes are undone after the save.
    """
    if not has_upcasts(model):  # no weight is upcast at present
        return original(*args, **kwargs)
    sub_configs = [getattr(model.config, name, None) for name in model.config.sub_configs]
    configs = [model.config, *filter(None, sub_configs)]
    old_dtypes = [config.dtype for config in configs]
    reordering = Override(model, "parameters", _float32_first)
    try:
        reordering.install(model)
        for config in configs:
            config.dtype = torch.float32
        return original(*args, **kwargs)
    finally:
        reordering.remove(model)
        for config, dtype in zip(configs, old_dtypes):
            config.dtype = dtype


def _float32_first(model: Any, original: Any, /, *args: Any, **kwargs: Any) -> Iterator[Tensor]:
    """The model's `parameters()`, with those in float32 ahead of the others."""
    return iter(sorted(original(*args, **kwargs), key=lambda param: param.dtype != torch.float32))
