"""transformers: what it adds to a model and to its calls that should not defeat `cache_outputs`."""

import sys
from typing import Any

from ..._memory.cache.extension_points import (
    IGNORED_ATTRIBUTES,
    UNHASHED_KEYWORDS,
    is_skippable_hook,
)
from ..._memory.cache.reasons import Bypass

_CAPTURING = "transformers.utils.output_capturing"

# `Trainer` passes its count of labels down to every layer, but only the loss reads it.
UNHASHED_KEYWORDS.add("num_items_in_batch")
IGNORED_ATTRIBUTES.add("_output_capturing_hooks_installed")


@is_skippable_hook.register
def _is_skippable_hook(hook: Any) -> bool | None:
    """True for a hook of transformers or peft that need not run when an output is cached.

    Raises `Bypass` if the hook has work to do in this call, so that the cache is not used.
    """
    defined_in = getattr(hook, "__module__", None) or ""
    if defined_in == _CAPTURING:
        # The hooks that collect hidden states stay for good, but act only while a call asks.
        collector = getattr(sys.modules[_CAPTURING], "_active_collector", None)
        if collector is not None and collector.get():
            raise Bypass("a model around it is collecting its hidden states")
        return True
    # These only make the output require a gradient, and change no value.
    only_requires_grad = getattr(hook, "__name__", "").startswith("make_inputs_require_grad")
    if only_requires_grad and defined_in.startswith(("transformers.", "peft.")):
        return True
    return None
