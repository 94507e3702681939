"""timm: the classes in which eval mode does more, and its `Lookahead`.

A freeze *holds* a module by keeping it in eval mode. A policy changes that rule for a class.
`NEVER_HELD` never holds a module. `FOLLOWS_PARENT` holds a module only together with the module
that calls it.
"""

from .._core.eval_mode.policies import (
    FOLLOWS_PARENT,
    NEVER_HELD,
    register_policy,
    register_surveyed,
)
from .._memory.precision.rounding import PACKAGES_ROUNDING_TO_NEAREST
from .._training.entries.step import SLOW_WEIGHT_KEYS

register_surveyed("timm")
# In training mode it returns the outputs of two heads, which a loss for distillation expects.
register_policy("timm", "RepVitClassifier", FOLLOWS_PARENT)
# In eval mode these cache their attention biases, and miss a later change of the weights.
register_policy("timm", "levit.Attention* tiny_vit.Attention CascadedGroupAttention", NEVER_HELD)
register_policy("timm", "efficientformer.Attention efficientformer_v2.Attention2d*", NEVER_HELD)

# `Lookahead` keeps its slow weights under this key, in the state of the optimizer that it wraps.
SLOW_WEIGHT_KEYS.append("lookahead_slow_buff")
PACKAGES_ROUNDING_TO_NEAREST.add("timm")
