"""The callbacks' `upcast=True`: `upcast_trainable` inside somebody else's training loop.

The model has to be prepared before the trainer loads a checkpoint, which would otherwise round the
saved float32 weights. Once the model mixes two precisions, it runs only under autocast.
"""

from typing import Any

import torch
from torch import nn

from .._errors import FreezableError, warn_once
from .._memory.precision.upcast import is_prepared_for_upcast, prepare_for_upcast, upcast_trainable
from .._torch.hooks import Handle, on_remove
from .._torch.overrides import Override, overrides_of


def prepare_upcast_or_refuse_resume(module: nn.Module, is_resumed: bool) -> None:
    """Prepare a model for an upcast, or raise if a checkpoint was loaded into it unprepared.

    Loading float32 weights into a half-precision model rounds them. A *prepared* model converts
    those parameters to float32 instead. The callback normally prepares the model as the trainer is
    built. But a trainer that is given `model_init` makes a new model in `train()`, and a resumed
    run loads the checkpoint into that model before the callback sees it.
    """
    # Either the callback or the user's own call of `upcast_trainable` may have prepared the model.
    was_prepared = is_prepared_for_upcast(module)
    if is_resumed and not was_prepared:
        raise FreezableError(
            "The trainer made this model and loaded the checkpoint before the callback saw it, so "
            "float32 weights were rounded. Pass the trainer a model in place of model_init, or "
            "call upcast_trainable(model) inside model_init."
        )
    prepare_for_upcast(module)


def begin_upcast(module: nn.Module, missing_setting: str | None) -> Handle:
    """Upcast what trains, and warn if the model then needs an autocast that the trainer has off.

    `missing_setting` is how to switch the trainer's autocast on, or None if autocast is on.
    """
    handle = upcast_trainable(module)
    dtypes = {param.dtype for param in module.parameters()}
    is_mixed = torch.float32 in dtypes and (torch.float16 in dtypes or torch.bfloat16 in dtypes)
    if missing_setting and is_mixed:
        warn_once(
            [module],
            "upcast without autocast",
            "With upcast=True this model mixes float32 and half precision, so its forward pass "
            f"needs autocast, which the trainer has off. Pass it {missing_setting}.",
        )
    return handle


def generate_under_autocast(
    module: nn.Module, upcast: Handle, device: str, dtype: torch.dtype
) -> None:
    """Run the module's `generate` under autocast until the handle `upcast` is removed.

    `Trainer` puts autocast only around the model's `forward`. In an encoder-decoder model,
    `generate` runs the encoder outside that `forward`, so the encoder would get no autocast.
    """

    def generate(module: nn.Module, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        with torch.autocast(device, dtype):
            return original(*args, **kwargs)

    if not overrides_of(module, "generate"):  # no earlier call has overridden it
        # Once it is installed, `module.generate(...)` calls the function above.
        override = Override(module, "generate", generate)
        on_remove(upcast, override.remove_if_alive)
        override.install(module)
