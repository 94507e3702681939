"""transformers: what it adds to a model and to its calls that should not defeat `cache_outputs`."""

import sys
from typing import Any

from ..._memory.cache.extension_points import (
    IGNORED_ATTRIBUTES,
    LOSS_ONLY_KEYWORDS,
    is_skippable_hook,
)
from ..._memory.cache.reasons import Bypass

_CAPTURING = "transformers.utils.output_capturing"

# `Trainer` passes its count of labels down to every layer, but only the loss reads it.
LOSS_ONLY_KEYWORDS.add("num_items_in_batch")
IGNORED_ATTRIBUTES.add("_output_capturing_hooks_installed")


@is_skippable_hook.register
def _is_skippable_hook(hook: Any) -> bool | None:
    """True for a hook of transformers or peft that need not run when an output is cached.

    The result for any other hook is None, which leaves the answer to the other integrations and to
    the default. This raises `Bypass` if the hook has work to do in this call of the model.
    """
    defined_in = getattr(hook, "__module__", None) or ""
    if defined_in == _CAPTURING:
        _bypass_cache_if_collecting_hidden_states()
        return True
    # These hooks only make the output require a gradient, and change no value.
    only_requires_grad = getattr(hook, "__name__", "").startswith("make_inputs_require_grad")
    if only_requires_grad and defined_in.startswith(("transformers.", "peft.")):
        return True
    return None


def _bypass_cache_if_collecting_hidden_states() -> None:
    """Raise `Bypass`, which makes one call run without the cache, if a model is collecting states.

    transformers never removes the hooks that collect hidden states. But the hooks act only during a
    call that asks for the states, as with `output_hidden_states=True`.
    """
    collector = getattr(sys.modules[_CAPTURING], "_active_collector", None)
    if collector is not None and collector.get():
        raise Bypass("a model around it is collecting its hidden states")
