"""Optimizers: their parameter groups, and what happens around their steps.

Read in this order:

1. `groups`: `param_groups`, and finding out what an optimizer trains. `options` checks the values
   in its rules, and `layer_decay` writes rules for it.
2. `step`: how a feature runs code before and after an optimizer's step.
3. `keep_still`: one such feature, for optimizers that move a parameter with no gradient.
4. `elsewhere`: optimizers that train parameters which are not in their groups.
"""
